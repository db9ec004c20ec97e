"""Decide which rows of two results tables are compared with each other."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import PureWindowsPath
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from workbench.bench.table import PROVENANCE, RESULTS, label, varying
from workbench.errors import InputError
from workbench.formats.header import printable

SIDES = ("before", "after")
UNPAIRED = -1
DUPLICATES_HINT = (
    "give --duplicates first or last to keep one row of each side, or --duplicates ordered to pair them in order "
    "(in Python, duplicates=)"
)
BUILD_COLUMNS = ("build", "build_id")
JOB_COLUMNS = ("host", "model_filename", "model_id", "source")  # may change with every CI job
_DEVICE_COLUMNS = ("engine", "backend", "gpu_info")
_TARGET_COLUMNS = frozenset(["engine", "gpu_info", "cpu_info", "cpu_isa"])


def get_stated_columns(table: pd.DataFrame) -> list[str]:
    """The work, settings and provenance for which at least one row has a value."""
    return [str(name) for name in table if name not in RESULTS and table[name].notna().any()]


def get_file_names(paths: pd.Series) -> pd.Series:
    names = {path: PureWindowsPath(str(path)).name for path in paths.dropna().unique()}
    return paths.map(names).astype("string")


def select_keys(
    before: pd.DataFrame, after: pd.DataFrame, new_builds: pd.DataFrame, ignored: Collection[str]
) -> list[str]:
    """The columns that must be equal within a pair.

    `new_builds` is the part of `after` that was appended to a history. Only it shows which fields are still printed,
    and which names outlast a job. A setting that only some rows of one build state is omitted at its default, as in
    Markdown, so it remains a key even if no row of `new_builds` states it.
    """
    retained = {*PROVENANCE, *_find_partly_stated_columns(before)}
    stated_after = {*get_stated_columns(new_builds), *retained.intersection(get_stated_columns(after))}
    common = [name for name in get_stated_columns(before) if name in stated_after and name not in ignored]
    overlapping = {
        name
        for name in common
        if not set(before[name].dropna()).isdisjoint((new_builds if name in JOB_COLUMNS else after)[name].dropna())
    }
    keys = [name for name in common if name not in PROVENANCE]
    if "model" in keys and "engine" in common and "engine" not in overlapping and {"size", "model_size"} & set(keys):
        keys.remove("model")  # engines name one file differently, but agree on its size
    # Provenance without a common value is what is being compared. With one, it identifies a row, as a setting does.
    keys += [name for name in _DEVICE_COLUMNS if name in overlapping]
    for name in PROVENANCE:
        is_candidate = name in overlapping and name not in (*keys, *BUILD_COLUMNS)
        # Host and file names change between CI jobs, so they are keys only where they distinguish a side's rows.
        given = [*keys, *ignored]
        if is_candidate and any(varying(table.filter([*given, name]), given) for table in (before, after)):
            keys.append(name)
    return keys


def _find_partly_stated_columns(table: pd.DataFrame) -> list[str]:
    """The columns that have a value in some, but not all, rows of one build."""
    is_stated = table.notna().groupby(number_groups(table, table.filter(BUILD_COLUMNS).columns))
    return list(table.columns[(is_stated.any() & ~is_stated.all()).any()])


def number_groups(table: pd.DataFrame, columns: Iterable[str]) -> NDArray[np.int64]:
    """A number for each row, equal for rows that are equal in `columns`, in order of first appearance."""
    numbers = np.zeros(len(table), np.int64)
    for name in columns:
        numbers = pd.factorize(numbers * (len(table) + 1) + pd.factorize(table[name])[0] + 1)[0]
    return numbers


def pair_rows(
    rows: pd.DataFrame, before_count: int, keys: Sequence[str], ignored: Collection[str]
) -> NDArray[np.int64]:
    """Index pairs into `rows`, whose first `before_count` are the baseline. `UNPAIRED` marks a missing partner.

    Rows of one side must be distinct, and a history of builds in ascending order. One row may be paired with many, but
    never many with many, so there are at most `len(rows)` pairs.
    """
    columns = [name for name in get_stated_columns(rows) if name not in keys]
    codes = {name: number_groups(rows, [name]).tolist() for name in columns}
    groups: dict[int, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for index, group in enumerate(number_groups(rows, keys).tolist()):
        groups[group][index >= before_count].append(index)
    pairs = []
    for sides in groups.values():
        differing = [name for name in columns if any(len({codes[name][i] for i in side}) > 1 for side in sides)]
        matches = _match_group(*sides, {name: codes[name] for name in differing}, ignored)
        if matches is None:
            raise InputError(_describe_ambiguity(rows, *sides, differing))
        paired = {index for match in matches for index in match}
        pairs += matches
        pairs += [(index, UNPAIRED) for index in sides[0] if index not in paired]
        pairs += [(UNPAIRED, index) for index in sides[1] if index not in paired]
    return np.array(sorted(pairs, key=lambda pair: (pair[0] == UNPAIRED, *pair)), np.int64)


def _match_group(
    before: list[int], after: list[int], codes: dict[str, list[int]], ignored: Collection[str]
) -> list[tuple[int, int]] | None:
    """Pair rows whose keys are equal and that differ, within a side, in the columns of `codes`. None if ambiguous."""
    required = [name for name in codes if name not in ignored]
    ignored_codes = [codes[name] for name in codes if name in ignored]
    if all(len({tuple(code[i] for code in ignored_codes) for i in side}) == len(side) for side in (before, after)):
        required = [name for name in required if name not in PROVENANCE]  # model_id just follows an ignored model
    is_provenance = set(required) <= set(PROVENANCE)
    has_single_baseline = len(before) == 1 and is_provenance
    # One row in place of several backends or files may mean that the others were lost.
    has_single_result = len(after) == 1 and (not required or (is_provenance and bool(set(required) & _TARGET_COLUMNS)))
    if not before or not after or has_single_baseline or has_single_result:
        return [(first, second) for first in before for second in after]
    latest = before[-1]

    # Exact matches first. The remaining rows may differ in the ignored columns, and then in the build too, provided
    # that another column identifies them.
    passes = [list(codes), required]
    if identifying := [name for name in codes if name not in BUILD_COLUMNS]:
        passes.append(identifying)
    matches: list[tuple[int, int]] = []
    for columns in passes:
        if matches and set(codes) <= set(BUILD_COLUMNS):  # builds were added to those that both sides have
            return matches + [(latest, index) for index in after]
        buckets: dict[tuple[int, ...], tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for side, indices in enumerate((before, after)):
            for index in indices:
                buckets[tuple(codes[name][index] for name in columns)][side].append(index)
        matches += [(first[0], second[0]) for first, second in buckets.values() if len(first) == len(second) == 1]
        paired = {index for match in matches for index in match}
        before = [index for index in before if index not in paired]
        after = [index for index in after if index not in paired]
    return matches or None


def _describe_ambiguity(rows: pd.DataFrame, before: list[int], after: list[int], differing: list[str]) -> str:
    values = []
    for side, indices in zip(SIDES, (before, after), strict=True):
        examples = [f"({label(rows.iloc[index].to_dict(), differing):.80})" for index in indices[:2]]
        values.append(f"{side} has {len(indices):,}: {', '.join(examples)}{', ...' * (len(indices) > 2)}")
    hint = DUPLICATES_HINT
    if min(len(before), len(after)) == 1:
        hint = f"to compare each with the single row, {format_ignore_hint(differing)}; otherwise {hint}"
    return (
        f"the pairing of the {describe_work(rows.iloc[before[0]].to_dict())} rows is ambiguous, as they differ only in "
        f"{printable(', '.join(differing))} and no value matches: {' and '.join(values)}; {hint}"
    )


def describe_work(row: Mapping[Any, Any]) -> str:
    """Such as "decode, n_gen=128, depth=4096"."""
    counts = [name for name in ("n_prompt", "n_gen", "depth") if pd.notna(row[name]) and row[name]]
    return label(row, ["phase", *counts])


def format_ignore_hint(names: Sequence[str]) -> str:
    return printable(f"give --ignore {','.join(names)} (in Python, ignore={list(names)})")


def find_differing_columns(before: pd.DataFrame, after: pd.DataFrame, keys: Sequence[str]) -> list[str]:
    """The keys that keep every row of `before` from matching one of `after`. Ignoring them gives at least one pair."""
    rows = pd.concat([before, after], ignore_index=True)
    matching: list[str] = []
    for name in keys:
        groups = number_groups(rows, [*matching, name])
        if np.intersect1d(groups[: len(before)], groups[len(before) :]).size:
            matching.append(name)
    return [name for name in keys if name not in matching]
