"""Runs in each notebook's kernel before its first cell."""

import logging

from matplotlib.text import Text

from workbench.redaction import redact_text


def prepare_kernel() -> None:
    # A first run announces each kernel that it compiles, which is nothing for a page to keep.
    logging.getLogger("workbench.kernels").setLevel("ERROR")
    # A figure cannot be redacted once it is drawn. Every title, label and legend entry passes through this method.
    set_text = Text.set_text

    def set_redacted_text(self: Text, s: object) -> None:
        set_text(self, None if s is None else redact_text(str(s)))

    Text.set_text = set_redacted_text  # type: ignore[method-assign]
