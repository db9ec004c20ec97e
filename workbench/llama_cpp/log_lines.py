"""Read a llama.cpp log line by line, and separate each message from what loggers and terminals put around it."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TextIO

# llama.cpp never groups digits, so a comma is the locale's decimal mark.
NUMBER = r"\d{1,20}(?:[.,]\d{1,20})?"
# The `__func__` that starts most format strings. It changes between releases and forks; the message does not.
FUNCTION = r"~?[a-z_][a-z0-9_]{2,80}+(?:\(\))?+"
# No format that we match is longer. A longer line is a prompt or a template: only its two ends are kept.
MAX_LINE_LENGTH = 8192

# Colours, forums' escapes, invisible characters, and the NUL bytes that remain of UTF-16 when it is read as UTF-8.
_NOISE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\x1b\(B|#033\[[0-9;]*m|\\(?=_)|[\x08\ufeff\u200b]")
_TIME = r"\d\d?:\d\d:\d\d(?:[.,]\d+)?(?:Z| ?[+-]\d\d:?\d\d| ?[AP]M| [A-Z]{3,4}(?= \S+ \S+\]:))?"
_DATE_TIME = rf"(?:(?:[A-Z][a-z]{{2}} )?\d{{4}}[-/]\d\d[-/]\d\d[T ]|[^\W\d]{{3,5}}\.? \d\d? )?{_TIME}"
LEVEL = r"(?:TRACE|DEBUG|INFO|WARNING|WARN|ERROR|DBG|INF|WRN|ERR|stdout|stderr)"
_WRAPPERS = (
    r"(?:>|&gt;)+ ?",  # a quotation in a forum or an e-mail
    r"\.{3,}|Loading model\.\.\. [-|/\\ ]*",  # progress output, which ends without a newline
    rf"(?:{_DATE_TIME}|\[ ?\d+\.\d+\]) (?:[\w.-]+ )?(?P<unit>[\w.@/()-]+\[\d+\]): ?",  # journald, syslog
    rf"{_DATE_TIME}:? (?:std(?:out|err) [FP] )?|\[{_DATE_TIME}\] ?",  # docker -t, Kubernetes, ts
    r"(?P<container>[a-z][\w.-]*) \| ?",  # docker compose
    r"\[ ?(?P<port>\d{1,5}|pod/\S+)\] ",  # llama-server's router, kubectl --prefix
    r"\[\d{10}\] ?",  # the main.log of 2023 and 2024
    rf"\[{LEVEL}\] ?|{LEVEL}:[\w.-]+:(?! )",  # launchers, Python's logging
    r"\S+\.exe : ",  # PowerShell, before the first line of standard error
)
_WRAPPER = re.compile("|".join(_WRAPPERS))
_LOGGER_PREFIX = re.compile(r"(?:(?P<clock>\d{1,9}\.\d\d\.\d{3}\.\d{3}) )?(?P<level>[DIWE])(?: |$)")
_MAX_WRAPPERS = 6


class LogLine(NamedTuple):
    message: str  # with single spaces
    number: int = 0
    source: str = ""  # the process, where a prefix names it
    level: str = ""
    clock: tuple[int, ...] = ()  # llama.cpp's timestamp, which starts from zero in each process
    is_record: bool = False  # from --log-jsonl: the next line cannot continue its text


def parse_number(text: str) -> float:
    return float(text.replace(",", "."))


def read_lines(stream: TextIO) -> Iterator[LogLine]:
    """Parse the non-empty lines of `stream`."""
    return parse_lines(read_physical_lines(stream))


def parse_lines(texts: Iterable[str]) -> Iterator[LogLine]:
    return (line for number, text in enumerate(texts, 1) for line in parse_line(text, number) if line.message)


def read_physical_lines(stream: TextIO) -> Iterator[str]:
    """Normalize each line of `stream`, in memory that depends on neither its size nor its line lengths."""
    while text := stream.readline(MAX_LINE_LENGTH):
        chunk = text
        tail = ""
        while chunk and not chunk.endswith("\n"):
            chunk = stream.readline(MAX_LINE_LENGTH)
            tail = (tail + chunk)[-MAX_LINE_LENGTH:]
        yield _normalize_text(text + tail)


def _normalize_text(text: str) -> str:
    return " ".join(_NOISE.sub("", text.replace("\0", "")).replace("\ufffd", " ").split())


def extract_message(text: str) -> str:
    """The message of one line, without its prefixes."""
    return " ".join(line.message for line in parse_line(_normalize_text(text)))


def parse_line(text: str, number: int = 0) -> list[LogLine]:
    """Remove the prefixes of one normalized line. A JSON record may hold several messages, or none."""
    source = ""
    for _ in range(_MAX_WRAPPERS):
        if not (wrapper := _WRAPPER.match(text)):
            break
        source += wrapper["unit"] or wrapper["container"] or wrapper["port"] or ""
        text = text[wrapper.end() :]
    if text.startswith("{") and (lines := _parse_record(text, number)) is not None:
        return lines
    if prefix := _LOGGER_PREFIX.match(text):
        clock = tuple(map(int, prefix["clock"].split("."))) if prefix["clock"] else ()
        return [LogLine(text[prefix.end() :], number, source, prefix["level"], clock)]
    return [LogLine(text, number, source)]


def _parse_record(text: str, number: int) -> list[LogLine] | None:
    """Unwrap the JSON of Docker, journald and --log-jsonl. None for other text."""
    try:
        record = json.loads(text)
    except (ValueError, RecursionError):
        return None
    match record:
        case {"log": str(line), "stream": _} | {"MESSAGE": str(line), "__CURSOR": _}:
            return parse_line(_normalize_text(line), number)
        case {"type": "log", "level": "none" | "cont"}:  # prompts and generated text
            return []
        case {"type": "log", "msg": str(message)}:
            # Only a slot's timings have llama.cpp's own formats after the first line.
            messages = message.strip().split("\n")[: None if message.startswith("slot print_timing") else 1]
            return [LogLine(_normalize_text(each), number, is_record=True) for each in messages]
    return None
