"""Pictures of a results table, each titled with what it shows."""

import io
import textwrap
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from workbench.bench.read import Results, read_results
from workbench.bench.table import CHOICES, label, redact_table, tidy, varying
from workbench.engine.settings import one_of
from workbench.errors import InputError
from workbench.formats.header import printable

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")  # Okabe and Ito's
MAX_LINES, MAX_BARS, MAX_CELLS = 14, 24, 16
STYLE: Any = {
    "text.parse_math": False, "text.usetex": False, "font.size": 10, "axes.titlesize": 10.5, "legend.frameon": False,
    "axes.spines.top": False, "axes.spines.right": False, "axes.titlelocation": "left", "grid.alpha": 0.25,
    "axes.axisbelow": True,
}  # fmt: skip
_AXES = {
    "depth": "depth (tokens already in the cache)", "n_ubatch": "n_ubatch (tokens in one pass)",
    "n_batch": "n_batch (tokens in one submission)", "n_parallel": "n_parallel (sequences)",
    "n_threads": "n_threads", "n_threads_batch": "n_threads_batch", "n_gpu_layers": "n_gpu_layers",
    "n_prompt": "n_prompt (tokens)", "n_gen": "n_gen (tokens)",
}  # fmt: skip


class Plot(Figure):
    """Shows itself in a notebook, without pyplot and its list of open figures."""

    def _repr_png_(self) -> bytes:
        return as_png(self)


def as_png(figure: Figure) -> bytes:
    figure.savefig(picture := io.BytesIO(), format="png", dpi=90)
    return picture.getvalue()


def plot(
    runs: Results,
    x: str | None = None,
    y: str = "tokens_per_second",
    *,
    kind: str = "auto",
    rows: str | None = None,
    roof: float | None = None,
    ax: Axes | None = None,
) -> Figure:
    """Draw `y` against `x`, with a panel for each phase and a line for each combination of the other settings.

    `x` defaults to the count that takes the most values. `y` is any measured column, or "per_user" for the speed
    that each sequence sees. `kind` is "line", "bar", or "heatmap" of `x` against `rows`. `roof` draws a limit.
    """
    one_of("kind", kind, ("auto", "line", "bar", "heatmap"))
    runs = redact_table(tidy(read_results(runs)).reset_index(drop=True))
    for name in (x, rows, None if y == "per_user" else y):
        if name is not None and name not in list(runs):
            raise InputError(f"there is no column {name!r} to plot; these vary: {', '.join(varying(runs))}")
    points, unit = _points(runs, y)
    panels = {str(phase): part for phase, part in runs[points["y"].notna()].groupby("phase", sort=False)}
    if not panels:
        raise InputError(f"no row has a {y} to plot")
    if ax is not None and len(panels) > 1:
        raise InputError("one axes shows one phase; select it first, as in runs[runs.phase == 'decode']")
    with mpl.rc_context(STYLE):
        figure = Plot(figsize=(1.6 + 4.6 * len(panels), 4.2), layout="constrained") if ax is None else ax.figure
        assert isinstance(figure, Figure)
        all_axes = figure.subplots(1, len(panels), squeeze=False)[0] if ax is None else [ax]
        for axes, (phase, part) in zip(all_axes, panels.items(), strict=True):
            counts = sorted((name for name in _AXES if part[name].nunique() > 1), key=lambda n: -part[n].nunique())
            panel = _Panel(axes, part, points.loc[part.index], unit, lower_is_better=not unit.startswith("tokens/s"))
            across = x or next((name for name in counts if name != rows), None)
            if kind == "heatmap" or rows:
                panel.heatmap(across, rows or next((name for name in counts if name != across), None))
            elif kind != "bar" and across and pd.api.types.is_numeric_dtype(part[across]) and across != "flash_attn":
                panel.lines(across, roof)
            else:
                panel.bars(roof)
            axes.set_title(textwrap.fill(f"{phase.capitalize()}: {panel.finding}", 54, max_lines=3))
        if ax is None:
            caption = textwrap.fill(_caption(runs, int(points["y"].isna().sum())), 20 + 65 * len(panels))
            figure.supxlabel(caption, fontsize=8, color="0.35")
            figure.set_figheight(4.2 + max(_extra_inches(axes) for axes in all_axes))
    return figure


def _points(runs: pd.DataFrame, y: str) -> tuple[pd.DataFrame, str]:
    """The values with their bands, and their unit. Where the number of samples is unknown, a band is ± the spread."""
    if y in ("tokens_per_second", "per_user"):
        speed, spread = runs["tokens_per_second"], runs["stddev"]
        points = pd.DataFrame({"y": speed, "low": runs["ci_low"].fillna(speed - spread)})
        points["high"] = runs["ci_high"].fillna(speed + spread)
        if y == "per_user":
            return points.div(runs["n_parallel"].astype(float), axis=0), "tokens/s for each sequence"
        return points, "tokens/s"
    if not pd.api.types.is_numeric_dtype(runs[y]):
        raise InputError(f"{y} is not a number, so it cannot be the height of a plot")
    name, _, unit = y.rpartition("_")
    values = runs[y].astype(float) / (1e6 if unit == "bytes" else 1)
    unit = {"bytes": f"MB of {name}", "ms": f"ms, {name}"}.get(unit, y).replace("_", " ")
    return pd.DataFrame({"y": values, "low": np.nan, "high": np.nan}), unit


def _caption(runs: pd.DataFrame, n_missing: int) -> str:
    facts = [runs[name].dropna().unique() for name in ("model", "engine", "cpu_info", "gpu_info") if name in runs]
    parts = [str(values[0])[:80] for values in facts if len(values) == 1]
    if runs["depth"].any():
        parts.append(f"depth fill: {' and '.join(runs['depth_fill'].fillna('not stated').unique())}")
    if n_failed := min(n_missing, runs["error"].count()):
        parts.append(f"{n_failed} failed rows not shown")
    if "busy" in runs and runs["busy"].any():
        parts.append("the machine was busy with other work")
    return printable(" · ".join(parts))


def _extra_inches(axes: Axes) -> float:
    legend = axes.get_legend()
    return 0.19 * len(legend.get_texts()) if legend else 0.3 * max(0, len(axes.patches) - 8)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


class _Panel:
    def __init__(self, axes: Axes, runs: pd.DataFrame, points: pd.DataFrame, unit: str, lower_is_better: bool) -> None:
        self.axes, self.runs, self.points, self.unit = axes, runs, points, unit
        self.merit = -points["y"] if lower_is_better else points["y"]
        self.best = int(self.merit.index[int(self.merit.argmax())])
        best, worst = points["y"][self.best], points["y"].max() if lower_is_better else points["y"].min()
        self.finding = f"{_number(best)} {unit}"
        if names := varying(runs):
            self.finding = f"{'least' if lower_is_better else 'best'} is {self.finding} at "
            self.finding += label(runs.loc[self.best].to_dict(), names[:3])
            if best and worst:
                self.finding += f"; the {'most' if lower_is_better else 'slowest'} is {worst / best:.2f}× that"

    def lines(self, x: str, roof: float | None) -> None:
        axes, runs = self.axes, self.runs
        if not runs[x].notna().all():
            return self.bars(roof)  # a row that does not state x has no place on the axis
        apart = [name for name in runs if name != x and varying(runs[[x, name]], given=[x])]
        names = varying(runs[apart])
        series = runs.groupby(names, dropna=False, sort=False).ngroup() if names else pd.Series(0, runs.index)
        merits = self.merit.groupby(series).max()
        if len(merits) > MAX_LINES:
            self.finding += f" (the best {MAX_LINES} of {len(merits):,} lines)"
            merits = merits.nlargest(MAX_LINES)
        handles, labels = [], []
        for number, index in enumerate(runs.index[series == line] for line in merits.index):
            at = runs.loc[index, x].astype(float).sort_values()
            points, colour = self.points.loc[at.index], COLOURS[number % len(COLOURS)]
            style = "os^Dv"[number % 5] * (len(at) < 40) + ("-" if number < len(COLOURS) else "--")
            handles += axes.plot(at, points["y"], style, color=colour, markersize=4.5)
            axes.fill_between(at, points["low"], points["high"], color=colour, alpha=0.15, linewidth=0)
            labels.append(textwrap.shorten(label(runs.loc[index[0]].to_dict(), names), 70, placeholder="…"))
        axes.plot(runs[x][self.best], self.points["y"][self.best], "o", markersize=12, fillstyle="none", color="black")
        ticks = np.unique(runs[x].astype(float))
        if len(ticks) > 2 and ticks[0] >= 0 and np.diff(ticks).max() > 2 * np.diff(ticks).min():
            axes.set_xscale("symlog", base=2, linthresh=ticks[ticks > 0][0], linscale=0.5)
        ticks = ticks[:: -(-len(ticks) // 9)]
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        axes.minorticks_off()
        axes.set(xlabel=_AXES.get(x, x), ylabel=self.unit, ylim=(0, 1.15 * max(self.points["y"].max(), roof or 1e-9)))
        axes.grid(True)
        if roof:
            handles, labels = [*handles, axes.axhline(roof, color="0.3", linestyle=":")], [*labels, "the roof"]
        if legend := [(handle, text) for handle, text in zip(handles, labels, strict=True) if text]:
            axes.legend(*zip(*legend, strict=True), loc="upper left", bbox_to_anchor=(0, -0.18), fontsize=8.5)

    def bars(self, roof: float | None) -> None:
        axes, names = self.axes, varying(self.runs) or ["engine"]
        index = self.merit.nlargest(MAX_BARS).index.sort_values()
        if len(self.runs) > MAX_BARS:
            self.finding += f" (the best {MAX_BARS} of {len(self.runs):,})"
        points = self.points.loc[index]
        errors = np.array([points["y"] - points["low"], points["high"] - points["y"]])
        axes.barh(range(len(index)), points["y"], 0.6, xerr=errors, color=[COLOURS[int(n == self.best)] for n in index])
        texts = [textwrap.fill(label(self.runs.loc[n].to_dict(), names), 26, max_lines=2) for n in index]
        axes.set_yticks(range(len(index)), texts, fontsize=8.5)
        axes.set(xlabel=self.unit, ylim=(max(len(index), 3) - 0.5, -0.5))
        axes.grid(True, axis="x")
        if roof:
            axes.axvline(roof, color="0.3", linestyle=":")

    def heatmap(self, x: str | None, rows: str | None) -> None:
        if not x or not rows or x == rows or self.runs[[x, rows]].isna().any(axis=1).all():
            raise InputError(f"a heat map needs two settings that vary, such as {' and '.join(list(CHOICES)[:2])}")
        axes, runs = self.axes, self.runs
        if max(runs[x].nunique(), runs[rows].nunique()) > MAX_CELLS:
            raise InputError(f"a heat map shows at most {MAX_CELLS} values of a setting; draw lines instead")
        winners = self.merit.groupby([runs[rows], runs[x]]).idxmax()
        if len(winners) < len(runs):
            self.finding += " (each cell is its best row)"
        cells = pd.Series(self.points["y"][winners].to_numpy(), winners.index).unstack().sort_index(axis=1)
        image = axes.imshow(cells, cmap="cividis", origin="lower", aspect="auto", vmin=0)
        for (row, column), value in np.ndenumerate(cells.to_numpy()):
            best = value == self.points["y"][self.best]
            colour, frame = "black" if value > 0.6 * image.get_clim()[1] else "white", {"fill": False} if best else None
            text = "" if np.isnan(value) else _number(value)
            axes.text(column, row, text, ha="center", va="center", color=colour, bbox=frame, fontsize=9)
        axes.set_xticks(range(cells.shape[1]), [printable(str(value)) for value in cells.columns])
        axes.set_yticks(range(cells.shape[0]), [printable(str(value)) for value in cells.index])
        axes.set(xlabel=_AXES.get(x, x), ylabel=_AXES.get(rows, rows))
        axes.figure.colorbar(image, ax=axes, label=self.unit)
