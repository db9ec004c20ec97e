"""Checksummed cache entries."""

from unittest.mock import Mock

import pytest

from workbench.storage import load_or_build


@pytest.mark.parametrize("payload", [b"", b"object code"])
def test_entry_is_built_once(tmp_path, payload):
    build = Mock(return_value=payload)
    assert [load_or_build(tmp_path / "new" / "entry", build) for _ in range(2)] == [payload, payload]
    assert build.call_count == 1


@pytest.mark.parametrize(
    "corrupt",
    [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?", lambda data: bytes(len(data))],
    ids=["empty", "truncated", "one byte", "zeros"],
)
def test_corrupt_entry_is_rebuilt_and_repaired(tmp_path, corrupt):
    path = tmp_path / "entry"
    load_or_build(path, lambda: b"first")
    path.write_bytes(corrupt(path.read_bytes()))
    assert load_or_build(path, lambda: b"second") == b"second"
    assert load_or_build(path, lambda: b"third") == b"second"


def test_entry_under_another_name_is_rebuilt(tmp_path):
    load_or_build(tmp_path / "a", lambda: b"a")
    (tmp_path / "a").rename(tmp_path / "b")
    assert load_or_build(tmp_path / "b", lambda: b"b") == b"b"


@pytest.mark.parametrize("name", ["file/entry", "directory"])
def test_unwritable_entry_is_built_once_per_process(tmp_path, name):
    """Root ignores permission bits, but cannot write below a regular file or over a directory."""
    (tmp_path / "file").touch()
    (tmp_path / "directory").mkdir()
    build = Mock(return_value=b"payload")
    assert [load_or_build(tmp_path / name, build) for _ in range(2)] == [b"payload", b"payload"]
    assert build.call_count == 1


def test_error_from_build_propagates_and_stores_nothing(tmp_path):
    with pytest.raises(OSError, match="no compiler"):
        load_or_build(tmp_path / "entry", Mock(side_effect=OSError("no compiler")))
    assert not list(tmp_path.iterdir())
