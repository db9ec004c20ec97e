"""`wb.time_attention`: functions side by side over sequence length, against what the machine can do."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import DTypeLike

from workbench.bench.plot import Plot
from workbench.engine.settings import MAX_CONTEXT, whole_number
from workbench.errors import InputError
from workbench.instruments.roof import Roof, measure_roof
from workbench.lab.cases import Attention, Case, Place
from workbench.lab.pictures import as_image, roof_curves

SAMPLE_SECONDS = 0.01  # quicker calls are repeated, so that the clock and a GPU's launch delay do not count


@dataclass(frozen=True, repr=False)
class AttentionTimes:
    table: pd.DataFrame
    roof: Roof

    def plot(self) -> Plot:
        return roof_curves(self.table, self.roof)

    def __repr__(self) -> str:
        return f"{self._shown().to_string()}\n{self.roof}"

    def _repr_html_(self) -> str:
        return f"{as_image(self.plot())}{self._shown().to_html()}<p>{escape(str(self.roof))}</p>"

    def _shown(self) -> pd.DataFrame:
        cells = [
            f"{row['seconds'] * 1e3:,.2f} ms, {row['share_of_roof']:.0%} of the roof"
            for _, row in self.table.iterrows()
        ]
        return self.table.assign(cell=cells).pivot(index="k_len", columns="function", values="cell")


def time_attention(
    functions: Mapping[str, Attention] | Attention,
    lengths: Sequence[int] = (128, 256, 512, 1024),
    *,
    q_len: int | None = None,
    heads: int = 8,
    kv_heads: int | None = None,
    dim: int = 64,
    batch: int = 1,
    causal: bool = True,
    window: int | None = None,
    device: str = "cpu",
    dtype: DTypeLike | None = None,
    repetitions: int = 3,
) -> AttentionTimes:
    """Time each function at each number of keys: with as many queries, as in prefill, or with `q_len=1` to decode.

    Only the work that any implementation must do counts: the scores that the mask leaves, and each array once.
    """
    named = functions if isinstance(functions, Mapping) else {getattr(functions, "__name__", "function"): functions}
    if not named or not all(map(callable, named.values())):
        raise InputError("time_attention needs a function, or a mapping such as {'ours': wb.flash_attention}")
    lengths = sorted({whole_number("a length", n, 1, MAX_CONTEXT) for n in np.atleast_1d(np.array(lengths, object))})
    kv_heads = heads if kv_heads is None else kv_heads
    counts = {"heads": heads, "kv_heads": kv_heads, "dim": dim, "batch": batch, "repetitions": repetitions}
    counts |= {name: value for name, value in (("q_len", q_len), ("window", window)) if value is not None}
    for name, value in {**counts, "the number of lengths": len(lengths)}.items():
        whole_number(name, value, 1)
    if heads % kv_heads or (window and not causal):
        raise InputError("heads must be a multiple of kv_heads, and a window needs causal=True")
    place, rows = Place(device, dtype), []
    roof = _gpu_roof(place) if place.gpu else measure_roof()
    for length in lengths:
        case = Case("", q_len or length, length, heads, kv_heads, batch, dim, causal, None, window)
        arrays = list(map(place.put, case.arrays(place.dtype)))
        n_ops, n_bytes = least_work(case, np.dtype(place.dtype).itemsize)
        at_roof = max(n_ops / roof.float_ops_per_second, n_bytes / roof.read_bytes_per_second)
        for name, samples in _in_turns(named, arrays, case, place, repetitions).items():
            seconds = float(np.median(samples))
            rows.append({
                "function": name, "q_len": case.q_len, "k_len": length, "seconds": seconds,
                "least_seconds": min(samples), "most_seconds": max(samples), "tflop_per_second": n_ops / seconds / 1e12,
                "gb_per_second": n_bytes / seconds / 1e9, "share_of_roof": at_roof / seconds,
            })  # fmt: skip
    return AttentionTimes(pd.DataFrame(rows), roof)


def least_work(case: Case, item_bytes: int) -> tuple[int, int]:
    """Operations (a multiply and an add, for the score and for the value) and bytes (q, the output, the keys seen)."""
    ends = np.arange(case.k_len - case.q_len, case.k_len) + 1 if case.causal else np.full(case.q_len, case.k_len)
    n_scores = int(ends.clip(0, case.window).sum())
    n_keys = min(case.k_len, (case.window or case.k_len) + case.q_len - 1)
    n_vectors = 2 * case.q_len * case.heads + 2 * n_keys * case.kv_heads
    return 4 * case.batch * case.heads * n_scores * case.dim, case.batch * n_vectors * case.dim * item_bytes


def _in_turns(
    functions: Mapping[str, Attention], arrays: list[Any], case: Case, place: Place, repetitions: int
) -> dict[str, list[float]]:
    def seconds(name: str, n_calls: int) -> float:
        place.wait()
        began = time.perf_counter()
        for _ in range(n_calls):
            functions[name](*arrays, **case.options)
        place.wait()
        return (time.perf_counter() - began) / n_calls

    for name, function in functions.items():  # this first call may compile
        returned, wanted = function(*arrays, **case.options), arrays[0].shape
        if (shape := getattr(returned, "shape", type(returned).__name__)) != wanted:
            raise InputError(f"{name} must return an array of shape {wanted}, not {shape}; try wb.check_attention")
    samples: dict[str, list[float]] = {name: [] for name in functions}
    n_calls = {name: 1 + int(SAMPLE_SECONDS / seconds(name, 1)) for name in functions}
    for _ in range(repetitions):
        for name in functions:
            if not place.gpu:
                _let_threads_sleep()
            samples[name].append(seconds(name, n_calls[name]))
    return samples


def _let_threads_sleep() -> None:
    """BLAS's threads spin for a tenth of a second after their work, on the cores that the next function needs."""
    for _ in range(30):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.002:
            return


def _gpu_roof(place: Place) -> Roof:
    assert place.gpu
    with place.gpu.active():
        bandwidth, n_ops = place.gpu.roof()
    return Roof(place.gpu.name, bandwidth, n_ops, n_ops)
