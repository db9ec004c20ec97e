"""Serializes the calls on a context: across threads, within one thread, and across `os.fork`."""

import functools
import os
import threading
from collections.abc import Callable
from typing import Concatenate
from weakref import WeakSet

from workbench.errors import InputError


class Serialized:
    """The base of a class with `exclusive` methods."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._active_call: str | None = None
        _instances.add(self)

    def _check_no_active_call(self, name: str) -> None:
        """Call it with `_lock` held, so an active call can only be this thread's."""
        if self._active_call:
            raise InputError(
                f"{name}() was called inside {self._active_call}() on the same context, as from an attention function "
                "or a signal handler; use a second Context"
            )

    def _discard_abandoned_call(self) -> None:
        """In a forked child: forget the call of a thread that exists only in the parent."""
        self._lock = threading.RLock()
        self._active_call = None


def exclusive[S: Serialized, **P, R](method: Callable[Concatenate[S, P], R]) -> Callable[Concatenate[S, P], R]:
    """Other threads wait until `method` returns, and a nested call from its own thread is an error."""

    # Not a context manager: KeyboardInterrupt can arrive between a Python `__enter__` and its `with` block.
    @functools.wraps(method)
    def call(self: S, /, *args: P.args, **kwargs: P.kwargs) -> R:
        with self._lock:
            self._check_no_active_call(method.__name__)
            try:
                self._active_call = method.__name__
                return method(self, *args, **kwargs)
            finally:
                self._active_call = None

    return call


def _recover_after_fork() -> None:
    for instance in _instances:
        if instance._lock.acquire(blocking=False):
            instance._lock.release()
        else:
            instance._discard_abandoned_call()


_instances = WeakSet[Serialized]()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_recover_after_fork)
