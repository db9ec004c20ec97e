"""Open the engine that a user named."""

from importlib.util import find_spec
from os import PathLike
from pathlib import Path

from workbench.bench.engines.base import Engine
from workbench.bench.engines.isolated import Isolated
from workbench.bench.engines.native import Native
from workbench.errors import BackendError, InputError
from workbench.models.load import load
from workbench.models.model import Model

type EngineName = str | PathLike[str]
type ModelSource = Model | str | PathLike[str]

BUILTIN_ENGINES = ("workbench", "llama-cpp-python")


def open_engine(name: EngineName, model: ModelSource, isolate: bool = False) -> Engine:
    """`name` is "workbench", "llama-cpp-python" or a folder of llama.cpp's programs.

    llama.cpp always runs in another process; with `isolate`, ours does too.
    """
    if name not in BUILTIN_ENGINES and not (isinstance(name, str | PathLike) and _folder(name)):
        raise InputError(
            f"the engine must be 'workbench', 'llama-cpp-python' or a folder of llama.cpp's programs, not {name!r}"
        )
    model = as_model(model)
    if name == "workbench":
        return Isolated(f"{Native.__module__}.Native", model) if isolate else Native(model)
    if name == "llama-cpp-python":
        if not find_spec("llama_cpp"):
            raise BackendError("llama-cpp-python is not installed; pip install llama-cpp-python")
        return Isolated(f"{__package__}.binding.Binding", model)
    from workbench.bench.engines.programs import Programs  # it brings pandas, which is slow to import

    return Programs(Path(name).expanduser(), model)


def as_model(source: ModelSource) -> Model:
    return source if isinstance(source, Model) else load(source)


def _folder(name: EngineName) -> bool:
    return Path(name).expanduser().is_dir()
