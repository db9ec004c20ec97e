"""Read what llama-bench, llama-batched-bench, sweep-bench and our own commands print, into the one table."""

import gc
import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import charset_normalizer
import numpy as np
import pandas as pd

from workbench.bench.cells import (
    parse_boolean,
    parse_float,
    parse_integer,
    parse_samples,
    parse_test,
    parse_untyped,
    split_spread,
)
from workbench.bench.journal import VERSION_KEY, check_record, drop_replaced
from workbench.bench.parse import Records, has_run_header, parse_records
from workbench.bench.table import TYPES, sample_rows, tidy
from workbench.errors import InputError

log = logging.getLogger(__name__)

type Results = pd.DataFrame | str | os.PathLike[str]
MAX_BYTES = 1 << 29
LINE = "#line"  # a column of where each row began, which puts the rows back in order

# Markdown's headers and JSON's keys, under one name each.
_NAMES = {
    "threads": "n_threads", "ngl": "n_gpu_layers", "fa": "flash_attn", "mmap": "use_mmap", "dio": "use_direct_io",
    "sm": "split_mode", "nkvo": "no_kv_offload", "ts": "tensor_split", "ot": "tensor_buft_overrides", "dev": "devices",
    "embd": "embeddings", "nopo": "no_op_offload", "noh": "no_host", "fitt": "fit_target", "fitc": "fit_min_ctx",
    "lm": "load_mode", "lzm": "lazy_mode", "rtr": "repack", "rpk": "repack", "mla": "mla_attn",
    "amb": "attn_max_batch", "fmoe": "fused_moe", "backends": "backend", "model_type": "model", "test_time": "time",
    "n_depth": "depth",
    "avg_ts": "tokens_per_second", "t/s": "tokens_per_second", "stddev_ts": "stddev", "samples_ts": "samples",
    "pp": "n_prompt", "tg": "n_gen", "b": "n_parallel", "pl": "n_parallel", "s_pp t/s": "speed_pp",
    "s_tg t/s": "speed_tg", "is_pp_shared": "shared_prompt", "is_tg_separate": "separate_decode",
}  # fmt: skip
# These say again what the speed and the work already do.
_REDUNDANT = (
    "t_pp s", "t_tg s", "t s", "s t/s", "t_pp", "t_tg", "t", "speed", "stddev_ns", "samples_ns", "ci_low", "ci_high",
    "noisy", "",
)  # fmt: skip
_SPEEDS = {"tokens_per_second": "stddev", "speed_pp": "stddev_pp", "speed_tg": "stddev_tg"}
_TEXT = ("build_commit", "build_number", "build_id", "model_id", "model_filename", "host", "cpu_info", "gpu_info")
_TYPES = TYPES | dict.fromkeys(_TEXT, "string") | {"n_kv": "Int64", "avg_ns": "Int64", "model_size": "Int64"}
_TYPES |= dict.fromkeys([*_SPEEDS, *_SPEEDS.values()], "float64") | {"samples_pp": "object", "samples_tg": "object"}


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Rows hold no cycles, and searching them again and again takes a third of a large file's time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def read_results(source: Results) -> pd.DataFrame:
    """Read a file, or pasted text, in any format that the benchmarks print. A table is returned as it is.

    What a source does not state is NA. A row that was cut short is left out, with a warning that names its line.
    """
    if isinstance(source, pd.DataFrame):
        if "tokens_per_second" not in source or "phase" not in source:
            raise InputError("this table lacks phase or tokens_per_second; make one with sweep or read_results")
        return source
    return _parse_results(*_text_of(source))


def read_sides(before: Results, after: Results) -> list[pd.DataFrame]:
    """Read both sides of a comparison. Reject an `after` that only appends a run without rows to `before`."""
    if isinstance(before, pd.DataFrame) or isinstance(after, pd.DataFrame):
        return [read_results(before), read_results(after)]
    sources = [_text_of(before), _text_of(after)]
    tables = [_parse_results(*source) for source in sources]
    (_, before_text), (where, after_text) = sources
    has_same_rows = after_text.startswith(before_text) and tables[0].equals(tables[1])
    if has_same_rows and has_run_header(after_text[len(before_text) :]):
        raise InputError(f"{where}: the appended run has a header but no row, so its first test did not finish")
    return tables


@_collector_paused()
def _parse_results(where: str, text: str) -> pd.DataFrame:
    records, broken = parse_records(text)
    lines = f"line{'s' * (len(broken) > 1)} {', '.join(map(str, broken[:5]))}{' and more' * (len(broken) > 5)}"
    if not records:
        reason = "it has no table, JSON or SQL of a benchmark"
        if broken:
            reason = f"{lines}: truncated, or no header above has a speed column named t/s, S_PP t/s or avg_ts"
        raise InputError(f"{where}: no results found; {reason}")
    if broken:
        log.warning("%s: left out %s: truncated, or not a row of the table above", where, lines)
    return records_to_table(records, where)


def records_to_table(records: Records, where: str) -> pd.DataFrame:
    tables = [_interpret(names, rows, where) for names, rows in records.items() if VERSION_KEY not in names]
    shapes = [(*names, LINE) for names in records if VERSION_KEY in names]
    samples = [dict(zip(names, row, strict=True)) for names in shapes for row in records[names[:-1]]]
    samples.sort(key=lambda sample: sample[LINE])  # they were grouped by their fields, and order decides replacements
    for sample in samples:
        check_record(sample, f"{where}: line {sample[LINE]}")
    try:
        if samples:
            tables.append(pd.DataFrame(sample_rows(drop_replaced(samples))).assign(**{LINE: samples[0][LINE]}))
    except (TypeError, ZeroDivisionError) as error:
        raise InputError(f"{where}: a sample's values are corrupt ({error})") from None
    table = pd.concat([tidy(table) for table in tables or [pd.DataFrame({LINE: []})]])
    return table.sort_values(LINE, kind="stable").drop(columns=LINE).reset_index(drop=True)


def _text_of(source: object) -> tuple[str, str]:
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"results are a table, a file's name or pasted text, not {source!r:.40}")
    if isinstance(source, str) and (not source.strip() or "\n" in source or re.search(r'\{\s*"|\|| VALUES ', source)):
        return "the text", source
    path = Path(source).expanduser()
    try:
        with path.open("rb") as file:
            data = b"" if os.fstat(file.fileno()).st_size > MAX_BYTES else file.read(MAX_BYTES)
            if file.read(1):
                raise InputError(f"{path}: a results file may have {MAX_BYTES >> 20} MB at most")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    match = charset_normalizer.from_bytes(data, cp_isolation=["utf_8", "utf_16", "utf_16_le", "cp1252"]).best()
    if match is None or "\0" in str(match):
        raise InputError(f"{path}: it has NUL bytes, or is not text of any one encoding; save it as UTF-8")
    return str(path), str(match)


def _interpret(names: Sequence[str], rows: list[tuple[Any, ...]], where: str) -> pd.DataFrame:
    """Rows that all have the same columns."""
    *raw, lines = pd.DataFrame(rows, dtype=object).to_numpy().T
    cells = {_NAMES.get(name, name): column for name, column in zip(names, raw, strict=True) if name not in _REDUNDANT}
    name_counts = Counter(names)
    for name, column in zip(names, raw, strict=True):
        if name_counts[name] > 1 and name not in _REDUNDANT and (column != cells[_NAMES.get(name, name)]).any():
            raise InputError(f"{where}: line {lines[0]}: two columns are called {name!r:.40}; make a table for each")

    def convert(name: str, parse: Callable[[Any], Any], kind: str | None = "object") -> Any:
        return _each(cells[name], parse, kind, lambda row: f"{where}: line {lines[row]}: {name}")

    for speed, spread in _SPEEDS.items():
        if speed in cells and spread not in cells:
            cells[speed], cells[spread] = _unzip(convert(speed, split_spread), 2)
    if "test" in cells:  # the label outranks the counts: only it says that ik_llama.cpp's prompt was a depth
        cells |= dict(zip(("n_prompt", "n_gen", "depth"), _unzip(convert("test", parse_test), 3), strict=True))
        del cells["test"]
    speeds = [cell for name in _SPEEDS for cell in cells.get(name, ())[:200] if isinstance(cell, str)]
    marks = {found[1] for cell in speeds if (found := re.search(r"([.,])(\d{1,2}|\d{4,})$", cell.strip()))}
    decimal_mark = marks.pop() if len(marks) == 1 else None
    columns = {name: convert(name, _get_parser(name, decimal_mark), _TYPES.get(name)) for name in cells}
    table = pd.DataFrame(columns | {LINE: lines.astype(np.int64)}, copy=False)
    for name in ("n_prompt", "n_gen"):
        if name not in table or table[name].isna().any():
            raise InputError(f"{where}: line {lines[0]} and those like it must each state the test, or {name}")
    table = _split_phases(table) if "speed_pp" in table else _name_phases(table, where)
    if "build_commit" in table:
        number = " (" + table.pop("build_number") + ")" if "build_number" in table else pd.Series(index=table.index)
        table["build"] = table.pop("build_commit") + number.astype("string").fillna("")
    if "samples" in table:
        table["n_samples"] = [len(each) if isinstance(each, list) else None for each in table["samples"]]
    if "stddev_ts" in names:  # with its six decimals, 0 means a single sample; a table's "± 0.00" may be rounding
        has_samples = table["n_samples"].astype(float) > 1 if "n_samples" in table else False
        table["stddev"] = table["stddev"].where((table["stddev"] > 0) | has_samples)
    return table


def _name_phases(table: pd.DataFrame, where: str) -> pd.DataFrame:
    """llama-bench: one sequence, and a row for each test. Before -d existed, the depth was always 0."""
    n_prompt, n_gen = table["n_prompt"].to_numpy(), table["n_gen"].to_numpy()
    if "avg_ns" in table:
        implied = (n_prompt + n_gen) * 1e9 / table.pop("avg_ns").astype(float).clip(lower=1)
        if len(wrong := table[table["tokens_per_second"] > 900 * implied]):
            raise InputError(
                f"{where}: line {wrong[LINE].iloc[0]}: avg_ts is far from what avg_ns implies; a spreadsheet may have "
                "taken its decimal point for a thousands mark, so read the original file"
            )
    phase = np.select([n_gen == 0, n_prompt == 0], ["prefill", "decode"], "both")
    implicit: dict[str, Any] = {"phase": phase, "n_parallel": 1, "depth": 0, "engine": "llama-bench"}
    return table.assign(**{name: value for name, value in implicit.items() if name not in table})


def _split_phases(table: pd.DataFrame) -> pd.DataFrame:
    """A line of these programs holds two speeds. N_KV is a total in one, and in the other, without B, the depth."""
    n_kv = table.pop("n_kv") if "n_kv" in table else pd.NA
    if "n_parallel" in table:
        implicit: dict[str, Any] = {"depth": 0, "engine": "llama-batched-bench"}
    else:
        implicit = {"depth": n_kv, "n_parallel": 1, "engine": "sweep-bench"}
    table = table.assign(**{name: value for name, value in implicit.items() if name not in table})
    halves = []
    for phase, count, suffix in (("prefill", "n_prompt", "_pp"), ("decode", "n_gen", "_tg")):
        names = {f"speed{suffix}": "tokens_per_second", f"stddev{suffix}": "stddev", f"samples{suffix}": "samples"}
        half = table[table[count] > 0].rename(columns=names).assign(phase=phase)
        halves.append(half.drop(columns=half.filter(regex=r"^(speed|stddev|samples)_(pp|tg)$").columns))
    return pd.concat(halves, ignore_index=True)


def _each(cells: Any, parse: Callable[[Any], Any], kind: str | None, place: Callable[[int], str]) -> Any:
    """Parse each distinct value of a column once. Most columns have only a few."""
    try:
        codes, distinct = pd.factorize(cells)
    except TypeError:  # lists
        codes, distinct = np.arange(len(cells)), cells
    parsed = np.empty(len(distinct) + 1, object)  # the last stays None, for the code -1 of a missing cell
    for code, cell in enumerate(distinct.tolist()):
        cell = cell.strip(" \t*`") if isinstance(cell, str) else cell
        try:
            parsed[code] = None if cell is None or cell == "" or cell != cell else parse(cell)
        except (ValueError, TypeError, OverflowError, RecursionError) as error:
            why = error if isinstance(error, InputError) else "cannot be read"
            raise InputError(f"{place(int(np.argmax(codes == code)))} {cell!r:.40} {why}") from None
    column = pd.Series(parsed if (codes < 0).any() else parsed[:-1], dtype=object)
    column = column.astype(pd.api.types.pandas_dtype(kind)) if kind else column.infer_objects()
    return pd.Series(column.array.take(codes), copy=False, dtype=column.dtype)


def _unzip(tuples: Any, width: int) -> list[Any]:
    return list(np.array([each or (None,) * width for each in tuples], object).T)


def _get_parser(name: str, decimal_mark: str | None) -> Callable[[Any], Any]:
    parsers: dict[str | None, Callable[[Any], Any]] = {
        "string": str,
        "Int64": parse_integer,
        "boolean": parse_boolean,
        "float64": lambda cell: parse_float(cell, decimal_mark),
        "object": parse_samples,
        None: parse_untyped,
    }
    return parsers[_TYPES.get(name)]
