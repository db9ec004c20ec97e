import json
import logging
import subprocess

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb

TABLE = """\
| model    |     size | backend | threads |          test |            t/s |
| -------- | -------: | ------- | ------: | ------------: | -------------: |
| llama 7B | 3.56 GiB | CPU     |       8 |         pp512 | 1234.50 ± 1.25 |
| llama 7B | 3.56 GiB | CPU     |       8 | tg128 @ d4096 |   20.25 ± 0.50 |
"""
CSV = 'model_type,n_threads,n_prompt,n_gen,n_depth,avg_ts,stddev_ts\n"llama 7B","8","512","0","0","1234.50","1.25"\n'
CSV += '"llama 7B","8","0","128","4096","20.25","0.50"\n'
NAMES = CSV.splitlines()[0].split(",")
VALUES = [["llama 7B", 8, 512, 0, 0, 1234.5, 1.25], ["llama 7B", 8, 0, 128, 4096, 20.25, 0.5]]
OBJECTS = [dict(zip(NAMES, row, strict=True)) for row in VALUES]
SQL = "".join(f"INSERT INTO test ({', '.join(NAMES)}) VALUES {tuple(map(str, row))};\n" for row in VALUES)
FORMS = {
    "markdown": TABLE,
    "2023's labels": TABLE.replace("pp512", "pp 512").replace("tg128", "tg 128"),
    "ik's depth": TABLE.replace(" @ d", "@pp"),
    "quoted": "Somebody wrote:\n" + "".join(f"> > {line}\n" for line in TABLE.splitlines()),
    "a log inside": TABLE.replace("1.25 |\n", "1.25 |\nggml_vulkan: 0 = GPU | uma: 0 | fp16: 1\n"),
    "wrapped": TABLE.replace("|       8 | tg", "|\n       8 | tg"),
    "garbled": TABLE.replace("±", "┬▒"),
    "decimal commas": TABLE.replace(".", ","),
    "coloured": TABLE.replace("pp512", "\x1b[1mpp512\x1b[0m").replace("\n", "\r\n"),
    "copied from a page": TABLE.replace(TABLE.splitlines(True)[1], "").replace(" | ", "\t").replace("|", ""),
    "typed by hand": TABLE.replace("±", "+/-") + "| ... | ... | ... | ... | ... | ... |\n",
    "a remark after a row": TABLE.replace("1.25 |", "1.25 | <- mine"),
    "a remark after the header": TABLE.replace("t/s |", "t/s | <- mine"),
    "a remark with a pipe after the header": TABLE.replace("t/s |", "t/s | mine | theirs"),
    "a remark after a header without a rule": TABLE.replace("t/s |\n" + TABLE.splitlines()[1], "t/s | (mine)"),
    "a remark after the rule": TABLE.replace("-: |\n", "-: | mine\n"),
    "a remark that names the unit": TABLE.replace("1.25 |", "1.25 | t/s"),
    "a log before the header": f"loading the model... {TABLE}",
    "a rule between rows": TABLE.replace("1.25 |\n", "1.25 |\n" + TABLE.splitlines(True)[1]),
    **{f"± in {name}": TABLE.encode().decode(name) for name in ("cp850", "cp866", "cp1251", "gbk", "mac_roman")},
    **{f"± as {spelling}": TABLE.replace("±", spelling) for spelling in ("\xc3\u201a\xc2±", "??", "\ufffd", "+-")},
    "thin spaces": TABLE.replace("1234", "1\u202f234"),
    **{
        f"after {prefix}": "".join(prefix + line for line in TABLE.splitlines(True))
        for prefix in ("2024-05-01T10:00:00.1234567Z ", "0.01.234.567 I ", "llama-1  | ", "# ")
    },
    "indented sql": SQL.replace("INSERT", "    INSERT", 1),
    "csv": CSV,
    "csv from a spreadsheet": CSV.replace('"', "").replace(",", ";").replace(".", ","),
    "json": json.dumps(OBJECTS, indent=2),
    "json with trailing commas": json.dumps(OBJECTS, indent=2).replace("\n  }", ",\n  }"),
    "json never closed": json.dumps(OBJECTS, indent=2)[:-1],
    "json lines": "loading\n" + "\n".join(map(json.dumps, OBJECTS)),
    "sql": f"DROP TABLE test;\n{SQL}",
}


def check(runs):
    columns = ["phase", "n_prompt", "n_gen", "depth", "n_parallel", "n_threads", "tokens_per_second", "stddev", "model"]
    assert runs[columns].to_numpy().tolist() == [
        ["prefill", 512, 0, 0, 1, 8, 1234.5, 1.25, "llama 7B"],
        ["decode", 0, 128, 4096, 1, 8, 20.25, 0.5, "llama 7B"],
    ]
    assert runs[["n_batch", "n_ubatch", "flash_attn", "depth_fill", "n_samples"]].isna().all(axis=None)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_alike(form, caplog):
    check(wb.read_results(FORMS[form]))
    assert not caplog.records


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_every_encoding_reads_alike(tmp_path, encoding):
    (path := tmp_path / "results.md").write_text(TABLE, encoding=encoding)
    check(wb.read_results(str(path)))


def test_the_shared_samples_read_to_their_expected_values(shared):
    folder = shared / "samples/bench"
    for name, expected in json.loads((folder / "expected.json").read_text()).items():
        if name == "llama-bench-utf8-bom-then-utf16.md":
            with pytest.raises(wb.InputError, match="encoding"):
                wb.read_results(folder / name)
            continue
        runs = wb.read_results(folder / name)
        assert len(runs) == expected["rows"], name
        assert runs.tokens_per_second.sum() == pytest.approx(expected["sum_tokens_per_second"], abs=1e-5), name
        for row, values in ((runs.iloc[0], expected["first"]), (runs.iloc[-1], expected["last"])):
            assert {key: None if pd.isna(row[key]) else row[key] for key in values} == values, name


def test_each_table_has_its_own_columns_settings_and_build():
    runs = wb.read_results(f"""{TABLE}\nbuild: 1234e56 (42)\n
main: n_kv_max = 4096, n_batch = 64, n_ubatch = 32, flash_attn = -1, is_pp_shared = 1, n_threads = 4

|  PP | TG | B | N_KV | T_PP s | S_PP t/s | T_TG s | S_TG t/s |
|-----|----|---|------|--------|----------|--------|----------|
| 100 | 10 | 2 |  220 |  1.000 |   100.00 |  2.000 |    10.00 |

|  PP | TG | N_KV | T_PP s | S_PP t/s | T_TG s | S_TG t/s |
|-----|----|------|--------|----------|--------|----------|
| 100 | 10 |  220 |  2.000 |    50.00 |  2.000 |     5.00 |

| colour | test | t/s |
| red | pp8+tg4 | 7.00 |
""")
    columns = ["phase", "n_parallel", "depth", "n_ubatch", "build", "colour", "tokens_per_second"]
    assert runs[columns].astype(object).fillna("").to_numpy().tolist()[1:] == [
        ["decode", 1, 4096, "", "1234e56 (42)", "", 20.25],
        ["prefill", 2, 0, 32, "", "", 100],
        ["decode", 2, 0, 32, "", "", 10],
        ["prefill", 1, 220, "", "", "", 50],
        ["decode", 1, 220, "", "", "", 5],
        ["both", 1, 0, "", "", "red", 7],
    ]
    assert runs.flash_attn.isna().all()


@pytest.mark.parametrize("form", ["markdown", "csv", "json", "json lines", "sql"])
def test_a_run_cut_short_gives_no_wrong_number_and_says_so(form, caplog):
    text = FORMS[form]
    start = text.index("20.25")
    for end in [*range(start, start + 7), start + 8, start + 10]:  # at 7, a CSV row is whole, with an empty last cell
        caplog.clear()
        assert list(wb.read_results(text[:end]).tokens_per_second) == [1234.5]
        assert [record.levelno for record in caplog.records] == [logging.WARNING]


def test_a_csv_row_cut_in_its_first_cells_is_noticed(caplog):
    check(wb.read_results(f'{CSV}"llama 7B","8'))
    assert "line 4" in caplog.text


@pytest.mark.parametrize("nothing", ["-nan", "inf", "-nan(ind)"])
def test_a_phase_without_tokens_may_have_any_speed(nothing):
    table = f"| PP | TG | B | S_PP t/s | S_TG t/s |\n| 8 | 0 | 1 | 5.00 | {nothing} |"
    for text in (table, f'{{"pp": 8, "tg": 0, "pl": 1, "speed_pp": 5.0, "speed_tg": {nothing}}}'):
        assert list(wb.read_results(text).tokens_per_second) == [5]


def test_the_next_runs_build_is_not_taken_for_this_ones():
    assert wb.read_results(f"{TABLE}build: 4000 (abc1234) with cc 13 for x86_64\n").build.isna().all()


def test_a_spreadsheets_total_is_not_a_result(caplog):
    check(wb.read_results(f"{CSV}Total,16,512,128,4096,1254.75,1.75\n"))
    assert "line 4" in caplog.text


def test_a_table_of_ours_survives_being_saved_as_csv(simulate):
    simulate(noise=0.1)
    runs = wb.sweep("m", n_parallel=[1, 2], depth=32, depth_fill="synthetic", flash_attn=[True, False])
    columns = ["phase", "n_parallel", "depth", "depth_fill", "flash_attn", "tokens_per_second", "ci_low", "engine"]
    pd.testing.assert_frame_equal(wb.read_results(runs.to_csv(index=False))[columns], runs[columns])


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("", "no results"), ("some\nprose", "no results"), ("missing.md", "missing.md"), (42, "not 42"),
        (TABLE.split("\n", 2)[2], "no header"), (TABLE.replace("pp512", "xx512"), "line 3: test 'xx512'"),
        (TABLE.replace("  8 |   ", "8.5 |   "), "line 3: n_threads"), (TABLE.replace("20.25", "-2"), "line 4"),
        ("test;t/s\npp512;1,234\n", "decimal comma or a thousands mark"), (pd.DataFrame({"a": [1]}), "lacks"),
        ("| test | t/s | t/s |\n| pp8 | 10 | 12 |", "two columns are called 't/s'"),
        *((f"| test | t/s |\n| pp8 | {cell} |", "line 2") for cell in ("10 -> 12", "10 → 12", "10-12", "1.2k ± 3")),
    ],
)  # fmt: skip
def test_what_cannot_be_read_is_named(source, cause):
    with pytest.raises(wb.InputError, match=cause):
        wb.read_results(source)


@pytest.mark.parametrize(
    "cell",
    [
        *(f"10.00 {separator} 12.00" for separator in "⇒⟶➜↑▶≥÷·…到?\ufffd"),
        "12.00 ⇒ 1.00",
        "10.00 â†’ 12.00",
        "10 12",
        "100 120",
        "10, 12",
        "10,12.5",
        "10.00 ± 1 2",
    ],
)
def test_two_speeds_in_one_cell_are_rejected(cell):
    with pytest.raises(wb.InputError, match="line 2"):
        wb.read_results(f"| test | t/s |\n| pp8 | {cell} |")


@pytest.mark.parametrize("cell", ["1,234.50", "1.234,50", "1 234,50", "1'234.50", "1234,5", "1.2345e3"])
def test_thousands_marks_are_read(cell):
    assert wb.read_results(f"| test | t/s |\n| pp8 | {cell} |").tokens_per_second[0] == 1234.5


def test_zero_spread_is_kept_unless_it_means_a_single_sample():
    assert wb.read_results(TABLE.replace("0.50", "0.00")).stddev[1] == 0
    assert pd.isna(wb.read_results(CSV.replace("0.50", "0.000000")).stddev[1])


# At these sizes a quadratic reader takes hours.
@pytest.mark.parametrize("filler", [" ", "* ", "1 ", "1.", "±", "é "])
def test_long_cell_is_rejected_in_linear_time(filler):
    with pytest.raises(wb.InputError, match="line 2"):
        wb.read_results(f"| test | t/s |\n| pp8 | 1{filler * 1_000_000}x |")


def test_long_unfinished_row_is_not_rescanned_for_each_later_line(caplog):
    check(wb.read_results(TABLE + "| a " * 1_000_000 + "\nlog line" * 100_000))
    assert "line 5" in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        "INSERT INTO test (a, b) VALUES ('" + "x" * 200_000 + "');\n",
        "test,t/s,samples\npp8,1," + "[" * 100_000 + "\n",
    ],
    ids=["sql", "samples"],
)
def test_oversized_value_is_an_input_error(text):
    with pytest.raises(wb.InputError, match="line"):
        wb.read_results(text)


@pytest.mark.parametrize("pattern", [r"blk\.(1|2)\.ffn_up=CPU", "up|down|gate=CPU;(q|k)=RPC0[host:1]", "none"])
@pytest.mark.parametrize("row_format", ["| m | {} | pp8 | 5.00 |", "|m|{}|pp8|5.00|", "| m | {} | pp8 | 5.00 | remark"])
def test_override_pattern_may_contain_pipes(pattern, row_format, caplog):
    runs = wb.read_results(f"| model | ot | test | t/s |\n{row_format.format(pattern)}")
    assert runs[["model", "tensor_buft_overrides", "tokens_per_second"]].to_numpy().tolist() == [["m", pattern, 5]]
    assert not caplog.records


@pytest.mark.parametrize("output_format", ["md", "csv", "json", "sql"])
def test_llama_bench_output_with_override_pattern_is_read(programs, model_file, output_format):
    pattern = r"blk\.(1|2)\.ffn_up=CPU"
    flags = ["-m", model_file, "-p", "4", "-n", "0", "-r", "1", "-t", "1", "-ot", pattern, "-o", output_format]
    output = subprocess.run([programs / "llama-bench", *flags], capture_output=True, encoding="utf-8", check=True)
    assert list(wb.read_results(output.stdout).tensor_buft_overrides) == [pattern]


def test_unknown_table_does_not_inherit_the_previous_header(caplog):
    first = "| model | test | t/s |\n|---|---|---|\n| m | pp8 | 100.00 |\n"
    second = "\n| model | test | speedup |\n|---|---|---|\n| m | pp8 | 1.19 |\n"
    assert list(wb.read_results(first + second + first).tokens_per_second) == [100, 100]
    assert "line 7" in caplog.text


@pytest.mark.parametrize("prefix", ["", TABLE])
def test_shared_tables_with_other_layouts_are_never_misread(shared, prefix, caplog):
    directory = shared / "samples/regressions"
    expected = json.loads((directory / "expected.json").read_text(encoding="utf-8"))
    for path in directory.glob("*.md"):
        caplog.clear()
        try:
            runs = wb.read_results(prefix + "\n" + path.read_text(encoding="utf-8"))
        except wb.InputError as error:
            assert "line" in str(error)
        else:
            speeds = list(runs.tokens_per_second[2 * bool(prefix) :])
            assert speeds == expected[path.name]["tokens_per_second"] or (not speeds and caplog.records), path.name


def test_replaced_busy_sample_is_not_read(simulate, tmp_path):
    simulate()
    wb.sweep("m", n_prompt=0, n_gen=8, repetitions=1, output=tmp_path / "sweep.jsonl")
    sample = json.loads((tmp_path / "sweep.jsonl").read_text(encoding="utf-8"))
    busy = sample | {"decode_seconds": 8.0, "foreign_cpu_seconds": 100.0}
    runs = wb.read_results("\n".join(map(json.dumps, [busy, sample | {"replaces_busy": True}])))
    assert runs[["samples", "busy"]].to_numpy().tolist() == [[[4], False]]


@settings(max_examples=150)
@given(st.sampled_from(list(FORMS.values())), st.data())
def test_damaged_text_is_read_or_refused(text, data):
    start = data.draw(st.integers(0, len(text)))
    damage = data.draw(st.text("|,;\"'{}[]:\n\t -.09et", max_size=4))
    try:
        runs = wb.read_results(text[:start] + damage + text[start + data.draw(st.integers(0, 12)) :])
    except wb.InputError as error:
        assert "\n" not in str(error)
    else:
        assert len(runs) <= 3 and set(runs.phase) <= {"prefill", "decode", "both"}
