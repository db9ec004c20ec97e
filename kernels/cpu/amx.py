"""Quantized matmuls of many tokens on Intel's tile unit, in bfloat16.

One instruction multiplies 16 tokens by 16 weight rows over a chunk. In int8 its sums would have to leave the unit
after every chunk to be scaled. So a slab is dequantized instead, and 32 × 32 float sums stay there for all of it.
Two roundings to 8 significant bits lose less than the one to int8, but give other bits than int8 does.

A word holds columns i and i + 16 of a chunk: a record is 16 words, and a panel's chunk is [word][row].
"""

from itertools import product

from llvmlite import ir

from workbench.kernels.cpu.dot import Dot
from workbench.kernels.cpu.isa import CHUNK, LANES
from workbench.kernels.cpu.layout import Layout
from workbench.kernels.cpu.matmul_tiles import dequantized
from workbench.kernels.cpu.vector import TYPES, Emitter, Ptr, Vec

LEAST_ROWS = 24  # by instruction counts, dequantizing costs about what VNNI takes for 16
LINE_BYTES = 4 * LANES
TILE_BYTES = LANES * LINE_BYTES
TOKENS, WEIGHTS = 4, 6  # the first of two registers each; 0 to 3 hold the sums


class Amx(Dot):
    granule = LANES

    @property
    def tile_rows(self) -> int:
        return 2 * LANES

    @property
    def record_bytes(self) -> int:
        return LINE_BYTES

    def write(self, record: Ptr, x: Vec, scales: Vec) -> None:
        record.store(_words(x.pick(range(LANES)), x.pick(range(LANES, CHUNK))))


def _words(low: Vec, high: Vec) -> Vec:
    return low.view("i32") + 0x8000 >> 16 | high.view("i32") + 0x8000 & -0x10000


def execute(
    v: Emitter, instruction: str, registers: tuple[int, ...] = (), at: Ptr | None = None, stride: int = 0
) -> None:
    """LLVM knows nothing of the tile registers, so each instruction is a barrier to it."""
    operands = [f"%tmm{register}" for register in reversed(registers)]
    if at:
        operands.insert(len(operands) * (instruction == "tilestored"), "($0,$1)")
    args = [at.address, TYPES["i64"](stride)] if at else []
    kind, text = ir.FunctionType(ir.VoidType(), [arg.type for arg in args]), f"{instruction} {','.join(operands)}"
    v.builder.asm(kind, text, "r," * len(args) + "~{memory}", args, side_effect=True)


def configure(v: Emitter, room: Ptr) -> None:
    """Palette 1, with eight registers of 16 lines of 64 bytes."""
    room.view("u8").store(v.constant([1, *[0] * 15, *[LINE_BYTES, 0] * 8, *[0] * 16, *[LANES] * 8, *[0] * 8], "u8"))
    execute(v, "ldtilecfg", at=room)


def release(v: Emitter) -> None:
    execute(v, "tilerelease")


def unpack_slab(v: Emitter, layout: Layout, blocks: Ptr, n_blocks: Vec, out: Ptr) -> None:
    for block in v.loop(n_blocks):
        for chunk in v.loop(layout.block_chunks):
            weights = dequantized(layout, blocks + block * layout.block_bytes, chunk)
            lines = (out + (block * layout.block_chunks + chunk) * TILE_BYTES).view("i32")
            for word in range(LANES):
                (lines + word * LANES).store(_words(weights[word], weights[word + LANES]))


def tile(
    v: Emitter, pace: int, count: Vec, n_chunks: Vec, x: Ptr, sums: Ptr, n_tasks: Vec, gap_bytes: Vec,
    first: Ptr, second: Ptr, *upcoming: Ptr,
) -> None:  # fmt: skip
    """As `matmul_tiles.tile`, for one task. It works on whole sixteens of tokens, so both buffers have spare rows."""
    for n_parts in v.cases((count + LANES - 1) // LANES, (1, 2)):
        cells = {2 * part + half: sums + (part * CHUNK + half) * LANES for part in range(n_parts) for half in (0, 1)}
        for register, cell in cells.items():
            execute(v, "tileloadd", (register,), cell, 4 * CHUNK)
        for chunk in v.loop(n_chunks):
            for stream, line in product(upcoming, range(0, pace, 64)):
                (stream + chunk * pace + line).prefetch(level=2)
            for half, panel in enumerate((first, second)):
                execute(v, "tileloadd", (WEIGHTS + half,), panel + chunk * TILE_BYTES, LINE_BYTES)
            for part in range(n_parts):  # "t1": the tokens pass by without pushing the slab out of L1
                execute(v, "tileloaddt1", (TOKENS + part,), x + (chunk * count + part * LANES) * LINE_BYTES, LINE_BYTES)
                for half in (0, 1):
                    execute(v, "tdpbf16ps", (2 * part + half, TOKENS + part, WEIGHTS + half))
        for register, cell in cells.items():
            execute(v, "tilestored", (register,), cell, 4 * CHUNK)
