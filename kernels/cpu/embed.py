"""Turns a step's quantized embeddings into floats. They are repacked like weights first, 16 tokens to a panel."""

from typing import NamedTuple

from workbench.kernels.cpu.bridge import F32, I64, U8, Body, traced
from workbench.kernels.cpu.isa import CHUNK, LANES, Isa
from workbench.kernels.cpu.layout import Layout
from workbench.kernels.cpu.matmul_tiles import dequantized
from workbench.kernels.cpu.vector import Emitter, Ptr, Vec


class Embed(NamedTuple):
    """A task is a panel."""

    panels: U8
    width: int
    scale: float
    n_tokens: I64
    out: F32


def embed(isa: Isa, layout: Layout) -> Body:
    block_bytes, block_chunks, dequantize = layout.block_bytes, layout.block_chunks, traced(isa, _columns, layout)

    def run(a: Embed, begin: int, end: int, columns: F32) -> None:
        for panel in range(begin, end):
            for chunk in range(a.width // CHUNK):
                block = (panel * (a.width // CHUNK) + chunk) // block_chunks
                dequantize(a.panels + block * block_bytes, chunk % block_chunks, a.scale, columns)
                for lane in range(min(LANES, a.n_tokens[0] - panel * LANES)):
                    for i in range(CHUNK):
                        a.out[(panel * LANES + lane) * a.width + chunk * CHUNK + i] = columns[i * LANES + lane]

    return run


def _columns(v: Emitter, layout: Layout, block: Ptr, chunk: Vec, scale: Vec, out: Ptr) -> None:
    for index, column in enumerate(dequantized(layout, block, chunk)):
        (out + index * LANES).store(column * scale)
