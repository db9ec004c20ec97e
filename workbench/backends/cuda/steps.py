"""All that changes from step to step, as one run of integers, and the shape that a step's launches depend on."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench.backends.base import MAX_SEQUENCES, PAGE, Settings, Step
from workbench.backends.cuda.attention import FEW_ROWS
from workbench.backends.cuda.device import ceil_div
from workbench.graph import ops

MIN_KEY_BOUND = 256


class Spans(NamedTuple):
    """Names a table of the kernels' `Span`s."""

    selected: bool
    windowed: bool
    decoding: bool


class Shape(NamedTuple):
    lengths: tuple[tuple[object, int], ...]  # of each section of the integers; the page tables follow the last
    bounds: tuple[tuple[Spans, tuple[int, int, int]], ...]  # how many spans, and their most queries and keys


class StepFormat:
    def __init__(self, program: ops.Program) -> None:
        attentions = [op for op in program.ops if isinstance(op, ops.Attention)]
        self.views = sorted({(op.q.selected, bool(op.heads.window)) for op in attentions})
        self.group = max((op.heads.group for op in attentions), default=1)
        self.recurrent = bool(program.recurrent_ops)

    def most_words(self, settings: Settings) -> int:
        n_spans, n_views = min(settings.n_ubatch, MAX_SEQUENCES), len(self.views)
        return 6 * settings.n_ubatch + n_spans * (4 + n_views * (4 + ceil_div(settings.n_ctx, PAGE)))

    def describe(self, step: Step) -> tuple[Shape, NDArray[np.int32]]:
        sections: dict[object, Any] = {"tokens": step.tokens, "selected": step.selected}
        if self.recurrent:
            sections["runs"] = [n for s in step.spans for n in (s.row, s.n_rows, s.state_in, s.state_out)]
        bounds, pages, first_page = [], [], 0
        for selected, windowed in self.views:
            rows = step.selection if selected else step
            sections["positions", selected] = rows.positions
            if not selected:
                sections["slots", windowed] = step.window_slots if windowed else step.slots
            for decoding in (True, False):
                if not (spans := [s for s in rows.spans if (s.n_rows * self.group <= FEW_ROWS) == decoding]):
                    continue
                table = sections[name := Spans(selected, windowed, decoding)] = []
                for span in spans:
                    table += [span.row, span.n_rows, n_keys := span.position + span.n_rows, first_page]
                    pages.append((span.window_pages if windowed else span.pages)[: ceil_div(n_keys, PAGE)])
                    first_page += len(pages[-1])
                # Keys are rounded up to a power of two, so that a growing sequence keeps its graph.
                key_bound = max(MIN_KEY_BOUND, 1 << (max(table[2::4]) - 1).bit_length())
                bounds.append((name, (len(spans), max(table[1::4]), key_bound)))
        shape = Shape(tuple((name, len(words)) for name, words in sections.items()), tuple(bounds))
        return shape, np.concatenate([*sections.values(), *pages], dtype=np.int32, casting="unsafe")
