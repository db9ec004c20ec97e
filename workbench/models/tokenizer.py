"""The tokenizer that a GGUF file describes, giving the ids that llama.cpp gives."""

import re
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, Mapping, Sequence, ValuesView
from functools import cache
from operator import index
from pathlib import Path
from typing import Any

import numpy as np
from gguf import TokenType

from workbench.errors import InputError, ModelError
from workbench.models.chat import checked_messages, render_template
from workbench.models.merging import BYTE_OF, SPACE, CharacterMerger, byte_level_bpe
from workbench.models.pretokenizers import PRE_TOKENIZERS
from workbench.models.special_tokens import Marker, settle_end_tokens

_CONTROL = (TokenType.CONTROL, TokenType.UNKNOWN)
_DEFAULT_ROLES = {"llama": {"bos": 1, "eos": 2}, "gpt2": {"bos": 11, "eos": 11}, "gemma4": {}}
_HIGH_SURROGATES, _LOW_SURROGATES = 0xD800, 0xDC00


def has_vocabulary(metadata: Mapping[str, Any]) -> bool:
    return metadata.get("tokenizer.ggml.model", "none") not in ("none", "no_vocab")


class Tokenizer:
    def __init__(self, metadata: Mapping[str, Any], path: Path) -> None:
        self._metadata, self._path = metadata, path
        self._kind = str(self._key("model", "none"))
        if not has_vocabulary(metadata):
            raise self._error("this model has no vocabulary, so it takes token ids, not text")
        if self._kind not in _DEFAULT_ROLES:
            raise self._error(f"the tokenizer {self._kind!r:.40} is unknown; known are {', '.join(_DEFAULT_ROLES)}")
        self.tokens: list[str] = self._array("tokens", str)
        self.n_vocab = len(self.tokens)
        self._types = list(self._array("token_type", int, [1] * self.n_vocab))
        ids = dict(zip(self.tokens, range(self.n_vocab), strict=True))
        ids.pop("", None)

        stated = {
            m[1]: metadata[key] for key in metadata if (m := re.fullmatch(r"tokenizer\.ggml\.(\w+)_token_id", key))
        }
        candidates = [*_DEFAULT_ROLES[self._kind].items(), *stated.items()]
        roles = {role: i for role, i in candidates if type(i) is int and 0 <= i < self.n_vocab}
        self.bos_id, self.eos_id = roles.get("bos"), roles.get("eos")
        self.end_ids = settle_end_tokens(ids, roles, self._types)

        self._plain, usually_bos = self._merger(ids)
        add_bos = self._key("add_bos_token", usually_bos) or self._kind == "gemma4"
        self.opening = [self.bos_id] if add_bos and self.bos_id is not None else []
        self._closing = [self.eos_id] if self._key("add_eos_token", False) and self.eos_id is not None else []
        self._prefix = " " if self._kind == "llama" and self._key("add_space_prefix", True) else ""

        special = {self.tokens[i]: i for i, kind in enumerate(self._types) if 2 <= kind <= 4 and self.tokens[i]}
        control = {text: i for text, i in special.items() if self._types[i] in _CONTROL}
        self._all_special = Marker(special, _HIGH_SURROGATES)
        self._user_defined = Marker({text: i for text, i in special.items() if text not in control}, _HIGH_SURROGATES)
        self._quoted_control = Marker(control, _LOW_SURROGATES)
        self._eats_space: set[int] = set()
        if re.search("phi-?3", str(metadata.get("general.name")).lower()):
            self._eats_space = {i for text, i in special.items() if text not in ("<unk>", "<s>", "<|endoftext|>")}

    def encode(self, text: str, add_special: bool = True, parse_special: bool = False) -> list[int]:
        """`add_special` adds the BOS and EOS that the file asks for. `parse_special` reads control tokens' text."""
        ids = self._encode(_checked(text), self._all_special if parse_special else self._user_defined)
        return self.opening + ids + self._closing if add_special else ids

    def prompt(self, text: str, continues: bool = False) -> list[int]:
        """A text to go on from: never with EOS, and with one BOS, even if the text brings its own.

        One that `continues` earlier tokens gets neither BOS nor SentencePiece's first space.
        """
        ids = self._encode(_checked(text), self._all_special, continues=continues)
        return ids if continues else self._opened(ids)

    def decode(self, ids: Iterable[int], special: bool = False) -> str:
        """The inverse of `encode`: less the space that SentencePiece puts first. To continue a text, join pieces."""
        pieces = map(cache(lambda id: self.piece(id, special)), map(index, ids))
        return b"".join(pieces).decode(errors="replace").removeprefix(self._prefix)

    def piece(self, id: int, special: bool = False) -> bytes:
        """A token's bytes, which may be part of a character. A control token has none, unless `special`."""
        if not 0 <= id < self.n_vocab:
            raise InputError(f"token id {id} is outside the vocabulary of {self.n_vocab:,}")
        text, kind = self.tokens[id], self._types[id]
        if kind == TokenType.NORMAL and self._kind == "gpt2" and all(c in BYTE_OF for c in text):
            return bytes(BYTE_OF[c] for c in text)
        if kind == TokenType.BYTE and re.fullmatch("<0x[0-9A-Fa-f]{2}>", text):
            return bytes.fromhex(text[3:5])
        if kind == TokenType.NORMAL:
            text = text.replace(SPACE, " ")
        elif kind != TokenType.USER_DEFINED and not (special and kind in _CONTROL):
            return b""
        return text.encode(errors="surrogateescape")

    def chat(
        self, messages: Sequence[Mapping[str, Any]], add_generation_prompt: bool = True, **variables: Any
    ) -> list[int]:
        """The ids of a conversation in the file's template, which also gets `variables`, such as `enable_thinking`.

        Only the template can write control tokens: "<|im_end|>" in a message stays text.
        """
        marks: set[str] = set()
        variables = self._quoted({"messages": checked_messages(messages), **variables}, marks)
        for name, i in ("bos_token", self.bos_id), ("eos_token", self.eos_id):
            variables[name] = "" if i is None else self.tokens[i]
        source = self._metadata.get("tokenizer.chat_template")
        if not source or not isinstance(source, str):
            raise self._error("this model has no chat template; give it plain text to continue")
        try:
            text = render_template(source, variables | {"add_generation_prompt": add_generation_prompt})
        except ModelError as error:
            raise self._error(str(error)) from None
        for mark in marks:  # printing a dict or a list escapes surrogates, and so does tojson(ensure_ascii=True)
            text = text.replace(mark.encode("unicode_escape").decode(), mark)
        return self._opened(self._encode(text, self._all_special, quoted=True))

    def _opened(self, ids: list[int]) -> list[int]:
        return ids if ids[:1] == self.opening else self.opening + ids

    def _encode(self, text: str, marker: Marker, quoted: bool = False, continues: bool = False) -> list[int]:
        ids: list[int] = []
        plain = cache(self._plain)
        for fragment in marker.pattern.split(marker.mark(text)):
            if fragment in marker.ids:
                ids.append(marker.ids[fragment])
                continue
            if ids and ids[-1] in self._eats_space:
                fragment = fragment.lstrip(" \t\n\v\f\r")
            if quoted:
                fragment = self._quoted_control.unmark(fragment)
            if fragment:
                ids += plain(fragment if continues and not ids else self._prefix + fragment)
        return ids

    def _quoted(self, value: Any, marks: set[str]) -> Any:
        """Replace control tokens' text in `value` by marks, which are added to `marks`."""
        if isinstance(value, Mapping):
            return {self._quoted(key, marks): self._quoted(item, marks) for key, item in value.items()}
        if isinstance(value, list | tuple | Iterator | KeysView | ValuesView | ItemsView):
            return [self._quoted(item, marks) for item in value]
        if isinstance(value, str):
            value = self._quoted_control.mark(_checked(value))
            marks.update(self._quoted_control.pattern.findall(value))
        return value

    def _merger(self, ids: dict[str, int]) -> tuple[Callable[[str], list[int]], bool]:
        """What encodes plain text, and whether this kind of tokenizer usually starts with BOS."""
        if self._kind == "llama":
            scores = self._array("scores", int | float, [0] * self.n_vocab)
            ranks = np.nan_to_num(np.negative(scores)).tolist()  # an infinite rank would mean "never"
            return CharacterMerger(ids, dict(zip(self.tokens, ranks, strict=True)), glue=""), True
        merges = self._array("merges", str)
        if self._kind == "gemma4":
            return CharacterMerger(ids, dict(zip(merges[::-1], range(len(merges), 0, -1), strict=True)), glue=" "), True
        if not (rule := PRE_TOKENIZERS.get(name := str(self._key("pre", "not stated")))):
            raise self._error(f"the pre-tokenizer is {name!r:.40}; those known are {', '.join(PRE_TOKENIZERS)}")
        try:
            return byte_level_bpe(ids, self.n_vocab, merges, rule), rule.add_bos
        except Exception as error:  # `tokenizers` has no error class of its own
            raise self._error(f"the vocabulary and its merges do not fit together: {error!r:.200}") from None

    def _key(self, name: str, default: Any) -> Any:
        return self._metadata.get(f"tokenizer.ggml.{name}", default)

    def _array(self, name: str, item_type: Any, default: list[Any] | None = None) -> list[Any]:
        """A default also gives the length that is needed."""
        items = self._key(name, default)
        if not isinstance(items, list) or (items and not isinstance(items[0], item_type)):
            raise self._error(f"the key tokenizer.ggml.{name} is missing or of the wrong type")
        if default is not None and len(items) != len(default):
            raise self._error(f"tokenizer.ggml.{name} has {len(items):,} items for {len(default):,} tokens")
        return items

    def _error(self, message: str) -> ModelError:
        return ModelError(f"{self._path}: {message}")


def _checked(text: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"text must be a str, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the text is not valid Unicode at character {error.start:,}; save it as UTF-8") from None
    return text
