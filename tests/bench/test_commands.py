import csv
import io
import json
import re
import sqlite3
import subprocess

import pytest

import workbench as wb
from workbench.bench import export
from workbench.cli.bench_flags import counts

BENCH = "-p 4,8 -n 2 -pg 4,2 -d 0-8+8 -b 64 -ub 32-64*2 -fa 1,0 -t 1 -r 2"
BATCHED = "-c 512 -b 256 -ub 64 -npp 8,250 -ntg 2,4 -npl 1,3 -t 1 -tb 1 -fa on"


def real(programs, name, model_file, flags):
    words = [programs / f"llama-{name}", "-m", model_file, *flags.split()]
    for _ in range(100):  # llama-batched-bench may exit before it has printed all; its last line is empty
        printed = subprocess.run(words, capture_output=True, encoding="utf-8", check=True).stdout
        if name == "bench" or printed.endswith(("|\n\n", "}\n\n")):
            return printed
    pytest.fail("llama-batched-bench never printed all its rows")


def objects(text):
    return [json.loads(line) for line in text.splitlines() if line.startswith("{")]


def headers(text):
    return [cell.strip() for cell in next(line for line in text.splitlines() if line.startswith("|")).split("|")]


def test_bench_gives_llama_benchs_rows_and_keys(command, programs, model_file):
    theirs = objects(real(programs, "bench", model_file, f"{BENCH} -o jsonl"))
    ours = objects(command("bench", "-m", model_file, *BENCH.split(), "-o", "jsonl")[1])
    same = (
        "n_prompt n_gen n_depth n_batch n_ubatch n_threads flash_attn type_k model_filename model_size model_n_params"
    )
    for our_row, their_row in zip(ours, theirs, strict=True):
        assert our_row.keys() >= their_row.keys() and len(our_row["samples_ns"]) == 2
        assert [our_row[key] for key in same.split()] == [their_row[key] for key in same.split()]
    flags = "-p 4 -n 0 -b 64 -ub 32 -fa 1 -t 1 -r 1"
    assert headers(command("bench", "-m", model_file, *flags.split())[1]) == headers(
        real(programs, "bench", model_file, flags)
    )


@pytest.mark.parametrize("flags", ["", "-kvu", "-pps", "-pps -kvu -tgs"])
def test_batched_bench_gives_llama_batched_benchs_rows_and_keys(command, programs, model_file, flags):
    flags = f"{BATCHED} {flags} --output-format jsonl"
    theirs = objects(real(programs, "batched-bench", model_file, flags))
    ours = objects(command("batched-bench", "-m", model_file, *flags.split())[1])
    assert theirs
    for our_row, their_row in zip(ours, theirs, strict=True):
        facts = {key: value for key, value in their_row.items() if not key.startswith(("t_", "speed")) and key != "t"}
        assert our_row.keys() >= their_row.keys() and our_row.items() >= facts.items()
        for suffix in ("_pp", "_tg", ""):
            n_tokens = [row[f"speed{suffix}"] * row[f"t{suffix}"] for row in (our_row, their_row)]
            assert round(n_tokens[0]) == round(n_tokens[1])


def test_our_table_pairs_with_llama_benchs_though_it_names_the_model_otherwise(command, programs, model_file):
    flags = "-p 4 -n 2 -fa 1 -t 1 -r 2"
    ours, theirs = command("bench", "-m", model_file, *flags.split())[1], real(programs, "bench", model_file, flags)
    assert list(wb.compare(theirs, ours).ratio.notna()) == [True, True]


def test_batched_benchs_table_has_the_real_ones_head(command, programs, model_file):
    ours = command("batched-bench", "-m", model_file, *BATCHED.split())[1]
    theirs = real(programs, "batched-bench", model_file, BATCHED)
    assert headers(ours) == headers(theirs) and next(re.finditer("n_kv_max.*", theirs))[0] in ours


def test_batched_bench_takes_lists_and_repeats_and_reports_what_does_not_fit(command, simulate, model_file):
    simulate(noise=0.01)
    flags = "-c 256 -kvu -ub 8,16 -npp 100 -ntg 10 -npl 2,4 -r 3"
    status, printed, errors = command("batched-bench", "-m", model_file, *flags.split())
    runs = wb.read_results(printed)
    assert status == 0 and errors.count("B 4") == 2 and "needs -c 440" in errors
    assert list(runs.n_ubatch) == [8, 8, 16, 16] and (runs.stddev > 0).all() and set(runs.engine) == {"simulated"}
    assert list(runs.tokens_per_second) == pytest.approx([200, 10] * 2, rel=0.03)


@pytest.mark.parametrize("kind", ["md", "csv", "json", "jsonl", "sql"])
def test_every_format_of_bench_reads_back(command, simulate, model_file, kind):
    simulate(cpu_info="CPU", model="it's a | b")
    flags = f"-p 30 -n 10 -pg 20,10 -d 64 --depth-fill synthetic -o {kind}"
    runs = wb.read_results(command("bench", "-m", model_file, *flags.split())[1])
    assert list(runs.phase) == ["prefill", "decode", "both"] and list(runs.tokens_per_second) == [30, 5, 10]
    assert set(runs.depth) == {64} and set(runs.depth_fill) == {"synthetic"} and set(runs.model) == {"it's a | b"}
    assert set(runs.engine) == {"simulated"}


def test_text_stays_text_in_sql_and_csv():
    name = "=1+1'); DROP TABLE llama_bench; --\","
    database = sqlite3.connect(":memory:")
    database.executescript(export.as_sql([{"model": name, "n": -1}]))
    assert database.execute("SELECT * FROM llama_bench").fetchall() == [(name, -1)]
    database.close()
    assert list(csv.reader(io.StringIO(export.as_csv([{"model": name, "n": -1}]))))[1] == [f"'{name}", "-1"]


def test_ngl_keeps_its_value_beside_the_layers_really_offloaded(command, model_file):
    status, printed, errors = command("bench", "-m", model_file, *["-ngl", 7, "-p", 4, "-n", 0, "-r", 1, "-o", "jsonl"])
    (row,) = objects(printed)
    assert status == 0 and row["n_gpu_layers"] == 7
    assert ("-ngl is ignored" in errors) == (row["n_offloaded_layers"] == 0)


@pytest.mark.parametrize("words", ["bench -p 4 -n 0 -r 1 -ngl -1,0 -t -1", "tune -p 4 -n 1 -t -1 -tb -1 -ngl -1 -fa 1"])
def test_minus_one_is_automatic_and_contexts_are_quiet(command, model_file, words):
    status, printed, errors = command(*words.split(), "-m", model_file)
    assert status == 0 and printed and " layers; " not in errors


def test_verbose_shows_each_contexts_layers(command, model_file):
    flags = ["-npp", 4, "-ntg", 1, "-npl", "1,2", "-ngl", 0, "-v"]
    assert command("batched-bench", "-m", model_file, *flags)[2].count("cpu: 2 of 2 layers; ") == 2


def test_lists_and_ranges():
    assert counts("7,1-3,0-10+4,2-20*3") == [7, 1, 2, 3, 0, 4, 8, 2, 6, 18]


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("bench -sm row", "-sm"), ("bench --mmap 0", "--mmap"), ("bench -p 0-8*2", "0-8*2"), ("bench -n x", "-n"),
        ("bench -pg 5", "-pg"), ("bench -r 0", "repetitions"), ("bench -ctk f15", "f15"), ("bench -d 1-99999999", "-d"),
        ("batched-bench -npp 8 -ntg 2", "-npl"), ("batched-bench -npp 8 -ntg 2 -npl 0", "n_parallel"),
        ("batched-bench -c 8 -npp 999 -ntg 1 -npl 1", "at least 1000"), ("tune --memory-budget 6", "6GB"),
        ("tune -p 8,16", "n_prompt"), ("bench -c 512", "'-c 512'"), ("tune -u 4", "'-u 4'"), ("bench --save .", ".: "),
        ("batched-bench -npp 8 -ntg 2 -npl 1 -o json", "'-o json'"), ("bench -ngl 9 -p 8 -n 0 -b 0", "n_batch"),
    ],
)  # fmt: skip
def test_a_mistake_is_named(command, model_file, words, named):
    status, printed, errors = command(*words.split(), "-m", model_file)
    assert status in (1, 2) and not printed and named in errors and errors.count("\n") == 1
