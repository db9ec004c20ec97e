"""A resumed sweep measures busy samples again."""

import json

import pandas as pd
import pytest

import workbench as wb


def run_sweep(simulate, output, seconds, busy_indices=(), interrupt_index=None, repetitions=5):
    """Return the table and the number of new samples. Indices count the samples of this call."""

    def compute_cost(trial):
        index = len(engine.trials) - 1
        if index == interrupt_index:
            raise KeyboardInterrupt
        engine.foreign_share = 0.9 * (index in busy_indices)
        return seconds, 0

    engine = simulate(compute_cost)
    return wb.sweep("m", n_gen=0, output=output, repetitions=repetitions), len(engine.trials)


def test_resume_replaces_only_busy_samples(simulate, tmp_path):
    output = tmp_path / "runs.jsonl"
    assert run_sweep(simulate, output, 4, busy_indices=(0, 3))[0].busy[0]
    original = output.read_bytes()
    runs, new_count = run_sweep(simulate, output, 2)
    assert (new_count, runs.samples[0], runs.busy[0]) == (2, [128] * 3 + [256] * 2, False)
    assert output.read_bytes().startswith(original)
    resumed, new_count = run_sweep(simulate, output, 1)
    assert new_count == 0
    pd.testing.assert_frame_equal(resumed, runs)


def test_resume_on_busy_machine_measures_each_sample_once(simulate, tmp_path):
    output = tmp_path / "runs.jsonl"
    for seconds in (4, 2, 1):
        runs, new_count = run_sweep(simulate, output, seconds, busy_indices=range(5))
        assert (new_count, runs.samples[0], runs.busy[0]) == (5, [512 / seconds] * 5, True)


def test_resume_measures_missing_samples_before_busy_ones(simulate, tmp_path):
    output = tmp_path / "runs.jsonl"
    run_sweep(simulate, output, 4, busy_indices=range(3), repetitions=3)
    with pytest.raises(KeyboardInterrupt):
        run_sweep(simulate, output, 2, interrupt_index=3)
    assert wb.recover_results().samples[0] == [128] * 2 + [256] * 3


def test_resumed_file_reads_as_the_returned_table(simulate, tmp_path):
    output = tmp_path / "runs.jsonl"
    run_sweep(simulate, output, 4, busy_indices=range(5))
    run_sweep(simulate, output, 2, busy_indices=(1,))
    runs, _ = run_sweep(simulate, output, 1)
    assert runs.samples[0] == [256] * 4 + [512]
    pd.testing.assert_frame_equal(wb.read_results(output), runs)


def test_released_file_resumes_without_changing_its_rows(model_file, shared, tmp_path):
    output = tmp_path / "runs.jsonl"
    output.write_bytes((shared / "samples/released/sweep-v1.jsonl").read_bytes())
    expected = wb.read_results(output)
    wb.sweep(model_file, n_prompt=8, n_gen=0, backend="reference", repetitions=1, output=output)
    actual = wb.read_results(output)
    assert len(actual) == len(expected) + 1
    pd.testing.assert_frame_equal(actual[: len(expected)][expected.columns], expected)


def test_corrupt_sample_value_is_named(simulate, tmp_path):
    output = tmp_path / "runs.jsonl"
    run_sweep(simulate, output, 1, repetitions=1)
    output.write_text(json.dumps(json.loads(output.read_text()) | {"wall_seconds": "long"}) + "\n")
    with pytest.raises(wb.InputError, match=r"runs\.jsonl: a sample has corrupt values"):
        run_sweep(simulate, output, 1)
