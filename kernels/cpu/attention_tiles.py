"""The vector arithmetic of `attention.py`, for a tile of query rows and a block of pages."""

import math
from collections.abc import Iterator

from workbench.kernels.cpu.isa import CHUNK, LANES
from workbench.kernels.cpu.matmul_tiles import add_products, in_registers
from workbench.kernels.cpu.pages import PAGE, Tile
from workbench.kernels.cpu.vector import Emitter, Ptr, Variable, Vec

STATE = 2 * LANES  # floats for each row: its running maximum, then its running sum spread over the lanes
NO_SCORE = -1e38  # finite, so that a row that has seen no key yet gives exp(-inf - NO_SCORE) = 0, not NaN
# A partial result is a header with these two floats, then the unnormalized sum of weighted values in whole chunks.
ROW_MAX = 0
ROW_SUM = 1
PARTIAL_HEADER = LANES
type Totals = dict[tuple[int, int], Variable]  # by row, and half of the 32 lanes


def start_row(
    v: Emitter, kind: Tile, q: Ptr, size: Vec, scale: Vec, query: Ptr, sums: Ptr, value_chunks: Vec, state: Ptr
) -> None:
    stride = v.isa.tile_rows * CHUNK
    for chunk in v.loop((size + CHUNK - 1) // CHUNK):
        (query + chunk * stride).store(kind.rotated(v, (q + chunk * CHUNK).load_first(size - chunk * CHUNK)) * scale)
    _reset_row(v, state, sums, value_chunks)


def _reset_row(v: Emitter, state: Ptr, sums: Ptr, value_chunks: Vec) -> None:
    for chunk in v.loop(value_chunks):
        _rows(v, sums, chunk).store(v.constant(0.0, lanes=CHUNK))
    state.store(v.constant(NO_SCORE))
    (state + LANES).store(v.constant(0.0))


def export_partial(v: Emitter, tile: Tile, state: Ptr, sums: Ptr, value_chunks: Vec, partial: Ptr) -> None:
    """Writes a row's `state` and `sums` as a partial result, and resets them for the next segment."""
    partial[ROW_MAX] = state[0]
    partial[ROW_SUM] = (state + LANES).load().reduce()
    for chunk in v.loop(value_chunks):
        (partial + PARTIAL_HEADER + chunk * CHUNK).store(tile.rotated(v, _rows(v, sums, chunk).load(CHUNK)))
    _reset_row(v, state, sums, value_chunks)


def merge_partial(v: Emitter, total: Ptr, partial: Ptr, value_chunks: Vec) -> None:
    """Adds `partial` to `total`, both rescaled to the larger row maximum. Adding an empty partial is exact."""
    row_max = v.maximum(partial[ROW_MAX], total[ROW_MAX])
    factors = v.exp2(v.join([total[ROW_MAX], partial[ROW_MAX]] * 2) - row_max)
    total_factor = factors.lane(0)
    partial_factor = factors.lane(1)
    total[ROW_MAX] = row_max
    total[ROW_SUM] = total[ROW_SUM] * total_factor + partial[ROW_SUM] * partial_factor
    for chunk in v.loop(value_chunks):
        offset = chunk * CHUNK + PARTIAL_HEADER
        rescaled = (total + offset).load(CHUNK) * total_factor
        (total + offset).store(v.fma((partial + offset).load(CHUNK), partial_factor, rescaled))


def score(
    v: Emitter, kind: Tile, count: Vec, queries: Ptr, key_chunks: Vec, keys: Ptr, pages: Ptr, n_pages: Vec,
    page_bytes: Vec, scores: Ptr,
) -> None:  # fmt: skip
    """scores[page][row][key] = query · key, while the pages' values are fetched."""
    for n_rows, halves in passes(v, count):
        for page in v.loop(n_pages):
            for cells in halves:
                totals = {cell: Variable(v.constant(0.0)) for cell in cells}
                for chunk in v.loop(key_chunks):
                    tile, rows = (
                        keys + pages[page].to_i64() * page_bytes + chunk * kind.n_bytes,
                        _rows(v, queries, chunk),
                    )
                    _multiply(v, kind, totals, rows, CHUNK, tile, tile + key_chunks * kind.n_bytes)
                for (row, half), total in totals.items():
                    (scores + page * (n_rows * PAGE) + row * PAGE + half * LANES).store(total.get())


def mask(v: Emitter, scores: Ptr, n_rows: Vec, n_pages: Vec, first: Vec, end: Vec) -> None:
    """Unseen keys are replaced, not multiplied by zero: past its end a page may hold NaN."""
    for page in v.loop(n_pages):
        line, key = scores + page * n_rows * PAGE, v.constant(range(PAGE), "i32") + (page * PAGE).to_i32()
        line.store(v.where((key >= first.to_i32()) & (key < end.to_i32()), line.load(PAGE), -math.inf))


def soften(v: Emitter, scores: Ptr, n_rows: Vec, n_pages: Vec, states: Ptr, rescales: Ptr) -> None:
    """The online softmax: turns the rows' scores into weights, and gives the factors for their earlier sums."""
    lanes = 8 if v.isa.register_bits == 256 else LANES  # sixteen registers have no room for more beside the series
    for row in v.loop(n_rows):
        state = states + row * STATE
        before = state.load(lanes)
        largest = Variable(before)
        for page in v.loop(n_pages):
            line = (scores + (page * n_rows + row) * PAGE).load(PAGE)
            largest.set(v.maximum(line.fold(*range(LANES, lanes - 1, -8), combine=v.maximum), largest.get()))
        state.store(peak := largest.get().reduce(v.maximum).splat(lanes))
        rescales[row] = (before - peak).lane(0)
    rescales.store(v.exp2(rescales.load_first(n_rows).pick(range(LANES))))
    for row in v.loop(n_rows):
        state = states + row * STATE
        peak, total = state.load(lanes), Variable((state + LANES).load(lanes) * rescales[row])
        for page in v.loop(n_pages):
            for at in range(0, PAGE, lanes):
                part = scores + (page * n_rows + row) * PAGE + at
                part.store(weights := v.exp2(part.load(lanes) - peak))
                total.set(total.get() + weights)
        (state + LANES).store(total.get())


def mix(
    v: Emitter, kind: Tile, count: Vec, weights: Ptr, n_keys: Vec, keys: Ptr, values: Ptr, pages: Ptr, ahead: Vec,
    page_bytes: Vec, sums: Ptr, value_chunks: Vec, rescales: Ptr,
) -> None:  # fmt: skip
    """sums = sums * rescale + weights @ values, while the keys of the pages `ahead` are fetched."""
    for n_rows, halves in passes(v, count):
        for chunk in v.loop(value_chunks):
            for cells in halves:
                at = {(row, half): _rows(v, sums, chunk) + row * CHUNK + half * LANES for row, half in cells}
                totals = {cell: Variable(at[cell].load() * rescales[cell[0]]) for cell in cells}
                for page in v.loop((n_keys + PAGE - 1) // PAGE):
                    tile = values + pages[page].to_i64() * page_bytes + chunk * kind.n_bytes
                    upcoming = keys + pages[page + ahead].to_i64() * page_bytes + chunk * kind.n_bytes
                    n_lines = v.minimum(n_keys - page * PAGE, PAGE)
                    _multiply(v, kind, totals, weights + page * (n_rows * PAGE), n_lines, tile, upcoming)
                for cell, total in totals.items():
                    at[cell].store(total.get())


def _rows(v: Emitter, tile: Ptr, chunk: Vec) -> Ptr:
    return tile + chunk * (v.isa.tile_rows * CHUNK)


def passes(v: Emitter, count: Vec) -> Iterator[tuple[int, list[list[tuple[int, int]]]]]:
    for n_rows in v.cases(count, range(1, v.isa.tile_rows + 1)):
        yield n_rows, [[(row, half) for row in range(n_rows) for half in halves] for halves in in_registers(v, n_rows)]


def _multiply(v: Emitter, kind: Tile, totals: Totals, rows: Ptr, count: Vec | int, tile: Ptr, upcoming: Ptr) -> None:
    """totals += rows @ tile. A quantized tile's scales stay out of the loop: they belong to the tokens."""
    together = (0, 0) in totals and (0, 1) in totals and kind.bits < 32
    step, scales = kind.n_bytes // CHUNK, (tile + kind.code_bytes).view("f16")

    def vector(line: Vec, half: int) -> Vec:
        if not (together and half):
            (upcoming + (line * step if together else (line + half * CHUNK) * (step // 2))).prefetch()
        return kind.vector(tile, line, half)

    if kind.bits >= 16:
        add_products(v, totals, rows, count, vector)
    elif kind.of_keys:
        add_products(v, parts := {cell: Variable(v.constant(0.0)) for cell in totals}, rows, count, vector)
        for (row, half), total in totals.items():
            total.set(v.fma(parts[row, half].get(), (scales + half * LANES).load(), total.get()))
    else:
        scaled = v.local_floats(v.isa.tile_rows * CHUNK)
        for row in {row for row, _ in totals}:
            (scaled + row * CHUNK).store((rows + row * CHUNK).load(CHUNK) * scales.load(CHUNK))
        add_products(v, totals, scaled, count, vector)
