"""`compare` on result files that CI appends to."""

import pandas as pd
import pytest

import workbench as wb


def build_run(number, decode=100.0, prefill=900.0, **columns):
    rows = {"phase": ["prefill", "decode"], "tokens_per_second": [prefill, decode], "stddev": 1.0, "n_samples": 5}
    return pd.DataFrame(rows | {"build": f"abc{number} ({number})"} | columns).dropna(subset="tokens_per_second")


def build_history(count, **columns):
    """Decode was twice as fast before the last build, so only that build is the right baseline."""
    return pd.concat(
        [build_run(number, 100.0 if number == count else 200.0, **columns) for number in range(1, count + 1)]
    )


def append_run(history, *runs):
    return pd.concat([history, *runs])


@pytest.mark.parametrize(("speed", "verdict"), [(50, "slower"), (85, "slower"), (99, "cannot tell"), (200, "faster")])
@pytest.mark.parametrize("retained", [slice(None), slice(20, None), slice(0)], ids=["all", "window", "none"])
def test_new_build_is_compared_with_latest_build(speed, verdict, retained):
    history = build_history(500)
    pairs = wb.compare(history, append_run(history[retained], build_run(501, speed)))
    assert list(pairs.ratio) == [1, speed / 100]
    assert list(pairs.verdict) == ["cannot tell", verdict]
    assert list(pairs.fails_gate) == [False, verdict == "slower"]
    assert list(pairs["before build"]) == ["abc500 (500)"] * 2


def test_each_appended_build_is_compared():
    history = build_history(3)
    pairs = wb.compare(history, append_run(history, build_run(4, 50), build_run(5, 99)))
    assert list(pairs.ratio) == [1, 1, 0.5, 0.99]


def test_latest_build_is_found_by_number_or_time():
    history = build_history(3)[::-1]
    assert list(wb.compare(history, build_run(4, 50)).ratio) == [0.5, 1]
    timed = history.assign(build="0.1.0", build_id=list("ccbbaa"), time=[f"2026-01-0{day}" for day in "332211"])
    assert list(wb.compare(timed, build_run(4, 50, build="0.1.0", build_id="d")).ratio) == [0.5, 1]


@pytest.mark.parametrize(
    "template", ["abc1234 ({})", "1234567 ({})", "{} (abc1234)", "{} (1234567)", "1.2.0 (build {}, commit abc1234)"]
)
def test_older_build_measured_later_is_not_the_baseline(template):
    history = append_run(
        build_run(9300, 100, None, build=template.format(9300), time="2026-01-01"),
        build_run(9100, 50, None, build=template.format(9100), time="2026-01-02"),
    )
    pairs = wb.compare(history, append_run(history, build_run(9301, 50, None, build=template.format(9301))))
    assert pairs[["ratio", "fails_gate"]].to_numpy().tolist() == [[0.5, True]]


def test_remeasured_builds_are_paired_and_new_build_follows_the_latest():
    after = pd.concat([build_run(1, 202, None), build_run(2, 101, None), build_run(3, 50, None)])
    assert list(wb.compare(build_history(2).query("phase == 'decode'"), after).ratio) == [1.01, 1.01, 0.5]


def test_repeat_of_latest_build_passes():
    pairs = wb.compare(build_history(5), build_run(5, 101, 900))
    assert list(pairs.ratio) == [1, 1.01]


@pytest.mark.parametrize("build", ["abc (1)", None])
def test_appended_repeat_is_not_pooled_with_copied_rows(build):
    history = pd.concat([build_run(1, build=build)] * 20)
    pairs = wb.compare(history, append_run(history, build_run(1, 80, build=build)))
    assert list(pairs.ratio) == [1, 0.8]
    assert list(pairs.fails_gate) == [False, True]


@pytest.mark.parametrize("count", [1, 5])
def test_test_that_new_build_did_not_finish_is_missing(count):
    history = build_history(count)
    pairs = wb.compare(history, append_run(history, build_run(6, decode=None)))
    assert pairs[pairs.fails_gate][["phase", "note"]].to_numpy().tolist() == [["decode", "only in before"]]


def test_backend_without_a_new_run_is_not_missing():
    history = append_run(build_history(5, backend="CUDA"), build_history(5, backend="Vulkan"))
    pairs = wb.compare(history, append_run(history, build_run(6, 50, backend="CUDA")))
    assert list(pairs.ratio) == [1, 0.5, 1, 1]
    assert list(pairs.fails_gate) == [False, True, False, False]


@pytest.mark.parametrize("column", ["host", "model_filename"])
def test_name_that_changes_with_each_job_does_not_hide_a_regression(column):
    runs = [build_run(number, speed, **{column: f"job-{number}"}) for number, speed in enumerate([200, 100, 50])]
    assert list(wb.compare(pd.concat(runs[:2]), pd.concat(runs)).ratio) == [1, 0.5]


@pytest.mark.parametrize("column", ["host", "cpu_info"])
def test_baseline_is_the_latest_build_on_the_same_machine(column):
    history = append_run(build_run(1, 100, **{column: "a"}), build_run(2, 20, **{column: "b"}))
    pairs = wb.compare(history, append_run(history, build_run(3, 50, **{column: "a"})))
    assert list(pairs[pairs.fails_gate].ratio) == [0.5]


@pytest.mark.parametrize("column", ["cpu_info", "gpu_info"])
def test_new_build_without_a_baseline_fails_the_gate_but_gets_no_verdict(column):
    history = build_history(3, **{column: "fast"})
    new_machine = build_run(4, 10, **{column: "slow"})
    pairs = wb.compare(history, append_run(history, new_machine))
    assert list(pairs[pairs.fails_gate].note) == ["only in after: this build has no baseline"] * 2
    assert set(pairs.verdict) == {"cannot tell"}
    checked_elsewhere = append_run(history, new_machine, build_run(4, 99, **{column: "fast"}))
    assert not wb.compare(history, checked_elsewhere).fails_gate.any()


def test_field_that_a_build_renames_does_not_hide_a_regression():
    history = build_history(3, use_mmap=1)
    extended = append_run(history, build_run(4, 50, load_mode="auto"))
    assert list(wb.compare(history, extended).ratio) == [1, 0.5]
    assert list(wb.compare(extended, build_run(5, 50, load_mode="auto")).ratio) == [1, 1]


def test_appended_repeat_of_an_old_build_is_compared_with_that_build():
    history = build_history(3)
    pairs = wb.compare(history, append_run(history, build_run(1, 202, 909)))
    assert list(pairs.ratio) == [1.01, 1.01]


def test_build_that_ran_last_is_latest_without_numbers_or_times():
    history = pd.concat([build_run(0, speed, build=name) for name, speed in [("a", 100), ("b", 200), ("a", 100)]])
    assert list(wb.compare(history, append_run(history, build_run(0, 50, build="c"))).ratio) == [1, 0.5]


def test_test_that_the_history_already_dropped_is_not_missing():
    history = append_run(build_history(3), build_run(4, decode=None))
    assert list(wb.compare(history, build_run(5, decode=None)).fails_gate) == [False]


CUDA = {"backend": "CUDA", "gpu_info": "RTX 4090", "cpu_info": "EPYC", "n_gpu_layers": 99, "engine": "llama.cpp (/1)"}


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(
    "change",
    [{"backend": "CPU", "gpu_info": None}, {"gpu_info": None}, {"backend": "CUDA,RPC"}, {"engine": "llama.cpp (/2)"}],
)
def test_copies_do_not_hide_a_new_build_on_another_backend(count, change):
    history = build_history(count, **CUDA)
    pairs = wb.compare(history, append_run(history, build_run(4, 20, **CUDA | change)))
    assert list(pairs.ratio) == [1, 0.2]
    assert list(pairs.fails_gate) == [False, True]


def test_copies_do_not_hide_a_cpu_fallback_beside_a_working_backend():
    vulkan = CUDA | {"backend": "Vulkan"}
    other_machine = CUDA | {"cpu_info": "Xeon"}
    history = pd.concat([build_history(3, **columns) for columns in (CUDA, vulkan, other_machine)])
    fallback = build_run(4, 20, **CUDA | {"backend": "CPU", "gpu_info": None})
    pairs = wb.compare(history, append_run(history, fallback, build_run(4, **vulkan)))
    assert pairs[pairs.fails_gate][["backend", "note"]].to_numpy().tolist() == [["CUDA", "only in before"]] * 2


def test_copies_do_not_hide_a_new_build_with_another_default():
    history = build_history(3, **CUDA)
    extended = append_run(history, build_run(4, 20, **CUDA | {"n_gpu_layers": -1}))
    with pytest.raises(wb.InputError, match="--ignore n_gpu_layers"):
        wb.compare(history, extended)
    assert list(wb.compare(history, extended, ignore="n_gpu_layers").ratio) == [1, 0.2]


@pytest.mark.parametrize("new_runs", [[], [build_run(3, 10, **CUDA | {"gpu_info": "GTX 1060"})]])
def test_comparison_of_copies_alone_warns(new_runs, caplog):
    history = build_history(3, **CUDA)
    assert not wb.compare(history, append_run(history, *new_runs)).fails_gate.any()
    assert "no new measurement was compared" in caplog.text
    caplog.clear()
    wb.compare(history, append_run(history, build_run(4, **CUDA)))
    assert not caplog.text


@pytest.mark.parametrize("change", [{"n_gpu_layers": -1}, {"backend": "CUDA,RPC"}])
def test_replaced_configuration_is_not_missing(change):
    history = append_run(build_history(3, **CUDA), build_run(4, **CUDA | change))
    pairs = wb.compare(history, build_run(5, 99, **CUDA | change))
    assert list(pairs.ratio) == [1, 0.99]


def test_backend_that_lags_by_a_build_is_still_missing():
    history = append_run(build_history(3, backend="CUDA"), build_history(4, backend="Vulkan"))
    pairs = wb.compare(history, build_run(5, backend="Vulkan"))
    assert list(pairs[pairs.fails_gate].backend) == ["CUDA"] * 2


def test_other_cpu_of_a_runner_pool_is_not_missing():
    history = pd.concat([build_run(number, 100 * number, cpu_info=cpu) for number, cpu in enumerate("aba", 1)])
    assert list(wb.compare(history, build_run(4, 202, cpu_info="b")).ratio) == [1, 1.01]
    matrix = append_run(history, build_run(3, 200, cpu_info="b"))
    assert list(wb.compare(matrix, build_run(4, 202, cpu_info="b")).fails_gate) == [True, True, False, False]


@pytest.mark.parametrize("retained", [slice(None), slice(0)], ids=["all", "none"])
def test_files_are_paired_by_name_when_each_build_has_its_own_directory(retained):
    def build_job(number, speeds):
        paths = [f"/job/{number}/{name}.gguf" for name in "ab"]
        return [build_run(number, speed, None, model_filename=path) for speed, path in zip(speeds, paths, strict=True)]

    history = pd.concat(build_job(1, [200, 20]) + build_job(2, [100, 10]))
    pairs = wb.compare(history, append_run(history[retained], *build_job(3, [50, 10])))
    assert pairs[["model_filename", "ratio"]].to_numpy().tolist() == [["a.gguf", 0.5], ["b.gguf", 1]]


def test_single_cpu_fallback_of_an_earlier_build_is_not_missing():
    history = append_run(build_history(3, **CUDA), build_run(4, 10, **CUDA | {"backend": "CPU"}), build_run(5, **CUDA))
    assert list(wb.compare(history, build_run(6, 99, **CUDA)).ratio) == [1, 0.99]


def build_unknown_runs(*speeds, **columns):
    """Runs of builds from a source archive. The prefill speed follows decode, so that no row is a copy by chance."""
    return pd.concat([build_run(0, speed, 9 * speed, build="unknown (0)", **columns) for speed in speeds])


@pytest.mark.parametrize("retained", [slice(None), slice(2, None), slice(0)], ids=["all", "window", "none"])
@pytest.mark.parametrize(
    ("speeds", "speed", "fails"),
    [
        ([100] * 20 + [120], 99.6, True),
        ([100] * 20 + [108], 93, True),
        ([100, 200], 166, True),
        ([120] * 20 + [100], 99, False),
    ],
)
def test_unknown_build_is_compared_with_latest_run(speeds, speed, fails, retained):
    history = build_unknown_runs(*speeds)
    pairs = wb.compare(history, append_run(history[retained], build_unknown_runs(speed)))
    assert list(pairs.ratio) == pytest.approx([speed / speeds[-1]] * 2)
    assert list(pairs.fails_gate) == [fails] * 2


def test_each_appended_run_of_unknown_build_is_compared():
    history = build_unknown_runs(50, 100)
    assert list(wb.compare(history, append_run(history, build_unknown_runs(101, 86))).ratio) == [1.01, 0.86] * 2


def test_history_of_unknown_builds_equals_itself():
    history = build_unknown_runs(100, 200, 150)
    assert list(wb.compare(history, history).ratio) == [1] * 6


def test_repeats_of_unknown_build_on_both_sides_are_pooled():
    assert list(wb.compare(build_unknown_runs(99, 101), build_unknown_runs(49, 51)).ratio) == [0.5, 0.5]


@pytest.mark.parametrize("speeds", [[100], [101, 100]])
def test_copies_do_not_hide_crash_or_cpu_fallback_of_unknown_build(speeds):
    history = build_unknown_runs(*speeds, **CUDA)
    pairs = wb.compare(history, append_run(history, build_unknown_runs(99, **CUDA)[:1]))
    assert pairs[pairs.fails_gate][["phase", "note"]].to_numpy().tolist() == [["decode", "only in before"]]
    fallback = build_unknown_runs(20, **CUDA | {"backend": "CPU", "gpu_info": None})
    assert list(wb.compare(history, append_run(history, fallback)).ratio) == [0.2, 0.2]


@pytest.mark.parametrize("build", ["abc (7)", None])
@pytest.mark.parametrize("speeds", [[100] * 20 + [120], [100] * 10 + [114] * 10])
def test_runs_with_a_step_in_speed_are_not_pooled(speeds, build):
    history = pd.concat([build_run(7, speed, build=build) for speed in speeds])
    with pytest.raises(wb.InputError, match=rf"100.00 to {speeds[-1]}.00 .*--duplicates"):
        wb.compare(history, build_run(7, 99, build=build))


@pytest.mark.parametrize("has_times", [False, True])
def test_shallow_clone_is_latest_if_it_ran_last(has_times):
    history = append_run(build_run(9000, 80), build_run(1, 100))
    if has_times:
        history["time"] = ["2026-01-01"] * 2 + ["2026-01-02"] * 2
    assert list(wb.compare(history, append_run(history, build_run(1, 80, build="def (1)"))).ratio) == [1, 0.8]


@pytest.mark.parametrize(
    ("before_gpus", "after_gpus"),
    [
        ("RTX 4090, RTX 4090", "RTX 4090"),
        ("RTX 4090, RTX 3060", "RTX 3060"),
        ("Radeon 8060S Graphics (RADV GFX1151)", "Radeon 8060S Graphics (RADV STRIX_HALO)"),
    ],
)
def test_copies_do_not_hide_a_lost_gpu_or_another_driver(before_gpus, after_gpus):
    history = build_history(3, **CUDA | {"gpu_info": before_gpus})
    pairs = wb.compare(history, append_run(history, build_run(4, 50, **CUDA | {"gpu_info": after_gpus})))
    assert list(pairs.ratio) == [1, 0.5]


def test_new_run_that_equals_an_old_run_by_chance_is_not_a_copy():
    assert list(wb.compare(build_unknown_runs(5, 10), build_unknown_runs(5)).ratio) == [0.5, 0.5]


MARKDOWN_HEADER = "| model | test | t/s |\n| --- | --- | --- |\n"
JSON_ROW = '{"n_prompt": 0, "n_gen": 128, "avg_ts": 20.0, "stddev_ts": 0.1}\n'


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        (MARKDOWN_HEADER, "| llama | tg128 | 20.00 ± 0.10 |\n\nbuild: abc1234 (7)\n"),
        ("n_prompt,n_gen,avg_ts,stddev_ts\n", '"0","128","20.0","0.1"\n'),
        ("[\n", f"{JSON_ROW}]\n"),
        (
            "CREATE TABLE IF NOT EXISTS llama_bench (\n  avg_ts REAL\n);\n",
            "INSERT INTO llama_bench (n_prompt, n_gen, avg_ts, stddev_ts) VALUES ('0', '128', '20.0', '0.1');\n",
        ),
    ],
    ids=["md", "csv", "json", "sql"],
)
def test_appended_run_that_ended_after_its_header_is_rejected(header, rows):
    history = header + rows
    with pytest.raises(wb.InputError, match="header but no row"):
        wb.compare(history, history + header)
    for before, after in [(history, history + "skipped\n"), (history + header, history + header)]:
        assert list(wb.compare(before, after).fails_gate) == [False]


def test_unknown_builds_keep_files_of_one_name_in_two_directories_apart():
    def build_job(*speeds):
        runs = zip(speeds, ["/a/m.gguf", "/b/m.gguf"], strict=True)
        return [build_unknown_runs(speed, model_filename=path) for speed, path in runs]

    history = pd.concat(build_job(99, 49) + build_job(100, 50))
    assert list(wb.compare(history, append_run(history, *build_job(70, 51))).ratio) == [0.7, 0.7, 1.02, 1.02]


def test_appended_runs_that_differ_in_an_unstated_setting_are_rejected():
    history = build_unknown_runs(800, 200)
    with pytest.raises(wb.InputError, match=r"after has 2 .*--duplicates"):
        wb.compare(history, append_run(history, build_unknown_runs(400, 201)))


@pytest.mark.parametrize(
    ("before_cpu", "after_cpu", "after_backend"),
    [
        ("MKL, AMD EPYC", "AMD EPYC", "CPU"),
        ("MKL, AMD EPYC", "OpenBLAS, AMD EPYC", "BLAS"),
        ("Accelerate, Apple M2", "Apple M2", "CPU"),
    ],
)
def test_copies_do_not_hide_a_build_with_another_blas_library(before_cpu, after_cpu, after_backend):
    history = build_history(3, backend="BLAS", cpu_info=before_cpu)
    pairs = wb.compare(history, append_run(history, build_run(4, 50, backend=after_backend, cpu_info=after_cpu)))
    assert list(pairs.ratio) == [1, 0.5]
    assert list(pairs.fails_gate) == [False, True]
    other_machine = build_run(4, 50, backend="BLAS", cpu_info=f"{before_cpu} Pro")
    assert "slower" not in set(wb.compare(history, append_run(history, other_machine)).verdict)


def test_copies_do_not_hide_a_fallback_to_a_software_vulkan_device():
    vulkan = CUDA | {"backend": "Vulkan"}
    history = build_history(3, **vulkan)
    fallback = build_run(4, 2, **vulkan | {"gpu_info": "llvmpipe (LLVM 15.0.7, 256 bits)"})
    assert list(wb.compare(history, append_run(history, fallback)).ratio) == [1, 0.02]


@pytest.mark.parametrize(("number", "duplicates"), [(3, "pool"), (4, "last")])
def test_copy_beside_new_measurements_has_a_note(number, duplicates):
    history = build_history(3)
    pairs = wb.compare(history, append_run(history, build_run(number, None, 909)), duplicates=duplicates)
    assert list(pairs.ratio) == [1.01, 1]
    assert list(pairs.note) == ["", "not measured again: a copy of the row in before"]


@pytest.mark.parametrize("prefix", ["", "MKL, "])
@pytest.mark.parametrize("speed", [202, 100])
def test_build_with_another_backend_is_compared_on_its_own_cpu_of_a_runner_pool(prefix, speed):
    runs = enumerate("aba", 1)
    history = pd.concat(
        [build_run(number, 100 * number, backend="BLAS", cpu_info=prefix + cpu) for number, cpu in runs]
    )
    pairs = wb.compare(history, build_run(4, speed, backend="CPU", cpu_info="b"))
    assert list(pairs.ratio) == [1, speed / 200]
    assert list(pairs.fails_gate) == [False, speed == 100]


@pytest.mark.parametrize("earlier_number", [3, 4], ids=["repeat", "new build"])
def test_earlier_appended_run_does_not_hide_crash_of_last_build(earlier_number):
    history = build_history(3)
    pairs = wb.compare(history, append_run(history, build_run(earlier_number, 101, 901), build_run(5, None)))
    assert pairs[pairs.fails_gate][["phase", "before", "note"]].to_numpy().tolist() == [
        ["decode", 100, "only in before"]
    ]


@pytest.mark.parametrize(
    "runs",
    [(build_run(4, None), build_run(5, 101)), (build_run(4, None), build_run(5, 101, None))],
    ids=["crash was fixed", "disjoint tests"],
)
def test_test_is_not_missing_unless_last_build_dropped_it(runs):
    history = build_history(3)
    assert not wb.compare(history, append_run(history, *runs)).fails_gate.any()


def test_remaining_copies_do_not_widen_intervals():
    skipped = pd.concat([build_run(1, backend="Vulkan", n_threads=count) for count in range(1, 51)])
    baseline = build_run(1, backend="CUDA", n_threads=1)
    run = build_run(2, 88, 792, backend="CUDA", n_threads=1)
    history = append_run(skipped, baseline)
    pairs = wb.compare(history, append_run(history, run)).query("ratio != 1")
    assert list(pairs.verdict) == ["slower", "slower"]
    assert list(pairs.ratio_high) == list(wb.compare(baseline, run).ratio_high)


def test_run_without_build_line_is_not_compared_with_earlier_crash():
    """llama-bench prints its Markdown's build line last, so a run that crashes has none."""
    history = append_run(build_run(1), build_run(2, None, 450, build=None), build_run(3))
    pairs = wb.compare(history, append_run(history, build_run(4, None, 459, build=None)))
    assert list(pairs.before) == [900, 100]
    assert list(pairs.verdict) == ["slower", "cannot tell"]
    assert list(pairs.fails_gate) == [True, True]


@pytest.mark.parametrize("speed", [50, 99])
@pytest.mark.parametrize("job_count", [2, 3])
@pytest.mark.parametrize(("column", "template"), [("host", "runner-{}"), ("model_filename", "/job/{}/m.gguf")])
def test_repeat_of_build_in_another_job_is_compared_with_that_build(column, template, job_count, speed):
    def run_job(job, number, decode):
        return build_run(number, decode, None, **{column: template.format(job)})

    history = append_run(run_job(0, 1, 200), *(run_job(job, 2, 100) for job in range(1, job_count)))
    pairs = wb.compare(history, append_run(history, run_job(job_count, 2, speed)))
    assert set(pairs.ratio) == {speed / 100}
    assert set(pairs.fails_gate) == {speed == 50}


@pytest.mark.parametrize("retained", [slice(None), slice(0)], ids=["all", "none"])
@pytest.mark.parametrize("number", [3999, 4000])
@pytest.mark.parametrize(("upstream_speed", "speed"), [(50, 50), (200, 101)])
def test_build_of_fork_with_lower_numbers_is_compared_with_fork(upstream_speed, speed, number, retained):
    history = append_run(build_run(7001, upstream_speed, None), build_run(3998, 90, None), build_run(3999, 100, None))
    pairs = wb.compare(history, append_run(history[retained], build_run(number, speed, None)))
    assert pairs[["ratio", "fails_gate"]].to_numpy().tolist() == [[speed / 100, speed == 50]]


def test_rollback_is_compared_with_latest_build():
    history = append_run(build_run(100, 50, None), build_run(200, 100, None))
    assert list(wb.compare(history, append_run(history, build_run(150, 50, None))).ratio) == [0.5]


@pytest.mark.parametrize("change", [{"backend": "CPU", "gpu_info": None}, {"gpu_info": "llvmpipe"}])
def test_build_that_another_machine_ran_first_does_not_hide_a_fallback(change):
    first, second = (CUDA | {"cpu_info": name} for name in ("EPYC", "Xeon"))
    history = append_run(build_history(3, **first), build_history(2, **second))
    pairs = wb.compare(history, append_run(history, build_run(3, 10, 90, **second | change)))
    assert list(pairs.before[pairs.fails_gate]) == [900, 100]
    assert not wb.compare(history, append_run(history, build_run(3, 101, 901, **second))).fails_gate.any()


@pytest.mark.parametrize("has_copies", [True, False])
@pytest.mark.parametrize(
    "failure", [{"tokens_per_second": float("nan"), "error": "out of memory"}, {"tokens_per_second": 0.0}]
)
def test_baseline_is_latest_build_with_a_speed(failure, has_copies):
    def build_failed_run(number):
        return append_run(build_run(number, None), build_run(number, prefill=None).assign(**failure))

    history = append_run(build_history(2), build_failed_run(3), build_failed_run(4))

    def compare_decode(run):
        pairs = wb.compare(history, append_run(history, run) if has_copies else run)
        return pairs.query("phase == 'decode'")[["before build", "verdict", "note", "fails_gate"]].to_numpy().tolist()

    assert compare_decode(build_run(5, 50)) == [["abc2 (2)", "slower", "", True]]
    assert compare_decode(build_run(5, 99)) == [["abc2 (2)", "cannot tell", "", False]]
    still_failing = build_failed_run(5)
    assert compare_decode(still_failing) == [["abc4 (4)", "cannot tell", "failed before", False]]
    assert compare_decode(build_run(4, 99, 901)) == [["abc4 (4)", "cannot tell", "failed before", False]]


def test_added_table_with_another_setting_gets_no_duplicates_hint(caplog):
    """`--duplicates last` would compare the q8_0 rows with the default ones."""
    pairs = wb.compare(build_run(1), append_run(build_run(2), build_run(2, 70, type_k="q8_0")))
    assert list(pairs.note[2:]) == ["only in after"] * 2
    assert "--duplicates" not in caplog.text


@pytest.mark.parametrize("build_count", [1, 3])
@pytest.mark.parametrize("setting", [{"flash_attn": True}, {"type_k": "q8_0"}, {"n_threads": 4}])
def test_default_rows_are_paired_when_new_build_omits_the_table_with_a_setting(setting, build_count):
    """Markdown states a setting only in the tables that change it."""
    history = append_run(build_history(build_count), build_run(build_count, 120, None, **setting))
    pairs = wb.compare(history, append_run(history, build_run(build_count + 1, 50, 909)))
    pairs = pairs[~pairs.note.str.startswith("not measured again")]
    assert list(pairs.ratio.dropna()) == [1.01, 0.5]
    assert list(pairs.verdict) == ["cannot tell", "slower", "cannot tell"]
    assert list(pairs.fails_gate) == [False, True, True]
    assert pairs[["before", "note"]].iloc[2].tolist() == [120, "only in before"]
