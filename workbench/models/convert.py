"""Convert a safetensors Llama model to GGUF."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from workbench.errors import InputError, ModelError, WorkbenchError
from workbench.formats.header import Tensor
from workbench.models import checkpoint, hub
from workbench.models.llama_file import LlamaShape, row_slices, write_llama
from workbench.models.model import Model
from workbench.storage import write_whole

TYPES = ("F32", "F16", "BF16", "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0")
DEFAULT_TYPE = "Q8_0"


def convert(
    source: str | os.PathLike[str],
    path: str | os.PathLike[str] | None = None,
    type: str | None = None,
    *,
    replace: bool = False,
) -> Model:
    """Write a folder or hub repo as a GGUF file, by default NAME-Q8_0.gguf in the current folder."""
    place, choice = hub.locate(source)
    file_type = checked_type(type or choice)
    if isinstance(place, Path) and not place.is_dir():
        raise InputError(f"{place}: give the folder that holds config.json and the safetensors files, not a file")
    name, target = Path(place).resolve().name, Path(path or "").expanduser()
    if target.is_dir():
        target /= f"{name}-{file_type}.gguf"
    if target.exists() and not replace:
        raise InputError(f"{target} exists; choose another name, or pass replace=True (--replace)")
    folder = place if isinstance(place, Path) else download_checkpoint(place, *hub.list_files(place))
    return Model(write_whole(target, partial(write_converted, folder, name, file_type), replace=replace))


def checked_type(choice: str | None) -> str:
    if (file_type := str(choice or DEFAULT_TYPE).upper()) not in TYPES:
        raise InputError(
            f"safetensors can be converted to {', '.join(TYPES)}, not {choice!r}; "
            "for other types convert to F16 and run llama-quantize, or name a repo of GGUF files"
        )
    return file_type


def download_checkpoint(repo: str, commit: str | None, files: list[str]) -> Path:
    if not {"config.json", "tokenizer.json"} <= set(files) or not {"model.safetensors", checkpoint.INDEX} & set(files):
        raise ModelError(f"{repo}: there is nothing to convert without config.json, tokenizer.json and safetensors")
    folder = hub.download(repo, commit, [name for name in checkpoint.SETTINGS_FILES if name in files])[0].parent
    with _reading(folder):  # refuse before the large download
        checkpoint.read_vocabulary(folder, checkpoint.read_shape(folder)[0].vocab)
        hub.download(repo, commit, checkpoint.weight_files(folder))
    return folder


def write_converted(folder: Path, name: str, file_type: str, path: Path) -> None:
    with _reading(folder):
        shape, metadata = checkpoint.read_shape(folder)
        metadata |= {"general.name": name} | checkpoint.read_vocabulary(folder, shape.vocab)
        weights = _renamed(folder, shape)
        if shape.rope_scaling:
            shape.rope_freqs()  # a missing field is refused now, not half-way through

    def matrix_type(name: str) -> Type:
        kind = Type[file_type]
        if weights[name].shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
            return Type.F16  # its rows are not whole blocks
        return Type.Q8_0 if name == shape.output and file_type.startswith("Q") else kind  # the output suffers most

    def pieces(name: str, kind: Type, size: tuple[int, ...]) -> Iterator[NDArray[np.generic]]:
        tensor, order = weights[name], np.arange(size[0] if len(size) > 1 else 1)
        is_permuted = name.endswith(("attn_q", "attn_k"))
        if is_permuted:  # transformers rotates row i of a head with row i + half; llama, i + 1
            order = order.reshape(-1, 2, shape.head_size // 2).swapaxes(1, 2).ravel()
        for rows in row_slices((tensor.n_rows, tensor.row_bytes)):
            values = tensor.values(order[rows] if is_permuted else rows)
            if not np.abs(values).max() <= np.finfo(np.float16 if kind == Type.F16 else np.float32).max:
                raise ModelError(f"{folder}: tensor {tensor.name} holds NaN, or values too large for {kind.name}")
            # `gguf` works on 16 rows at a time, which is too little of a narrow matrix.
            yield gguf.quantize(values.reshape(len(values) // math.gcd(len(values), 8), -1), kind)

    write_llama(path, shape, metadata, file_type, matrix_type, pieces)


def _renamed(folder: Path, shape: LlamaShape) -> dict[str, Tensor]:
    """The checkpoint's tensors under their GGUF names: all that the shape needs, and nothing else."""
    names, needed = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, shape.layers), shape.tensors()
    weights = {}
    for name, tensor in checkpoint.read_weights(folder).items():
        renamed = names.get_name(name.removesuffix(".weight")) or ""
        if renamed == "output" and shape.tied:
            continue
        if renamed not in needed:
            raise ModelError(f"{folder}: tensor {name!r} has no place in the model that config.json describes")
        if tensor.shape != needed[renamed]:
            raise ModelError(f"{folder}: tensor {name} is {tensor.shape}, but config.json implies {needed[renamed]}")
        weights[renamed] = tensor
    if missing := sorted(needed.keys() - weights.keys() - {"rope_freqs"}):
        raise ModelError(f"{folder}: the safetensors files have no tensor for {missing[0]}")
    return weights


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except WorkbenchError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        cause = f"{error!r:.120}"
        raise ModelError(f"{folder}: a config or tokenizer file has a missing or wrong field ({cause})") from None
