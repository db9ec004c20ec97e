"""`wb.flash_attention` for arrays on a GPU, and its self-test."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench.backends.cuda.attention import EVERYTHING, FEW_ROWS, HEAD_SIZES, LOG2_E, Tiling, Work, keys_behind
from workbench.backends.cuda.device import Device, GpuArray, gpu_device
from workbench.backends.cuda.self_test import verify_kernels
from workbench.backends.cuda.sm90.attention import PrefillProblem, TensorView
from workbench.backends.samples import plain_attention, relative_error
from workbench.errors import InputError

TOLERANCES = {"float16": 3e-3, "bfloat16": 2e-2}  # of the largest output; a few roundings of each type


def flash_attention(q: Any, k: Any, v: Any, *, causal: bool, scale: float, window: int | None) -> GpuArray:
    """`wb.flash_attention` for arrays on a GPU, whose shapes agree. The work is queued on CuPy's current stream."""
    if len(places := {tuple(map(int, array.__dlpack_device__())) for array in (q, k, v)}) > 1:
        raise InputError("q, k and v must be on the same GPU")
    device = gpu_device(places.pop()[1])
    with device.active():
        has_foreign_inputs = not all(isinstance(x, device.cupy.ndarray) for x in (q, k, v))
        try:
            q, k, v = (x if isinstance(x, device.cupy.ndarray) else device.cupy.from_dlpack(x) for x in (q, k, v))
        except (NotImplementedError, BufferError) as error:  # bfloat16 without ml_dtypes; a tensor with a gradient
            raise InputError(f"q, k and v cannot be read through DLPack: {error}") from None
        dtype, size = q.dtype, q.shape[3]
        if dtype.name not in TOLERANCES or not dtype == k.dtype == v.dtype:
            raise InputError(f"on a GPU, q, k and v must all be float16 or bfloat16, not {dtype}, {k.dtype}, {v.dtype}")
        if size not in HEAD_SIZES or v.shape[3] != size:
            raise InputError(f"on a GPU, q, k and v need one head size of {HEAD_SIZES}, not {size} and {v.shape[3]}")
        if max(k.shape[0], k.shape[2]) > 65_535 or max(q.shape[1] * q.shape[2], k.shape[1]) >= EVERYTHING // 2:
            raise InputError("on a GPU, the limits are 65,535 sequences or kv heads and 2**29 keys or query rows")
        verify_kernels(device, [ArrayCheck(dtype.name, size)])
        out = attend(device, q, k, v, causal=causal, scale=scale, window=window)
        if has_foreign_inputs:  # their owner may free or overwrite them on its own stream as soon as we return
            device.synchronize()
        return out


def attend(
    device: Device, q: GpuArray, k: GpuArray, v: GpuArray, *, causal: bool, scale: float, window: int | None
) -> GpuArray:
    """Arrays that are not float16 hold the bits of bfloat16, for which NumPy has no type of its own."""
    (n_sequences, n_queries, n_heads, size), (_, n_keys, n_kv, _) = q.shape, k.shape
    out, group, is_bf16 = device.empty(q.shape, q.dtype), n_heads // n_kv, q.dtype != np.float16
    if not out.size:
        return out
    arrays = [x if _copies_whole(x) else x.copy(order="C") for x in (q, k, v)]
    mask = (keys_behind(window), 0 if causal else EVERYTHING)
    problem = PrefillProblem(n_sequences, n_queries, n_keys, n_heads, group, size, scale * LOG2_E, *mask)
    if problem.prefers_sm90(device) and all(map(_has_positive_strides, arrays)):
        views = [TensorView(x, x.shape, x.strides) for x in arrays]
        device.run([problem.build_launch(device, views, out, device.allocate_counter(), is_bf16)])
        return out
    tiling = Tiling(size, n_queries * group <= FEW_ROWS, is_bf16)
    work = Work(tiling, n_sequences, n_queries, n_keys, n_kv, group)
    partials = device.empty(tiling.partial_floats(device), np.float32) if work.n_splits(device) > 1 else None
    qkv = [(x, *(stride // 2 for stride in x.strides[:3])) for x in arrays]
    device.run(work.launches(device, qkv, out, partials, causal=causal, scale=scale, window=window))
    return out


def _has_positive_strides(x: GpuArray) -> bool:
    """TMA cannot read reversed or broadcast views."""
    return all(stride > 0 for stride, length in zip(x.strides, x.shape, strict=True) if length > 1)


def _copies_whole(x: GpuArray) -> bool:
    """Whether the kernel can read it in 16-byte pieces, with int32 offsets within a page, as it can most views."""
    steps = [stride for stride, length in zip(x.strides[:3], x.shape, strict=False) if length > 1]
    return all(step % 16 == 0 for step in (x.data.ptr, *steps)) and x.strides[3] == 2 and abs(x.strides[1]) < 1 << 26


class ArrayCheck(NamedTuple):
    dtype: str
    size: int

    @property
    def name(self) -> str:
        return f"{self.dtype} attention with heads of {self.size}"

    @property
    def limit(self) -> float:
        return TOLERANCES[self.dtype]

    def error(self, device: Device) -> float:
        shapes = ((1, 600), (3, 600), (70, 600), (70, 450))  # they reach each kernel, and split keys
        errors = [attention_error(device, *self, n_queries, n_keys, window=n_keys - 70) for n_queries, n_keys in shapes]
        return float(np.max(errors))


def attention_error(
    device: Device, dtype: str, size: int, n_queries: int, n_keys: int, *, batch: int = 1, heads: int = 2,
    kv_heads: int = 1, causal: bool = True, scale: float = 0.2, window: int | None = None,
) -> float:  # fmt: skip
    """The kernel's error on random inputs."""
    rng, shapes = np.random.default_rng(0), [(n_queries, heads), (n_keys, kv_heads), (n_keys, kv_heads)]
    arrays = [narrowed(rng.standard_normal((batch, *shape, size), np.float32), dtype) for shape in shapes]
    options: dict[str, Any] = {"causal": causal, "scale": scale, "window": window}
    found = attend(device, *map(device.upload, arrays), **options).get()
    q, k, v = map(widened, arrays)
    return relative_error(widened(found), plain_attention(q, k, v, **options))


def narrowed(x: NDArray[np.float32], dtype: str) -> NDArray[Any]:
    """As float16, or as the bits of the nearest bfloat16."""
    bits = x.view(np.uint32)
    return x.astype(np.float16) if dtype == "float16" else ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def widened(x: NDArray[Any]) -> NDArray[np.float32]:
    return x.astype(np.float32) if x.dtype == np.float16 else (x.astype(np.uint32) << 16).view(np.float32)
