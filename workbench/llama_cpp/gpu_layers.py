"""Conversion between our `n_gpu_layers` and llama.cpp's `-ngl`.

Both offload the last layers. We count the blocks that run, and the output matrix goes with them. llama.cpp also
counts the output matrix and the multi-token-prediction (MTP) blocks before it, although it does not load those.
A trial's `n_gpu_layers` and a sample's `n_offloaded_layers` are in the count of the engine that runs them.
"""

from collections.abc import Mapping
from typing import Any, Protocol

from workbench.errors import ModelError


class ModelMetadata(Protocol):
    """A `Model`, or what a log says of one."""

    @property
    def path(self) -> object: ...
    @property
    def architecture(self) -> str: ...
    @property
    def metadata(self) -> Mapping[str, Any]: ...


def get_ngl_offset(model: ModelMetadata) -> int:
    """The layers that `-ngl` counts before it reaches a block that runs: the output matrix and the MTP blocks."""
    return 1 + _read_count(model, "nextn_predict_layers")


def get_max_ngl(model: ModelMetadata) -> int:
    """The smallest `-ngl` that offloads everything: N in llama.cpp's "offloaded n/N layers to GPU"."""
    return 1 + _read_count(model, "block_count")


def convert_to_ngl(model: ModelMetadata, n_gpu_layers: int) -> int:
    """The `-ngl` that offloads the same blocks. A count that already means "all", such as 999, is unchanged."""
    if n_gpu_layers <= 0 or n_gpu_layers >= get_max_ngl(model):
        return n_gpu_layers
    return min(n_gpu_layers + get_ngl_offset(model), get_max_ngl(model))


def convert_from_ngl(model: ModelMetadata, ngl: int) -> int:
    """The number of running blocks that `-ngl` offloads. Negative values mean "automatic" and are unchanged."""
    if ngl < 0:
        return ngl
    return max(0, min(ngl, get_max_ngl(model)) - get_ngl_offset(model))


def _read_count(model: ModelMetadata, name: str) -> int:
    key = f"{model.architecture}.{name}"
    value = model.metadata.get(key, 0)
    if not isinstance(value, int) or value < 0:
        raise ModelError(f"{model.path}: {key} must be a non-negative integer, not {value!r:.40}")
    return value
