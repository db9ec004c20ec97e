"""Faults planted for real. Only what follows from the machine's description is asserted, never a speed."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import tiny

import workbench as wb
from workbench.bench.engines.choose import open_engine
from workbench.cli import main
from workbench.diagnosis.system import describe_system, watch_others
from workbench.kernels.cpu import isa


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return str(tiny.llama(tmp_path_factory.mktemp("doctor") / "tiny.gguf"))


def findings(capsys, *arguments, budget=20):
    assert main(["doctor", *map(str, arguments), "--time-budget", str(budget), "-o", "json"]) == 0
    return {finding["id"]: finding for finding in json.loads(capsys.readouterr().out)["findings"]}


@pytest.mark.parametrize("engine", ["workbench", "llama-cpp-python"])
def test_more_threads_than_cpus(path, capsys, engine):
    if engine != "workbench":
        pytest.importorskip("llama_cpp")
    n_threads = os.cpu_count() + 2
    # A budget that no load on the machine can use up; the runs are as short as with any other.
    finding = findings(capsys, "-m", path, "-t", n_threads, "--engine", engine, budget=300)["thread-oversubscription"]
    assert finding["speedup"] == max(gain["after"] / gain["before"] for gain in finding["gains"])
    assert finding["settings"]["n_threads"] < n_threads


def test_a_build_without_avx(path, capsys):
    if not (program := shutil.which("llama-perplexity", path=os.environ.get("LLAMA_CPP_BIN"))):
        pytest.skip("llama-perplexity is not on PATH or in $LLAMA_CPP_BIN")
    said = open_engine(Path(program).parent, path).system_info()
    if "AVX2 = 1" in said or "avx2" not in isa.available():
        pytest.skip("this llama.cpp has what this CPU has")
    assert "SSE3 = 1" in findings(capsys, "-m", path, "--engine", Path(program).parent)["no-simd-build"]["evidence"][0]


def test_a_context_that_no_memory_holds(smollm, capsys):
    if describe_system().available_bytes > 300e9:
        pytest.skip("this machine holds it")
    finding = findings(capsys, "-m", smollm().path, "-c", 16_000_000, budget=1)["out-of-memory"]
    assert "cache" in finding["summary"] and finding["fix"].startswith(f"-c {finding['settings']['n_ctx']}")


def test_gpu_layers_without_a_gpu_are_a_finding_not_an_error(path, capsys):
    if describe_system().gpus:
        pytest.skip("this machine has a GPU")
    assert "cpu-only-build" in findings(capsys, "-m", path, "-ngl", "all", "-fa", budget=300)


@pytest.mark.parametrize(
    "flags",
    ["-c 1", "-c 40 -b 1", "-c 0 -t -1 -tb -1 -ub 0", "-np 3 -c 600 -d 190 -fa off", "-b 4096 -ctk q8_0 -d 4000"],
)
def test_odd_settings_run_without_an_error(path, capsys, flags):
    assert main(["doctor", "-m", path, *flags.split(), "--time-budget", "2", "-o", "json"]) == 0
    runs = json.loads(capsys.readouterr().out)["runs"]
    assert runs and not [run["error"] for run in runs if run["error"] and "cut off" not in run["error"]]


def test_an_affinity_mask(path):
    if not hasattr(os, "sched_setaffinity") or min(describe_system().n_reachable_cores, describe_system().quota) < 2:
        pytest.skip("there is no second core to lose")
    said = subprocess.check_output(
        [sys.executable, "-m", "workbench", "doctor", "-m", path, "-t", "2", "--time-budget", "20"],
        preexec_fn=lambda: os.sched_setaffinity(0, {min(os.sched_getaffinity(0))}),
        encoding="utf-8",
    )
    assert "restricted-affinity" in said and "2 threads take turns on 1 CPU\n" in said


def test_a_neighbour_is_named(monkeypatch):
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        # Only the three busiest are named, and other tests may be running.
        every = psutil.process_iter
        monkeypatch.setattr(psutil, "process_iter", lambda names: (p for p in every(names) if p.pid == neighbour.pid))
        try:
            assert any(f"process {neighbour.pid})" in " ".join(watch_others(0.2)[1]) for _ in range(50))
        finally:
            neighbour.kill()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"log": "x"}, "either a model"),
        ({"time_budget": 0}, "time_budget"),
        ({"n_threads": [1, 2]}, "one value"),
        ({"threads": 2}, "no setting 'threads'"),
        ({"engine": "ollama"}, "engine must be"),
        ({"n_ctx": 256, "depth": 512}, "depth"),
        ({"type_k": "q5_1"}, "type_k"),
    ],
)
def test_mistakes_are_named(path, arguments, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        wb.doctor(path, **arguments)
