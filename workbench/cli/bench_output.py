"""What the measuring commands share: printing after an interrupt, and the fields that identify the build."""

import logging
import signal
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from workbench.formats.header import printable
from workbench.llama_cpp.gpu_layers import convert_to_ngl
from workbench.models.model import Model
from workbench.redaction import redact_text

log = logging.getLogger(__name__)


@contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM, which a CI timeout sends, into `SystemExit`, so that finished samples are printed as on Ctrl-C."""

    def raise_exit(number: int, frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        raise SystemExit(128 + number)

    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, raise_exit)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def get_build_fields(record: Mapping[str, Any]) -> dict[str, Any]:
    """llama-bench's fields, as the engine reports them. Our own engine has no commit, so its `build_id` stands in."""
    if record["engine"] == "workbench":
        backends = "CUDA" if record["n_offloaded_layers"] else "CPU"
    else:
        backends = record.get("backends") or ("GPU" if record["n_offloaded_layers"] else "CPU")
    default_commit = "unknown" if record["build"] == "unknown" else record["build_id"]
    return {
        "build_commit": record.get("build_commit", default_commit),
        "build_number": record.get("build_number", 0),
        "cpu_info": record.get("cpu_info", ""),
        "gpu_info": record.get("gpu_info", ""),
        "backends": backends,
    }


def get_offloaded_ngl(record: Mapping[str, Any], model: Model) -> int | None:
    """The layers that were offloaded, counted as -ngl counts them."""
    count: int | None = record["n_offloaded_layers"]
    return convert_to_ngl(model, count) if count and record["engine"] == "workbench" else count


def format_footer(row: Mapping[str, Any]) -> str:
    """llama-bench's last line, and the engine, without which the table would be read as llama.cpp's."""
    return printable(f"build: {row['build_commit']} ({row['build_number']}) of {redact_text(row['engine'])}")


def warn_if_busy(rows: Iterable[Mapping[str, Any]]) -> None:
    if any(row["busy"] for row in rows):
        log.warning("warning: other programs were using the CPU, so these speeds may be too low")
