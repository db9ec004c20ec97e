"""A sweep's samples, kept in memory and, if asked, appended to a JSON Lines file as they come."""

import json
import logging
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from workbench.bench.table import identity, sample_rows
from workbench.bench.trial import Sample, Trial
from workbench.errors import InputError

log = logging.getLogger(__name__)

type Record = dict[str, Any]  # a trial, its provenance and one sample

VERSION_KEY, VERSION = "workbench_sample", 1
REPLACES_KEY = "replaces_busy"  # optional: the record supersedes the earliest busy one of its identity
_OPENING = f'{{"{VERSION_KEY}": '.encode()
_FIELDS = frozenset([*asdict(Sample()), *Trial(n_threads=1).values, "n_cpus"])


def check_record(record: Mapping[str, Any], where: str) -> None:
    if record.get(VERSION_KEY) != VERSION:
        raise InputError(f"{where}: samples of version {record.get(VERSION_KEY)!r:.20} need a newer workbench")
    if not record.keys() >= _FIELDS:
        raise InputError(f"{where}: a sample lacks its {min(_FIELDS - record.keys())}")


def encode_record(record: Record) -> bytes:
    return f"{json.dumps(record)}\n".encode()


def append_record(path: Path, record: Record) -> None:
    with path.open("ab") as file:
        file.write(encode_record(record))


def drop_replaced(records: Iterable[Record]) -> list[Record]:
    """Remove the busy samples that a resumed sweep measured again. The file is append-only, so it keeps them."""
    kept = dict(enumerate(records))
    if not any(record.get(REPLACES_KEY) for record in kept.values()):
        return list(kept.values())
    busy_indices: dict[tuple[Any, ...], list[int]] = defaultdict(list)
    for index, record in list(kept.items()):
        candidates = busy_indices[identity(record)]
        if record.get(REPLACES_KEY) and candidates:
            del kept[candidates.pop(0)]
        if _is_busy(record):
            candidates.append(index)
    return list(kept.values())


def _is_busy(record: Record) -> bool:
    return not record["error"] and any(row["busy"] for row in sample_rows([record]))


class Journal:
    """Samples by model, build, machine and trial. Busy ones from an earlier run count only until they are replaced."""

    def __init__(
        self, path: str | os.PathLike[str] | None = None, on_record: Callable[[Record], object] = lambda record: None
    ) -> None:
        self.path = None if path is None else Path(path).expanduser()
        self.on_record = on_record
        self._records: dict[tuple[Any, ...], list[Record]] = defaultdict(list)
        self._resumed_busy: dict[tuple[Any, ...], list[Record]] = defaultdict(list)
        self._lock = threading.Lock()
        if self.path:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._resume(self.path)
            self.path = self.path.absolute()  # the working directory may change during the sweep

    def get_records(self, provenance: Mapping[str, Any], trial: Trial) -> list[Record]:
        """The records that need no new measurement."""
        return self._records.get(identity({**trial.values, **provenance}), [])

    def get_results(self, provenance: Mapping[str, Any], trial: Trial, repetitions: int) -> list[Record]:
        """Up to `repetitions` samples, with resumed busy ones only where there is no better."""
        key = identity({**trial.values, **provenance})
        records = self._records.get(key, [])[:repetitions]
        missing_count = repetitions - sum(not record["error"] for record in records)
        return [*self._resumed_busy.get(key, [])[:missing_count], *records]

    def add(self, provenance: Mapping[str, Any], trial: Trial, sample: Sample, repetitions: int = 1) -> Record:
        """Missing samples come first: a resumed busy one is replaced only once the trial has `repetitions`."""
        time = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        record = {VERSION_KEY: VERSION, **trial.values, **provenance, "time": time, **vars(sample)}
        key = identity(record)
        with self._lock:
            records = self._records[key]
            busy_records = self._resumed_busy[key]
            replaces_busy = busy_records and not sample.error and len(records) + len(busy_records) >= repetitions
            records.append(record)
            if replaces_busy:
                del busy_records[0]
            self.on_record(record)
            if self.path:
                append_record(self.path, record | {REPLACES_KEY: True} if replaces_busy else record)
        return record

    def _resume(self, path: Path) -> None:
        records = []
        with path.open("a+b") as file:
            file.seek(0)
            for number, line in enumerate(iter(file.readline, b""), 1):
                if not line.strip():
                    continue
                if line[: len(_OPENING)] != _OPENING[: len(line)]:
                    raise InputError(f"{path}: line {number} is not a sweep's sample; give the output another name")
                try:
                    record = json.loads(line)
                except ValueError:
                    if line.endswith(b"\n"):
                        raise InputError(f"{path}: line {number} is damaged; delete it, and run again") from None
                    file.truncate(file.tell() - len(line))  # the line that was being written when the run was killed
                    break
                check_record(record, f"{path}: line {number}")
                if not record["error"]:  # what failed is tried again
                    records.append(record)
                if not line.endswith(b"\n"):
                    file.write(b"\n")
        try:
            for record in drop_replaced(records):
                record.pop(REPLACES_KEY, None)
                target = self._resumed_busy if _is_busy(record) else self._records
                target[identity(record)].append(record)
        except (TypeError, ZeroDivisionError) as error:
            raise InputError(f"{path}: a sample has corrupt values ({error})") from None
        if records:
            log.info("%s: resuming from the samples of this model, build and machine that were not busy", path)
