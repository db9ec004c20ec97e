"""A file size limit makes writes fail part of the way through, as a full disk does."""

import contextlib
import json
import signal

import nbformat
import pytest

from workbench.cli import main

resource = pytest.importorskip("resource")


@contextlib.contextmanager
def limit_file_size(n_bytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (n_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize(("source", "pages"), [("a.json", ["report.html"]), ("a.ipynb", ["a.html", "index.html"])])
def test_failed_report_keeps_the_previous_pages(tmp_path, capsys, source, pages):
    (tmp_path / "a.json").write_text(json.dumps([{"n_prompt": 8, "n_gen": 0, "avg_ts": 10}]))
    nbformat.write(nbformat.v4.new_notebook(), tmp_path / "a.ipynb")
    output_directory = tmp_path / "out"
    arguments = ["report", str(tmp_path / source), "--no-run", "-o", str(output_directory)]
    assert main(arguments) == 0
    expected = read_files(output_directory)
    with limit_file_size(1000):
        status = main(arguments)
    assert status == 1
    assert read_files(output_directory) == expected
    assert sorted(expected) == pages
    assert pages[0] in capsys.readouterr().err


def test_failed_tutorial_copy_leaves_no_partial_notebook(tmp_path, capsys):
    with limit_file_size(1000):
        status = main(["notebooks", str(tmp_path)])
    assert status == 1
    assert read_files(tmp_path) == {}
    assert ".ipynb" in capsys.readouterr().err
