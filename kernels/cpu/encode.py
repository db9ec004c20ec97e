"""Prepares a matmul's input: normalises each row, and writes it as the records of `layout.py`."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from workbench.kernels.cpu import amx
from workbench.kernels.cpu.bridge import F32, I32, U8, Body, compiled, traced
from workbench.kernels.cpu.dot import Dot, dot_for
from workbench.kernels.cpu.isa import CHUNK, Isa
from workbench.kernels.cpu.layout import SLAB_CHUNKS, Encoding
from workbench.kernels.cpu.routing import RUN_WORDS, tile_tokens
from workbench.kernels.cpu.rows import inverse_rms
from workbench.kernels.cpu.vector import Emitter, Ptr, Variable, Vec


class Encode(NamedTuple):
    """A task is a routed row (see `routing.py`). Rows are padded to whole chunks."""

    x: F32
    width: int
    gain: F32  # ones, if there is no norm
    epsilon: float  # negative, if there is no norm
    sources: I32
    run_of: I32
    runs: I32
    encoded: U8
    units: F32  # what each row was divided by


def dots_for(isa: Isa, encoding: Encoding) -> tuple[Dot, Dot]:
    """For runs without AMX, and for runs with it."""
    dot = dot_for(isa, encoding)
    return dot, amx.Amx(isa, encoding) if isa.has_amx and encoding.code_bits else dot


def chunk_room(isa: Isa, encoding: Encoding) -> int:
    """The bytes set aside for each chunk of each row."""
    return max(dot.record_bytes for dot in dots_for(isa, encoding))


def encode(isa: Isa, encoding: Encoding) -> Body:
    dots, room = dots_for(isa, encoding), chunk_room(isa, encoding)
    (short, long), on_amx = map(_row_encoder, dots), dots[0] != dots[1]

    def run(a: Encode, begin: int, end: int, scratch: F32) -> None:
        for row in range(begin, end):
            words = a.runs + RUN_WORDS * a.run_of[row]
            start = words[1]
            n_rows = words[2]
            records = a.encoded + start * ((a.width + CHUNK - 1) // CHUNK) * room
            if on_amx and words[3] != 0:
                a.units[row] = long(a, a.sources[row], row - start, n_rows, records, scratch)
            else:
                a.units[row] = short(a, a.sources[row], row - start, n_rows, records, scratch)

    return run


@functools.cache
def _row_encoder(dot: Dot) -> Callable[..., float]:
    record_bytes, most, granule, tokens_per_tile = dot.record_bytes, dot.tile_rows, dot.granule, compiled(tile_tokens)
    factor_of, unit_of = traced(dot.isa, inverse_rms, returns="float32"), traced(dot.isa, _unit, dot, returns="float32")
    encode_slab = traced(dot.isa, _encode_slab, dot)

    def encode_row(a: Encode, source: int, row: int, n_rows: int, records: U8, scratch: F32) -> float:
        n_chunks, per_tile = (a.width + CHUNK - 1) // CHUNK, tokens_per_tile(n_rows, most, granule)
        x, first = a.x + source * n_chunks * CHUNK, row - row % per_tile
        factor, count = factor_of(x, a.width, a.epsilon) if a.epsilon >= 0 else 1.0, min(per_tile, n_rows - first)
        unit: float = unit_of(x, a.width, factor, a.gain)
        for slab in range(0, n_chunks, SLAB_CHUNKS):
            at, width = slab * CHUNK, min(SLAB_CHUNKS * CHUNK, a.width - slab * CHUNK)
            record = slab * n_rows + first * min(SLAB_CHUNKS, n_chunks - slab) + row - first
            encode_slab(
                x + at,
                width,
                factor / unit,
                a.gain + at,
                records + record * record_bytes,
                count * record_bytes,
                scratch,
            )
        return unit

    return compiled(encode_row)


def _unit(v: Emitter, dot: Dot, row: Ptr, size: Vec, factor: Vec, gain: Ptr) -> Vec:
    """The least power of two in which a chunk's scales fit 16 bits, and its dot products 32."""
    if not dot.has_whole_scales:
        return v.constant(1.0).lane(0)
    largest = Variable(v.constant(0, "i32", CHUNK))
    for chunk in v.loop((size + CHUNK - 1) // CHUNK):
        largest.set(v.maximum(_chunk(row, size, gain, chunk).size_bits(), largest.get()))
    most_in_a_chunk = largest.get().view("f32").reduce() * factor + 1e-25
    return ((most_in_a_chunk * (2 / 126 / 32_000)).view("i32") & 0x7F800000).view("f32")


def _encode_slab(
    v: Emitter, dot: Dot, row: Ptr, size: Vec, factor: Vec, gain: Ptr, records: Ptr, step: Vec, held: Ptr
) -> None:
    """In two loops, since the CPU overlaps the turns of a short one but waits out each turn of a long one."""
    n_chunks = (size + CHUNK - 1) // CHUNK
    for chunk in v.loop(n_chunks):
        x = _chunk(row, size, gain, chunk) * factor
        (held + chunk * 2 * CHUNK).store(x)
        (held + chunk * 2 * CHUNK + CHUNK).store(scales := dot.scales(x))
    for chunk in v.loop(n_chunks):
        x, record = (held + chunk * 2 * CHUNK).load(CHUNK), records + chunk * step
        if dot.encoding.code_bits:
            dot.write(record.view("i32"), x, (held + chunk * 2 * CHUNK + CHUNK).load(scales.lanes))
        else:
            record.view("f32").store(x)


def _chunk(row: Ptr, size: Vec, gain: Ptr, chunk: Vec) -> Vec:
    return (row + chunk * CHUNK).load_first(size - chunk * CHUNK) * (gain + chunk * CHUNK).load(CHUNK)
