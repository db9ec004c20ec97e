"""Measure every combination of settings, in a way that can be trusted."""

import logging
import random
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from os import PathLike
from typing import Any, NamedTuple

import pandas as pd

from workbench.bench.cluster import distribute_jobs
from workbench.bench.engines.base import Engine
from workbench.bench.engines.choose import EngineName, ModelSource, open_engine
from workbench.bench.journal import Journal, Record
from workbench.bench.progress import progress_bar
from workbench.bench.recovery import save_samples
from workbench.bench.table import sample_rows, tidy
from workbench.bench.trial import Sample, Trial, as_list, grid, positive, share_contexts
from workbench.engine.settings import whole_number
from workbench.errors import InputError, ModelError

log = logging.getLogger(__name__)


def sweep(
    model: ModelSource | Sequence[ModelSource],
    *,
    repetitions: int = 5,
    engine: EngineName | Sequence[EngineName] = "workbench",
    output: str | PathLike[str] | None = None,
    time_limit: float | None = None,
    isolate: bool = False,
    client: Any = None,
    progress: bool | None = None,
    **settings: Any,
) -> pd.DataFrame:
    """Time prefill and decode for every combination of the settings. Any of them may be a list.

    The settings are the fields of `Trial`: n_prompt=512, n_gen=32, n_parallel=1, depth=0, depth_fill="real", and
    those of a `Context`. `engine` is "workbench", "llama-cpp-python" or a folder of llama.cpp's programs. Samples
    are appended to `output`, and a rerun carries on from them. A run that passes `time_limit` seconds or fails
    becomes a row with an `error`. `isolate` puts our engine in its own process; a Dask `client` spreads the work.
    After an interrupt or an error, `recover_results()` returns the finished samples.
    """
    trials = list(dict.fromkeys(grid(settings)))
    measurement = Sweep(model, trials, repetitions=repetitions, engine=engine, time_limit=time_limit)
    measurement.run(output=output, isolate=isolate, client=client, progress=progress)
    runs = tidy(pd.DataFrame(sample_rows(measurement.list_records())))
    if len(failed := runs["error"].dropna()):
        log.warning("%d of %d rows failed; the first says: %s", len(failed), len(runs), failed.iloc[0])
    return runs


class Job(NamedTuple):
    setup: int  # which pair of an engine and a model
    trial: Trial


class Sweep:
    """Gives each job one sample a round, in a new order every time, so that drift favours none of them.

    A trial that is listed n times gets n times the samples. The records stay available when `run` raises.
    """

    def __init__(
        self,
        model: ModelSource | Sequence[ModelSource],
        trials: Iterable[Trial],
        *,
        repetitions: int,
        engine: EngineName | Sequence[EngineName] = "workbench",
        time_limit: float | None = None,
    ) -> None:
        self.repetitions = whole_number("repetitions", repetitions, 1, 1_000_000)
        self.time_limit = None if time_limit is None else positive("time_limit", time_limit)
        self._trial_counts = Counter(trials)
        trials = [trial for trial in share_contexts(self._trial_counts) for _ in range(self._trial_counts[trial])]
        engine_names = list(dict.fromkeys(as_list("engine", engine)))
        check_fill(trials, engine_names)
        self.setups = [(name, source) for source in dict.fromkeys(as_list("model", model)) for name in engine_names]
        self.jobs = [Job(setup, trial) for setup in range(len(self.setups)) for trial in trials]
        self.completed_jobs: set[Job] = set()
        self.journal = Journal()
        self.stop = threading.Event()
        self._advance_progress: Callable[[int], object] = lambda count: None
        self._provenances: dict[Job, list[Mapping[str, Any]]] = defaultdict(list)  # of each machine that began it
        self._model_errors: dict[int, ModelError] = {}  # by setup

    def run(
        self,
        *,
        output: str | PathLike[str] | None = None,
        isolate: bool = False,
        client: Any = None,
        progress: bool | None = None,
        save_record: Callable[[Record], object] | None = None,
    ) -> None:
        """`save_record` comes from the `save_samples` of a caller whose measurement spans several sweeps."""
        with ExitStack() as stack:
            self.journal = Journal(output, save_record or stack.enter_context(save_samples(self.list_records)))
            bar = stack.enter_context(progress_bar(len(self.jobs) * self.repetitions, progress, "measuring"))
            self._advance_progress = bar.update
            if client is None:
                engines = [stack.enter_context(open_engine(*setup, isolate)) for setup in self.setups]
                self.run_rounds(dict(enumerate(engines)), self.jobs)
            else:
                distribute_jobs(client, self, isolate)

    def run_rounds(self, engines: Mapping[int, Engine], jobs: Iterable[Job]) -> None:
        """Run `jobs` on one machine. `engines` are keyed by setup."""
        order = list(jobs)
        for job in order:
            self._provenances[job].append(engines[job.setup].provenance)
        shuffler = random.Random(0)
        visit_counts = Counter[Job]()
        for round_number in range(1, self.repetitions + 1):
            # Every second round runs the one before it backwards, which cancels a steady drift.
            order = shuffler.sample(order, len(order)) if round_number % 2 else order[::-1]
            for job in order:
                if self.stop.is_set():
                    return
                engine = engines[job.setup]
                records = self.journal.get_records(engine.provenance, job.trial)
                visit_counts[job] += 1
                if len(records) < visit_counts[job] and not (records and records[-1]["error"]):
                    sample = _reject_other_offload(self._measure(engine, job), records)
                    self.journal.add(engine.provenance, job.trial, sample, self._get_sample_count(job))
                if visit_counts[job] == self._get_sample_count(job):
                    self.completed_jobs.add(job)
                self._advance_progress(1)

    def get_records(self, job: Job) -> list[Record]:
        """The job's samples so far, all from the latest machine that has any."""
        for provenance in reversed(self._provenances.get(job, [])):
            if records := self.journal.get_results(provenance, job.trial, self._get_sample_count(job)):
                return records
        return []

    def list_records(self) -> list[Record]:
        """In the order of the models, then the engines, then the trials."""
        # Two copies of a model, or two spellings of an engine, have one provenance and so the same records.
        return list({id(record): record for job in self.jobs for record in self.get_records(job)}.values())

    def partition_records(self, trials: Iterable[Trial]) -> Iterator[list[Record]]:
        """The records of each of `trials` on the first setup. A repeated trial's rows share only a failure."""
        occurrences = Counter[Trial]()
        for trial in trials:
            records = self.get_records(Job(0, trial))
            failed = records and records[-1]["error"]
            yield records if failed else records[occurrences[trial] :: self._trial_counts[trial]]
            occurrences[trial] += 1

    def _get_sample_count(self, job: Job) -> int:
        return self.repetitions * self._trial_counts[job.trial]

    def _measure(self, engine: Engine, job: Job) -> Sample:
        """A model that an engine cannot run costs only its own rows, unless that leaves nothing to measure."""
        if job.setup not in self._model_errors:
            try:
                return engine.measure(job.trial, self.time_limit)
            except ModelError as error:
                self._model_errors[job.setup] = error
                if len(self._model_errors) == len(self.setups):
                    raise
        return Sample(error=str(self._model_errors[job.setup]))


def _reject_other_offload(sample: Sample, records: Sequence[Record]) -> Sample:
    """An automatic `n_gpu_layers` follows the free GPU memory, and a row must not average two placements."""
    if sample.error or not records or sample.n_offloaded_layers == records[0]["n_offloaded_layers"]:
        return sample
    return Sample(
        wall_seconds=sample.wall_seconds,
        error=f"this run offloaded {sample.n_offloaded_layers} layers, but the row's earlier samples offloaded "
        f"{records[0]['n_offloaded_layers']}; set n_gpu_layers",
    )


def check_fill(trials: Iterable[Trial], engines: Iterable[EngineName]) -> None:
    if set(engines) != {"workbench"} and any(trial.depth and trial.depth_fill == "synthetic" for trial in trials):
        raise InputError("only the workbench engine can fill its cache synthetically; use the real fill for llama.cpp")
