import json
import os
import shlex
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import tiny

from workbench.bench import recovery, sweep, tune
from workbench.bench.engines.base import Engine
from workbench.bench.trial import Sample
from workbench.cli import main


@pytest.fixture(scope="session")
def model_file(tmp_path_factory):
    return tiny.llama(tmp_path_factory.mktemp("bench") / "tiny.gguf", "Q8_0")


@pytest.fixture(scope="session")
def programs():
    """The folder of llama.cpp's programs."""
    if not (found := shutil.which("llama-bench", path=os.environ.get("LLAMA_CPP_BIN"))):
        pytest.skip("llama-bench is neither in $LLAMA_CPP_BIN nor on the PATH")
    return Path(found).parent


@pytest.fixture(autouse=True)
def recovery_directory(tmp_path, monkeypatch):
    """Keeps the samples of interrupted sweeps out of the user's cache."""
    directory = tmp_path / "unfinished"
    monkeypatch.setattr(recovery, "_get_recovery_directory", lambda: directory)
    return directory


@pytest.fixture
def fake_llama_cpp(tmp_path):
    """A build directory whose binaries are `fake_llama_cpp.py`."""
    if sys.platform == "win32":
        pytest.skip("the fake binaries are shell scripts")
    return FakeBuild(tmp_path / "llama.cpp")


class FakeBuild:
    def __init__(self, root):
        self.directory = root / "bin"
        self.directory.mkdir(parents=True)
        (root / "lib").mkdir()
        self.state_directory = root
        script = Path(__file__).with_name("fake_llama_cpp.py")
        for name in ("llama-bench", "llama-batched-bench"):
            command = shlex.join([sys.executable, "-IS", str(script), name, str(root)])
            # Without exec, so that the binary is a grandchild, as behind a user's wrapper script.
            (self.directory / name).write_text(f'#!/bin/sh\n{command} "$@"\nexit $?\n')
            (self.directory / name).chmod(0o755)
        self.configure()

    def configure(self, **options):
        (self.state_directory / "options.json").write_text(json.dumps(options))

    def read_runs(self):
        """The pid and arguments of each run of llama-batched-bench on a model."""
        path = self.state_directory / "runs.jsonl"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


@pytest.fixture
def wait_until():
    def wait(condition):
        deadline = time.monotonic() + 120  # only so that a failure ends
        while not condition():
            assert time.monotonic() < deadline, "the condition never became true"
            time.sleep(0.02)

    return wait


@pytest.fixture
def command(capsys):
    """Runs `workbench` with the given words, and returns its status, output and errors."""

    def run(*words):
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


class Simulated(Engine):
    """Takes no time, and says that it took `cost(trial)` seconds for prefill and for decode, with some noise."""

    def __init__(self, cost, noise, seed, provenance):
        self.cost, self.noise, self.random = cost, noise, np.random.default_rng(seed)
        self.provenance = {"engine": "simulated", "model": "m", "build": "1", "build_id": "abc", "host": "here"}
        self.provenance |= {"n_cpus": 2} | provenance
        self.trials, self.seconds, self.foreign_share = [], 0.0, 0.0

    def _run(self, trial, time_limit):
        self.trials.append(trial)
        prefill, decode = (float(s * self.random.lognormal(0, self.noise)) for s in self.cost(trial))
        wall = min(prefill + decode, time_limit or np.inf)
        self.seconds += wall
        if wall == time_limit:
            return Sample(wall_seconds=wall, error="cut off", cut_off=True)
        steps = (decode / trial.n_gen,) * trial.n_gen if trial.n_gen else ()
        memory = 1_000_000 * (100 + trial.n_ubatch)
        return Sample(prefill, decode, steps, memory, wall_seconds=wall, foreign_cpu_seconds=self.foreign_share * wall)


@pytest.fixture
def simulate(monkeypatch):
    """Makes `sweep` and `tune` run on a simulated engine, and returns it."""

    def install(cost=lambda trial: (1.0, 2.0), noise=0.0, seed=0, **provenance):
        engine = Simulated(cost, noise, seed, provenance)
        for module in (sweep, tune):
            monkeypatch.setattr(module, "open_engine", lambda *_: engine)
        return engine

    return install
