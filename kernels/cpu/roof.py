"""Kernels that do nothing but read, or nothing but multiply: the speeds that no real kernel can pass.

Each stores its sums in the thread's scratch, or the compiler would drop the work.
"""

from typing import NamedTuple

from workbench.kernels.cpu import amx
from workbench.kernels.cpu.bridge import F32, I32, Body, traced
from workbench.kernels.cpu.dot import dot_for
from workbench.kernels.cpu.isa import CHUNK, LANES, Isa
from workbench.kernels.cpu.layout import Encoding
from workbench.kernels.cpu.vector import Emitter, Ptr, Variable, Vec

TASK_TURNS = 256  # a turn reads a vector from each stream, or gives each accumulator one product
PREFETCH_WORDS = 512


class Read(NamedTuple):
    data: I32
    stream_words: int


def read(isa: Isa, n_streams: int, prefetch: bool) -> Body:
    """A core keeps more loads in flight when it follows several streams at once."""
    add_up = traced(isa, _add_up, n_streams, prefetch)

    def run(a: Read, begin: int, end: int, scratch: F32) -> None:
        add_up(a.data + begin * TASK_TURNS * LANES, a.stream_words, (end - begin) * TASK_TURNS, scratch)

    return run


def _add_up(v: Emitter, n_streams: int, prefetch: bool, data: Ptr, stream_words: Vec, n_turns: Vec, out: Ptr) -> None:
    total = Variable(v.constant(0, "i32"))
    for turn in v.loop(n_turns):
        for stream in range(n_streams):
            line = data + (stream * stream_words + turn * LANES)
            if prefetch:
                (line + PREFETCH_WORDS).prefetch()
            total.set(total.get() + line.load())
    out.view("i32").store(total.get())


class Multiply(NamedTuple):
    operands: I32  # TASK_TURNS words for each accumulator, which stay in the first cache


def multiply(isa: Isa, integers: bool) -> Body:
    """As many independent sums as fit in registers, so that no multiplier waits for a result."""
    tasks = traced(isa, _tile_products) if integers and isa.has_amx else traced(isa, _products, integers)

    def run(a: Multiply, begin: int, end: int, scratch: F32) -> None:
        tasks(end - begin, a.operands, scratch)

    return run


def _tile_products(v: Emitter, n_tasks: Vec, operands: Ptr, out: Ptr) -> None:
    """As many multiplications as the integer tasks have, in the unit that quantized weights use."""
    amx.configure(v, out)
    for register in (amx.TOKENS, amx.WEIGHTS):
        amx.execute(v, "tileloadd", (register,), operands, amx.LINE_BYTES)
    for _ in v.loop(n_tasks * (TASK_TURNS * v.isa.accumulators) // (LANES * CHUNK)):
        for register in range(4):
            amx.execute(v, "tdpbf16ps", (register, amx.TOKENS, amx.WEIGHTS))
    for register in range(4):
        amx.execute(v, "tilestored", (register,), out + register * LANES * LANES, amx.LINE_BYTES)
    amx.release(v)


def _products(v: Emitter, integers: bool, n_tasks: Vec, operands: Ptr, out: Ptr) -> None:
    dot, operands = dot_for(v.isa, Encoding(4)), operands if integers else operands.view("f32")
    totals = [Variable(dot.start(operands, 0) if integers else v.constant(0.0)) for _ in range(v.isa.accumulators)]
    weights = operands.load()
    for turn in v.loop(n_tasks * TASK_TURNS):
        x = operands + turn % TASK_TURNS * len(totals)
        for at, total in enumerate(totals):
            total.set(
                dot.add(total.get(), [weights], [x[at]], x, at) if integers else v.fma(weights, x[at], total.get())
            )
    for index, total in enumerate(totals):
        (out + index * LANES).store(total.get().view("f32"))
