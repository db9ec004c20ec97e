"""The last layers and the output on the GPU, and any earlier layers on the CPU."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench.backends.base import Placement, Settings, Step
from workbench.backends.cuda.checks import checks_for
from workbench.backends.cuda.device import Device
from workbench.backends.cuda.layers import GpuLayers
from workbench.backends.cuda.memory import GpuMemory
from workbench.backends.cuda.self_test import verify_kernels
from workbench.backends.cuda.sm90.checks import MatmulCheck
from workbench.errors import BackendError
from workbench.graph import ops

HEADROOM_BYTES = 512 << 20  # left free when we choose the split: for code, graphs and a cache that grows


@dataclass(frozen=True)
class Leading(ops.Program):
    """The CPU's ops. What the GPU reads of their results is `kept` in buffers that nothing else takes."""

    kept: tuple[ops.Value, ...] = ()

    def buffers(self) -> dict[ops.Value, tuple[int, int]]:
        return super().buffers() | {value: (value.width, -1 - number) for number, value in enumerate(self.kept)}


def split(program: ops.Program, n_gpu_layers: int) -> tuple[ops.Program, ops.Program]:
    """The CPU's ops and the GPU's. The embedding goes with the first layer."""
    first = program.n_layers - n_gpu_layers
    cut = sum(op.layer < first for op in program.ops) if first else 0
    return replace(program, ops=program.ops[:cut]), replace(program, ops=program.ops[cut:])


def fewest_layers(program: ops.Program) -> int:
    """That a GPU can take: a layer must be on the same device as the cache that it borrows."""
    borrowed = (op.source for op in program.ops if isinstance(op, ops.Attention) and op.source != op.layer)
    return program.n_layers - min(borrowed, default=program.n_layers - 1)


def layers_to_offload(device: Device, program: ops.Program, settings: Settings) -> int:
    """`n_gpu_layers`, or else as many as fit."""
    asked, n_layers, least = settings.n_gpu_layers, program.n_layers, fewest_layers(program)
    if asked is not None and asked < least:
        raise BackendError(
            f"the last {least} layers share keys and values, so they cannot be split; "
            f"n_gpu_layers must be 0 or at least {least}, not {asked}"
        )
    with device.active():
        free = device.free_bytes()
    for count in range(n_layers, least - 1, -1) if asked is None else [min(asked, n_layers)]:
        sizes = GpuMemory(device, split(program, count)[1], settings).sizes
        if (needed := sum(sizes) + HEADROOM_BYTES * (asked is None)) <= free:
            return count
    raise BackendError(
        f"{device.name} has {free / 1e6:,.0f} MB free, but {count} of {n_layers} layers need "
        f"{needed / 1e6:,.0f} MB; lower n_gpu_layers, n_ctx or n_ubatch"
    )


class CudaBackend:
    def __init__(self, device: Device, program: ops.Program, settings: Settings) -> None:
        self.device, self.n_gpu_layers = device, layers_to_offload(device, program, settings)
        on_cpu, on_gpu = split(program, self.n_gpu_layers)
        memory = GpuMemory(device, on_gpu, settings)
        verify_kernels(device, checks_for(memory), sm90_tests=list(map(MatmulCheck, memory.weight_types)))
        self.stream = device.new_stream()
        with self._active():
            self.gpu = GpuLayers(memory)
        self.cpu, self.on_cpu = None, Leading(on_cpu.ops, on_cpu.n_layers, kept=tuple(memory.incoming))
        self.cpu_values = {value for op in on_cpu.ops for value in ops.outputs(op)}
        if on_cpu.ops:
            from workbench.backends.cpu import CpuBackend

            self.cpu = CpuBackend(self.on_cpu, settings)

    @property
    def placement(self) -> list[Placement]:
        on_gpu = Placement(f"cuda:{self.device.index}", self.n_gpu_layers, self.gpu.memory.sizes)
        return [*(self.cpu.placement if self.cpu else ()), on_gpu]

    def run(self, step: Step, logits: NDArray[np.float32]) -> None:
        with self._active():
            self._start(step)
            self.gpu.run()
            self._fetch(logits)

    def run_greedy(self, step: Step) -> NDArray[np.int32]:
        """As `run`, but only the likeliest token of each selected row leaves the GPU: -1, if it is not finite."""
        best = np.empty(len(step.selected), np.int32)
        with self._active():
            self._start(step)
            self.gpu.run(greedy=True)
            self.gpu.fetch(self.gpu.memory.scratch["best"][: len(best)], best.view(np.float32))
        return best

    def profile(self, step: Step, logits: NDArray[np.float32]) -> list[float]:
        """The events between the GPU's ops keep each from overlapping the next, as dependent launch would let it."""
        with self._active():
            self.gpu.prepare(step)
            on_cpu = self.cpu.profile(step, self._cpu_result(step)) if self.cpu else []
            self._cross()
            on_gpu = self.device.seconds(*self.gpu.launches())
            self._fetch(logits)
        return on_cpu + on_gpu

    def prepare(self, step: Step, logits: NDArray[np.float32]) -> None:
        self.logits = logits
        with self._active():
            self.gpu.prepare(step)
            self.device.synchronize()
        if self.cpu:
            self.cpu.prepare(step, self._cpu_result(step))

    def run_ops(self, start: int, stop: int) -> None:
        """On the caller's stream, as is `cached`: the work that the caller queues in between is then in order."""
        cut = len(self.on_cpu.ops)
        if self.cpu and start < cut:
            self.cpu.run_ops(start, min(stop, cut))
        with self.device.active():
            if start <= cut < stop:
                self._cross()
            self.device.run(list(chain(*self.gpu.launches(max(start - cut, 0), max(stop - cut, 0)))))
            if stop - cut == len(self.gpu.program.ops):
                self._fetch(self.logits)
            self.device.synchronize()

    def rows(self, value: ops.Value) -> Any:
        return (self.cpu if self.cpu and value in self.cpu_values else self.gpu).rows(value)

    def cached(self, op: ops.Attention, slots: NDArray[np.int32]) -> tuple[Any, Any]:
        if self.cpu and op.out in self.cpu_values:
            return self.cpu.cached(op, slots)
        with self.device.active():
            return self.gpu.memory.cache.read(op.source, slots)

    def copy_page(self, source: int, target: int, windowed: bool = False) -> None:
        with self._active():
            self.gpu.memory.cache.copy_page(source, target, windowed)
        if self.cpu:
            self.cpu.copy_page(source, target, windowed)

    def fill_pages(self, pages: NDArray[np.int32], values: NDArray[np.float16], windowed: bool = False) -> None:
        with self._active():
            self.gpu.memory.cache.fill_pages(pages, values, windowed)
            self.device.synchronize()  # or the filling would be counted in the timing that follows
        if self.cpu:
            self.cpu.fill_pages(pages, values, windowed)

    def close(self) -> None:
        if self.cpu:
            self.cpu.close()
        with self._active():
            self.device.synchronize()
            del self.gpu
            self.device.free_bytes()

    def _active(self) -> AbstractContextManager[None]:
        return self.device.active(self.stream)

    def _start(self, step: Step) -> None:
        self.gpu.prepare(step)
        if self.cpu:
            self.cpu.run(step, self._cpu_result(step))
            self._cross()

    def _cpu_result(self, step: Step) -> NDArray[np.float32]:
        last = self.on_cpu.logits
        return np.empty((len(step.rows_of(last).tokens), last.width), np.float32)

    def _cross(self) -> None:
        for value in self.on_cpu.kept:
            if (rows := self.rows(value)).size:
                self.gpu.rows(value).set(rows)

    def _fetch(self, logits: NDArray[np.float32]) -> None:
        self.gpu.fetch(self.gpu.rows(self.gpu.program.logits), logits)
