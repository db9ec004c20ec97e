"""Stages, and the threads that run them (see `kernels/cpu/scheduler.py`)."""

import ctypes
import functools
import os
import struct
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench.backends.cpu.memory import allocate
from workbench.errors import BackendError
from workbench.kernels.cpu import library, matmul, scheduler
from workbench.kernels.cpu.isa import Isa
from workbench.kernels.cpu.library import Kernel

LEAST_SCRATCH = matmul.SCRATCH_FLOATS  # for each thread; only attention may need more
type Cell = NDArray[np.int64]  # a number that changes from step to step, at an address that does not


class Stage(NamedTuple):
    """A kernel call of `times * factor` tasks. Unless it `waits`, it may overlap the stages before it."""

    kernel: Kernel
    args: tuple[Any, ...]
    times: Cell = np.ones(1, np.int64)
    factor: int = 1
    waits: bool = True


def as_words(args: tuple[Any, ...]) -> list[int]:
    words = []
    for hint, arg in zip(type(args).__annotations__.values(), args, strict=True):
        if isinstance(arg, np.ndarray):
            words.append(arg.ctypes.data)
        else:
            words.append(struct.unpack("q", struct.pack("d", arg))[0] if hint is float else arg)
    return words


class Team:
    """The calling thread and `n_threads - 1` helpers, which sleep when there is no work and end with the team."""

    def __init__(self, isa: Isa, stages: Sequence[Stage], n_threads: int, scratch_floats: int = 0) -> None:
        serve = Kernel(scheduler.scheduler, isa)
        addresses = library.load([*(stage.kernel for stage in stages), serve])
        self.stages = stages  # they keep alive every array that the table points to
        self.table = allocate((len(stages), scheduler.ROW_WORDS), np.int64)
        for row, stage in zip(self.table, stages, strict=True):
            words = [addresses[stage.kernel], stage.times.ctypes.data, stage.factor, stage.waits, *as_words(stage.args)]
            row[: scheduler.TICKETS][: len(words)] = words
        self.control = allocate(scheduler.CONTROL_WORDS, np.int64)
        shared = scheduler.Team(self.control, self.table, _yield_function())
        self._lead, *self._helpers = (
            _server(addresses[serve], shared, thread, allocate(max(scratch_floats, LEAST_SCRATCH)))
            for thread in range(n_threads)
        )
        self._bells: list[SimpleQueue[bool]] = []
        self._threads: list[threading.Thread] = []
        self.close = weakref.finalize(self, _dismiss, self.control, self._bells, self._threads)
        self._start_threads()

    def _start_threads(self) -> None:
        """Also runs in a forked child, which inherits `control` in any state but none of the threads."""
        self.control[:] = 0
        self._bells.clear()
        self._threads.clear()
        self._pid = os.getpid()
        for helper in self._helpers:
            self._bells.append(bell := SimpleQueue[bool]())
            self._threads.append(threading.Thread(target=_help, args=(bell, helper), name="workbench", daemon=True))
            try:
                self._threads[-1].start()
            except RuntimeError:
                self.close()
                raise BackendError(
                    f"the system allows only {len(self._threads)} of the {len(self._helpers) + 1} threads requested"
                ) from None

    def _restart_after_fork(self) -> None:
        if self._pid != os.getpid():
            self._start_threads()

    def run(self, n_threads: int, first: int = 0, last: int | None = None) -> None:
        self._restart_after_fork()
        last = len(self.stages) if last is None else min(last, len(self.stages))
        self.control[scheduler.N_THREADS : scheduler.LAST_STAGE + 1] = n_threads, first, last
        for bell in self._bells[: n_threads - 1]:
            if bell.empty():
                bell.put(True)
        self._lead()

    @contextmanager
    def timed(self) -> Iterator[NDArray[np.int64]]:
        """When each stage that runs in this block finished, in cycles."""
        self._restart_after_fork()
        stamps = self.table[:, scheduler.FINISHED_AT]
        stamps[:], self.control[scheduler.TIMED] = 0, 1
        try:
            yield stamps
        finally:
            self.control[scheduler.TIMED] = 0


def _server(address: int, shared: scheduler.Team, thread: int, scratch: NDArray[np.float32]) -> Callable[[], None]:
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)(address)
    row = np.array(as_words(shared), np.int64)
    args = (row.ctypes.data, thread, 0, scratch.ctypes.data)
    return lambda kept_alive=(shared, row, scratch): function(*args)  # type: ignore[misc]


def _help(bell: SimpleQueue[bool], serve: Callable[[], None]) -> None:
    while bell.get():
        serve()


def _dismiss(control: NDArray[np.int64], bells: list[SimpleQueue[bool]], threads: list[threading.Thread]) -> None:
    control[scheduler.DISMISSED] = 1
    for bell in bells:
        bell.put(False)
    for thread in threads:
        if thread.is_alive() and thread is not threading.current_thread():
            thread.join()


@functools.cache
def _yield_function() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0
