"""The buffer sizes that llama.cpp logs while it loads a model and creates contexts."""

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple, get_args

from workbench.errors import InputError
from workbench.llama_cpp.log_lines import FUNCTION, NUMBER, extract_message, parse_number

BufferKind = Literal["model", "KV", "recurrent", "compute", "output"]
MAX_BUFFERS = 100_000

# Keyed by the label in the format string. Before November 2024 the weights' lines had none.
_KINDS: dict[str | None, BufferKind] = {
    None: "model",
    "model": "model",
    "LoRA": "model",
    "KV": "KV",
    "rotation": "KV",
    "RS": "recurrent",
    "state": "recurrent",
    "compute": "compute",
    "input": "compute",
    "output": "output",
    "layer input": "output",
    "h_nextn": "output",
}
_HOST_BUFFER_TYPE = re.compile(r"CPU(?:_\w+)?|AMX|BLAS|\w+_Host")

BUFFER_SIZE = re.compile(
    rf"(?P<function>{FUNCTION}): (?P<device>[A-Z]\S{{0,200}}) (?:DSV4 \w+ )?"
    rf"(?:(?P<label>{'|'.join(filter(None, _KINDS))}) )?"
    rf"buffer size = (?P<mib>{NUMBER}) Mi?B(?: \(\d+ layers\))?"
)
MODEL_LOAD = re.compile(r"llama_model_loader: loaded meta data with \d+ key-value .*|llama\.cpp: loading model from .+")
# Every release prints `n_ctx` once for a context, before any of its buffers.
CONTEXT_CREATION = re.compile(r"llama_(?:context|init_from_model|new_context_with_model): n_ctx = \d+")
RESERVATION = re.compile(r"sched_reserve: reserving \.\.\.")


class Buffer(NamedTuple):
    device: str  # the buffer type's name: "CUDA0", "CPU_Mapped", "RPC0[localhost:50052]"
    kind: BufferKind
    mib: float
    line: str

    @property
    def on_host(self) -> bool:
        """Whether it is in this machine's system memory, pinned or not."""
        return bool(_HOST_BUFFER_TYPE.fullmatch(self.device))


class BufferParser:
    """Collects the buffers of one model load from its messages."""

    def __init__(self) -> None:
        self.weights: list[Buffer] = []
        self._caches: list[Buffer] = []
        self._reserved: dict[tuple[str, str, str], Buffer] = {}  # a later line with the same key replaces the buffer
        self._largest_context: list[Buffer] = []

    def add_message(self, message: str) -> None:
        if match := BUFFER_SIZE.fullmatch(message):
            self._add_buffer(match)
        elif CONTEXT_CREATION.fullmatch(message):
            self._largest_context = max(self._largest_context, self._get_last_context(), key=sum_mib)
            self._caches = []
            self._reserved = {}
        elif RESERVATION.fullmatch(message):
            self._reserved = {key: buffer for key, buffer in self._reserved.items() if key[0] != "sched_reserve"}

    def get_contexts(self) -> list[list[Buffer]]:
        """The buffers of the largest earlier context and of the last one, each with the weights."""
        return [self.weights + self._largest_context, self.weights + self._get_last_context()]

    def _add_buffer(self, match: re.Match[str]) -> None:
        buffer = Buffer(match["device"], _KINDS[match["label"]], parse_number(match["mib"]), match[0])
        if buffer.kind == "model":
            self.weights.append(buffer)
        elif buffer.kind in ("KV", "recurrent"):
            self._caches.append(buffer)
        else:
            self._reserved[match["function"], match["label"], buffer.device] = buffer
        if len(self.weights) + len(self._caches) + len(self._reserved) > MAX_BUFFERS:
            raise InputError(f"the log lists more than {MAX_BUFFERS:,} buffers for one model load")

    def _get_last_context(self) -> list[Buffer]:
        return [*self._caches, *self._reserved.values()]


def sum_mib(buffers: Iterable[Buffer]) -> float:
    return sum(buffer.mib for buffer in buffers)


def parse_buffers(messages: Iterable[str]) -> list[list[Buffer]]:
    """`BufferParser.get_contexts` for the last model load in `messages`: --fit's dry runs come first."""
    parser = BufferParser()
    for message in messages:
        if MODEL_LOAD.fullmatch(message):
            parser = BufferParser()
        parser.add_message(message)
    return parser.get_contexts()


def sum_buffer_bytes(log: str) -> dict[BufferKind, int]:
    """Sum the bytes of each kind over all devices, for the last model load in `log`."""
    # llama-bench frees each context before it creates the next.
    buffers = max(parse_buffers(map(extract_message, log.splitlines())), key=sum_mib)
    return {
        kind: round(sum_mib(buffer for buffer in buffers if buffer.kind == kind) * 2**20)
        for kind in get_args(BufferKind)
    }
