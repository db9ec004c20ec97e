"""What sequences leave on the GPU: pages of keys and values, laid out as in kernels/cuda/cache.cuh, and states."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench.backends.base import PAGE, Settings
from workbench.backends.cuda.attention import HEAD_SIZES, Tiling, head_bytes
from workbench.backends.cuda.compiler import HEADS, ROWS
from workbench.backends.cuda.device import Device, GpuArray, Launch, ceil_div
from workbench.graph import ops

type Pool = Literal["pages", "window pages", "states"]  # each has its own numbering
type Owner = int | ops.Recurrent  # a layer with attention, or an op with state

BITS = {"f16": 16, "q8_0": 8, "q4_0": 4}
SPARE: dict[Pool, int] = {"pages": 32, "window pages": 32, "states": 2}  # beyond what is needed, when a pool grows
MAX_SHARED_BYTES = 99 << 10  # for a block, on the smaller GPUs


def page_pool(windowed: object) -> Pool:
    return "window pages" if windowed else "pages"


class Page(NamedTuple):
    """A page of one layer."""

    heads: ops.Heads
    bits: tuple[int, int]  # of keys and of values

    @property
    def quantized(self) -> bool:
        return min(self.bits) < 16

    @property
    def sizes(self) -> list[int]:
        """Of a key and a value as they are stored: in whole blocks, if quantized."""
        block = 32 if self.quantized else 1
        return [ceil_div(size, block) * block for size in (self.heads.key_size, self.heads.value_size)]

    @property
    def half_bytes(self) -> list[int]:
        return [self.heads.n_kv * each for each in map(head_bytes, self.bits, self.sizes)]

    def halves(self, pages: GpuArray) -> list[tuple[GpuArray, int, int, int]]:
        """The kernels' `Cached` keys and values."""
        parts = zip((0, self.half_bytes[0]), self.bits, self.sizes, strict=True)
        return [(pages[0, start:], sum(self.half_bytes), bits, size) for start, bits, size in parts]

    def tiling(self, decoding: bool) -> Tiling | None:
        """None if the tensor-core kernel cannot take these heads."""
        tiling = Tiling(self.sizes[0], decoding, False, self.bits)
        fits = tiling.size == self.sizes[1] and tiling.shared_bytes <= MAX_SHARED_BYTES
        return tiling if fits and tiling.size in HEAD_SIZES else None


class Cache:
    """It starts with room for `n_ctx` tokens in a few sequences. Many short ones, windows and states may need more."""

    def __init__(self, program: ops.Program, settings: Settings) -> None:
        bits = BITS[settings.type_k], BITS[settings.type_v]
        self.pages = {layer: Page(heads, bits) for layer, heads in program.cached_layers.items()}
        self.items: dict[Owner, tuple[Pool, int]] = {
            **{layer: (page_pool(page.heads.window), sum(page.half_bytes)) for layer, page in self.pages.items()},
            **{op: ("states", 4 * op.state_floats) for op in program.recurrent_ops},
        }
        n_pages = ceil_div(settings.n_ctx, PAGE) + 8
        self.counts = {"pages": n_pages, "window pages": min(n_pages, settings.ring_pages(program.window)), "states": 2}
        self.arrays: dict[Owner, GpuArray] = {}

    @property
    def n_bytes(self) -> int:
        return sum(self.counts[pool] * size for pool, size in self.items.values())

    def allocate(self, device: Device, before_moving: Callable[[], None]) -> None:
        self.device, self.before_moving = device, before_moving
        for owner, (pool, size) in self.items.items():
            self.arrays[owner] = device.empty((self.counts[pool], size), np.uint8)

    def reach(self, pool: Pool, number: int) -> None:
        """Make sure that this page or slot exists."""
        if number < self.counts[pool]:
            return
        self.before_moving()
        for owner in list(self._of(pool)):  # one at a time, so that the whole is never held twice
            old = self.arrays[owner]
            new = self.device.empty((number + SPARE[pool], old.shape[1]), np.uint8)
            new.data.copy_from_device_async(old.data, min(old.nbytes, new.nbytes))
            self.arrays[owner] = new
            self.device.free_bytes()
        self.counts[pool] = number + SPARE[pool]

    def copy_page(self, source: int, target: int, windowed: bool) -> None:
        self.reach(page_pool(windowed), max(source, target))
        for pages in self._of(page_pool(windowed)).values():
            pages[target].data.copy_from_device_async(pages[source].data, pages[source].nbytes)

    def fill_pages(self, numbers: NDArray[np.int32], values: NDArray[np.float16], windowed: bool) -> None:
        """In a quantized page, `values` serve as the scales, and their bytes as the codes."""
        self.reach(page_pool(windowed), int(numbers.max(initial=0)))
        if len(numbers) and (layers := self._of(page_pool(windowed)).values()):
            page = self.device.upload(np.resize(values, max(pages.shape[1] // 2 for pages in layers)))
            targets = self.device.upload(np.unique(numbers))
            arguments = [(page, None, pages, targets, pages.shape[1] // 16) for pages in layers]
            self.device.run([Launch(ROWS, "copy_rows", (len(targets),), 256, each) for each in arguments])

    def read(self, layer: int, slots: NDArray[np.int32]) -> tuple[GpuArray, GpuArray]:
        """The keys and values in these slots, as float16 (slots, kv heads, size)."""
        page, where = self.pages[layer], self.device.upload(slots.astype(np.int32))
        grid, sizes = (len(slots), page.heads.n_kv), (page.heads.key_size, page.heads.value_size)
        keys, values = (self.device.empty((*grid, size), np.float16) for size in sizes)
        for half, out in zip(page.halves(self.arrays[layer]), (keys, values), strict=True):
            self.device.run([Launch(HEADS, "read_cache", grid, 32, (where, half, out.shape[2], out))])
        return keys, values

    def _of(self, pool: Pool) -> dict[Owner, GpuArray]:
        return {owner: array for owner, array in self.arrays.items() if self.items[owner][0] == pool}
