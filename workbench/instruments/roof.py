"""How fast this machine can read memory and multiply, measured now."""

import math
import time
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import psutil

from workbench.backends.cpu.memory import allocate
from workbench.backends.cpu.team import Stage, Team
from workbench.engine.settings import MAX_THREADS, whole_number
from workbench.kernels.cpu import isa, roof
from workbench.kernels.cpu.library import Kernel
from workbench.machine import cpu_name, default_threads, last_cache_bytes

SECONDS = 0.5
READERS = ((2, True), (8, True), (4, False), (8, False))  # streams, and prefetching: the best depends on the CPU
MULTIPLY_TASKS = 4096  # for each thread: a few milliseconds


@dataclass(frozen=True)
class Roof:
    """A multiply and an add count as two operations."""

    device: str
    read_bytes_per_second: float
    float_ops_per_second: float
    int8_ops_per_second: float

    def __str__(self) -> str:
        return (
            f"{self.device}: reads {self.read_bytes_per_second / 1e9:,.1f} GB/s; computes "
            f"{self.float_ops_per_second / 1e9:,.0f} GOP/s in floats and {self.int8_ops_per_second / 1e9:,.0f} in int8"
        )


def measure_roof(n_threads: int | None = None) -> Roof:
    """The CPU's roof on this many threads (by default, one for each core). It takes under a second."""
    n_threads = whole_number("n_threads", default_threads() if n_threads is None else n_threads, 1, MAX_THREADS)
    chosen = isa.chosen()
    n_bytes = min(max(256 << 20, 6 * last_cache_bytes()), psutil.virtual_memory().available // 4)
    task_words = roof.TASK_TURNS * isa.LANES
    # An odd number of tasks, so that the streams do not all fall in the same sets of the cache.
    tasks = [n_bytes // (4 * task_words * n_streams) | 1 for n_streams, _ in READERS]
    words = [n_tasks * task_words * n_streams for n_tasks, (n_streams, _) in zip(tasks, READERS, strict=True)]
    data = allocate(max(words), np.int32)
    data.view(np.float32)[:] = 1.0  # untouched pages are all one page of zeros, which would stay in the cache
    stages = [
        Stage(Kernel(roof.read, chosen, reader), roof.Read(data, n_tasks * task_words), factor=n_tasks)
        for n_tasks, reader in zip(tasks, READERS, strict=True)
    ]
    stages += [
        Stage(Kernel(roof.multiply, chosen, (integers,)), roof.Multiply(data), factor=MULTIPLY_TASKS * n_threads)
        for integers in (False, True)
    ]
    # The best of many turns: whatever else the machine does can only add to a time.
    least, n_turns = [math.inf] * len(stages), 0
    with closing(Team(chosen, stages, n_threads)) as team:
        end = time.perf_counter() + SECONDS
        while (n_turns := n_turns + 1) <= 3 or time.perf_counter() < end:
            for at in range(len(stages)):
                began = time.perf_counter()
                team.run(n_threads, at, at + 1)
                least[at] = min(least[at], time.perf_counter() - began)
    *reading, floats, integers = least
    n_ops = 2 * MULTIPLY_TASKS * n_threads * task_words * chosen.accumulators
    bandwidth = max(4 * n_words / seconds for n_words, seconds in zip(words, reading, strict=True))
    device = f"{cpu_name()}, {n_threads} thread{'s' * (n_threads > 1)}"
    return Roof(device, bandwidth, n_ops / floats, 4 * n_ops / integers)
