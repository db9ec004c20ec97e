"""Runs ops on one GPU. What changes from step to step is in one buffer, so steps of one shape share a graph."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import tee
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench.backends.base import PAGE, Step
from workbench.backends.cuda.cache import page_pool
from workbench.backends.cuda.device import GpuArray, Launch
from workbench.backends.cuda.lowering import Lowering
from workbench.backends.cuda.memory import GpuMemory
from workbench.graph import ops

MAX_PLANS = 32


@dataclass
class Plan:
    launches: list[Launch]
    graph: Any = None


class GpuLayers:
    """Make and call it inside `device.active(stream)`. The default stream will not do for `run`."""

    def __init__(self, memory: GpuMemory) -> None:
        self.memory, self.device, self.program = memory, memory.device, memory.program
        self.plans: dict[object, Plan] = {}
        memory.allocate(before_moving=self.plans.clear)  # they hold the cache's addresses
        self.halved = {op.out for op in self.program.ops if isinstance(op, ops.RopeStore)}

    def prepare(self, step: Step) -> None:
        cache, form = self.memory.cache, self.memory.format
        for windowed in {windowed for _, windowed in form.views}:
            cache.reach(page_pool(windowed), int((step.window_slots if windowed else step.slots).max()) // PAGE)
        if form.recurrent:
            cache.reach("states", max(span.state_out for span in step.spans))
        self.step, (self.shape, words) = step, form.describe(step)
        self.memory.scratch["step"][: len(words)].set(words.view(np.float32))

    def launches(self, start: int = 0, stop: int | None = None) -> list[list[Launch]]:
        """Those of each op, for the prepared step."""
        return list(map(Lowering(self.memory, self.shape).launches, self.program.ops[start:stop]))

    def run(self, greedy: bool = False) -> None:
        """Queue the prepared step and, if `greedy`, the search for each row's largest logit."""
        key = (self.shape, greedy)
        if plan := self.plans.pop(key, None):  # a shape seen twice is likely to come many more times
            plan.graph = plan.graph or self.device.capture(plan.launches)
            plan.graph.launch()
        else:
            # Each op is queued as soon as it is lowered, so that the GPU works while Python lowers the next.
            queued, recorded = tee(self._lower_step(greedy))
            self.device.run(queued)
            plan = Plan(list(recorded))
        self.plans[key] = plan
        if len(self.plans) > MAX_PLANS:
            del self.plans[next(iter(self.plans))]

    def _lower_step(self, greedy: bool) -> Iterator[Launch]:
        lowering = Lowering(self.memory, self.shape)
        yield from lowering.lower_program()
        if greedy:
            yield from lowering.argmax(self.program.logits)

    def rows(self, value: ops.Value) -> GpuArray:
        n_rows, buffer = len(self.step.selected if value.selected else self.step.tokens), self.memory.buffer(value)
        buffer = buffer.view(np.float16) if value in self.halved else buffer
        return buffer[: n_rows * value.width].reshape(n_rows, value.width)

    def fetch(self, array: GpuArray, out: NDArray[Any]) -> None:
        """Waits for the step, even if there is nothing to copy."""
        if out.size:
            array.get(out=out)
        else:
            self.device.synchronize()
