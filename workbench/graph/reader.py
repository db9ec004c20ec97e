"""A model's settings and tensors, each checked as it is read, because the compiled kernels check nothing."""

import math
from dataclasses import replace
from typing import Any

from workbench.errors import ModelError
from workbench.formats.header import Tensor
from workbench.formats.quants import is_runnable
from workbench.graph.ops import Vector
from workbench.models.model import Model


class Reader:
    """Keys lack the architecture's prefix. Tensors lack `.weight` and, inside a block, `blk.N.`."""

    def __init__(self, model: Model) -> None:
        self.model, self.layer = model, -1
        # Blocks that predict further tokens come last, and plain decoding skips them.
        n_blocks = self.count("block_count")
        self.n_layers = n_blocks - self.count("nextn_predict_layers", 0)
        if not 0 < self.n_layers <= n_blocks <= len(model.weights):
            raise self.error(f"{model.architecture}.block_count is {n_blocks:,}, which does not fit its tensors")
        skipped = tuple(f"blk.{layer}." for layer in range(self.n_layers, n_blocks))
        self.unused = {name: None for name in model.weights if not name.startswith(skipped)}

    def error(self, message: str) -> ModelError:
        return ModelError(f"{self.model.path}: {message}")

    def setting(self, key: str, default: Any = None) -> Any:
        """A list has a value for each layer."""
        value = self.model.metadata.get(f"{self.model.architecture}.{key}", default)
        if value is None:
            raise self.error(f"the key {self.model.architecture}.{key} is missing")
        return value[self.layer] if isinstance(value, list) and 0 <= self.layer < len(value) else value

    def count(self, key: str, default: int | None = None) -> int:
        """A positive whole number; or 0, if that is the default."""
        value = self.setting(key, default)
        if type(value) is not int or value < (default != 0):
            raise self.error(f"{self.model.architecture}.{key} must be a positive whole number, not {value!r:.40}")
        return value

    def real(self, key: str, default: float | None = None) -> float:
        value = self.setting(key, default)
        if type(value) not in (int, float) or not 0 <= value < math.inf:
            raise self.error(f"{self.model.architecture}.{key} must be a number of 0 or more, not {value!r:.40}")
        return float(value)

    def has(self, name: str) -> bool:
        return self._full_name(name) in self.model.weights

    def ignore(self, *names: str) -> None:
        for name in names:
            self.unused.pop(self._full_name(name), None)

    def tensor(self, name: str, *shape: int | None) -> Tensor:
        """The tensor, which must have this shape; None stands for any positive size."""
        name = self._full_name(name)
        if (tensor := self.model.weights.get(name)) is None:
            raise self.error(f"tensor {name} is missing")
        fits = len(shape) == len(tensor.shape) and all(
            size > 0 and wanted in (None, size) for wanted, size in zip(shape, tensor.shape, strict=True)
        )
        if not fits:
            needed = ", ".join(str(size or "any") for size in shape)
            raise self.error(f"tensor {name} has the shape {tensor.shape}, where the model needs ({needed})")
        if not is_runnable(tensor.type):
            raise self.error(f"tensor {name} is {tensor.type.name}, a type that cannot be run")
        self.unused.pop(name, None)
        return tensor

    def vector(self, name: str, size: int) -> Vector:
        return self.tensor(name, size).values()

    def stacked(self, name: str, n_rows: list[int], n_columns: int) -> list[Tensor]:
        """The matrices that one tensor holds, one below the other."""
        whole = self.tensor(name, sum(n_rows), n_columns)
        return [rows_of(whole, sum(n_rows[:index]), count) for index, count in enumerate(n_rows)]

    def qualified(self, name: str) -> str:
        in_block = 0 <= self.layer < self.n_layers and not name.startswith("rope_")
        return f"blk.{self.layer}.{name}" if in_block else name

    def _full_name(self, name: str) -> str:
        return self.qualified(name if "." in name or name == "ssm_a" else f"{name}.weight")


def rows_of(tensor: Tensor, start: int, count: int) -> Tensor:
    return replace(tensor, shape=(count, tensor.shape[-1]), offset=tensor.offset + start * tensor.row_bytes)
