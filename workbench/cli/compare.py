"""workbench compare: is the second set of results faster than the first?"""

import argparse
import logging
from pathlib import Path

from workbench.bench.compare import DUPLICATE_MODES, compare
from workbench.bench.export import as_cell, markdown
from workbench.bench.significance import DRIFT
from workbench.bench.table import redact_table
from workbench.cli.bench_flags import words
from workbench.redaction import redact_text

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("before", type=Path, help="results in any format that a benchmark prints")
    add("after", type=Path)
    add("--ignore", type=words, action="extend", default=[], metavar="LIST", help="settings that may differ in a pair")
    add("--drift", type=float, default=DRIFT, metavar="FRACTION", help=f"the machine's change between runs ({DRIFT})")
    add("--spread", type=float, metavar="FRACTION", help="the noise to assume for rows that were measured once")
    add("--duplicates", choices=DUPLICATE_MODES, default="pool", help="for a side's rows with equal settings (pool)")
    add("--fail-on-regression", action="store_true", help="exit with 1 if a row is slower, or now fails or is missing")
    add("-o", "--output", choices=("md", "json"), default="md")


def run(args: argparse.Namespace) -> int:
    pairs = compare(
        args.before, args.after, ignore=args.ignore, drift=args.drift, spread=args.spread, duplicates=args.duplicates
    )
    if args.output == "json":
        print(pairs.to_json(orient="records", indent=2))
    else:
        shown = redact_table(pairs.drop(columns=["note"] + ["fails_gate"] * (not args.fail_on_regression)))
        shown.insert(list(pairs).index("note"), "note", pairs["note"].map(redact_text))
        records = shown.to_dict("records")
        rows = [{str(name): as_cell(value) for name, value in record.items()} for record in records]
        widths = {name: max(len(name), *(len(row[name]) for row in rows)) for name in rows[0]}
        print(markdown(rows, widths | {name: -widths[name] for name in ("verdict", "note")}))
    if not args.fail_on_regression:
        return 0
    if failure_count := pairs["fails_gate"].sum():
        log.error(
            "%d of %d rows fail the gate: they measured slower, fail, are missing or have no baseline",
            failure_count,
            len(pairs),
        )
        return 1
    if pairs["ratio_low"].isna().all():
        cause = "every pair has a failed run" if pairs["ratio"].isna().all() else "one side has no spread"
        log.error("no regression could be detected, as %s; repeat the runs, or give --spread", cause)
        return 1
    return 0
