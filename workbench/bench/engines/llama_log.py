"""What a sample takes from llama.cpp's log."""

import io
import re
import signal

from workbench.backends.base import Memory
from workbench.llama_cpp.buffers import sum_buffer_bytes
from workbench.llama_cpp.log_formats import Event
from workbench.llama_cpp.log_lines import read_lines
from workbench.llama_cpp.log_reader import read_last_start

_FAILURE = re.compile(r"\berror\b|\bfailed\b|GGML_ASSERT|out of memory|requires")


def parse_memory(log: str) -> Memory:
    sizes = sum_buffer_bytes(log)
    return Memory(sizes["model"], sizes["KV"] + sizes["recurrent"], sizes["compute"] + sizes["output"])


def parse_offloaded_layers(log: str) -> int:
    load = read_last_start(io.StringIO(log)).start.get_target()
    buffers = load.buffers.weights
    if buffers and all(buffer.on_host for buffer in buffers):  # a build with RPC logs an offload without any GPU
        return 0
    match = re.search(r"offloaded (\d+)/", " ".join(load.messages.get(Event.OFFLOADED)))
    return int(match[1]) if match else 0


def find_failure(log: str) -> str:
    """The first line that reports an error, or else the last line."""
    messages = [line.message for line in read_lines(io.StringIO(log))] or [""]
    return next(filter(_FAILURE.search, messages), messages[-1])[:300]


def describe_exit(status: int, log: str) -> str:
    if status == -9:
        return "killed, most likely by the system for want of memory"
    reason = f"crashed ({signal.strsignal(-status)})" if status < 0 else f"ended with status {status}"
    return f"{reason}: {find_failure(log)}".strip(": ")
