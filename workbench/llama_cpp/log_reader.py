"""Find the last start in a log, in one pass.

llama-completion and llama-cli print prompts and generated text with no delimiter but the timings that end a run.
What looks like a new start inside that text is therefore provisional: it is discarded if the enclosing run's end
follows it.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple, TextIO

from workbench.llama_cpp.log_events import EventReader, bypasses_logger, is_later
from workbench.llama_cpp.log_formats import Event
from workbench.llama_cpp.log_lines import LogLine
from workbench.llama_cpp.log_prefixes import read_pasted_lines
from workbench.llama_cpp.log_start import MAX_MESSAGES, Start

_MAX_RETAINED_STARTS = 16
_BANNERS = (Event.PROCESS_START, Event.BACKEND_LOADED, Event.NO_GPU_SUPPORT)
# Some releases initialize the GPU in the middle of the first load, and some print the system's line after it.
_GPU_BANNERS = (Event.GPU_COUNT, Event.NO_GPU_DRIVER)
_SYSTEM_BANNERS = (Event.SYSTEM_INFO, Event.THREAD_COUNTS)
_FAILURES = (Event.ALLOCATION_FAILED, Event.FAILURE_AFTER_TEXT)


class LastStart(NamedTuple):
    start: Start
    notes: list[str]  # which part of the log it is, where that is not obvious


@dataclass
class _Segment:
    """The lines of one start."""

    index: int
    first_line: LogLine
    is_provisional: bool = False
    start: Start = field(default_factory=Start)
    leading_events: set[Event] = field(default_factory=set)  # those seen before its first load
    generation: LogLine | None = None  # the line after which everything is text
    has_ended: bool = False
    server_ready: LogLine | None = None
    text_load_line_number: int = 0  # the first model load within the text
    failures: list[str] = field(default_factory=list)  # within the text; real only if the process died of them

    @property
    def is_generating(self) -> bool:
        return self.generation is not None and not self.has_ended

    @property
    def has_model(self) -> bool:
        """False for `--version`, a router, or Ollama's search for GPUs."""
        has_threads = any("n_threads" in message for message in self.start.messages.get(*_SYSTEM_BANNERS))
        return self.start.has_load or has_threads


def read_last_start(stream: TextIO) -> LastStart:
    segments = deque([_Segment(1, LogLine("", 1))], _MAX_RETAINED_STARTS)
    events = EventReader(read_pasted_lines(stream))
    failure_line_number = 0
    for event, line in events:
        segment = segments[-1]
        if event is Event.ALLOCATION_FAILED:
            failure_line_number = line.number
        if event in (Event.GENERATION_END, Event.TURN_END):
            _end_generation(segments, event, line)
            continue
        if _is_new_start(segment, event, line):
            if not segment.has_model:
                segments.pop()
            segment = _Segment(segment.index + segment.has_model, line, is_provisional=segment.is_generating)
            segments.append(segment)
        elif line.source != segment.first_line.source and _is_from_earlier_start(segments, line):
            continue
        _add_event(segment, event, line)
    return _choose_start(segments, events, failure_line_number)


def _is_new_start(segment: _Segment, event: Event, line: LogLine) -> bool:
    start = segment.start
    if segment.generation is not None:
        resumes = segment.has_ended and event in (Event.MODEL_LOAD, Event.TARGET_REQUESTED, *_SYSTEM_BANNERS)
        return resumes or event in (*_BANNERS, *_GPU_BANNERS)
    if event in _BANNERS:
        return start.has_load or (event is Event.PROCESS_START and line.message in start.messages.get(event))
    if event in _GPU_BANNERS:
        target = start.get_target()
        is_late = target.has_run or bool(target.messages.get(Event.CONTEXT_CREATION))
        return is_late or bool(start.messages.get(Event.ALLOCATION_FAILED)) or line.message in start.messages.get(event)
    if event is Event.MODEL_LOAD and (ready := segment.server_ready):
        # llama-bench and llama-cli may print no banner. A server that reloads its model keeps its clock.
        return line.source == ready.source and line.clock < ready.clock
    if event in _SYSTEM_BANNERS:
        return event in segment.leading_events and (start.has_load or "n_threads" in line.message)
    return False


def _is_from_earlier_start(segments: deque[_Segment], line: LogLine) -> bool:
    """A router or docker compose interleaves processes that are still running."""
    return bool(line.source) and any(segment.first_line.source == line.source for segment in segments)


def _add_event(segment: _Segment, event: Event, line: LogLine) -> None:
    start = segment.start
    if not segment.first_line.message:
        segment.first_line = line
    if segment.generation is not None:
        is_own_line = is_later(line, segment.generation) or bypasses_logger(line)
        if event is Event.ABORT:
            _confirm_failures(segment)
        elif event is Event.MODEL_LOAD:
            segment.text_load_line_number = segment.text_load_line_number or line.number
        elif event in _FAILURES and is_own_line and segment.is_generating and len(segment.failures) < MAX_MESSAGES:
            segment.failures.append(line.message)
    elif event is Event.PROMPT_QUOTED:
        # A prompt may hold its own closing quotation mark, and no setting is logged between here and the echo.
        if start.get_target().messages.get(Event.CONTEXT_CREATION):
            segment.generation = line
    elif event is not Event.FAILURE_AFTER_TEXT:
        if not start.has_load:
            segment.leading_events.add(event)
        start.add_event(event, line.message)
        if event is Event.GENERATION_START:
            segment.generation = line
        elif event is Event.SERVER_READY:
            segment.server_ready = line


def _confirm_failures(segment: _Segment) -> None:
    for message in segment.failures:
        segment.start.add_event(Event.ALLOCATION_FAILED, message)
    segment.failures.clear()


def _end_generation(segments: deque[_Segment], event: Event, line: LogLine) -> None:
    """The run that `line` ends was alive all along, so the starts and failures since it began were its text."""
    for index in reversed(range(len(segments))):
        segment = segments[index]
        if segment.generation is not None and not segment.has_ended and is_later(line, segment.generation):
            while segments[-1] is not segment:
                segments.pop()
            segment.has_ended = event is Event.GENERATION_END
            segment.text_load_line_number = 0
            segment.failures.clear()
            segment.start.messages.clear(Event.ALLOCATION_FAILED)
            return


def _choose_start(segments: deque[_Segment], events: EventReader, failure_line_number: int) -> LastStart:
    text_line_number = 0
    while len(segments) > 1 and not _is_real_start(segments[-1], segments[-2]):
        if (discarded := segments.pop()).has_model:
            text_line_number = discarded.first_line.number
    segment = segments[-1]
    notes = []
    if number := segment.text_load_line_number or text_line_number:
        notes.append(f"Line {number:,} and those after it count as text of an unfinished run.")
    if failure_line_number == events.last_line_number:  # nothing was printed after the failures
        _confirm_failures(segment)
    if segment.index > 1:
        notes.append(f"The log has {segment.index} starts. This is the last, from line {segment.first_line.number:,}.")
    if segment.is_provisional:
        notes.append("The run before it has no end, so this start could be text from that run's prompt.")
    if number := events.unterminated_line_number:
        notes.append(f"The prompt, request or template at line {number:,} never ends; all after it counts as its text.")
    return LastStart(segment.start, notes)


def _is_real_start(segment: _Segment, previous: _Segment) -> bool:
    """After a killed run, the program prints its banner again. A pasted excerpt seldom has one."""
    has_banner, had_banner = (bool(each.start.messages.get(Event.PROCESS_START)) for each in (segment, previous))
    return segment.has_model and (has_banner or not had_banner or not segment.is_provisional)
