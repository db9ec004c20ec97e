"""Parse one cell of a results table. Each grammar lists what it accepts; anything else raises ValueError.

Every pattern here is anchored and its repetitions are unambiguous, so matching takes linear time.
"""

import json
import math
import re
from typing import Any

from workbench.errors import InputError

_TEST = re.compile(r"(?:pp ?(\d+))?\+?(?:tg ?(\d+))?(?: ?@ ?(?:d|pp) ?(\d+))?")
_SPEED_WITH_SPREAD = re.compile(r"(-?nan|inf|\d[\d.,' ]*+(?:e[-+]?\d++)?)(?:(\D+?)(-?nan|\d[\d.,' ]*+))?", re.I)
_GROUPED_NUMBER = re.compile(r"(?P<integer>\d{1,3}(?P<mark>[.,' ])\d{3}(?:\2\d{3})*)(?:(?!\2)[.,](?P<fraction>\d+))?")
_WORDS = {"true": 1, "on": 1, "yes": 1, "false": 0, "off": 0, "no": 0}
_DOS_CODE_PAGES = (437, 737, 775, 850, 852, 855, 857, 862, 866)
_WINDOWS_CODE_PAGES = (874, 932, 936, 949, 950, *range(1250, 1259))
_ENCODINGS = (*(f"cp{number}" for number in _DOS_CODE_PAGES + _WINDOWS_CODE_PAGES), "latin_1", "latin2", "mac_roman")
_LOSSY_CHARACTERS = "?\ufffd"


def _list_plus_minus_spellings() -> frozenset[str]:
    """± as people type it, and as it appears after one or two decodings with the wrong code page."""
    spellings = {"±", "+-", "+/-", "+/\u2212", "+\u2212", "&plusmn;", "&#177;", "\\pm", "$\\pm$"}
    for encoding in _ENCODINGS:
        once = "±".encode().decode(encoding, "replace")
        spellings |= {once, once.encode().decode(encoding, "replace"), b"\xb1".decode(encoding, "replace")}
        spellings.add(once.encode().decode("cp1252", "replace"))
    return frozenset(spellings)


_PLUS_MINUS = _list_plus_minus_spellings()


def split_spread(cell: Any) -> tuple[Any, Any]:
    """The two numbers of a cell such as `10.00 ± 0.50`, still as text."""
    if not isinstance(cell, str):
        return cell, None
    if not (match := _SPEED_WITH_SPREAD.fullmatch(cell)):
        raise InputError("is not a speed, or a speed ± its standard deviation")
    speed, separator, spread = match.groups()
    separator = (separator or "±").strip(" *")
    if separator and not separator.strip(_LOSSY_CHARACTERS):
        # The lost character may as well have been an arrow between two speeds.
        if 2 * parse_float(spread, None) > parse_float(speed, None):
            raise InputError("may hold two speeds, as its separator was lost; write ± if it is a standard deviation")
    elif separator not in _PLUS_MINUS:
        raise InputError(f"has {separator!r:.10} where ± belongs; if these are two speeds, make a table for each")
    return speed, spread


def parse_integer(cell: Any) -> int:
    if isinstance(cell, str) and not cell.isdigit():
        match = _GROUPED_NUMBER.fullmatch(cell)
        cell = re.sub(r"\D", "", cell) if match and not match["fraction"] else float(cell.replace(",", "."))
    if not (number := int(cell)) == float(cell) < 2**63 or number < -1:
        raise ValueError
    return number


def parse_float(cell: Any, decimal_mark: str | None) -> float:
    """`decimal_mark` is the one that the table's other speeds use. It decides "1,234" and "1.234"."""
    if isinstance(cell, str):
        cell = cell.strip()
        match = _GROUPED_NUMBER.fullmatch(cell)
        if match and not cell.startswith("0") and _has_thousands_marks(match, decimal_mark):
            cell = f"{match['integer'].replace(match['mark'], '')}.{match['fraction'] or 0}"
        cell = cell.replace(",", ".")
    if (number := float(cell)) < 0:
        raise ValueError
    return number if number < math.inf else math.nan


def _has_thousands_marks(match: re.Match[str], decimal_mark: str | None) -> bool:
    mark = match["mark"]
    if match["fraction"] or match[0].count(mark) > 1 or mark == "'":
        return True
    if mark == " ":
        if match[0].index(mark) == 3:
            raise InputError("may be two numbers or one; write it without the space")
        return True
    if mark == "," and not decimal_mark:
        raise InputError("may have a decimal comma or a thousands mark; write it with a point")
    return mark != (decimal_mark or ".")


def parse_samples(cell: Any) -> list[float]:
    return [float(sample) for sample in (json.loads(cell) if isinstance(cell, str) else cell)]


def parse_boolean(cell: Any) -> bool | None:
    """llama.cpp prints -1 for "auto", which does not say what it chose."""
    if cell in ("auto", "-1", -1):
        return None
    if (value := parse_untyped(cell)) not in (0, 1):
        raise ValueError
    return bool(value)


def parse_untyped(cell: Any) -> Any:
    """One value for the spellings of a boolean or a number, so that formats can be compared."""
    if isinstance(cell, int | float):
        return cell + 0
    text = cell if isinstance(cell, str) else json.dumps(cell)
    if re.fullmatch(r"-?\d{1,15}([.,]0+)?", text):
        return int(re.split("[.,]", text)[0])
    return _WORDS.get(text.lower(), text)


def parse_test(label: object) -> tuple[int, ...]:
    """n_prompt, n_gen and depth."""
    if not (match := _TEST.fullmatch(" ".join(str(label).lower().split()))) or not (match[1] or match[2]):
        raise InputError("is not a test such as pp512, tg128, pp512+tg128 or pp512 @ d4096")
    return tuple(parse_integer(count or 0) for count in match.groups())
