import shlex

import pytest

import workbench as wb
from workbench.bench.trial import Trial
from workbench.cli import main


def cost(trial):
    """Too many threads hurt decode, and attention's cost grows with the pass, the more so without flash attention."""
    per_token = 1 + 30 / trial.n_ubatch + trial.n_ubatch / (2000 if trial.flash_attn else 400)
    decode = (1 / trial.n_threads + trial.n_threads / 16) * (1 if trial.flash_attn else 1.2)
    return trial.n_prompt * per_token / trial.n_threads_batch / 100, trial.n_gen * decode / 10


SPACE = {"n_threads": [1, 2, 4, 6, 8, 16], "n_ubatch": [16, 32, 64, 128, 256, 512], "flash_attn": [True, False]}


@pytest.mark.parametrize("seed", range(5))
def test_tune_nears_the_best_of_the_grid_in_a_third_of_its_time(simulate, model_file, seed):
    grid = simulate(cost)
    wb.sweep(model_file, repetitions=1, **SPACE)
    engine = simulate(cost, noise=0.02, seed=seed)
    found = wb.tune(model_file, time_budget=1000, **SPACE)
    assert sum(cost(Trial(**found.settings))) <= 1.05 * min(sum(cost(trial)) for trial in grid.trials)
    assert engine.seconds <= grid.seconds / 3 and found.finished
    assert not set(found.runs.samples[0]) & {sample for samples in found.tried.samples for sample in samples}


def test_tune_keeps_to_its_budgets_and_its_goal(simulate, model_file):
    engine = simulate(cost)
    assert not wb.tune(model_file, time_budget=30, **SPACE).finished and engine.seconds < 30.1
    assert wb.tune(model_file, time_budget=1000, memory_budget=170e6, **SPACE).settings["n_ubatch"] == 64
    assert wb.tune(model_file, time_budget=1000, goal="decode", **SPACE).settings["n_threads"] == 4
    with pytest.raises(wb.InputError, match="the leanest needs 116 MB"):
        wb.tune(model_file, time_budget=1000, memory_budget=1e6, **SPACE)


def test_tune_keeps_the_starting_settings_if_the_winner_was_only_lucky(simulate, model_file):
    def lucky_once(trial):
        first = engine.trials.count(trial) == 1
        return 1 if trial.n_ubatch == 512 else 0.5 if first else 1.1, 0

    engine = simulate(lucky_once)
    found = wb.tune(model_file, n_gen=0, n_threads=1, flash_attn=True, n_ubatch=[64, 512])
    assert found.settings["n_ubatch"] == found.runs.n_ubatch[0] == 512 and "-ub 512" in found.command
    assert found.speedup == 1 and "nothing that was tried beats" in str(found)


def test_a_files_name_stays_text_in_the_command_and_the_page(command, model_file, tmp_path):
    (path := tmp_path / "it's $(a) & b.gguf").write_bytes(model_file.read_bytes())
    status, printed, _ = command("tune", "-m", path, "-p", 8, "-n", 2, "-t", 1, "-ub", "4,8", "-fa", 1)
    assert status == 0 and shlex.split(printed.splitlines()[-1])[:3] == ["llama-server", "-m", str(path)]
    assert "&amp; b" in wb.tune(path, n_prompt=8, n_gen=0, n_threads=1, backend="reference")._repr_html_()


def test_interrupted_search_prints_no_directory(model_file, monkeypatch, capsys):
    def interrupt(*args, **kwargs):
        error = KeyboardInterrupt()
        runs = wb.sweep(model_file, n_prompt=2, n_gen=0, repetitions=1)
        error.results = runs.assign(error="failed to open /home/alice/private/m.gguf")
        raise error

    monkeypatch.setattr("workbench.cli.tune.tune", interrupt)
    assert main(["tune"]) == 130
    assert "| failed to open m.gguf |" in capsys.readouterr().out
