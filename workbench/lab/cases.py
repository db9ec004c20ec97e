"""Inputs for attention functions, and the ones on which kernels tend to break."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from workbench.backends.cuda.device import Device
from workbench.engine.settings import one_of

type Attention = Callable[..., Any]


@dataclass(frozen=True)
class Case:
    name: str
    q_len: int
    k_len: int
    heads: int = 1
    kv_heads: int = 1
    batch: int = 1
    dim: int = 64
    causal: bool = True
    scale: float | None = None
    window: int | None = None
    score_spread: float = 2.0  # wide enough that one key among hundreds matters to some query
    score_mean: float = 0.0

    @property
    def options(self) -> dict[str, Any]:
        return {"causal": self.causal, "scale": self.scale, "window": self.window}

    @property
    def n_scores(self) -> int:
        return self.batch * self.heads * self.q_len * self.k_len

    def arrays(self, dtype: str = "float32") -> list[NDArray[Any]]:
        """q, k and v: always the same, and exact in float16, so that storing them in it loses nothing."""
        rng, shapes = np.random.default_rng(0), [(self.q_len, self.heads), *[(self.k_len, self.kv_heads)] * 2]
        q, k, v = (rng.standard_normal((self.batch, *shape, self.dim), np.float32) for shape in shapes)
        q *= self.score_spread
        if self.score_mean:
            q[..., 0], k[..., 0] = self.score_mean * self.dim**0.5 / 32, 32
        return [x.astype(np.float16).astype(dtype) for x in (q, k, v)]

    def __str__(self) -> str:
        unusual = [field.name for field in fields(self)[1:] if getattr(self, field.name) != field.default]
        return f"{self.name} ({', '.join(f'{name}={getattr(self, name)}' for name in unusual)})"


CASES = (
    Case("one key", 1, 1),
    Case("causal mask", 8, 8),
    Case("no mask", 7, 11, causal=False),
    Case("no mask, more queries than keys", 11, 7, causal=False),
    Case("a given scale", 9, 9, scale=0.05),
    Case("a scale of zero", 9, 9, scale=0.0),
    Case("fewer queries than keys", 5, 19),
    Case("rows that see nothing", 19, 5),
    Case("whole tiles of rows that see nothing", 200, 3),
    Case("several heads", 10, 10, 3, 3),
    Case("one key/value head for all", 10, 10, 4, 1),
    Case("grouped heads", 10, 10, 6, 2),
    Case("a batch", 10, 10, 2, 2, batch=3),
    Case("a window of one", 12, 12, window=1),
    Case("a window", 20, 20, window=5),
    Case("a window longer than the keys", 12, 12, window=100),
    Case("a window, fewer queries than keys", 6, 40, window=9),
    Case("a window that hides whole tiles", 300, 300, window=33),
    Case("huge scores", 40, 40, score_spread=100),
    Case("huge scores over many tiles", 3, 700, score_spread=100),
    Case("all scores far below zero", 40, 40, score_mean=-300),
    *(Case("a length at a tile's edge", n, n) for edge in (16, 32, 64, 128, 256) for n in (edge - 1, edge, edge + 1)),
    Case("odd lengths, no mask", 67, 131, causal=False),
    *(Case("another head size", 35, 70, 2, 1, dim=dim) for dim in (80, 128)),
    Case("decoding", 1, 77, 8, 2),
    Case("decoding far into a context", 1, 4099, 8, 2),
    Case("decoding in a window", 1, 1031, 8, 2, window=200),
    Case("a few queries on many keys", 4, 2053, 4, 1),
    Case("everything at once", 133, 391, 9, 3, batch=2, scale=0.1, window=150),
)


class Place:
    """Where a function's arrays live."""

    def __init__(self, device: str, dtype: DTypeLike | None) -> None:
        self.gpu = Device() if one_of("device", device, ("cpu", "cuda")) == "cuda" else None
        name = getattr(dtype, "__name__", str(dtype or ("float16" if self.gpu else "float32")))
        self.dtype = one_of("dtype", name, ("float16", "float32"))

    def put(self, array: NDArray[Any]) -> Any:
        return self.gpu.upload(array) if self.gpu else array.copy()

    def get(self, array: Any) -> NDArray[Any]:
        return np.asarray(array.get() if hasattr(array, "get") else array)

    def wait(self) -> None:
        if self.gpu:
            self.gpu.synchronize()
