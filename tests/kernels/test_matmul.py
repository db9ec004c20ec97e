"""Every weight type on every instruction set that this CPU has, against `gguf`'s own dequantization."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import software_tiles
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type
from hypothesis import example, given, settings
from hypothesis import strategies as st

from workbench.backends import samples
from workbench.backends.base import Span, Step
from workbench.backends.cpu import CpuBackend
from workbench.formats.quants import QUANTS, TUNED_TYPES
from workbench.graph import ops
from workbench.kernels.cpu import isa
from workbench.kernels.cpu.dot import Avx2Bytes, dot_for
from workbench.kernels.cpu.layout import Layout

FASTEST, *OTHERS = (name for name, each in isa.available().items() if not each.has_amx)
# Between them, these types use all that differs from one instruction set to another.
SOME_TYPES = (Type.F16, Type.Q5_1, Type.Q6_K, Type.IQ4_NL)
CASES = [(FASTEST, kind) for kind in TUNED_TYPES] + [(name, kind) for name in OTHERS for kind in SOME_TYPES]
AMX_CASES = [("amx", kind) for kind in SOME_TYPES[1:]]
each_case = partial(pytest.mark.parametrize, ("name", "kind"), ids=lambda value: getattr(value, "name", value))
shapes = {
    "n_tokens": st.integers(1, 40) | st.integers(180, 400),
    "n_rows": st.integers(1, 70),
    "n_columns": st.integers(1, 1300),
    "codes": st.none(),
}


def product(name, weights, x):
    """x @ weights.T through the back end."""
    sample, n = samples.Sample(), len(x)
    rows, out = sample.input(x.shape[1], Type.F32), ops.Value("out", weights.shape[0])
    sample.ops.append(ops.Matmul(0, (out,), rows, None, (weights,)))
    with pytest.MonkeyPatch.context() as patch:
        software_tiles.choose(name, patch)
        backend = CpuBackend(
            sample.program(), replace(samples.SETTINGS, n_ubatch=512, n_threads_batch=2), checked=False
        )
    step = Step(np.zeros(n, np.int32), [Span(0, n, 0, np.arange(16, dtype=np.int32))], np.empty(0, np.int32))
    backend.prepare(step, result := np.empty((n, out.width), np.float32))
    backend.rows(rows)[:] = x
    backend.run_ops(0, 2)
    return result


def matrix(kind, n_rows, n_columns, codes=None):
    """Random, or with every byte of its codes the same: those give the largest sums."""
    block_size, block_bytes = GGML_QUANT_SIZES[kind]
    weights = samples.Sample().tensor(kind, n_rows, n_columns + -n_columns % block_size)
    if codes is not None and (quant := QUANTS.get(kind)):
        floats = [at + i for at in (quant.scale_at, quant.offset_at) if at is not None for i in (0, 1)]
        weights.data.reshape(-1, block_bytes)[:, np.setdiff1d(np.arange(block_bytes), floats)] = codes
    return weights


def unrounded(name, kind, shape, extreme):
    """Whole numbers that lose nothing by rounding, since all that share a scale reach its limit."""
    rng, signs = np.random.default_rng(0), np.resize([1, -1], (shape[0], 1))
    if isinstance(dot_for(isa.available()[name], Layout.of(kind).encoding), Avx2Bytes):
        a, b, c = np.full((3, 1, 1), 63) if extreme else rng.integers(0, 64, (3, shape[0], shape[1] // 4))
        fours = np.broadcast_to(np.stack([a, 126 - a, -b, -c], -1), (shape[0], shape[1] // 4, 4))
        return rng.permuted(fours, axis=2).reshape(shape[0], -1, 2, 2, 2).swapaxes(2, 3).reshape(shape) * signs
    x = np.full(shape, 127) if extreme else rng.integers(-127, 128, shape)
    x[:, ::32] = x[:, 2::32] = 127
    return x * signs


@each_case(CASES)
@settings(max_examples=25)
@given(**shapes)
@example(n_tokens=1, n_rows=3, n_columns=256, codes=0)
@example(n_tokens=40, n_rows=3, n_columns=256, codes=255)
@example(n_tokens=2, n_rows=3, n_columns=256, codes=128)
@example(n_tokens=190, n_rows=700, n_columns=3000, codes=None)  # tasks share the slabs of so large an input
def test_whole_numbers_are_multiplied_exactly(name, kind, n_tokens, n_rows, n_columns, codes):
    weights = matrix(kind, n_rows, n_columns, codes)
    x = unrounded(name, kind, (n_tokens, weights.shape[1]), extreme=codes is not None).astype(np.float64)
    atol = 2e-5 * np.abs(weights.values()).max() * np.abs(x).sum(1).max() / 10
    np.testing.assert_allclose(product(name, weights, x), x @ weights.values().T, atol=atol)


@each_case([case for case in CASES if case[1] in QUANTS] + AMX_CASES)
@pytest.mark.parametrize("codes", [None, 0, 127, 128, 255])
def test_no_input_overflows_a_sum(name, kind, codes):
    """The result is off by no more than rounding explains: for each weight, half a step of its chunk's."""
    rng, weights = np.random.default_rng(0), matrix(kind, 5, 512, codes)
    normal, ones = rng.normal(size=(8, 512)), np.ones((8, 512))
    spike = np.where(np.arange(512) == 77, 1e4, normal)
    x = np.concatenate(
        [normal * 10.0 ** np.linspace(-15, 15, 8)[:, None], np.abs(normal), normal**3, spike, ones, -ones]
    )
    x[-1], x[-2, 300], x[-3, 5] = 0, np.nan, np.inf
    found, sizes = product(name, weights, x), np.abs(x[:-3])
    steps = np.repeat(sizes.reshape(-1, 16, 32).max(2), 32, 1) * 4 / 126 + sizes.max(1, keepdims=True) * 1e-6
    assert (np.abs(found[:-3] - x[:-3] @ weights.values().T) <= steps / 2 @ np.abs(weights.values()).T).all()
    assert not found[-1].any() and not np.isfinite(found[-3:-1]).any()


@each_case(AMX_CASES)
@settings(max_examples=12)
@given(**shapes | {"n_tokens": st.integers(24, 70) | st.integers(180, 400)})
@example(n_tokens=190, n_rows=700, n_columns=3000, codes=None)
def test_the_tile_unit_is_closer_than_int8(name, kind, n_tokens, n_rows, n_columns, codes):
    weights = matrix(kind, n_rows, n_columns)
    x = np.random.default_rng(0).normal(size=(n_tokens, weights.shape[1]))
    errors = (product(name, weights, x) - x @ weights.values().T) / np.linalg.norm(weights.values(), axis=1)
    assert errors.std() < 0.004 and np.abs(errors).max() < 0.02  # int8 gives a deviation of 0.0054
