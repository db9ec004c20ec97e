"""Renders chat templates for `chat.py`, which runs this module as a program and talks to it in pickles.

Jinja's sandbox keeps a template away from the system, but not from `10 ** 10 ** 10` or `"a" * 2000000000`. Such an
operation is a single call into C, so only the limits of a separate process can stop it.

The first chat call waits for these imports, so they do not include `chat.py`.
"""

import faulthandler
import functools
import json
import os
import pickle
import re
import sys
from contextlib import suppress
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template
from jinja2.sandbox import SandboxedEnvironment

from workbench.errors import InputError, ModelError


@functools.lru_cache(maxsize=16)
def compile_template(source: str) -> Template:
    """With the settings and helpers that transformers gives, since templates are written for it."""
    # The variables are copies, so a template may modify them, as it may in llama.cpp.
    sandbox = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    sandbox.globals.update(raise_exception=_reject_messages, strftime_now=lambda form: datetime.now().strftime(form))
    # The `generation` tag only marks text for training.
    return sandbox.from_string(re.sub(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})", r"\1with\2", source))


def _reject_messages(message: str) -> NoReturn:
    raise InputError(f"the model's chat template refuses these messages: {message!r:.300}")


def _limit_memory(n_more_bytes: int | None) -> None:
    """None lifts the limit. Without RLIMIT_AS and /proc, the timeout is the only limit."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft_limit = hard_limit = resource.getrlimit(resource.RLIMIT_AS)[1]
        if n_more_bytes is not None:
            with open("/proc/self/statm", "rb") as page_counts:  # noqa: PTH123 (pathlib is slow to import)
                soft_limit = int(page_counts.read().split()[0]) * resource.getpagesize() + n_more_bytes
        resource.setrlimit(resource.RLIMIT_AS, (soft_limit, hard_limit))


def _render_within_limits(
    source: str, variables: dict[str, Any], seconds: float, memory_bytes: int, characters: int
) -> str | Exception:
    faulthandler.dump_traceback_later(seconds, exit=True)  # its watchdog thread does not need the GIL
    _limit_memory(memory_bytes)
    try:
        text = compile_template(source).render(variables)
        if len(text) > characters:
            return ModelError(f"the chat template wrote {len(text):,} characters; the limit is {characters:,}")
        return text
    except InputError as error:
        return error
    except MemoryError:
        return ModelError(f"the chat template exceeded its memory limit of {memory_bytes / 1e6:,.0f} MB")
    except Exception as error:  # a template can fail in any way that Python can
        return ModelError(f"the chat template failed: {error!r:.200}")
    finally:
        _limit_memory(None)
        faulthandler.cancel_dump_traceback_later()


def _handle_request(
    source: str, pickled_variables: bytes, import_path: list[str], limits: dict[str, Any]
) -> str | Exception:
    sys.path[:] = import_path
    try:
        variables = pickle.loads(pickled_variables)
    except Exception as error:  # unpickling runs the caller's code
        return InputError(f"the chat variables cannot be unpickled: {error!r:.200}")
    return _render_within_limits(source, variables, **limits)


def serve_requests(ready_message: str) -> None:
    """Until the parent closes the pipe, which it also does by dying."""
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # a variable that is a function may print
    replies.write(f"\n{ready_message}\n".encode())
    with suppress(EOFError):
        while True:
            replies.flush()
            pickle.dump(_handle_request(*pickle.load(sys.stdin.buffer)), replies)


if __name__ == "__main__":
    serve_requests(sys.argv[1])
