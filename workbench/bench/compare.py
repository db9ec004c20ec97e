"""Is one set of results faster than another, or is that noise?"""

import logging
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from workbench.bench.history import History, Mask
from workbench.bench.pairing import (
    BUILD_COLUMNS,
    SIDES,
    UNPAIRED,
    find_differing_columns,
    format_ignore_hint,
    get_file_names,
    get_stated_columns,
    number_groups,
    pair_rows,
    select_keys,
)
from workbench.bench.read import Results, read_sides
from workbench.bench.significance import DRIFT, Floats, Indices, PairedSpeeds, pool_duplicates
from workbench.bench.table import PROVENANCE, WORK, tidy, varying
from workbench.bench.trial import as_list, positive
from workbench.engine.settings import one_of
from workbench.errors import InputError
from workbench.formats.header import printable

log = logging.getLogger(__name__)

DUPLICATE_MODES = ("pool", "first", "last", "ordered")


def compare(
    before: Results,
    after: Results,
    *,
    ignore: str | Iterable[str] = (),
    drift: float = DRIFT,
    spread: float | None = None,
    duplicates: str = "pool",
) -> pd.DataFrame:
    """Pair the rows whose work and settings are equal, and give each pair's ratio, `after` over `before`.

    `verdict` is "faster", "slower" or "cannot tell". `fails_gate` marks a row that measured slower, newly fails or
    is missing. The intervals hold for all rows together 95 times in 100. They allow for `drift`, the relative
    standard deviation of a ratio that comes from the machine changing between two runs, which no run's own samples
    show. `spread` is the relative standard deviation to assume for rows that state none. `ignore` names settings
    that may differ within a pair. Rows of one side with equal settings are pooled as repeats, unless `duplicates`
    is "first" or "last", which keep one, or "ordered", which pairs them in order. If `before` is a history of
    builds, the new rows of `after` are compared with its latest build.
    """
    one_of("duplicates", duplicates, DUPLICATE_MODES)
    drift = positive("drift", drift) if drift else 0
    spread = spread and positive("spread", spread)
    tables = [tidy(table).reset_index(drop=True) for table in read_sides(before, after)]
    ignored = set(as_list("ignore", ignore) if ignore else ())
    if unknown := ignored.difference(*tables):
        raise InputError(f"ignore names {min(unknown)!r}, which is a column of neither table")
    if any(table.empty for table in tables):
        raise InputError("there is nothing to compare: one side has no rows")

    is_history = duplicates == "pool" and ignored.isdisjoint(BUILD_COLUMNS)
    if is_history:
        history = History(*tables)
        tables = history.label_unknown_builds()
        if tables is not history.sides and len(new_rows := history.get_new_rows()):
            # Appended runs that cannot be repeats may differ in an unstated setting, not in their build: reject them.
            pool_duplicates(new_rows, get_stated_columns(new_rows), "after", drift, spread)
    history = History(*tables)
    tables = _strip_model_directories(history)
    if is_history and "host" not in ignored and history.has_host_per_job():
        # Each job has its own host name, so earlier jobs of one build are repeats.
        tables = [table.drop(columns="host", errors="ignore") for table in tables]
    history = History(*tables)
    keys = select_keys(tables[0], tables[1], history.get_new_builds(), ignored)
    if is_history and len(current := history.drop_stale_copies(keys, ignored)) < len(tables[1]):
        tables[1] = current
        history = History(*tables)
        keys = select_keys(tables[0], tables[1], history.get_new_builds(), ignored)
    if differing := find_differing_columns(tables[0], tables[1], keys):
        raise InputError(f"no row has a matching one on the other side: {_describe_mismatch(differing)}")
    varying_builds = [[name for name in varying(table, given=keys) if name in BUILD_COLUMNS] for table in tables]
    if is_history:
        tables = history.trim_sides(keys, ignored)
    tables = [_select_duplicates(table, keys, duplicates) for table in tables]
    keys += ["occurrence"] * (duplicates == "ordered")
    pooled = [
        pool_duplicates(table, get_stated_columns(table), side, drift, spread)
        for table, side in zip(tables, SIDES, strict=True)
    ]
    tables = [table for table, _ in pooled]
    rows = pd.concat(tables, ignore_index=True)
    indices = pair_rows(rows, len(tables[0]), keys, ignored).T
    _warn_about_unpaired(rows, indices, keys)
    if is_history:
        dropped = len(tables[0]) + np.flatnonzero(history.find_dropped_tests(tables[1].index, keys, ignored))
        missing = np.unique(indices[0][np.isin(indices[1], dropped) & (indices[0] != UNPAIRED)])
        indices = np.hstack([indices, [missing, np.full_like(missing, UNPAIRED)]])
    is_paired = (indices != UNPAIRED).all(axis=0)
    is_copy = is_paired.copy()
    is_copy[is_paired] = history.find_copies(tables[1].index[indices[1][is_paired] - len(tables[0])])
    has_only_copies = (is_copy == is_paired).all()
    if has_only_copies and is_paired.any():
        log.warning("no new measurement was compared: every paired row of after is a copy of a row of before")

    statistics = pd.concat([side_statistics for _, side_statistics in pooled], ignore_index=True)
    sides = [statistics.reindex(side_indices).reset_index(drop=True) for side_indices in indices]
    # The one build that remains of a history is still named, as the user did not choose it.
    side_columns = [varying(table, given=keys) + names for table, names in zip(tables, varying_builds, strict=True)]
    settings = _collect_settings(rows, side_columns, indices, keys)
    is_skipped = is_copy & ~has_only_copies
    outcome = _judge_pairs(sides, indices, settings, drift, ~is_skipped)
    default_notes = np.where(
        is_skipped,
        "not measured again: a copy of the row in before",
        _describe_one_sided(tables, ignored),
    )
    outcome["note"] = outcome["note"].mask(outcome["note"] == "", default_notes)
    if has_only_copies:  # whatever kept a new build from being paired, copies must not pass the gate for it
        is_unchecked = np.isin(indices[1], len(tables[0]) + np.flatnonzero(history.find_new_builds(tables[1].index)))
        outcome.loc[is_unchecked, ["note", "fails_gate"]] = "only in after: this build has no baseline", True
    return pd.concat([settings, outcome], axis=1)


def _strip_model_directories(history: History) -> list[pd.DataFrame]:
    """A model's directory differs between machines, so it is kept only if it distinguishes two files of a build."""

    def strip_directories(table: pd.DataFrame) -> pd.DataFrame:
        return table.assign(model_filename=get_file_names(table["model_filename"]))

    tables = history.sides
    if any("model_filename" not in table for table in tables):
        return tables
    # Jobs that repeat a build give one file several directories, so only the new job's rows are decisive.
    for table in [history.get_new_rows()] if history.is_new_job() else tables:
        columns = [name for name in (*BUILD_COLUMNS, "model_filename") if name in table]
        if number_groups(strip_directories(table), columns).max() < number_groups(table, columns).max():
            return tables
    return [strip_directories(table) for table in tables]


def _select_duplicates(table: pd.DataFrame, keys: Sequence[str], duplicates: str) -> pd.DataFrame:
    groups = table.groupby(number_groups(table, keys))
    if duplicates == "ordered":
        return table.assign(occurrence=groups.cumcount() + 1)
    if duplicates == "pool":
        return table
    return groups.head(1) if duplicates == "first" else groups.tail(1)


def _describe_mismatch(differing: Sequence[str]) -> str:
    return f"they differ in {printable(', '.join(differing))}; if that is meant, {format_ignore_hint(differing)}"


def _warn_about_unpaired(rows: pd.DataFrame, indices: Indices, keys: Sequence[str]) -> None:
    """Name the option that pairs the remaining rows."""
    only_before = rows.iloc[indices[0][indices[1] == UNPAIRED]]
    only_after = rows.iloc[indices[1][indices[0] == UNPAIRED]]
    if len(only_before) and len(only_after):
        differing = find_differing_columns(only_before, only_after, keys)
        differing = differing or varying(pd.concat([only_before, only_after]), given=keys)
        log.warning(
            "%d rows of before and %d of after are unpaired: %s",
            len(only_before),
            len(only_after),
            _describe_mismatch(differing),
        )
    elif len(only_after):
        # Markdown omits default settings, so one that only some rows of `after` state is not among the keys.
        after = rows.iloc[indices[1][indices[1] != UNPAIRED]]
        groups = number_groups(rows, [*keys, *(name for name in varying(after, keys) if name not in PROVENANCE)])
        if np.isin(groups[only_after.index], groups[indices[0][indices[0] != UNPAIRED]]).any():
            log.warning(
                "%d rows of after are unpaired, although before has their settings; "
                "give --duplicates last to compare the last row of each side",
                len(only_after),
            )


def _collect_settings(
    rows: pd.DataFrame, side_columns: Sequence[Sequence[str]], indices: Indices, keys: Sequence[str]
) -> pd.DataFrame:
    """The columns that distinguish the pairs. One that may differ within a pair appears once for each side."""
    common = rows.iloc[np.where(indices[0] == UNPAIRED, indices[1], indices[0])].reset_index(drop=True)
    names = [*WORK, *varying(common[list(keys)]), *["depth_fill"] * bool(common["depth"].any())]
    settings: pd.DataFrame = common[[name for name in dict.fromkeys(names) if name in keys]]
    for side, columns, side_indices in zip(SIDES, side_columns, indices, strict=True):
        for name in columns:
            settings = settings.assign(**{f"{side} {name}": rows[name].reindex(side_indices).array})
    return settings


def _judge_pairs(
    sides: Sequence[pd.DataFrame], indices: Indices, settings: pd.DataFrame, drift: float, is_tested: Mask
) -> pd.DataFrame:
    def stack(name: str) -> Floats:
        return np.array([side[name].astype(float) for side in sides])

    speeds = stack("speed")
    paired = PairedSpeeds(indices, speeds, stack("variance"), stack("dof"), drift)
    ratio_low, ratio_high = paired.compute_ratio_bounds(is_tested)
    direction = (ratio_low > 1).astype(float) - (ratio_high < 1)
    busy = stack("busy") == 1
    failed = stack("failed") == 1
    # Other processes or a crash may be the whole cause of a difference, so these rows get no verdict.
    is_reliable = ~(busy | failed).any(axis=0)

    group_notes = np.full(len(settings), "", object)
    is_undecided = is_tested & np.isfinite(ratio_low) & (direction == 0)
    for selected in (is_undecided & is_reliable, is_undecided & ~is_reliable):
        for shift in paired.find_group_shifts(settings[selected]):
            direction[shift.indices] = np.sign(shift.log_ratio)
            group_notes[shift.indices] = shift.description

    has_lost_speed = np.isfinite(speeds[0]) & np.isnan(speeds[1])
    newly_fails = (indices[0] != UNPAIRED) & failed[1] & (~failed[0] | has_lost_speed)
    busy_sides = np.select([busy.all(axis=0), busy[0]], ["before and after", "before"], "after")
    assumed_spread = np.fmax(*stack("assumed_spread"))
    row_counts = stack("row_count")
    notes: list[tuple[Any, Any]] = [
        (indices[1] == UNPAIRED, "only in before"),
        (indices[0] == UNPAIRED, "only in after"),
        (newly_fails, "failed after"),
        (failed[0], "failed before"),
        (busy.any(axis=0), [f"busy {side}: other processes were using the CPU; measure again" for side in busy_sides]),
        (np.isnan(ratio_low), "no spread: repeat the runs, or give one to assume"),
        (group_notes != "", group_notes),
        (assumed_spread > 0, [f"assumed a spread of {spread:.0%}" for spread in assumed_spread]),
        ((row_counts > 1).any(axis=0), [f"pooled {a:.0f} rows before and {b:.0f} after" for a, b in row_counts.T]),
    ]
    ratio = speeds[1] / speeds[0]
    is_faster = direction > 0
    is_slower = direction < 0
    outcome = {
        "before": speeds[0],
        "after": speeds[1],
        "ratio": ratio,
        "ratio_low": ratio_low,
        "ratio_high": ratio_high,
        "verdict": np.select([is_reliable & is_faster, is_reliable & is_slower], ["faster", "slower"], "cannot tell"),
        "note": np.select([mask for mask, _ in notes], [text for _, text in notes], ""),
        "fails_gate": is_slower | newly_fails | (indices[1] == UNPAIRED),
    }
    return pd.DataFrame(outcome)


def _describe_one_sided(tables: Sequence[pd.DataFrame], ignored: set[str]) -> str:
    before, after = (get_stated_columns(table) for table in tables)
    excluded = {*PROVENANCE, *ignored, *set(before).intersection(after)}
    names = [name for name in before + after if name not in excluded]
    return f"only one side states {', '.join(names[:4])}{'...' * (len(names) > 4)}" if names else ""
