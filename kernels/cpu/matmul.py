"""Matrix products with packed weights (see `layout.py`), for any number of tokens.

A tile is two panels (32 weight rows) by up to 12 tokens. Its 24 integer sums stay in registers for a chunk, and each
quad of weights meets every token, so nearly every instruction is a dot product. With one tile the weights are
unpacked on the way, and a few streams of them are read once, at the speed of memory. With many, a slab of them is
unpacked into the L1 cache, and the tiles stream past it. The arithmetic is the same, so a token's result does not
depend on the tile it falls in. AMX (see `amx.py`) rounds differently, so `routing.py` selects it for each sequence.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from workbench.kernels.cpu import amx
from workbench.kernels.cpu import matmul_tiles as tiles
from workbench.kernels.cpu.bridge import F32, I32, U8, Body, compiled, traced
from workbench.kernels.cpu.dot import Dot
from workbench.kernels.cpu.encode import chunk_room, dots_for
from workbench.kernels.cpu.isa import CHUNK, LANES, Isa
from workbench.kernels.cpu.layout import SLAB_CHUNKS, Layout
from workbench.kernels.cpu.routing import RUN_ROWS, RUN_WORDS, tile_tokens

PREFETCH_BYTES = 2048
UNPACK_TILES = 3  # with fewer, unpacking into memory costs more than it saves
L2_BYTES = 1 << 19  # a run whose input is larger reads each slab of it once for several tasks
SHARING_TASKS = 8
SLAB_AT = SHARING_TASKS * RUN_ROWS * CHUNK  # in the scratch, after the sums
SCRATCH_FLOATS = SLAB_AT + 2 * SLAB_CHUNKS * amx.TILE_BYTES // 4


class Matmul(NamedTuple):
    """A task is a panel of `first` and one of `second`, for a run of tiles (see `routing.py`).

    They are the two halves of one matrix, unless the finish is an activation: then it is activation(first) * second.
    """

    first: U8
    second: U8
    expert_bytes: int
    panel_bytes: int
    n_panels: int
    n_blocks: int
    encoded: U8
    units: F32
    runs: I32
    finish: int
    operand: F32  # the rows to add, or the cap
    out: F32
    out_stride: int


def matmul(isa: Isa, layout: Layout) -> Body:
    dot, wide_dot = dots_for(isa, layout.encoding)
    most, chunk_bytes, block_chunks = dot.tile_rows, chunk_room(isa, layout.encoding), layout.block_chunks
    streamed, finish, on_amx = _streamed(dot, layout), traced(isa, tiles.finish), wide_dot != dot
    in_slabs = on_tiles = streamed
    if quantized := layout.encoding.code_bits:
        tile = traced(isa, tiles.tile, layout.unpacked, layout.pace // UNPACK_TILES + 1)
        in_slabs = _in_slabs(dot, layout, traced(isa, tiles.unpack_slab, layout), layout.unpacked.block_bytes, tile)
    if on_amx:
        tile = traced(isa, amx.tile, layout.pace)
        on_tiles = _in_slabs(wide_dot, layout, traced(isa, amx.unpack_slab, layout), amx.TILE_BYTES, tile)
    configure, release = (traced(isa, step if on_amx else lambda *_: None) for step in (amx.configure, amx.release))

    @compiled
    def multiply(a: Matmul, rows: I32, panel: int, n_tasks: int, gap: int, sums: F32) -> None:
        """Does `n_tasks` side by side, whose panels are `gap` apart."""
        n_rows, x = rows[2], a.encoded + rows[1] * a.n_blocks * block_chunks * chunk_bytes
        weights, gap_bytes = rows[0] * a.expert_bytes + panel * a.panel_bytes, gap * a.panel_bytes
        uses_amx = on_amx and rows[3] != 0
        task_floats = (n_rows + LANES - 1) // LANES * LANES * CHUNK if uses_amx or n_rows > most else n_rows * CHUNK
        for i in range(n_tasks * task_floats):
            sums[i] = 0
        if uses_amx:
            configure(sums + SLAB_AT)
            on_tiles(a, x, n_rows, weights, n_tasks, gap_bytes, sums, task_floats)
            release()
        elif quantized and n_rows > (UNPACK_TILES - 1) * most:
            in_slabs(a, x, n_rows, weights, n_tasks, gap_bytes, sums, task_floats)
        else:
            streamed(a, x, n_rows, weights, n_tasks, gap_bytes, sums, task_floats)
        for task in range(n_tasks):
            at, totals = rows[1] * a.out_stride + (panel + task * gap) * LANES, sums + task * task_floats
            finish(a.finish, n_rows, totals, a.units + rows[1], a.operand, a.out, at, a.out_stride, a.n_panels * LANES)

    def run(a: Matmul, begin: int, end: int, sums: F32) -> None:
        while begin < end:
            rows, panel = a.runs + begin // a.n_panels * RUN_WORDS, begin % a.n_panels
            count, input_bytes = min(end - begin, a.n_panels - panel), rows[2] * a.n_blocks * block_chunks * chunk_bytes
            shares = quantized and rows[2] > UNPACK_TILES * most and input_bytes > L2_BYTES
            is_short = rows[2] <= most  # then it takes two tasks: four streams come from memory faster than two
            half, step = (count + 1) // 2, SHARING_TASKS if shares else 1
            for turn in range(half if is_short else (count + step - 1) // step):
                n_tasks = 1 + (turn + half < count) if is_short else min(step, count - turn * step)
                multiply(a, rows, panel + turn * step, n_tasks, half if is_short else 1, sums)
            begin += count

    return run


def _streamed(dot: Dot, layout: Layout) -> Callable[..., None]:
    """Each tile unpacks the weights for itself. Only a single tile may have several tasks."""
    most, record_bytes, tokens_per_tile = dot.tile_rows, dot.record_bytes, compiled(tile_tokens)
    block_bytes, block_chunks = layout.block_bytes, layout.block_chunks
    tile = traced(dot.isa, tiles.tile, layout, layout.pace * dot.isa.prefetches_streams)

    def multiply(a: Matmul, x: U8, n_rows: int, weights: int, n_tasks: int, gap_bytes: int, sums: F32, _: int) -> None:
        per_tile = tokens_per_tile(n_rows, most, 1)
        for block in range(0, a.n_blocks, SLAB_CHUNKS // block_chunks):
            n_blocks, at = min(SLAB_CHUNKS // block_chunks, a.n_blocks - block), weights + block * block_bytes
            for index in range((n_rows + most - 1) // most):
                count, totals = min(per_tile, n_rows - index * per_tile), sums + index * per_tile * CHUNK
                soon = a.first + at + PREFETCH_BYTES, a.second + at + PREFETCH_BYTES
                tile(count, n_blocks, x, totals, n_tasks, gap_bytes, a.first + at, a.second + at, *soon)
                x = x + count * n_blocks * block_chunks * record_bytes

    return compiled(multiply)


def _in_slabs(dot: Dot, layout: Layout, unpack: Any, unpacked_bytes: int, tile: Any) -> Callable[..., None]:
    """A slab is unpacked once for all the tiles, and each of them fetches its share of the next."""
    most, granule, record_bytes, tokens_per_tile = dot.tile_rows, dot.granule, dot.record_bytes, compiled(tile_tokens)
    block_bytes, block_chunks = layout.block_bytes, layout.block_chunks
    as_bytes, slab_bytes = traced(dot.isa, lambda v, p: p, returns="U8"), SLAB_CHUNKS * unpacked_bytes

    def multiply(
        a: Matmul, x: U8, n_rows: int, weights: int, n_tasks: int, gap_bytes: int, sums: F32, task_floats: int
    ) -> None:
        n_tiles, per_tile = (n_rows + most - 1) // most, tokens_per_tile(n_rows, most, granule)
        slab = as_bytes(sums + SLAB_AT)
        for block in range(0, a.n_blocks, SLAB_CHUNKS // block_chunks):
            n_blocks, at = min(SLAB_CHUNKS // block_chunks, a.n_blocks - block), weights + block * block_bytes
            size = n_blocks * block_chunks
            for task in range(n_tasks):
                unpack(a.first + at + task * gap_bytes, n_blocks, slab)
                unpack(a.second + at + task * gap_bytes, n_blocks, slab + slab_bytes)
                upcoming = at + ((task + 1) * gap_bytes if task + 1 < n_tasks else n_blocks * block_bytes)
                for index in range(n_tiles):
                    row, ahead = index * per_tile, upcoming + index * n_blocks * block_bytes // n_tiles
                    tile(
                        min(per_tile, n_rows - row), size, x + row * size * record_bytes,
                        sums + task * task_floats + row * CHUNK, 1, 0, slab, slab + slab_bytes,
                        a.first + ahead, a.second + ahead,
                    )  # fmt: skip
            x = x + n_rows * size * record_bytes

    return compiled(multiply)
