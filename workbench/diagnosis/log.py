"""The facts of a log's last start that the checks need, each with the line that states it."""

import io
import os
import re
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import BinaryIO, cast

from workbench.errors import InputError
from workbench.llama_cpp.buffers import Buffer, sum_mib
from workbench.llama_cpp.gpu_layers import ModelMetadata
from workbench.llama_cpp.log_formats import Event, classify_message
from workbench.llama_cpp.log_lines import extract_message
from workbench.llama_cpp.log_reader import LastStart, read_last_start
from workbench.llama_cpp.log_start import Fact

_PASTED_TEXT = re.compile(r"\n|: | = |^\s*$")


def read_log(source: object) -> tuple[str, "Log"]:
    """Return a name for `source`, and its facts. It is a path, pasted text, bytes, or a binary stream."""
    if isinstance(source, os.PathLike) or (isinstance(source, str) and not _is_pasted_text(source)):
        path = Path(source).expanduser()
        try:
            with path.open("rb") as file:
                return path.name, _parse_stream(file)
        except OSError as error:
            raise InputError(f"{path!s:.200}: {error.strerror}") from None
    if isinstance(source, str):
        return "the log", parse_log(source)
    if isinstance(source, bytes):
        source = io.BytesIO(source)
    if not isinstance(source, io.BufferedIOBase):
        raise InputError(f"log must be a file's name, pasted text, bytes or a binary stream, not {source!r:.40}")
    return "the log", _parse_stream(cast(BinaryIO, source))


def _is_pasted_text(text: str) -> bool:
    return bool(_PASTED_TEXT.search(text) or classify_message(extract_message(text)))


def parse_log(text: str) -> "Log":
    return Log(read_last_start(io.StringIO(text, newline=None)))


def _parse_stream(stream: BinaryIO) -> "Log":
    # The formats are ASCII and NUL bytes are ignored, so this reads UTF-16 too, even where it is appended to UTF-8.
    text = io.TextIOWrapper(stream, encoding="utf-8", errors="replace")
    try:
        return Log(read_last_start(text))
    finally:
        text.detach()


class Log:
    def __init__(self, last_start: LastStart) -> None:
        self._start = last_start.start
        self._target = last_start.start.get_target()
        self.notes = last_start.notes
        self.failed_component = self._start.failed_component
        self.model_mib = self._target.model_mib
        self.free_mib = self._target.free_mib
        self.decode_speeds = self._target.decode_speeds

    def get_messages(self, *events: Event) -> list[str]:
        """The messages of the process and of the target model's load that report `events`."""
        return self._start.messages.get(*events) + self._target.messages.get(*events)

    def get_setting(self, name_pattern: str) -> Fact | None:
        matches = self._search(rf"\b(?:{name_pattern}) = ([1-9]\d{{0,9}})\b", Event.CONTEXT_CREATION, Event.SETTING)
        return Fact(int(matches[0][1]), matches[0].string) if matches else None

    def _search(self, pattern: str, *events: Event) -> list[re.Match[str]]:
        return [match for message in self.get_messages(*events) if (match := re.search(pattern, message))]

    @cached_property
    def offload(self) -> tuple[int, int, str] | None:
        """Layers on the GPU, layers in all (0 if the log does not say), and the line."""
        matches = self._search(r"offloaded (\d+)/(\d+)", Event.OFFLOADED)
        matches = matches or self._search(r"offloading (\d+)()", Event.OFFLOADING)
        return (int(matches[-1][1]), int(matches[-1][2] or 0), matches[-1].string) if matches else None

    @cached_property
    def model(self) -> ModelMetadata | None:
        """The layer counts, in the form that the -ngl conversion reads. None if the log does not state them."""
        counts = {match[1]: int(match[2]) for match in self._search(r"(n\w+)(?: u32)? = (\d+)$", Event.LAYER_COUNT)}
        block_count = counts.get("n_layer_all") or counts.get("n_layer") or (self.offload[1] - 1 if self.offload else 0)
        if block_count <= 0:
            return None
        mtp_count = counts.get("nextn_predict_layers") or max(0, block_count - counts.get("n_layer", block_count))
        metadata = {"log.block_count": block_count, "log.nextn_predict_layers": mtp_count}
        return SimpleNamespace(path="the log", architecture="log", metadata=metadata)

    @cached_property
    def buffers(self) -> list[Buffer]:
        return max(self._target.buffers.get_contexts(), key=sum_mib)

    @cached_property
    def gpus(self) -> list[str]:
        """Lines that show a GPU which the build can use."""
        messages = self.get_messages(Event.GPU_COUNT, Event.GPU_DEVICE, Event.GPU_FREE_MEMORY)
        return messages or [buffer.line for buffer in self.buffers if not buffer.on_host]

    @cached_property
    def threads(self) -> tuple[int, int, int, str] | None:
        """Threads for decode and for prefill, logical CPUs, and the line."""
        value = r'"? ?[=:] ?(-?\d{1,5})'
        pattern = rf'\bn_threads{value}(?:\W+n_threads_batch{value})?\W+(?:total_threads"? ?[=:]|/) ?(\d{{1,5}})'
        matches = self._search(pattern, Event.THREAD_COUNTS, Event.SYSTEM_INFO)
        if not matches:
            return None
        decode, prefill, total = (int(text or 0) for text in matches[-1].groups())
        return decode, prefill if prefill > 0 else decode, total, matches[-1].string

    @cached_property
    def features(self) -> tuple[dict[str, bool], str] | None:
        """The instruction sets that the build lists, and the line."""
        for message in self.get_messages(Event.SYSTEM_INFO):
            if listed := re.findall(r"\b([A-Z][A-Z0-9_]{1,30}) ?= ?([01])\b", message):
                return {name: value == "1" for name, value in sorted(listed)}, message
        return None

    @cached_property
    def flash_attn(self) -> Fact | None:
        """What llama.cpp decided overrides what was requested: it resolves "auto", and some models force it off."""
        if decisions := self.get_messages(Event.FLASH_ATTENTION_RESOLVED):
            return Fact(decisions[0].endswith("enabled"), decisions[0])
        requests = self._search(r"flash_attn = (?:(1|enabled|true)|0|disabled|false)\b", Event.SETTING)
        return Fact(bool(requests[0][1]), requests[0].string) if requests else None
