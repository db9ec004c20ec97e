"""Choose a token from a row of logits, in llama.cpp's order: repeat penalty, top-k, top-p, min-p, temperature.

NumPy's passes over a vocabulary would add a tenth to a small model's decode step, so a kernel does the drawing.
"""

import ctypes
import math
from dataclasses import dataclass
from functools import partial
from numbers import Real

import numpy as np
from numpy.typing import NDArray

from workbench.backends.cpu.team import as_words
from workbench.engine.settings import whole_number
from workbench.errors import InputError, ModelError
from workbench.kernels.cpu import isa, library, sampling

COLDEST = 1e-30  # below this, dividing by the temperature overflows
NOT_FINITE = "the logits are not finite; the weights, or the attention function, are at fault"


def check_sampling(temperature: float, top_k: int, top_p: float, min_p: float) -> None:
    whole_number("top_k", top_k)
    for name, value, most in ("temperature", temperature, 1000), ("top_p", top_p, 1), ("min_p", min_p, 1):
        if not isinstance(value, Real) or not 0 <= value <= most:
            raise InputError(f"{name} must be a number from 0 to {most}, not {value!r:.40}")


@dataclass(frozen=True)
class RepeatPenalty:
    factor: float
    last_n: int

    def __post_init__(self) -> None:
        whole_number("repeat_last_n", self.last_n)
        if not isinstance(self.factor, Real) or not 0.001 <= self.factor <= 1000:
            raise InputError(f"repeat_penalty must be a number from 0.001 to 1000, not {self.factor!r:.40}")

    @property
    def is_enabled(self) -> bool:
        return self.factor != 1 and self.last_n > 0

    def apply(self, logits: NDArray[np.float32], tokens: list[int]) -> NDArray[np.float32]:
        """Penalize, in place and once each, the ids among the last `last_n` of `tokens`."""
        if self.is_enabled:
            recent_ids = np.array(tokens[-self.last_n :])
            recent_logits = logits[recent_ids]
            logits[recent_ids] = np.where(recent_logits > 0, recent_logits / self.factor, recent_logits * self.factor)
        return logits


class Sampler:
    """Tokens that tie with the last one that a filter keeps are kept too."""

    def __init__(self, n_vocab: int, temperature: float, top_k: int, top_p: float, min_p: float) -> None:
        check_sampling(temperature, top_k, top_p, min_p)
        self.is_greedy = top_k == 1 or temperature < COLDEST
        if self.is_greedy:
            return
        n_blocks, kernel = -(-n_vocab // sampling.BLOCK), library.Kernel(sampling.draw, isa.chosen())
        padded = np.full(n_blocks * sampling.BLOCK, -np.inf, np.float32)
        *scratch, self._weights = np.empty((4, len(padded) + sampling.BLOCK), np.float32)
        filters = (top_k if top_k < n_vocab else 0, top_p, math.log(min_p) if min_p else -math.inf)
        self._args = sampling.Draw(padded, 0.0, np.zeros(1, np.int64), n_blocks, temperature, *filters, *scratch)
        self._words = np.array(as_words(self._args), np.int64)
        entry = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)(library.load([kernel])[kernel])
        self._draw = partial(entry, self._words.ctypes.data, 0, 1, self._weights.ctypes.data)
        self._logits, self._uniform = padded[:n_vocab], self._words[1:2].view(np.float64)

    def __call__(self, logits: NDArray[np.float32], rng: np.random.Generator) -> int:
        """Takes one random number for each token, so a seed's text does not depend on how tokens were batched."""
        if self.is_greedy:
            token = int(logits.argmax())
        else:
            self._logits[:], self._uniform[0] = logits, rng.random()
            self._draw()
            token = int(self._args.token[0])
        if token < 0 or not math.isfinite(logits[token]):
            raise ModelError(NOT_FINITE)
        return token
