"""What to measure, and what one measurement gave."""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from numbers import Real
from typing import Any

import numpy as np

from workbench.backends.base import MAX_SEQUENCES
from workbench.engine.settings import BACKENDS, MAX_CONTEXT, MAX_THREADS, one_of, whole_number
from workbench.errors import InputError
from workbench.machine import default_threads

MAX_TRIALS = 10_000
PADDING = 256  # llama.cpp rounds every cache up to this many tokens
LLAMA_CACHE_TYPES = ("f32", "f16", "bf16", "q8_0", "q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1", "q6_0")
_RANGES = {
    "n_prompt": (0, MAX_CONTEXT), "n_gen": (0, MAX_CONTEXT), "depth": (0, MAX_CONTEXT), "n_ctx": (1, MAX_CONTEXT),
    "n_parallel": (1, MAX_SEQUENCES), "n_threads": (1, MAX_THREADS), "n_threads_batch": (1, MAX_THREADS),
    "n_batch": (1,), "n_ubatch": (0,), "n_gpu_layers": (0,),
}  # fmt: skip
_CHOICES = {
    "depth_fill": ("real", "synthetic"), "type_k": LLAMA_CACHE_TYPES, "type_v": LLAMA_CACHE_TYPES, "backend": BACKENDS
}  # fmt: skip

# The settings that llama.cpp's programs take, in the order in which we print them.
FLAGS = {
    "n_threads": "-t", "n_threads_batch": "-tb", "n_gpu_layers": "-ngl", "flash_attn": "-fa", "n_ctx": "-c",
    "n_batch": "-b", "n_ubatch": "-ub", "type_k": "-ctk", "type_v": "-ctv",
}  # fmt: skip


@dataclass(frozen=True)
class Trial:
    """Each of `n_parallel` sequences holds `depth` tokens, is given `n_prompt` more, then `n_gen` one at a time."""

    n_prompt: int = 512
    n_gen: int = 32
    n_parallel: int = 1
    depth: int = 0
    depth_fill: str = "real"
    shared_prompt: bool = False  # -pps: one sequence gets the prompt, and the others are forks of it
    separate_decode: bool = False  # -tgs: the sequences generate one after another
    combined: bool = False  # -pg: one speed for prefill and decode together
    n_ctx: int | None = None  # None: as much as the work needs
    n_batch: int = 2048
    n_ubatch: int = 512
    n_threads: int = field(default_factory=default_threads)
    n_threads_batch: int | None = None
    n_gpu_layers: int | None = None  # in the engine's own count; see llama_cpp/gpu_layers.py
    flash_attn: bool = True
    type_k: str = "f16"
    type_v: str = "f16"
    kv_unified: bool = False  # llama.cpp's -kvu; our cache always is
    backend: str = "auto"
    # The longest sequence, and the depths, of all trials that share this one's context: it is opened and filled once.
    room: int = field(default=0, compare=False)
    depths: tuple[int, ...] = field(default=(), compare=False)

    def __post_init__(self) -> None:
        for name, value in self.values.items():
            if name in _CHOICES:
                one_of(name, value, _CHOICES[name])
            elif name not in _RANGES:
                if value not in (True, False):
                    raise InputError(f"{name} must be True or False, not {value!r:.40}")
                object.__setattr__(self, name, bool(value))
            elif value is not None or name not in ("n_ctx", "n_threads_batch", "n_gpu_layers"):
                object.__setattr__(self, name, whole_number(name, value, *_RANGES[name]))
        object.__setattr__(self, "n_threads_batch", self.n_threads_batch or self.n_threads)

    @property
    def values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in SETTINGS}

    @property
    def length(self) -> int:
        return self.depth + self.n_prompt + self.n_gen

    @property
    def n_prompts(self) -> int:
        return 1 if self.shared_prompt else self.n_parallel

    @property
    def llama_n_ctx(self) -> int:
        """llama.cpp's -c for this trial alone. Its binaries need one cell more than the tokens that they process."""
        return self.n_ctx or padded(self.length + 1) * self.n_parallel

    @property
    def llama_ngl(self) -> int | None:
        """The -ngl that a llama.cpp engine runs with; None is its default. It has no other way to follow `backend`."""
        if self.backend not in ("cpu", "reference"):
            return self.n_gpu_layers
        if self.n_gpu_layers:
            raise InputError(f"n_gpu_layers={self.n_gpu_layers} contradicts backend={self.backend!r}")
        return 0

    @property
    def context_key(self) -> tuple[Any, ...]:
        """Equal for trials that can run in one context, and so share one fill."""
        work = ("n_prompt", "n_gen", "depth", "separate_decode", "combined")
        return tuple(value for name, value in self.values.items() if name not in work)


SETTINGS = tuple(setting.name for setting in fields(Trial) if setting.compare)


@dataclass(frozen=True)
class Sample:
    """One run of a trial. One that failed or was cut off has an `error`, and no times but `wall_seconds`."""

    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    step_seconds: tuple[float, ...] = ()  # each decode step, where the engine tells
    memory_bytes: int | None = None  # weights, cache and scratch that this trial needs, on all devices
    scratch_bytes: int | None = None
    peak_memory_bytes: int | None = None  # resident size of the whole process that ran it
    n_offloaded_layers: int | None = None
    wall_seconds: float = 0.0  # with the warm-up and the fill
    foreign_cpu_seconds: float = 0.0  # what other processes used of our CPUs meanwhile
    error: str | None = None
    cut_off: bool = False


def as_flags(settings: Mapping[str, Any]) -> str:
    """As llama.cpp and our commands take them."""
    words = {name: ("on" if value else "off") if name == "flash_attn" else value for name, value in settings.items()}
    return " ".join(f"{flag} {words[name]}" for name, flag in FLAGS.items() if name in words)


def padded(n_tokens: int) -> int:
    return n_tokens + -n_tokens % PADDING


def positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < float("inf"):
        raise InputError(f"{name} must be a number above 0, not {value!r:.40}")
    return float(value)


def as_list(name: str, value: Any) -> list[Any]:
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        return [value]
    if not (values := list(itertools.islice(value, MAX_TRIALS + 1))):
        raise InputError(f"{name} is an empty list; give it at least one value")
    return values


def grid(settings: Mapping[str, Any]) -> list[Trial]:
    """Every combination of the values, the last setting changing fastest."""
    if unknown := [name for name in settings if name not in SETTINGS]:
        raise InputError(f"there is no setting {unknown[0]!r}; there are {', '.join(SETTINGS)}")
    lists = {name: as_list(name, value) for name, value in settings.items()}
    for name in lists.keys() & {"n_threads", "n_threads_batch", "n_gpu_layers"}:  # -1 is llama.cpp's "automatic"
        automatic = default_threads() if name == "n_threads" else None
        lists[name] = [automatic if value in (None, -1) else value for value in lists[name]]
    if math.prod(map(len, lists.values())) > MAX_TRIALS:
        raise InputError(f"these lists make more than {MAX_TRIALS:,} combinations; sweep fewer values at once")
    return [Trial(**dict(zip(lists, values, strict=True))) for values in itertools.product(*lists.values())]


def share_contexts(trials: Iterable[Trial]) -> list[Trial]:
    """The distinct trials that have any work to do, each with the `room` and `depths` of all that share its context."""
    distinct = [trial for trial in dict.fromkeys(trials) if trial.n_prompt or trial.n_gen]
    if not distinct:
        raise InputError("there is nothing to measure: the prompt and the generation both have 0 tokens")
    groups: dict[tuple[Any, ...], list[Trial]] = {}
    for trial in distinct:
        groups.setdefault(trial.context_key, []).append(trial)
    rooms = {key: max(trial.length for trial in group) for key, group in groups.items()}
    depths = {key: tuple(sorted({trial.depth for trial in group} - {0})) for key, group in groups.items()}
    return [replace(trial, room=rooms[trial.context_key], depths=depths[trial.context_key]) for trial in distinct]
