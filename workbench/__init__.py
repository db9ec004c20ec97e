"""A workbench for GGUF language models. Names load on first use, so importing the package costs nothing."""

import ast
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from workbench.bench.compare import compare as compare
    from workbench.bench.plot import plot as plot
    from workbench.bench.read import read_results as read_results
    from workbench.bench.recovery import recover_results as recover_results
    from workbench.bench.sweep import sweep as sweep
    from workbench.bench.tune import tune as tune
    from workbench.diagnosis.doctor import doctor as doctor
    from workbench.engine.attention import flash_attention as flash_attention
    from workbench.engine.context import Context as Context
    from workbench.errors import BackendError as BackendError
    from workbench.errors import CacheFullError as CacheFullError
    from workbench.errors import InputError as InputError
    from workbench.errors import ModelError as ModelError
    from workbench.errors import WorkbenchError as WorkbenchError
    from workbench.instruments.plan import plan_memory as plan_memory
    from workbench.instruments.profile import profile as profile
    from workbench.instruments.roof import measure_roof as measure_roof
    from workbench.lab.checking import check_attention as check_attention
    from workbench.lab.quality import kl_divergence as kl_divergence
    from workbench.lab.quality import perplexity as perplexity
    from workbench.lab.timing import time_attention as time_attention
    from workbench.models.convert import convert as convert
    from workbench.models.load import DEFAULT_MODEL as DEFAULT_MODEL
    from workbench.models.load import load as load
    from workbench.models.model import Model as Model
    from workbench.models.random_weights import random_model as random_model
else:
    # The imports above, which editors and mypy see, are the only list of the public names.
    _HOMES = {
        name.name: node.module
        for node in ast.walk(ast.parse(Path(__file__).read_bytes()))
        if isinstance(node, ast.ImportFrom)
        for name in node.names
        if name.asname
    }
    __all__ = list(_HOMES)

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'workbench' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)

    def __dir__():
        return __all__
