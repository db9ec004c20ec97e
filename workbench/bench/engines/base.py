"""The interface of every engine, and the accounting around each sample."""

import os
import time
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, Self

import psutil

from workbench.bench.engines.provenance import get_usable_cpus
from workbench.bench.trial import Sample, Trial
from workbench.errors import BackendError, ModelError, WorkbenchError


class BuildChangedError(BackendError):
    """The engine's files or environment changed while it was open, so its provenance no longer holds."""

    def __str__(self) -> str:
        return f"{self.args[0]} was rebuilt or reconfigured during the measurement; run it again"


class Engine(ABC):
    """Runs trials of one model. Close it, or use `with`, to free what it keeps open between them."""

    provenance: dict[str, Any]  # engine, build, model and machine: results that differ in any are never pooled
    log = ""  # what llama.cpp printed as it loaded the model and set up the latest new context

    def measure(self, trial: Trial, time_limit: float | None = None) -> Sample:
        """Run the trial once. A failure, a crash or passing `time_limit` seconds gives a sample with an `error`."""
        self.verify_provenance()
        start_time, foreign = time.perf_counter(), _foreign_cpu_seconds()
        try:
            sample = self._run(trial, time_limit)
            if trial.backend == "cuda" and trial.n_gpu_layers != 0 and sample.n_offloaded_layers == 0:
                raise BackendError("backend='cuda' was requested, but the engine offloaded no layer to a GPU")
        except TimeoutError:
            sample = Sample(error=f"cut off after {time_limit:.3g} s", cut_off=True)
        except (ModelError, BuildChangedError):
            raise  # no other setting would fare better
        except MemoryError as error:
            sample = Sample(error=f"out of memory: {error}".strip(": "))
        except Exception as error:
            sample = Sample(error=str(error) if isinstance(error, WorkbenchError) else repr(error))
        if not sample.wall_seconds:  # otherwise another process ran it and did this accounting
            foreign = max(0.0, _foreign_cpu_seconds() - foreign)
            sample = replace(sample, wall_seconds=time.perf_counter() - start_time, foreign_cpu_seconds=foreign)
        self.verify_provenance()
        return sample

    @abstractmethod
    def _run(self, trial: Trial, time_limit: float | None) -> Sample: ...

    def verify_provenance(self) -> None:  # noqa: B027
        """Raise `ModelError` or `BuildChangedError` if a file that `provenance` describes has changed."""

    def prepare(self, trial: Trial) -> None:  # noqa: B027
        """Load what the trial needs, so that no time limit is spent on it."""

    def system_info(self) -> str:
        """llama.cpp's line of the instruction sets and libraries it was built with; empty where there is none."""
        return ""

    def close(self) -> None:  # noqa: B027
        """Free contexts and processes."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _foreign_cpu_seconds() -> float:
    """A running total of the time that our CPUs spent on anything but this process and its finished children."""
    ours, cpus = set(get_usable_cpus()), psutil.cpu_times(percpu=True)
    kinds = ("user", "nice", "system", "steal")
    busy: float = sum(getattr(cpu, kind, 0.0) for number, cpu in enumerate(cpus) if number in ours for kind in kinds)
    return busy - sum(os.times()[:4])
