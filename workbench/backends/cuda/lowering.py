"""Each op as kernel launches, for steps of one shape."""

from collections import deque
from collections.abc import Iterator
from typing import assert_never

from workbench.backends.cuda.attention_lowering import AttentionLowering
from workbench.backends.cuda.compiler import EXPERTS, RECURRENT, ROWS
from workbench.backends.cuda.device import GpuArray, Launch, ceil_div
from workbench.backends.cuda.memory import GpuMemory, most_tasks
from workbench.backends.cuda.sm90.matmul import build_matvec_launch, select_tiling
from workbench.backends.cuda.steps import Shape
from workbench.backends.cuda.weights import ACTIVATIONS, MAX_STAGED_WIDTH, Matrix, Outputs, Stack, stacks_of
from workbench.graph import ops


class Lowering:
    def __init__(self, memory: GpuMemory, shape: Shape) -> None:
        self.memory, self.scratch = memory, memory.scratch
        self.step: dict[object, GpuArray] = {}
        rest = memory.scratch["step"]
        for name, length in shape.lengths:
            self.step[name], rest = rest[:length], rest[length:]
        self.attention = AttentionLowering(memory, shape, self.step, pages=rest)

    def lower_program(self) -> Iterator[Launch]:
        """All ops, with neighbours fused where a kernel can run both."""
        pending = deque(self.memory.program.ops)
        while pending:
            op = pending.popleft()
            if pending and (fused := self.attention.lower_fused(op, pending[0])):
                pending.popleft()
                yield from fused
            else:
                yield from self.launches(op)

    def n_rows(self, value: ops.Value) -> int:
        return len(self.step["selected" if value.selected else "tokens"])

    def launches(self, op: ops.Op) -> list[Launch]:
        result, buffer, vector = ops.outputs(op)[0], self.memory.buffer, self.memory.vector
        if not (n := self.n_rows(result)):
            return []
        out, width = buffer(result), result.width
        each_column = (n, ceil_div(width, 256))
        arguments: tuple[object, ...]
        match op:
            case ops.Embed():
                return [self.memory.matrices[stacks_of(op)[0]].embed(self.step["tokens"], op.scale, out)]
            case ops.Matmul():
                outputs = Outputs(list(map(buffer, op.outs)), buffer(op.add), cap=op.cap)
                return self._multiply(buffer(op.x), op.norm, n, stacks_of(op), outputs)
            case ops.GatedMatmul():
                return self._multiply(buffer(op.x), op.norm, n, stacks_of(op), Outputs([out], None, op.activation))
            case ops.Experts():
                return self._experts(op, n)
            case ops.Combine():
                size = len(op.norm.gain) if op.norm else width
                add = (buffer(op.add), width) if isinstance(op.add, ops.Value | None) else (vector(op.add), 0)
                arguments = (buffer(op.x), *self._norm(op.norm), size, *add, float(op.scale), out)
                return [Launch(ROWS, "norm_add", (n, width // size), 256, arguments, 32)]
            case ops.Gate():
                arguments = (buffer(op.x), buffer(op.gate), ACTIVATIONS[op.activation], width, out)
                return [Launch(ROWS, "gate", each_column, 256, arguments)]
            case ops.Columns():
                arguments = (buffer(op.x), op.x.width // op.n_groups, op.start, width // op.n_groups, width, out)
                return [Launch(ROWS, "take_columns", each_column, 256, arguments)]
            case ops.RopeStore():
                return [self.attention.lower_rope_store(op, n)]
            case ops.Attention():
                return self.attention.lower_attention(op, n)
            case ops.Convolve():
                runs, states = self.step["runs"], self.memory.cache.arrays[op]
                arguments = (runs, buffer(op.x), vector(op.taps), len(op.taps), width, states, out)
                return [Launch(RECURRENT, "convolve", (ceil_div(width, 32), len(runs) // 4), 256, arguments)]
            case ops.DeltaRule():
                runs, states = self.step["runs"], self.memory.cache.arrays[op]
                arguments = (runs, *map(buffer, ops.inputs(op)), vector(op.rates), op.size, op.k.width, states, out)
                return [Launch(RECURRENT, "delta_rule", (width, len(runs) // 4), 32, arguments, 4 * op.size)]
            case ops.SelectRows():
                arguments = (buffer(op.x), self.step["selected"], out, None, width // 4)
                return [Launch(ROWS, "copy_rows", (n,), 256, arguments)]
            case _:
                assert_never(op)

    def argmax(self, value: ops.Value) -> list[Launch]:
        arguments = (self.memory.buffer(value), value.width, self.scratch["best"])
        return [Launch(ROWS, "argmax", (n,), 1024, arguments, 8192)] if (n := self.n_rows(value)) else []

    def _norm(self, norm: ops.Norm | None) -> tuple[GpuArray, float]:
        return (self.memory.vector(norm.gain), float(norm.epsilon)) if norm else (None, 0.0)

    def _multiply(
        self, x: GpuArray, norm: ops.Norm | None, n_rows: int, stacks: list[Stack], outputs: Outputs,
        tasks: GpuArray = None, sources: GpuArray = None,
    ) -> list[Launch]:  # fmt: skip
        normed, width, device = (x, *self._norm(norm)), stacks[0].width, self.memory.device
        prepared, products = (self.scratch["halves"], self.scratch["factors"]), self._pair_outputs(stacks, outputs)
        if device.uses_sm90 and tasks is None and width <= MAX_STAGED_WIDTH:
            if n_rows == 1:
                return [
                    build_matvec_launch(matrix, *normed, outputs, self.memory.next_matrices.get(matrix))
                    for matrix, outputs in products
                ]
            # The stacks share the prepared activations, whose layout depends on the tiling.
            tiling = select_tiling(n_rows, sum(stacks[0].tiles), width, device.n_multiprocessors)[0]
            launches = [tiling.build_prepare_launch(products[0][0].layout, *normed, (n_rows, width), *prepared)]
            for matrix, outputs in products:
                splits = select_tiling(n_rows, sum(matrix.stack.tiles), width, device.n_multiprocessors, (tiling,))[1]
                launches.append(tiling.build_launch(matrix, *prepared, n_rows, outputs, splits))
            return launches
        if n_rows == 1 and width <= MAX_STAGED_WIDTH:
            return [matrix.times_one(*normed, outputs) for matrix, outputs in products]
        prepare = Launch(ROWS, "prepare", (n_rows,), 256, (*normed, width, sources, *prepared), 64)
        return [prepare, *(matrix.times(*prepared, n_rows, outputs, tasks) for matrix, outputs in products)]

    def _pair_outputs(self, stacks: list[Stack], outputs: Outputs) -> list[tuple[Matrix, Outputs]]:
        """Each stack's matrix, with its part of the op's outputs."""
        pairs, arrays = [], outputs.arrays
        for stack in stacks:
            pairs.append((self.memory.matrices[stack], outputs._replace(arrays=arrays[: len(stack.tiles)])))
            arrays = arrays[len(stack.tiles) :]
        return pairs

    def _experts(self, op: ops.Experts, n_rows: int) -> list[Launch]:
        names = ("chosen", "tasks", "sources", "places", "hidden", "results")
        chosen, tasks, sources, places, hidden, results = (self.scratch[name] for name in names)
        x, scores, out = map(self.memory.buffer, (op.x, op.scores, op.out))
        routing, n_tasks, (gated, down) = (scores, op.scores.width, op.n_used), most_tasks(op, n_rows), stacks_of(op)
        sort = (chosen, n_rows * op.n_used, op.scores.width, op.n_used, n_tasks, tasks, sources, places)
        mix = (*routing, chosen, places, self.memory.vector(op.scales), results, op.out.width, out)
        return [
            Launch(EXPERTS, "choose_experts", (n_rows,), 256, (*routing, chosen)),
            Launch(EXPERTS, "sort_pairs", (1,), 1024, sort, 4096),
            *self._multiply(x, op.norm, 16 * n_tasks, [gated], Outputs([hidden], None, op.activation), tasks, sources),
            *self._multiply(hidden, None, 16 * n_tasks, [down], Outputs([results]), tasks),
            Launch(EXPERTS, "mix_experts", (n_rows, ceil_div(op.out.width, 256)), 256, mix),
        ]
