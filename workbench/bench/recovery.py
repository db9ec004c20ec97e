"""Keep the samples of a measurement that does not finish, without the user having asked for it.

Each sample is appended to a file in the cache directory, which is deleted when the measurement finishes. So the
samples also survive SIGKILL and a notebook kernel's restart.
"""

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pandas as pd
import psutil

from workbench.bench.journal import Record, append_record, encode_record
from workbench.bench.read import read_results
from workbench.bench.table import sample_rows, tidy
from workbench.errors import InputError
from workbench.storage import cache_folder

MAX_RECOVERY_FILES = 20
_STOPPED_SUFFIX = ".stopped.jsonl"  # an exception ended the measurement, although its process may still run
_FILE_NAME = re.compile(r"\d+-\d+(?:\.stopped)?\.jsonl")  # creation time in nanoseconds, and pid


def recover_results() -> pd.DataFrame:
    """The finished samples of the latest `sweep` or `tune` that was interrupted, failed or was killed.

    This process's measurements come first. Those of other running processes are never returned.
    """
    owners = {path: _find_owner(path) for path in _list_recovery_files()}
    paths = [path for path, pid in owners.items() if pid == os.getpid()]
    paths = paths or [path for path, pid in owners.items() if pid is None]
    if not paths:
        raise InputError(f"no unfinished sweep or tune has left samples in {_get_recovery_directory()}")
    return read_results(paths[-1])


@contextmanager
def save_samples(get_records: Callable[[], list[Record]]) -> Iterator[Callable[[Record], None]]:
    """Yield a function to call with each new record. `get_records` returns the results so far.

    An exception that leaves the block gets those results as its `results` attribute, and a note that says so.
    """
    path = _build_path(".jsonl")

    def save_record(record: Record) -> None:
        with suppress(OSError):  # a full or read-only cache must not stop the measurement
            path.parent.mkdir(parents=True, exist_ok=True)
            append_record(path, record)

    try:
        yield save_record
    except BaseException as error:
        records = get_records()
        if any(not record["error"] for record in records):
            _attach_results(error, records, path)
        else:
            _delete_file(path)
        raise
    else:
        _delete_file(path)
    finally:
        for old_path in [path for path in _list_recovery_files() if not _is_in_progress(path)][:-MAX_RECOVERY_FILES]:
            _delete_file(old_path)


def _attach_results(error: BaseException, records: list[Record], path: Path) -> None:
    error.__dict__["results"] = tidy(pd.DataFrame(sample_rows(records)))
    contents = b"".join(map(encode_record, records))  # including those resumed from `output`
    final_path = _build_path(_STOPPED_SUFFIX)  # now the latest, however early it started
    temporary_path = path.with_suffix(".tmp")  # not write_whole, whose lock file would stay behind for each sweep
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path.write_bytes(contents)
        temporary_path.replace(final_path)
        _delete_file(path)
        error.add_note(f"{len(records)} samples are saved in {final_path}; workbench.recover_results() returns them")
    except OSError:
        _delete_file(temporary_path)
        error.add_note(f"The table of the {len(records)} finished samples is sys.last_exc.results")


def _get_recovery_directory() -> Path:
    return cache_folder().absolute() / "unfinished"


def _build_path(suffix: str) -> Path:
    return _get_recovery_directory() / f"{time.time_ns()}-{os.getpid()}{suffix}"


def _list_recovery_files() -> list[Path]:
    """Oldest first."""
    with suppress(OSError):
        return sorted(path for path in _get_recovery_directory().iterdir() if _FILE_NAME.fullmatch(path.name))
    return []


def _find_owner(path: Path) -> int | None:
    """The pid of the process that wrote `path`, if it still runs. Reboots and new containers reuse pids."""
    creation_ns, pid = map(int, path.name.partition(".")[0].split("-"))
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE and process.create_time() <= creation_ns / 1e9:
            return pid
    return None


def _is_in_progress(path: Path) -> bool:
    return not path.name.endswith(_STOPPED_SUFFIX) and _find_owner(path) is not None


def _delete_file(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
