import itertools
import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import tiny

import workbench as wb
from workbench.bench import cluster

distributed = pytest.importorskip("distributed")

SETTINGS = {"n_prompt": 8, "n_gen": 0, "n_threads": 1, "backend": "reference", "n_ubatch": [1, 2, 4, 8]}


def test_a_sweep_spreads_over_machines_and_outlives_them(model_file, tmp_path, monkeypatch):
    """Three workers pose as two machines. The one of a's two that is in use is killed, and so is b's only one."""
    monkeypatch.setattr(cluster, "RESTART_SECONDS", 0.3)
    output, spans = tmp_path / "runs.jsonl", tmp_path / "spans"

    def pose_as(roles, dask_worker):
        import socket

        from workbench.bench.engines.native import Native

        (host, last_run), run, n_runs = roles[dask_worker.address], Native._run, itertools.count(1)

        def noted(*arguments):
            if next(n_runs) == last_run:
                psutil.Process().kill()
            began, sample = time.time(), run(*arguments)
            time.sleep(0.03)
            with spans.open("a") as file:
                print(json.dumps([host, began, time.time()]), file=file)
            return sample

        socket.gethostname, Native._run = lambda: host, noted

    local = distributed.LocalCluster(n_workers=3, threads_per_worker=2, host="127.0.0.1", dashboard_address=None)
    with local, distributed.Client(local) as client:
        for nanny in local.workers.values():
            nanny._on_worker_exit_sync = nanny.process.on_exit = lambda *_: None  # the dead stay dead
        workers = sorted(client.nthreads())
        client.run(pose_as, dict(zip(workers, [("a", 3), ("a", None), ("b", 6)], strict=True)))
        runs = wb.sweep(model_file, client=client, output=output, repetitions=10, **SETTINGS)
        assert list(client.nthreads()) == [workers[1]]

    assert list(runs.n_ubatch) == [1, 2, 4, 8] and runs.error.isna().all()
    assert set(runs.n_samples) == {10} and set(runs.host) == {"a"}  # b's unfinished samples are not mixed in
    assert set(wb.read_results(output).host) == {"a", "b"}
    on_a = sorted(span[1:] for span in map(json.loads, spans.read_text().splitlines()) if span[0] == "a")
    assert all(first[1] <= second[0] for first, second in itertools.pairwise(on_a))


@pytest.fixture(scope="module")
def client():
    local = distributed.LocalCluster(n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    with local, distributed.Client(local) as client:
        yield client


def test_relative_paths_mean_the_clients_files(client, fake_llama_cpp, tmp_path, monkeypatch):
    for name, layers in (("client", 2), ("worker", 3)):
        (tmp_path / name).mkdir()
        tiny.llama(tmp_path / name / "m.gguf", layers=layers)
    (tmp_path / "client" / "build").symlink_to(fake_llama_cpp.directory)
    client.run(os.chdir, tmp_path / "worker")
    monkeypatch.chdir(tmp_path / "client")
    runs = wb.sweep("m.gguf", engine=["workbench", "build"], client=client, repetitions=1, **SETTINGS)
    assert runs.error.isna().all()
    assert set(runs.model_size) == {wb.load("m.gguf").n_bytes}


def test_worker_with_different_model_file_is_rejected(client, model_file, monkeypatch):
    monkeypatch.setattr(cluster, "compute_model_id", lambda model: "the client's")
    with pytest.raises(wb.ModelError, match="differs from the client's file"):
        wb.sweep(model_file, client=client, **SETTINGS)


@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGKILL"])
def test_signal_to_client_kills_llama_cpp(client, model_file, fake_llama_cpp, tmp_path, wait_until, signal_name):
    fake_llama_cpp.configure(hanging_run=2)
    script = f"""
import signal, distributed, workbench as wb
signal.signal(signal.SIGINT, signal.default_int_handler)
client = distributed.Client({client.scheduler.address!r})
try:
    wb.sweep({str(model_file)!r}, engine={str(fake_llama_cpp.directory)!r}, n_gen=0, client=client)
except KeyboardInterrupt:
    signal.pause()  # as a notebook's kernel stays connected
"""
    with subprocess.Popen(
        [sys.executable, "-c", script], env=os.environ | {"WORKBENCH_CACHE": str(tmp_path)}
    ) as process:
        try:
            wait_until(lambda: len(fake_llama_cpp.read_runs()) == 2)
            binary = psutil.Process(fake_llama_cpp.read_runs()[-1]["pid"])
            process.send_signal(getattr(signal, signal_name))
            wait_until(lambda: not binary.is_running() or binary.status() == psutil.STATUS_ZOMBIE)
        finally:
            process.kill()
    assert list(wb.recover_results().n_samples) == [1]
