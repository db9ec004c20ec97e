"""Says which rows meet which matrix, and cuts them into runs of tiles.

With experts, a token becomes a row for each expert that it chose, and the rows are sorted by expert. A plain matmul
is the case of one expert. All the rows of a run use AMX, or none does.
"""

import math
from typing import NamedTuple

from workbench.kernels.cpu import amx
from workbench.kernels.cpu.bridge import F32, I32, I64, Body, compiled, traced
from workbench.kernels.cpu.isa import LANES, Isa

RUN_ROWS = 288  # a slab of their activations stays in the L2 cache while the weights stream past
RUN_WORDS = 4


class Route(NamedTuple):
    """One task."""

    scores: F32
    score_stride: int
    n_experts: int
    n_used: int
    scales: F32
    n_tokens: I64
    nominal_rows: I32  # [token]; see `Span`
    n_runs: I64  # this and the rest are written
    runs: I32  # [run][expert, first row, number of rows, whether it uses AMX]
    run_of: I32  # [row]
    token_of: I32  # [row]
    row_of: I32  # [token][choice]
    shares: F32  # [token][choice]


def _run_step(isa: Isa) -> int:
    """Runs are cut at multiples of this."""
    return math.lcm(isa.tile_rows, LANES) if isa.has_amx else isa.tile_rows


def most_runs(n_rows: int, n_experts: int, isa: Isa) -> int:
    if isa.has_amx:  # a run also ends wherever `selects_amx` changes
        return n_rows
    return n_rows // (RUN_ROWS - RUN_ROWS % _run_step(isa)) + n_experts


def selects_amx(nominal_rows: int, n_used: int, n_experts: int) -> bool:
    """Whether a sequence alone gives an expert enough rows on average. Other sequences must not count."""
    return nominal_rows * n_used >= amx.LEAST_ROWS * n_experts


def tile_tokens(n_rows: int, most: int, granule: int) -> int:
    """The rows in each tile of a run but the last. Even tiles beat full ones and a sliver: 16 rows are 8 + 8."""
    n_tiles = (n_rows + most - 1) // most
    return (n_rows + n_tiles * granule - 1) // (n_tiles * granule) * granule


def route(isa: Isa) -> Body:
    most, run_tiles = _run_step(isa), RUN_ROWS // _run_step(isa)
    exp = traced(isa, lambda v, x: v.exp2(x.splat(4) * math.log2(math.e)).lane(0), returns="float32")
    has_amx = isa.has_amx
    is_amx_selected = compiled(selects_amx)

    @compiled
    def choose(a: Route, token: int, taken_by: F32) -> None:
        scores, chosen, shares = (
            a.scores + token * a.score_stride,
            a.row_of + token * a.n_used,
            a.shares + token * a.n_used,
        )
        total = 0.0
        for choice in range(a.n_used):
            best = -1
            for expert in range(a.n_experts):
                if taken_by[expert] != token and (best < 0 or scores[expert] > scores[best]):
                    best = expert
            chosen[choice], taken_by[best] = best, token
            shares[choice] = exp(scores[best] - scores[chosen[0]])
            total += shares[choice]
        for choice in range(a.n_used):
            shares[choice] *= a.scales[chosen[choice]] / total

    @compiled
    def uses_amx(a: Route, row: int) -> bool:
        return has_amx and is_amx_selected(a.nominal_rows[a.token_of[row]], a.n_used, a.n_experts)

    @compiled
    def append_runs(a: Route, n_runs: int, expert: int, first: int, n_rows: int) -> int:
        """Cuts the rows into runs of about equal length. Returns the new `n_runs`."""
        n_tiles = (n_rows + most - 1) // most
        n_parts = (n_tiles + run_tiles - 1) // run_tiles
        row = first
        for part in range(n_parts):
            last = first + min(n_rows, (part + 1) * n_tiles // n_parts * most)
            words = a.runs + RUN_WORDS * (n_runs + part)
            words[0] = expert
            words[1] = row
            words[2] = last - row
            words[3] = uses_amx(a, first)
            for member in range(row, last):
                a.run_of[member] = n_runs + part
            row = last
        return n_runs + n_parts

    def run(a: Route, begin: int, end: int, scratch: F32) -> None:
        taken_by, next_row = scratch, scratch + a.n_experts  # small whole numbers, which floats hold exactly
        for expert in range(a.n_experts):
            taken_by[expert], next_row[expert] = -1, 0
        for token in range(a.n_tokens[0]):
            choose(a, token, taken_by)
            for choice in range(a.n_used):
                next_row[a.row_of[token * a.n_used + choice]] += 1
        first = 0
        for expert in range(a.n_experts):
            n_rows = int(next_row[expert])
            next_row[expert] = first
            first += n_rows
        for pair in range(a.n_tokens[0] * a.n_used):
            expert = a.row_of[pair]
            a.row_of[pair], next_row[expert] = int(next_row[expert]), next_row[expert] + 1
            a.token_of[a.row_of[pair]] = pair // a.n_used
        first = n_runs = 0
        for expert in range(a.n_experts):
            expert_end = int(next_row[expert])
            for row in range(first + 1, expert_end + 1):
                if row == expert_end or uses_amx(a, row) != uses_amx(a, first):
                    n_runs = append_runs(a, n_runs, expert, first, row - first)
                    first = row
        a.n_runs[0] = n_runs

    return run


class Unroute(NamedTuple):
    """A task is a token, which gets the weighted sum of its rows."""

    rows: F32
    width: int
    n_used: int
    row_of: I32
    shares: F32
    out: F32


def unroute(isa: Isa) -> Body:
    def run(a: Unroute, begin: int, end: int, scratch: F32) -> None:
        for token in range(begin, end):
            out = a.out + token * a.width
            for i in range(a.width):
                out[i] = 0
            for pair in range(token * a.n_used, (token + 1) * a.n_used):
                row, share = a.rows + a.row_of[pair] * a.width, a.shares[pair]
                for i in range(a.width):
                    out[i] += share * row[i]

    return run
