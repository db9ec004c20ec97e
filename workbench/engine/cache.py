"""Which pages, and which slot of recurrent state, belong to which sequence. The bytes are the back end's.

A `PagedCache` never changes: each method returns a new one, and new tokens are only ever written to pages and slots
that the old one does not use. The context adopts it once the work is done, so a full cache or an interrupt leaves
every sequence as it was.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count, takewhile
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench.backends.base import MAX_SEQUENCES, PAGE, Settings
from workbench.errors import CacheFullError, InputError

type Pages = NDArray[np.int32]
NO_PAGES: Pages = np.empty(0, np.int32)


@dataclass(frozen=True)
class Sequence:
    length: int = 0
    pages: Pages = field(default_factory=lambda: NO_PAGES)
    window_pages: Pages = field(default_factory=lambda: NO_PAGES)
    n_released: int = 0  # of the window pages, from the first on
    state: int = -1
    n_shared: int = 0  # leading tokens that it has in common with the sequence before it in the cache
    n_real: int | None = None  # where synthetic tokens begin, if there are any


EMPTY = Sequence()


class InternalId(int):
    """The id of a sequence that `generate` owns. It is negative, so no caller of the context can name it."""


class Copy(NamedTuple):
    source: int
    target: int
    windowed: bool


class Pool:
    """Hands out the pages that no sequence holds, lowest first."""

    def __init__(self, n_pages: int, held: list[tuple[Pages, int]], windowed: bool) -> None:
        """`held` is each sequence's pages and length."""
        self.filled = np.zeros(n_pages, np.int64)  # how far any sequence reads each page
        self.filled[np.concatenate([NO_PAGES, *(pages[:-1] for pages, _ in held)])] = PAGE
        for pages, length in held:
            self.filled[pages[-1]] = max(self.filled[pages[-1]], (length - 1) % PAGE + 1)
        self.free = np.flatnonzero(self.filled == 0).astype(np.int32)
        self.windowed, self.copies = windowed, list[Copy]()

    def grown(self, pages: Pages, length: int, n_more: int, ring: int) -> Pages:
        """`pages` with room for more tokens. It gains `ring` different pages at most, which then take turns."""
        # Copy on write: the rest of a half-filled page may be another sequence's.
        shared = bool(length % PAGE and self.filled[pages[-1]] > length % PAGE)
        if length % PAGE and not shared:
            self.filled[pages[-1]] = PAGE
        if not (n_new := -(-(length + n_more) // PAGE) - len(pages) + shared):
            return pages
        if min(n_new, ring) > len(self.free):
            raise CacheFullError("the cache has no free page; raise n_ctx, or free a sequence")
        taken, self.free = np.split(self.free, [min(n_new, ring)])
        if shared:
            self.copies.append(Copy(int(pages[-1]), int(taken[0]), self.windowed))
        return np.concatenate([pages[: len(pages) - shared], np.resize(taken, n_new)])


@dataclass(frozen=True)
class PagedCache:
    """Forks stand next to each other in `sequences`, like words in a dictionary, so `n_shared` counts every overlap."""

    settings: Settings
    window: int = 0
    recurrent: bool = False
    sequences: Mapping[int, Sequence] = field(default_factory=dict)

    def __getitem__(self, sequence: int) -> Sequence:
        return self.sequences.get(sequence, EMPTY)

    @cached_property
    def n_used(self) -> int:
        """Tokens held, counting those that forks share once."""
        return sum(held.length - held.n_shared for held in self.sequences.values())

    def extended(self, counts: Mapping[int, int]) -> tuple["PagedCache", list[Copy]]:
        """The cache with room for more tokens, and the pages to copy before they are written."""
        n_ctx, n_pages, everyone = self.settings.n_ctx, self.settings.n_pages, self.sequences.values()
        if self.n_used + (wanted := sum(counts.values())) > n_ctx:
            raise CacheFullError(
                f"{wanted:,} more tokens do not fit beside the {self.n_used:,} in a context of n_ctx={n_ctx:,}; "
                "raise n_ctx, or free a sequence"
            )
        pools = [Pool(n_pages, [(held.pages, held.length) for held in everyone], False)]
        if self.window:
            pools.append(
                Pool(n_pages, [(held.window_pages[held.n_released :], held.length) for held in everyone], True)
            )
        taken_states = {held.state for held in everyone}
        free_states, changed = (state for state in count() if state not in taken_states), {}
        for sequence, n_more in counts.items():
            if not n_more:
                continue
            held = self[sequence]
            length, window_pages, n_released = held.length + n_more, NO_PAGES, 0
            pages = pools[0].grown(held.pages, held.length, n_more, n_pages)
            if self.window:
                ring = self.settings.ring_pages(self.window)
                window_pages = pools[1].grown(held.window_pages, held.length, n_more, ring)
                # A page more than the window needs is kept, so that a few tokens can always be taken back.
                n_released = max(held.n_released, (length - self.window) // PAGE - 1)
            state = next(free_states) if self.recurrent else -1
            changed[sequence] = Sequence(length, pages, window_pages, n_released, state, held.n_shared, held.n_real)
        return self.updated(changed), [copy for pool in pools for copy in pool.copies]

    def forked(self, source: int, target: int) -> "PagedCache":
        if source == target:
            return self
        order = list(self.truncated(target, 0).sequences.items())
        at = [sequence for sequence, _ in order].index(source)
        order.insert(at + 1, (target, replace(self[source], n_shared=self[source].length)))
        return self._holding(dict(order))

    def truncated(self, sequence: int, length: int) -> "PagedCache":
        held, n_pages = self[sequence], -(-length // PAGE)
        lost_window = held.n_released and length + 1 - self.window < held.n_released * PAGE
        if 0 < length < held.length and (self.recurrent or lost_window):
            lost = "its recurrent layers keep no past state" if self.recurrent else "its sliding window has moved on"
            raise InputError(
                f"sequence {sequence} cannot go back from {held.length:,} tokens to {length:,}, because {lost}; "
                "fork it at the length that you want to return to"
            )
        n_real = held.n_real if held.n_real is not None and held.n_real < length else None
        pages, window_pages = held.pages[:n_pages], held.window_pages[:n_pages]
        order, at = list(self.sequences.items()), [*self.sequences, sequence].index(sequence)
        # It moves behind the sequences that shared more with it than it keeps, which must stay beside each other.
        passed = list(takewhile(lambda entry: entry[1].n_shared > length, order[at + 1 :]))
        if passed:
            passed[0] = passed[0][0], replace(passed[0][1], n_shared=min(held.n_shared, passed[0][1].n_shared))
        n_shared = length if passed else min(length, held.n_shared)
        kept = Sequence(length, pages, window_pages, held.n_released, held.state, n_shared, n_real)
        return self._holding(dict([*order[:at], *passed, (sequence, kept), *order[at + 1 + len(passed) :]]))

    def drop_internal_sequences(self, kept_ids: Collection[int] = ()) -> "PagedCache":
        cache = self
        for sequence in self.sequences:
            if isinstance(sequence, InternalId) and sequence not in kept_ids:
                cache = cache.truncated(sequence, 0)
        return cache

    def updated(self, changed: Mapping[int, Sequence]) -> "PagedCache":
        return self._holding({**self.sequences, **changed})

    def _holding(self, sequences: Mapping[int, Sequence]) -> "PagedCache":
        sequences = {sequence: held for sequence, held in sequences.items() if held.length}
        if len(sequences) > MAX_SEQUENCES:
            raise CacheFullError(f"a context holds at most {MAX_SEQUENCES} sequences; free one first")
        return PagedCache(self.settings, self.window, self.recurrent, sequences)
