"""workbench gpu-check [-o FILE] [-k TEXT]"""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

from workbench.backends.cuda.device import Device
from workbench.errors import InputError
from workbench.gpu.cases import comparisons
from workbench.gpu.check import Record, gpu_check
from workbench.gpu.timings import timings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", type=Path, default=Path("gpu-check.json"), help="default: %(default)s")
    parser.add_argument("-k", "--only", default="", metavar="TEXT", help="run only the cases with this in their name")


def run(args: argparse.Namespace) -> int:
    counts = Counter[str]()
    with tempfile.TemporaryDirectory() as folder:
        all_cases = [*comparisons(Path(folder), Device().uses_sm90), *timings(Path(folder))]
        cases = [case for case in all_cases if args.only in case.name]
        if not cases:
            raise InputError(f"--only: no case has {args.only!r} in its name")
        for record in gpu_check(cases, args.output):
            counts[record["status"]] += 1
            print(f"{record['status']:8} {record['name']}  {'; '.join(details(record))}".rstrip(), flush=True)
    print(f"{', '.join(f'{n} {status}' for status, n in counts.items())}; see {args.output}", file=sys.stderr)
    return int(bool(counts["failed"] or counts["not run"]))


def details(record: Record) -> list[str]:
    rates = [f"{key} {value:,.1f}" for key, value in record.items() if key.endswith("per_second")]
    speeds = record.get("speeds", {}) | record.get("peers", {})
    peers = [f"{name}: {', '.join(details(speed))}" for name, speed in speeds.items()]
    return [*filter(None, [record.get("reason")]), *rates, *peers]
