"""`Context.generate`: check the request, then decode and sample, step by step, until every prompt is done."""

import secrets
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.random import default_rng
from numpy.typing import NDArray

from workbench.engine.batching import Chunk, Logits
from workbench.engine.completion import Generation, Generations, Writer
from workbench.engine.prompts import Prompts, encode_prompts, tokenizer_if_any
from workbench.engine.sampling import NOT_FINITE, RepeatPenalty, Sampler
from workbench.engine.scheduling import Job, Scheduler
from workbench.engine.settings import MAX_CONTEXT, whole_number
from workbench.engine.speculation import Guesser
from workbench.errors import InputError, ModelError
from workbench.models.model import Model
from workbench.models.tokenizer import Tokenizer

if TYPE_CHECKING:
    from workbench.engine.context import Context

__all__ = ["Generation", "Prompts", "generate"]

SUPPRESS_TOKENS_KEY = "tokenizer.ggml.suppress_tokens"


def generate(
    context: "Context",
    prompts: Prompts,
    max_tokens: int | Sequence[int] | None = 64,
    temperature: float = 0.0,
    *,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    repeat_penalty: float = 1.0,
    repeat_last_n: int = 64,
    seed: int | Sequence[int] | None = None,
    stop: str | Sequence[str] = (),
    ignore_eos: bool = False,
    chat: bool = False,
    on_text: Callable[[int, str], object] | None = None,
    n_parallel: int = 64,
    after: int | None = None,
    speculate: bool = False,
) -> Generations:
    """docs/generation.md describes the options."""
    started, sampler = time.perf_counter(), Sampler(context.n_vocab, temperature, top_k, top_p, min_p)
    penalty = RepeatPenalty(repeat_penalty, repeat_last_n)
    stops = checked_stops(stop)
    if on_text is not None and not callable(on_text):
        raise InputError(f"on_text must be a function of a prompt's index and new text, not {on_text!r:.40}")
    if after is not None and context.is_synthetic(after):
        raise InputError(f"sequence {after} holds synthetic tokens, which are only for timing; it cannot generate")
    all_ids = encode_prompts(context.model, prompts, context.n_vocab, context.n_free, chat, continues=after is not None)
    limits = _one_each("max_tokens", MAX_CONTEXT if max_tokens is None else max_tokens, len(all_ids))
    seeds = _one_each("seed", secrets.randbits(32) if seed is None else seed, len(all_ids), step=1)
    tokenizer = context.model.tokenizer if stops else tokenizer_if_any(context.model)

    results, jobs = Generations(map(Generation, all_ids, seeds)), []
    for index, (result, limit) in enumerate(zip(results, limits, strict=True)):
        writer = Writer(result, limit, tokenizer, stops, partial(on_text, index) if on_text else None, started)
        if not limit:
            writer.finish("max_tokens")
            continue
        guesser = Guesser(result.prompt_tokens) if speculate and context.can_rewind else None
        jobs.append(Job(list(result.prompt_tokens), writer, default_rng(result.seed), guesser))

    scheduler = Scheduler(context, jobs, whole_number("n_parallel", n_parallel, 1), after)
    banned = _list_banned_tokens(context.model, tokenizer, context.n_vocab, ignore_eos)
    while step := scheduler.next_step():
        for job, chosen in _choose(context, step, sampler, penalty, banned).items():
            scheduler.advance(job, len(step[job]), n_wrong=_accept(job, chosen))
    return results


def checked_stops(stop: Any) -> list[str]:
    stops = [] if stop is None else list(stop) if isinstance(stop, list | tuple) else [stop]
    if not all(isinstance(text, str) and text for text in stops):
        raise InputError(f"stop must be a string or a list of strings, none of them empty, not {stop!r:.40}")
    return sorted(stops)


def _list_banned_tokens(model: Model, tokenizer: Tokenizer | None, n_vocab: int, ignore_eos: bool) -> list[int]:
    """As in llama.cpp, suppressed tokens are masked when sampling, and ids outside the vocabulary are ignored."""
    suppressed = model.metadata.get(SUPPRESS_TOKENS_KEY, [])
    if not isinstance(suppressed, list) or not all(type(token) is int for token in suppressed):
        raise ModelError(f"{model.path}: {SUPPRESS_TOKENS_KEY} must be an array of token ids, not {suppressed!r:.40}")
    banned = set(suppressed)
    if tokenizer:
        banned.update(tokenizer.end_ids if ignore_eos else ())
        banned.update(range(tokenizer.n_vocab, n_vocab))  # rows that only pad the output matrix
    token_ids = sorted(token for token in banned if 0 <= token < n_vocab)
    if len(token_ids) == n_vocab:
        raise ModelError(f"{model.path}: {SUPPRESS_TOKENS_KEY} leaves no token to generate")
    return token_ids


def _choose(
    context: "Context", step: dict[Job, Chunk], sampler: Sampler, penalty: RepeatPenalty, banned: list[int]
) -> dict[Job, Iterable[int]]:
    """Decode, and give each job its next tokens. They are sampled lazily: rows after a wrong guess are not needed."""
    # Adjacent sequences that use the same kernels share one pass over the weights.
    batch = {job.sequence: step[job] for job in sorted(step, key=lambda job: step[job].nominal_rows)}
    wanted: dict[int, Logits] = {
        job.sequence: "all" if job.guesses else "last" if len(tokens) == job.n_pending else "none"
        for job, tokens in step.items()
    }
    on_gpu = context.settings.n_gpu_layers and not context.attention
    is_plain_argmax = sampler.is_greedy and not banned and not penalty.is_enabled
    if on_gpu and is_plain_argmax and set(wanted.values()) == {"last"}:
        likeliest = context.decode_greedy(batch)  # the logits stay there
        if min(likeliest.values()) < 0:
            raise ModelError(NOT_FINITE)
        return {job: [likeliest[job.sequence]] for job in step}
    logits = context.decode(batch, wanted)
    for rows in logits.values() if banned else ():
        rows[:, banned] = -np.inf

    def sample(job: Job, row: NDArray[np.float32]) -> int:
        return sampler(penalty.apply(row, job.tokens), job.rng)

    return {job: map(partial(sample, job), logits[job.sequence]) for job in step}


def _accept(job: Job, chosen: Iterable[int]) -> int:
    """Write tokens up to the first that was not guessed. Returns how many guesses are left over."""
    result, n_right = job.writer.result, 0
    for token in chosen:
        job.tokens.append(token)
        job.writer.add(token)
        if job.guesser:
            job.guesser.append(token)
        if result.finish_reason or job.guesses[n_right : n_right + 1] != [token]:
            break
        n_right += 1
    result.n_guessed += len(job.guesses)
    result.n_accepted += n_right
    return len(job.guesses) - n_right


def _one_each(name: str, value: Any, n_prompts: int, step: int = 0) -> list[int]:
    check = partial(whole_number, name, most=2**64)
    value = value.tolist() if hasattr(value, "tolist") else value  # from NumPy or pandas
    if not isinstance(value, list | tuple | range):
        first = check(value)
        return [first + step * index for index in range(n_prompts)]
    if len(value) != n_prompts:
        raise InputError(f"{name} has {len(value):,} values for {n_prompts:,} prompts; give one, or one for each")
    return list(map(check, value))
