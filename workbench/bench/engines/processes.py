"""Child processes that do not outlive this one, even after SIGKILL.

No handler runs on SIGKILL, and Linux's parent-death signal misses the binary behind a wrapper script. So a watchdog
process waits for its stdin to close, and then kills the running child's process tree. On POSIX the children start
in the watchdog's process group, which also covers a child whose pid has not been sent yet.
"""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import psutil

PARENT_POLL_SECONDS = 0.25


class ProcessGroup:
    """Runs one child at a time. `close` may be called from another thread, and kills the running child."""

    def __init__(self) -> None:
        self._watchdog: subprocess.Popen[bytes] | None = None

    @contextmanager
    def start_process(self, command: Sequence[str], **options: Any) -> Iterator[subprocess.Popen[Any]]:
        """Like `subprocess.Popen`, but leaving the block kills the child and its descendants."""
        if self._watchdog is None or self._watchdog.poll() is not None:
            self.close()
            self._watchdog = _start_watchdog()
        watchdog = self._watchdog
        if sys.platform != "win32":
            options["process_group"] = watchdog.pid
        with subprocess.Popen(command, **options) as process:
            try:
                _send_pid(watchdog, process.pid)
                yield process
            finally:
                if process.poll() is None:
                    kill_process_tree(process.pid)
                _send_pid(watchdog, 0)  # the system may reuse the pid
                process.wait()

    def close(self) -> None:
        watchdog, self._watchdog = self._watchdog, None
        if watchdog:
            # An explicit message, not only EOF: a forked process may hold a copy of the pipe.
            with suppress(OSError), watchdog:
                _send_pid(watchdog, -1)


def list_process_tree(pid: int) -> list[psutil.Process]:
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    return []


def kill_process_tree(pid: int) -> None:
    for process in list_process_tree(pid):
        with suppress(psutil.Error):
            process.kill()


def _start_watchdog() -> subprocess.Popen[bytes]:
    # Run by path, which skips importing the package and does not depend on the working directory.
    command = [sys.executable, "-P", __file__, str(os.getpid())]
    watchdog = subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        bufsize=0,
        process_group=None if sys.platform == "win32" else 0,
    )
    assert watchdog.stdout
    watchdog.stdout.readline()  # its start-up must not overlap a measurement
    return watchdog


def _send_pid(watchdog: subprocess.Popen[bytes], pid: int) -> None:
    """0 means that no child is running, and -1 tells the watchdog to kill the child and exit."""
    assert watchdog.stdin
    with suppress(OSError, ValueError):
        watchdog.stdin.write(b"%d\n" % pid)


def _run_watchdog(parent_pid: int) -> None:
    child_pid = 0

    def read_pids() -> None:
        nonlocal child_pid
        for pid in map(int, sys.stdin):
            if pid < 0:
                return
            child_pid = pid

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    reader = threading.Thread(target=read_pids, daemon=True)
    reader.start()
    with suppress(OSError):
        os.write(sys.stdout.fileno(), b"ready\n")
    # A fork of the parent keeps the pipe open, so the parent's pid is checked too.
    while reader.is_alive() and (sys.platform == "win32" or os.getppid() == parent_pid):
        reader.join(PARENT_POLL_SECONDS)
    if child_pid:
        kill_process_tree(child_pid)
    if sys.platform != "win32":
        os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    _run_watchdog(int(sys.argv[1]))
