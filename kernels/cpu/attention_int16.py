"""Attention's two products in 16-bit integers, of which an x86 multiplies twice as many at a time as floats.

Rows (queries, or weights) and columns (a key, or one dimension of a block's values) are each scaled to a length of
32,767 and rounded, so no dot product of two of them can overflow 32 bits. Its error has a deviation of 1.25e-5 times
the two lengths: on SmolLM2, a third of what keeping the cache in float16 costs. Rounding a block of the cache pays
once many query rows share it.

A word holds elements i and i + 16 of a chunk, so nothing crosses lanes.
"""

from functools import partial

from workbench.kernels.cpu.attention_tiles import passes
from workbench.kernels.cpu.isa import CHUNK, LANES
from workbench.kernels.cpu.matmul_tiles import add_products
from workbench.kernels.cpu.pages import Tile
from workbench.kernels.cpu.vector import ROUNDER, Emitter, Ptr, Variable, Vec

LENGTH = 32767.0
# Outliers make queries and keys long. Past this product of their scales, a weight could be off by over 0.14%.
COARSEST = 160 / LENGTH**2
TILE_WORDS = LANES * CHUNK
TINY = 1e-30  # squares start from it: no length is zero, and no sum is a slow denormal


def _words(low: Vec, high: Vec, factor: Vec) -> Vec:
    low, high = (low.v.fma(x, factor, ROUNDER).view("i32") for x in (low, high))
    return low & 0xFFFF | high << 16


def _line(tile: Ptr, line: Vec, half: int) -> Vec:
    return (tile + line * CHUNK + half * LANES).load()


def round_row(v: Emitter, row: Ptr, n_chunks: Vec, step: Vec, out: Ptr) -> Vec:
    """The words take the first half of each chunk of `out`, which may be `row`. Returns their scale."""
    squares = Variable(v.constant(TINY, lanes=CHUNK))
    for chunk in v.loop(n_chunks):
        x = (row + chunk * step).load(CHUNK)
        squares.set(v.fma(x, x, squares.get()))
    length = v.sqrt(squares.get().reduce())
    for chunk in v.loop(n_chunks):
        low, high = ((row + chunk * step + half * LANES).load() for half in (0, 1))
        (out + chunk * step).view("i32").store(_words(low, high, LENGTH / length))
    return length * (1 / LENGTH)


def round_columns(
    v: Emitter, kind: Tile, tiles: Ptr, pages: Ptr, n_pages: Vec, page_bytes: Vec, n_chunks: Vec, out: Ptr
) -> Vec:
    """A block of the cache, as strips of 32 columns: each is their scales, then its tiles as [16][column] words.

    Returns the largest scale.
    """
    n_strips, n_tiles = (n_pages, n_chunks) if kind.of_keys else (n_chunks, n_pages)
    longest = Variable(v.constant(0.0))
    for strip in v.loop(n_strips):

        def lines(index: Vec, line: Vec, half: int, strip: Vec = strip) -> list[Vec]:
            page, chunk = (strip, index) if kind.of_keys else (index, strip)
            tile = tiles + pages[page].to_i64() * page_bytes + chunk * kind.n_bytes
            return [kind.scaled_vector(tile, at, half) for at in (line, line + LANES)]

        scales = out + strip * (CHUNK + n_tiles * TILE_WORDS)
        squares = [[Variable(v.constant(TINY)) for _ in range(2)] for _ in range(2)]
        for index in v.loop(n_tiles):
            for line in v.loop(LANES):
                for half in (0, 1):
                    for total, x in zip(squares[half], lines(index, line, half), strict=True):
                        total.set(v.fma(x, x, total.get()))
        lengths = [v.sqrt(low.get() + high.get()) for low, high in squares]
        for half, length in enumerate(lengths):
            (scales + half * LANES).store(length * (1 / LENGTH))
            longest.set(v.maximum(length, longest.get()))
        for index in v.loop(n_tiles):
            for line in v.loop(LANES):
                for half, length in enumerate(lengths):
                    (low, high), words = lines(index, line, half), scales + CHUNK + index * TILE_WORDS + line * CHUNK
                    (words + half * LANES).view("i32").store(_words(low, high, LENGTH / length))
    return longest.get().reduce(v.maximum) * (1 / LENGTH)


def multiply(
    v: Emitter, of_keys: bool, count: Vec, rows: Ptr, scales: Ptr, n_tiles: Vec, strips: Ptr, n_strips: Vec, out: Ptr,
    rescales: Ptr,
) -> None:  # fmt: skip
    """out[strip][row] = rows[tile][row] @ the strip's tiles. With values, it adds what `out` held, rescaled."""
    for n_rows, halves in passes(v, count):
        tile_step, score_step = v.isa.tile_rows * CHUNK, n_rows * CHUNK
        row_step, out_step = (tile_step, score_step) if of_keys else (score_step, tile_step)
        for index in v.loop(n_strips):
            strip = strips + index * (CHUNK + n_tiles * TILE_WORDS)
            for cells in halves:
                totals = {cell: Variable(v.constant(0, "i32")) for cell in cells}
                for tile in v.loop(n_tiles):
                    words = partial(_line, (strip + CHUNK + tile * TILE_WORDS).view("i32"))
                    add_products(v, totals, (rows + tile * row_step).view("i32"), LANES, words)
                for (row, half), total in totals.items():
                    cell = out + index * out_step + row * CHUNK + half * LANES
                    result = total.get().to_float() * (strip + half * LANES).load() * scales[row]
                    cell.store(result if of_keys else v.fma(cell.load(), rescales[row], result))
