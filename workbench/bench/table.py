"""The one table that every measurement ends in: its columns, and how samples become rows."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PureWindowsPath
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from workbench.bench.trial import SETTINGS
from workbench.formats.header import printable
from workbench.redaction import REPOSITORY_FILE, redact_text

WORK = {"phase": "string", "n_prompt": "Int64", "n_gen": "Int64", "n_parallel": "Int64", "depth": "Int64"}
CHOICES = {
    "n_batch": "Int64", "n_ubatch": "Int64", "n_threads": "Int64", "n_threads_batch": "Int64", "n_gpu_layers": "Int64",
    "flash_attn": "boolean", "type_k": "string", "type_v": "string", "depth_fill": "string",
}  # fmt: skip
SPEED = {
    "tokens_per_second": "float64", "stddev": "float64", "ci_low": "float64", "ci_high": "float64",
    "n_samples": "Int64", "samples": "object", "noisy": "boolean", "error": "string",
}  # fmt: skip
ALWAYS = WORK | CHOICES | SPEED | {"engine": "string", "model": "string", "build": "string", "time": "string"}
SOMETIMES = {
    "busy": "boolean", "first_token_ms": "float64", "latency_p50_ms": "float64", "latency_p90_ms": "float64",
    "latency_p99_ms": "float64", "seconds": "float64", "memory_bytes": "Int64", "scratch_bytes": "Int64",
    "peak_memory_bytes": "Int64", "n_offloaded_layers": "Int64",
}  # fmt: skip
WORK_FLAGS = {"shared_prompt": "boolean", "separate_decode": "boolean", "kv_unified": "boolean", "n_ctx": "Int64"}
PROVENANCE = (
    "engine", "build", "build_id", "model_id", "model_filename", "host", "cpu_info", "cpu_isa", "n_cpus", "gpu_info",
    "backend", "source",
)  # fmt: skip
TYPES = ALWAYS | SOMETIMES | WORK_FLAGS
RESULTS = frozenset([*SPEED, *SOMETIMES, "time"])
NOISY_ABOVE = 0.10  # half the width of the interval, over the speed
_IDENTITY = (*SETTINGS, "model", "model_size", *PROVENANCE)
_COMMON = [name for name in (*_IDENTITY, "time", "error") if name != "combined"]
_MODEL_PATH = re.compile(rf"(?i)(?!{REPOSITORY_FILE})(?:(?!: | -\w|\.gguf\W).)*\.(?:gguf|bin)")


def tidy(table: pd.DataFrame) -> pd.DataFrame:
    """Put the known columns first, with their types, and derive each speed's 95% interval."""
    table = table.reindex(columns=[*ALWAYS, *(name for name in table.columns if name not in ALWAYS)])
    table = table.astype({name: kind for name, kind in TYPES.items() if name in table})
    count, speed = table["n_samples"].to_numpy(float, na_value=np.nan), table["tokens_per_second"]
    counts, which = np.unique(count, return_inverse=True)
    margin = stdtrit(counts - 1, 0.975)[which] * table["stddev"] / np.sqrt(count)
    noisy = (margin.fillna(table["stddev"]) / speed).astype("Float64") > NOISY_ABOVE
    return table.assign(ci_low=(speed - margin).clip(lower=0), ci_high=speed + margin, noisy=noisy)


def identity(record: Mapping[str, Any]) -> tuple[Any, ...]:
    """Equal for records of one trial on one model, build and machine."""
    return tuple(map(record.get, _IDENTITY))


def sample_rows(records: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """A record is a trial, its provenance and one sample. Those of one identity give a row for each phase."""
    groups: dict[tuple[Any, ...], list[Mapping[str, Any]]] = {}
    for record in records:
        groups.setdefault(identity(record), []).append(record)
    return [row for group in groups.values() for row in _rows(group)]


def varying(table: pd.DataFrame, given: Sequence[str] = ()) -> list[str]:
    """The settings and provenance that tell the rows apart, less any that follow from `given` or an earlier one."""
    names = ["phase", "model", "engine", "n_parallel", "depth", *CHOICES, "n_prompt", "n_gen", "build"]
    names += [name for name in table.columns if name not in {*names, *RESULTS, *PROVENANCE}] + list(PROVENANCE)
    chosen, groups = [], np.zeros(len(table), np.int64)
    for name in filter(table.__contains__, [*given, *names] if len(table) else []):
        finer = pd.factorize(groups * len(table) + pd.factorize(table[name], use_na_sentinel=False)[0])[0]
        if finer.max() > groups.max() and name not in given:
            chosen.append(name)
        groups = finer
    return chosen


def label(row: Mapping[Any, Any], names: Iterable[str]) -> str:
    """Such as "workbench, n_ubatch=64", and safe to print."""
    bare = ("phase", "model", "engine", "source")
    parts = [
        f"{name} not stated" if pd.isna(row[name]) else str(row[name]) if name in bare else f"{name}={row[name]}"
        for name in names
    ]
    return printable(", ".join(parts))


def redact_table(table: pd.DataFrame) -> pd.DataFrame:
    """Remove directories from the text cells. Values that differ still differ afterwards."""
    table = table.copy()
    for name in table.select_dtypes(["object", "string"]).columns.drop(["samples", "time"], errors="ignore"):
        texts = [text for text in table[name].unique() if isinstance(text, str)]
        redact = redact_text if name == "error" else _redact_cell  # a message may end in a path, but is not one
        redacted = number_duplicates([redact(text) for text in texts])
        table[name] = table[name].replace({old: new for old, new in zip(texts, redacted, strict=True) if old != new})
    return table


def _redact_cell(text: str) -> str:
    """A cell that is only a model's path needs no guess about where the path starts."""
    return redact_text(PureWindowsPath(text).name if _MODEL_PATH.fullmatch(text) else text)


def number_duplicates(names: Sequence[str]) -> list[str]:
    totals = Counter(names)
    seen: Counter[str] = Counter()
    numbered = []
    for name in names:
        seen[name] += 1
        numbered.append(f"{name} #{seen[name]}" if totals[name] > 1 else name)
    return numbered


def _rows(records: list[Mapping[str, Any]]) -> list[dict[str, Any]]:
    last, good = records[-1], [record for record in records if not record["error"]]
    common = {name: last[name] for name in _COMMON if name in last}
    for name in ("memory_bytes", "scratch_bytes", "peak_memory_bytes", "n_offloaded_layers"):
        common[name] = max([record[name] for record in good if record[name] is not None], default=None)
    # The system counts CPU time in ticks, so a short run cannot be judged to better than a few of them.
    foreign = sum([record["foreign_cpu_seconds"] - 0.02 for record in records])
    common["busy"] = foreign > max(0.25, last["n_cpus"] / 10) * sum([record["wall_seconds"] for record in records])
    prefill, decode = [record["prefill_seconds"] for record in good], [record["decode_seconds"] for record in good]
    common["first_token_ms"] = 1000 * sum(prefill) / len(good) if good and last["n_prompt"] else None
    steps = sorted([seconds for record in good for seconds in record["step_seconds"]])
    latency = {f"latency_p{p}_ms": 1000 * steps[math.ceil(p * len(steps) / 100) - 1] for p in (50, 90, 99) if steps}
    n_prefilled = last["n_prompt"] * (1 if last["shared_prompt"] else last["n_parallel"])
    n_decoded = last["n_gen"] * last["n_parallel"]
    phases = [("prefill", n_prefilled, prefill, {}), ("decode", n_decoded, decode, latency)]
    if last["combined"] and n_prefilled and n_decoded:
        phases = [("both", n_prefilled + n_decoded, list(map(float.__add__, prefill, decode)), latency)]
    return [{**common, **more, **_speed(phase, count, seconds)} for phase, count, seconds, more in phases if count]


def _speed(phase: str, n_tokens: int, seconds: Sequence[float]) -> dict[str, Any]:
    """The mean of the samples' speeds, as llama-bench reports."""
    samples, count = [n_tokens / each for each in seconds], len(seconds)
    mean = sum(samples) / count if count else math.nan
    spread = math.sqrt(sum([(sample - mean) ** 2 for sample in samples]) / (count - 1)) if count > 1 else math.nan
    return {
        "phase": phase, "tokens_per_second": mean, "stddev": spread, "n_samples": count, "samples": samples,
        "seconds": sum(seconds) / count if count else math.nan,
    }  # fmt: skip
