"""A progress bar with the time left: on a terminal, in a notebook's output, or nowhere."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm


def progress_bar(total: int, show: bool | None, label: str, unit: str = "run") -> "tqdm[Any]":
    """`show=None` shows it only where somebody is watching."""
    in_notebook = "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")
    file: Any = _Cell() if in_notebook and show is not False else sys.stderr
    hide = not show if show is not None else not (in_notebook or file.isatty())
    # No smoothing: runs of very different lengths take turns, so only the overall rate predicts the end.
    return tqdm(total=total, desc=label, unit=unit, file=file, disable=hide, leave=False, smoothing=0, mininterval=0.5)


@contextmanager
def seconds_bar(budget: float, show: bool | None, label: str) -> Iterator[Callable[[float], object]]:
    """Gives a function that takes the seconds spent so far."""
    with progress_bar(round(budget), show, label, "s") as bar:
        yield lambda spent: bar.update(round(min(spent, budget)) - bar.n)


class _Cell:
    """One line of a cell's output that changes in place and ends empty. Standard error would show as a warning."""

    encoding = "utf-8"

    def __init__(self) -> None:
        self.line = sys.modules["IPython"].display.display({"text/plain": ""}, raw=True, display_id=True)

    def write(self, text: str) -> None:
        if text.strip("\r\n"):
            self.line.update({"text/plain": text.strip()}, raw=True)

    def flush(self) -> None:
        pass
