"""The kernels of gated DeltaNet layers.

Tokens must go in order, but columns are independent. So a task is 32 columns of one sequence's rows, and its part of
the state stays in the L1 cache from the first token to the last.
"""

import math
from typing import NamedTuple

from workbench.kernels.cpu.bridge import F32, I32, Body, traced
from workbench.kernels.cpu.isa import CHUNK, Isa
from workbench.kernels.cpu.rows import activate
from workbench.kernels.cpu.vector import Emitter, Ptr, Variable, Vec


class Convolve(NamedTuple):
    spans: I32  # [span][first row, number of rows, state in, state out]
    states: F32  # [slot][chunk][earlier row][32]; slot -1 is zeros
    x: F32
    width: int
    taps: F32
    n_taps: int
    out: F32


def convolve(isa: Isa) -> Body:
    def token(v: Emitter, before: Ptr, after: Ptr, x: Ptr, taps: Ptr, n_taps: Vec, width: Vec, out: Ptr) -> None:
        total = Variable(x.load(CHUNK) * (taps + (n_taps - 1) * width).load(CHUNK))
        for tap in v.loop(n_taps - 1):
            total.set(v.fma((before + tap * CHUNK).load(CHUNK), (taps + tap * width).load(CHUNK), total.get()))
            newer = v.where(tap + 2 < n_taps, (before + (tap + 1) * CHUNK).load(CHUNK), x.load(CHUNK))
            (after + tap * CHUNK).store(newer)
        out.store(activate(v, "silu", total.get()))

    step = traced(isa, token)

    def run(a: Convolve, begin: int, end: int, scratch: F32) -> None:
        for task in range(begin, end):
            span, column = a.spans + task * CHUNK // a.width * 4, task * CHUNK % a.width
            before = a.states + (span[2] * a.width + column) * (a.n_taps - 1)
            after = a.states + (span[3] * a.width + column) * (a.n_taps - 1)
            for row in range(span[0], span[0] + span[1]):
                at = row * a.width + column
                step(before, after, a.x + at, a.taps + column, a.n_taps, a.width, a.out + at)
                before = after

    return run


class DeltaRule(NamedTuple):
    spans: I32
    states: F32  # [slot][chunk of value columns][key dimension][32]
    q: F32
    k: F32
    key_width: int
    v: F32
    width: int
    size: int
    alpha: F32
    beta: F32
    head_stride: int
    rates: F32
    out: F32


def _delta(
    v: Emitter,
    before: Ptr,
    after: Ptr,
    q: Ptr,
    k: Ptr,
    size: Vec,
    value: Ptr,
    alpha: Vec,
    rate: Vec,
    beta: Vec,
    out: Ptr,
) -> None:
    fade = v.exp2(v.softplus(alpha.splat(4)) * rate * math.log2(math.e)).lane(0).splat(CHUNK)
    recalled = Variable(v.constant(0.0, lanes=CHUNK))
    for i in v.loop(size):
        recalled.set(v.fma((before + i * CHUNK).load(CHUNK), k[i], recalled.get()))
    correction = (value.load(CHUNK) - recalled.get() * fade) * v.sigmoid(beta.splat(4)).lane(0)
    recalled.set(v.constant(0.0, lanes=CHUNK))
    for i in v.loop(size):
        (after + i * CHUNK).store(line := v.fma(correction, k[i], (before + i * CHUNK).load(CHUNK) * fade))
        recalled.set(v.fma(line, q[i], recalled.get()))
    out.store(recalled.get())


def delta_rule(isa: Isa) -> Body:
    step = traced(isa, _delta)

    def run(a: DeltaRule, begin: int, end: int, scratch: F32) -> None:
        for task in range(begin, end):
            span, column = a.spans + task * CHUNK // a.width * 4, task * CHUNK % a.width
            before = a.states + (span[2] * a.width + column) * a.size
            after = a.states + (span[3] * a.width + column) * a.size
            head = column // a.size
            for row in range(span[0], span[0] + span[1]):
                key, at, gate = (
                    row * a.key_width + head * a.size % a.key_width,
                    row * a.width + column,
                    row * a.head_stride + head,
                )
                step(
                    before,
                    after,
                    a.q + key,
                    a.k + key,
                    a.size,
                    a.v + at,
                    a.alpha[gate],
                    a.rates[head],
                    a.beta[gate],
                    a.out + at,
                )
                before = after

    return run
