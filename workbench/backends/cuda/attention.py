"""Launches of attention.cu and attention_decode.cu, for the model's paged cache and for plain arrays."""

import math
from typing import Any, NamedTuple

from workbench.backends.base import PAGE
from workbench.backends.cuda.compiler import Module
from workbench.backends.cuda.device import Device, GpuArray, Launch, ceil_div

HEAD_SIZES = (64, 80, 96, 128, 256, 512)
DECODE_HEAD_SIZES = (64, 128)  # of attention_decode.cu
FEW_ROWS = 64  # (token, head of a group) pairs; a sequence with no more goes to the decoding kernel
LOG2_E = math.log2(math.e)
EVERYTHING = 1 << 30  # a reach that hides no key, and still leaves room in an int32


def head_bytes(bits: int, size: int) -> int:
    """Of one head's keys, or values, in a page; see kernels/cuda/cache.cuh."""
    return PAGE * size * bits // 8 + (PAGE * size // 16 if bits < 16 else 0)


class Tiling(NamedTuple):
    size: int
    decoding: bool
    bfloat16: bool = False
    bits: tuple[int, int] = (16, 16)  # of keys and of values

    @property
    def constants(self) -> dict[str, int]:
        if self.size > 256:  # only just fits in shared memory
            return {"WARPS": 2 if self.decoding else 4, "TILES": 1, "KEYS": 32, "SLOTS": 2}
        if self.decoding:
            return {"WARPS": 1, "TILES": 1, "KEYS": 32, "SLOTS": 4}
        large = self.size > 128  # the outputs alone then fill half the registers
        lean = not large and self.bits == (16, 16)
        return {"WARPS": 4, "TILES": 2 if lean else 1, "KEYS": 32 if large else 64, "SLOTS": 3}

    @property
    def module(self) -> Module:
        bits = {"K_BITS": self.bits[0], "V_BITS": self.bits[1]}
        return Module.of("attention.cu", HEAD=self.size, BRAIN=self.bfloat16, **bits, **self.constants)

    @property
    def rows(self) -> int:
        return 16 * self.constants["WARPS"] * self.constants["TILES"] // ceil_div(self.size, 256)

    @property
    def shared_bytes(self) -> int:
        """The queries, the ring, and a tile to dequantize into."""
        n_keys, row = self.constants["KEYS"], 2 * (self.size + 8)
        slot = n_keys * row if 16 in self.bits else n_keys // PAGE * head_bytes(max(self.bits), self.size)
        return self.rows * row + self.constants["SLOTS"] * slot + (n_keys * row if min(self.bits) < 16 else 0)

    def most_blocks(self, device: Device) -> int:
        """About as many as run at once."""
        return device.n_multiprocessors * (4 if self.decoding else 2)

    def partial_floats(self, device: Device) -> int:
        """The most that split keys can need: they are split only until the GPU is full."""
        return self.most_blocks(device) * self.rows * (self.size + 2)


class Work(NamedTuple):
    """Sequences that one launch attends over. In a paged cache, the counts are upper bounds."""

    tiling: Tiling
    n_sequences: int
    n_queries: int
    n_keys: int
    n_kv: int
    group: int

    @property
    def uses_decode_kernel(self) -> bool:
        return self.n_queries == 1 and self.tiling.size in DECODE_HEAD_SIZES and self.tiling.bits == (16, 16)

    @property
    def n_tiles(self) -> int:
        return ceil_div(self.n_queries * self.group, 8 if self.uses_decode_kernel else self.tiling.rows)

    def n_splits(self, device: Device) -> int:
        if self.uses_decode_kernel:  # up to 256 keys, a second round costs less than the `combine` launch
            max_blocks = 2 * device.n_multiprocessors
            max_splits = self.n_keys // 128 if self.n_keys > 256 else 1
        else:
            max_blocks = self.tiling.most_blocks(device)
            max_splits = self.n_keys // (64 if self.tiling.decoding else 256)
        return max(1, min(max_blocks // (self.n_tiles * self.n_kv * self.n_sequences), max_splits, 64))

    def launches(
        self,
        device: Device,
        qkv: list[tuple[Any, ...]],
        out: GpuArray,
        partials: GpuArray,
        *,
        scale: float,
        causal: bool = True,
        window: int | None = None,
        spans: GpuArray = None,
        pages: GpuArray = None,
        projections: tuple[object, ...] = (),
    ) -> list[Launch]:
        """`qkv` are the kernel's three `Array`s, and `projections` the decode kernel's `Projections`."""
        tiling, n_splits = self.tiling, self.n_splits(device)
        batch = (spans, pages, self.n_queries, self.n_keys, self.group, n_splits, partials, out, out.itemsize == 4)
        grid = (self.n_tiles * n_splits, self.n_kv, self.n_sequences)
        arguments: tuple[object, ...]
        if self.uses_decode_kernel:
            module = get_decode_module(tiling.size, tiling.bfloat16)
            arguments = (batch, *qkv, keys_behind(window), scale * LOG2_E, projections or (None,) * 7)
            attend = Launch(module, "attend_decode", grid, 256, arguments, 272 * tiling.size + 1536)
        else:
            module, threads = tiling.module, 32 * tiling.constants["WARPS"]
            arguments = (batch, *qkv, keys_behind(window), 0 if causal else EVERYTHING, scale * LOG2_E)
            attend = Launch(module, "attend", grid, threads, arguments, tiling.shared_bytes)
        combine = Launch(module, "combine", (self.n_queries * self.group, *grid[1:]), tiling.size // 2, (batch,))
        return [attend, combine] if n_splits > 1 else [attend]


def get_decode_module(size: int, is_bf16: bool) -> Module:
    return Module.of("attention_decode.cu", HEAD=size, BRAIN=is_bf16)


def keys_behind(window: int | None) -> int:
    return min(window or EVERYTHING, EVERYTHING) - 1
