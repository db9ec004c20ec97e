"""What is worth knowing about a model, for a notebook or a terminal."""

import math
from html import escape
from typing import TYPE_CHECKING, Any

from workbench.formats.header import printable
from workbench.formats.quants import held_as, is_runnable

if TYPE_CHECKING:
    from workbench.models.model import Model

_SETTINGS = {
    "layers": "block_count",
    "width": "embedding_length",
    "feed-forward width": "feed_forward_length",
    "experts": "expert_count",
    "experts used": "expert_used_count",
    "query heads": "attention.head_count",
    "key/value heads": "attention.head_count_kv",
    "head size": "attention.key_length",
    "sliding window": "attention.sliding_window",
    "trained context": "context_length",
}


def summarise(model: "Model") -> dict[str, str]:
    """It names the file but not its folder, since notebooks get shared."""
    metadata, n_bytes = model.metadata, model.n_bytes
    parts = f" ({len(model.paths)} parts)" if len(model.paths) > 1 else ""
    facts: dict[str, Any] = {"name": model.name, "file": model.path.name + parts, "architecture": model.architecture}
    if n_bytes:
        shares = (f"{name} {size / n_bytes:.1%}" for name, size in model.bytes_by_type.items())
        facts["parameters"] = f"{_scaled(model.n_params, ' KMBT')} in {len(model.weights):,} tensors"
        facts["weights"] = (
            f"{_scaled(n_bytes, ' kMGT')}B, {model.file_type}, {8 * n_bytes / model.n_params:.2f} bits each"
        )
        facts["bytes by type"] = ", ".join(shares)
        facts |= _slow_types(model)
    facts |= {label: metadata.get(f"{model.architecture}.{key}") for label, key in _SETTINGS.items()}
    if embedding := model.weights.get("token_embd.weight"):
        facts["vocabulary"] = embedding.shape[0]
        facts["output matrix"] = "its own" if "output.weight" in model.weights else "tied to the embedding"
    facts["tokenizer"] = ", ".join(
        str(metadata[key]) for key in ("tokenizer.ggml.model", "tokenizer.ggml.pre") if key in metadata
    )
    facts["chat template"] = "yes" if "tokenizer.chat_template" in metadata else "no"
    return {label: printable(_shown(value))[:200] for label, value in facts.items() if value}


def _slow_types(model: "Model") -> dict[str, str]:
    untuned = [tensor for tensor in model.weights.values() if held_as(tensor.type) != tensor.type]
    widened = [tensor for tensor in untuned if is_runnable(tensor.type)]
    facts = {"types that cannot run": ", ".join(sorted({t.type.name for t in untuned if not is_runnable(t.type)}))}
    if extra := sum(2 * math.prod(tensor.shape) - tensor.n_bytes for tensor in widened):
        facts["in memory"] = (
            f"{_scaled(model.n_bytes + extra, ' kMGT')}B, {_scaled(extra, ' kMGT')}B more than on disk: "
            f"{', '.join(sorted({tensor.type.name for tensor in widened}))} held as F16"
        )
    return facts


def as_text(facts: dict[str, str]) -> str:
    width = max(map(len, facts))
    return "\n".join(f"{label:<{width}}  {value}" for label, value in facts.items())


def as_html(facts: dict[str, str]) -> str:
    rows = (
        f'<tr><th>{label}</th><td style="text-align:left">{escape(text)}</td></tr>' for label, text in facts.items()
    )
    return f'<table class="tex2jax_ignore mathjax_ignore">{"".join(rows)}</table>'


def _shown(value: Any) -> str:
    if isinstance(value, list):  # one for each layer
        return " or ".join(dict.fromkeys(map(_shown, value)))
    return f"{value:,}" if type(value) is int else str(value)


def _scaled(count: int, prefixes: str) -> str:
    power = min((len(str(count)) - 1) // 3, len(prefixes) - 1)
    return f"{count / 1000**power:.4g} {prefixes[power].strip()}"
