"""Files written by release 0.1.0 open with every row and value. Never regenerate those in released/."""

import json
from pathlib import Path

import pandas as pd
import pytest

import workbench as wb

RELEASED = Path(__file__).parent / "released"


def assert_rows_equal(runs, expected_rows):
    actual_rows = json.loads(runs.to_json(orient="records", double_precision=15))
    for actual, expected in zip(actual_rows, expected_rows, strict=True):
        for name, value in expected.items():
            is_rounded = isinstance(value, float | list)  # to ten decimals
            assert actual[name] == (pytest.approx(value, abs=1e-10) if is_rounded else value), name


@pytest.mark.parametrize("name", ["sweep-v1.jsonl", "table-v1.csv"])
def test_shared_released_file_opens_with_all_values(shared, name, caplog):
    directory = shared / "samples/released"
    expected_rows = json.loads((directory / "expected.json").read_text(encoding="utf-8"))[name]
    assert_rows_equal(wb.read_results(directory / name), expected_rows)
    assert not caplog.records


@pytest.mark.parametrize("name", ["sweep-v1.jsonl", "table-v1.csv"])
def test_own_released_file_opens_with_all_values(name, caplog):
    expected = pd.read_csv(RELEASED / "table-v1.csv", index_col=0, converters={"samples": json.loads})
    runs = wb.read_results(RELEASED / name)
    assert_rows_equal(runs, json.loads(expected.to_json(orient="records", double_precision=15)))
    assert list(runs.n_samples) == [2, 2, 2, 0]
    assert not caplog.records


def test_released_sweep_pairs_with_its_csv():
    pairs = wb.compare(RELEASED / "sweep-v1.jsonl", RELEASED / "table-v1.csv")
    assert list(pairs.ratio[:3]) == [1, 1, 1]
    assert not pairs.fails_gate.any()
