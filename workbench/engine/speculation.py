"""Guess the next tokens from what followed the same tokens earlier in the sequence.

One pass checks them all. Every token is still sampled from the model's own logits, and a guess only decides whether
the next row of logits is of any use, so the distribution is exactly that of plain generation.
"""

import sys
from collections.abc import Iterable
from itertools import cycle, islice

MAX_GUESSES = 15
LONGEST_MATCH = 32
# How often a match of 0, 1, 2-3, 4-7, 8-15, 16-31 and more tokens goes on, until the text itself says otherwise.
_FIRST_CHANCES = (0.0, 0.1, 0.25, 0.5, 0.8, 0.9, 0.95)
_LEARNING_RATE = 0.08
ROWS_PER_PASS = 3  # reading the weights once takes about as long as the arithmetic for this many more rows


class Guesser:
    """Scores its guess for every token, checked in a pass or not, so it learns when to keep quiet at no cost."""

    def __init__(self, tokens: Iterable[int]) -> None:
        self._text = "".join(map(_character, tokens))  # a character a token, so that `rfind` is the search
        self._chances = list(_FIRST_CHANCES)
        self._find_match()

    def append(self, token: int) -> None:
        self._text += _character(token)
        if n_matched := self._n_matched:
            right, kind = self._text[self._next] == self._text[-1], _kind(n_matched)
            self._chances[kind] += _LEARNING_RATE * (right - self._chances[kind])
            if right and n_matched >= LONGEST_MATCH:
                self._next += 1
                return
        self._find_match()

    def guess(self, limit: int, n_streams: int = 1) -> list[int]:
        """The guesses likely enough to pay for their rows. With many streams a pass is shared, and saves little."""
        count, chance, worth = 0, 1.0, n_streams / (n_streams + ROWS_PER_PASS)
        while count < min(limit, MAX_GUESSES):
            chance *= self._chances[_kind(self._n_matched + count)]
            if chance <= worth:
                break
            count += 1
        return list(map(ord, islice(cycle(self._text[self._next : self._next + count]), count)))

    def _find_match(self) -> None:
        """The longest ending that also stands earlier, and where the latest such place goes on."""
        text, self._n_matched, self._next = self._text, 0, 0
        for length in range(1, LONGEST_MATCH + 1):
            if (start := text.rfind(text[-length:], 0, self._next or -1)) < 0:
                break
            self._n_matched, self._next = length, start + length


def _character(token: int) -> str:
    return chr(token % sys.maxunicode)


def _kind(n_matched: int) -> int:
    return min(n_matched, LONGEST_MATCH).bit_length()
