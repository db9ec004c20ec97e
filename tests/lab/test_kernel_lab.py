import itertools
from types import SimpleNamespace

import numpy as np
import pytest

import workbench as wb
from workbench.instruments.roof import Roof
from workbench.lab import timing
from workbench.lab.cases import CASES, Case


def attention(fault=None):
    """Plain float32 attention, with one of the mistakes that people make."""

    def function(q, k, v, *, causal=True, scale=None, window=None):
        (_, q_len, heads, dim), (_, k_len, kv_heads, _) = q.shape, k.shape
        which = np.arange(heads) % kv_heads if fault == "grouping" else np.arange(heads) // (heads // kv_heads)
        scale = dim**-0.5 if scale is None or fault == "scale" else scale
        k, v = (x[:1] if fault == "batch" else x for x in (k, v))
        scores = q.swapaxes(1, 2) @ k[:, :, which].transpose(0, 2, 3, 1) * np.float32(scale)
        back = np.arange(q_len)[:, None] + (0 if fault == "top left" else k_len - q_len) - np.arange(k_len)
        seen = (back >= 0) & (back < (window or np.inf) + (fault == "window")) if causal else np.ones_like(back, bool)
        seen &= np.arange(k_len) != (192 if fault == "tile" else -1)
        scores = np.where(seen, scores, -1e9 if fault == "finite mask" else -np.inf)
        top = scores.max(-1, keepdims=True, initial=0 if fault == "max from zero" else -1e30)
        weights = np.exp(scores - (0 if fault == "no max" else top))
        weights /= np.maximum(weights.sum(-1, keepdims=True), 0 if fault == "empty rows" else 1e-30)
        if fault == "in place":
            q *= 2
        return (weights @ v[:, :, which].swapaxes(1, 2)).swapaxes(1, 2)

    return function


@pytest.mark.parametrize("function", [attention(), wb.flash_attention])
@pytest.mark.parametrize("dtype", ["float32", np.float16])
def test_right_functions_pass(function, dtype):
    def widened(*arrays, **options):
        assert all(x.dtype == dtype for x in arrays)
        return function(*(x.astype(np.float32) for x in arrays), **options).astype(dtype)

    check = wb.check_attention(widened, dtype=dtype)
    assert check.passed and check and check.smallest_failure is None, check
    assert "largest error" in check.plot().get_suptitle()


@pytest.mark.parametrize(
    ("fault", "smallest"),
    [
        ("top left", {"q_len": 1, "k_len": 2}), ("grouping", {"heads": 4, "kv_heads": 2, "k_len": 1}),
        ("scale", {"k_len": 2}), ("batch", {"batch": 2}), ("window", {"window": 1, "k_len": 2}), ("tile", {}),
        ("finite mask", {"q_len": 2, "k_len": 1}), ("empty rows", {"q_len": 2, "k_len": 1}), ("in place", {"k_len": 1}),
        ("no max", {"score_spread": 100}), ("max from zero", {"score_mean": -300}),
    ],
)  # fmt: skip
def test_each_mistake_is_caught_and_shrunk(fault, smallest):
    check = wb.check_attention(attention(fault))
    assert not check.passed and not check
    assert {name: getattr(check.smallest_failure.case, name) for name in smallest} == smallest


def test_the_picture_shows_which_heads_are_wrong():
    check = wb.check_attention(attention("grouping"), only=lambda case: case.k_len < 20)
    by_head = check.plot().axes[0].images[0].get_array()
    assert (by_head.max(axis=0) > check.tolerance).tolist() == [False, True, False, False, True, False]
    assert "<img" in check._repr_html_()


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (lambda q, k, v: q, "raised TypeError"),
        (lambda q, k, v, **options: None, "returned NoneType"),
        (lambda q, k, v, **options: q[0], "shape"),
        (lambda q, k, v, **options: {}["<b>"], "&lt;b&gt;"),
    ],
)
def test_a_function_that_misbehaves_is_a_finding(function, problem):
    check = wb.check_attention(function, only=lambda case: case.k_len < 9)
    assert not check.passed and problem in check._repr_html_()


@pytest.mark.parametrize(
    "call",
    [
        lambda: wb.check_attention(None),
        lambda: wb.check_attention(attention(), "tpu"),
        lambda: wb.check_attention(attention(), only=lambda case: False),
        lambda: wb.check_attention(attention(), tolerance=np.nan),
        lambda: wb.time_attention({}),
        lambda: wb.time_attention(attention(), []),
        lambda: wb.time_attention(attention(), [0]),
        lambda: wb.time_attention(attention(), heads=8, kv_heads=3),
        lambda: wb.time_attention(attention(), dim=None),
        lambda: wb.time_attention(lambda q, k, v, **options: None, [8]),
        lambda: wb.check_attention(attention(), only="decoding"),
        lambda: wb.check_attention(attention(), tolerance="1e-3"),
    ],
)
def test_bad_requests(call, monkeypatch):
    monkeypatch.setattr(timing, "measure_roof", lambda: Roof("a machine", 1e10, 1e11, 1e12))
    with pytest.raises(wb.InputError):
        call()


@pytest.mark.parametrize("case", [case for case in CASES if case.n_scores < 500], ids=str)
def test_the_work_counted_is_the_scores_that_the_mask_leaves(case):
    seen = [
        key
        for query, key in itertools.product(range(case.k_len - case.q_len, case.k_len), range(case.k_len))
        if not case.causal or 0 <= query - key < (case.window or np.inf)
    ]
    n_ops, n_bytes = timing.least_work(case, 2)
    assert n_ops == 4 * case.dim * case.batch * case.heads * len(seen)
    assert n_bytes == 4 * case.dim * case.batch * (case.q_len * case.heads + len(set(seen)) * case.kv_heads)


def test_timings_on_a_simulated_clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now, process_time=float, sleep=id)
    monkeypatch.setattr(timing, "time", clock)
    monkeypatch.setattr(timing, "measure_roof", lambda: Roof("a machine", 1e10, 1e11, 1e12))

    def taking(seconds):
        def function(q, k, v, **options):
            clock.now += seconds + 5 * (clock.now == 0)  # the first call compiles
            return q

        return function

    times = wb.time_attention({"<slow>": taking(0.004), "fast": taking(0.001)}, [512, 64], q_len=1, kv_heads=2)
    n_ops, n_bytes = timing.least_work(Case("", 1, 512, 8, 2), 4)
    assert times.table["most_seconds"].tolist() == pytest.approx([0.004, 0.001] * 2)
    last = times.table.iloc[-1][["tflop_per_second", "gb_per_second", "share_of_roof"]].tolist()
    assert last == pytest.approx([n_ops / 1e9, n_bytes / 1e6, n_bytes / 1e7])
    assert "4.0× as fast as <slow>" in times.plot().get_suptitle()
    assert "<slow>" not in times._repr_html_()
