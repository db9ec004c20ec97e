"""One prompt's continuation: as it is written, token by token, and as the result that the caller gets."""

import codecs
import math
import time
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from html import escape
from itertools import islice
from typing import Literal

from workbench.models.tokenizer import Tokenizer

FinishReason = Literal["end", "stop", "max_tokens", "n_ctx"]


@dataclass
class Generation:
    prompt_tokens: list[int] = field(repr=False)
    seed: int = field(repr=False)
    text: str = ""  # without the stop string
    tokens: list[int] = field(default_factory=list, repr=False)  # without the end token
    finish_reason: FinishReason | None = None
    token_seconds: list[float] = field(default_factory=list, repr=False)  # when each was chosen, the end token too
    n_shared: int = field(default=0, repr=False)  # prompt tokens that another prompt computed
    n_guessed: int = field(default=0, repr=False)
    n_accepted: int = field(default=0, repr=False)

    @property
    def seconds_to_first_token(self) -> float:
        """From the start of the call, so with any wait behind other prompts."""
        return self.token_seconds[0] if self.token_seconds else math.nan

    @property
    def tokens_per_second(self) -> float:
        """After the first token."""
        times = self.token_seconds
        return (len(times) - 1) / (times[-1] - times[0]) if times and times[-1] > times[0] else math.nan

    def __str__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        return Generations([self])._repr_html_()


class Generations(list[Generation]):
    """In the order of the prompts."""

    def _repr_html_(self) -> str:
        heads = ("text", "tokens", "ended by", "first token, ms", "tokens/s")
        header = "".join(f"<th>{head}</th>" for head in heads)
        return f'<table class="tex2jax_ignore mathjax_ignore"><tr>{header}</tr>{"".join(map(_row, self))}</table>'


def _row(result: Generation) -> str:
    speeds = f"{result.seconds_to_first_token * 1e3:,.0f}", f"{result.tokens_per_second:,.1f}"
    facts = f"{len(result.tokens):,}", result.finish_reason, *(speed.replace("nan", "") for speed in speeds)
    shown = escape(result.text or str(result.tokens))
    text = f'<td style="text-align:left;white-space:pre-wrap;min-width:20em">{shown}</td>'
    return f"<tr>{text}{''.join(f'<td>{fact}</td>' for fact in facts)}</tr>"


@dataclass
class Writer:
    """Fills in a result. Text is held back while it is part of a character, or may become a stop string."""

    result: Generation
    max_tokens: int
    tokenizer: Tokenizer | None
    stops: Sequence[str]  # sorted
    on_text: Callable[[str], object] | None
    started: float
    _held: str = ""
    _decoder: codecs.IncrementalDecoder = field(
        default_factory=lambda: codecs.getincrementaldecoder("utf-8")("replace")
    )

    @property
    def n_left(self) -> int:
        return self.max_tokens - len(self.result.tokens)

    def add(self, token: int) -> None:
        result = self.result
        result.token_seconds.append(time.perf_counter() - self.started)
        if self.tokenizer and token in self.tokenizer.end_ids:
            return self.finish("end")
        result.tokens.append(token)
        if self.tokenizer:
            piece = self.tokenizer.piece(token)
            self._write(self._decoder.decode(piece))
            if not piece and self.tokenizer.tokens[token] in self.stops:  # a control token, which writes no text
                self.finish("stop")
        if not self.n_left and not result.finish_reason:
            self.finish("max_tokens")

    def finish(self, reason: FinishReason) -> None:
        self.result.finish_reason = reason
        self._write(self._decoder.decode(b"", final=True))

    def _write(self, piece: str) -> None:
        text = self._held + piece
        cuts = [at for stop in self.stops if (at := text.find(stop)) >= 0]
        if cuts:
            self.result.finish_reason = "stop"
        elif self.stops and not self.result.finish_reason:
            cuts = list(islice((at for at in range(len(text)) if self._may_become_stop(text[at:])), 1))
        cut = min(cuts, default=len(text))
        self._held = text[cut:]
        self.result.text += text[:cut]
        if cut and self.on_text:
            self.on_text(text[:cut])

    def _may_become_stop(self, text: str) -> bool:
        return self.stops[bisect_left(self.stops, text) % len(self.stops)].startswith(text)
