"""workbench generate: stream a continuation to standard output. Flags and sampling defaults are llama.cpp's."""

import argparse
import codecs
import logging
import math
import re
import sys
from inspect import signature
from pathlib import Path
from typing import Any, NamedTuple

from workbench.cli.bench_flags import switch
from workbench.engine.context import Context
from workbench.engine.generation import checked_stops
from workbench.engine.prompts import encode_prompts
from workbench.engine.sampling import RepeatPenalty, check_sampling
from workbench.engine.settings import MAX_CONTEXT, whole_number
from workbench.errors import InputError, ModelError
from workbench.models.load import DEFAULT_MODEL, load
from workbench.models.model import Model

log = logging.getLogger(__name__)


def layer_count(text: str) -> int:
    return {"all": 999, "auto": -1}.get(text) or int(text)


_SETTINGS: dict[str, tuple[str, Any]] = {
    "n_ctx": ("-c --ctx-size", int),
    "n_batch": ("-b --batch-size", int),
    "n_ubatch": ("-ub --ubatch-size", int),
    "n_threads": ("-t --threads", int),
    "n_threads_batch": ("-tb --threads-batch", int),
    "n_gpu_layers": ("-ngl --n-gpu-layers --gpu-layers", layer_count),
    "type_k": ("-ctk --cache-type-k", str),
    "type_v": ("-ctv --cache-type-v", str),
    "backend": ("--backend", str),
}


class SamplingOption(NamedTuple):
    flags: str
    key: str  # after "general.sampling."
    default: int | float
    help: str
    bounds: tuple[float, float]  # to llama.cpp, a value beyond a bound means the same as the bound


_SAMPLING_OPTIONS = {
    "temperature": SamplingOption("--temp --temperature", "temp", 0.8, "0: greedy", (0, math.inf)),
    "top_k": SamplingOption("--top-k", "top_k", 40, "0: off", (0, math.inf)),
    "top_p": SamplingOption("--top-p", "top_p", 0.95, "1: off", (0, 1)),
    "min_p": SamplingOption("--min-p", "min_p", 0.05, "0: off", (0, 1)),
    "repeat_penalty": SamplingOption("--repeat-penalty", "penalty_repeat", 1.0, "1: off", (-math.inf, math.inf)),
    "repeat_last_n": SamplingOption("--repeat-last-n", "penalty_last_n", 64, "tokens to penalize", (0, math.inf)),
}
_UNSUPPORTED_SAMPLING_KEYS = ("mirostat", "xtc_probability", "sequence")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, source = parser.add_argument, parser.add_mutually_exclusive_group(required=True)
    add("-m", "--model", "-hf", default=DEFAULT_MODEL, help="a file, folder or hub name (%(default)s)")
    source.add_argument("-p", "--prompt", help="the text to continue")
    source.add_argument("-f", "--file", help="a file that holds it, or - for standard input")
    add(
        "-e", "--escape", action=argparse.BooleanOptionalAction, default=True, help=r"read \n and \t in -p, -sys and -r"
    )
    add("--chat", "--single-turn", "-st", action="store_true", help="send it as a user's message, in the chat template")
    add("-no-cnv", "--no-display-prompt", action="store_true", help=argparse.SUPPRESS)  # both always hold here
    add("-sys", "--system-prompt", metavar="TEXT", help="a system message; implies --chat")
    add("-n", "--n-predict", "--predict", type=int, default=128, metavar="N", help="most tokens; -1: no limit (128)")
    for name, option in _SAMPLING_OPTIONS.items():
        description = f"{option.help} (the file's general.sampling.{option.key}, else {option.default})"
        add(*option.flags.split(), dest=name, type=type(option.default), metavar="N", help=description)
    add("-s", "--seed", type=int, default=-1, help="-1: a new one (%(default)s)")
    add("-r", "--reverse-prompt", "--stop", action="append", default=[], metavar="TEXT", help="stop before this text")
    add("--ignore-eos", action="store_true", help="never choose an end token")
    add("--speculate", action="store_true", help="check several guessed tokens a pass; faster where text repeats")
    add("-fa", "--flash-attn", type=switch, nargs="?", const=1, default=1, metavar="on|off", help="(on)")
    for name, (flags, kind) in _SETTINGS.items():
        default = signature(Context).parameters[name].default
        add(*flags.split(), dest=name, type=kind, default=default, help=f"({default or 'automatic'})")
    add("-v", "--verbose", action="store_true", help="also say why no GPU is used")


def run(args: argparse.Namespace) -> None:
    if args.verbose:
        logging.getLogger("workbench").setLevel(logging.DEBUG)
    # Whatever can be refused is refused before the weights are read.
    typed = _unescaped if args.escape else str
    prompt: Any = _read(args.file) if args.prompt is None else typed(args.prompt)
    if args.system_prompt is not None:
        prompt = [{"role": "system", "content": typed(args.system_prompt)}, {"role": "user", "content": prompt}]
    limit = None if args.n_predict in (-1, -2) else whole_number("-n", args.n_predict)
    seed = None if args.seed == -1 else whole_number("--seed", args.seed, most=2**64)
    stops = checked_stops(list(map(typed, args.reverse_prompt)))
    sampling_flags = {name: value for name in _SAMPLING_OPTIONS if (value := getattr(args, name)) is not None}
    _resolve_sampling(sampling_flags)
    model = load(args.model)
    sampling = _apply_model_sampling(model, sampling_flags)
    settings = {name: getattr(args, name) for name in _SETTINGS}
    settings |= {name: None for name in ("n_threads", "n_threads_batch", "n_gpu_layers") if settings[name] == -1}
    n_ctx = args.n_ctx or model.metadata.get(f"{model.architecture}.context_length")
    settings["n_ctx"] = whole_number("-c, or the file's context_length,", n_ctx, 1, MAX_CONTEXT)
    prompts = encode_prompts(model, prompt, model.tokenizer.n_vocab, settings["n_ctx"], args.chat)
    with Context(model, flash_attn=bool(args.flash_attn), **settings) as context:
        [result] = context.generate(
            prompts, limit, **sampling, seed=seed, stop=stops, ignore_eos=args.ignore_eos, speculate=args.speculate,
            on_text=_show,
        )  # fmt: skip
    print(flush=True)
    facts = [f"{len(result.prompt_tokens):,} prompt tokens", f"{len(result.tokens):,} new"]
    if len(result.token_seconds) > 1:
        facts += [
            f"the first after {result.seconds_to_first_token:.3f} s",
            f"then {result.tokens_per_second:.1f} tokens/s",
        ]
    facts += [f"{result.n_accepted:,} of {result.n_guessed:,} guesses right"] * args.speculate
    facts += [f"seed {result.seed}"] * (sampling["temperature"] > 0)
    log.info(", ".join(facts))
    if result.finish_reason == "n_ctx":
        log.warning("warning: the context is full; raise -c to go on")


def _resolve_sampling(values: dict[str, Any]) -> dict[str, Any]:
    """Fill in the defaults, and check the result."""
    sampling: dict[str, Any] = {name: option.default for name, option in _SAMPLING_OPTIONS.items()} | values
    check_sampling(sampling["temperature"], sampling["top_k"], sampling["top_p"], sampling["min_p"])
    RepeatPenalty(sampling["repeat_penalty"], sampling["repeat_last_n"])
    return sampling


def _apply_model_sampling(model: Model, flags: dict[str, Any]) -> dict[str, Any]:
    """As in llama.cpp, a flag overrides the file's general.sampling key, which overrides the default."""
    values = dict(flags)
    for name, option in _SAMPLING_OPTIONS.items():
        key = f"general.sampling.{option.key}"
        if name in flags or key not in model.metadata:
            continue
        minimum, maximum = option.bounds
        try:
            values[name] = type(option.default)(min(max(float(model.metadata[key]), minimum), maximum))
            _resolve_sampling(values)
        except (TypeError, ValueError, OverflowError):
            flag = option.flags.split()[0]
            raise ModelError(
                f"{model.path}: {key} is {model.metadata[key]!r:.40}, which is invalid; pass {flag}"
            ) from None
    for key in (f"general.sampling.{suffix}" for suffix in _UNSUPPORTED_SAMPLING_KEYS):
        if model.metadata.get(key):
            log.warning("warning: %s is %.60r, which is not implemented and has no effect", key, model.metadata[key])
    return _resolve_sampling(values)


def _show(_: int, text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)


def _unescaped(text: str) -> str:
    """llama.cpp's escapes. Any other backslash stays."""
    return re.sub(r"""\\[nrt'"\\]""", lambda match: codecs.decode(match[0], "unicode_escape"), text)


def _read(name: str) -> str:
    """Less its last line break, as in llama.cpp."""
    data = sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{name}: byte {error.start:,} is not valid text; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").removesuffix("\n")
