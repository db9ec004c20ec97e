"""`wb.flash_attention`: the attention kernels on arrays of your own."""

import math
from typing import Any

import numpy as np

from workbench.engine.settings import whole_number
from workbench.errors import InputError

_DLPACK_CUDA = (2, 13)  # device and managed memory


def flash_attention(
    q: Any, k: Any, v: Any, causal: bool = True, scale: float | None = None, window: int | None = None
) -> Any:
    """softmax(q kᵀ × scale) v, without the score matrix: on the GPU for CUDA arrays, otherwise on the CPU.

    `q` is [batch, q_len, heads, dim]; `k` and `v` are [batch, k_len, kv_heads, dim]. The causal mask is aligned to
    the bottom right, and `window=w` shows a query itself and the `w - 1` keys before it. A query that sees no key
    gives zeros.
    """
    on_gpu = {hasattr(x, "__dlpack_device__") and x.__dlpack_device__()[0] in _DLPACK_CUDA for x in (q, k, v)}
    if len(on_gpu) > 1:
        raise InputError("q, k and v must be all on the GPU or all on the CPU")
    if on_gpu == {False}:
        q, k, v = map(np.asarray, (q, k, v))
    _check_shapes(*(tuple(x.shape) for x in (q, k, v)))
    if window is not None:
        window = whole_number("window", window, 1)
        if not causal:
            raise InputError("a window needs causal=True")
    scale = q.shape[3] ** -0.5 if scale is None else float(scale)
    if not math.isfinite(scale):
        raise InputError(f"scale must be finite, not {scale}")
    if on_gpu == {True}:
        from workbench.backends.cuda.flash import flash_attention as on_device

        return on_device(q, k, v, causal=bool(causal), scale=scale, window=window)
    from workbench.backends.cpu.flash import flash_attention as on_host

    return on_host(q, k, v, causal=bool(causal), scale=scale, window=window)


def _check_shapes(q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...]) -> None:
    shapes = f"q is {q}, k is {k} and v is {v}"
    if not len(q) == len(k) == len(v) == 4:
        raise InputError(f"q, k and v must be [batch, length, heads, dim], but {shapes}")
    if q[0] != k[0] or q[3] != k[3] or k[:3] != v[:3] or 0 in (*q[2:], *v[2:]):
        raise InputError(f"q and k must agree in batch and dim, k and v in all but dim, and none be 0 wide; {shapes}")
    if q[2] % k[2]:
        raise InputError(f"{q[2]} query heads cannot be shared evenly among {k[2]} key/value heads")
