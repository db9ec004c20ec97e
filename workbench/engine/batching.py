"""Cut the tokens of many sequences into steps."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from workbench.backends.base import Span, Step
from workbench.engine.cache import PagedCache

type Batch = Mapping[int, ArrayLike]
type Logits = Literal["last", "all", "none"]


class Chunk(list[int]):
    """Tokens whose number the scheduler chose, to be computed as if the sequence had submitted `nominal_rows`."""

    def __init__(self, tokens: Iterable[int], nominal_rows: int) -> None:
        super().__init__(tokens)
        self.nominal_rows = nominal_rows


class Request(NamedTuple):
    sequence: int
    tokens: NDArray[np.int32]
    n_logits: int  # how many of the tokens, counted from the end, get logits
    nominal_rows: int  # see `Span`


def cut_into_steps(requests: list[Request], before: PagedCache, after: PagedCache) -> Iterator[Step]:
    """Lay the tokens end to end, cut them every `n_batch`, and cut each piece every `n_ubatch`.

    `after` is the cache with room for them.
    """
    n_batch, n_ubatch = after.settings.n_batch, after.settings.n_ubatch
    pieces: list[NDArray[np.int32]] = []
    spans: list[Span] = []
    selected: list[int] = []
    n_rows = n_done = 0
    for sequence, tokens, n_logits, nominal_rows in requests:
        held, state = after[sequence], before[sequence].state
        while len(tokens):
            room = min(n_ubatch - n_rows, n_batch - n_done % n_batch)
            count = min(room, len(tokens))
            pieces.append(tokens[:count])
            span = Span(
                row=n_rows,
                n_rows=count,
                position=held.length - len(tokens),
                pages=held.pages,
                window_pages=held.window_pages,
                state_in=state,
                state_out=held.state,
                nominal_rows=nominal_rows,
                nominal_selected_rows=min(nominal_rows, n_logits),
            )
            spans.append(span)
            selected += range(n_rows + max(0, len(tokens) - n_logits), n_rows + count)
            tokens, n_rows, n_done, state = tokens[count:], n_rows + count, n_done + count, held.state
            if count == room:
                yield Step(np.concatenate(pieces), spans, np.array(selected, np.int32))
                pieces, spans, selected, n_rows = [], [], [], 0
    if pieces:
        yield Step(np.concatenate(pieces), spans, np.array(selected, np.int32))
