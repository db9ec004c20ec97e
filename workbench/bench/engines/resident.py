"""Time a trial in a context of this process. Our engine and llama-cpp-python go through the very same loop."""

import time
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import psutil
from numpy.typing import ArrayLike

from workbench.backends.base import MAX_SEQUENCES, PAGE, Memory
from workbench.bench.engines.base import Engine
from workbench.bench.trial import Sample, Trial
from workbench.engine.batching import Logits
from workbench.errors import InputError
from workbench.models.model import Model

MAX_OPEN = 64  # contexts, each with its threads
FILLED = MAX_SEQUENCES  # sequences from this number on are spare copies, which keep the fills


class Decoder(Protocol):
    """The part of `Context` that a benchmark uses."""

    n_vocab: int

    @property
    def memory(self) -> Memory: ...
    def decode(self, batch: Mapping[int, ArrayLike], logits: Logits) -> object: ...
    def fill_synthetic(self, sequence: int, n_tokens: int) -> None: ...
    def fork(self, source: int, target: int) -> None: ...
    def truncate(self, sequence: int, length: int) -> None: ...
    def length(self, sequence: int) -> int: ...
    def close(self) -> None: ...


@dataclass
class Slot[DecoderType: Decoder]:
    context: DecoderType
    room: int
    n_offloaded_layers: int
    # A sliding window or a recurrent state cannot be cut back, so it needs a copy at each depth, not just the deepest.
    keeps_each_depth: bool
    spares: dict[tuple[int, int], int] = field(default_factory=dict)  # by sequence and depth
    warm: bool = False
    scratch_sizes: dict[int, int] = field(default_factory=dict)  # by the length of a trial


class Resident[DecoderType: Decoder](Engine):
    """Contexts stay open while memory allows, so that taking turns costs neither a new warm-up nor a new fill."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._slots: dict[tuple[Any, ...], Slot[DecoderType]] = {}

    @abstractmethod
    def _open(self, trial: Trial, room: int) -> Slot[DecoderType]:
        """A context with `room` tokens for each sequence."""

    @abstractmethod
    def _compute_cache_bytes(self, slot: Slot[DecoderType], trial: Trial) -> int:
        """The KV cache and recurrent state that `trial` needs alone. The context is sized for other trials too."""

    @abstractmethod
    def _compute_scratch_bytes(self, slot: Slot[DecoderType], trial: Trial, capacity: int) -> int:
        """The compute buffers of a context like that of `slot`, but with `capacity` tokens for each sequence."""

    def prepare(self, trial: Trial) -> None:
        key = trial.context_key
        if key not in self._slots or self._slots[key].room < trial.length:
            self._open_slot(trial)
        slot = self._slots[key]
        if trial.length not in slot.scratch_sizes:
            capacity = trial.length + PAGE  # as `_open_slot` gives a trial that is alone
            if trial.n_ctx or capacity == slot.room:
                slot.scratch_sizes[trial.length] = slot.context.memory.scratch
            else:
                slot.scratch_sizes[trial.length] = self._compute_scratch_bytes(slot, trial, capacity)

    def _open_slot(self, trial: Trial) -> None:
        key = trial.context_key
        room = max(trial.room, trial.length) + PAGE * max(1, len(trial.depths))  # a fork may copy a fill's last page
        try:
            slot = self._open(trial, room)
        except (MemoryError, RuntimeError):
            if not self._slots:
                raise
            self._close_contexts()  # they may hold the very memory that is missing
            slot = self._open(trial, room)
        if key in self._slots:  # too small
            self._slots.pop(key).context.close()
        # Pages are taken as they are touched, and then the system would kill the process rather than refuse them.
        wanted = slot.context.memory.cache + slot.context.memory.scratch if not slot.n_offloaded_layers else 0
        while self._slots and (len(self._slots) >= MAX_OPEN or 2 * wanted > psutil.virtual_memory().available):
            self._slots.popitem()[1].context.close()  # the newest: in rounds, the oldest is the next one needed
        if wanted > (available := psutil.virtual_memory().available):
            slot.context.close()
            raise MemoryError(f"cache and scratch need {wanted / 1e9:,.1f} GB, and {available / 1e9:,.1f} GB is free")
        self._slots[key] = slot

    def _run(self, trial: Trial, time_limit: float | None) -> Sample:
        if trial.depth and 2 * trial.n_parallel > MAX_SEQUENCES:
            raise InputError(f"at depth, n_parallel is at most {MAX_SEQUENCES // 2}: each sequence has a spare copy")
        self.prepare(trial)
        slot = self._slots[trial.context_key]
        run = _Run(slot, trial, time_limit)
        try:
            if not slot.warm:
                run.warm_up(whole=slot.n_offloaded_layers > 0)
                slot.warm = True
            prefill, steps = run.timed()
            resident = psutil.Process().memory_info().rss
        finally:
            run.clear()
        scratch = slot.scratch_sizes[trial.length]
        memory = slot.context.memory.weights + self._compute_cache_bytes(slot, trial) + scratch
        return Sample(prefill, sum(steps), steps, memory, scratch, resident, slot.n_offloaded_layers)

    def close(self) -> None:
        self._close_contexts()

    def _close_contexts(self) -> None:
        while self._slots:
            self._slots.popitem()[1].context.close()


class _Run:
    """As llama-batched-bench does: random tokens, and logits for a prompt's last token and each generated one."""

    def __init__(self, slot: Slot[Any], trial: Trial, time_limit: float | None) -> None:
        self.slot = slot
        self.context: Decoder = slot.context
        self.trial = trial
        self.random = np.random.default_rng(0)
        self.deadline = None if time_limit is None else time.perf_counter() + time_limit

    def warm_up(self, whole: bool) -> None:
        """A few tokens touch every weight and wake the threads. A GPU also has work to do for each new shape."""
        if whole:
            self.timed()
        else:
            self.feed(range(1), min(self.trial.n_prompt, 16), "last")
            self.feed(range(1), min(self.trial.n_gen, 1), "last")
        self.clear()

    def timed(self) -> tuple[float, tuple[float, ...]]:
        trial = self.trial
        for sequence in range(trial.n_prompts if trial.depth else 0):
            self.reach_depth(sequence)
        prefill = self.feed(range(trial.n_prompts), trial.n_prompt, "last")
        for sequence in range(trial.n_prompts, trial.n_parallel if self.context.length(0) else 0):
            self.context.fork(0, sequence)
        together = range(trial.n_parallel)
        groups = [range(s, s + 1) for s in together] if trial.separate_decode else [together]
        return prefill, tuple(self.feed(group, 1, "last") for group in groups for _ in range(trial.n_gen))

    def reach_depth(self, sequence: int) -> None:
        """Start from the fills so far, and compute only what they lack. No two timed sequences share pages."""
        context, depth, spares, each = self.context, self.trial.depth, self.slot.spares, self.slot.keeps_each_depth
        for stop in [*(stop for stop in self.trial.depths if each and stop < depth), depth]:
            spare = spares.setdefault((sequence, stop if each else 0), FILLED + len(spares))
            if context.length(spare):
                context.fork(spare, sequence)
            if (lacking := stop - context.length(sequence)) > 0:
                if self.trial.depth_fill == "synthetic":
                    context.fill_synthetic(sequence, lacking)
                else:
                    self.feed(range(sequence, sequence + 1), lacking, "none")
                context.fork(sequence, spare)
        if context.length(sequence) > depth:
            context.truncate(sequence, depth)

    def feed(self, sequences: range, count: int, logits: Logits) -> float:
        """Give each sequence `count` tokens, and return the seconds spent in the engine."""
        tokens = self.random.integers(self.context.n_vocab, size=len(sequences) * count, dtype=np.int32)
        one_pass = min(self.trial.n_ubatch or self.trial.n_batch, self.trial.n_batch)
        # Under a time limit, look at the clock between passes, but not so often that the calls themselves count.
        size = max(len(tokens), 1) if self.deadline is None else one_pass * -(-64 // one_pass)
        seconds = 0.0
        for start in range(0, len(tokens), size):
            end = min(start + size, len(tokens))
            owners = range(start // count, -(-end // count))
            batch = {sequences[n]: tokens[max(start, n * count) : min(end, (n + 1) * count)] for n in owners}
            began = time.perf_counter()
            if self.deadline is not None and began > self.deadline:
                raise TimeoutError
            self.context.decode(batch, logits if end // count > start // count else "none")
            seconds += time.perf_counter() - began
        return seconds

    def clear(self) -> None:
        for sequence in range(self.trial.n_parallel):
            self.context.truncate(sequence, 0)
