"""Continuous batching: which prompts hold a sequence, and which of their tokens go into the next step.

A prefix that prompts share is computed by the first of them, which leaves a fork of itself there for the others.
Only `fork` is needed, so this also works where old tokens cannot be taken back.

The schedule changes no logit on the CPU: however a job's tokens are cut, shared or recomputed, each is computed by the
kernels that it would get if the job ran alone.
"""

from collections import defaultdict, deque
from dataclasses import dataclass, field
from itertools import compress, count, islice
from operator import ne
from typing import TYPE_CHECKING

import numpy as np

from workbench.backends.base import MAX_SEQUENCES
from workbench.engine.batching import Chunk
from workbench.engine.cache import InternalId
from workbench.engine.completion import Writer
from workbench.engine.speculation import Guesser
from workbench.errors import CacheFullError

if TYPE_CHECKING:
    from workbench.engine.context import Context

MIN_SHARED = 8  # sharing takes a step of its own, which fewer tokens do not repay
HEADROOM = 128  # room kept for each stream's next tokens; if they outgrow the cache, the newest starts again later


@dataclass(eq=False)
class Prefix:
    length: int
    n_users: int


@dataclass(eq=False)
class Job:
    tokens: list[int]  # the prompt, and what has been generated
    writer: Writer
    rng: np.random.Generator
    guesser: Guesser | None
    prefixes: list[Prefix] = field(default_factory=list)  # shortest first
    sequence: int = -1
    n_held: int = 0  # how many of the tokens are in the cache
    guesses: list[int] = field(default_factory=list)

    @property
    def n_pending(self) -> int:
        return len(self.tokens) - self.n_held

    @property
    def n_prompt_tokens(self) -> int:
        return len(self.writer.result.prompt_tokens)

    def get_next_chunk(self, max_end: int) -> Chunk:
        """Prompt tokens or generated tokens, never both: after preemption, each is recomputed as it was at first."""
        if self.n_held < self.n_prompt_tokens:
            return Chunk(self.tokens[self.n_held : min(max_end, self.n_prompt_tokens)], self.n_prompt_tokens)
        return Chunk(self.tokens[self.n_held : max_end], 1)


def find_prefixes(jobs: list[Job]) -> None:
    """Sorted, the prompts that share a prefix are neighbours. Each keeps its last token, whose logits it needs."""
    groups = [(sorted(jobs, key=lambda job: job.tokens), 0)]
    while groups:
        group, n_before = groups.pop()
        if len(group) < 2:
            continue
        first, last = group[0].tokens, group[-1].tokens
        length = next(compress(count(), map(ne, first, last)), len(first))
        usable = min(length, len(first) - 1)
        if usable - n_before >= MIN_SHARED:
            prefix, n_before = Prefix(usable, len(group)), usable
            for job in group:
                job.prefixes.append(prefix)
        branches: dict[int, list[Job]] = {}
        for job in group:
            if len(job.tokens) > length:
                branches.setdefault(job.tokens[length], []).append(job)
        groups += [(branch, n_before) for branch in branches.values()]


class Scheduler:
    def __init__(self, context: "Context", jobs: list[Job], n_parallel: int, after: int | None) -> None:
        self.context, self.after = context, after
        self.waiting, self.running = deque(jobs), list[Job]()
        self.saved: dict[Prefix, int] = {}  # the sequence that holds each
        used_ids = context._cache.sequences  # with those of a `generate` whose callback made this call
        unused_ids = (InternalId(i) for i in count(-1, -1) if i not in used_ids)
        self.spare: list[int] = list(islice(unused_ids, MAX_SEQUENCES - len(used_ids)))
        n_reserved = 1 if after is None else 2
        self.n_parallel = min(n_parallel, context.settings.n_batch, len(self.spare) - n_reserved)
        if self.n_parallel < 1:
            raise CacheFullError(
                f"generating needs {n_reserved + 1} of a context's {MAX_SEQUENCES} sequences; free some first"
            )
        if after is not None and jobs:
            self.after = self._take_sequence()  # a callback may change the caller's sequence
            context.fork(after, self.after)
        position = 0 if after is None else context.length(after)
        jobs_by_variant = defaultdict(list)
        for job in jobs:
            jobs_by_variant[context._get_kernel_variant(job.n_prompt_tokens, position)].append(job)
        for group in jobs_by_variant.values():
            find_prefixes(group)

    def next_step(self) -> dict[Job, Chunk]:
        """The tokens to decode: one for each stream first, then pieces of prompts, then guesses. Empty when done."""
        self._admit()
        while (n_free := self.context.n_free) < len(self.running):
            self._make_room()
            if not self.running:
                self._admit()
        budget, step, claimed = min(self.context.settings.n_batch, n_free), {}, set()
        for job in sorted(self.running, key=lambda job: job.n_pending > 1):
            ahead = self._skip_saved(job)
            if budget and ahead not in claimed:
                claimed.update([ahead] if ahead else [])
                end = min(ahead.length if ahead else len(job.tokens), job.n_held + budget)
                step[job], job.guesses = job.get_next_chunk(end), []
                budget -= len(step[job])
        for job in step:
            if job.guesser and job.n_pending == 1 and job.n_held >= job.n_prompt_tokens:
                job.guesses = job.guesser.guess(min(budget, job.writer.n_left - 1), len(step))
                step[job] += job.guesses
                budget -= len(job.guesses)
        return step

    def advance(self, job: Job, n_decoded: int, n_wrong: int) -> None:
        """After a step: take back the wrong guesses, and keep what other prompts will need."""
        job.n_held += n_decoded - n_wrong
        if job.writer.result.finish_reason:
            return self._retire(job)
        if n_wrong:
            self.context.truncate(job.sequence, self.context.length(job.sequence) - n_wrong)
        for prefix in job.prefixes:
            if prefix.length == job.n_held and prefix.n_users > 1 and prefix not in self.saved:
                self.saved[prefix] = self._take_sequence()
                self.context.fork(job.sequence, self.saved[prefix])

    def _admit(self) -> None:
        if not self.waiting or len(self.running) == self.n_parallel:
            return
        known = set(self.saved)

        def room_needed(job: Job) -> int:
            n_known = max([job.n_held, *(prefix.length for prefix in job.prefixes if prefix in known)])
            known.update(prefix for prefix in job.prefixes if prefix.length > job.n_held)
            return len(job.tokens) - n_known + min(job.writer.n_left - 1, HEADROOM)

        room = self.context.n_free - sum(map(room_needed, self.running))
        while self.waiting and len(self.running) < self.n_parallel:
            room -= room_needed(self.waiting[0])
            if room < 0 and self.running:
                break
            job = self.waiting.popleft()
            job.sequence, job.n_held = self._take_sequence(), 0
            self.running.append(job)
            if self.after is not None:
                self.context.fork(self.after, job.sequence)

    def _skip_saved(self, job: Job) -> Prefix | None:
        """Jump to the longest prefix that is ready, and return the next one that is not."""
        ahead = None
        for prefix in reversed(job.prefixes):
            if prefix.length <= job.n_held:
                break
            if prefix in self.saved:
                self.context.fork(self.saved[prefix], job.sequence)
                if not job.writer.result.tokens:
                    job.writer.result.n_shared += prefix.length - job.n_held
                job.n_held = prefix.length
                break
            ahead = prefix
        return ahead

    def _make_room(self) -> None:
        newest = self.running[-1]
        if len(self.running) > 1:
            self._release(self.running.pop().sequence)
            newest.n_held = 0
            self.waiting.appendleft(newest)
        elif self.saved:
            self._release(self.saved.popitem()[1])
        else:
            newest.writer.finish("n_ctx")
            self._retire(newest)

    def _retire(self, job: Job) -> None:
        self.running.remove(job)
        self._release(job.sequence)
        for prefix in job.prefixes:
            prefix.n_users -= 1
            if not prefix.n_users and prefix in self.saved:
                self._release(self.saved.pop(prefix))

    def _take_sequence(self) -> int:
        if not self.spare:
            self._release(self.saved.popitem()[1])
        return self.spare.pop()

    def _release(self, sequence: int) -> None:
        self.context.free(sequence)
        self.spare.append(sequence)
