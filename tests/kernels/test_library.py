"""Compiling, caching and checking the kernels."""

import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import tiny

import workbench as wb
from workbench.backends import samples
from workbench.backends.cpu import CpuBackend, checks
from workbench.kernels.cpu import isa, library, rows, scheduler
from workbench.kernels.cpu.repack import Repack
from workbench.storage import cache_folder

DOT_PRODUCTS = {
    "amx": ("tdpbf16ps", "vpdpbusd"),
    "avx512": ("vpdpbusd", "vpdpwssd"),
    "avx-vnni": ("vpdpbusd", "vpdpwssd"),
    "avx2": ("vpmaddubsw", "vpmaddwd"),
    "neon": ("sdot",),
}


@pytest.mark.parametrize("name", [name for name in DOT_PRODUCTS if name not in isa.available()])
def test_the_paths_that_this_cpu_lacks_compile(name):
    script = Path(__file__).with_name("cross_compile.py")
    result = subprocess.run(
        [sys.executable, script, name], capture_output=True, text=True, env=os.environ | {"NUMBA_OPT": "0"}
    )
    assert result.returncode == 0, result.stderr
    assert [each for each in DOT_PRODUCTS[name] if each not in result.stdout] == []


@pytest.mark.parametrize("name", isa.available())
@pytest.mark.parametrize("program", [samples.experts, samples.recurrence], ids=lambda program: program.__name__)
def test_experts_and_recurrence_on_every_path(monkeypatch, name, program):
    monkeypatch.setenv("WORKBENCH_ISA", name)
    assert checks.sample_error(partial(CpuBackend, checked=False), program(), samples.SETTINGS) < 1e-4


@pytest.mark.parametrize("n_threads", [1, 2, 3, 16, 64])
def test_tickets_cover_each_task_once_and_leave_work_for_every_thread(n_threads):
    for n_tasks in [*range(200), 4008, 100_000]:
        ranges = [range(*scheduler.ticket_tasks(ticket, n_tasks, n_threads)) for ticket in range(20 * n_threads)]
        assert [task for tasks in ranges for task in tasks] == list(range(n_tasks))
        assert sum(map(bool, ranges)) >= min(n_tasks, n_threads)
        assert all(tasks.start == n_tasks for tasks in ranges if not tasks)  # which tells a thread to move on


def test_a_path_that_this_cpu_lacks_is_refused(monkeypatch):
    monkeypatch.setenv("WORKBENCH_ISA", "mmx")
    with pytest.raises(wb.BackendError, match=r"can run only: .*portable"):
        wb.flash_attention(*np.zeros((3, 1, 1, 1, 4)))


def test_kernels_that_disagree_with_the_reference_give_no_result(tmp_path, monkeypatch):
    model = wb.load(tiny.llama(tmp_path / "m.gguf"))
    monkeypatch.setattr(checks, "stamp_of", lambda kernel: tmp_path / kernel.path.name)
    with monkeypatch.context() as faulty:
        faulty.setattr("workbench.backends.cpu.weights.Repack", lambda rows, *rest: Repack(rows[::-1].copy(), *rest))
        with pytest.raises(wb.BackendError, match="F32 weights give wrong results"):
            wb.Context(model, backend="cpu")
    assert not list(tmp_path.glob("*.o"))
    wb.Context(model, backend="cpu")
    assert len(list(tmp_path.glob("*.o"))) == 2


def test_two_processes_may_compile_at_once(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path))
    path = library.Kernel(rows.gather, isa.chosen()).path
    path.parent.mkdir(parents=True)
    path.with_name(f".{path.name}.partial").write_bytes(b"what a killed compiler left")
    code = (
        "from workbench.kernels.cpu import isa, library as lib, rows; lib.load([lib.Kernel(rows.gather, isa.chosen())])"
    )
    processes = [subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.PIPE, text=True) for _ in range(2)]
    assert "Compiling 1 CPU kernel" in "".join(process.communicate()[1] for process in processes)
    assert [process.returncode for process in processes] == [0, 0]
    assert [file for file in path.parent.iterdir() if file.suffix != ".lock"] == [path]


GENERATE = """
import sys
import workbench as wb
print(wb.Context(wb.load(sys.argv[1]), backend="cpu").generate([1, 2, 3], 8, 0.9, seed=0)[0].tokens)
"""


def generate_in_subprocess(model_path, cache_directory):
    environment = os.environ | {"WORKBENCH_CACHE": str(cache_directory)}
    result = subprocess.run(
        [sys.executable, "-c", GENERATE, model_path], capture_output=True, text=True, env=environment
    )
    assert result.returncode == 0, result.stderr
    return result


@pytest.fixture
def populated_cache(tmp_path):
    """A model, a private copy of the kernel cache, and the tokens that they generate."""
    model_path = tiny.llama(tmp_path / "m.gguf")
    expected = generate_in_subprocess(model_path, cache_folder()).stdout
    kernel_directory = library.Kernel(rows.gather, isa.chosen()).path.parent
    copy_directory = tmp_path / "cache" / kernel_directory.relative_to(cache_folder())
    shutil.copytree(kernel_directory, copy_directory, ignore=shutil.ignore_patterns(".*"))
    return model_path, copy_directory, expected


def test_corrupt_kernels_are_recompiled(tmp_path, populated_cache):
    model_path, directory, expected = populated_cache
    corruptions = {
        "gather": lambda code: b"",
        "merge": lambda code: code[: len(code) // 2],
        "route": lambda code: code[:200] + bytes(100) + code[300:],
    }
    for name, corrupt in corruptions.items():
        for path in directory.glob(f"{name}-*.o"):
            path.write_bytes(corrupt(path.read_bytes()))
    first, second = (generate_in_subprocess(model_path, tmp_path / "cache") for _ in range(2))
    assert first.stdout == second.stdout == expected
    assert "Compiling 3 CPU kernels" in first.stderr
    assert "Compiling" not in second.stderr


def test_generation_works_when_no_cache_entry_can_be_written(tmp_path, populated_cache):
    """Root ignores permission bits, so each write is made to fail by a directory where its temporary file goes."""
    model_path, directory, expected = populated_cache
    for path in [*directory.glob("gather-*.o"), *directory.glob("*.passed")]:
        path.unlink()
        path.with_name(f".{path.name}.partial").mkdir()
    result = generate_in_subprocess(model_path, tmp_path / "cache")
    assert result.stdout == expected
    assert "Compiling 1 CPU kernel " in result.stderr


def test_kernel_loads_when_the_cache_directory_cannot_be_created(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "file" / "cache"))
    monkeypatch.setattr(library, "_linked", {})
    kernel = library.Kernel(rows.gather, isa.chosen())
    assert library.load([kernel])[kernel]


def test_kernel_compiles_with_a_path_object_in_sys_path(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path))
    monkeypatch.setattr(sys, "path", [*sys.path, tmp_path])
    monkeypatch.setattr(library, "_linked", {})
    kernel = library.Kernel(rows.gather, isa.chosen())
    assert library.load([kernel])[kernel]


def test_threads_that_ask_together_get_the_same_code(monkeypatch):
    kernel, together = library.Kernel(rows.gather, isa.chosen()), threading.Barrier(4)

    def address(_):
        together.wait()
        return library.load([kernel])[kernel]

    for _ in range(10):
        monkeypatch.setattr(library, "_linked", {})
        with ThreadPoolExecutor(4) as pool:
            assert len(set(pool.map(address, range(4)))) == 1
