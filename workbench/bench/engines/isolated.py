"""An engine in a process of its own, which may crash or be killed without harm to the notebook.

Calls and replies are pickled over the child's pipes. `multiprocessing` would not do: it runs the user's script
again in the child, and Dask's workers may not use it.
"""

import os
import pickle
import queue
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, suppress
from importlib import import_module
from typing import IO, Any

from workbench.bench.engines.base import BuildChangedError, Engine
from workbench.bench.engines.llama_log import describe_exit
from workbench.bench.engines.processes import ProcessGroup
from workbench.bench.trial import Sample, Trial
from workbench.errors import BackendError, WorkbenchError
from workbench.models.model import Model

GRACE_SECONDS = 1.0  # for the child to stop by itself between two passes, which keeps the model loaded


class Isolated(Engine):
    def __init__(self, engine_class: str, model: Model) -> None:
        self._engine_class = engine_class
        self.model = model
        self.provenance = {}
        self._processes = ProcessGroup()
        self._resources = ExitStack()
        self._child: subprocess.Popen[bytes] | None = None
        self._start_child()

    def verify_provenance(self) -> None:
        self.model.check_paths()  # llama.cpp maps the file, and reopens it for each n_gpu_layers

    def prepare(self, trial: Trial) -> None:
        self._call("prepare", trial)

    def _run(self, trial: Trial, time_limit: float | None) -> Sample:
        self.prepare(trial)
        sample: Sample = self._call("measure", trial, time_limit, timeout=time_limit and time_limit + GRACE_SECONDS)
        return sample

    def system_info(self) -> str:
        return str(self._call("system_info"))

    def close(self) -> None:
        self._child = None
        with suppress(OSError):
            self._resources.close()

    def _call(self, method: str, *arguments: object, timeout: float | None = None) -> Any:
        return self._send_request(self._child or self._start_child(), (method, arguments), timeout)

    def _send_request(self, child: subprocess.Popen[bytes], request: object, timeout: float | None = None) -> Any:
        try:
            with suppress(OSError):  # a child that has died is noticed below
                _send(child.stdin, request)
            reply = self._replies.get(timeout=timeout)
            if reply is None:
                status = child.wait()
                self._stderr.seek(0)
                raise BackendError(describe_exit(status, self._stderr.read().decode(errors="replace")[-2000:]))
        except BaseException as error:
            self.close()  # the next call starts another
            if isinstance(error, queue.Empty):
                raise TimeoutError from None
            raise
        result, self.log = reply
        if isinstance(result, Exception):
            raise result
        return result

    def _start_child(self) -> subprocess.Popen[bytes]:
        """After a crash or a timeout, the new child must be the same build as the first."""
        try:
            self._resources.callback(self._processes.close)
            self._stderr = self._resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            command = [sys.executable, "-P", "-m", __name__, self._engine_class]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._stderr}
            child = self._resources.enter_context(self._processes.start_process(command, **pipes))
            self._replies = _start_reader(child.stdout)
            provenance = self._send_request(child, self.model)
            if self.provenance and provenance != self.provenance:
                raise BuildChangedError(self.provenance["engine"])
        except BaseException:
            self.close()
            raise
        self.provenance = provenance
        self._child = child
        return child


def _send(pipe: IO[bytes] | None, message: object) -> None:
    assert pipe
    pipe.write(pickle.dumps(message))
    pipe.flush()


def _start_reader(pipe: Any) -> queue.SimpleQueue[Any]:
    """Queue each message of `pipe`, and None at its end."""
    messages = queue.SimpleQueue[Any]()

    def read_messages() -> None:
        with suppress(EOFError, OSError, ValueError, pickle.UnpicklingError):
            while True:
                messages.put(pickle.load(pipe))
        messages.put(None)

    threading.Thread(target=read_messages, daemon=True).start()
    return messages


def _serve(engine_class: str) -> None:
    """The first request is the model, and its reply the provenance. The others are method calls."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not land among the replies
    module, _, name = engine_class.rpartition(".")
    try:
        model = pickle.load(sys.stdin.buffer)
        engine = getattr(import_module(module), name)(model)
    except WorkbenchError as error:
        _send(replies, (error, ""))
        return
    _send(replies, (engine.provenance, engine.log))
    while True:
        method, arguments = pickle.load(sys.stdin.buffer)
        try:
            result = getattr(engine, method)(*arguments)
        except Exception as error:
            result = error
        _send(replies, (result, engine.log))


if __name__ == "__main__":
    _serve(*sys.argv[1:])
