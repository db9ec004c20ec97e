import json

import numpy as np
import pandas as pd
import pytest

import workbench as wb

HEADER = "model | fa | type_k | test | t/s"


def build_markdown(*rows, header=HEADER):
    return "".join(f"| {row} |\n" for row in (header, *rows))


def build_tests(*speeds):
    return build_markdown(*(f"tg{n_gen} | {speed}" for n_gen, speed in enumerate(speeds, 1)), header="test | t/s")


def build_table(column, speeds, **columns):
    """A decode row for each key of `speeds`, which is its value of `column`."""
    rows = {
        "phase": "decode",
        "n_prompt": 0,
        "n_gen": 8,
        column: list(speeds),
        "tokens_per_second": list(speeds.values()),
    }
    return pd.DataFrame(rows | {"stddev": 0.5, "n_samples": 5} | columns)


def simulate_run(random, row_count, scale=1.0, noise=0.05, drift=0.03, row_drift=0.0, sample_count=5):
    """`drift` is common to all rows of the run, `row_drift` to the samples of a row."""
    means = np.geomspace(9, 900, row_count) * scale * random.lognormal(0, drift)
    means *= random.lognormal(0, row_drift, row_count)
    samples = means[:, None] * random.lognormal(0, noise, (row_count, sample_count))
    index = np.arange(row_count)
    work = {"phase": np.where(index % 2, "prefill", "decode"), "depth": index // 2 % 5, "n_ubatch": index // 10}
    speeds = {"tokens_per_second": samples.mean(1), "stddev": samples.std(1, ddof=1), "n_samples": sample_count}
    return pd.DataFrame(work | speeds)


@pytest.fixture
def run_gate(command, tmp_path):
    """Returns the exit status of `compare --fail-on-regression` for two tables or texts."""

    def run(before, after, *options):
        paths = [tmp_path / "before.txt", tmp_path / "after.txt"]
        for path, source in zip(paths, (before, after), strict=True):
            path.write_text(source if isinstance(source, str) else source.to_csv(), encoding="utf-8")
        return command("compare", *paths, "--fail-on-regression", *options)[0]

    return run


def test_repeat_is_rarely_different_and_slowdown_is_detected():
    random = np.random.default_rng(0)
    repeats = [set(wb.compare(simulate_run(random, 4), simulate_run(random, 4)).verdict) for _ in range(60)]
    assert sum(verdicts != {"cannot tell"} for verdicts in repeats) <= 3
    for _ in range(20):
        assert "slower" in set(wb.compare(simulate_run(random, 4), simulate_run(random, 4, 0.75)).verdict)


@pytest.mark.parametrize("row_count", [1, 10, 100])
@pytest.mark.parametrize(
    "machine",
    [{"drift": 0}, {"drift": 0.05 / 2**0.5, "noise": 0.02}, {"drift": 0.025, "row_drift": 0.025, "noise": 0.1}],
    ids=["no drift", "common drift", "common and row drift"],
)
def test_repeat_passes_gate_19_times_in_20(row_count, machine):
    random = np.random.default_rng(row_count)
    runs = [simulate_run(random, row_count, **machine).assign(n_samples=None).round(2) for _ in range(200)]
    failures = [wb.compare(before, after).fails_gate.any() for before, after in zip(runs[::2], runs[1::2], strict=True)]
    assert sum(failures) <= 5


@pytest.mark.parametrize(("speed", "verdicts"), [(30, ["slower", "faster"]), (65, ["cannot tell"] * 2)])
def test_very_noisy_row_is_tested_on_the_linear_scale(speed, verdicts):
    steady = pd.DataFrame({"phase": "decode", "depth": range(10), "tokens_per_second": 100.0, "stddev": 1.0})
    noisy = steady.assign(tokens_per_second=101.0)  # equal rows would be copies, and not count as tests
    noisy.loc[0, ["tokens_per_second", "stddev"]] = speed, 20
    forward, backward = wb.compare(steady, noisy).iloc[0], wb.compare(noisy, steady).iloc[0]
    assert [forward.verdict, backward.verdict] == verdicts
    assert forward.ratio_high == pytest.approx(1 / backward.ratio_low)


def test_zero_spread_beside_an_ordinary_row_is_rounding(run_gate):
    before = build_tests("9.10 ± 0.00", "100.00 ± 1.00")
    after = build_tests("5.20 ± 0.00", "100.00 ± 1.00")
    assert run_gate(before, after) == 1
    assert run_gate(before, before) == 0
    assert list(wb.compare(before, after).verdict) == ["slower", "cannot tell"]
    assert run_gate(before, before.replace("9.10", "8.00")) == 1


def test_zero_spread_in_every_row_assumes_a_single_sample(run_gate):
    before = build_tests("9.10 ± 0.00")
    pairs = wb.compare(before, build_tests("5.20 ± 0.00"))
    assert (pairs.verdict[0], pairs.note[0]) == ("slower", "assumed a spread of 5%")
    assert run_gate(before, build_tests("8.00 ± 0.00")) == 0


def test_last_printed_digit_is_not_a_regression(run_gate):
    assert run_gate(build_tests("0.04 ± 0.00", "9.00 ± 0.10"), build_tests("0.03 ± 0.00", "9.00 ± 0.10")) == 0


def test_single_sample_beside_an_ordinary_row_is_judged(run_gate):
    before = build_tests("9.10", "100.00 ± 1.00")
    assert run_gate(before, before.replace("9.10", "5.20")) == 1
    assert run_gate(before, before.replace("9.10", "8.50")) == 0


def test_single_samples_get_no_verdict_unless_spread_is_given():
    before = build_tests("10")
    after = build_tests("20")
    assert list(wb.compare(before, after).verdict) == ["cannot tell"]
    assert list(wb.compare(before, after, spread=0.05).verdict) == ["faster"]


@pytest.mark.parametrize("row_count", [1, 10, 100])
def test_unstated_sample_count_is_five(run_gate, row_count):
    before = build_tests(*["70.00 ± 5.00"] * row_count)
    after = build_tests(*["42.00 ± 4.00"] * row_count)
    assert run_gate(before, after) == 1
    assert set(wb.compare(before, after).verdict) == {"slower"}


def test_rows_that_move_together_are_a_regression(run_gate):
    assert run_gate(build_tests("70.00 ± 9.00"), build_tests("57.00 ± 9.00")) == 0
    before = build_tests(*["70.00 ± 9.00"] * 10)
    after = build_tests(*["57.00 ± 9.00"] * 10)
    assert run_gate(before, after) == 1
    assert set(wb.compare(before, after).note) == {"10 rows move together, by a mean ratio of 0.81"}
    assert set(wb.compare(after, before).verdict) == {"faster"}


def test_shift_within_drift_is_no_regression_however_many_rows_show_it(run_gate):
    before = build_tests(*["100.00 ± 0.10"] * 100)
    after = build_tests(*["94.00 ± 0.10"] * 100)
    assert run_gate(before, after) == 0
    assert run_gate(before, after, "--drift", 0.01) == 1


@pytest.mark.parametrize(
    "subset", ["phase == 'decode'", "depth == 4", "phase == 'decode' and depth == 4", "n_ubatch == 3"]
)
def test_only_the_group_that_moved_is_slower(subset):
    before = simulate_run(np.random.default_rng(0), 100).assign(tokens_per_second=100.0, stddev=13.0)
    has_moved = before.eval(subset)
    pairs = wb.compare(before, before.assign(tokens_per_second=np.where(has_moved, 74.0, 97.0)))
    assert (pairs.ratio_high > 1).all()
    assert list(pairs.verdict) == list(np.where(has_moved, "slower", "cannot tell"))


def test_pairs_with_one_baseline_do_not_average_its_noise():
    before = build_table("build", {"base": 100}, stddev=30.0)
    after = build_table("build", {f"b{index}": 80 for index in range(50)})
    assert not wb.compare(before, after).fails_gate.any()


@pytest.mark.parametrize("speed", [100, 200])
def test_row_with_speed_and_error_fails_gate(run_gate, speed):
    before = build_table("n_threads", {1: 100, 2: 100})
    after = build_table("n_threads", {1: speed, 2: 100}, error=["killed by SIGSEGV", None])
    assert run_gate(before, after) == 1
    pairs = wb.compare(before, after)
    assert (pairs.verdict[0], pairs.note[0]) == ("cannot tell", "failed after")
    assert run_gate(after, after) == 0


def test_sweep_that_crashes_on_third_repetition_fails_gate(run_gate, simulate, tmp_path):
    simulate(noise=0.01)
    wb.sweep("m", repetitions=3, output=tmp_path / "sweep.jsonl")
    before = (tmp_path / "sweep.jsonl").read_text(encoding="utf-8")
    samples = [json.loads(line) for line in before.splitlines()]
    samples[2] |= {"prefill_seconds": 0.0, "decode_seconds": 0.0, "step_seconds": [], "error": "killed by SIGSEGV"}
    assert run_gate(before, "\n".join(map(json.dumps, samples))) == 1


@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.parametrize("speed", [50, 100, 200])
def test_busy_row_gets_a_note_and_no_verdict(run_gate, side, speed):
    before = build_table("n_threads", {1: 100}, busy=side == "before")
    after = build_table("n_threads", {1: speed}, busy=side == "after")
    pairs = wb.compare(before, after)
    assert pairs.verdict[0] == "cannot tell"
    assert pairs.note[0].startswith(f"busy {side}: ")
    assert run_gate(before, after) == (speed == 50)


@pytest.mark.parametrize(
    ("row", "status"),
    [("tg8 | 99 ± 0.5", 0), ("tg8 | 150 ± 0.5", 0), ("tg8 | 75 ± 0.5", 1), ("tg8 | 99", 1), ("tg9 | 99 ± 0.5", 1)],
)
def test_gate_fails_on_regression_or_when_none_is_detectable(run_gate, row, status):
    assert run_gate(build_markdown("m | 0 | f16 | tg8 | 100 ± 0.5"), build_markdown(f"m | 0 | f16 | {row}")) == status


def test_rows_with_equal_settings_are_paired():
    before = ["m | 0 | f16 | tg8 | 10 ± 0.01", "m | 1 | f16 | tg8 | 20 ± 0.01", "m | 1 | q8_0 | tg8 | 5 ± 0.01"]
    after = ["m | 1 | f16 | tg8 | 10 ± 0.01", "m | 0 | f16 | tg8 | 20 ± 0.01", "n | 0 | f16 | tg8 | 1 ± 0.01"]
    pairs = wb.compare(build_markdown(*before), build_markdown(*after))
    assert list(pairs.ratio[:2]) == [2, 0.5]
    assert list(pairs.flash_attn[:2]) == [False, True]
    assert list(pairs.verdict) == ["faster", "slower", "cannot tell", "cannot tell"]
    assert list(pairs.note[2:]) == ["only in before", "only in after"]


def test_differing_setting_must_be_ignored_explicitly():
    before = build_markdown("m | 0 | f16 | tg8 | 10 ± 0.1")
    after = build_markdown("m | 1 | f16 | tg8 | 20 ± 0.1")
    with pytest.raises(wb.InputError, match=r"differ in flash_attn.*--ignore flash_attn"):
        wb.compare(before, after)
    assert list(wb.compare(before, after, ignore="flash_attn").verdict) == ["faster"]


def test_synthetic_fill_is_not_paired_with_real_fill(simulate):
    simulate()
    with pytest.raises(wb.InputError, match="differ in depth_fill"):
        wb.compare(wb.sweep("m", depth=64), wb.sweep("m", depth=64, depth_fill="synthetic"))


@pytest.mark.parametrize("column", ["backend", "engine", "gpu_info", "cpu_info", "host", "model_filename"])
def test_missing_or_added_provenance_value_is_not_paired_with_another(run_gate, column):
    before = build_table(column, {"CUDA": 100, "Vulkan": 80})
    removed = build_table(column, {"CUDA": 100})
    added = build_table(column, {"CPU": 10, "Vulkan": 80, "CUDA": 100})
    assert list(wb.compare(before, removed).note) == ["", "only in before"]
    assert run_gate(before, removed) == 1
    pairs = wb.compare(before, added)
    assert list(pairs.ratio[:2]) == [1, 1]
    assert list(pairs.note) == ["", "", "only in after"]
    assert run_gate(before, added) == 0


def test_replaced_backend_is_paired_only_when_ignored(caplog):
    before = build_table("backend", {"CUDA": 100, "Vulkan": 80})
    after = build_table("backend", {"SYCL": 40, "CUDA": 100})
    assert list(wb.compare(before, after).note) == ["", "only in before", "only in after"]
    assert "--ignore backend" in caplog.text
    assert list(wb.compare(before, after, ignore="backend").ratio) == [1, 0.5]


def test_backend_is_a_key_for_tests_that_only_one_backend_ran():
    before = pd.concat([build_table("backend", {"CUDA": 100}), build_table("backend", {"Vulkan": 80}, n_gen=16)])
    after = before.assign(backend="CUDA")
    assert list(wb.compare(before, after).note) == ["", "only in before", "only in after"]


def test_builds_and_hosts_may_differ_within_each_backend():
    before = build_table("backend", {"CUDA": 100, "Vulkan": 80}, build=["a", "a"], host=["ci-1", "ci-2"])
    after = build_table("backend", {"CUDA": 50, "Vulkan": 80}, build=["b", "a"], host=["ci-2", "ci-3"])
    assert list(wb.compare(before, after).ratio) == [0.5, 1]


def test_single_baseline_is_compared_with_each_build():
    pairs = wb.compare(build_table("build", {"a": 100}), build_table("build", {"a": 100, "b": 50}))
    assert dict(zip(pairs["after build"], pairs.ratio, strict=True)) == {"a": 1, "b": 0.5}


@pytest.mark.parametrize(("column", "id_column"), [("model", "model_id"), ("build", "build_id")])
def test_ignoring_a_column_covers_the_provenance_that_follows_from_it(column, id_column):
    before = build_table(column, {"a": 100, "b": 100}, **{id_column: ["1", "2"]})
    after = build_table(column, {"a": 100, "c": 50}, **{id_column: ["1", "3"]})
    assert list(wb.compare(before, after, ignore=column).ratio) == [1, 0.5]
    assert list(wb.compare(before[:1], after, ignore=column).ratio) == [1, 0.5]


@pytest.mark.parametrize(
    ("before", "after", "column", "ratios"),
    [
        (build_table("backend", {"CUDA": 100, "Vulkan": 50}), build_table("backend", {"ROCm": 100}), "backend", [1, 2]),
        (build_table("n_threads", {1: 100}), build_table("flash_attn", {0: 50, 1: 100}), "flash_attn", [0.5, 1]),
    ],
)
def test_ambiguous_pairing_names_the_option_that_resolves_it(before, after, column, ratios):
    with pytest.raises(wb.InputError, match=f"ambiguous.*--ignore {column} "):
        wb.compare(before, after)
    assert list(wb.compare(before, after, ignore=column).ratio) == ratios


@pytest.mark.parametrize("column", ["engine", "gpu_info", "cpu_info"])
def test_single_row_is_compared_with_each_engine_or_device(column):
    single = build_table(column, {"a": 100}, build="x (1)")
    several = build_table(column, {"b": 50, "c": 200}, build=["y (2)", "z (3)"])
    assert list(wb.compare(single, several).ratio) == [0.5, 2]
    assert list(wb.compare(several, single).ratio) == [2, 0.5]


def test_models_in_another_directory_are_paired_by_file_name():
    before = build_table("model_filename", {"/job/1/a.gguf": 100, "/job/1/b.gguf": 80})
    after = build_table("model_filename", {"D:\\job\\b.gguf": 40, "D:\\job\\a.gguf": 100})
    assert list(wb.compare(before, after).ratio) == [1, 0.5]


def test_sweep_rows_state_cpu_isa_and_are_paired_by_it(simulate):
    def sweep_each_isa(version):
        tables = []
        for name in ("avx2", "avx512"):
            simulate(cpu_isa=name, build_id=f"{name}-{version}")
            tables.append(wb.sweep("m", n_prompt=0))
        return pd.concat(tables)

    pairs = wb.compare(sweep_each_isa(1), sweep_each_isa(2))
    assert list(pairs.cpu_isa) == ["avx2", "avx512"]


def test_markdown_has_no_directories(command, tmp_path):
    paths = ["/nfs/home/carol/old/m.gguf", "/nfs/home/carol/new/m.gguf"]
    before = pd.concat([build_table("model_filename", dict.fromkeys(paths, 70), depth=depth) for depth in range(9)])
    before = before.assign(stddev=9.0, tensor_split=["1.00/2.00"] * 9 + ["2.00/1.00"] * 9)
    after = before.assign(tokens_per_second=[55, 70] * 9)
    for name, table in {"before": before, "after": after}.items():
        table.to_csv(tmp_path / name)
    output = command("compare", tmp_path / "before", tmp_path / "after")[1]
    assert "carol" not in output
    assert all(text in output for text in ("m.gguf #1", "m.gguf #2", "1.00/2.00", "move together"))


@pytest.mark.parametrize("ignore", [(), "build"])
def test_many_builds_are_never_crossed_with_many(ignore):
    history = build_table("build", {f"b{index}": 100 for index in range(1001)})
    with pytest.raises(wb.InputError, match=r"ambiguous.*before has 500.*after has 501.*--duplicates"):
        wb.compare(history[:500], history[500:], ignore=ignore)


@pytest.mark.parametrize("spread", [" ± 2.00", " ± 0.00", ""])
def test_two_different_tables_in_one_paste_are_not_averaged(spread):
    before = build_tests(f"200.00{spread}") + "\n" + build_tests(f"800.00{spread}")
    after = before.replace("800", "400")
    with pytest.raises(wb.InputError, match=r"before has 2 decode.* 200.00 to 800.00 .*--duplicates"):
        wb.compare(before, after)
    for duplicates, ratios in {"first": [1], "last": [0.5], "ordered": [1, 0.5]}.items():
        assert list(wb.compare(before, after, duplicates=duplicates).ratio) == ratios


def test_repeats_in_one_paste_are_pooled():
    pairs = wb.compare(build_tests("99") + build_tests("101") + build_tests("100"), build_tests("50.00 ± 0.50"))
    assert pairs[["before", "verdict", "note"]].to_numpy().tolist() == [
        [100, "slower", "pooled 3 rows before and 1 after"]
    ]


def test_unknown_duplicates_mode_is_rejected():
    with pytest.raises(wb.InputError, match="duplicates"):
        wb.compare(build_tests("1"), build_tests("1"), duplicates="best")
