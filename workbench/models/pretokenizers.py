"""How text is cut into words before BPE merges them, under the names in `tokenizer.ggml.pre`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # each cuts the pieces that the one before left
    whole_words: bool = False  # a word that is in the vocabulary is taken as it is, before any merge
    add_bos: bool = False  # where the file does not say


GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_CONTRACTION = "(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
_LEAD, _SPACE = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
# llama.cpp knows the case of ASCII letters only, and its ids are the ones to match.
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"

# How tokenizer.json spells the same things.
PUBLISHED_SPELLINGS = {
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)": _CONTRACTION,
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]": _UPPER,
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]": _LOWER,
    "\r": r"\r",
    "\n": r"\n",
}


def _plain_words(digits: str, letters: str = r"\p{L}") -> tuple[str]:
    letter = letters if letters == r"\p{L}" else f"[{letters}]"
    return (rf"{_CONTRACTION}|{_LEAD}{letter}+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACE}",)


def _cased_words(digits: str, ending: str = "") -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return (rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACE}",)


_DEEPSEEK = (
    _DIGITS,
    "[一-龥\u3040-ゟ\u30a0-ヿ]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|"""
    r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACE,
)

PRE_TOKENIZERS = {
    name: rule
    for names, rule in {
        "gpt-2 phi-2 olmo mpt": PreTokenizer((GPT2,)),
        "smollm starcoder refact command-r": PreTokenizer((DIGIT, GPT2)),
        "llama-bpe llama3 llama-v3 falcon3": PreTokenizer(_plain_words(_DIGITS), whole_words=True, add_bos=True),
        "dbrx smaug-bpe": PreTokenizer(_plain_words(_DIGITS)),
        "qwen2 deepseek-r1-qwen stablelm2": PreTokenizer(_plain_words(DIGIT)),
        "qwen35": PreTokenizer(_plain_words(DIGIT, r"\p{L}\p{M}")),
        "tekken": PreTokenizer(_cased_words(DIGIT), whole_words=True, add_bos=True),
        "gpt-4o llama4": PreTokenizer(_cased_words(_DIGITS, f"{_CONTRACTION}?")),
        "deepseek-v3": PreTokenizer(_DEEPSEEK),
    }.items()
    for name in names.split()
}
