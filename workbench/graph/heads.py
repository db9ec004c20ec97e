"""A layer's attention heads and rotary positions, from the file's settings."""

import math

import numpy as np
from numpy.typing import NDArray

from workbench.graph.builder import Graph
from workbench.graph.ops import Heads, Rope

MAX_HEAD_SIZE = 1024
YARN_TURNS = (32, 1)  # pairs that turn more often than the first within the original context are not stretched


def read_heads(g: Graph, window: int | None) -> Heads:
    n_query = g.count("attention.head_count")
    size = g.count("embedding_length") // n_query
    sizes = [_size(g, f"attention.{part}_length", size, window) for part in ("key", "value")]
    heads = Heads(n_query, g.count("attention.head_count_kv", n_query), sizes[0], sizes[1], window)
    if heads.n_query % heads.n_kv:
        raise g.error(f"{heads.n_query} query heads cannot be shared evenly among {heads.n_kv} key/value heads")
    if not 0 < min(sizes) <= max(sizes) <= MAX_HEAD_SIZE:
        raise g.error(f"heads of {sizes[0]:,} and {sizes[1]:,} dimensions are not within 1 to {MAX_HEAD_SIZE}")
    return heads


def read_rope(g: Graph, heads: Heads, neox: bool) -> Rope:
    size = _size(g, "rope.dimension_count", _size(g, "attention.key_length", heads.key_size, None), heads.window)
    if size % 2 or size > heads.key_size:
        raise g.error(f"{size} rotary dimensions are not whole pairs within a head of {heads.key_size}")
    base = g.real("rope.freq_base_swa" if heads.window else "rope.freq_base", 10_000.0)
    magnitude = g.real("rope.scaling.attn_factor", 1.0)
    with np.errstate(all="ignore"):
        frequencies = np.float64(base) ** -(np.arange(0, size, 2) / size)
        if not heads.window:  # a window never sees far, so nothing is stretched for it
            slowing, boost = _stretch(g, base, size)
            frequencies, magnitude = frequencies * slowing / _divisors(g, size // 2), magnitude * boost
    if not np.isfinite(frequencies).all():
        raise g.error("the rotary frequencies are not finite; rope.freq_base or the rope factors are damaged")
    return Rope(tuple(frequencies.tolist()), neox, magnitude)


def _size(g: Graph, key: str, default: int, window: int | None) -> int:
    size = g.count(key, default)
    return g.count(f"{key}_swa", size) if window else size


def _original_context(g: Graph) -> int:
    return g.count("rope.scaling.original_context_length", 0) or g.count("context_length")


def _stretch(g: Graph, base: float, size: int) -> tuple[NDArray[np.float64] | float, float]:
    """The factor on each frequency, and on the size of the rotated pairs."""
    scaling = g.setting("rope.scaling.type", "linear")
    if scaling not in ("none", "linear", "longrope", "yarn"):
        raise g.error(f"rotary scaling of type {scaling!r:.40} cannot be run")
    factor = 1.0 if scaling == "none" else g.real("rope.scaling.factor", g.real("rope.scale_linear", 0.0)) or 1.0
    if scaling != "yarn":
        return 1 / factor, 1.0
    fast, slow = size * np.log(_original_context(g) / (2 * math.pi * np.array(YARN_TURNS))) / (2 * np.log(base))
    first, last = max(np.floor(fast), 0), min(np.ceil(slow), size - 1)
    stretched = np.clip((np.arange(size // 2) - first) / max(last - first, 0.001), 0, 1)
    return 1 - stretched + stretched / factor, 1 + 0.1 * math.log(max(factor, 1))


def _divisors(g: Graph, n_pairs: int) -> NDArray[np.float32] | float:
    """Llama 3's fixed factors, or LongRoPE's: as in llama.cpp, the long ones serve any context above the original."""
    if g.has("rope_freqs"):
        return g.vector("rope_freqs", n_pairs)
    if not g.has("rope_factors_long"):
        return 1.0
    short, long = (g.vector(f"rope_factors_{name}", n_pairs) for name in ("short", "long"))
    return long if g.n_ctx > _original_context(g) else short
