"""One page for files of benchmark results: each one plotted and listed, and compared with the first."""

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from markupsafe import Markup

from workbench.bench.compare import compare
from workbench.bench.export import as_cell
from workbench.bench.plot import as_png, plot
from workbench.bench.read import read_results
from workbench.bench.table import CHOICES, WORK, label, number_duplicates, redact_table, varying
from workbench.errors import InputError
from workbench.redaction import redact_text
from workbench.report.page import write_page

MAX_ROWS = 500
_FACTS = ("model", "engine", "build", "cpu_info", "gpu_info", *CHOICES)
_MEASURED = (
    "tokens_per_second", "stddev", "ci_low", "ci_high", "first_token_ms", "latency_p50_ms", "latency_p99_ms",
    "peak_memory_bytes", "noisy", "busy", "error",
)  # fmt: skip


class Section(NamedTuple):
    title: str
    text: str
    pictures: Sequence[tuple[str, str]] = ()  # each one's finding, and its PNG in base 64
    table: Markup = Markup()


def export_results(files: Sequence[Path], page: Path) -> Path:
    tables = _number_hosts([read_results(file) for file in files])
    names = number_duplicates([redact_text(file.name) for file in files])
    sections = [_listing(name, _redact_table(runs)) for name, runs in zip(names, tables, strict=True)]
    for name, runs in zip(names[1:], tables[1:], strict=True):
        title = f"{name} against {names[0]}"
        try:
            pairs = _redact_table(compare(tables[0], runs))
        except InputError as error:
            sections.append(Section(title, redact_text(f"Not compared: {str(error).partition(';')[0]}.")))
        else:
            counts = ", ".join(f"{count} {verdict}" for verdict, count in pairs["verdict"].value_counts().items())
            sections.append(Section(title, f"The ratio is {name} over {names[0]}. Rows: {counts}.", (), _html(pairs)))
    return write_page(page, "results.j2", title="Benchmark results", sections=sections)


def _number_hosts(tables: list[pd.DataFrame]) -> list[pd.DataFrame]:
    hosts = dict.fromkeys(host for runs in tables for host in runs.get("host", ()) if isinstance(host, str))
    numbers = {host: f"machine {number}" for number, host in enumerate(hosts, 1)}
    return [runs.replace({"host": numbers}) for runs in tables]


def _redact_table(table: pd.DataFrame) -> pd.DataFrame:
    """Call it before plotting, since a figure cannot be redacted."""
    names = number_duplicates([redact_text(str(name)) for name in table.columns])
    return redact_table(table).set_axis(names, axis="columns")


def _listing(name: str, runs: pd.DataFrame) -> Section:
    if runs.empty:
        return Section(name, "No row has any tokens.")
    stated = [fact for fact in _FACTS if fact in runs and runs[fact].notna().any()]
    same = [fact for fact in stated if runs[fact].nunique(dropna=False) == 1]
    columns = [*WORK, *["depth_fill"] * bool(runs["depth"].any()), *(fact for fact in stated if fact not in same)]
    columns += varying(runs, given=columns)
    columns += [column for column in _MEASURED if column in runs and runs[column].astype(object).dropna().any()]
    text = label(runs.iloc[0].to_dict(), [fact for fact in same if fact != "depth_fill"])
    pictures = []
    for _, part in runs.groupby("phase", sort=False):  # a picture each, so that a phone can stack them
        if part["tokens_per_second"].notna().any():
            figure = plot(part)
            pictures.append((figure.axes[0].get_title("left"), base64.b64encode(as_png(figure)).decode()))
    return Section(name, text, pictures, _html(runs[list(dict.fromkeys(columns))]))


def _html(table: pd.DataFrame) -> Markup:
    shown = table.head(MAX_ROWS).astype(object).fillna({"depth_fill": "not stated"}).map(as_cell)
    more = f"<p>The first {MAX_ROWS} of {len(table):,} rows.</p>" if len(table) > MAX_ROWS else ""
    return Markup(shown.to_html(index=False, border=0) + more)
