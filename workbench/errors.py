"""Errors that are the user's to fix. The command line prints each as one line, without a traceback."""


class WorkbenchError(Exception):
    """Says what is wrong, where, and what to do."""


class ModelError(WorkbenchError, ValueError):
    """A model is missing, damaged, or of a kind that cannot be run."""


class InputError(WorkbenchError, ValueError):
    """An argument, setting or results file is not valid."""


class CacheFullError(WorkbenchError):
    """The tokens do not fit in the context. Every sequence is as it was."""


class BackendError(WorkbenchError, RuntimeError):
    """The hardware or software that was asked for cannot be used."""
