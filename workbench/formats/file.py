"""Reads from a model file, each checked against modification of the file since it was opened.

A memory map would show the bytes of whatever overwrote the file, and raise SIGBUS past the end of a truncated one.
"""

import os
import threading
import time
import weakref
import zlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench.errors import ModelError

TIMESTAMP_TICK_SECONDS = 0.01  # the longest clock tick of Linux's file timestamps
MAX_READ_BYTES = 1 << 30  # macOS rejects reads of 2 GiB or more


class Fingerprint(NamedTuple):
    """Identifies one version of a file."""

    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int
    attributes: tuple[int, ...]

    @classmethod
    def from_stat(cls, stat: os.stat_result) -> "Fingerprint":
        attributes = (stat.st_mode, stat.st_nlink, stat.st_uid, stat.st_gid)
        return cls(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, attributes)

    def has_same_contents(self, earlier: "Fingerprint", was_renamed: bool = False) -> bool:
        """`cp -p` can restore mtime but not ctime, so a new ctime needs another cause: chmod, chown, link or rename."""
        if (self.inode, self.size, self.mtime_ns) != (earlier.inode, earlier.size, earlier.mtime_ns):
            return False
        return self.ctime_ns == earlier.ctime_ns or self.attributes != earlier.attributes or was_renamed


def compute_checksums(rows: NDArray[np.uint8]) -> list[int]:
    return list(map(zlib.crc32, rows))


class ModelFile:
    """Stays readable if the file is renamed, deleted or replaced by a rename; raises once its contents change."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = path.open("rb", buffering=0)
        weakref.finalize(self, self._file.close)
        self._seek_lock = threading.Lock()
        self.fingerprint = self._get_fingerprint()
        # A second write within the clock tick of the first would leave the timestamps unchanged.
        age_seconds = time.time() - self.fingerprint.ctime_ns / 1e9
        if abs(age_seconds) < TIMESTAMP_TICK_SECONDS:
            time.sleep(TIMESTAMP_TICK_SECONDS - age_seconds)

    @property
    def size(self) -> int:
        return self.fingerprint.size

    def read(self, offset: int, n_bytes: int, buffer: NDArray[np.uint8] | None = None) -> NDArray[np.uint8]:
        return self.read_ranges([offset], n_bytes, buffer)

    def read_ranges(
        self,
        offsets: list[int],
        n_bytes: int,
        buffer: NDArray[np.uint8] | None = None,
        checksums: list[int] | None = None,
    ) -> NDArray[np.uint8]:
        """Read `n_bytes` at each of the `offsets`, and return the ranges concatenated, in `buffer` if there is one.

        With `checksums`, one for each range, those are verified instead of the fingerprint.
        """
        total_bytes = len(offsets) * n_bytes
        result = np.empty(total_bytes, np.uint8) if buffer is None else buffer[:total_bytes]
        view = result.data
        try:
            for index, offset in enumerate(offsets):
                self._read_into(view[index * n_bytes : (index + 1) * n_bytes], offset)
            if checksums is None:
                # A write updates the timestamps before the data, so a check after the read covers every byte of it.
                self._check_unmodified()
            elif compute_checksums(result.reshape(len(offsets), n_bytes)) != checksums:
                raise self._make_modified_error()
        except OSError as error:
            raise ModelError(f"{self.path}: reading failed: {error.strerror}; load the model again") from None
        return result

    def is_at_path(self) -> bool:
        """Whether `path` still names this file."""
        with suppress(OSError):
            return os.path.samestat(self.path.stat(), os.fstat(self._file.fileno()))
        return False

    def _read_into(self, buffer: memoryview, offset: int) -> None:
        while buffer:
            if hasattr(os, "preadv"):  # a forked child shares the file position, which this call does not use
                n_read = os.preadv(self._file.fileno(), [buffer[:MAX_READ_BYTES]], offset)
            else:
                with self._seek_lock:
                    self._file.seek(offset)
                    n_read = self._file.readinto(buffer[:MAX_READ_BYTES])
            if not n_read:
                raise self._make_modified_error()
            buffer = buffer[n_read:]
            offset += n_read

    def _check_unmodified(self) -> None:
        if (current := self._get_fingerprint()) == self.fingerprint:
            return
        if not current.has_same_contents(self.fingerprint, was_renamed=not self.is_at_path()):
            raise self._make_modified_error()
        self.fingerprint = current

    def _get_fingerprint(self) -> Fingerprint:
        return Fingerprint.from_stat(os.fstat(self._file.fileno()))

    def _make_modified_error(self) -> ModelError:
        return ModelError(f"{self.path}: the file was modified after it was opened; load the model again")
