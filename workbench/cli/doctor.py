"""workbench doctor: why it is slow, from a run or from a llama.cpp log."""

import argparse
import json
import sys
from pathlib import Path

from workbench.cli.bench_flags import ALL_LAYERS, add_engine_flags, add_values, given
from workbench.diagnosis.doctor import doctor
from workbench.diagnosis.findings import Diagnosis
from workbench.models.load import DEFAULT_MODEL


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Give the settings that you run with. The exit status is 0 whenever a diagnosis was made."
    patient, add = parser.add_mutually_exclusive_group(), parser.add_argument
    patient.add_argument("-m", "--model", help=f"({DEFAULT_MODEL})")
    patient.add_argument("--log", metavar="FILE", help="read a llama.cpp start-up log instead; - for standard input")
    add_values(parser, {
        "n_threads": "the engine's default", "n_threads_batch": "as -t", "n_gpu_layers": "auto", "flash_attn": "on",
        "n_ctx": 4096, "n_batch": 2048, "n_ubatch": 512, "n_parallel": 1, "type_k": "f16", "type_v": "f16",
        "depth": "0: tokens in the cache when it felt slow",
    })  # fmt: skip
    add("--time-budget", type=float, default=60, metavar="SECONDS", help="(%(default)s)")
    add("-o", "--output", choices=("text", "json"), default="text")
    add_engine_flags(parser)


def run(args: argparse.Namespace) -> None:
    options = given(args, "time_budget")
    if args.flash_attn == -1:
        options["flash_attn"] = True
    if args.n_gpu_layers == ALL_LAYERS:
        options["n_gpu_layers"] = 999
    try:
        if args.log is None:
            diagnosis = doctor(args.model or DEFAULT_MODEL, **options)
        else:
            diagnosis = doctor(log=sys.stdin.buffer if args.log == "-" else Path(args.log), **options)
    except KeyboardInterrupt as interrupt:
        if partial_diagnosis := getattr(interrupt, "diagnosis", None):
            _print_diagnosis(partial_diagnosis, args.output)
        raise
    _print_diagnosis(diagnosis, args.output)


def _print_diagnosis(diagnosis: Diagnosis, output_format: str) -> None:
    print(json.dumps(diagnosis.to_dict(), indent=2) if output_format == "json" else diagnosis, flush=True)
