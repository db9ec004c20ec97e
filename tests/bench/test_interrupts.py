"""Finished samples survive errors and signals, and child processes do not."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest
import tiny

import workbench as wb
from workbench.bench import recovery

WORK = {"n_prompt": 8, "n_gen": 0, "n_threads": 1, "backend": "reference"}
COMMANDS = {
    "bench": "bench -p 8,16 -n 0 -r 3",
    "bench-json": "bench -p 8,16 -n 0 -r 3 -o json",
    "batched-bench": "batched-bench -npp 8,16 -ntg 0 -npl 1 -r 3",
    "batched-bench-jsonl": "batched-bench -npp 8,16 -ntg 0 -npl 1 -r 3 --output-format jsonl",
    "tune": "tune -p 8 -n 0 -t 1 -fa 1 -ub 1,2,4,8",
}


def interrupt_after(simulate, sample_count, error=KeyboardInterrupt):
    def compute_cost(trial):
        if len(engine.trials) > sample_count:
            raise error
        return trial.n_prompt / 80, 0

    engine = simulate(compute_cost)


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def start_python(arguments, tmp_path):
    """Yield the process, and a list for its descendants, which are killed at the end if the test failed."""
    environment = os.environ | {"WORKBENCH_CACHE": str(tmp_path)}
    command = [sys.executable, *map(str, arguments)]
    descendants = []
    # A shell's background job ignores SIGINT, and its children would inherit that.
    with subprocess.Popen(
        command,
        env=environment,
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            yield process, descendants
        finally:
            process.kill()
            for descendant in filter(is_running, descendants):
                descendant.kill()


@pytest.fixture
def unsupported_file(tmp_path):
    return tiny.model(tmp_path / "unsupported.gguf", architecture="novel")


@pytest.mark.parametrize("names", ["good,unsupported", "unsupported,good", "good,missing", "corrupt,good"])
def test_bench_prints_rows_of_other_models(command, model_file, unsupported_file, tmp_path, names):
    (tmp_path / "corrupt.gguf").write_bytes(model_file.read_bytes()[:100])
    paths = [model_file if name == "good" else tmp_path / f"{name}.gguf" for name in names.split(",")]
    flags = ["-p", 4, "-n", 2, "-t", 1, "-r", 1, "-o", "json"]
    status, output, errors = command("bench", "-m", ",".join(map(str, paths)), *flags)
    assert status == 1
    assert [row["model_filename"] for row in json.loads(output)] == [str(model_file)] * 2
    assert f"{names.replace('good', '').strip(',')}.gguf" in errors


def test_unsupported_model_costs_only_its_rows(model_file, unsupported_file):
    runs = wb.sweep([model_file, unsupported_file], repetitions=2, **WORK)
    assert list(runs.n_samples) == [2, 0]
    assert "novel" in runs.error[1]
    with pytest.raises(wb.ModelError, match="novel"):
        wb.sweep(unsupported_file, **WORK)


@pytest.mark.parametrize("name", COMMANDS)
def test_interrupted_command_prints_finished_samples(command, simulate, model_file, name):
    interrupt_after(simulate, 3 + (name == "tune"))  # tune's first run only loads the model
    status, output, _ = command(*COMMANDS[name].split(), "-m", model_file)
    runs = wb.read_results(output)
    assert status == 130
    assert runs.n_samples.sum() == 3
    assert set(runs.tokens_per_second) == {80}


def test_interrupted_tune_prints_json(command, simulate, model_file):
    interrupt_after(simulate, 3)
    result = json.loads(command(*COMMANDS["tune"].split(), "-m", model_file, "-o", "json")[1])
    assert result["finished"] is False
    assert [row["tokens_per_second"] for row in result["tried"]] == [80, 80]


def test_interrupted_bench_prints_earlier_models(command, simulate, model_file):
    interrupt_after(simulate, 6)
    status, output, _ = command(*COMMANDS["bench-json"].split(), "-m", f"{model_file},{model_file}")
    assert (status, [row["n_samples"] for row in json.loads(output)]) == (130, [3, 3])


@pytest.mark.parametrize("error", [KeyboardInterrupt, wb.ModelError])
@pytest.mark.parametrize(("function", "expected_count"), [("sweep", 3), ("tune", 2)])
def test_python_results_are_recoverable(simulate, model_file, function, expected_count, error):
    interrupt_after(simulate, 3, error)
    with pytest.raises(error, match="recover_results") as raised:
        getattr(wb, function)(model_file, n_ubatch=[2, 4, 8], **WORK)
    runs = wb.recover_results()
    assert runs.n_samples.sum() == expected_count
    assert set(runs.tokens_per_second) == {80}
    assert runs.equals(raised.value.results)


def test_finished_sweep_leaves_nothing_to_recover(simulate):
    simulate()
    wb.sweep("m")
    with pytest.raises(wb.InputError, match="no unfinished"):
        wb.recover_results()


def test_recovery_files_are_bounded_and_latest_is_returned(simulate, recovery_directory, monkeypatch):
    monkeypatch.setattr(recovery, "MAX_RECOVERY_FILES", 2)
    for sample_count in (4, 1, 3, 2):
        interrupt_after(simulate, sample_count)
        with pytest.raises(KeyboardInterrupt):
            wb.sweep("m", **WORK)
        assert list(wb.recover_results().n_samples) == [sample_count]
    assert len(list(recovery_directory.iterdir())) == 2


def test_unwritable_cache_keeps_results_on_exception(simulate, recovery_directory):
    recovery_directory.touch()
    interrupt_after(simulate, 2)
    with pytest.raises(KeyboardInterrupt, match=r"last_exc\.results") as raised:
        wb.sweep("m", **WORK)
    assert list(raised.value.results.n_samples) == [2]


@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_signal_keeps_samples_and_kills_llama_cpp(model_file, fake_llama_cpp, tmp_path, wait_until, signal_name):
    number = getattr(signal, signal_name)
    fake_llama_cpp.configure(hanging_run=3)
    arguments = ["-m", "workbench", "bench", "-m", model_file, "-n", 0, "--engine", fake_llama_cpp.directory]
    with start_python(arguments, tmp_path) as (process, descendants):
        wait_until(lambda: len(fake_llama_cpp.read_runs()) == 3)
        descendants += psutil.Process(process.pid).children(recursive=True)
        assert fake_llama_cpp.read_runs()[-1]["pid"] in [descendant.pid for descendant in descendants]
        with pytest.raises(wb.InputError, match="no unfinished"):  # it is still running
            wb.recover_results()
        process.send_signal(number)
        wait_until(lambda: not any(map(is_running, descendants)))
        output = process.communicate()[0]
    assert list(wb.recover_results().n_samples) == [2]
    if number != signal.SIGKILL:
        assert process.returncode == 128 + number
        assert list(wb.read_results(output).n_samples) == [2]


FORKING_SWEEP = """
import os, signal, sys, workbench as wb
from workbench.bench.engines.isolated import Isolated

def run_trial(*arguments):
    if os.fork() == 0:  # as multiprocessing does: the fork holds copies of all pipes
        print(os.getpid(), flush=True)
    signal.pause()

Isolated._run = run_trial
wb.sweep(sys.argv[1], engine=sys.argv[2], isolate=True)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
@pytest.mark.parametrize(("engine", "signal_name"), [("workbench", "SIGKILL"), ("llama-cpp-python", "SIGTERM")])
def test_signal_kills_worker_process(model_file, tmp_path, wait_until, engine, signal_name):
    if engine == "llama-cpp-python":
        pytest.importorskip("llama_cpp")
    with start_python(["-c", FORKING_SWEEP, model_file, engine], tmp_path) as (process, descendants):
        fork_pid = int(process.stdout.readline())
        descendants += psutil.Process(process.pid).children(recursive=True)
        workers = [descendant for descendant in descendants if descendant.pid != fork_pid]
        assert workers
        process.send_signal(getattr(signal, signal_name))
        wait_until(lambda: not any(map(is_running, workers)))


def test_killed_bench_keeps_samples_of_earlier_models(model_file, fake_llama_cpp, tmp_path, wait_until):
    models = f"{model_file},{tiny.llama(tmp_path / 'second.gguf')}"
    fake_llama_cpp.configure(hanging_run=5)
    arguments = ["-m", "workbench", "bench", "-m", models, "-n", 0, "-r", 3, "--engine", fake_llama_cpp.directory]
    with start_python(arguments, tmp_path) as (process, descendants):
        wait_until(lambda: len(fake_llama_cpp.read_runs()) == 5)
        descendants += psutil.Process(process.pid).children(recursive=True)
    assert list(wb.recover_results().n_samples) == [3, 1]


def test_recovery_is_not_misled_by_reused_pid(simulate, recovery_directory):
    def save_samples(sample_count, name):
        existing = set(recovery_directory.glob("*"))
        interrupt_after(simulate, sample_count)
        with pytest.raises(KeyboardInterrupt):
            wb.sweep("m", **WORK)
        (path,) = set(recovery_directory.glob("*")) - existing
        path.rename(path.with_name(name))

    # Both were written before any running process started, as after a reboot or in a new container.
    save_samples(1, f"1-{os.getpid()}.jsonl")
    save_samples(2, f"2-{os.getppid()}.jsonl")
    assert list(wb.recover_results().n_samples) == [2]


def test_later_failures_do_not_delete_samples_of_running_sweep(simulate, recovery_directory, monkeypatch):
    monkeypatch.setattr(recovery, "MAX_RECOVERY_FILES", 2)

    def compute_cost(trial):
        if len(engine.trials) < 3:
            return 1, 0
        (running_path,) = recovery_directory.iterdir()
        for _ in range(3):
            interrupt_after(simulate, 1)
            with pytest.raises(KeyboardInterrupt):
                wb.sweep("m", **WORK)
        assert running_path.exists()
        raise KeyboardInterrupt

    engine = simulate(compute_cost)
    with pytest.raises(KeyboardInterrupt):
        wb.sweep("m", **WORK)
    assert list(wb.recover_results().n_samples) == [2]
