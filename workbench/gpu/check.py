"""Run cases on a GPU, carrying on past any failure, and keep what they find in one JSON file.

One bad access spoils a process's CUDA context for good, and a kernel that hangs cannot be interrupted. So the cases
run in another process, which is replaced after each crash.
"""

import json
import multiprocessing
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from workbench import __version__
from workbench.backends.cuda.compiler import fingerprint
from workbench.backends.cuda.device import Device
from workbench.storage import write_whole

type Record = dict[str, Any]
TIME_LIMIT_SECONDS = 450.0
PROCESSES: Any = multiprocessing.get_context("spawn")  # CUDA does not survive a fork


class Case(NamedTuple):
    """`run` returns figures, with a `status` of "failed" or "skipped" and a `reason` if it did not pass."""

    name: str
    run: Callable[[], Record]
    time_limit: float = 60.0


def gpu_check(cases: Sequence[Case], path: Path, time_limit: float = TIME_LIMIT_SECONDS) -> Iterator[Record]:
    """Each case's record as it comes. The file is whole after each."""
    device, records = Device(), list[Record]()
    found = {
        "version": 1, "workbench": __version__, "kernels": fingerprint(), "gpu": device.name, "arch": device.arch,
        "driver": device.driver_version, "cupy": device.cupy.__version__, "pdl": device.pdl,
        "time": datetime.now(UTC).isoformat(timespec="seconds"), "cases": records,
    }  # fmt: skip

    def save() -> None:
        write_whole(path, lambda draft: draft.write_text(json.dumps(found, indent=1) + "\n"), replace=True)

    save()  # a path that cannot be written should fail now
    for record in run_cases(cases, time_limit):
        records.append(record)
        save()
        yield record


def run_cases(cases: Sequence[Case], time_limit: float) -> Iterator[Record]:
    waiting, deadline = list(cases), time.monotonic() + time_limit
    while waiting and time.monotonic() < deadline:
        reader, writer = PROCESSES.Pipe(duplex=False)
        worker = PROCESSES.Process(target=_work, args=(waiting, writer))
        worker.start()
        writer.close()
        try:
            crashed = False
            while waiting and not crashed:
                case, began = waiting.pop(0), time.monotonic()
                crashed, record = _receive(reader, min(case.time_limit, max(0, deadline - began)))
                yield {"name": case.name, "status": "passed", **record, "seconds": round(time.monotonic() - began, 2)}
        finally:
            worker.kill()
            worker.join()
            reader.close()
    for case in waiting:
        yield {"name": case.name, "status": "not run", "reason": f"the {time_limit:g} s for all cases were used up"}


def _receive(reader: Connection, seconds: float) -> tuple[bool, Record]:
    try:
        answer = reader.recv() if reader.poll(seconds) else f"no answer in {seconds:.0f} s"
    except EOFError:
        answer = "the process died"
    return (True, {"status": "failed", "reason": answer}) if isinstance(answer, str) else (False, answer)


def _work(cases: Sequence[Case], writer: Connection) -> None:
    try:
        for case in cases:
            writer.send(case.run())
    except Exception as error:
        writer.send(f"{type(error).__name__}: {' '.join(str(error).split())}")
    except KeyboardInterrupt:  # the parent has seen it too
        pass
