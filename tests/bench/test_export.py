import sqlite3
import subprocess
from contextlib import closing

import pytest

import workbench as wb
from workbench.bench import export

ROWS = [
    {"model_type": "it's", "n_prompt": 8, "n_gen": 0, "use_mmap": True, "load_mode": "auto", "test_time": "today"}
    | {"avg_ns": round(8e9 / speed), "avg_ts": speed, "stddev_ts": 0.5, "engine": engine}
    for speed, engine in ((10.5, "workbench"), (20.5, "llama-cpp-python"))
]
COMMON_COLUMNS = (
    "model_type TEXT, n_prompt INTEGER, n_gen INTEGER, test_time TEXT, avg_ns INTEGER, avg_ts REAL, stddev_ts REAL"
)


@pytest.fixture
def database():
    with closing(sqlite3.connect(":memory:")) as connection:
        yield connection


@pytest.mark.parametrize("column", ["use_mmap INTEGER", "load_mode TEXT", "future_column TEXT"])
def test_sql_appends_to_a_table_with_other_columns(database, column):
    database.execute(f"CREATE TABLE llama_bench ({column}, {COMMON_COLUMNS})")
    database.executescript(export.as_sql(ROWS))
    database.executescript(export.as_sql([ROWS[0] | {"avg_ns": 1, "avg_ts": 8e9, "engine": "next", "new_field": 1}]))
    query = "SELECT model_type, avg_ts, json_extract(fields, '$.engine') FROM llama_bench NATURAL JOIN workbench_extra"
    expected = [("it's", 10.5, "workbench"), ("it's", 20.5, "llama-cpp-python"), ("it's", 8e9, "next")]
    assert database.execute(f"{query} ORDER BY avg_ts").fetchall() == expected


def test_sql_sets_every_column_of_a_table_that_it_created(database):
    later = ROWS[0] | {"test_time": "tomorrow", "engine": "next", "load_mode": "mmap"}
    for rows in (ROWS, [later], ROWS):
        database.executescript(export.as_sql(rows))
    actual = database.execute("SELECT * FROM llama_bench ORDER BY rowid").fetchall()
    assert actual == [tuple(row.values()) for row in (*ROWS, later)]


def test_sql_creates_the_columns_of_every_build_and_reads_back(database, caplog):
    script = export.as_sql(ROWS)
    database.executescript(script)
    assert database.execute("SELECT use_mmap, load_mode FROM llama_bench").fetchall() == [(1, "auto")] * 2
    runs = wb.read_results(script)
    assert runs[["tokens_per_second", "engine"]].to_numpy().tolist() == [[row["avg_ts"], row["engine"]] for row in ROWS]
    assert not caplog.records


@pytest.mark.parametrize("step", [1, -1], ids=["llama-bench first", "workbench first"])
def test_sql_shares_a_database_with_llama_bench(database, command, programs, simulate, model_file, step):
    simulate(cpu_info="CPU")
    flags = ["-m", str(model_file), "-p", "4", "-n", "0", "-r", "1", "-t", "1", "-o", "sql"]
    baseline = subprocess.run([programs / "llama-bench", *flags], capture_output=True, text=True, check=True).stdout
    for script in [baseline, command("bench", *flags)[1]][::step]:
        database.executescript(script)
    query = "SELECT n_prompt, n_threads, model_filename, avg_ts > 0 FROM llama_bench"
    assert database.execute(query).fetchall() == [(4, 1, str(model_file), 1)] * 2
