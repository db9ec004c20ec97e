"""The command line: a thin layer over the calls that the notebooks make.

A command is a module of this package with `add_arguments(parser)` and `run(args)`, which returns the exit status
or None. Only the chosen one is imported.
"""

import argparse
import logging
import os
import re
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

from workbench import __version__
from workbench.errors import WorkbenchError

COMMANDS = {
    "inspect": "summarise a GGUF file",
    "convert": "convert a safetensors Llama model to GGUF",
    "generate": "continue a prompt",
    "batched-bench": "time batched decoding, as llama-batched-bench does",
    "bench": "time prefill and decode, as llama-bench does",
    "compare": "say whether one set of results is faster than another",
    "tune": "find the best settings for a workload",
    "doctor": "say why it is slow, and measure the cure",
    "report": "turn notebooks or result files into offline HTML",
    "notebooks": "write the tutorials into a folder",
    "audit": "check CUDA kernels for loads that moved above a dependent launch's wait",
    "gpu-check": "check and time the CUDA kernels on this machine's GPU",
}


class Parser(argparse.ArgumentParser):
    """Reads flags as llama.cpp does: -s is never short for -sm, and -1,0 is a value."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._negative_number_matcher = re.compile(r"-\.?\d")

    def _get_option_tuples(self, option_string: str) -> list[Any]:
        return []

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = Parser(prog="workbench", description="A workbench for GGUF language models.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if argv and argv[0] == name:
            module = import_module(f"workbench.cli.{name.replace('-', '_')}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    args, unknown = parser.parse_known_args(argv)
    if unknown:
        parser.error(f"{' '.join(unknown)!r:.200} has no meaning for {argv[0]}; leave it out, or see --help")

    log, handler, verbose = logging.getLogger("workbench"), logging.StreamHandler(), getattr(args, "verbose", False)
    if not verbose and argv[0] != "generate":  # the other commands open many contexts, and each announces itself
        handler.addFilter(lambda record: record.levelno > logging.INFO or record.name != "workbench.engine.context")
    level = log.level
    log.setLevel(logging.DEBUG if verbose else logging.INFO)
    log.addHandler(handler)
    try:
        status: int = args.run(args) or 0
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # `| head` has seen enough; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (WorkbenchError, OSError, MemoryError) as error:
        why = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else str(error)
        print(f"workbench: {' '.join(why.splitlines()) or 'out of memory'}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
