"""Arrays for the kernels."""

import contextlib
import math
import mmap
from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from workbench.kernels.cpu.isa import CHUNK

SPARE_BYTES = 4 * CHUNK  # a kernel may read, and ignore, one chunk past the end
HUGE_PAGE = 2 << 20
ARENA_BYTES = 32 * HUGE_PAGE
Floats = NDArray[np.float32]


def allocate(shape: int | tuple[int, ...], dtype: DTypeLike = np.float32, used: float = 1.0) -> NDArray[Any]:
    """Zeros on a page edge. They take memory only once they are touched, and give it back when they are dropped.

    Only the share that is expected to be `used` gets huge pages, since the last one would be mostly waste.
    """
    count = math.prod(shape) if isinstance(shape, tuple) else shape
    n_bytes = count * np.dtype(dtype).itemsize + SPARE_BYTES
    try:
        memory = mmap.mmap(-1, n_bytes, access=mmap.ACCESS_COPY)
    except (OSError, OverflowError):
        raise MemoryError(f"cannot allocate {n_bytes / 1e9:,.1f} GB; lower n_ctx or n_ubatch") from None
    if n_bytes * used >= HUGE_PAGE:
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE, 0, int(n_bytes * used))
    return np.frombuffer(memory, dtype, count).reshape(shape)


class Arena:
    """Cuts small arrays out of large ones, so that they get huge pages too."""

    def __init__(self) -> None:
        self._rest = np.empty(0, np.uint8)

    def take(self, shape: tuple[int, ...]) -> NDArray[np.uint8]:
        if (n_bytes := math.prod(shape)) > ARENA_BYTES // 4:
            return allocate(shape, np.uint8)
        if n_bytes > len(self._rest):
            self._rest = allocate(ARENA_BYTES, np.uint8)
        taken, self._rest = self._rest[:n_bytes], self._rest[n_bytes + -n_bytes % mmap.PAGESIZE :]
        return taken.reshape(shape)


def padded(size: int) -> int:
    return size + -size % CHUNK


class Scratch:
    """Buffers with a row for each token of a step. Whoever asks with the same key and shape gets the same one."""

    def __init__(self, n_tokens: int) -> None:
        self.n_tokens, self._buffers = n_tokens, dict[Hashable, NDArray[Any]]()

    def of(self, key: Hashable, width: int, dtype: DTypeLike = np.float32, n_rows: int = 0) -> NDArray[Any]:
        shape = n_rows or self.n_tokens, width
        if (key, shape) not in self._buffers:
            self._buffers[key, shape] = allocate(shape, dtype)
        return self._buffers[key, shape]

    def in_order(self, count: int) -> NDArray[np.int32]:
        return self._buffers.setdefault(("in order", count), np.arange(count, dtype=np.int32))

    @property
    def n_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers.values())
