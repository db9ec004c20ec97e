import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from workbench.backends.base import Span
from workbench.backends.cpu.attention import AttentionPlan
from workbench.backends.cpu.memory import allocate
from workbench.backends.cpu.team import Team
from workbench.graph.ops import Heads
from workbench.kernels.cpu import isa
from workbench.kernels.cpu.pages import PageFormat

FASTEST = next(iter(isa.available()))
lengths = st.sampled_from([1, 2, 5, 12, 13, 31, 32, 33, 97, 128, 129, 1100])
sizes = st.sampled_from([1, 16, 32, 40, 64, 80])


def plain(q, k, v, causal, window):
    k, v = (np.repeat(x.astype(np.float64), q.shape[2] // x.shape[2], axis=2).transpose(0, 2, 1, 3) for x in (k, v))
    age = np.arange(k.shape[2] - q.shape[1], k.shape[2])[:, None] - np.arange(k.shape[2])
    weights = np.exp(q.transpose(0, 2, 1, 3) @ k.mT / q.shape[3] ** 0.5)
    weights *= (age >= 0) & (age < (window or np.inf)) if causal else 1
    return (weights @ v / np.maximum(weights.sum(-1, keepdims=True), 1e-300)).transpose(0, 2, 1, 3)


@pytest.mark.parametrize("name", isa.available())
@settings(max_examples=40)
@given(
    q_len=lengths, k_len=lengths, key_size=sizes, value_size=sizes, group=st.sampled_from([1, 3, 7]),
    mask=st.sampled_from([(False, None), (True, None), (True, 1), (True, 33), (True, 600)]), half=st.booleans(),
)  # fmt: skip
def test_flash_attention_is_plain_attention(name, q_len, k_len, key_size, value_size, group, mask, half):
    rng = np.random.default_rng(0)
    q = rng.normal(0, 2, (1 + (q_len < 99), q_len, 2 * group, key_size)).astype(np.float32)
    k, v = (rng.normal(size=(len(q), k_len, 2, size)).astype("f2" if half else "f4") for size in (key_size, value_size))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WORKBENCH_ISA", name)
        ours = wb.flash_attention(q, k, v, causal=mask[0], window=mask[1])
    np.testing.assert_allclose(ours, plain(q, k, v, *mask), atol=2e-5)


VIEWS = {
    "heads first": lambda x: np.ascontiguousarray(x.swapaxes(1, 2)).swapaxes(1, 2),
    "dimensions apart": np.asfortranarray,
    "reversed": lambda x: np.flip(np.flip(x, (0, 1, 2)).copy(), (0, 1, 2)),
    "inside NaN": lambda x: np.pad(x, 3, constant_values=np.nan)[3:-3, 3:-3, 3:-3, 3:-3],
    "byte-swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "float64": lambda x: x.astype(np.float64),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_the_layout_of_the_arrays_makes_no_difference(view, dtype):
    rng = np.random.default_rng(0)
    q, k, v = (rng.normal(size=shape).astype(dtype) for shape in [(3, 5, 4, 64), (3, 150, 2, 64), (3, 150, 2, 32)])
    expected = wb.flash_attention(q, k, v)
    np.testing.assert_array_equal(wb.flash_attention(view(q), view(k), view(v)).astype(dtype), expected)
    np.testing.assert_array_equal(wb.flash_attention(q, k, view(v)), expected)


@pytest.mark.parametrize(("n_items", "q_len", "k_len"), [(300, 2, 40), (2, 200, 200), (5, 1, 2000)])
@pytest.mark.parametrize("size", [32, 40])
def test_a_job_cut_into_many_calls(monkeypatch, n_items, q_len, k_len, size):
    monkeypatch.setattr("workbench.backends.cpu.flash.COPIED_NUMBERS", 50_000)
    monkeypatch.setattr("workbench.backends.cpu.flash.PRODUCTS_PER_CALL", 1)
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((n_items, *shape, size), "f4") for shape in [(q_len, 4), (k_len, 2), (k_len, 2)])
    np.testing.assert_allclose(wb.flash_attention(q, k, v), plain(q, k, v, True, None), atol=2e-5)


def test_keys_are_read_in_place():
    """A copy of one item would take 137 GB."""
    k = np.broadcast_to(np.ones(128, np.float32), (2, 1 << 22, 64, 128))
    np.testing.assert_allclose(wb.flash_attention(k[:, :1], k, k, window=40), 1, rtol=1e-6)


def deep_in_a_cache(name, cache_type, heads, q, k_len, edit=lambda pages: None):
    """What the model's kernel gives for the last tokens of a random cache, with the keys and values that it holds."""
    rng, page_format, n_pages = np.random.default_rng(0), PageFormat(cache_type, cache_type), -(-k_len // 32)
    sizes = heads.key_size, heads.value_size
    cache = allocate((n_pages, heads.n_kv, page_format.head_bytes(*sizes)), np.uint8)
    for head in cache.reshape(n_pages * heads.n_kv, -1):
        tiles = [tile for tile, size in zip(page_format.tiles, sizes, strict=True) for _ in range(size // 32)]
        head[:] = np.concatenate([tile.filled(rng.normal(size=1024).astype("f2")) for tile in tiles])
    edit(cache)
    rows, out = (allocate((len(q), heads.n_query * size)) for size in sizes)
    rows[:], pages = q.reshape(len(q), -1), np.r_[0, 1 + rng.permutation(n_pages - 1)].astype(np.int32)
    plan = AttentionPlan(chosen := isa.available()[name], page_format, heads, len(q), k_len)
    plan.prepare([Span(0, len(q), 0, pages, pages)], np.arange(k_len - len(q), k_len, dtype=np.int32) + 1)
    Team(chosen, plan.stages(rows, out, cache, heads.key_size**-0.5), 1, plan.scratch_floats).run(1)
    k, v = (x.reshape(1, -1, *x.shape[2:])[:, :k_len] for x in page_format.read(cache[pages], *sizes))
    return out.reshape(1, *q.shape[:2], -1), k, v


@pytest.mark.parametrize(
    ("name", "cache_type"), [(name, "f16") for name in isa.available()] + [(FASTEST, "q8_0"), (FASTEST, "q4_0")]
)
@settings(max_examples=12)
@given(
    q_len=st.sampled_from([1, 8, 16, 43, 130]), k_len=st.integers(1160, 2200), group=st.sampled_from([1, 3, 7]),
    key_size=st.sampled_from([32, 64, 160]), value_size=st.sampled_from([32, 96]), window=st.sampled_from([None, 700]),
)  # fmt: skip
def test_int16_attention_loses_less_than_a_float16_cache(
    name, cache_type, q_len, k_len, group, key_size, value_size, window
):
    rng = np.random.default_rng(1)
    q = rng.normal(0, 2, (q_len, 2 * group, key_size)).astype(np.float32)
    found, k, v = deep_in_a_cache(name, cache_type, Heads(2 * group, 2, key_size, value_size, window), q, k_len)
    exact = plain(q[None], k, v, True, window)
    as_if_rounded = plain(
        q[None], *(x + np.spacing(x.astype("f2")) * rng.uniform(-0.5, 0.5, x.shape) for x in (k, v)), True, window
    )
    assert np.linalg.norm(found - exact) < np.linalg.norm(as_if_rounded - exact)


@pytest.mark.parametrize("case", ["outliers", "sink"])
def test_int16_is_not_used_where_it_would_be_coarse(case):
    def edit(pages):
        tiles = pages.view("f2").reshape(len(pages), 4, 32, 32)  # two of [dimension][key], two of [key][dimension]
        if case == "outliers":
            tiles[:, 0, 1] = 400
        else:
            tiles[:, 0, 0], tiles[0, 0, 0, 0], tiles[0, 2:, 0] = 0, 9, 0.01

    q = np.random.default_rng(1).normal(size=(40, 2, 64)).astype(np.float32)
    q[..., :2] = (400, 0) if case == "outliers" else (8, 0)
    found, k, v = deep_in_a_cache(FASTEST, "f16", Heads(2, 1, 64, 64), q, 1200, edit)
    exact = plain(q[None], k, v, True, None)
    assert np.linalg.norm(found - exact) < 3e-4 * np.linalg.norm(exact)


@pytest.mark.parametrize("value", [0, 6e-8, 65504, -65504])
def test_int16_sums_hold_the_largest_dot_products(value):
    """Equal elements make every row parallel to every column."""
    q = np.full((40, 2, 64), 1e-4, np.float32)
    found, _, _ = deep_in_a_cache(
        FASTEST, "f16", Heads(2, 1, 64, 64), q, 1500, lambda pages: pages.view("f2").fill(value)
    )
    np.testing.assert_allclose(found, float(np.float16(value)), rtol=1e-3)


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([(2, 4, 8)] * 3, {}, r"\[batch, length, heads, dim\]"),
        ([(1, 2, 4, 8), (1, 2, 4, 9), (1, 2, 4, 9)], {}, "must agree"),
        ([(1, 2, 4, 8), (1, 2, 3, 8), (1, 2, 3, 8)], {}, "cannot be shared evenly"),
        ([(1, 2, 4, 8)] * 3, {"causal": False, "window": 2}, "needs causal=True"),
        ([(1, 2, 4, 8)] * 3, {"scale": np.nan}, "must be finite"),
    ],
)
def test_bad_arguments_are_refused(shapes, options, message):
    with pytest.raises(wb.InputError, match=message):
        wb.flash_attention(*(np.zeros(shape) for shape in shapes), **options)
