"""workbench bench: llama-bench's flags, tests, row order and fields."""

import argparse
import itertools
import logging
import re
import statistics
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from workbench.bench import export
from workbench.bench.journal import Record
from workbench.bench.recovery import save_samples
from workbench.bench.sweep import Sweep
from workbench.bench.table import SOMETIMES, sample_rows
from workbench.bench.trial import Trial, grid
from workbench.cli.bench_flags import add_lists, add_run_flags, get_sweep_options, resolve_ngl, words
from workbench.cli.bench_output import exit_on_sigterm, format_footer, get_build_fields, get_offloaded_ngl, warn_if_busy
from workbench.errors import ModelError
from workbench.formats.header import printable
from workbench.llama_cpp.gpu_layers import get_max_ngl
from workbench.machine import default_threads
from workbench.models.load import DEFAULT_MODEL, load
from workbench.models.model import Model

log = logging.getLogger(__name__)

# In the order of llama-bench's loops, outermost first.
_DEFAULTS: dict[str, Any] = {
    "n_gpu_layers": 99, "n_batch": 2048, "n_ubatch": 512, "type_k": "f16", "type_v": "f16", "flash_attn": True,
    "n_threads": default_threads(), "depth": 0, "n_prompt": 512, "n_gen": 128,
}  # fmt: skip
_HEADERS = {"n_gpu_layers": "ngl", "n_threads": "threads", "flash_attn": "fa"}
_UNSUPPORTED_FIELDS = {
    "devices": "auto",
    "tensor_split": "0.00",
    "tensor_buft_overrides": "none",
    "use_mmap": True,
    "use_direct_io": False,
    "load_mode": "auto",
    "lazy_mode": "auto",
    "embeddings": False,
    "no_op_offload": 0,
    "no_host": False,
    "repack": True,
    "fit_target": 0,
    "fit_min_ctx": 0,
}
_FORMATS = ("md", "csv", "json", "jsonl", "sql")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "A LIST has commas between its values, and may hold ranges: 1-8, 0-4096+512, 16-512*2."
    parser.add_argument("-m", "--model", "-hf", type=words, action="extend", metavar="LIST", help=f"({DEFAULT_MODEL})")
    add_lists(parser, _DEFAULTS)
    parser.add_argument("-pg", type=_pair, action="append", default=[], metavar="PP,TG", help="time both as one")
    parser.add_argument("-o", "--output", choices=_FORMATS, default="md")
    parser.add_argument("-oe", "--output-err", choices=_FORMATS, help="print this format too, on standard error")
    parser.add_argument("--depth-fill", choices=("real", "synthetic"), default="real", help="how -d fills the cache")
    add_run_flags(parser, repetitions=5)


def run(args: argparse.Namespace) -> int:
    lists = {name: getattr(args, name) or [default] for name, default in _DEFAULTS.items()}
    columns = {name for name in _DEFAULTS if lists[name] != [_DEFAULTS[name]]}
    if args.flash_attn:
        columns.add("flash_attn")
    rows: list[dict[str, Any]] = []
    all_records: list[Record] = []
    succeeded = []
    try:
        # One recovery file for all models, since no row is printed before the last model has finished.
        with exit_on_sigterm(), save_samples(lambda: all_records) as save_record:
            for source in args.model or [DEFAULT_MODEL]:  # one at a time: together they may not fit in memory
                succeeded.append(_measure_model(args, lists, source, rows, columns, all_records, save_record))
    finally:
        for output_format, file in ((args.output, sys.stdout), (args.output_err, sys.stderr)):
            if output_format == "md" and rows:
                print(_markdown(rows, columns, args.repetitions), file=file)
            elif output_format and rows:
                print(getattr(export, f"as_{output_format}")(rows), file=file)
        warn_if_busy(rows)
    return int(not all(succeeded))


def _measure_model(
    args: argparse.Namespace,
    lists: dict[str, list[Any]],
    source: str,
    rows: list[Any],
    columns: set[str],
    all_records: list[Record],
    save_record: Callable[[Record], object],
) -> bool:
    """Add to `rows`, their Markdown `columns` and `all_records`, even if this raises. False if a test failed."""
    succeeded = True
    try:
        model = load(source)
        tests = list(_tests(args, lists, model))
        trials = [trial for _, trial in tests]
        sweep = Sweep(model, trials, **get_sweep_options(args))
        try:
            sweep.run(output=args.save, progress=args.progress, save_record=save_record)
        finally:
            all_records += sweep.list_records()
            for (ngl, trial), records in zip(tests, sweep.partition_records(trials), strict=True):
                if records and records[-1]["error"]:
                    succeeded = False
                    test_name = _test_name(trial.values | {"n_depth": trial.depth})
                    log.error("%s failed: %s", test_name, printable(records[-1]["error"]))
                elif records:
                    rows.append(_fields(records, source, model, ngl))
                    requested_count = min(ngl, get_max_ngl(model)) if ngl >= 0 else get_max_ngl(model)
                    if rows[-1]["n_offloaded_layers"] not in (None, 0, requested_count):
                        columns.add("n_offloaded_layers")
    except ModelError as error:
        log.error("workbench: %s", " ".join(str(error).splitlines()))
        return False
    return succeeded


def _pair(text: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"(\d+),(\d+)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not two counts, such as 512,128")
    return int(found[1]), int(found[2])


def _tests(args: argparse.Namespace, lists: dict[str, list[Any]], model: Model) -> Iterator[tuple[int, Trial]]:
    """Each with the -ngl that was asked for. Without the flag, a GPU is used if there is one."""
    work = [(n, 0) for n in lists["n_prompt"]] + [(0, n) for n in lists["n_gen"]] + args.pg
    outer = {name: values for name, values in lists.items() if name not in ("n_gpu_layers", "n_prompt", "n_gen")}
    grid(outer | {"n_gpu_layers": lists["n_gpu_layers"], "n_prompt": [n for n, _ in work]})  # refuses mistakes first
    layers = resolve_ngl(args.n_gpu_layers, args.engine, model) if args.n_gpu_layers else {99: -1}
    for asked in lists["n_gpu_layers"]:
        settings = grid(outer | {"n_gpu_layers": layers[asked], "depth_fill": args.depth_fill, "combined": True})
        for trial, (n_prompt, n_gen) in itertools.product(settings, filter(any, work)):
            yield asked, replace(trial, n_prompt=n_prompt, n_gen=n_gen)


def _fields(records: Sequence[Mapping[str, Any]], source: str, model: Model, ngl: int) -> dict[str, Any]:
    """Those of old and new llama-bench, with its defaults for the features that we lack, and then our own."""
    (result,) = sample_rows(records)
    speeds = result["samples"]
    times = [round(1e9 * (result["n_prompt"] + result["n_gen"]) / speed) for speed in speeds]
    stddev_ns, stddev_ts = (statistics.stdev(samples) if len(samples) > 1 else 0.0 for samples in (times, speeds))
    return {
        **get_build_fields(records[-1]),
        "model_filename": source,
        "model_type": result["model"],
        "model_size": model.n_bytes,
        "model_n_params": model.n_params,
        **{name: result[name] for name in ("n_batch", "n_ubatch", "n_threads")},
        "cpu_mask": "0x0",
        "cpu_strict": False,
        "poll": 50,
        "type_k": result["type_k"],
        "type_v": result["type_v"],
        "n_gpu_layers": ngl,
        "n_cpu_moe": 0,
        "split_mode": "layer",
        "main_gpu": 0,
        "no_kv_offload": False,
        "flash_attn": result["flash_attn"],
        **_UNSUPPORTED_FIELDS,
        "n_prompt": result["n_prompt"],
        "n_gen": result["n_gen"],
        "n_depth": result["depth"],
        "test_time": result["time"],
        "avg_ns": round(statistics.mean(times)),
        "stddev_ns": round(stddev_ns),
        "avg_ts": round(result["tokens_per_second"], 6),
        "stddev_ts": round(stddev_ts, 6),
        "samples_ns": times,
        "samples_ts": [round(speed, 6) for speed in speeds],
        **{name: result.get(name) for name in ("engine", "depth_fill", "n_samples", *SOMETIMES) if name != "seconds"},
        "n_offloaded_layers": get_offloaded_ngl(result, model),
    }


def _test_name(row: Mapping[str, Any]) -> str:
    work = "+".join(f"{name}{row[count]}" for name, count in (("pp", "n_prompt"), ("tg", "n_gen")) if row[count])
    return f"{work} @ d{row['n_depth']}" if row["n_depth"] else work


def _markdown(rows: Sequence[Mapping[str, Any]], changed: set[str], repetitions: int) -> str:
    """A setting has a column only where it was changed, but for the one that matters most to the back end."""
    always = "n_gpu_layers" if any(row["n_offloaded_layers"] for row in rows) else "n_threads"
    names = ("n_gpu_layers", "n_threads", "n_batch", "n_ubatch", "type_k", "type_v", "flash_attn")
    settings = [name for name in names if name in changed or name == always]
    settings += ["n_offloaded_layers"] * ("n_offloaded_layers" in changed)
    settings += ["depth_fill"] * any(row["n_depth"] for row in rows)
    settings += ["n_samples"] * any(row["n_samples"] < repetitions for row in rows)
    cells = []
    for row in rows:
        size, params = row["model_size"], row["model_n_params"]
        cells.append({
            "model": row["model_type"],
            "size": f"{size / 2**20:.2f} MiB" if size < 2**30 else f"{size / 2**30:.2f} GiB",
            "params": f"{params / 1e6:.2f} M" if params < 1e9 else f"{params / 1e9:.2f} B",
            "backend": row["backends"],
            **{_HEADERS.get(name, name): int(row[name]) if name == "flash_attn" else row[name] for name in settings},
            "test": _test_name(row),
            "t/s": f"{row['avg_ts']:.2f} ± {row['stddev_ts']:.2f}",
        })  # fmt: skip
    widths = {name: len(name) for name in cells[0]} | {"size": 10, "params": 10, "backend": -10, "test": 15, "t/s": 20}
    widths["model"] = -max(30, *(len(row["model"]) for row in cells))
    return f"{export.markdown(cells, widths)}\n\n{format_footer(rows[0])}"
