"""The accuracy bound on real weights: within 1.25 times llama.cpp's distance from a float32 pass."""

from importlib.resources import files

import numpy as np
import peer
import pytest
import tiny
from accuracy import TEXT, bound, mean_kl

import workbench as wb
from workbench.formats.quants import QUANTS
from workbench.kernels.cpu import isa

# Lengths on both sides of every tile, run and page edge.
NEIGHBOURS = (1, 4, 5, 6, 11, 12, 13, 31, 32, 33, 64, 65)


def with_nan_in_every_page(context):
    pages = np.arange(context.settings.n_ctx // 32 + len(NEIGHBOURS), dtype=np.int32)
    context._backend.fill_pages(pages, np.full(1, np.nan, np.float16))
    return context


def exact_and_bound(model, tokens):
    exact = wb.Context(model, backend="reference", n_ctx=512).decode({0: tokens}, "all")[0]
    return exact, bound(exact, peer.logits(model.path, tokens))


@pytest.mark.parametrize("file_type", ["F16", "Q8_0", "Q4_0", "Q4_K_M"])
def test_smollm_at_every_ubatch_alone_and_in_company(smollm, file_type):
    model = smollm(file_type)
    tokens = model.tokenizer.encode(TEXT)
    exact, allowed = exact_and_bound(model, tokens)
    others = {1 + index: tokens[-length:] for index, length in enumerate(NEIGHBOURS)}
    for n_ubatch in (1, 7, 33, 512):
        context = with_nan_in_every_page(wb.Context(model, backend="cpu", n_ctx=1024, n_ubatch=n_ubatch))
        alone = context.decode({0: tokens}, "all")[0]
        assert mean_kl(exact, alone) <= allowed
        if n_ubatch > 1:  # a step of one token has no company
            context.free(0)
            beside = with_nan_in_every_page(context).decode(others | {0: tokens}, {0: "all"})
            assert mean_kl(exact, beside[0]) <= allowed
            if not isa.chosen().has_amx:  # which rounds another way in a step of many tokens
                np.testing.assert_array_equal(beside[0], alone)
            assert all(np.isfinite(rows).all() for rows in beside.values())


def test_deep_prefill_is_as_close_as_shallow(smollm):
    """F16 weights hide no error of the attention, which is in int16 from 1,024 tokens on."""
    model = smollm("F16")
    tokens = model.tokenizer.encode((files("workbench") / "data" / "sample.txt").read_text())[:1400]
    exact, ours = (
        wb.Context(model, backend=backend, n_ctx=2048).decode({0: tokens}, "all")[0][1024:]
        for backend in ("reference", "cpu")
    )
    assert 0 < mean_kl(exact, ours) < 1e-6


@pytest.mark.parametrize("cache_type", ["q8_0", "q4_0"])
def test_a_quantized_cache_costs_no_more_than_in_llama_cpp(smollm, cache_type):
    model = smollm("F16")
    tokens = model.tokenizer.encode(TEXT)
    exact = wb.Context(model, backend="cpu").decode({0: tokens}, "all")[0]
    ours = wb.Context(model, backend="cpu", type_k=cache_type, type_v=cache_type).decode({0: tokens}, "all")[0]
    assert 0 < mean_kl(exact, ours) <= bound(exact, peer.logits(model.path, tokens, cache_type=cache_type))


@pytest.mark.parametrize("kind", [*(kind.name for kind in QUANTS), "BF16", "IQ3_S", "TQ2_0"])
def test_each_weight_type_as_llama_cpp_quantizes_it(tmp_path, kind):
    """SmolLM2 is not a multiple of 256 wide, so most K types would not appear in it. These logits are as sharp."""

    def sharpen(tensors):
        tensors["output_norm.weight"] *= 6

    experts = 2 if kind == "MXFP4" else 0  # the quantizer uses this type only for experts
    source = tiny.model(tmp_path / "f.gguf", width=256, ffn=512, layers=4, vocab=512, experts=experts, edit=sharpen)
    file_type = "MXFP4_MOE" if experts else f"{kind}_S" if kind in ("Q3_K", "Q4_K", "Q5_K") else kind
    model = wb.load(peer.quantize(source, tmp_path / "q.gguf", file_type, pure=not experts))
    assert kind in {tensor.type.name for tensor in model.weights.values()}
    tokens = np.random.default_rng(0).integers(0, 512, 256)
    exact, allowed = exact_and_bound(model, tokens)
    for n_ubatch in (1, 512):
        assert (
            mean_kl(exact, wb.Context(model, backend="cpu", n_ubatch=n_ubatch).decode({0: tokens}, "all")[0]) <= allowed
        )
