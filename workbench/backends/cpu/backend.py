"""Runs steps: writes what changes into the fixed buffers, and lets the team loose on the table."""

import time
from collections.abc import Hashable
from functools import partial
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from workbench.backends.base import PAGE, Placement, Settings, Step
from workbench.backends.cpu.checks import verify_once
from workbench.backends.cpu.lowering import Lowering
from workbench.backends.cpu.memory import padded
from workbench.backends.cpu.team import Team
from workbench.backends.cpu.weights import fill
from workbench.graph import ops
from workbench.kernels.cpu import attention, isa, library, routing, scheduler

STAGE_TOKENS_PER_CALL = 16_384  # a long step comes back to Python this often, so that Ctrl-C is seen


class CpuBackend:
    def __init__(self, program: ops.Program, settings: Settings, checked: bool = True) -> None:
        self.program, self.settings = program, settings
        self.lowered = lowered = Lowering(program, settings, isa.chosen())
        # These stay on disk. With checksums, decoding does not depend on the file's timestamps.
        self.embedding_tables = {op: op.table.checksummed for op in program.ops if isinstance(op, ops.Embed)}
        stages, matrices = [stage for each in lowered.stages for stage in each], lowered.products.matrices
        routes = (stage.args for stage in stages if isinstance(stage.args, routing.Route) and lowered.isa.has_amx)
        self.amx_expert_counts = sorted({(route.n_used, route.n_experts) for route in routes})
        self.first_stage = [0, *accumulate(map(len, lowered.stages))]
        # Asked for together, so that whatever is missing is compiled in one go.
        others = [
            *(packed.repacker(lowered.isa) for packed in matrices),
            library.Kernel(scheduler.scheduler, lowered.isa),
        ]
        library.load([*(stage.kernel for stage in stages), *others])
        if checked:
            verify_once(partial(CpuBackend, checked=False), lowered)
        n_threads = max(settings.n_threads, settings.n_threads_batch)
        fill(matrices, lowered.isa, n_threads)
        self.team = Team(
            lowered.isa, stages, n_threads, max((p.scratch_floats for p in lowered.plans.values()), default=0)
        )
        self.result_words = np.nonzero(self.team.table == lowered.result_stand_in.ctypes.data)

    @property
    def placement(self) -> list[Placement]:
        n_layers = len({op.layer for op in self.program.ops} - {-1, self.program.n_layers})
        return [Placement("cpu", n_layers, self.lowered.memory())]

    def get_kernel_variant(self, nominal_rows: int, length: int) -> Hashable:
        # A prompt that ends before int16 attention starts matches any longer prompt, and those usually allow it.
        is_shallow = length < attention.INT16_KEYS
        int16_choices = tuple(is_shallow or plan.allows_int16(nominal_rows) for plan in self.lowered.plans.values())
        amx_choices = tuple(routing.selects_amx(nominal_rows, *counts) for counts in self.amx_expert_counts)
        return int16_choices, amx_choices

    def run(self, step: Step, logits: NDArray[np.float32]) -> None:
        self.prepare(step, logits)
        self.run_ops(0, len(self.program.ops))

    def profile(self, step: Step, logits: NDArray[np.float32]) -> list[float]:
        """The threads stamp each stage with the cycle counter. The first op also gets the time spent in Python."""
        start = time.perf_counter()
        self.prepare(step, logits)
        prepared = time.perf_counter()
        with self.team.timed() as stamps:
            self.run_ops(0, len(self.program.ops))
            finished = time.perf_counter()
        # A stage without tasks has no stamp. The first stage always has one, which marks the start.
        cycles = np.diff(np.maximum.accumulate(stamps)[np.array(self.first_stage[1:]) - 1], prepend=stamps[0])
        seconds = cycles * (finished - prepared) / max(cycles.sum(), 1)
        seconds[0] += prepared - start
        return list(map(float, seconds))

    def prepare(self, step: Step, logits: NDArray[np.float32]) -> None:
        lowered, n_tokens, result = self.lowered, len(step.tokens), self.program.logits
        assert logits.shape == (len(step.selected) if result.selected else n_tokens, result.width)
        in_place = padded(result.width) == result.width and logits.flags.c_contiguous
        self.step, self.logits = step, logits
        self.out = logits if in_place else np.zeros((len(logits), padded(result.width)), np.float32)
        self.team.table[self.result_words] = self.out.ctypes.data
        lowered.n_rows[0][0], lowered.n_rows[1][0] = n_tokens, len(step.selected)
        lowered.slots[:n_tokens], lowered.selected[: len(step.selected)] = step.slots, step.selected
        if lowered.isa.has_amx:
            for nominal_rows, spans in zip(lowered.nominal_rows, (step.spans, step.selection.spans), strict=True):
                for span in spans:
                    nominal_rows[span.rows] = span.get_nominal_rows()
        if self.program.window:
            lowered.window_slots[:n_tokens] = step.window_slots
        if self.program.recurrent_ops:
            lowered.n_spans[0] = len(step.spans)
            lowered.spans[: len(step.spans)] = [(s.row, s.n_rows, s.state_in, s.state_out) for s in step.spans]
        for (_, selected), plan in lowered.plans.items():
            rows = step.selection if selected else step
            plan.prepare(rows.spans, rows.positions + 1)
        for (rope, selected), rotations in lowered.rotations.items():
            positions = (step.selection if selected else step).positions
            rotations[: len(positions)] = rope.rotations(positions)
        lowered.n_panels[0] = -(-n_tokens // isa.LANES)
        for op, table in self.embedding_tables.items():
            if op in lowered.embeddings:
                lowered.embeddings[op][:n_tokens] = table.read_rows(step.tokens)
            else:
                np.multiply(table.values(step.tokens), op.scale, out=self.rows(op.out))

    def run_ops(self, start: int, stop: int) -> None:
        # llama.cpp's rule: any step of more than one token is a batch.
        n_tokens, last = len(self.step.tokens), self.first_stage[stop]
        n_threads = self.settings.n_threads_batch if n_tokens > 1 else self.settings.n_threads
        per_call = max(1, STAGE_TOKENS_PER_CALL // n_tokens)
        for first in range(self.first_stage[start], last, per_call):
            self.team.run(n_threads, first, min(first + per_call, last))
        if stop == len(self.program.ops) and self.out is not self.logits:
            self.logits[:] = self.rows(self.program.logits)

    def rows(self, value: ops.Value) -> NDArray[np.float32]:
        buffer = self.out if value is self.program.logits else self.lowered.buffer(value)
        return buffer[: self.lowered.n_rows[value.selected][0], : value.width]

    def cached(self, op: ops.Attention, slots: NDArray[np.int32]) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        pages, which = np.unique(slots // PAGE, return_inverse=True)
        sizes = op.heads.key_size, op.heads.value_size
        keys, values = self.lowered.page_format.read(self.lowered.cache[op.source][pages], *sizes)
        return keys[which, slots % PAGE], values[which, slots % PAGE]

    def copy_page(self, source: int, target: int, windowed: bool = False) -> None:
        for _, layer in self._layers(windowed):
            layer[target] = layer[source]

    def fill_pages(self, pages: NDArray[np.int32], values: NDArray[np.float16], windowed: bool = False) -> None:
        for heads, layer in self._layers(windowed):
            layer[pages] = self.lowered.page_format.filled(values, heads.key_size, heads.value_size)

    def close(self) -> None:
        self.team.close()

    def _layers(self, windowed: bool) -> list[tuple[ops.Heads, NDArray[np.uint8]]]:
        layers = self.program.cached_layers.items()
        return [(heads, self.lowered.cache[layer]) for layer, heads in layers if bool(heads.window) == windowed]
