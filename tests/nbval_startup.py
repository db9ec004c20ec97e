"""Run in each notebook's kernel before nbval compares it: a first compile announces itself, and later runs do not."""

import logging

logging.getLogger("workbench.kernels").setLevel(logging.ERROR)
