"""Turns the ops that multiply by weights into stages."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench.backends.cpu.memory import Arena, Floats, Scratch, padded
from workbench.backends.cpu.team import Cell, Stage
from workbench.backends.cpu.weights import Packed
from workbench.formats.header import Tensor
from workbench.graph import ops
from workbench.kernels.cpu import encode, matmul, matmul_tiles, routing, rows
from workbench.kernels.cpu.isa import CHUNK, LANES, Isa
from workbench.kernels.cpu.library import Kernel


class Input(NamedTuple):
    rows: Floats
    width: int
    norm: ops.Norm | None
    route: routing.Route
    sources: NDArray[np.int32]  # for each routed row, which of `rows` it is


class Product(NamedTuple):
    """One matrix; or, if `finish` is an activation, a gate and an up matrix, which one tensor may hold."""

    tensors: Sequence[Tensor]
    out: Floats
    finish: str = "store"
    operand: Floats | int = 0


class Products:
    def __init__(self, isa: Isa, scratch: Scratch) -> None:
        self.isa, self.scratch, self.arena = isa, scratch, Arena()
        self.matrices: list[Packed] = []

    def route(
        self,
        n_tokens: Cell,
        nominal_rows: NDArray[np.int32],
        scores: Floats | None = None,
        op: ops.Experts | None = None,
    ) -> Stage:
        n_used, scales = (op.n_used, op.scales) if op else (1, np.ones(1, np.float32))
        n_rows, owner = self.scratch.n_tokens * n_used, (n_used, len(scales)) if op else id(n_tokens)
        max_runs = routing.most_runs(n_rows, len(scales), self.isa)
        runs = self.scratch.of((owner, "runs"), routing.RUN_WORDS, np.int32, max_runs)
        run_of, token_of, row_of = (self.scratch.of((owner, index), n_used, np.int32) for index in range(3))
        shares, stride = self.scratch.of((owner, "shares"), n_used), 0 if scores is None else padded(len(scales))
        # Each op has its own count of runs, since a late thread may read it while the next layer is being routed.
        args = routing.Route(
            scales if scores is None else scores,
            stride,
            len(scales),
            n_used,
            scales,
            n_tokens,
            nominal_rows,
            np.zeros(1, np.int64),
            runs,
            run_of,
            token_of,
            row_of,
            shares,
        )
        return Stage(Kernel(routing.route, self.isa), args)

    def stages(self, x: Input, products: list[Product]) -> list[Stage]:
        """The products share the encoded input, and run side by side."""
        route, n_rows, encodes, multiplies = x.route, self.scratch.n_tokens * x.route.n_used, {}, []
        for tensors, out, finish, operand in products:
            packed = [Packed.of(tensor, self.arena) for tensor in tensors]
            self.matrices += packed
            layout, encoding = packed[0].layout, packed[0].layout.encoding
            record_bytes = padded(x.width) // CHUNK * encode.chunk_room(self.isa, encoding)
            encoded = self.scratch.of(encoding, record_bytes, np.uint8, n_rows + LANES)  # AMX reads past the last
            units = self.scratch.of((encoding, "units"), 1, n_rows=n_rows)
            gain, epsilon = norm_arguments(x.norm, x.width)
            args = encode.Encode(x.rows, x.width, gain, epsilon, x.sources, route.run_of, route.runs, encoded, units)
            encodes[encoding] = Stage(Kernel(encode.encode, self.isa, (encoding,)), args, route.n_tokens, route.n_used)
            experts = [each.panels.reshape(route.n_experts, -1, *each.panels.shape[1:]) for each in packed]
            first, second = experts if len(experts) == 2 else np.split(experts[0], 2, axis=1)
            _, n_panels, n_blocks, _ = first.shape
            multiply = matmul.Matmul(
                first, second, experts[0][0].nbytes, first[0, 0].nbytes, n_panels, n_blocks, encoded, units,
                route.runs, matmul_tiles.FINISHES.index(finish), operand, out, out.shape[1],
            )  # fmt: skip
            multiplies.append(Stage(Kernel(matmul.matmul, self.isa, (layout,)), multiply, route.n_runs, n_panels))
        together = (list(encodes.values()), multiplies)
        return [stage._replace(waits=index == 0) for stages in together for index, stage in enumerate(stages)]

    def experts(
        self, op: ops.Experts, x: Floats, scores: Floats, out: Floats, n_tokens: Cell, nominal_rows: NDArray[np.int32]
    ) -> list[Stage]:
        router = self.route(n_tokens, nominal_rows, scores, op)
        route, size, n_rows = router.args, op.down.shape[2], self.scratch.n_tokens * op.n_used
        assert isinstance(route, routing.Route)
        hidden, results = (
            self.scratch.of(key, width, n_rows=n_rows) for key, width in (("gate", size), ("down", x.shape[1]))
        )
        tokens, in_order = Input(x, op.x.width, op.norm, route, route.token_of), self.scratch.in_order(n_rows)
        if op.up and op.up.type != op.gate.type:
            ups = self.scratch.of("up", size, n_rows=n_rows)
            gate = Stage(
                Kernel(rows.gate, self.isa, (op.activation,)), rows.Gate(hidden, ups, size, hidden), n_tokens, op.n_used
            )
            widen = [*self.stages(tokens, [Product([op.gate], hidden), Product([op.up], ups)]), gate]
        else:
            widen = self.stages(tokens, [Product([op.gate, op.up] if op.up else [op.gate], hidden, op.activation)])
        narrow = self.stages(Input(hidden, size, None, route, in_order), [Product([op.down], results)])
        unroute = routing.Unroute(results, op.x.width, op.n_used, route.row_of, route.shares, out)
        return [router, *widen, *narrow, Stage(Kernel(routing.unroute, self.isa), unroute, n_tokens)]


def norm_arguments(norm: ops.Norm | None, width: int) -> tuple[Floats, float]:
    """The gain, padded with zeros, and epsilon. No norm is ones, and a negative epsilon."""
    gain = norm.gain if norm else np.ones(width, np.float32)
    return np.concatenate([gain, np.zeros(-len(gain) % CHUNK, np.float32)]), norm.epsilon if norm else -1.0
