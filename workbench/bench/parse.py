"""Find the records in benchmark output of any format, among logs and quoting. Their meaning is `read`'s business."""

import csv
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import orjson

# Under each set of column names, its rows. A row ends with one more value: the number of the line where it began.
type Records = dict[tuple[str, ...], list[tuple[Any, ...]]]

# A header, or a JSON object, is known by the name of its speed.
_SPEEDS = frozenset(["t/s", "s_pp t/s", "avg_ts", "speed_pp", "tokens_per_second"])
_LOOKS_MEASURED = re.compile(r"±|\b(pp|tg) ?\d+ *(\||$)|^\|( *[\d.,]+ *\|){3}")
_SETTING = re.compile(
    r"\b(n_kv_max|n_u?batch|flash_attn|is_pp_shared|is_tg_separate|n_gpu_layers|n_threads|n_threads_batch|type_[kv]"
    r"|kv_unified)\s*=\s*(-?\w+)"
)
_SUMMARIES = ("total", "sum", "average")  # rows that somebody added in a spreadsheet
# Below a table; ours adds the engine. A line that goes on "with cc ..." starts the next run's log instead.
_BUILD = re.compile(r"build: (?P<build_commit>\S+) \((?P<build_number>\w+)\)(?! with )( of (?P<engine>.+))?")
# What a CI job, llama.cpp's log, Docker Compose or a code comment puts before each line.
_PREFIX = re.compile(r"\d{4}-\d\d-\d\dT[\d:.]+Z |\d+(\.\d+){3} [A-Z] |([\w.-]+ +\||#|//) (?=\||build: )")
_RULE = re.compile(r"\|? *:?--+:? *\| *:?--")
_NUMBER = re.compile(r"[ *`]*\d[\d.,]*+(?![ ]?[A-Za-z])")
_OVERRIDE_COLUMNS = ("ot", "tensor_buft_overrides")
_OVERRIDE_END = re.compile(r"=[\w.:\[\]-]+\s*$")  # -ot PATTERN=BUFFER_TYPE
_MAX_WRAPPED_LENGTH = 10_000  # bounds the work of trying each later line as a row's continuation
_RESPELT = {"\ufeff": "", "\xa0": " ", "\u202f": " ", "\u2009": " ", "nan(ind)": "nan"}  # the last is Windows' 0 / 0


def parse_records(text: str) -> tuple[Records, list[int]]:
    """The records, and the numbers of the lines that look like results but are not whole."""
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if "\x1b" in text:
        text = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", text)
    if ">" in text:
        text = re.sub(r"(?m)^[ \t]*(>[ \t]?)+", "", text)
    for spelling, plain in _RESPELT.items():
        text = text.replace(spelling, plain)
    records: Records = defaultdict(list)
    broken: list[int] = []
    tables = _Tables(records, broken)
    for first, rest in _take_json(text, records, broken):
        for number, line in enumerate(rest.split("\n") if rest.strip(" ,\n") else (), first):
            line = line[prefix.end() :] if (prefix := _PREFIX.match(line)) else line
            if line.lstrip().startswith(("INSERT INTO ", "insert into ")):
                _take_insert(line, number, records, broken)
            else:
                tables.take(line, number)
    tables.end_table()
    return records, sorted(broken)


def has_run_header(text: str) -> bool:
    """Whether `text` has what a benchmark prints before its first row: column names, or the `[` of a JSON array."""
    return any(line.strip() == "[" or any(map(line.__contains__, _SPEEDS)) for line in text.lower().splitlines())


def _take_json(text: str, records: Records, broken: list[int]) -> Iterator[tuple[int, str]]:
    """Objects are read one by one, so an array need not be closed. Yields the text between, with its line number."""
    opening = re.compile(r'\{\s*"\w+"\s*:')
    at, number, found = 0, 1, opening.search(text)
    while found:
        start, found = found.start(), opening.search(text, found.end())
        yield number, text[at:start]
        number += text.count("\n", at, start)
        piece = text[start : found.start() if found else len(text)]
        record, length = _decode(piece)
        if record is None:
            broken.append(number)
        elif "prefill_seconds" in record or not record.keys().isdisjoint(_SPEEDS):
            records[tuple(record)].append((*record.values(), number))
        at, number = start + length, number + piece.count("\n", 0, length)
    yield number, text[at:]


def _decode(piece: str) -> tuple[dict[str, Any] | None, int]:
    """The object at the start of the piece, if it is whole, and its length."""
    with suppress(ValueError):  # the usual case, in a third of the time
        return orjson.loads(piece[: (length := piece.rfind("}") + 1)]), length
    with suppress(ValueError, RecursionError):
        return json.JSONDecoder().raw_decode(piece)
    # llama.cpp prints nan, inf and in some locales decimal commas, and a terminal may have wrapped the line.
    length = piece.find("}") + 1 or len(piece.split("\n\n")[0])
    repaired = re.sub(r'("[^"]*")|(?<=\d),(?=\d)', lambda match: match[1] or ".", piece[:length].replace("\n", ""))
    repaired = re.sub(r",\s*}$", "}", repaired)  # left by deleting the last field
    with suppress(ValueError):
        return orjson.loads(re.sub(r'": *-?(nan|inf)\b', '": null', repaired)), length
    return None, length


def _take_insert(line: str, number: int, records: Records, broken: list[int]) -> None:
    """SQL is only read, as a list of names and a list of values."""
    if " SELECT " in line.partition(" VALUES ")[0]:  # copies rows that were already read
        return
    head, _, tail = line.rstrip("; \t").partition(") VALUES (")
    names = head.partition("(")[2].split(", ")
    values = tail[1:-2].split("', '")  # llama-bench does not escape quotes, so its SQL is not always valid
    if len(values) != len(names):
        values = _split_csv(tail[:-1], quotechar="'")
    elif "''" in "\0".join(values):
        values = [value.replace("''", "'") for value in values]
    if len(values) != len(names) or not tail.endswith("')"):
        broken.append(number)
        return
    records[tuple(names)].append((*values, number))


class _Tables:
    """Markdown, CSV and tables copied from a page: a header, then lines with as many cells."""

    def __init__(self, records: Records, broken: list[int]) -> None:
        self.records, self.broken = records, broken
        self.names: list[str] = []
        self.delimiter = "|"
        self.override_index: int | None = None
        self.unclosed_header: list[str] = []  # a header whose last cell is a remark, unless the rule says otherwise
        self.previous_line = ""
        self.is_unknown_table = False
        self.rows: list[tuple[Any, ...]] = []  # held back, since the build is stated below them
        self.settings: dict[str, str] = {}
        self.above: list[str] = []  # from a line of settings to the header below it
        self.part, self.part_number = "", 0  # the start of a row that may have been wrapped

    def take(self, line: str, number: int) -> None:
        previous_line, self.previous_line = self.previous_line, line
        if "--" in line and _RULE.match(line.lstrip()):
            self._take_rule(line, previous_line, number)
            return
        if "n_kv_max = " in line:
            self.above = [line]
        elif any(map(line.lower().__contains__, _SPEEDS)) and self._header(line):
            self.previous_line = ""
            return
        elif self.above and len(self.above) < 4:
            self.above.append(line)
        if "build: " in line and (found := _BUILD.match(line.strip())):
            self.end_table(**{name: text for name, text in found.groupdict().items() if text})
        elif line.strip(" \t|:-,;.…"):
            self._row(line, number)

    def _take_rule(self, line: str, previous_line: str, number: int) -> None:
        """A rule gives the column count of the header above it, which may be that of a table that we cannot read."""
        column_count = sum(not cell.strip(" :-") for cell in _split_markdown(line))
        if not _SPEEDS.isdisjoint(self.unclosed_header[:column_count]):
            self._set_names(self.unclosed_header[:column_count])
        self.unclosed_header = []
        is_header = previous_line.count("|") > 1 and previous_line.strip(" \t|:-")
        if is_header and not any(_NUMBER.match(cell) for cell in _split_markdown(previous_line)):
            if self.rows and self.rows[-1][-1] == number - 1:
                self.rows.pop()
            self.end_table()
            self._set_names([])
            self.is_unknown_table = True
            self.delimiter = "|"

    def _set_names(self, names: list[str]) -> None:
        self.names = names
        self.is_unknown_table = False
        self.override_index = next((index for index, name in enumerate(names) if name in _OVERRIDE_COLUMNS), None)

    def end_table(self, **build: str) -> None:
        self.end_row()
        common = self.settings | build
        if self.rows:
            self.records[(*common, *self.names)] += [(*common.values(), *row) for row in self.rows]
        self.rows = []

    def end_row(self) -> None:
        if self.part and (self.names or self.is_unknown_table or _LOOKS_MEASURED.search(self.part)):
            self.broken.append(self.part_number)
        self.part = ""

    def _header(self, line: str) -> bool:
        for delimiter in "|\t;,":
            wrapped = delimiter == "|" and re.match(r"\| *(model|PP) *\|", self.part) and "model " not in line
            text = f"{self.part} {line}" if wrapped else line.strip(" ")
            cells = _split_markdown(text) if delimiter == "|" else _split_csv(text, delimiter=delimiter, strict=True)
            names = [cell.strip(" \t*`#").lower() for cell in cells]
            if (
                len(names) > 1
                and not _SPEEDS.isdisjoint(names)
                and not any(map(_NUMBER.fullmatch, names))
                and "±" not in line
            ):
                self.part = "" if wrapped else self.part
                self.end_table()
                self.delimiter = delimiter
                self.unclosed_header = []
                if (
                    delimiter == "|"
                    and not text.startswith("|")
                    and names[1] in ("model", "pp")
                    and _ends_with_pipe(text)
                ):
                    names = names[1:]  # a log line ran into the header
                elif delimiter == "|" and text.startswith("|") and not _ends_with_pipe(text):
                    self.unclosed_header = names
                    names = names if _SPEEDS.isdisjoint(names[:-1]) else names[:-1]
                self._set_names(names)
                self.settings, self.above = dict(reversed(_SETTING.findall(" ".join(self.above)))), []
                return True
        return False

    def _row(self, line: str, number: int) -> None:
        delimiter, column_count = self.delimiter, len(self.names)
        if self._keep(self._split_row(line), line, number):
            self.end_row()
            return
        if self.part:
            joined = self.part + ("" if delimiter == "|" else "\n") + line
            cells = self._split_row(joined)
            if self._keep(cells, joined, self.part_number):
                self.part = ""
                return
            if len(cells) <= column_count and delimiter in line and len(joined) < _MAX_WRAPPED_LENGTH:
                self.part = joined
                return
        delimited = delimiter != "|" and (line.startswith('"') or line.count(delimiter) >= min(3, column_count - 1))
        if delimited or line.lstrip().startswith("|"):
            self.end_row()
            self.part, self.part_number = line.lstrip(), number
            if len(line) >= _MAX_WRAPPED_LENGTH:
                self.end_row()
        elif "|" in line and _LOOKS_MEASURED.search(line):
            self.broken.append(number)

    def _split_row(self, line: str) -> list[str]:
        if self.delimiter != "|":
            return _split_csv(line, delimiter=self.delimiter, strict=True)
        cells = _split_markdown(line)
        return cells if self.override_index is None else _join_override_pattern(cells, self.override_index)

    def _keep(self, cells: list[str], line: str, number: int) -> bool:
        if self.delimiter == "|":
            opened, closed = line.lstrip().startswith("|"), _ends_with_pipe(line)
            if len(cells) == len(self.names) + 1 and not (opened and closed):
                cells = cells[:-1] if opened else cells[1:]  # a remark or a log's line ran into the row
            elif opened and not closed:
                return False  # cut off, perhaps in the middle of a number
        if len(cells) != len(self.names) or not cells or cells[0].lower() in _SUMMARIES:
            return False
        self.rows.append((*cells, number))
        return True


def _ends_with_pipe(line: str) -> bool:
    return line.rstrip().endswith("|")


def _split_markdown(line: str) -> list[str]:
    line = line.strip().removeprefix("|").removesuffix("|")
    return [cell.replace("\\|", "|") for cell in re.split(r"(?<!\\)\|", line)] if "\\|" in line else line.split("|")


def _join_override_pattern(cells: list[str], start: int) -> list[str]:
    """llama-bench does not escape a `|` in the regular expression of -ot, but it pads those between cells."""
    for end in range(start, len(cells)):
        if _OVERRIDE_END.search(cells[end]):
            return [*cells[:start], "|".join(cells[start : end + 1]), *cells[end + 1 :]]
        if cells[end].endswith(" "):
            break
    return cells


def _split_csv(line: str, **dialect: Any) -> list[str]:
    try:
        return next(csv.reader([line], skipinitialspace=True, **dialect), [])
    except csv.Error:
        return []
