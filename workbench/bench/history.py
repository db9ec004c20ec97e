"""Reduce results that accumulate over builds to the rows that a comparison needs.

A row of `after` that repeats a row of `before` value for value is a copy, not a second measurement. Pooled or
counted as a test, copies would hide a regression in the few rows that are new.
"""

import re
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from workbench.bench.pairing import BUILD_COLUMNS, JOB_COLUMNS, get_file_names, get_stated_columns, number_groups
from workbench.bench.table import PROVENANCE

type Mask = NDArray[np.bool_]
type Codes = NDArray[np.int64]

_MACHINE_COLUMNS = [name for name in PROVENANCE if name not in (*BUILD_COLUMNS, *JOB_COLUMNS)]
# llama-bench prints "3c585b3 (9222)". A sweep has "9222 (3c585b3)" or "1.0.0 (build 9222, commit 3c585b3)" from
# --version. A commit hash may be all digits too, but has at least seven.
_BUILD_NUMBER = r"(?:^|\((?:build )?)(\d{1,6})(?: \(|, commit |\)$)"
_UNKNOWN_BUILD = r"\bunknown\b|^\s*\(0\)"  # built without Git metadata
_RUN_SUFFIX = ", run "


class History:
    """The rows of both sides, those of `before` first."""

    def __init__(self, before: pd.DataFrame, after: pd.DataFrame) -> None:
        self.sides = [before, after]
        self.rows = pd.concat(self.sides, ignore_index=True)
        self.is_before = np.arange(len(self.rows)) < len(before)
        self.builds = self._number_groups(BUILD_COLUMNS)
        measurements = self._number_groups([*get_stated_columns(self.rows), "time", "tokens_per_second", "stddev"])
        occurrences = self.rows.groupby([measurements, self.is_before]).cumcount().to_numpy()
        # Equal for a row of `before` and its copy, and for no other two rows.
        self.measurement_ids = measurements * len(self.rows) + occurrences
        self.is_copy = ~self.is_before & np.isin(self.measurement_ids, self.measurement_ids[self.is_before])
        self.is_new = ~self.is_before & ~self.is_copy
        self.ranks, self.is_ordered = _rank_builds(self.rows, self.builds, self.is_before, self.is_new)

    def label_unknown_builds(self) -> list[pd.DataFrame]:
        """Both sides, with each run of an unknown build as a build of its own, such as "unknown (0), run 3".

        The sides are unchanged unless `before` is a history: `after` copies from it, or is one run against several.
        """
        names = self.rows["build"]
        if names[self.is_before].isna().any() and names[self.is_before].notna().any():
            names = names.fillna("unknown")  # a run that crashes does not print the Markdown's build line
        is_unknown = names.str.contains(_UNKNOWN_BUILD, na=False).to_numpy(bool)
        if "build_id" in self.rows:
            is_unknown = is_unknown & self.rows["build_id"].isna().to_numpy()
        if not is_unknown.any():
            return self.sides
        tests = self.rows[[name for name in get_stated_columns(self.rows) if name not in JOB_COLUMNS]]
        if "model_filename" in self.rows:
            paths = self.rows["model_filename"]
            has_stable_paths = paths[self.is_new].isin(paths[self.is_before]).all()
            tests = tests.assign(model_filename=paths if has_stable_paths else get_file_names(paths))
        test_ids = number_groups(tests, get_stated_columns(tests))
        runs = np.zeros(len(self.rows), np.int64)
        runs[is_unknown & self.is_before] = _number_runs(test_ids[is_unknown & self.is_before])
        last_run = runs.max()
        is_copy = self.is_copy
        is_last_run = is_unknown & (runs == last_run)
        if not np.isin(self.measurement_ids[is_last_run], self.measurement_ids[is_copy]).all():
            is_copy = is_copy & self.rows["time"].notna().to_numpy()  # rounded speeds alone may be equal by chance
        is_new = is_unknown & ~self.is_before & ~is_copy
        runs[is_new] = last_run + _number_runs(test_ids[is_new])
        new_run_count = runs.max() - last_run
        if not (is_copy.any() or (last_run > 1 and new_run_count <= 1)):
            return self.sides
        runs[is_copy] = pd.Series(runs).groupby(self.measurement_ids).transform("max").to_numpy()[is_copy]
        builds = names.mask(is_unknown, names + _RUN_SUFFIX + runs.astype(str))
        masks = (self.is_before, ~self.is_before)
        return [side.assign(build=builds[mask].array) for side, mask in zip(self.sides, masks, strict=True)]

    def get_new_rows(self) -> pd.DataFrame:
        return self.sides[1][self.is_new[~self.is_before]]

    def get_new_builds(self) -> pd.DataFrame:
        """`after`, without its copies if all its other rows are from builds or jobs that `before` does not have."""
        has_known_build = _is_any(self.builds, self.is_before)[self.is_new].any()
        if self.is_new.any() and (not has_known_build or self.is_new_job()):
            return self.get_new_rows()
        return self.sides[1]

    def is_new_job(self) -> bool:
        """Whether rows were appended, all from a job's own host, or all for known model files in new directories."""
        if self._has_only_new_values("model_filename"):
            names = get_file_names(self.rows["model_filename"])
            if names[self.is_new].isin(names[self.is_before]).all():
                return True
        return self.has_host_per_job()

    def has_host_per_job(self) -> bool:
        """Whether the new rows have one new host, and so had each of several earlier builds: not an added machine."""
        if not self._has_only_new_values("host") or self.rows["host"][self.is_new].nunique() != 1:
            return False
        builds = pd.Series(self.builds)[self.is_before]
        return bool(builds.nunique() > 1 and builds.groupby(self.rows["host"]).nunique().max() == 1)

    def _has_only_new_values(self, column: str) -> bool:
        """Whether rows were appended to copies, and none has a value of `column` that `before` has."""
        if column not in self.rows or not (self.is_copy.any() and self.is_new.any()):
            return False
        values = self.rows[column]
        return not values[self.is_new].isin(values[self.is_before]).any()

    def find_copies(self, labels: pd.Index) -> Mask:
        """For each index label of `after`, whether its row is a copy."""
        return labels.isin(self.sides[1].index[self.is_copy[~self.is_before]])

    def find_new_builds(self, labels: pd.Index) -> Mask:
        """For each index label of `after`, whether its row is from a build that `before` does not have."""
        is_new_build = ~_is_any(self.builds, self.is_before) & self.rows["build"].notna().to_numpy()
        return labels.isin(self.sides[1].index[is_new_build[~self.is_before]])

    def find_dropped_tests(self, labels: pd.Index, keys: Sequence[str], ignored: Collection[str]) -> Mask:
        """For each index label of `after`, whether a later new build repeated the row's run, but not its test."""
        series = self._number_groups(self._list_series_columns(keys, ignored))
        machine_builds = self._number_groups([*_MACHINE_COLUMNS, *BUILD_COLUMNS])
        ranks = pd.Series(self.ranks).where(self.is_new)
        test_ranks = ranks.groupby(series).transform("max").where(self.is_new)
        run_ranks = test_ranks.groupby(machine_builds).transform("max")
        has_new_build = _is_any(series, self.is_new & ~_is_any(self.builds, self.is_before))
        is_dropped = (test_ranks < run_ranks).to_numpy() & _is_any(machine_builds, self.is_new & has_new_build)
        return labels.isin(self.sides[1].index[is_dropped[~self.is_before]])

    def drop_stale_copies(self, keys: Sequence[str], ignored: Collection[str]) -> pd.DataFrame:
        """`after`, without the copies from a machine where a new build's run matches no earlier configuration.

        The build may have fallen back to the CPU or changed a default, and copies paired with themselves would hide
        that. A run on a CPU or GPU that `before` does not name is from an additional machine, and replaces nothing.
        """
        series = self._number_groups(self._list_series_columns(keys, ignored))
        is_matched = self.is_new & _is_any(series, self.is_before)
        cpus = self._number_cpus()
        cpu_builds = number_groups(pd.DataFrame({"cpu": cpus, "build": self.builds}), ["cpu", "build"])
        is_unmatched = self.is_new & ~_is_any(cpu_builds, self.is_before)
        is_unmatched &= ~_is_any(self._number_groups(_MACHINE_COLUMNS), is_matched)
        if "gpu_info" in self.rows:
            gpus = self.rows["gpu_info"].fillna("").astype(str)
            known_models = _parse_gpu_models(", ".join(gpus[self.is_before].unique()))
            known_gpus = [text for text in gpus.unique() if _parse_gpu_models(text) <= known_models]
            is_unmatched &= gpus.isin(known_gpus).to_numpy()
        is_stale = self.is_copy & _is_any(cpus, is_unmatched)
        return self.sides[1][~is_stale[~self.is_before]]

    def trim_sides(self, keys: Sequence[str], ignored: Collection[str]) -> list[pd.DataFrame]:
        """Both sides, without copies that new rows follow and without builds that a later one supersedes."""
        is_before, is_copy, is_new = self.is_before, self.is_copy, self.is_new
        columns = self._list_series_columns(keys, ignored)
        series = self._number_groups(columns)  # the rows of one configuration, over all builds
        series_builds = self._number_groups([*columns, *BUILD_COLUMNS])
        is_shared_build = _is_any(series_builds, is_before) & _is_any(series_builds, ~is_before)
        # A failed build has no speed to compare with, so it is the baseline only for a repeat or another failure.
        has_speed = (self.rows["tokens_per_second"] > 0).to_numpy()
        needs_speed = _is_any(series, is_new) & ~_is_any(series, is_new & (is_shared_build | ~has_speed))
        is_candidate = _is_any(series_builds, has_speed) | ~(needs_speed & _is_any(series, is_before & has_speed))
        is_latest = self._is_latest(series, is_candidate) & is_candidate
        is_extended = _is_any(series, is_copy) & _is_any(series, is_new)
        has_new_build = _is_any(series, is_new & ~is_shared_build)
        has_old_builds = _is_any(series, is_before & ~is_latest)

        # llama-bench prints no row for a test that crashes, so a copy must not stand in for it.
        is_machine_latest = self._is_latest(self._number_groups(_MACHINE_COLUMNS))
        machine_builds = self._number_groups([*_MACHINE_COLUMNS, *BUILD_COLUMNS])
        was_rerun = _is_any(machine_builds, is_copy & has_new_build & is_machine_latest)
        is_dropped = is_copy & np.where(
            is_extended, has_old_builds | _is_any(series_builds, is_new), was_rerun | (~is_latest & is_new.any())
        )

        # Several builds against several others may stand for several machines, so pairing decides those.
        after_builds = pd.Series(self.builds).where(~is_before).groupby(self._number_groups(keys))
        has_single_build = after_builds.transform("nunique").to_numpy() < 2
        has_baseline = _is_any(series, is_shared_build) | (self.is_ordered & has_single_build)
        is_unused = ~is_latest | (is_extended & ~has_new_build)
        # A configuration that the history itself stopped measuring is not missing from `after`.
        is_retired = _is_any(machine_builds, is_before & ~is_latest) | self._lacks_later_column(columns)
        is_retired |= self._is_replaced(series, has_old_builds)
        is_unused |= is_retired & ~_is_any(series, ~is_before)
        is_dropped |= is_before & has_baseline & is_unused & ~_is_any(series_builds, ~is_before & ~is_dropped)

        before = self.sides[0][~is_dropped[is_before]]
        if has_old_builds.any():
            before = before.iloc[np.argsort(self.ranks[is_before & ~is_dropped], kind="stable")]
        return [before, self.sides[1][~is_dropped[~is_before]]]

    def _list_series_columns(self, keys: Sequence[str], ignored: Collection[str]) -> list[str]:
        return [name for name in dict.fromkeys([*keys, *_MACHINE_COLUMNS, *ignored]) if name in self.rows]

    def _is_replaced(self, series: Codes, has_old_builds: Mask) -> Mask:
        """Whether the history shows that the series of `after` run instead of the row's series, not beside it."""
        cpus = self._number_cpus()
        is_baseline = self.is_before & _is_any(series, ~self.is_before)
        first_ranks = pd.Series(self.ranks).where(is_baseline).groupby(cpus).transform("min").to_numpy()
        is_one_off = ~has_old_builds & ~self._is_latest(cpus)
        is_replaced = ((self.ranks < first_ranks) | is_one_off) & _is_any(cpus, has_old_builds)
        # In a pool of CI runners, each build runs on one CPU model of several.
        cpu_counts = pd.Series(cpus[self.is_before]).groupby(self.builds[self.is_before]).nunique()
        has_known_cpu = _is_any(cpus, self.is_before)[~self.is_before].any()
        is_runner_pool = has_old_builds.any() and has_known_cpu and cpu_counts.max() == 1
        return np.asarray(is_replaced | (is_runner_pool & ~_is_any(cpus, ~self.is_before)))

    def _number_groups(self, columns: Sequence[str]) -> Codes:
        return number_groups(self.rows, [name for name in columns if name in self.rows])

    def _number_cpus(self) -> Codes:
        """Equal for rows from one CPU. llama-bench lists the build's BLAS library before it, as in "MKL, AMD EPYC"."""
        cpus = self.rows.filter(["cpu_info", "n_cpus"])
        if "cpu_info" in cpus:
            cpus = cpus.assign(cpu_info=cpus["cpu_info"].astype("string").str.replace(r"^.*, ", "", regex=True))
        return number_groups(cpus, cpus.columns)

    def _is_latest(self, groups: Codes, is_candidate: Mask | bool = True) -> Mask:
        """Whether no candidate row of `before` in the row's group has a later build."""
        ranks = pd.Series(np.where(self.is_before & is_candidate, self.ranks, -1))
        return np.asarray(self.ranks >= ranks.groupby(groups).transform("max"))

    def _lacks_later_column(self, columns: Sequence[str]) -> Mask:
        """Whether a later build has the row's values, and also states a field that the row's build did not have."""
        is_stated = self.rows[list(columns)].notna()
        patterns = number_groups(is_stated, columns)
        result = np.zeros(len(self.rows), bool)
        for pattern, index in enumerate(np.unique(patterns, return_index=True)[1]):
            groups = self._number_groups([name for name in columns if is_stated[name].iloc[index]])
            result |= (patterns == pattern) & ~self._is_latest(groups, patterns != pattern)
        return result


def _is_any(groups: Codes, mask: Mask) -> Mask:
    """For each row, whether `mask` is true for any row of its group."""
    return np.bincount(groups, mask)[groups] > 0


def _number_runs(test_ids: Codes) -> Codes:
    """Each row's run, counted from 1. A run ends before a test that it already has."""
    runs = np.zeros(len(test_ids), np.int64)
    last_runs: dict[int, int] = {}
    run = 1
    for index, test_id in enumerate(test_ids.tolist()):
        run += last_runs.get(test_id) == run
        runs[index] = last_runs[test_id] = run
    return runs


def _parse_gpu_models(gpu_info: str) -> set[str]:
    """The devices' names, without the driver's suffix such as " (RADV NAVI31)". llvmpipe runs on the CPU."""
    return set(re.sub(r" \([^()]*\)", "", gpu_info).split(", ")) - {"", "llvmpipe"}


def _parse_build_numbers(names: pd.Series) -> pd.Series:
    return pd.to_numeric(names.str.extract(_BUILD_NUMBER)[0]).astype(float)


def _rank_builds(rows: pd.DataFrame, builds: Codes, is_before: Mask, is_new: Mask) -> tuple[Codes, bool]:
    """The rank of each row's build among those of `before`, and whether numbers, times or numbered runs decide it."""
    before = rows[is_before].groupby(builds[is_before])
    names = before["build"].first()
    numbers = _parse_build_numbers(names)
    times = pd.to_datetime(before["time"].last(), errors="coerce", utc=True, format="ISO8601")
    positions = pd.Series(np.flatnonzero(is_before)).groupby(builds[is_before]).max()
    order = times if _is_total_order(times) else positions
    # Shallow clones all have build number 1, and our own engine has 0. Unless the builds are numbered consecutively,
    # that does not make the one that ran last older than the others.
    if _is_total_order(numbers) and (numbers.iloc[order.argmax()] > 1 or numbers.max() <= len(numbers)):
        # After a switch to a fork or branch with lower numbers, the builds with higher ones are the earlier ones.
        new_number = _parse_build_numbers(rows["build"][is_new].drop_duplicates()).max()
        is_superseded = (numbers > new_number) & (numbers.iloc[order.argmax()] <= new_number)
        order = numbers.mask(is_superseded, numbers - numbers.max())
    ranks = np.arange(builds.max() + 1)  # builds that only `after` has rank above the others
    ranks[: len(order)] = order.rank().to_numpy(np.int64) - 1
    return ranks[builds], order is not positions or bool(names.str.contains(_RUN_SUFFIX, na=False).all())


def _is_total_order(values: pd.Series) -> bool:
    return bool(values.notna().all() and values.is_unique)
