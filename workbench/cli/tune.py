"""workbench tune: the best settings for a workload, as a llama.cpp command line."""

import argparse
import json
import math
import re

import pandas as pd

from workbench.bench import export
from workbench.bench.table import redact_table
from workbench.bench.tune import GOALS, TUNABLE, tune
from workbench.cli.bench_flags import add_engine_flags, add_lists, add_values, given
from workbench.cli.bench_output import exit_on_sigterm
from workbench.models.load import DEFAULT_MODEL


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "A setting with one value is fixed, and one with a LIST is searched over it."
    add = parser.add_argument
    add("-m", "--model", default=DEFAULT_MODEL, help="(%(default)s)")
    add_lists(parser, {"n_prompt": 512, "n_gen": 32, "depth": 0})
    add_values(parser, {"n_parallel": 1})
    add("--depth-fill", choices=("real", "synthetic"))
    add_lists(parser, dict.fromkeys(("n_threads", "n_threads_batch", "n_ubatch", "flash_attn"), "searched"))
    add_lists(parser, {"n_batch": 2048, "type_k": "f16", "type_v": "f16", "n_gpu_layers": "all that fit"})
    add("--goal", choices=GOALS, default="total", help="the time to make shortest (%(default)s)")
    add("--time-budget", type=float, default=120, metavar="SECONDS", help="(%(default)s)")
    add("--memory-budget", type=_size, metavar="SIZE", help="for weights, cache and scratch, such as 6GB or 900MiB")
    add("-o", "--output", choices=("text", "json"), default="text")
    add_engine_flags(parser)


def run(args: argparse.Namespace) -> None:
    try:
        with exit_on_sigterm():
            found = tune(args.model, **given(args, "goal", "time_budget", "memory_budget"))
    except BaseException as error:
        if (tried := getattr(error, "results", None)) is not None:
            print(_format_unfinished(tried, args.output))
        raise
    if args.output == "text":
        print(found)
        return
    facts = {name: getattr(found, name) for name in ("settings", "command", "seconds", "finished")}
    facts["speedup"] = None if math.isnan(found.speedup) else found.speedup
    print(json.dumps(facts | {"runs": json.loads(found.runs.to_json(orient="records"))}, indent=2))


def _format_unfinished(tried: pd.DataFrame, output_format: str) -> str:
    if output_format == "json":
        return json.dumps({"finished": False, "tried": json.loads(tried.to_json(orient="records"))}, indent=2)
    names = ["phase", "n_prompt", "n_gen", "n_parallel", "depth", *TUNABLE, "memory_bytes", "n_samples"]
    names += ["tokens_per_second", "stddev", "error"]
    rows = redact_table(tried[names]).dropna(axis="columns", how="all").to_dict("records")
    cells = [{str(name): export.as_cell(value) for name, value in row.items()} for row in rows]
    return export.markdown(cells, {name: len(name) for name in cells[0]})


def _size(text: str) -> float:
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT])(I?)B?", text.upper())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size with a unit, such as 6GB or 900MiB")
    return float(found[1]) * (1024.0 if found[3] else 1000.0) ** int("KMGT".index(found[2]) + 1)
