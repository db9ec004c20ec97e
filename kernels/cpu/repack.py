"""From a file's blocks to the panels of `layout.py`. The kernel is traced from the type's description."""

import functools
from typing import NamedTuple

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from workbench.formats.quants import QUANTS, Bytes, Quant
from workbench.kernels.cpu.bridge import F32, U8, Body, traced
from workbench.kernels.cpu.isa import CHUNK, LANES, Isa
from workbench.kernels.cpu.layout import EACH_BYTE, QUAD_BYTES, QUADS, Layout
from workbench.kernels.cpu.vector import Emitter, Ptr, Vec


class Repack(NamedTuple):
    """A task is a panel."""

    rows: U8
    row_bytes: int
    panels: U8
    n_blocks: int


def repack(isa: Isa, kind: GGMLQuantizationType) -> Body:
    layout = Layout.of(kind)
    stored_bytes = GGML_QUANT_SIZES[kind][1] * layout.block_columns // GGML_QUANT_SIZES[kind][0]
    packed_bytes = layout.block_bytes
    repack_block = traced(isa, _repack_block, layout, QUANTS.get(kind), stored_bytes)

    def run(a: Repack, begin: int, end: int, scratch: F32) -> None:
        for panel in range(begin, end):
            for block in range(a.n_blocks):
                source = a.rows + panel * LANES * a.row_bytes + block * stored_bytes
                repack_block(source, a.row_bytes, a.panels + (panel * a.n_blocks + block) * packed_bytes)

    return run


def _repack_block(
    v: Emitter, layout: Layout, quant: Quant | None, stored_bytes: int, source: Ptr, row_bytes: Vec, out: Ptr
) -> None:
    @functools.cache
    def word(at: int) -> Vec:
        return v.join([(source + row_bytes * row + at).view("i32")[0] for row in range(LANES)])

    def byte(at: int) -> Vec:
        """That byte of the block, in each of the 16 rows."""
        start = min(at - at % 4, stored_bytes - 4)  # the file may end with this block
        return word(start) >> 8 * (at - start) & 255

    def number(at: int, n_bytes: int) -> Vec:
        return byte(at) | number(at + 1, n_bytes - 1) << 8 if n_bytes > 1 else byte(at)

    if quant is None:
        for column in range(CHUNK):
            (out.view(f"i{layout.bits}") + column * LANES).store(number(column * layout.bits // 8, layout.bits // 8))
        return
    for factor, (at, subfactor) in enumerate([(quant.scale_at, quant.subscale), (quant.offset_at, quant.suboffset)]):
        if at is not None:
            bits = byte(at) << 7 if quant.scale_is_exponent else number(at, 2)
            sign = 0x8000 if factor and quant.offset_is_added else 0
            (out + layout.factor_at(factor)).view("i16").store(bits ^ sign)
        if subfactor:
            for group in range(layout.block_columns // quant.group):
                (out + layout.subfactors_at(factor) + group * LANES).store(subfactor(byte, group))
    for chunk in range(layout.block_chunks):
        for index, vector in enumerate(_packed_codes(v, layout, quant, byte, chunk)):
            (out + layout.codes_at + chunk * layout.chunk_bytes + index * QUAD_BYTES).view("i32").store(vector)


def _packed_codes(v: Emitter, layout: Layout, quant: Quant, byte: Bytes, chunk: int) -> list[Vec]:
    vectors = [v.constant(0, "i32")] * layout.bits
    for quad in range(QUADS):
        first, *others = (quant.code(byte, chunk * CHUNK + 4 * quad + column) << 8 * column for column in range(4))
        codes = sum(others, first) ^ layout.unpack_quad(vectors.__getitem__, quad)
        for vector, bit_in_byte, bit_in_code, width in layout.pieces(quad):
            vectors[vector] |= (codes >> bit_in_code & ((1 << width) - 1) * EACH_BYTE) << bit_in_byte
    return vectors
