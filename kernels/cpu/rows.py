"""Kernels that take a row at a time. A task is a row of the output; rows are padded to whole chunks."""

import math
from typing import NamedTuple

from workbench.kernels.cpu.bridge import F32, I32, Body, traced
from workbench.kernels.cpu.isa import CHUNK, LANES, Isa
from workbench.kernels.cpu.vector import Emitter, Ptr, Variable, Vec


def activate(v: Emitter, activation: str, x: Vec) -> Vec:
    if activation == "gelu":  # the tanh form, since (1 + tanh(y)) / 2 is sigmoid(2y)
        return x * v.sigmoid(x * v.fma(x * x, 0.044715, 1.0) * math.sqrt(8 / math.pi))
    return x * v.sigmoid(x) if activation == "silu" else v.sigmoid(x)


def inverse_rms(v: Emitter, x: Ptr, size: Vec, epsilon: Vec) -> Vec:
    squares = Variable(v.constant(0.0, lanes=CHUNK))
    for chunk in v.loop((size + CHUNK - 1) // CHUNK):
        part = (x + chunk * CHUNK).load_first(size - chunk * CHUNK)
        squares.set(v.fma(part, part, squares.get()))
    return 1.0 / v.sqrt(squares.get().reduce() / size.to_float() + epsilon)


class Gather(NamedTuple):
    """Of the listed rows, `size` columns out of every `step`."""

    x: F32
    x_stride: int
    rows: I32
    n_groups: int
    size: int
    step: int
    out: F32
    out_stride: int


def gather(isa: Isa) -> Body:
    def run(a: Gather, begin: int, end: int, scratch: F32) -> None:
        for row in range(begin, end):
            for group in range(a.n_groups):
                source, out = (
                    a.x + a.rows[row] * a.x_stride + group * a.step,
                    a.out + row * a.out_stride + group * a.size,
                )
                for i in range(a.size):
                    out[i] = source[i]

    return run


class Gate(NamedTuple):
    gate: F32
    x: F32
    stride: int
    out: F32


def gate(isa: Isa, activation: str) -> Body:
    multiply = traced(isa, lambda v, gate, x, out: out.store(activate(v, activation, gate.load()) * x.load()))

    def run(a: Gate, begin: int, end: int, scratch: F32) -> None:
        for at in range(begin * a.stride, end * a.stride, LANES):
            multiply(a.gate + at, a.x + at, a.out + at)

    return run


class Combine(NamedTuple):
    x: F32
    width: int
    stride: int
    gain: F32
    size: int
    epsilon: float  # negative, if there is no norm
    add: F32
    add_stride: int  # 0 for a bias
    scale: F32
    out: F32


def combine(isa: Isa) -> Body:
    factor_of = traced(isa, inverse_rms, returns="float32")

    def run(a: Combine, begin: int, end: int, scratch: F32) -> None:
        for row in range(begin, end):
            for group in range(a.width // a.size):
                start = group * a.size
                x, out, add = (
                    a.x + row * a.stride + start,
                    a.out + row * a.stride + start,
                    a.add + row * a.add_stride + start,
                )
                factor, scale = factor_of(x, a.size, a.epsilon) if a.epsilon >= 0 else a.gain[0], a.scale[0]
                for i in range(a.size):
                    out[i] = (x[i] * factor * a.gain[i] + add[i]) * scale

    return run
