"""Turn log lines into events, skipping the text that llama.cpp embeds in its messages.

A prompt, a request body, a chat template or a model's name may span lines and hold a pasted llama.cpp log, so a
matching format does not prove that llama.cpp wrote a line.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from workbench.llama_cpp.log_formats import COMPONENT, Event, classify_message
from workbench.llama_cpp.log_lines import FUNCTION, NUMBER, LogLine, parse_line

MAX_PROMPT_EVENTS = 100_000
_MAX_NAME_LINES = 16
_MAX_WRAPPED_LINES = 7
_MAX_ECHO_LINES = 4000
_MAX_REQUEST_LINES = 4000


class EmbeddedText(NamedTuple):
    opening: str
    successor: str  # the start of the message that llama.cpp prints next
    quote: str = ""  # where the format has quotation marks, the closing one also ends the text
    is_echoed: bool = False  # the program prints this text again, unquoted


_SERVER_MESSAGE = rf"{COMPONENT}|Parsed (?:partial )?message|main: (?:server is listening|model loaded)"
_COMPLETION_MESSAGE = r"tokenize the prompt$|use session tokens$|tokens: \[|\w+: number of tokens in prompt = \d+$"
_EMBEDDED_TEXTS = (
    EmbeddedText(r'prompt: "', _COMPLETION_MESSAGE, '"', is_echoed=True),
    EmbeddedText(r"formatted: '|(?:negative )?prompt(?: \d+)?: '", _COMPLETION_MESSAGE, "'", is_echoed=True),
    EmbeddedText(r"(?:Reverse prompt|Input prefix|Input suffix): '", r"sampl(?:er seed|ing):", "'"),
    EmbeddedText(r"chat template, example_format: '", _SERVER_MESSAGE, "'"),
    EmbeddedText(r"chat template example:", r"system_info: "),
    EmbeddedText(r"chat template, chat_template: (?!.*example_format: '.*'$)", _SERVER_MESSAGE),
    # These two include an assistant prefill. Any message may follow the first, so only a logger's prefix delimits it.
    EmbeddedText(r"generated parser:", ""),
    EmbeddedText(r"Generation prompt: '", _SERVER_MESSAGE, "'"),
    EmbeddedText(r"Prompt:|Parsing (?:chat message|(?:PEG )?input with format [^:]+):", _SERVER_MESSAGE),
)
_OPENING = re.compile(
    rf"(?:{COMPONENT})?(?:{FUNCTION}: )??(?:{'|'.join(f'({text.opening})' for text in _EMBEDDED_TEXTS)})"
)
# Without a logger's prefix, this is as likely to be a word of a forum post or a script.
_AMBIGUOUS_OPENING = re.compile(r"Prompt:")
_HTTP_BODY = re.compile(rf"(?:{COMPONENT})?(?:{FUNCTION}: )??(?P<direction>request|response):(?! [A-Z]+ /)")
# What a writer puts around a pasted message. An ellipsis stays: it may have replaced the last digits of a number.
_PUNCTUATION = re.compile(r"""^["'\u2018\u201c]|(?<![.,])[.,]?["'\u2019\u201d]?(?<!\.\.)[.,]?$""")
_SERVER_LINE = re.compile(_SERVER_MESSAGE)
# llama-simple, llama-batched, llama-lookup and llama-speculative print their text between these, with no opening.
_CONTEXT_READY = re.compile(rf"{FUNCTION}: (?:reserve took |graph splits |warming up the model |n_ctx_seq \()")
_ECHO_END = re.compile(rf"(?:^encoded|main: decoded) \d+ tokens in {NUMBER} s(?:econds)?, speed: \S+ t/s$")
_MESSAGE_OR_TABLE = re.compile(rf"{FUNCTION} ?: |{COMPONENT}|\|")
# Without -v, those programs print no banner. One of these comes first, and its timestamp starts from zero again.
_FIRST_MESSAGE = re.compile(rf"{FUNCTION}: (?:fitting params to device memory|n_ctx_seq \()")
_BANNERS = (Event.PROCESS_START, Event.BACKEND_LOADED, Event.GPU_COUNT, Event.NO_GPU_DRIVER, Event.NO_GPU_SUPPORT)
_WEIGHT_EVENTS = (Event.OFFLOADED, Event.OFFLOADING)
_MODEL_NAME = re.compile(r"(print_info|llm_load_print_meta): general\.name =")
_WRAPPED_FEATURES = re.compile(r'[\w :=,()/]*\|(?:$| ?"| [A-Z])[\w :=,.|()"+-]*')
_ERROR_SUFFIX = re.compile(r"\d{1,6}\.\d\d\.\d{3}\.\d{3} E .*|(?:CUDA|ROCm|HIP|MUSA) error: out of memory$")
_BOUNDARIES = (Event.PROCESS_START, Event.MODEL_LOAD, Event.GENERATION_START, Event.GENERATION_END, Event.TURN_END)
_APOSTROPHE = re.compile(r"(?<=\w)'(?=\w)")
# These reach standard error without passing through the logger, or before it is configured.
_UNPREFIXED = re.compile(
    r"ggml_(?:vulkan|cuda_init|metal)|Device \d|load_backend|warning: |terminate called|what\(\)|build: "
    r"|main: n_kv_max|\| \d|time=|Error: "
)


class LogEvent(NamedTuple):
    event: Event
    line: LogLine


class EventReader:
    """Iterates over the events of `lines`."""

    def __init__(self, lines: Iterable[LogLine]) -> None:
        self._lines = iter(lines)
        self._lookahead: list[LogLine] = []
        self._prompt_messages = Counter[str]()
        self._is_server = False
        self._timestamped_line = LogLine("")  # the latest, unless a banner followed it
        self._context_line: LogLine | None = None  # set while the next line may start an echo
        self.last_line_number = 0
        self.unterminated_line_number = 0  # where embedded text began that has events in it and never ends

    def __iter__(self) -> Iterator[LogEvent]:
        in_unprefixed_text = False
        while line := self._read_line():
            self.last_line_number = line.number
            event, line = _classify_line(line)
            if self._skip_echo(line, event):
                continue
            if self._detect_restart(line, event):
                yield from (LogEvent(Event.PROCESS_START, line), LogEvent(Event.TARGET_REQUESTED, line))
            self._is_server = self._is_server or bool(_SERVER_LINE.match(line.message))
            if line.level:
                # Debug messages dump all kinds of text, and only their first line has a prefix. An echo has none.
                in_unprefixed_text = line.level == "D" or line is self._context_line
            if event:
                if self._prompt_messages[line.message]:
                    self._prompt_messages[line.message] -= 1
                    continue
                in_unprefixed_text &= event not in _BOUNDARIES
                if line.level or not in_unprefixed_text or bypasses_logger(line):
                    yield LogEvent(event, self._join_wrapped(line) if event is Event.SYSTEM_INFO else line)
            elif line.is_record or (_AMBIGUOUS_OPENING.match(line.message) and not (line.level or self._is_server)):
                continue
            elif body := _HTTP_BODY.match(line.message):
                if body["direction"] == "request":
                    self._skip_request_body(line)
            elif opening := _OPENING.match(line.message):
                text = _EMBEDDED_TEXTS[(opening.lastindex or 0) - 1]
                self._skip_text(text, line, opening.end())
                if text.is_echoed:
                    yield LogEvent(Event.PROMPT_QUOTED, line)
            elif name := _MODEL_NAME.match(line.message):
                self._skip_model_name(name[1])
            elif not line.level and (suffix := _ERROR_SUFFIX.search(line.message)):
                for error in parse_line(suffix[0], line.number):
                    if classify_message(error.message) is Event.ALLOCATION_FAILED:
                        yield LogEvent(Event.FAILURE_AFTER_TEXT, error._replace(source=line.source))

    def _read_line(self) -> LogLine | None:
        return self._lookahead.pop(0) if self._lookahead else next(self._lines, None)

    def _peek_lines(self, line_count: int) -> Iterator[LogLine]:
        for index in range(line_count):
            if index == len(self._lookahead):
                if not (line := next(self._lines, None)):
                    return
                self._lookahead.append(line)
            yield self._lookahead[index]

    def _detect_restart(self, line: LogLine, event: Event | None) -> bool:
        previous = self._timestamped_line
        if line.clock or event in _BANNERS:
            self._timestamped_line = line
        is_earlier = line.source == previous.source and () < line.clock < previous.clock
        return is_earlier and bool(_FIRST_MESSAGE.match(line.message))

    def _skip_echo(self, line: LogLine, event: Event | None) -> bool:
        """Skip from `line` to the end of an echo, if it starts one. Only that end proves that the program echoes."""
        if _CONTEXT_READY.match(line.message):
            self._context_line = line
            return False
        context_line = self._context_line
        if not context_line:
            return False
        if context_line.level:
            is_text = not line.level and not bypasses_logger(line)
        else:
            is_text = event in _WEIGHT_EVENTS or not (event or _MESSAGE_OR_TABLE.match(line.message))
        if is_text or event:
            self._context_line = None
        if not is_text:
            return False
        for index, following in enumerate([line, *self._peek_lines(_MAX_ECHO_LINES)]):
            if _ECHO_END.search(following.message) and is_later(following, context_line):
                del self._lookahead[:index]
                return True
        return False

    def _join_wrapped(self, line: LogLine) -> LogLine:
        """A terminal may have wrapped the feature list anywhere, and half a list looks like a build without AVX."""
        message = line.message
        for following in list(self._peek_lines(_MAX_WRAPPED_LINES)):
            if following.message.startswith("system_info") or not _WRAPPED_FEATURES.fullmatch(following.message):
                break
            message += following.message if message[-1].isalnum() or message[-1] == "_" else f" {following.message}"
            self._read_line()
        return line._replace(message=message)

    def _skip_model_name(self, function: str) -> None:
        """The name ends where its function prints again. In an excerpt it may never do so: then nothing is skipped."""
        for index, line in enumerate(self._peek_lines(_MAX_NAME_LINES)):
            if re.match(rf"{function}: (?:vocab type|n_vocab|BOS token|EOS token|n_\w+|f_\w+) =", line.message):
                del self._lookahead[:index]
                return

    def _skip_request_body(self, request: LogLine) -> None:
        """The server logs the response next. Without one, the log was truncated here and nothing is skipped."""
        for index, line in enumerate(self._peek_lines(_MAX_REQUEST_LINES)):
            body = _HTTP_BODY.match(line.message)
            if body and line.source == request.source and is_later(line, request):
                if body["direction"] == "response":
                    self._lookahead[:index] = [each for each in self._lookahead[:index] if each.source != line.source]
                return

    def _skip_text(self, text: EmbeddedText, opening: LogLine, offset: int) -> None:
        first = opening._replace(message=opening.message[offset:])
        messages = Counter[str]()
        for line in chain([first], iter(self._read_line, None)):
            is_own_line = line is not first and line.source == opening.source and is_later(line, opening)
            if is_own_line and re.match(text.successor, line.message):
                self._lookahead.insert(0, line)
                break
            event, unquoted = _classify_line(line)
            if event and len(messages) < MAX_PROMPT_EVENTS:
                messages[unquoted.message] += 1
            if text.quote and _closes_quote(line.message, text.quote) and self._is_followed_by_own_line(opening):
                break
        else:
            self.unterminated_line_number = opening.number if messages else 0
        if text.is_echoed:
            self._prompt_messages = messages

    def _is_followed_by_own_line(self, opening: LogLine) -> bool:
        return all(is_later(line, opening) for line in self._peek_lines(1))


def _classify_line(line: LogLine) -> tuple[Event | None, LogLine]:
    """Return the event of `line`, and `line` without the quotation marks or final punctuation that hid its format."""
    event = classify_message(line.message)
    if not event and (text := _PUNCTUATION.sub("", line.message)) != line.message:
        for unquoted in parse_line(text, line.number):
            if event := classify_message(unquoted.message):
                return event, line._replace(message=unquoted.message)
    return event, line


def opens_embedded_text(message: str) -> bool:
    return bool(_OPENING.match(message) or _HTTP_BODY.match(message))


def is_later(line: LogLine, earlier: LogLine) -> bool:
    """Whether the logger that wrote `earlier` can have written `line` afterwards, going by their prefixes."""
    return bool(line.level) == bool(earlier.level) and line.clock >= earlier.clock


def bypasses_logger(line: LogLine) -> bool:
    return not line.level and bool(_UNPREFIXED.match(line.message))


def _closes_quote(message: str, quote: str) -> bool:
    return message.endswith(quote) and _APOSTROPHE.sub("", message).count(quote) % 2 == 1
