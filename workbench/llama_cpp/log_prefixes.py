"""Remove the markup of a pasted log, and the prefix that an unknown logger or `grep -n` put before each line."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import TextIO

from workbench.llama_cpp.log_events import opens_embedded_text
from workbench.llama_cpp.log_formats import Event, classify_message
from workbench.llama_cpp.log_lines import LEVEL, LogLine, parse_line, parse_lines, read_physical_lines

_MAX_SAMPLE_LINES = 1000
_MAX_SAMPLE_LENGTH = 128 << 10
_MAX_PREFIX_LENGTH = 160
_MAX_PREFIX_COUNT = 16
# Emphasis, a terminal pane's borders, and a remark after an arrow.
_MARKUP = re.compile(r"`|\*\*|│|</?(?:code|pre|b|strong|br ?/?)>|\[/?code\]| (?:<-+|<=+|←) .*")
_MESSAGE_START = re.compile(r"(?<=[^\w.])(?=\w)")
_VARIABLE_FIELD = re.compile(rf"(\d+)|\b({LEVEL}|[DIWE])\b|.")


def read_pasted_lines(stream: TextIO) -> Iterator[LogLine]:
    """Parse the non-empty lines of `stream`."""
    texts = map(_remove_markup, read_physical_lines(stream))
    sample: list[str] = []
    sample_length = 0
    for text in texts:
        sample.append(text)
        sample_length += len(text)
        if len(sample) == _MAX_SAMPLE_LINES or sample_length > _MAX_SAMPLE_LENGTH:
            break
    prefix = _infer_prefix([text for text in sample if text])
    return parse_lines(prefix.sub("", text) if prefix else text for text in chain(sample, texts))


def _remove_markup(text: str) -> str:
    is_json = text.endswith("}")  # a remark would extend past the end of its string
    return text if is_json else _MARKUP.sub("", text).strip()


def _infer_prefix(texts: list[str]) -> re.Pattern[str] | None:
    """Only lines before llama.cpp's first unprefixed one count: a later line may be part of a prompt."""
    counts = Counter[str]()
    for text in texts:
        if _is_llama_cpp_line(text) or counts.total() == _MAX_PREFIX_COUNT:
            break
        if prefix := _find_prefix(text):
            # A sentence may end with a quoted message. A logger's prefix repeats, or has a number or a tag.
            is_sentence = re.search(r"[^\W\d]", prefix) and not re.search(r"[\d\[\]]", prefix)
            counts[_build_prefix_pattern(prefix)] += 1 if is_sentence else 2
    return next((re.compile(pattern) for pattern, count in counts.most_common(1) if count > 1), None)


def _is_llama_cpp_line(text: str) -> bool:
    # An assertion starts with a source path, which matches any prefix.
    return any(line.clock or classify_message(line.message) not in (None, Event.ABORT) for line in parse_line(text))


def _find_prefix(text: str) -> str:
    for boundary in _MESSAGE_START.finditer(text, 0, _MAX_PREFIX_LENGTH):
        prefix, remainder = text[: boundary.start()], text[boundary.start() :]
        if re.search(r"""["'{]""", prefix) or opens_embedded_text(remainder) or opens_embedded_text(text):
            break
        if _is_llama_cpp_line(remainder):
            return prefix
    return ""


def _build_prefix_pattern(prefix: str) -> str:
    """Numbers and levels vary from line to line."""
    pattern = _VARIABLE_FIELD.sub(
        lambda field: r"\d+" if field[1] else rf"(?:{LEVEL}|[DIWE])" if field[2] else re.escape(field[0]),
        prefix.rstrip(),
    )
    return f"^{pattern} ?"
