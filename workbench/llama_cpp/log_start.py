"""One start of llama.cpp: what its process, its model loads and its requests logged, in bounded memory."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from workbench.llama_cpp.buffers import BufferParser
from workbench.llama_cpp.log_formats import Event
from workbench.llama_cpp.log_lines import NUMBER, parse_number

MAX_MESSAGES = 64  # distinct ones of one event; the checks quote only the first few
MAX_DRAFT_FRACTION = 0.4  # of the target's file size; another quantization of the same model is larger
MIN_TIMED_TOKENS = 10

PROCESS_EVENTS = frozenset(
    {
        Event.PROCESS_START,
        Event.BACKEND_LOADED,
        Event.GPU_COUNT,
        Event.GPU_DEVICE,
        Event.GPU_FREE_MEMORY,
        Event.NO_GPU_DRIVER,
        Event.NO_GPU_SUPPORT,
        Event.SYSTEM_INFO,
        Event.THREAD_COUNTS,
        Event.NUMA_BALANCING,
    }
)
Component = Literal["target", "draft", "projector"]


class Fact(NamedTuple):
    value: float
    line: str


class Messages:
    """The first distinct messages of each event."""

    def __init__(self) -> None:
        self._messages = defaultdict[Event, list[str]](list)

    def add(self, event: Event, message: str) -> None:
        messages = self._messages[event]
        if len(messages) < MAX_MESSAGES and message not in messages:
            messages.append(message)

    def get(self, *events: Event) -> list[str]:
        return [message for event in events for message in self._messages[event]]

    def clear(self, event: Event) -> None:
        self._messages[event].clear()


@dataclass
class Load:
    """One model file's load, with its contexts and requests."""

    messages: Messages = field(default_factory=Messages)
    buffers: BufferParser = field(default_factory=BufferParser)
    free_mib: dict[str, Fact] = field(default_factory=dict)  # by device, before the weights were allocated
    decode_speeds: list[tuple[int, Fact]] = field(default_factory=list)  # at the smallest and the largest depth
    has_run: bool = False

    @property
    def model_mib(self) -> float:
        for message in self.messages.get(Event.MODEL_SIZE):
            if size := re.search(rf"= ({NUMBER}) ([GM])iB", message):
                return parse_number(size[1]) * (1024 if size[2] == "G" else 1)
        return 0.0

    @property
    def is_dry_run(self) -> bool:
        """--fit loads without allocating the weights, and Ollama loads the vocabulary alone."""
        weights = self.buffers.weights
        is_unallocated = bool(weights) and not any(buffer.mib for buffer in weights)
        return is_unallocated or bool(self.messages.get(Event.VOCABULARY_ONLY))


class Start:
    """A start may load a model several times. `get_target` is the load that its requests run on."""

    def __init__(self) -> None:
        self.messages = Messages()  # of the process, and the allocation failures that it did not recover from
        self.failed_component: Component = "target"
        self.has_load = False
        self._component: Component = "target"  # the one that is being loaded
        self._previous_target = Load()
        self._load = Load()
        self._free_mib: dict[str, Fact] = {}
        self._request_speed: Fact | None = None

    def get_target(self) -> Load:
        previous, load = self._previous_target, self._load
        # llama-speculative does not announce its draft model: it is a much smaller one, loaded before anything runs.
        is_one_process = bool(self.messages.get(*PROCESS_EVENTS - {Event.GPU_FREE_MEMORY}))
        is_small = 0 < load.model_mib < MAX_DRAFT_FRACTION * previous.model_mib
        is_draft = self._component == "draft" or (is_one_process and is_small and not previous.has_run)
        return previous if is_draft or load.is_dry_run else load

    def add_event(self, event: Event, message: str) -> None:
        match event:
            case Event.GPU_FREE_MEMORY:
                self.messages.add(event, message)
                if free := re.search(r"using device (\S+) .* (\d+) MiB free", message):
                    self._free_mib = dict(list(self._free_mib.items())[-MAX_MESSAGES:])
                    self._free_mib[free[1]] = Fact(int(free[2]), message)
            case Event.SYSTEM_INFO | Event.THREAD_COUNTS:
                self.messages.clear(event)
                self.messages.add(event, message)
            case _ if event in PROCESS_EVENTS:
                self.messages.add(event, message)
            case Event.TARGET_REQUESTED:
                self._begin_load("target")
                self._previous_target = Load()
            case Event.DRAFT_REQUESTED:
                self._begin_load("draft")
            case Event.DRAFT_STATISTICS:
                if self._previous_target.model_mib:  # n-gram drafting loads no second model
                    self._component = "draft"
            case Event.MODEL_LOAD:
                is_draft = self._component == "draft" and not self.get_target().has_run
                self._begin_load("draft" if is_draft else "target")
            case Event.PROJECTOR_LOAD:
                self._component = "projector" if self._component == "target" else self._component
            case Event.ALLOCATION_FAILED:
                self._add_failure(message)
            case Event.SERVER_READY | Event.GENERATION_START:
                self.messages.clear(Event.ALLOCATION_FAILED)
                self.get_target().messages.add(Event.SETTING, message)
                self.get_target().has_run = True
            case Event.DECODE_TIMING | Event.SLOT_RELEASED | Event.BENCHMARK_ROW:
                self._add_timing(event, message)
            case Event.ABORT:
                pass
            case _:
                self._add_load_event(event, message)

    def _begin_load(self, component: Component) -> None:
        is_retry = component == "target" and self.messages.get(Event.ALLOCATION_FAILED)
        self._previous_target = Load() if is_retry else self.get_target()
        self._load = Load()
        self._component = component
        self.has_load = True
        self.messages.clear(Event.ALLOCATION_FAILED)

    def _add_failure(self, message: str) -> None:
        target = self.get_target()
        if target.has_run:
            self.failed_component = "target"
        else:
            self.failed_component = self._component if target is self._load else "draft"
        self.messages.add(Event.ALLOCATION_FAILED, message)
        self.has_load = True

    def _add_load_event(self, event: Event, message: str) -> None:
        load = self._load
        has_failed = bool(self.messages.get(Event.ALLOCATION_FAILED))
        if has_failed and event is Event.CONTEXT_CREATION:  # a retry with other settings
            for stale in (event, Event.SETTING, Event.FLASH_ATTENTION_RESOLVED):
                load.messages.clear(stale)
        # Each is printed after its allocations succeeded, so an earlier failure had a fallback.
        if event is Event.OFFLOADED or "compute buffer size" in message:
            self.messages.clear(Event.ALLOCATION_FAILED)
        if event is Event.OFFLOADED:
            load.messages.clear(event)
        if not load.buffers.weights:  # a later report of free memory already has these weights subtracted
            load.free_mib = dict(self._free_mib)
        load.messages.add(event, message)
        load.buffers.add_message(message)
        self.has_load = True

    def _add_timing(self, event: Event, message: str) -> None:
        target = self.get_target()
        target.has_run = True
        depth = None
        if event is Event.BENCHMARK_ROW:
            cells = message.split("|")
            depth = int(cells[3])
            self._request_speed = Fact(parse_number(cells[7]), message)
        elif timing := re.search(rf"/ +(\d{{1,9}}) \w+ +\(.*, +({NUMBER}) tokens per second", message):
            is_reliable = int(timing[1]) >= MIN_TIMED_TOKENS
            self._request_speed = Fact(parse_number(timing[2]), message) if is_reliable else None
        elif released := re.search(r'\bn_(?:past|tokens)"? ?[=:] ?(\d{1,9})\b', message):
            depth = int(released[1])
        if depth is not None and self._request_speed:
            speeds = sorted([*target.decode_speeds, (depth, self._request_speed)])
            target.decode_speeds = [speeds[0], speeds[-1]]
            self._request_speed = None
