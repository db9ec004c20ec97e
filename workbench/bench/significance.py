"""The statistics of a comparison: the noise of each mean speed, and tests on the logarithm of their ratios.

Between two runs of one build, a log ratio is drift plus sampling noise. Drift may be common to all rows, so it is
never averaged away: any number of rows that all move by 5% is one observation of a machine that was 5% slower.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import stdtrit

from workbench.bench.pairing import DUPLICATES_HINT, describe_work, number_groups
from workbench.bench.table import label
from workbench.errors import InputError

type Floats = NDArray[np.float64]
type Indices = NDArray[np.int64]

DRIFT = 0.05
# The one-sided false-alarm rate of the row tests, and again of the group tests: at most 5% for the gate.
ALPHA = 0.025
DEFAULT_SAMPLE_COUNT = 5  # llama-bench's -r, which its markdown, CSV and SQL do not state
MIN_ASSUMED_SPREAD = 0.05
_MAX_LOG_SCALE_ERROR = 0.15  # above this relative standard error, it is no longer that of the mean's logarithm
_ROUNDING_VARIANCE = 0.01**2 / 12  # of a speed printed with two decimals
_DUPLICATE_ALPHA = 0.002


def pool_duplicates(
    table: pd.DataFrame, columns: Sequence[str], side: str, drift: float, spread: float | None
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The rows that are distinct in `columns`, and the statistics of each over its repeats.

    `variance` is that of the mean, relative to its square. It is NaN only if no row of `table` has a spread.
    """
    speed = table["tokens_per_second"].where(table["tokens_per_second"] > 0)
    stddev = table["stddev"].where(speed.notna())
    is_rounded = table["n_samples"].isna() & stddev.notna()
    has_spread = stddev.notna().any()
    if not (stddev > 0).any():  # "± 0.00" in every row is either rounding or -r 1; the latter is the wider interval
        stddev = stddev.mask(is_rounded)
    count = table["n_samples"].astype(float).fillna(DEFAULT_SAMPLE_COUNT).where(stddev.notna(), 1).clip(lower=1)
    count = count.where(speed.notna(), 0)
    groups = number_groups(table, columns)

    # A single sample's noise is unknown here, so only a gross difference rejects it as a repeat.
    row_variance = ((stddev / speed) ** 2 / count).fillna((spread or 2 * MIN_ASSUMED_SPREAD) ** 2)
    repeats = pd.DataFrame({"speed": speed, "variance": row_variance, "dof": (count - 1).where(count > 1, np.inf)})
    _check_repeats(table, repeats.assign(group=groups).dropna(), side, max(drift, DRIFT))

    terms = {
        "row_count": 1,
        "sample_count": count,
        "total": count * speed,
        "squares": count * speed**2 + ((count - 1) * stddev**2).fillna(0),
        "rounded": is_rounded,
        "failed": (table["error"].fillna("") != "").astype(bool) | speed.isna(),
        "busy": table["busy"].fillna(False).astype(bool) if "busy" in table else False,
    }
    sums = pd.DataFrame(terms).groupby(groups).sum()
    count = sums["sample_count"]
    mean = sums["total"] / count
    sample_variance = ((sums["squares"] / mean**2 - count).clip(lower=0) / (count - 1)).where(count > 1)
    if not spread and (has_spread or sample_variance.notna().any()):
        spread = float(np.fmax(MIN_ASSUMED_SPREAD, np.sqrt(sample_variance.mean())))
    variance = (sample_variance / count).fillna((spread or np.nan) ** 2)
    statistics = {
        "speed": mean,
        "variance": variance + (sums["rounded"] > 0) * _ROUNDING_VARIANCE / mean**2,
        "dof": (count - 1).where(count > 1, np.inf),
        "assumed_spread": pd.Series(spread, count.index, float).where(count == 1),
        "row_count": sums["row_count"],
        "failed": sums["failed"] > 0,
        "busy": sums["busy"] > 0,
    }
    return table.iloc[np.unique(groups, return_index=True)[1]], pd.DataFrame(statistics)


def _check_repeats(table: pd.DataFrame, repeats: pd.DataFrame, side: str, drift: float) -> None:
    """Reject rows with equal settings whose speeds cannot be repeats: a setting that is not printed differs."""
    repeats = repeats[repeats["group"].duplicated(keep=False)]
    if repeats.empty:
        return
    speeds = repeats.groupby("group")["speed"]
    slowest = repeats.loc[speeds.idxmin()]
    fastest = repeats.loc[speeds.idxmax()]
    comparison_count = (speeds.size() * (speeds.size() - 1)).sum()
    variances = np.array([slowest["variance"], fastest["variance"]])
    dofs = np.array([slowest["dof"], fastest["dof"]])
    margin = compute_margin(variances, dofs, drift, _DUPLICATE_ALPHA / comparison_count)
    low = slowest["speed"].to_numpy()
    high = fastest["speed"].to_numpy()
    for index in np.flatnonzero((np.log(high / low) > margin) | _detect_steps(repeats, drift))[:1]:
        work = describe_work(table.loc[slowest.index[index]].to_dict())
        raise InputError(
            f"{side} has {speeds.size().iloc[index]} {work} rows with equal settings, at {low[index]:.2f} to "
            f"{high[index]:.2f} tokens/s, which is too far apart for repeats of one run; {DUPLICATES_HINT}"
        )


def _detect_steps(repeats: pd.DataFrame, drift: float) -> NDArray[np.bool_]:
    """For each group, whether its later rows differ significantly from its earlier rows, at any split point."""
    terms = pd.DataFrame(
        {
            "count": 1,
            "log_speed": np.log(repeats["speed"]),
            "variance": repeats["variance"],
            "dof": repeats["dof"].clip(upper=1e6),
        }
    )
    groups = terms.groupby(repeats["group"])
    has_later_rows = repeats["group"].duplicated(keep="last").to_numpy()
    earlier = groups.cumsum().to_numpy(float)[has_later_rows]
    later = groups.transform("sum").to_numpy(float)[has_later_rows] - earlier
    counts, log_sums, variance_sums, dofs = np.array([earlier, later]).transpose(2, 0, 1)
    variances = variance_sums / counts**2
    mean_drift = drift * np.sqrt((1 / counts).mean(axis=0))
    # Drift that is independent between runs averages out. Slow drift does not, so a step must also get a verdict.
    margins = np.maximum(
        compute_margin(variances, dofs, mean_drift, _DUPLICATE_ALPHA / counts.size),
        compute_margin(variances, dofs, drift, ALPHA),
    )
    is_step = pd.Series(abs(np.subtract(*log_sums / counts)) > margins)
    return is_step.groupby(repeats["group"].to_numpy()[has_later_rows]).any().to_numpy()


def compute_margin(variances: Floats, dofs: Floats, drift: float | Floats, alpha: float) -> Any:
    """Welch's one-sided margin for a sum of independent terms, which lie along axis 0, and of drift."""
    variance = variances.sum(axis=0) + drift**2
    dof = variance**2 / np.maximum((variances**2 / dofs).sum(axis=0), 1e-300)
    return np.minimum(stdtrit(np.clip(dof, 1, 1e6), 1 - alpha) * np.sqrt(variance), 100)


class GroupShift(NamedTuple):
    indices: Indices  # the pairs that follow the group's shift
    log_ratio: float
    description: str


@dataclass
class PairedSpeeds:
    """Each array has a row for each side and a column for each pair."""

    row_indices: Indices
    speeds: Floats
    variances: Floats
    dofs: Floats
    drift: float

    def __post_init__(self) -> None:
        self.log_ratios = np.log(self.speeds[1] / self.speeds[0])

    def compute_ratio_bounds(self, is_tested: NDArray[np.bool_]) -> Floats:
        """Lower and upper bounds, Bonferroni-corrected so that those of all pairs in `is_tested` hold together."""
        alpha = ALPHA / max(1, np.isfinite(self.variances.sum(axis=0))[is_tested].sum())
        margins = compute_margin(self.variances, self.dofs, self.drift, alpha)
        factors = np.exp([-margins, margins])
        is_noisy = self.variances.max(axis=0) > _MAX_LOG_SCALE_ERROR**2
        return np.asarray(np.exp(self.log_ratios) * np.where(is_noisy, self._compute_fieller_factors(alpha), factors))

    def _compute_fieller_factors(self, alpha: float) -> Floats:
        """Fieller's bounds over the ratio: the roots of (1 - x)² = t² (after + x² before + x drift²)."""
        before, after = self.variances
        null_variances = self.variances * np.exp([-self.log_ratios, self.log_ratios])
        with np.errstate(divide="ignore", invalid="ignore"):
            margins = compute_margin(null_variances, self.dofs, self.drift, alpha)
            t_squared = margins**2 / (null_variances.sum(axis=0) + self.drift**2)
            quadratic = np.maximum(1 - t_squared * before, 0)
            constant = np.maximum(1 - t_squared * after, 0)
            linear = 1 + t_squared * self.drift**2 / 2
            root = linear + np.sqrt(linear**2 - quadratic * constant)
            return np.array([constant / root, root / quadratic])

    def find_group_shifts(self, settings: pd.DataFrame) -> Iterator[GroupShift]:
        """Test the mean log ratio of groups of pairs. `settings` has the pairs to test, under their indices."""
        candidates = [
            (self._score_group(indices, alpha), indices, alpha, columns)
            for indices, alpha, columns in _list_groups(settings)
        ]
        is_explained = np.zeros(len(self.log_ratios), bool)
        # The most significant group first: slower decode rows must not make the prefill rows slower too.
        for score, indices, alpha, columns in sorted(candidates, key=lambda candidate: -candidate[0]):
            remaining = indices[~is_explained[indices]]
            if score > 1 and len(remaining) > 1 and self._score_group(remaining, alpha) > 1:
                is_explained[remaining] = True
                shift = float(self.log_ratios[remaining].mean())
                values = f" ({label(settings.loc[indices[0]].to_dict(), columns)})" if columns else ""
                description = f"{len(remaining)} rows{values} move together, by a mean ratio of {np.exp(shift):.2f}"
                yield GroupShift(remaining[self.log_ratios[remaining] / shift > 0.5], shift, description)

    def _score_group(self, indices: Indices, alpha: float) -> float:
        """The size of the mean log ratio over its margin: above 1 is significant."""
        # A baseline that several pairs share is one measurement, with a larger weight.
        _, first, uses = np.unique(self.row_indices[:, indices], return_index=True, return_counts=True)
        variances = self.variances[:, indices].ravel()[first] * (uses / len(indices)) ** 2
        margin = compute_margin(variances, self.dofs[:, indices].ravel()[first], self.drift, alpha)
        return float(abs(self.log_ratios[indices].mean()) / max(margin, 1e-12))


def _list_groups(settings: pd.DataFrame) -> Iterator[tuple[Indices, float, list[str]]]:
    """All pairs, each phase, then each value of a setting, with each group's part of `ALPHA` and its columns."""
    names = [str(name) for name in settings if name != "phase" and settings[name].nunique(dropna=False) > 1]
    levels: list[list[list[str]]] = [
        [[]],
        [["phase"]],
        [[name] for name in names] + [["phase", name] for name in names],
    ]
    seen = set()
    for level, groupings in enumerate(levels, 1):
        groups = []
        for columns in groupings:
            for positions in settings.groupby(number_groups(settings, columns)).indices.values():
                indices = settings.index.to_numpy()[positions]
                if len(indices) > 1 and indices.tobytes() not in seen:
                    seen.add(indices.tobytes())
                    groups.append((indices, columns))
        yield from ((indices, ALPHA / 2**level / len(groups), columns) for indices, columns in groups)
