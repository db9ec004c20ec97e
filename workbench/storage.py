"""The cache directory, the import path, atomic writes, and checksummed cache entries."""

import functools
import hashlib
import logging
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import platformdirs

log = logging.getLogger(__name__)
CHECKSUM_BYTES = 32

_unwritten_entries: dict[Path, bytes] = {}  # with a read-only cache, a process still builds each entry only once


def cache_folder() -> Path:
    return Path(os.environ.get("WORKBENCH_CACHE") or platformdirs.user_cache_path("gguf-workbench"))


def get_import_path() -> list[str]:
    """`sys.path` for a worker process, without the entries that `import` ignores, such as a `Path`."""
    return [entry for entry in sys.path if isinstance(entry, str)]


def write_whole(path: Path, write: Callable[[Path], object], *, replace: bool = False) -> Path:
    """Have `write` make the file under another name, then rename it. An existing file is kept unless `replace`.

    Of two processes that start at once, one writes and the other waits. The draft's name is fixed, so what a
    killed writer left is overwritten by the next.
    """
    if path.exists() and not replace:
        return path
    from filelock import FileLock

    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.partial")
    with FileLock(path.with_name(f".{path.name}.lock")):
        if replace or not path.exists():
            try:
                write(draft)
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
    return path


def get_writable_path(path: Path) -> Path:
    """Return `path`, a file in the cache; or, if it cannot be created, a temporary path that lasts until exit."""
    with suppress(OSError):
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path.parent).close()
        return path
    return Path(_create_fallback_directory(path.parent).name, path.name)


@functools.cache
def _create_fallback_directory(directory: Path) -> tempfile.TemporaryDirectory[str]:
    log.warning("warning: %s is not writable, so a temporary directory is used; set WORKBENCH_CACHE", directory)
    return tempfile.TemporaryDirectory(prefix="gguf-workbench-", ignore_cleanup_errors=True)


def load_or_build(path: Path, build: Callable[[], bytes]) -> bytes:
    """Return the cache entry at `path`. If it is missing or corrupt, call `build` and store the result if possible."""
    if (payload := read_cache_entry(path)) is not None:
        return payload
    payload = build()
    contents = _compute_checksum(path, payload) + payload
    try:
        write_whole(path, lambda temporary_path: temporary_path.write_bytes(contents), replace=True)
    except OSError as error:
        log.debug("cannot write the cache entry %s: %s", path, error)
        _unwritten_entries[path] = payload
    return payload


def read_cache_entry(path: Path) -> bytes | None:
    """Return what `load_or_build` stored at `path`, or None if the entry is missing, unreadable or corrupt."""
    if path in _unwritten_entries:
        return _unwritten_entries[path]
    try:
        contents = path.read_bytes()
    except OSError:
        return None
    payload = contents[CHECKSUM_BYTES:]
    return payload if contents[:CHECKSUM_BYTES] == _compute_checksum(path, payload) else None


def _compute_checksum(path: Path, payload: bytes) -> bytes:
    """The file name is included, so that a valid entry under another entry's name counts as corrupt."""
    return hashlib.sha256(os.fsencode(path.name) + b"\0" + payload).digest()
