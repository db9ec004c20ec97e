"""Perplexity and KL divergence, by llama-perplexity's method.

The text is cut into chunks of `n_ctx` tokens. Each starts from an empty sequence, and only its second half is scored,
so that every prediction has some context.
"""

import math
import os
from collections.abc import Generator
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from importlib.resources import files
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from workbench.bench.progress import progress_bar
from workbench.engine.context import Context
from workbench.engine.prompts import tokenizer_if_any
from workbench.engine.settings import MAX_CONTEXT, token_ids, whole_number
from workbench.errors import CacheFullError, InputError
from workbench.models.load import load
from workbench.models.model import Model
from workbench.models.summary import as_html

type Subject = Context | Model | str | os.PathLike[str]
ROWS_AT_ONCE = 256  # bounds the logits held, which are up to 1 MB a row


@dataclass(frozen=True)
class Perplexity:
    value: float
    error: float  # one standard error, as llama-perplexity prints
    n_tokens: int

    @classmethod
    def of(cls, losses: ArrayLike) -> "Perplexity":
        mean, error = _mean_and_error(losses)
        value = float(np.exp(np.minimum(mean, 700)))
        return cls(value, value * error, np.size(losses))

    def __float__(self) -> float:
        return self.value

    def __str__(self) -> str:
        return f"{self.value:,.3f} ± {self.error:,.3f}"

    def _repr_html_(self) -> str:
        return as_html({"perplexity": str(self), "tokens scored": f"{self.n_tokens:,}"})


@dataclass(frozen=True)
class Divergence:
    mean: float  # in nats
    error: float
    percentile_99: float
    same_top: float  # the share of tokens for which both find the same next token likeliest
    base_perplexity: Perplexity
    perplexity: Perplexity

    def __float__(self) -> float:
        return self.mean

    def __str__(self) -> str:
        return f"{self.mean:.2g} ± {self.error:.1g}"

    def _repr_html_(self) -> str:
        return as_html({
            "mean KL divergence, nats": str(self), "99th percentile": f"{self.percentile_99:.2g}",
            "same likeliest token": f"{self.same_top:.1%}", "perplexity": str(self.perplexity),
            "the base's perplexity": str(self.base_perplexity), "tokens scored": f"{self.perplexity.n_tokens:,}",
        })  # fmt: skip


def perplexity(
    model: Subject, text: str | ArrayLike | None = None, n_ctx: int = 512, n_chunks: int | None = None, **settings: Any
) -> Perplexity:
    """How well a model, or a context, predicts a text or its ids. Without a text, a short built-in one is used."""
    with _opened(model, n_ctx, settings) as context:
        chunks = _chunks(context, text, n_ctx, n_chunks)
        with closing(_predictions(context, chunks, show=None)) as predictions:
            return Perplexity.of([_log_total(logits)[0] - logits[token] for logits, token in predictions])


def kl_divergence(
    base: Subject,
    other: Subject,
    text: str | ArrayLike | None = None,
    n_ctx: int = 512,
    n_chunks: int | None = None,
    **settings: Any,
) -> Divergence:
    """How far `other`'s predictions are from `base`'s. `settings` apply to `other` alone."""
    rows = []
    with _opened(base, n_ctx, {}) as first, _opened(other, n_ctx, settings) as second:
        vocabularies = [each.model.metadata.get("tokenizer.ggml.tokens") for each in (first, second)]
        if first.n_vocab != second.n_vocab or vocabularies[0] != vocabularies[1]:
            raise InputError(f"{first.model.name} and {second.model.name} have different vocabularies")
        chunks = _chunks(first, text, n_ctx, n_chunks)
        with closing(_predictions(first, chunks, None)) as exact, closing(_predictions(second, chunks, False)) as rough:
            for (p, token), (q, _) in zip(exact, rough, strict=True):
                (log_p_total, weights), (log_q_total, _) = _log_total(p), _log_total(q)
                kl = (weights * (p - q)).sum(dtype=float) / weights.sum(dtype=float) - log_p_total + log_q_total
                rows.append((kl, p.argmax() == q.argmax(), log_p_total - p[token], log_q_total - q[token]))
    kls, same_top, *losses = np.array(rows).T
    kls = np.maximum(kls, 0)  # rounding can take a row just below
    tail = float(np.percentile(kls, 99))
    return Divergence(*_mean_and_error(kls), tail, float(same_top.mean()), *map(Perplexity.of, losses))


def _opened(subject: Subject, n_ctx: int, settings: dict[str, Any]) -> AbstractContextManager[Context]:
    whole_number("n_ctx", n_ctx, 5, MAX_CONTEXT)
    if not isinstance(subject, Context):
        return Context(load(subject), n_ctx, **settings)
    if settings:
        raise InputError(f"a context already has its settings; give {', '.join(settings)} with a model instead")
    if subject.n_free < n_ctx - 1:
        raise CacheFullError(f"the context has room for chunks of {subject.n_free:,} tokens; lower n_ctx={n_ctx:,}")
    return nullcontext(subject)


def _chunks(context: Context, text: str | ArrayLike | None, n_ctx: int, n_chunks: int | None) -> NDArray[np.int32]:
    if text is None:
        text = (files("workbench") / "data" / "sample.txt").read_text("utf-8")
    tokens = context.model.tokenizer.encode(text) if isinstance(text, str) else text
    ids = token_ids("a text that is not a string", tokens, context.n_vocab)
    if len(ids) < n_ctx:
        raise InputError(
            f"the text has {len(ids):,} tokens, less than a chunk; give more text, or lower n_ctx={n_ctx:,}"
        )
    chunks = ids[: len(ids) // n_ctx * n_ctx].reshape(-1, n_ctx)
    if (tokenizer := tokenizer_if_any(context.model)) and tokenizer.opening:
        chunks[:, 0] = tokenizer.opening
    return chunks if n_chunks is None else chunks[: whole_number("n_chunks", n_chunks, 1)]


def _predictions(
    context: Context, chunks: NDArray[np.int32], show: bool | None
) -> Generator[tuple[NDArray[np.float32], int], None, None]:
    """Each scored row of logits, with the token that really came next."""
    sequence, n_ctx = next(i for i in count() if not context.length(i)), chunks.shape[1]
    with progress_bar(len(chunks), show, "Scoring", "chunk") as progress:
        for chunk in chunks:
            try:
                context.decode({sequence: chunk[: n_ctx // 2]}, "none")
                for start in range(n_ctx // 2, n_ctx - 1, ROWS_AT_ONCE):
                    following = chunk[start + 1 : start + 1 + ROWS_AT_ONCE]
                    logits = context.decode({sequence: chunk[start : start + len(following)]}, "all")[sequence]
                    yield from zip(logits, following, strict=True)
            finally:
                context.free(sequence)
            progress.update()


def _log_total(logits: NDArray[np.float32]) -> tuple[np.float64, NDArray[np.float32]]:
    """log Σ exp(logits), and weights in proportion to the probabilities."""
    weights = np.exp(logits - (top := logits.max()))
    return top + np.log(weights.sum(dtype=np.float64)), weights


def _mean_and_error(values: Any) -> tuple[float, float]:
    return float(np.mean(values)), float(np.std(values, ddof=1)) / math.sqrt(len(values))
