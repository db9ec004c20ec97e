"""Which tokens are special, and finding them in text. Many files mark them wrongly, so llama.cpp also goes by name."""

import re
from collections import defaultdict
from collections.abc import Mapping

from gguf import TokenType

_ENDINGS = """
    <|eot_id|> <|eom_id|> <|eot|> <|im_end|> <|end|> <|return|> <|call|> <|calls|> <|flush|> <|endoftext|> </s> <eos>
    <|end_of_text|> <end_of_turn> <end_of_utterance> <turn|> <|tool_response> <EOT> _<EOT> [EOT] [EOS] [e~[
    <\uff5cend▁of▁sentence\uff5c>
"""
_FILL_IN = {
    "fim_pre": "<|fim_prefix|> <fim-prefix> <fim_prefix> <\uff5cfim▁begin\uff5c> <PRE> ▁<PRE>",
    "fim_suf": "<|fim_suffix|> <fim-suffix> <fim_suffix> <\uff5cfim▁hole\uff5c> <SUF> ▁<SUF>",
    "fim_mid": "<|fim_middle|> <fim-middle> <fim_middle> <\uff5cfim▁end\uff5c> <MID> ▁<MID>",
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|>",
}
_OLD_NAMES = {"fim_pre": "prefix", "fim_suf": "suffix", "fim_mid": "middle"}


def settle_end_tokens(ids: Mapping[str, int], roles: Mapping[str, int], types: list[int]) -> frozenset[int]:
    """The tokens that end generation. `types` is corrected on the way, as llama.cpp corrects it."""

    def mark(names: str, kind: TokenType) -> list[int]:
        found = [ids[name] for name in names.split() if name in ids]
        for i in found:
            types[i] = kind
        return found

    ends = {*mark(_ENDINGS, TokenType.CONTROL), *(roles[role] for role in ("eos", "eot", "eom") if role in roles)}
    for role, names in _FILL_IN.items():
        stated = roles.get(role, roles.get(_OLD_NAMES.get(role, role)))
        found = mark(names, TokenType.CONTROL) if stated is None else [stated]
        if role not in _OLD_NAMES:
            ends.update(found)
    mark("<|channel|> <|message|> <|start|> <|constrain|>", TokenType.USER_DEFINED)
    if ("<|call|>" in ids or "<|calls|>" in ids) and ("<|return|>" in ids or "<|flush|>" in ids):
        ends.difference_update(mark("<|end|>", TokenType.USER_DEFINED))  # gpt-oss ends a message with it, not a turn
    if "<|tool_response>" in ids:
        ends.difference_update(mark("</s>", TokenType.NORMAL))  # in Gemma 4 it is the HTML tag
    return frozenset(ends)


class Marker:
    """Swaps special tokens in a text for pairs of surrogates, which no valid text holds, so none can be forged."""

    def __init__(self, tokens: Mapping[str, int], first_surrogate: int) -> None:
        self._marks = {
            text: "".join(chr(first_surrogate + n) for n in divmod(i, 1024)) for i, text in enumerate(tokens)
        }
        self._texts = {mark: text for text, mark in self._marks.items()}
        self.ids = {mark: tokens[text] for text, mark in self._marks.items()}
        self.pattern = re.compile(f"([{chr(first_surrogate)}-{chr(first_surrogate + 1023)}]{{2}})")
        self._by_start = defaultdict(list)  # Gemma has thousands, nearly all starting "<unu"
        for text in tokens:
            self._by_start[text[:4]].append(text)

    def mark(self, text: str) -> str:
        """Where tokens overlap the longest wins, wherever it starts."""
        likely = [token for start, tokens in self._by_start.items() if start in text for token in tokens]
        for token in sorted(likely, key=lambda token: -len(token.encode(errors="surrogateescape"))):
            text = text.replace(token, self._marks[token])
        return text

    def unmark(self, text: str) -> str:
        return self.pattern.sub(lambda match: self._texts[match[0]], text)
