"""The model's attention kernel on plain NumPy arrays."""

import functools
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from workbench.backends.base import Span
from workbench.backends.cpu.attention import AttentionPlan
from workbench.backends.cpu.memory import Floats, padded
from workbench.backends.cpu.team import Stage, Team
from workbench.errors import InputError
from workbench.graph.ops import Heads
from workbench.kernels.cpu import isa
from workbench.kernels.cpu.attention import BLOCK_PAGES, Attend
from workbench.kernels.cpu.attention_arrays import FORMAT, attention_on_arrays
from workbench.kernels.cpu.library import Kernel
from workbench.machine import default_threads

COPIED_NUMBERS = 1 << 22  # what must be converted is, a few items at a time
PRODUCTS_PER_CALL = 1 << 33  # for each thread; it bounds the wait for Ctrl-C
THREADED_PRODUCTS = 1 << 24  # less work than this is done before another thread has started
ROWS_PER_READ = 8  # reading a key takes as long as multiplying it by this many queries
IN_ORDER = np.arange(2 * BLOCK_PAGES, dtype=np.int32)  # the pages of a block, and those that the kernel fetches ahead

_all_threads = functools.cache(default_threads)  # asking takes longer than a small call


def flash_attention(
    q: NDArray[Any], k: NDArray[Any], v: NDArray[Any], *, causal: bool, scale: float, window: int | None
) -> NDArray[Any]:
    """Computes in float32, and returns `q`'s type."""
    if not all(x.dtype.kind == "f" for x in (q, k, v)):
        raise InputError(f"q, k and v must hold floats, not {q.dtype}, {k.dtype} and {v.dtype}")
    result = np.zeros((*q.shape[:3], v.shape[3]), q.dtype)
    if not result.size or not k.size:
        return result
    element = np.float16 if k.dtype == v.dtype == np.float16 else np.float32
    inputs, is_direct = [(q, np.float32), (k, element), (v, element)], _is_in_chunks(result, np.float32)
    copied = sum(x[0].size for x, dtype in [*inputs, (result, np.float32)] if not _is_in_chunks(x, dtype))
    step = max(1, COPIED_NUMBERS // copied) if copied else len(q)
    for items in (slice(first, first + step) for first in range(0, len(q), step)):
        rows, keys, values = (_in_chunks(x[items], dtype) for x, dtype in inputs)
        out = result[items] if is_direct else np.empty((*rows.shape[:3], values.shape[3]), np.float32)
        _attend(np.ascontiguousarray(rows), keys, values, out, causal, scale, window)
        if not is_direct:
            result[items] = out[..., : v.shape[3]]
    return result


def _attend(
    q: Floats, k: NDArray[Any], v: NDArray[Any], out: Floats, causal: bool, scale: float, window: int | None
) -> None:
    (n_items, q_len, n_heads, _), (_, k_len, n_kv, _), chosen = q.shape, k.shape, isa.chosen()
    plan = AttentionPlan(chosen, FORMAT, Heads(n_heads, n_kv, k.shape[3], v.shape[3], window), n_items * q_len, k_len)
    ends = np.arange(k_len - q_len + 1, k_len + 1).clip(0) if causal else np.full(q_len, k_len)
    spans = [Span(item * q_len, q_len, 0, IN_ORDER[:0]) for item in range(n_items)]
    plan.prepare(spans, np.tile(ends, n_items))
    attend, merge = plan.stages(q, out, k, scale)
    assert isinstance(attend.args, Attend)
    arrays = np.array([q_len, k_len, 0, *k.strides[:3], v.ctypes.data - k.ctypes.data, *v.strides[:3]])
    args = attend.args._replace(pages=IN_ORDER, arrays=arrays)
    kernel = Kernel(attention_on_arrays, chosen, (f"f{8 * k.itemsize}",))

    n_runs, n_splits = int(plan.counts[0] // plan.counts[1]), plan.counts[1:2]
    run_products = (min(q_len, plan.run_tokens) * n_heads + ROWS_PER_READ * n_kv) * k_len * (k.shape[3] + v.shape[3])
    n_threads = _all_threads() if n_runs * run_products > THREADED_PRODUCTS else 1
    step = n_threads * (PRODUCTS_PER_CALL // run_products + 1)
    stages = [
        Stage(kernel, args._replace(runs=plan.runs[first:]), n_splits, min(step, n_runs - first) * n_kv)
        for first in range(0, n_runs, step)
    ]
    with closing(Team(chosen, [*stages, merge], n_threads, plan.scratch_floats)) as team:
        for stage in range(len(team.stages)):
            team.run(n_threads, stage, stage + 1)


def _is_in_chunks(x: NDArray[Any], dtype: DTypeLike) -> bool:
    """Whether its dimensions are whole chunks of that type, side by side."""
    return x.dtype == dtype and x.shape[3] == padded(x.shape[3]) and x.strides[3] == x.itemsize


def _in_chunks(x: NDArray[Any], dtype: DTypeLike) -> NDArray[Any]:
    if _is_in_chunks(x, dtype):
        return x
    copy = np.zeros((*x.shape[:3], padded(x.shape[3])), dtype)
    copy[..., : x.shape[3]] = x
    return copy
