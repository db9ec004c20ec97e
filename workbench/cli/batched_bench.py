"""workbench batched-bench: llama-batched-bench's flags, row order, columns and arithmetic."""

import argparse
import itertools
import logging
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from workbench.bench.export import as_jsonl
from workbench.bench.sweep import Sweep
from workbench.bench.table import sample_rows
from workbench.bench.trial import Trial, grid, padded
from workbench.cli.bench_flags import add_lists, add_run_flags, add_values, counts, get_sweep_options, resolve_ngl
from workbench.cli.bench_output import exit_on_sigterm, format_footer, get_build_fields, get_offloaded_ngl, warn_if_busy
from workbench.engine.settings import whole_number
from workbench.errors import InputError
from workbench.formats.header import printable
from workbench.models.load import DEFAULT_MODEL, load
from workbench.models.model import Model

log = logging.getLogger(__name__)

# Each key of a JSON line, with its header, width and format in the table.
_COLUMNS = {
    "pp": ("PP", 5, "d"), "tg": ("TG", 6, "d"), "pl": ("B", 4, "d"), "n_kv": ("N_KV", 6, "d"),
    "t_pp": ("T_PP s", 8, ".3f"), "speed_pp": ("S_PP t/s", 8, ".2f"), "t_tg": ("T_TG s", 8, ".3f"),
    "speed_tg": ("S_TG t/s", 8, ".2f"), "t": ("T s", 8, ".3f"), "speed": ("S t/s", 8, ".2f"),
}  # fmt: skip


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-m", "--model", "-hf", default=DEFAULT_MODEL, help="(%(default)s)")
    add_values(parser, {"n_ctx": "0: the model's own"})
    add_lists(parser, {"n_batch": 2048, "n_ubatch": 512})
    for flag, meaning in {"-npp": "prompt tokens", "-ntg": "generated tokens", "-npl": "sequences"}.items():
        add(flag, type=counts, action="extend", required=True, metavar="LIST", help=meaning)
    add("-pps", action="store_true", help="the sequences share one prompt")
    add("-tgs", action="store_true", help="the sequences generate one after another")
    add("-kvu", "--kv-unified", action="store_true", help="a shared prompt takes room in the cache only once")
    add("-no-kvu", "--no-kv-unified", dest="kv_unified", action="store_false", help=argparse.SUPPRESS)
    automatic = dict.fromkeys(("flash_attn", "n_threads", "n_gpu_layers"), "automatic")
    add_values(parser, automatic | {"n_threads_batch": "as -t", "type_k": "f16", "type_v": "f16"})
    parser.set_defaults(flash_attn=-1, n_threads=-1, n_threads_batch=-1, n_gpu_layers=-1, type_k="f16", type_v="f16")
    add("--output-format", choices=("md", "jsonl"), default="md")
    add_run_flags(parser, repetitions=1)


def run(args: argparse.Namespace) -> int:
    model = load(args.model)
    trials = grid({
        "n_batch": args.n_batch or 2048, "n_ubatch": args.n_ubatch or 512, "n_prompt": args.npp, "n_gen": args.ntg,
        "n_parallel": args.npl, "shared_prompt": args.pps, "separate_decode": args.tgs, "kv_unified": args.kv_unified,
        "flash_attn": bool(args.flash_attn), "type_k": args.type_k, "type_v": args.type_v,
        "n_threads": args.n_threads or -1, "n_threads_batch": args.n_threads_batch or -1,
        "n_gpu_layers": resolve_ngl([args.n_gpu_layers], args.engine, model).values(),
    })  # fmt: skip
    n_ctx = args.n_ctx or model.metadata.get(f"{model.architecture}.context_length")
    # llama.cpp rounds the cache up to 256 tokens, and then each sequence's part of it, unless they share it.
    n_parts = 1 if args.kv_unified else max(args.npl)
    n_kv_max = padded(padded(whole_number("-c", n_ctx, 1)) // n_parts) * n_parts
    fitting = [trial for trial in trials if _n_kv(trial) <= n_kv_max]
    if not fitting:
        raise InputError(f"no row fits in the cache; raise -c to at least {min(map(_n_kv, trials))}")
    for trial in trials:
        if _n_kv(trial) > n_kv_max:
            log.warning("%s does not fit: it needs -c %d, and the cache holds %d", _name(trial), _n_kv(trial), n_kv_max)
    sweep = Sweep(model, fitting, **get_sweep_options(args))
    try:
        with exit_on_sigterm():
            sweep.run(output=args.save, progress=args.progress)
    finally:
        _print_tables(args, model, sweep, fitting, n_kv_max)
    return int(any(record["error"] for record in sweep.list_records()))


def _print_tables(args: argparse.Namespace, model: Model, sweep: Sweep, trials: list[Trial], n_kv_max: int) -> None:
    """One table for each n_batch and n_ubatch, of the rows that have samples."""
    all_records = sweep.list_records()
    if not all_records:
        return
    first_record = next((record for record in all_records if not record["error"]), all_records[0])
    build = get_build_fields(first_record) | {"engine": first_record["engine"]}
    results = zip(trials, sweep.partition_records(trials), strict=True)
    for _, group in itertools.groupby(results, lambda result: (result[0].n_batch, result[0].n_ubatch)):
        rows = []
        for trial, records in group:
            if records and records[-1]["error"]:
                log.error("%s failed: %s", _name(trial), printable(records[-1]["error"]))
            elif records or not trial.length:  # a row with no tokens is printed without being measured
                rows.append(_row(trial, records, model))
        settings = {
            "n_kv_max": n_kv_max,
            "n_batch": trial.n_batch,
            "n_ubatch": trial.n_ubatch,
            "flash_attn": args.flash_attn,
            "is_pp_shared": int(args.pps),
            "is_tg_separate": int(args.tgs),
            "n_gpu_layers": args.n_gpu_layers,
            "n_threads": trial.n_threads,
            "n_threads_batch": trial.n_threads_batch,
        }
        extra_settings = {"type_k": trial.type_k, "type_v": trial.type_v, "kv_unified": int(args.kv_unified)}
        if rows and args.output_format == "jsonl":
            print(as_jsonl([settings | row | extra_settings for row in rows]))
        elif rows:
            offloaded = {"n_offloaded_layers": rows[0]["n_offloaded_layers"]}
            print(_markdown(settings | extra_settings | offloaded, rows, args.repetitions))
            print(f"\n{format_footer(build)}")
    warn_if_busy(sample_rows(all_records))


def _n_kv(trial: Trial) -> int:
    n_copies = trial.n_prompts if trial.kv_unified else trial.n_parallel
    return n_copies * trial.n_prompt + trial.n_parallel * trial.n_gen


def _name(trial: Trial) -> str:
    return f"PP {trial.n_prompt}, TG {trial.n_gen}, B {trial.n_parallel} with -b {trial.n_batch} -ub {trial.n_ubatch}"


def _row(trial: Trial, samples: Sequence[Mapping[str, Any]], model: Model) -> dict[str, Any]:
    """Repeated runs give their mean times, and speeds that follow from those."""
    row: dict[str, Any] = {"pp": trial.n_prompt, "tg": trial.n_gen, "pl": trial.n_parallel, "n_kv": _n_kv(trial)}
    n_pp, n_tg = trial.n_prompts * trial.n_prompt, trial.n_parallel * trial.n_gen
    pp, tg = ([sample[name] for sample in samples] for name in ("prefill_seconds", "decode_seconds"))
    for suffix, n_tokens, times in (("_pp", n_pp, pp), ("_tg", n_tg, tg), ("", n_pp + n_tg, pp + tg)):
        row[f"t{suffix}"] = sum(times) / len(samples) if n_tokens else 0.0
        row[f"speed{suffix}"] = n_tokens / row[f"t{suffix}"] if n_tokens else None
        if suffix and n_tokens and len(samples) > 1:
            row[f"samples{suffix}"] = [n_tokens / seconds for seconds in times]
            row[f"stddev{suffix}"] = statistics.stdev(row[f"samples{suffix}"])
    last = samples[-1] if samples else {}
    row["n_offloaded_layers"] = get_offloaded_ngl(last, model) if samples else None
    row["n_samples"] = len(samples)
    row["busy"] = any(result["busy"] for result in sample_rows(samples))
    return row | {name: last.get(name) for name in ("engine", "build", "model")}


def _markdown(settings: Mapping[str, Any], rows: Sequence[Mapping[str, Any]], repetitions: int) -> str:
    columns = dict(_COLUMNS)
    if any(0 < row["n_samples"] < repetitions for row in rows):
        columns["n_samples"] = ("n_samples", 9, "d")

    def cell(row: Mapping[str, Any], key: str) -> str:
        if row[key] is None:
            return "nan"
        spread = row.get(key.replace("speed", "stddev")) if key.startswith("speed") else None
        return format(row[key], columns[key][2]) + (f" ± {spread:.2f}" if spread else "")

    lines = [[header for header, _, _ in columns.values()], *([cell(row, key) for key in columns] for row in rows)]
    widths = [max(least, *(len(line[n]) for line in lines)) for n, (_, least, _) in enumerate(columns.values())]
    table = [f"| {' | '.join(map(str.rjust, line, widths))} |" for line in lines]
    table.insert(1, f"|{'|'.join('-' * (width + 2) for width in widths)}|")
    return "\n".join(["", f"main: {', '.join(f'{name} = {value}' for name, value in settings.items())}", "", *table])
