"""Whole models of every architecture on the host stand-in, against the reference."""

import re
from dataclasses import fields
from pathlib import Path
from typing import get_args

import gguf
import numpy as np
import pytest
import tiny

import workbench as wb
from workbench.backends.samples import relative_error
from workbench.engine.inside import NAMES
from workbench.gpu.cases import CPU_TOLERANCE, MODEL_TOLERANCE
from workbench.graph import ops

TQ2_0 = gguf.GGMLQuantizationType.TQ2_0
CUDA = {"backend": "cuda", "n_ctx": 256, "n_ubatch": 64}
REFERENCE = CUDA | {"backend": "reference", "n_gpu_layers": 0}


def conversation(context):
    """Ragged prompts, a fork inside a page, decoding, and a freed sequence's pages used again."""
    rng, results = np.random.default_rng(0), []

    def decode(counts, logits="last"):
        batch = {sequence: rng.integers(0, context.n_vocab, count) for sequence, count in counts.items()}
        results.extend(context.decode(batch, logits).values())

    decode({0: 70, 1: 3}, "all")
    context.fork(0, 2)
    for _ in range(2):
        decode({0: 1, 1: 1, 2: 1})
    context.free(0)
    decode({3: 35}, "none")
    for _ in range(3):
        decode({3: 1})
    return np.concatenate(results)


def error_of(model, **settings):
    expected = conversation(wb.Context(model, **settings | REFERENCE))
    with wb.Context(model, **CUDA | settings) as context:
        return relative_error(conversation(context), expected)


@pytest.mark.parametrize("settings", [{}, {"n_ubatch": 5}, {"flash_attn": False}], ids=str)
def test_a_model_on_the_gpu(trusted, model, settings):
    assert error_of(model, **settings) < MODEL_TOLERANCE


@pytest.mark.parametrize("n_gpu_layers", [1, 2])
def test_a_model_partly_on_the_gpu(trusted, model, n_gpu_layers):
    assert error_of(model, n_gpu_layers=n_gpu_layers) < CPU_TOLERANCE


# The others differ from one of these only in rotary frequencies, which the host computes.
@pytest.mark.parametrize("name", sorted(tiny.VARIANTS.keys() - {"llama", "llama-linear", "llama-yarn", "phi3-short"}))
def test_each_architecture(trusted, tmp_path, name):
    # With seed 0, two of qwen3moe's experts score within a rounding of each other, and either may be chosen.
    path = tiny.model(tmp_path / "model.gguf", "F16", **tiny.VARIANTS[name], seed=1)
    assert error_of(wb.load(path)) < MODEL_TOLERANCE


@pytest.mark.parametrize("name, n_gpu_layers", [("gemma3", 2), ("qwen35", 2), ("gemma4-experts", 1)])
def test_windows_and_states_on_both_sides_of_a_split(trusted, tmp_path, name, n_gpu_layers):
    model = wb.load(tiny.variant(tmp_path / "model.gguf", name, "F16"))
    assert error_of(model, n_gpu_layers=n_gpu_layers) < CPU_TOLERANCE


def test_inputs_for_each_layer_cross_a_split_but_a_shared_cache_cannot(trusted, tmp_path):
    with pytest.raises(wb.BackendError, match="at least 4, not 2"):
        wb.Context(wb.load(tiny.variant(tmp_path / "two.gguf", "gemma4")), n_gpu_layers=2)
    variant = tiny.VARIANTS["gemma4"]
    variant = variant | {"metadata": variant["metadata"] | {"attention.shared_kv_layers": 1}}
    assert error_of(wb.load(tiny.model(tmp_path / "one.gguf", "F16", **variant)), n_gpu_layers=3) < CPU_TOLERANCE


def test_a_window_reuses_its_pages(trusted, tmp_path):
    model, tokens = wb.load(tiny.variant(tmp_path / "model.gguf", "gemma3", "F16")), np.arange(230) % 100
    found, expected = (
        wb.Context(model, **each | {"n_ubatch": 32}).decode({0: tokens})[0] for each in (CUDA, REFERENCE)
    )
    assert relative_error(found, expected) < MODEL_TOLERANCE


def test_a_quantized_cache(trusted, model):
    assert error_of(model, type_k="q8_0", type_v="q8_0") < 2 * MODEL_TOLERANCE  # some numbers round the other way


def test_types_without_kernels_and_mixed_types(trusted, tmp_path):
    def kind(name):
        return "Q4_0" if "attn_k" in name or "ffn_up" in name else "F32"

    def ternary(tensors):
        stored = gguf.quantize(tensors["output.weight"], TQ2_0)
        tensors["output.weight"] = stored, TQ2_0

    path = tiny.model(tmp_path / "model.gguf", kind, width=256, ffn=32, layers=1, experts=2, edit=ternary)
    assert error_of(wb.load(path)) < MODEL_TOLERANCE


@pytest.mark.parametrize(
    "options, complaint",
    [
        ({"ffn": 30}, "multiple of 4 wide, unlike those of blk.0.ffn_down"),
        ({"edit": lambda tensors: tensors["output.weight"].fill(1e6)}, "output.weight has weights too large"),
    ],
)
def test_what_the_gpu_cannot_hold_is_refused_by_name(trusted, tmp_path, caplog, options, complaint):
    model = wb.load(tiny.model(tmp_path / "model.gguf", **options))
    with pytest.raises(wb.BackendError, match=complaint):
        wb.Context(model, **CUDA)
    assert wb.Context(model).settings.backend == "cpu" and complaint in caplog.text


def test_no_field_of_an_op_is_ignored():
    """A new field must be implemented in backends/cuda, or be refused there."""
    source = "".join(path.read_text() for path in Path(wb.__file__).parent.glob("backends/cuda/*.py"))
    read_as_inputs = {"alpha", "beta"}
    for kind in (*get_args(ops.Op), ops.Norm, ops.Rope, ops.Heads):
        names = {field.name for field in fields(kind)} - read_as_inputs
        assert [name for name in names if not re.search(rf"\.{name}\b", source)] == [], kind


@pytest.mark.parametrize("settings", [{}, {"n_gpu_layers": 2}, {"type_k": "q8_0", "type_v": "q8_0"}], ids=str)
def test_looking_inside(trusted, model, settings):
    batch = {0: range(40), 1: [3, 4]}
    expected = wb.Context(model, **settings | REFERENCE).capture(batch, NAMES)
    found = wb.Context(model, **CUDA | settings).capture(batch, NAMES)
    assert list(found) == list(expected) and {array.dtype.name for array in found.values()} == {"float32"}
    limit = CPU_TOLERANCE if settings else MODEL_TOLERANCE
    assert all(relative_error(found[key], expected[key]) < limit for key in expected)


def test_an_attention_function_gets_arrays_on_the_gpu(trusted, model):
    seen = set()

    def attention(q, k, v, **options):
        seen.update((type(x), x.dtype.name) for x in (q, k, v))
        return wb.flash_attention(q, k, v, **options)

    found = conversation(wb.Context(model, **CUDA, attention=attention))
    assert relative_error(found, conversation(wb.Context(model, **REFERENCE))) < MODEL_TOLERANCE
    assert seen == {(trusted.cupy.ndarray, "float16")}


@pytest.mark.parametrize("n_gpu_layers", [1, 3])
def test_each_op_is_timed_and_run_once(trusted, model, n_gpu_layers):
    timed, plain = (wb.Context(model, **CUDA, n_gpu_layers=n_gpu_layers) for _ in range(2))
    [(_, seconds)] = timed.time_ops({0: [1]})
    plain.decode({0: [1]})
    assert len(seconds) == len(timed.program.ops) and seconds[-8:] == [0.001] * 8  # a kernel each
    assert np.array_equal(timed.decode({0: [2]})[0], plain.decode({0: [2]})[0])


def test_a_profile_has_the_gpu_roof(trusted, model):
    profile = wb.profile(context := wb.Context(model, **CUDA), repetitions=1)
    assert [roof.device for roof in profile.roofs.values()] == ["host stand-in"]
    assert (profile.ops["device"] == "gpu").sum() == len(context.program.ops)
