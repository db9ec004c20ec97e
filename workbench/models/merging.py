"""Turn plain text, with no special tokens in it, into ids: byte-level BPE, and the SentencePiece family."""

import re
from collections.abc import Callable, Mapping
from functools import cache, reduce
from itertools import pairwise
from math import inf
from operator import iadd

import numpy as np
import orjson
from numpy.typing import NDArray

from workbench.models.pretokenizers import PreTokenizer

SPACE = "▁"
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHER = sorted(set(range(256)) - set(_PRINTABLE))
# GPT-2's alphabet, in which every byte is a printable character.
BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + i): byte for i, byte in enumerate(_OTHER)}

WINDOW = 32  # characters that are merged at a time
_PAIR_BUCKETS = 1 << 22
_CUT = 0xD800  # a surrogate, which no valid text holds


def byte_level_bpe(
    ids: dict[str, int], n_vocab: int, merges: list[str], rule: PreTokenizer
) -> Callable[[str], list[int]]:
    from tokenizers import Tokenizer

    # A byte that the vocabulary lacks is dropped, as in llama.cpp, but only after it has kept its neighbours apart.
    lacking = {byte: i for i, byte in enumerate(BYTE_OF.keys() - ids.keys(), n_vocab)}
    # A token outside the alphabet can never be made, but `tokenizers` would take it for the bytes that it spells.
    vocab = {token: ids[token] for token in filter(re.compile(f"[{re.escape(''.join(BYTE_OF))}]+").fullmatch, ids)}
    steps = [{"type": "Split", "pattern": {"Regex": p}, "behavior": "Isolated", "invert": False} for p in rule.patterns]
    steps.append({"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False})
    spec = {
        "version": "1.0",
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": {"type": "BPE", "vocab": vocab | lacking, "merges": merges, "ignore_merges": rule.whole_words},
    }
    encode = Tokenizer.from_str(orjson.dumps(spec).decode()).compile().encode
    return lambda text: [i for i in encode(text).ids if i < n_vocab] if lacking else list(encode(text).ids)


class CharacterMerger:
    """Merges neighbours, lowest rank first and then leftmost, and spells what is left over in byte tokens.

    SentencePiece ranks a pair by the token that it makes (`glue` is ""), and Gemma 4 by its place in a list of
    "left right" merges. `tokenizers` breaks ties in another way, and takes seconds to start on these vocabularies.
    """

    def __init__(self, ids: dict[str, int], ranks: Mapping[str, float], glue: str) -> None:
        self.ids, self.ranks, self.glue = ids, ranks, glue
        self.bytes = [ids.get(f"<0x{byte:02X}>", ids.get(chr(byte)) if byte < 128 else None) for byte in range(256)]
        self.may_join = np.zeros(_PAIR_BUCKETS, bool)
        self.may_join[_pair_buckets(_code_points(chr(_CUT).join(ids)))] = True

    def __call__(self, text: str) -> list[int]:
        # No merge crosses two characters that are neighbours in no token. Cutting there leaves short words that
        # repeat, and each is merged once.
        codes = _code_points(text.replace(" ", SPACE))
        cuts = ~self.may_join[_pair_buckets(codes)]
        if self.glue:
            cuts |= np.diff(codes == ord("\n"))
        # The cut at the end keeps a last NUL, which NumPy's strings would drop.
        codes = np.insert(codes, np.flatnonzero(np.append(cuts, True)) + 1, _CUT)
        words = codes.view(f"U{len(codes)}").item().split(chr(_CUT))[:-1]
        merge = cache(self._merge)
        return reduce(iadd, map(cache(lambda word: self._word_ids(word, merge)), words), [])

    def _word_ids(self, word: str, merge: Callable[[str], list[str]]) -> list[int]:
        whole = len(word) == 1 or (self.glue and word[0] == "\n" and word in self.ids)
        found = []
        for symbol in [word] if whole else _in_windows(word, merge):
            if symbol in self.ids:
                found.append(self.ids[symbol])
            else:
                found += [i for byte in symbol.encode() if (i := self.bytes[byte]) is not None]
        return found

    def _merge(self, word: str) -> list[str]:
        """Quadratic, but faster than a heap on a window."""
        rank_of, glue, symbols = self.ranks.get, self.glue, list(word)
        ranks = [*(rank_of(pair, inf) for pair in map(glue.join, pairwise(word))), inf]
        while (lowest := min(ranks)) < inf:
            del ranks[at := ranks.index(lowest)]
            symbols[at] = symbol = symbols[at] + symbols.pop(at + 1)
            if at:
                ranks[at - 1] = rank_of(symbols[at - 1] + glue + symbol, inf)
            if at + 1 < len(symbols):
                ranks[at] = rank_of(symbol + glue + symbols[at + 1], inf)
        return symbols


def _in_windows(word: str, merge: Callable[[str], list[str]]) -> list[str]:
    """Merge a long word a window at a time, since windows are cheap and may repeat. The result is the same.

    If a merge in the whole word crossed a seam, it would also be made between the two symbols at that seam alone.
    Where it is, the window starts earlier.
    """
    symbols = merge(word[:WINDOW]).copy()
    for start in range(WINDOW, len(word), WINDOW):
        window, n_back = word[start : start + WINDOW], 1
        while True:
            window, symbols[-n_back:] = "".join(symbols[-n_back:]) + window, []
            if not symbols or merge(symbols[-1] + merge(window)[0])[0] == symbols[-1]:
                break
            n_back *= 2
        symbols += merge(window)
    return symbols


def _code_points(text: str) -> NDArray[np.uint32]:
    return np.array([text]).view(np.uint32)  # a codec would call its error handler for every surrogate


def _pair_buckets(codes: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """A hash of each two neighbours. A collision only loses a cut."""
    return (codes[:-1] * np.uint32(40_503) + codes[1:]) % np.uint32(_PAIR_BUCKETS)
