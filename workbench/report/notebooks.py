"""Run notebooks, and write a page for each and a front page of their conclusions."""

import logging
import os
import re
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import nbformat
import psutil
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from markupsafe import Markup
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, DeadKernelError

from workbench.errors import InputError
from workbench.machine import cpu_name, default_threads
from workbench.redaction import redact_text
from workbench.report.cells import CODE_STYLE, Cell, render
from workbench.report.page import write_page

log = logging.getLogger(__name__)

_KERNEL_SETUP = (
    "--IPKernelApp.exec_lines=__import__('importlib').import_module('workbench.report.kernel_setup').prepare_kernel()"
)


class Chapter(NamedTuple):
    file: str
    title: str
    cells: list[Cell]
    error: str


def export_notebooks(paths: Sequence[Path], folder: Path, run: bool = True) -> list[Path]:
    """Returns the notebooks that failed. Each still gets a page, up to its error, and no notebook is changed."""
    files = [f"{path.stem}.html" for path in paths]
    for path, file in zip(paths, files, strict=True):
        if [*files, "index.html"].count(file) > 1:
            raise InputError(f"{path}: another page is also called {file}; rename this notebook")
    notebooks, chapters, failed = [_read(path) for path in paths], [], []
    folder.mkdir(parents=True, exist_ok=True)
    for path, file, notebook in zip(paths, files, notebooks, strict=True):
        error = redact_text(_run(notebook, path)) if run else ""
        failed += [path] * bool(error)
        cells = [render(cell, path.parent) for cell in notebook.cells if cell.cell_type != "raw" and cell.source]
        heading = re.search(r"<h1.*?</h1>", "".join(cell.html for cell in cells if cell.kind == "text"))
        chapters.append(Chapter(file, Markup(heading[0]).striptags() if heading else path.stem, cells, error))
    for previous, chapter, following in zip([None, *chapters], chapters, [*chapters[1:], None], strict=False):
        write_page(
            folder / chapter.file, "notebook.j2", title=chapter.title, chapter=chapter, chapters=chapters,
            previous=previous, following=following, code_style=CODE_STYLE, run=run,
        )  # fmt: skip
    machine = f"{cpu_name()}, {default_threads()} cores in use, {psutil.virtual_memory().total / 1e9:.0f} GB of memory"
    write_page(folder / "index.html", "index.j2", title="Findings", machine=machine, chapters=chapters, run=run)
    return failed


def _read(path: Path) -> Any:
    text = path.read_bytes()
    try:
        notebook = nbformat.reads(text, as_version=4, capture_validation_error=(invalid := dict[str, Exception]()))
        if invalid:
            raise invalid["ValidationError"]
    except Exception as error:  # nbformat lets all kinds through
        raise InputError(f"{path}: this is not a valid notebook ({str(error).splitlines()[0][:100]})") from None
    return notebook


def _run(notebook: Any, path: Path) -> str:
    """Returns what went wrong, if anything did."""
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = []  # a run that stops early must not pass saved outputs off as its own
    log.info("running %s", path.name)
    began = time.perf_counter()
    try:
        _execute(notebook, path.parent)
    except (CellExecutionError, DeadKernelError) as error:
        why = f"{error.ename}: {error.evalue}" if isinstance(error, CellExecutionError) else "its kernel died"
        log.error("%s stopped: %s", path.name, " ".join(why.split()))
        return f"This notebook stopped before its end: {why}"
    log.info("  %.0f s", time.perf_counter() - began)
    return ""


def _execute(notebook: Any, folder: Path) -> None:
    # With no folders to look in, the kernel is this very Python rather than whichever the user registered.
    kernel = AsyncKernelManager(kernel_name="python3", kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    client = NotebookClient(notebook, kernel, extra_arguments=[_KERNEL_SETUP])
    # On the main thread nbclient would take Ctrl-C for itself, and end in a traceback.
    with tempfile.TemporaryDirectory() as private, ThreadPoolExecutor(1) as thread:
        if os.name == "posix":  # sockets that only this user can reach, rather than open ports
            kernel.transport, kernel.ip = "ipc", f"{private}/kernel"
        try:
            thread.submit(client.execute, cwd=str(folder), cleanup_kc=True).result()
        except KeyboardInterrupt:
            notebook.cells.clear()  # in case the kernel has not started yet
            if process := getattr(kernel.provisioner, "process", None):
                process.kill()
            raise
