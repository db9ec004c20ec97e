"""Spread a sweep over the machines of a Dask cluster.

A machine runs one measurement at a time, however many workers it has, and all of a trial's samples come from one
machine. Each machine gets a thread here, which runs the same rounds as a local sweep.
"""

import itertools
import socket
import threading
import time
import uuid
import weakref
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextlib import ExitStack, suppress
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from workbench.bench.engines.base import BuildChangedError, Engine
from workbench.bench.engines.choose import BUILTIN_ENGINES, EngineName, ModelSource, as_model, open_engine
from workbench.bench.engines.provenance import compute_model_id
from workbench.bench.trial import Sample, Trial
from workbench.errors import BackendError, ModelError
from workbench.models.model import Model

if TYPE_CHECKING:
    from workbench.bench.sweep import Job, Sweep

RESTART_SECONDS = 10.0  # how long to wait for a machine's last worker to come back


class MachineLost(BaseException):
    """Not an `Exception`, which an engine would take for the trial's failure."""


class EngineRequest(NamedTuple):
    """What a worker opens. It tries a relative path in the client's working directory before its own."""

    engine: EngineName
    model: str | PathLike[str]
    isolate: bool
    client_directory: Path
    model_id: str | None  # of the client's copy of the file, if it has one

    def resolve_path(self, path: str | PathLike[str]) -> str | PathLike[str]:
        absolute_path = self.client_directory / path
        without_type = absolute_path.with_name(absolute_path.name.partition(":")[0])  # as in "checkpoint:F16"
        return absolute_path if absolute_path.exists() or without_type.exists() else path


def distribute_jobs(client: Any, sweep: "Sweep", isolate: bool) -> None:
    requests = [_build_request(engine, model, isolate) for engine, model in sweep.setups]
    lost: set[str] = set()
    while waiting := [job for job in sweep.jobs if job not in sweep.completed_jobs]:
        hosts = sorted(set(_hosts(client).values()) - lost)
        if not hosts:
            raise BackendError("the Dask cluster has no worker left; with output=, a rerun resumes from here")
        with ExitStack() as stack, ThreadPoolExecutor(len(hosts)) as pool:
            engines: dict[str, dict[int, Engine]] = {}
            for host in hosts:
                try:
                    remotes = [stack.enter_context(Remote(client, host, request, sweep.stop)) for request in requests]
                    engines[host] = dict(enumerate(remotes))
                except MachineLost:
                    lost.add(host)
            assignments = _assign_jobs(waiting, engines, sweep)
            try:
                futures = {pool.submit(sweep.run_rounds, engines[host], assignments[host]): host for host in engines}
                for future in as_completed(futures):
                    try:
                        future.result()
                    except MachineLost:
                        lost.add(futures[future])
            except BaseException:
                sweep.stop.set()
                raise


def _build_request(engine: EngineName, source: ModelSource, isolate: bool) -> EngineRequest:
    """A model is sent as a path, since a worker's copy of the file is not the same inode."""
    model_id = None
    if isinstance(source, Model) or Path(source).expanduser().is_file():
        model = as_model(source)
        model_id = compute_model_id(model)
    return EngineRequest(engine, source.path if isinstance(source, Model) else source, isolate, Path.cwd(), model_id)


def _assign_jobs(jobs: list["Job"], engines: dict[str, dict[int, Engine]], sweep: "Sweep") -> dict[str, list["Job"]]:
    """A trial goes back to the machine that began it; the others go to whichever has the least to do."""
    assignments: dict[str, list[Job]] = {host: [] for host in engines}
    for trial in dict.fromkeys(job.trial for job in jobs) if engines else ():
        trial_jobs = [job for job in jobs if job.trial is trial]  # engines and models are compared on one machine
        sample_counts = dict.fromkeys(engines, 0)
        for host, job in itertools.product(engines, trial_jobs):
            provenance = engines[host][job.setup].provenance
            sample_counts[host] += len(sweep.journal.get_results(provenance, trial, sweep.repetitions))
        assignments[min(engines, key=lambda host: (-sample_counts[host], len(assignments[host])))] += trial_jobs
    return assignments


class Remote(Engine):
    """An engine on one worker of a machine. If that worker dies, another there takes over."""

    def __init__(self, client: Any, host: str, request: EngineRequest, stop: threading.Event) -> None:
        self.client = client
        self.host = host
        self.request = request
        self.stop = stop
        self.worker = ""
        self.token = f"workbench-{uuid.uuid4()}"
        self.provenance = {}
        self._leases: dict[str, Any] = {}  # by worker
        self.provenance = self._call("__getattribute__", "provenance")

    def _run(self, trial: Trial, time_limit: float | None) -> Sample:
        sample: Sample = self._call("measure", trial, time_limit)
        return sample

    def close(self) -> None:
        with suppress(OSError, KeyError):
            # After an interrupt a sample may still be running, so the lease closes the engine in the background.
            if not self.stop.is_set() and self.worker in self.client.nthreads():
                self.client.run(_close_engine, self.token, workers=[self.worker])
        while self._leases:
            self._leases.popitem()[1].release()

    def _call(self, method: str, *arguments: object) -> Any:
        from distributed import KilledWorker

        for _ in range(2):  # once may be bad luck; twice, it is this trial that kills them
            options = {"workers": [self._find_worker()], "pure": False}
            with suppress(KilledWorker, CancelledError):
                if self.worker not in self._leases:
                    self._leases[self.worker] = self.client.submit(_Lease, self.token, actor=True, **options)
                    self._wait_for_result(self._leases[self.worker])
                call = (self.token, self.request, self.provenance, method, arguments)
                return self._wait_for_result(self.client.submit(_on_worker, call, **options))
        raise BackendError("two workers died while running this; it may need more memory than they are allowed")

    def _wait_for_result(self, future: Any) -> Any:
        while self.worker in self.client.nthreads():  # a task bound to a dead worker would wait for ever
            if self.stop.is_set():
                future.cancel()
                raise MachineLost
            with suppress(TimeoutError):
                return future.result(timeout=0.5)
        future.cancel()
        raise CancelledError

    def _find_worker(self) -> str:
        deadline = time.monotonic() + RESTART_SECONDS
        while self.worker not in self.client.nthreads():
            if here := [worker for worker, host in _hosts(self.client).items() if host == self.host]:
                self.worker = min(here)
            elif time.monotonic() > deadline:
                raise MachineLost
            else:
                time.sleep(0.2)
        return self.worker


def _hosts(client: Any) -> dict[str, str]:
    return dict(client.run(_host_name, on_error="ignore"))


def _host_name() -> str:
    return socket.gethostname()


class _Lease:
    """Closes a worker's engine when Dask drops this actor, which it does when the client disconnects or is killed."""

    def __init__(self, token: str) -> None:
        from distributed import get_worker

        closer = threading.Thread(target=_close_engine, args=(token, get_worker()), daemon=True)
        weakref.finalize(self, closer.start).atexit = False


def _on_worker(call: tuple[str, EngineRequest, dict[str, Any], str, tuple[Any, ...]]) -> Any:
    from distributed import get_worker

    token, request, expected_provenance, method, arguments = call
    engines = get_worker().extensions
    if token not in engines:
        engines[token] = _open_requested_engine(request)
    engine = engines[token]
    if expected_provenance and engine.provenance != expected_provenance:  # this worker took over from another
        raise BuildChangedError(f"{engine.provenance['engine']} on {socket.gethostname()}")
    return getattr(engine, method)(*arguments)


def _open_requested_engine(request: EngineRequest) -> Engine:
    model = as_model(request.resolve_path(request.model))
    if request.model_id not in (None, compute_model_id(model)):
        raise ModelError(f"{model.path} on {socket.gethostname()} differs from the client's file; copy it there again")
    engine = request.engine if request.engine in BUILTIN_ENGINES else request.resolve_path(request.engine)
    return open_engine(engine, model, request.isolate)


def _close_engine(token: str, dask_worker: Any) -> None:
    if engine := dask_worker.extensions.pop(token, None):
        engine.close()
