import json
import os
import re
import subprocess
import sys
import time
from collections import Counter

import numpy as np
import pandas as pd
import psutil
import pytest
import scipy.stats
import tiny

import workbench as wb
from workbench.bench.engines.choose import open_engine
from workbench.bench.trial import Trial

SMALL = {"n_prompt": 8, "n_gen": 2, "n_threads": 1, "backend": "reference"}


def test_rows_follow_the_grid_and_the_arithmetic(simulate):
    simulate()
    runs = wb.sweep("m", n_prompt=100, n_gen=10, n_parallel=[1, 4], shared_prompt=[False, True], repetitions=2)
    assert list(runs.phase) == ["prefill", "decode"] * 4
    assert list(runs.tokens_per_second) == [100, 5, 100, 5, 400, 20, 100, 20]
    assert set(runs.first_token_ms) == {1000} and set(runs.latency_p99_ms.dropna()) == {200}
    assert list(wb.sweep("m", n_prompt=0).phase) == ["decode"]


def test_the_interval_is_students_and_noise_is_flagged(simulate):
    for noise, noisy in ((0.01, False), (0.4, True)):
        simulate(noise=noise)
        row = wb.sweep("m", n_gen=0, repetitions=6).iloc[0]
        interval = scipy.stats.t.interval(0.95, 5, np.mean(row.samples), scipy.stats.sem(row.samples))
        assert (row.ci_low, row.ci_high) == pytest.approx(interval)
        assert row.noisy == noisy


@pytest.mark.parametrize(("share", "busy"), [(0.05, False), (0.9, True)])
def test_a_busy_machine_is_flagged(simulate, share, busy):
    simulate().foreign_share = share
    assert set(wb.sweep("m").busy) == {busy}


def test_a_machine_that_slows_down_favours_no_configuration(simulate):
    engine = simulate(lambda trial: (1 + len(engine.trials) / 40, 1))
    runs = wb.sweep("m", n_gen=0, n_ubatch=[1, 2, 4, 8], repetitions=10)
    assert all(len(set(engine.trials[start : start + 4])) == 4 for start in range(0, 40, 4))
    assert runs.tokens_per_second.max() < 1.005 * runs.tokens_per_second.min()


def test_a_failure_becomes_a_row_and_is_not_repeated(simulate):
    def cost(trial):
        if trial.n_ubatch == 64:
            raise MemoryError("no room")
        return 1, 1

    engine = simulate(cost)
    runs = wb.sweep("m", n_gen=0, n_ubatch=[64, 32], repetitions=3)
    assert runs.error[0] == "out of memory: no room" and np.isnan(runs.tokens_per_second[0])
    assert runs.tokens_per_second[1] == 512
    assert Counter(trial.n_ubatch for trial in engine.trials) == {64: 1, 32: 3}


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"n_ubacth": 4}, "n_ubacth"), ({"n_ubatch": []}, "n_ubatch"), ({"n_prompt": -1}, "n_prompt"),
        ({"n_parallel": 1.5}, "n_parallel"), ({"depth_fill": "no"}, "depth_fill"), ({"repetitions": 0}, "repetitions"),
        ({"n_prompt": 0, "n_gen": 0}, "nothing to measure"), ({"engine": "nowhere"}, "nowhere"),
        ({"depth": range(10**9)}, "combinations"), ({"time_limit": -1}, "time_limit"),
        ({"engine": "llama-cpp-python", "depth": 64, "depth_fill": "synthetic"}, "synthetic"),
    ],
)  # fmt: skip
def test_bad_settings_are_named(model_file, settings, named):
    with pytest.raises(wb.InputError, match=named):
        wb.sweep(model_file, **settings)


@pytest.fixture
def calls(monkeypatch):
    """Each call of `decode`, as what it asked for and {sequence: (its length before, its new tokens)}."""
    seen, decode = [], wb.Context.decode

    def watch(context, batch, logits):
        seen.append((logits, {s: (context.length(s), len(tokens)) for s, tokens in batch.items()}))
        return decode(context, batch, logits)

    monkeypatch.setattr(wb.Context, "decode", watch)
    return seen


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, [{0: (0, 8), 1: (0, 8)}, {0: (8, 1), 1: (8, 1)}, {0: (9, 1), 1: (9, 1)}]),
        ({"shared_prompt": True}, [{0: (0, 8)}, {0: (8, 1), 1: (8, 1)}, {0: (9, 1), 1: (9, 1)}]),
        ({"separate_decode": True}, [{0: (0, 8), 1: (0, 8)}, {0: (8, 1)}, {0: (9, 1)}, {1: (8, 1)}, {1: (9, 1)}]),
    ],
)
def test_the_work_is_that_of_batched_bench(model_file, calls, flags, expected):
    wb.sweep(model_file, n_parallel=2, repetitions=1, **SMALL, **flags)
    assert calls[2:] == [("last", batch) for batch in expected]  # after two to warm up


@pytest.mark.parametrize(("fill", "n_computed"), [("real", 2 * 100), ("synthetic", 0)])
def test_one_fill_serves_every_depth_and_is_never_cut_back(model_file, calls, monkeypatch, fill, n_computed):
    truncate = wb.Context.truncate

    def like_a_recurrent_model(context, sequence, length):
        assert length == 0
        truncate(context, sequence, length)

    monkeypatch.setattr(wb.Context, "truncate", like_a_recurrent_model)
    runs = wb.sweep(model_file, depth=[100, 7, 50], depth_fill=fill, n_parallel=2, repetitions=3, **SMALL)
    assert runs.error.isna().all() and set(runs.depth_fill) == {fill}
    assert sum(n for logits, batch in calls if logits == "none" for _, n in batch.values()) == n_computed
    timed = Counter(batch[1][0] for logits, batch in calls if logits == "last" and batch.get(1, (0, 0))[1] == 8)
    assert timed == {7: 3, 50: 3, 100: 3}


def test_more_depths_than_there_are_sequences_share_one_fill(model_file, calls):
    runs = wb.sweep(model_file, depth=range(1, 301), repetitions=1, **SMALL | {"n_prompt": 0, "n_gen": 1})
    assert runs.error.isna().all()
    assert sum(batch[0][1] for logits, batch in calls if logits == "none") == 300
    assert {batch[0][0] for logits, batch in calls[1:] if logits == "last"} == set(range(1, 301))


def test_what_does_not_fit_or_takes_too_long_is_a_row(model_file):
    runs = wb.sweep(model_file, n_ctx=[4, 64], repetitions=1, **SMALL | {"n_gen": 0})
    assert "do not fit" in runs.error[0] and runs.tokens_per_second[1] > 0
    assert "cut off" in wb.sweep(model_file, time_limit=1e-9, **SMALL).error[0]


def test_a_crash_is_a_sample_and_the_engine_starts_again(model_file):
    before = set(psutil.Process().children())
    with open_engine("workbench", model_file, isolate=True) as engine:
        (child,) = [process for process in set(psutil.Process().children()) - before if "-m" in process.cmdline()]
        child.kill()
        assert engine.measure(Trial(**SMALL)).error.startswith(("killed", "ended"))
        assert engine.measure(Trial(**SMALL)).decode_seconds > 0
    assert set(psutil.Process().children()) == before


def test_a_rerun_after_kill_9_carries_on(model_file, tmp_path):
    output, settings = tmp_path / "runs.jsonl", SMALL | {"n_ubatch": [4, 8]}
    script = f"import sys, workbench; workbench.sweep(sys.argv[1], output=sys.argv[2], repetitions=10**6, **{settings})"
    environment = os.environ | {"WORKBENCH_CACHE": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", script, model_file, output], env=environment) as process:
        while process.poll() is None and not (output.exists() and output.read_bytes().count(b"\n") > 4):
            time.sleep(0.01)
        process.kill()
    kept = output.read_bytes().rpartition(b"\n")[0] + b"\n"
    kept = re.sub(rb'"foreign_cpu_seconds": [^,]+', b'"foreign_cpu_seconds": 0.0', kept)  # busy ones would be replaced
    output.write_bytes(kept + kept[:100])  # as if the kill had come in the middle of a line
    repetitions = kept.count(b"\n") // 2 + 2
    runs = wb.sweep(model_file, output=output, repetitions=repetitions, **settings)
    assert output.read_bytes().startswith(kept) and set(runs.n_samples) == {repetitions}
    assert len([json.loads(line) for line in output.read_text().splitlines()]) == 2 * repetitions
    in_order = wb.read_results(output).sort_values("n_ubatch", kind="stable", ignore_index=True)
    pd.testing.assert_frame_equal(in_order, runs)


@pytest.mark.parametrize("other", ["model_id", "build_id", "host"])
def test_a_rerun_never_takes_anothers_samples(simulate, tmp_path, other):
    output = tmp_path / "runs.jsonl"
    simulate(lambda trial: (1, 1), **{other: "a"})
    wb.sweep("m", n_gen=0, output=output)
    simulate(lambda trial: (2, 2), **{other: "b"})
    assert list(wb.sweep("m", n_gen=0, output=output).samples) == [[256] * 5]
    assert list(wb.read_results(output).tokens_per_second) == [512, 256]


def test_a_model_is_known_by_its_weights_not_its_name(model_file, tmp_path):
    changed = tmp_path / model_file.name
    changed.write_bytes(model_file.read_bytes()[:-40] + os.urandom(40))
    first, second = (open_engine("workbench", path).provenance for path in (model_file, changed))
    assert first["model"] == second["model"] and first["model_id"] != second["model_id"]


@pytest.mark.parametrize("text", ["my notes", '{"avg_ts": 1}\n', '{"workbench_sample": 2}\n'])
def test_another_file_is_not_taken_for_the_output(simulate, tmp_path, text):
    simulate()
    (output := tmp_path / "notes").write_text(text)
    with pytest.raises(wb.InputError, match="line 1"):
        wb.sweep("m", output=output)
    assert output.read_text() == text


def check_other_engine(model_file, engine, **more):
    settings = {"n_prompt": [0, 8], "n_gen": 2, "n_threads": 1, "repetitions": 1} | more
    ours, theirs = (
        wb.sweep(model_file, backend="reference", **settings),
        wb.sweep(model_file, engine=engine, **settings),
    )
    work = ["phase", "n_prompt", "n_gen", "n_parallel", "depth", "model_id"]
    pd.testing.assert_frame_equal(ours[work], theirs[work])
    assert ours.error.isna().all() and theirs.error.isna().all()
    assert (theirs.tokens_per_second > 0).all() and (theirs.memory_bytes > 0).all()


def test_llama_cpp_python_runs_the_same_sweep(model_file):
    pytest.importorskip("llama_cpp")
    both = [False, True]
    check_other_engine(
        model_file, "llama-cpp-python", depth=[40, 0, 9], n_parallel=2, shared_prompt=both, kv_unified=both
    )


@pytest.mark.parametrize("name", ["gemma3", "qwen35"])
def test_windows_and_recurrent_states_reach_every_depth(tmp_path, name):
    pytest.importorskip("llama_cpp")
    path = tiny.variant(tmp_path / "m.gguf", name)
    check_other_engine(path, "llama-cpp-python", depth=[150, 9, 70], n_parallel=2, shared_prompt=True, repetitions=2)


def test_a_folder_of_programs_runs_the_same_sweep(model_file, programs):
    check_other_engine(model_file, programs, depth=[0, 9])
    assert open_engine(programs, model_file).system_info().startswith("system_info: n_threads")
    runs = wb.sweep(model_file, engine=programs, n_prompt=8, n_gen=0, type_k="q4_0", n_threads=1, repetitions=1)
    assert "llama-batched-bench" in runs.error[0]  # a head of 16 is less than a block of that type


def test_a_program_that_exits_before_it_prints_is_started_again(model_file, fake_llama_cpp):
    options = {"engine": fake_llama_cpp.directory, "repetitions": 1} | SMALL
    fake_llama_cpp.configure(silent_run_count=2)
    assert list(wb.sweep(model_file, **options).tokens_per_second) == [80, 5]
    fake_llama_cpp.configure(silent_run_count=1000)
    assert "printed no speed" in wb.sweep(model_file, **options).error[0]
