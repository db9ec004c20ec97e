"""What a context and a back end tell each other."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from workbench.graph.ops import Attention, Heads, Program, Value

PAGE = 32  # tokens in a page of the cache
MAX_SEQUENCES = 256  # as in llama.cpp
CACHE_TYPES = ("f16", "q8_0", "q4_0")


@dataclass(frozen=True)
class Settings:
    """A context's settings, checked and with the defaults filled in."""

    n_ctx: int
    n_batch: int
    n_ubatch: int
    n_threads: int
    n_threads_batch: int
    n_gpu_layers: int | None
    flash_attn: bool
    type_k: str
    type_v: str
    backend: str

    @property
    def n_pages(self) -> int:
        """The most pages that `n_ctx` tokens can take: a sequence may waste one at its end and one where it forked.

        The lowest free page is always used first, so a back end need not commit memory to them all.
        """
        return -(-self.n_ctx // PAGE) + 2 * min(MAX_SEQUENCES, self.n_ctx)

    @property
    def n_states(self) -> int:
        """Slots of recurrent state, also used lowest first. A decode reads a sequence's slot and writes a new one."""
        return 2 * min(MAX_SEQUENCES, self.n_ctx)

    def ring_pages(self, window: int) -> int:
        """The most pages that a sequence takes in a layer with a window, while one step is added to it."""
        return (window + self.n_ubatch) // PAGE + 3

    def pages_used(self, window: int | None, n_sequences: int = 1) -> int:
        n_full = -(-self.n_ctx // PAGE)
        return min(n_full, n_sequences * self.ring_pages(window)) if window else n_full

    def cache_bytes(self, program: Program, page_bytes: Callable[[Heads], int], n_sequences: int = 1) -> int:
        """What a full cache takes. Windows and recurrent state grow with the sequences, not with their lengths."""
        paged = sum(self.pages_used(h.window, n_sequences) * page_bytes(h) for h in program.cached_layers.values())
        return paged + 2 * n_sequences * sum(4 * op.state_floats for op in program.recurrent_ops)


class Span(NamedTuple):
    """Rows of a step that continue one sequence. Position `p` is slot `p % PAGE` of page `pages[p // PAGE]`.

    Layers with a window number their pages apart, in `window_pages`, whose entries before the window mean nothing.

    Where two kernels round differently, the CPU backend chooses by `nominal_rows`: the rows that the sequence's own
    work would put in a step if it ran alone. `n_rows` will not do, since it depends on the other sequences.
    """

    row: int
    n_rows: int
    position: int
    pages: NDArray[np.int32]
    window_pages: NDArray[np.int32] = np.empty(0, np.int32)
    state_in: int = -1  # the slot of the recurrent state before these rows; -1 stands for zeros
    state_out: int = 0  # and after them; it may be the same
    nominal_rows: int = 0  # 0 stands for n_rows
    nominal_selected_rows: int = 0  # the same for the rows that get logits

    @property
    def rows(self) -> slice:
        return slice(self.row, self.row + self.n_rows)

    def get_nominal_rows(self) -> int:
        return self.nominal_rows or self.n_rows

    def seen_slots(self, window: int | None) -> NDArray[np.int32]:
        """page * PAGE + slot, for each key that any of these rows attends to."""
        first = max(0, self.position + 1 - window) if window else 0
        positions = np.arange(first, self.position + self.n_rows, dtype=np.int32)
        return (self.window_pages if window else self.pages)[positions // PAGE] * PAGE + positions % PAGE


@dataclass(frozen=True)
class Step:
    """One pass through the layers: at most `n_ubatch` tokens, every one of them checked."""

    tokens: NDArray[np.int32]
    spans: list[Span]
    selected: NDArray[np.int32]  # the rows that want logits, in order: the last few of some spans

    @cached_property
    def positions(self) -> NDArray[np.int32]:
        return np.array([p for span in self.spans for p in range(span.position, span.position + span.n_rows)], np.int32)

    @cached_property
    def slots(self) -> NDArray[np.int32]:
        """Where each row's key and value go."""
        return self._compute_slots([span.pages for span in self.spans])

    @cached_property
    def window_slots(self) -> NDArray[np.int32]:
        return self._compute_slots([span.window_pages for span in self.spans])

    def _compute_slots(self, page_tables: list[NDArray[np.int32]]) -> NDArray[np.int32]:
        """One gather for all spans, since array operations for each would dominate a batched decode step on a GPU."""
        table_starts = [0, *accumulate(map(len, page_tables[:-1]))]
        page_indices = np.repeat(table_starts, [span.n_rows for span in self.spans]) + self.positions // PAGE
        return np.asarray(np.concatenate(page_tables)[page_indices] * PAGE + self.positions % PAGE, np.int32)

    @cached_property
    def selection(self) -> "Step":
        """The selected rows as a step of their own, for the ops that work on selected values."""
        starts = np.searchsorted(self.selected, [*(span.row for span in self.spans), len(self.tokens)]).tolist()
        spans = [
            span._replace(
                row=start,
                n_rows=end - start,
                position=span.position + span.n_rows - (end - start),
                nominal_rows=span.nominal_selected_rows,
            )
            for span, (start, end) in zip(self.spans, pairwise(starts), strict=True)
            if end > start
        ]
        return Step(self.tokens[self.selected], spans, np.arange(len(self.selected), dtype=np.int32))

    def rows_of(self, value: Value) -> "Step":
        return self.selection if value.selected else self


class Memory(NamedTuple):
    """Bytes that a context takes when it is full."""

    weights: int
    cache: int
    scratch: int


class Placement(NamedTuple):
    device: str
    n_layers: int
    memory: Memory


class Backend(Protocol):
    """Pages hold rubbish, even NaN, beyond what their sequence has written; no result may depend on it."""

    @property
    def placement(self) -> list[Placement]: ...

    def run(self, step: Step, logits: NDArray[np.float32]) -> None:
        """Store the step's keys and values, and write the selected rows' logits into the contiguous `logits`."""

    def profile(self, step: Step, logits: NDArray[np.float32]) -> list[float]:
        """`run`, with the seconds that each op took."""

    def copy_page(self, source: int, target: int, windowed: bool = False) -> None:
        """In every layer with a window, or in every layer without."""

    def fill_pages(self, pages: NDArray[np.int32], values: NDArray[np.float16], windowed: bool = False) -> None:
        """Write whole pages of those layers with `values`, repeated as often as needed, in any arrangement."""

    def close(self) -> None: ...


@runtime_checkable
class BatchInvariant(Protocol):
    """A backend whose results for a sequence do not depend on the other sequences of a step."""

    def get_kernel_variant(self, nominal_rows: int, length: int) -> Hashable:
        """Equal for two prompts only if the kernels round their common tokens alike. A prompt ends at `length`."""


@runtime_checkable
class Stepwise(Protocol):
    """A back end that can stop between ops. `run` is `prepare`, then all the ops. The arrays are its device's."""

    def prepare(self, step: Step, logits: NDArray[np.float32]) -> None: ...

    def run_ops(self, start: int, stop: int) -> None: ...

    def rows(self, value: Value) -> Any:
        """A writable view of the value, for as long as it is alive."""

    def cached(self, op: Attention, slots: NDArray[np.int32]) -> tuple[Any, Any]:
        """The keys and the values in these slots, as (slots, kv heads, size): float32, or float16 on a GPU."""
