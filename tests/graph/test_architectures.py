"""Every architecture against llama.cpp, through prefill and decode, past the window and the original context."""

from dataclasses import replace

import numpy as np
import peer
import pytest
import tiny

import workbench as wb
from workbench.graph import architectures
from workbench.graph.builder import Graph, Normed

TOKENS = np.random.default_rng(0).integers(0, 101, 150)
N_PREFILL = 140
# The logits have a deviation of about 1. Both sides round the cache to float16, and llama.cpp its GELU too.
TOLERANCE = 5e-3


def error(path, backend="cpu", **settings):
    with wb.Context(wb.load(path), n_ctx=512, n_ubatch=33, backend=backend, **settings) as context:
        rows = [context.decode({0: TOKENS[:N_PREFILL]}, "all")[0]]
        rows += [context.decode({0: [token]})[0] for token in TOKENS[N_PREFILL:]]
    return np.abs(np.concatenate(rows) - peer.logits(path, TOKENS, N_PREFILL, flash_attn=False)).max()


def test_every_architecture_has_a_variant():
    tested = {variant.get("architecture", "llama") for variant in tiny.VARIANTS.values()}
    assert tested == set(architectures.ARCHITECTURES)


@pytest.mark.parametrize("name", tiny.VARIANTS)
def test_logits_are_llama_cpps(tmp_path, name):
    path = tiny.variant(tmp_path / "m.gguf", name)
    assert error(path, "reference") < TOLERANCE
    assert error(path) < TOLERANCE
    assert error(path, flash_attn=False) < TOLERANCE


@pytest.mark.parametrize("name", tiny.VARIANTS)
def test_the_other_rotary_style_is_caught(tmp_path, monkeypatch, name):
    for architecture, family in architectures.ARCHITECTURES.items():
        monkeypatch.setitem(architectures.ARCHITECTURES, architecture, replace(family, neox=not family.neox))
    assert error(tiny.variant(tmp_path / "m.gguf", name)) > 10 * TOLERANCE


@pytest.mark.parametrize(
    "name", ["llama", "phi3-long", "qwen2", "qwen3moe", "qwen35", "gemma3", "gemma4", "gemma4-experts"]
)
def test_dropping_any_norm_is_caught(tmp_path, monkeypatch, name):
    path, rms_norm, norms, dropped = tiny.variant(tmp_path / "m.gguf", name), Graph.rms_norm, set(), object()

    def faulty(g, x, norm, *args, **options):
        norms.add(norm)
        normed = rms_norm(g, x, norm, *args, **options)
        return Normed(x) if norm == dropped else normed

    monkeypatch.setattr(Graph, "rms_norm", faulty)
    assert error(path) < TOLERANCE
    for dropped in norms.copy():
        assert error(path) > 4 * TOLERANCE, dropped


def test_blocks_that_predict_further_tokens_are_skipped(tmp_path):
    path = tiny.model(tmp_path / "m.gguf", layers=3, metadata={"nextn_predict_layers": 1})
    assert wb.Context(wb.load(path)).program.n_layers == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"architecture": "mamba"}, "'mamba' can be inspected but not run"),
        ({"extra": {"blk.0.attn_sinks": (4,)}}, "blk.0.attn_sinks.weight has no place"),
        ({"extra": {"blk.1.ffn_up": None}}, "blk.1.ffn_up.weight is missing"),
        ({"extra": {"blk.0.attn_k": (33, 64)}}, r"attn_k.weight has the shape \(33, 64\)"),
        ({"metadata": {"attention.head_count_kv": 3}}, "cannot be shared evenly"),
        ({"metadata": {"attention.head_count": 0}}, "must be a positive whole number"),
        ({"metadata": {"attention.head_count": [4]}}, "must be a positive whole number"),
        ({"metadata": {"block_count": 4_000_000_000}}, "does not fit its tensors"),
        ({"metadata": {"attention.shared_kv_layers": 2}}, "no layer before it"),
        ({"metadata": {"rope.dimension_count": 18}}, "not whole pairs"),
        ({"metadata": {"rope.freq_base": 0.0}}, "not finite"),
        ({"metadata": {"rope.scaling.type": "dynamic"}}, "'dynamic' cannot be run"),
        ({"metadata": {"attention.causal": False}}, "an embedding model"),
        ({"experts": 2, "metadata": {"expert_used_count": 3}}, "using 3 of 2 experts"),
    ],
)
def test_a_model_that_does_not_add_up_is_refused(tmp_path, options, message):
    with pytest.raises(wb.ModelError, match=f"m.gguf: .*{message}"):
        wb.Context(wb.load(tiny.model(tmp_path / "m.gguf", **options)))
