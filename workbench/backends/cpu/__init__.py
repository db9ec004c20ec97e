"""The CPU back end: the op list becomes a table of compiled calls, which a team of threads runs."""

from workbench.backends.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
