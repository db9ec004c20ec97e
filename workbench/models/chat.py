"""Render a chat template. It is untrusted code, so it runs in Jinja's sandbox, in a process with limits."""

import atexit
import functools
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import cloudpickle  # type: ignore[import-untyped]

from workbench.errors import BackendError, InputError, ModelError
from workbench.storage import get_import_path

READY_MESSAGE = "chat template worker is ready"
BASE_TIMEOUT_SECONDS = 3.0  # real templates take milliseconds


class Limits(NamedTuple):
    seconds: float
    memory_bytes: int
    characters: int

    @classmethod
    def for_input(cls, n_characters: int, n_messages: int) -> "Limits":
        """They grow with the variables, so that no conversation is too long for a template that only formats it."""
        return cls(
            # For each message, Gemma 4's template scans the others, at about 2 microseconds a pair.
            seconds=BASE_TIMEOUT_SECONDS + n_characters * 5e-6 + n_messages**2 * 1e-5,
            memory_bytes=256_000_000 + 64 * n_characters,
            characters=250_000 + 16 * n_characters,
        )


class TemplateWorker:
    """A `template_worker.py` process. It starts on first use, and again after a timeout or an interrupt."""

    def __init__(self, owner_pid: int) -> None:
        self._owner_pid = owner_pid
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        atexit.register(self._stop)

    def render(self, source: str, pickled_variables: bytes, limits: Limits) -> str | Exception:
        with self._lock:
            try:
                return self._exchange(source, pickled_variables, limits)
            except BaseException:
                self._stop()  # or the next request would read this one's reply
                raise

    def _exchange(self, source: str, pickled_variables: bytes, limits: Limits) -> str | Exception:
        process = self._process if self._process and self._process.poll() is None else self._start()
        assert process.stdin and process.stdout
        start_time = time.monotonic()
        try:
            pickle.dump((source, pickled_variables, get_import_path(), limits._asdict()), process.stdin)
            process.stdin.flush()
            reply: str | Exception = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            if time.monotonic() - start_time >= limits.seconds:
                raise ModelError(f"the chat template exceeded its time limit of {limits.seconds:.1f} s") from None
            raise ModelError(f"the chat template crashed its process (exit status {process.wait()})") from None
        return reply

    def _start(self) -> subprocess.Popen[bytes]:
        self._stop()
        self._process = process = subprocess.Popen(
            [sys.executable, "-P", "-m", "workbench.models.template_worker", READY_MESSAGE],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(get_import_path())},
            start_new_session=True,  # Ctrl-C is for the parent to handle
        )
        assert process.stdout
        if f"{READY_MESSAGE}\n".encode() not in iter(process.stdout.readline, b""):  # a site hook may print first
            raise BackendError(f"the process that renders chat templates did not start (exit status {process.wait()})")
        return process

    def _stop(self) -> None:
        process = self._process
        self._process = None
        if process and os.getpid() == self._owner_pid:
            with suppress(OSError), process:
                process.kill()


@functools.cache
def _get_worker(pid: int) -> TemplateWorker:
    """Keyed by `pid`, since a forked child must not share its parent's pipes or lock."""
    return TemplateWorker(pid)


def render_template(source: str, variables: dict[str, Any]) -> str:
    """Raises ModelError if the template fails or exceeds a limit, and InputError if it rejects the messages."""
    try:
        pickled_variables = cloudpickle.dumps(variables)
    except (TypeError, pickle.PicklingError) as error:
        raise InputError(f"chat variables must be picklable, but {error}") from None
    # A pickle stores a repeated string once, and a repr can hide an object's contents.
    limits = Limits.for_input(max(len(pickled_variables), len(repr(variables))), len(variables["messages"]))
    reply = _get_worker(os.getpid()).render(source, pickled_variables, limits)
    if isinstance(reply, Exception):
        raise reply
    return reply


def checked_messages(messages: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Content given as a list of text parts becomes one text."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError("a chat is a list of messages, such as [{'role': 'user', 'content': 'Hello'}]")
    checked = []
    for message in messages:
        match message:
            case {"role": str(), "content": [*parts]} if all(map(_is_text_part, parts)):
                checked.append({**message, "content": "".join(part["text"] for part in parts)})
            case {"role": str(), "content": str()} | {"role": str(), "tool_calls": _}:
                checked.append(dict(message))
            case _:
                raise InputError(f"a message needs a 'role' and text as its 'content', unlike {message!r:.60}")
    return checked


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)
