"""Draw a token from a row of logits, without sorting it.

Each filter is a floor on the logits, found by bisection over the few near the top. One pass notes each block's
maximum, and later passes skip the blocks that lie wholly below the floor. The draw picks a block, and then a token.
"""

import math
from functools import reduce
from typing import NamedTuple

import numpy as np

from workbench.kernels.cpu.bridge import F32, I64, Body, compiled, traced
from workbench.kernels.cpu.isa import LANES, Isa
from workbench.kernels.cpu.vector import Emitter, Ptr, Vec

BLOCK = 4 * LANES
LOG2_E = math.log2(math.e)
NO_FLOOR = -3e38  # a banned token, at minus infinity, is still below it


class Draw(NamedTuple):
    logits: F32  # whole blocks
    uniform: float
    token: I64  # the result; -1 if the largest logit is not finite
    n_blocks: int
    temperature: float
    top_k: int
    top_p: float
    log_min_p: float
    maxima: F32  # n_blocks floats each
    sums: F32
    near: F32  # one block more than the logits


def _largest(v: Emitter, x: Ptr) -> Vec:
    return reduce(v.maximum, [(x + at).load() for at in range(0, BLOCK, LANES)]).reduce(v.maximum)


def _weigh(v: Emitter, x: Ptr, floor: Vec, top: Vec, scale: Vec, weights: Ptr) -> Vec:
    """2 ** ((x - top) * scale) for a block, or 0 below the floor, and their sum. With a scale of 0 it counts."""
    parts = []
    for at in range(0, BLOCK, LANES):
        logits = (x + at).load()
        parts.append(v.where(logits >= floor, v.exp2((logits - top) * scale), 0.0))
        (weights + at).store(parts[-1])
    return reduce(Vec.__add__, parts).reduce()


def draw(isa: Isa) -> Body:
    largest, weigh = (traced(isa, function, returns="float32") for function in (_largest, _weigh))

    @compiled
    def weigh_row(a: Draw, floor: float, top: float, scale: float, weights: F32) -> float:
        total = 0.0
        for block in range(a.n_blocks):
            is_above = a.maxima[block] >= np.float32(floor)
            a.sums[block] = weigh(a.logits + block * BLOCK, floor, top, scale, weights) if is_above else 0
            total += a.sums[block]
        return total

    @compiled
    def pad(a: Draw, count: int) -> None:
        for at in range(count, count + BLOCK):
            a.near[at] = -math.inf

    @compiled
    def gather(a: Draw, floor: float) -> int:
        count = 0
        for block in range(a.n_blocks):
            if a.maxima[block] >= np.float32(floor):
                for at in range(block * BLOCK, (block + 1) * BLOCK):
                    a.near[count] = a.logits[at]
                    count += a.logits[at] >= np.float32(floor)
        pad(a, count)
        return count

    @compiled
    def keep(a: Draw, n_near: int, floor: float, above: bool) -> int:
        count = 0
        for at in range(n_near):
            logit = a.near[count] = a.near[at]
            count += (logit >= np.float32(floor)) == above
        pad(a, count)
        return count

    @compiled
    def weigh_near(a: Draw, count: int, floor: float, top: float, scale: float, weights: F32) -> float:
        total = 0.0
        for at in range(0, count, BLOCK):
            total += weigh(a.near + at, floor, top, scale, weights)
        return total

    @compiled
    def floor_holding(a: Draw, wanted: float, top: float, scale: float, weights: F32) -> float:
        """The highest floor that keeps this much weight."""
        high, depth = top + 1e-3 * (1 + abs(top)), 3.0
        while True:
            low = top - depth
            count = gather(a, low)
            if weigh_near(a, count, low, top, scale, weights) >= wanted:
                break
            if depth > 1e4:
                return NO_FLOOR
            high, depth = low, 1.4 * depth
        for _ in range(26):  # to float32's precision
            middle = (low + high) / 2
            weight = weigh_near(a, count, middle, top, scale, weights)
            enough = weight >= wanted
            if enough:
                low = middle
            else:
                high, wanted = middle, wanted - weight
            count = keep(a, count, middle, enough)  # only those between the two are still in doubt
        return min(low, top)

    @compiled
    def passing(weights: F32, count: int, point: float) -> tuple[int, float]:
        """Where the running sum passes `point`, and how far it then is into that weight. Never a weight of 0."""
        last = 0
        for at in range(count):
            if weights[at] > 0:
                if point < weights[at]:
                    return at, point
                last, point = at, point - weights[at]
        return last, math.inf

    def run(a: Draw, begin: int, end: int, weights: F32) -> None:
        top, a.token[0] = -math.inf, -1
        for block in range(a.n_blocks):
            a.maxima[block] = largest(a.logits + block * BLOCK)
            top = max(top, a.maxima[block])
        if not -math.inf < top < math.inf:
            return
        floor = floor_holding(a, a.top_k - 0.5, top, 0.0, weights) if a.top_k else NO_FLOOR
        if a.top_p < 1:
            wanted = a.top_p * weigh_row(a, floor, top, LOG2_E, weights)
            floor = max(floor, floor_holding(a, wanted, top, LOG2_E, weights))
        floor, scale = max(floor, top + a.log_min_p), LOG2_E / a.temperature
        block, point = passing(a.sums, a.n_blocks, a.uniform * weigh_row(a, floor, top, scale, weights))
        weigh(a.logits + block * BLOCK, floor, top, scale, weights)
        a.token[0] = block * BLOCK + passing(weights, BLOCK, point)[0]

    return run
