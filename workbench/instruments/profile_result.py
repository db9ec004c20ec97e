"""A profile as words, tables, a roofline and a trace."""

import json
import os
import textwrap
from collections.abc import Mapping
from html import escape
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from workbench.bench.plot import COLOURS, STYLE, Plot
from workbench.instruments.roof import Roof

HOST = "python"  # the row for what happens outside the back end: checks, pages, cutting into steps
FAR_BELOW = 0.1  # an op that reaches less than this of its roof is waiting for something else
ADVICE = {
    "memory": "Read less for each token: a smaller quantization, or more sequences in each step.",
    "arithmetic": "More cores or a GPU would help; a smaller quantization would not.",
    "overhead": "The ops are too small to fill the hardware: give each step more tokens.",
}


class Profile:
    """`ops` has a row for each op of each step. `roof_seconds` is how long it would take at the hardware's limit."""

    def __init__(
        self, ops: pd.DataFrame, unprofiled_seconds: float, roofs: Mapping[str, Roof], work: str, n_tokens: int
    ) -> None:
        self.unprofiled_seconds, self.roofs, self.work, self.n_tokens = unprofiled_seconds, roofs, work, n_tokens
        bandwidth, floats, integers = (
            ops["device"].map({device: getattr(roof, f"{name}_per_second") for device, roof in roofs.items()})
            for name in ("read_bytes", "float_ops", "int8_ops")
        )
        reading = (ops["n_bytes"] / bandwidth).fillna(0)
        computing = (ops["n_operations"] / integers.where(ops["in_integers"], floats * (1 + ops["in_int16"]))).fillna(0)
        least = np.maximum(reading, computing)
        bound = np.select(
            [least <= FAR_BELOW * ops["seconds"], reading > computing], ["overhead", "memory"], "arithmetic"
        )
        self.ops = ops.assign(roof_seconds=least, bound=bound)

    @property
    def seconds(self) -> float:
        return float(self.ops["seconds"].sum())

    @property
    def shares(self) -> dict[str, float]:
        """Of the time, by what limits each op; the largest first."""
        sums = self.ops.groupby("bound")["seconds"].sum().sort_values(ascending=False)
        return {str(bound): seconds / self.seconds for bound, seconds in sums.items()}

    @property
    def bound(self) -> str:
        """What limits most of the step: "memory", "arithmetic" or "overhead"."""
        return next(iter(self.shares))

    @property
    def by_op(self) -> pd.DataFrame:
        return self._grouped("op").sort_values("ms", ascending=False)

    @property
    def by_layer(self) -> pd.DataFrame:
        """Layer -1 is what comes before the blocks, and the last is the output."""
        return self._grouped("layer")

    @property
    def verdict(self) -> str:
        shares, top = ", ".join(f"{bound} {share:.0%}" for bound, share in self.shares.items()), self.by_op.iloc[0]
        return (
            f"The {self.work} takes {1e3 * self.seconds:,.2f} ms ({1e3 * self.unprofiled_seconds:,.2f} unprofiled, "
            f"{self.n_tokens / self.unprofiled_seconds:,.1f} tokens/s) and is bound by {self.bound} ({shares} of the "
            f"time). It reaches {self.ops['roof_seconds'].sum() / self.seconds:.0%} of the roof; {top.name} takes "
            f"the most, {top['% of time']:.0f}%. {ADVICE[self.bound]}"
        )

    def plot(self, ax: Axes | None = None) -> Figure:
        """The roofline, with a point for each kind of op, whose area is its share of the time."""
        points = self.by_op.query("GOP > 0 and MB > 0 and ms > 0").head(len(COLOURS))
        intensity = 1e3 * points["GOP"] / points["MB"]
        with mpl.rc_context(STYLE):
            ax = ax or Plot(figsize=(8, 4.4), layout="constrained").subplots()
            across = np.geomspace(min([1, *intensity]) / 2, max([100, *intensity]) * 3, 200)
            for roof in self.roofs.values():
                peaks = {roof.int8_ops_per_second: ("int8", "-"), roof.float_ops_per_second: ("floats", "--")}
                for peak, (name, dashes) in peaks.items():
                    label = f"roof: {roof.read_bytes_per_second / 1e9:,.0f} GB/s, {peak / 1e9:,.0f} GOP/s in {name}"
                    heights = np.minimum(across * roof.read_bytes_per_second, peak) / 1e9
                    ax.plot(across, heights, dashes, c="0.4", label=label)
            for x, (op, point), colour, marker in zip(intensity, points.iterrows(), COLOURS, "osD^vPX", strict=False):
                label, area = f"{op}: {point['% of time']:.0f}%", 20 + 6 * point["% of time"]
                ax.scatter(x, point["GOP/s"], area, colour, marker=marker, alpha=0.75, label=label, zorder=3)
            ax.set(xscale="log", yscale="log", xlabel="operations for each byte read", ylabel="GOP/s")
            for axis in (ax.xaxis, ax.yaxis):
                axis.set_major_formatter("{x:,g}")
                axis.set_minor_formatter("")
            ax.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            ax.set_title(textwrap.fill(f"The {self.work} is bound by {self.bound}", 60))
            ax.grid(True)
            ax.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=8.5, labelspacing=1.1)
        assert isinstance(ax.figure, Figure)
        return ax.figure

    def save_trace(self, path: str | os.PathLike[str]) -> Path:
        """Write Chrome's trace format, which ui.perfetto.dev opens: a slice for each layer, with its ops inside."""
        # Eighths of a microsecond add up and convert exactly. Perfetto drops slices that overlap by a nanosecond.
        ends = (8e6 * self.ops["seconds"]).cumsum().round() / 8
        timed = self.ops.assign(start=ends.shift(fill_value=0), end=ends).query(
            "end > start"
        )  # empty ones would pile up
        events = []
        for (_, layer), rows in timed.groupby(["step", "layer"], sort=False):
            events.append(_slice(f"layer {layer}", rows["start"].min(), rows["end"].max(), {}))
            events += [_slice(op["op"], op.pop("start"), op.pop("end"), op) for op in rows.to_dict("records")]
        path = Path(path).expanduser()
        path.write_text(json.dumps({"traceEvents": events}))
        return path

    def __repr__(self) -> str:
        table = self.by_op.to_string(float_format=_figure)
        return "\n".join([textwrap.fill(self.verdict, 120), "", table, "", *map(str, self.roofs.values())])

    def _repr_html_(self) -> str:
        roofs = "<br>".join(escape(str(roof)) for roof in self.roofs.values())
        return f"<p>{escape(self.verdict)}</p>{self.by_op.to_html(float_format=_figure)}<p>{roofs}</p>"

    def _grouped(self, key: str) -> pd.DataFrame:
        sums = self.ops.groupby(key)[["seconds", "roof_seconds", "n_bytes", "n_operations"]].sum()
        seconds, megabytes, operations = sums["seconds"], sums["n_bytes"] / 1e6, sums["n_operations"] / 1e9
        columns = {"ms": 1e3 * seconds, "% of time": 100 * seconds / self.seconds, "MB": megabytes, "GOP": operations}
        columns |= {"GB/s": megabytes / 1e3 / seconds, "GOP/s": operations / seconds}
        columns["% of roof"] = 100 * sums["roof_seconds"] / seconds
        bounds = self.ops.pivot_table("seconds", key, "bound", "sum", 0).idxmax(axis=1)
        return pd.DataFrame(columns).fillna(0).assign(bound=bounds)


def _slice(name: str, start: float, end: float, facts: Mapping[Any, Any]) -> dict[str, Any]:
    return {"name": name, "ph": "X", "ts": start, "dur": end - start, "pid": 1, "tid": 1, "args": facts}


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"
