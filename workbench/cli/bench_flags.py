"""llama.cpp's ways of writing lists, ranges and switches, for the commands that stand in for its programs."""

import argparse
import logging
import re
from collections.abc import Iterable, Mapping
from typing import Any

from workbench.bench.trial import FLAGS, MAX_TRIALS, SETTINGS
from workbench.llama_cpp.gpu_layers import convert_from_ngl
from workbench.models.model import Model

log = logging.getLogger(__name__)

ALL_LAYERS = -2  # as llama.cpp prints -ngl all
_SHORT = FLAGS | {"depth": "-d", "n_prompt": "-p", "n_gen": "-n", "n_parallel": "-np"}
_LONG = {
    "n_threads": "--threads", "n_threads_batch": "--threads-batch", "n_gpu_layers": "--n-gpu-layers --gpu-layers",
    "flash_attn": "--flash-attn", "n_ctx": "--ctx-size", "n_batch": "--batch-size", "n_ubatch": "--ubatch-size",
    "type_k": "--cache-type-k", "type_v": "--cache-type-v", "depth": "--n-depth", "n_prompt": "--n-prompt",
    "n_gen": "--n-gen", "n_parallel": "-npl --parallel",
}  # fmt: skip


def counts(text: str) -> list[int]:
    """Numbers and ranges, with commas between: 1,4 or 1-8 or 0-4096+512 or 16-512*2."""
    values: list[int] = []
    for part in text.split(","):
        if not (found := re.fullmatch(r"(-1|\d+)(?:-(\d+)(?:([+*])(\d+))?)?", part.strip())):
            raise argparse.ArgumentTypeError(f"{part!r} is not a number, or a range such as 1-8, 0-64+16 or 1-64*2")
        value, last, step = int(found[1]), int(found[2] or found[1]), int(found[4] or 1)
        advance = int.__mul__ if found[3] == "*" else int.__add__
        if value > last or advance(value, step) <= value:
            raise argparse.ArgumentTypeError(f"the range {part!r} does not rise")
        while value <= last:
            values.append(value)
            value = advance(value, step)
            if len(values) > MAX_TRIALS:
                raise argparse.ArgumentTypeError(f"{text!r:.40} has more than {MAX_TRIALS:,} values")
    return values


def words(text: str) -> list[str]:
    return text.split(",")


def switch(text: str) -> int:
    """1, 0, or -1 for auto."""
    for value, spellings in {1: "1 on true enabled", 0: "0 off false disabled", -1: "-1 auto"}.items():
        if text.lower() in spellings.split():
            return value
    raise argparse.ArgumentTypeError(f"{text!r} is not on, off or auto")


def layers(text: str) -> int:
    """A count, -1 for auto, or `ALL_LAYERS`."""
    if text not in ("auto", "all", "-1") and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of layers, auto or all")
    return {"auto": -1, "all": ALL_LAYERS}.get(text) or int(text)


def switches(text: str) -> list[bool]:
    return [bool(switch(word)) for word in words(text)]


def _add(parser: argparse.ArgumentParser, name: str, default: object, **options: Any) -> None:
    parser.add_argument(_SHORT[name], *_LONG[name].split(), dest=name, help=f"({default})", **options)


def add_lists(parser: argparse.ArgumentParser, defaults: Mapping[str, object]) -> None:
    """A flag given twice adds to its list. One not given is None; `defaults` are only for the help."""
    readers = {"type_k": words, "type_v": words, "flash_attn": switches}
    for name, default in defaults.items():
        _add(parser, name, default, type=readers.get(name, counts), action="extend", metavar="LIST")


def add_values(parser: argparse.ArgumentParser, defaults: Mapping[str, object]) -> None:
    """Likewise, for flags that take one value."""
    special: dict[str, dict[str, Any]] = {
        "type_k": {"metavar": "TYPE"},
        "type_v": {"metavar": "TYPE"},
        "flash_attn": {"type": switch, "nargs": "?", "const": 1, "metavar": "on|off|auto"},
        "n_gpu_layers": {"type": layers, "metavar": "N|auto|all"},
    }
    for name, default in defaults.items():
        _add(parser, name, default, **special.get(name, {"type": int, "metavar": "N"}))


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--engine", default="workbench", help="workbench, llama-cpp-python, or a folder of llama.cpp's programs"
    )
    parser.add_argument("--progress", action="store_true", default=None, help="show progress even without a terminal")


def add_run_flags(parser: argparse.ArgumentParser, repetitions: int) -> None:
    add_engine_flags(parser)
    parser.add_argument("-r", "--repetitions", type=int, default=repetitions, metavar="N", help="(%(default)s)")
    parser.add_argument("--save", metavar="FILE", help="append each sample to FILE; a rerun carries on from it")
    parser.add_argument("--time-limit", type=float, metavar="SECONDS", help="cut off any run that takes longer")
    parser.add_argument("-v", "--verbose", action="store_true", help="log each context's layers and memory")


def get_sweep_options(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in ("repetitions", "engine", "time_limit")}


def given(args: argparse.Namespace, *options: str) -> dict[str, Any]:
    """The settings, engine flags and other `options` that have a value."""
    names = (*SETTINGS, "engine", "progress", *options)
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}


def resolve_ngl(requested: Iterable[int], engine: str, model: Model) -> dict[int, int]:
    """The engine's `n_gpu_layers` for each -ngl, which has llama.cpp's meaning in the drop-in commands.

    As in llama.cpp, requesting a GPU that is not there warns and runs on the CPU.
    """
    from workbench.bench.engines.native import gpu_trouble  # only here, to keep it out of `generate`

    counts = {ngl: 999 if ngl == ALL_LAYERS else ngl for ngl in requested}
    if engine != "workbench" or max(counts.values()) <= 0:
        return counts
    if reason := gpu_trouble():
        log.warning("warning: -ngl is ignored, and the model runs on the CPU: %s", reason)
        return dict.fromkeys(counts, 0)
    # Our engine cannot offload the output matrix alone, so a positive -ngl offloads at least one block.
    return {ngl: max(1, convert_from_ngl(model, count)) if count > 0 else count for ngl, count in counts.items()}
