"""Divides a step's attention into tasks, for the model and for `wb.flash_attention` alike."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from workbench.backends.base import MAX_SEQUENCES, PAGE, Span
from workbench.backends.cpu.memory import Floats, allocate
from workbench.backends.cpu.team import Stage
from workbench.graph.ops import Heads
from workbench.kernels.cpu import attention as kernels
from workbench.kernels.cpu.isa import Isa
from workbench.kernels.cpu.library import Kernel
from workbench.kernels.cpu.pages import PageFormat

SEGMENT_KEYS = kernels.SEGMENT_PAGES * PAGE
MIN_SPLIT_KEYS = 2 * SEGMENT_KEYS  # below this, splitting does not repay the merge stage
MAX_SPLIT_TOKENS = 16  # a step with more tokens has enough tasks without splitting
NO_WINDOW = 1 << 30


class AttentionPlan:
    """Fixed buffers that say what each task does. The division into tasks changes no result."""

    def __init__(
        self, isa: Isa, page_format: PageFormat, heads: Heads, n_tokens: int, n_keys: int, flash: bool = True
    ) -> None:
        self.isa, self.page_format, self.heads = isa, page_format, heads
        self.run_tokens = max(1, kernels.TASK_ROWS // heads.group)
        self.scratch_floats = kernels.scratch_floats(isa, heads.group, heads.key_size, heads.value_size)
        n_pages, self.window = -(-n_keys // PAGE), min(heads.window or NO_WINDOW, NO_WINDOW)
        self.matrix_pages = 0 if flash else min(n_pages, (self.window + self.run_tokens) // PAGE + 2)
        self.matrix = allocate(n_tokens * heads.n_query * self.matrix_pages * PAGE)
        n_split_tokens = min(n_tokens, MAX_SPLIT_TOKENS)
        n_parts = n_split_tokens * heads.n_query * self._count_splits(n_split_tokens, n_keys)
        self.parts = allocate(n_parts * kernels.count_partial_floats(heads.value_size), used=0)
        # Decoding touches one token's parts. The rest is address space for short steps deep in a context.
        self.n_bytes = self.matrix.nbytes + self.parts.nbytes // n_split_tokens
        self.runs = allocate((n_tokens, kernels.RUN_WORDS), np.int32)
        self.ends = allocate(n_tokens, np.int32)
        self.pages = allocate(min(n_tokens, MAX_SEQUENCES) * n_pages, np.int32)
        self.counts = np.zeros(3, np.int64)

    def stages(self, q: Floats, out: Floats, cache: NDArray[np.uint8], scale: float) -> list[Stage]:
        h, (n_tasks, n_splits, n_merged) = self.heads, self.counts[:, None]
        head_bytes = self.page_format.head_bytes(h.key_size, h.value_size)
        attend = kernels.Attend(
            q, out, h.n_kv, h.group, h.key_size, h.value_size, scale, self.window, cache, head_bytes,
            self.runs, self.pages, self.ends, n_splits, self.parts, self.matrix, self.matrix_pages, 0,
        )  # fmt: skip
        merge = kernels.Merge(self.parts, n_splits, h.n_query, h.value_size, out)
        return [
            Stage(Kernel(kernels.attention, self.isa, (self.page_format,)), attend, n_tasks, h.n_kv),
            Stage(Kernel(kernels.merge, self.isa), merge, n_merged, h.n_query),
        ]

    def prepare(self, spans: Sequence[Span], ends: NDArray[np.int32]) -> None:
        """`ends` says, for each token, where the keys that it can see end."""
        runs, n_listed = [], 0
        for span in spans:
            pages, starts = (
                span.window_pages if self.heads.window else span.pages,
                range(0, span.n_rows, self.run_tokens),
            )
            self.pages[n_listed : n_listed + len(pages)] = pages
            allows_int16 = self.allows_int16(span.get_nominal_rows())
            runs += [(span.row + i, min(self.run_tokens, span.n_rows - i), n_listed, allows_int16) for i in starts]
            n_listed += len(pages)
        n_splits = 1
        if runs:
            self.runs[: len(runs)], self.ends[: len(ends)] = runs, ends
            if not self.matrix_pages:
                n_splits = self._count_splits(len(ends), int(ends.max()))
        self.counts[:] = len(runs) * n_splits, n_splits, len(ends) * (n_splits > 1)

    def allows_int16(self, nominal_rows: int) -> bool:
        return nominal_rows * self.heads.group >= kernels.INT16_ROWS

    def _count_splits(self, n_tokens: int, n_keys: int) -> int:
        """1, or an upper bound on the segments that a run attends to."""
        if n_tokens > MAX_SPLIT_TOKENS or min(n_keys, self.window) < MIN_SPLIT_KEYS:
            return 1
        n_window_segments = math.ceil((self.window + n_tokens - 1) / SEGMENT_KEYS) + 1
        return min(math.ceil(n_keys / SEGMENT_KEYS), n_window_segments)
