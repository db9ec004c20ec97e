"""The kernel lab's two pictures."""

import base64
import textwrap
from html import escape
from itertools import cycle

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.colors import LogNorm
from matplotlib.ticker import LogLocator, MaxNLocator
from numpy.typing import NDArray

from workbench.bench.plot import COLOURS, STYLE, Plot
from workbench.instruments.roof import Roof
from workbench.lab.cases import Case


def as_image(figure: Plot) -> str:
    picture = base64.b64encode(figure._repr_png_()).decode()
    return f'<img alt="{escape(figure.get_suptitle())}" style="max-width:100%" src="data:image/png;base64,{picture}">'


@mpl.rc_context(STYLE)
def error_map(case: Case, errors: NDArray[np.float64], tolerance: float) -> Plot:
    """A wrong mask shows as rows, a wrong head or batch index as columns on the left, a wrong stride on the right."""
    figure = Plot(figsize=(8.4, 3.4), layout="constrained")
    by_head = errors.max(axis=3).swapaxes(0, 1).reshape(case.q_len, -1)
    panels = {"head" if case.batch == 1 else "batch × heads + head": by_head, "dimension": errors.max(axis=(0, 2))}
    for axes, (label, cells) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
        image = axes.imshow(cells.clip(1e-8, 1), "cividis", LogNorm(1e-8, 1), aspect="auto", interpolation="nearest")
        axes.set_xlabel(label)
        for axis in axes.xaxis, axes.yaxis:
            axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    figure.axes[0].set_ylabel("query")
    bar = figure.colorbar(image, ax=figure.axes, label="error ÷ largest output")
    bar.ax.axhline(tolerance, color=COLOURS[1], linewidth=2)
    bar.set_ticks([1e-8, tolerance, 1], labels=["≤ 1e-8", f"limit, {tolerance:g}", "≥ 1, or NaN"])
    bar.minorticks_off()
    wrong = by_head > tolerance
    finding = f"Wrong in {wrong.any(axis=1).sum()} of {case.q_len} queries and {wrong.any(axis=0).sum()} of "
    finding = f"{finding}{wrong.shape[1]} heads" if wrong.any() else f"The largest error is {errors.max():.1e}"
    figure.suptitle(textwrap.fill(f"{finding}: {case}", 95), fontsize=10.5)
    return figure


@mpl.rc_context(STYLE)
def roof_curves(table: pd.DataFrame, roof: Roof) -> Plot:
    figure, lengths = Plot(figsize=(8.8, 3.7), layout="constrained"), table["k_len"].unique()
    panels = {
        "tflop_per_second": ("TFLOP/s", "peak arithmetic", roof.float_ops_per_second / 1e12),
        "gb_per_second": ("GB/s", "reading memory", roof.read_bytes_per_second / 1e9),
    }
    for axes, (column, (unit, limit, height)) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        lines = []
        for (_, rows), colour, mark in zip(table.groupby("function", sort=False), cycle(COLOURS), cycle("os^Dv")):
            lines += axes.plot(rows["k_len"], rows[column], f"{mark}-", color=colour, markersize=4.5)
            band = (rows[column] * rows["seconds"] / rows[end] for end in ("most_seconds", "least_seconds"))
            axes.fill_between(rows["k_len"], *band, color=colour, alpha=0.15, linewidth=0)
        axes.axhline(height, color="0.3", linestyle=":")
        axes.annotate(f"the roof: {limit}", (0.02, height), (0, 3), ("axes fraction", "data"), "offset points")
        axes.set_xscale("log", base=2)
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.set_xticks(lengths, [f"{length:,}" for length in lengths])
        axes.minorticks_off()
        axes.set(xlabel="keys", ylabel=unit, ylim=(None, 1.8 * max(height, table[column].max())))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.grid(True)
    figure.legend(lines, list(map(str, table["function"].unique())), loc="outside lower center", ncols=4)
    longest = table[table["k_len"] == lengths[-1]].sort_values("seconds")
    best, worst = longest.iloc[0], longest.iloc[-1]
    finding = f"At {lengths[-1]:,} keys, {best['function']} reaches {best['share_of_roof']:.0%} of the roof"
    if len(longest) > 1:
        finding += f", and is {worst['seconds'] / best['seconds']:.1f}× as fast as {worst['function']}"
    figure.suptitle(textwrap.fill(finding, 100), fontsize=10.5)
    return figure
