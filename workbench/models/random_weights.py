"""Models in real shapes with random weights: as fast or slow as the real thing, with nothing to download."""

import math
import os
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from workbench.errors import InputError
from workbench.models.llama_file import LlamaShape, row_slices, write_llama
from workbench.models.model import Model
from workbench.storage import cache_folder, get_writable_path, write_whole

_LLAMA_3 = {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}
SHAPES = {  # Llama-3.2-1B, Llama-2-7B and Llama-3.1-8B
    "1B": LlamaShape(16, 2048, 8192, 32, 8, 64, 128_256, 131_072, 5e5, True, rope_scaling=_LLAMA_3 | {"factor": 32}),
    "7B": LlamaShape(32, 4096, 11_008, 32, 32, 128, 32_000, 4096, 1e4, False),
    "8B": LlamaShape(32, 4096, 14_336, 32, 8, 128, 128_256, 131_072, 5e5, False, rope_scaling=_LLAMA_3 | {"factor": 8}),
}
FILE_TYPES = (
    "F32", "F16", "BF16", "Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q5_1", "Q5_0", "Q4_K_M", "Q4_K_S", "Q4_1", "Q4_0",
    "IQ4_NL", "IQ4_XS", "Q3_K_M", "Q3_K_S", "Q2_K",
)  # fmt: skip

# Where a block's float16 scale is, and its offset if it has one. Any bytes are valid in the rest of the block.
_FLOAT_FIELDS = {
    Type.Q8_0: (0,), Type.Q4_0: (0,), Type.Q5_0: (0,), Type.IQ4_NL: (0,), Type.IQ4_XS: (0,), Type.Q3_K: (108,),
    Type.Q6_K: (208,), Type.Q4_1: (0, 2), Type.Q5_1: (0, 2), Type.Q4_K: (0, 2), Type.Q5_K: (0, 2), Type.Q2_K: (80, 82),
}  # fmt: skip


def random_model(shape: str = "1B", type: str = "Q4_K_M", path: str | os.PathLike[str] | None = None) -> Model:
    """A model with the tensor types that llama-quantize would choose. It has no vocabulary, and says nothing sensible.

    Without a `path` it is written once, to the cache.
    """
    shape, type = str(shape).upper(), str(type).upper()
    if shape not in SHAPES:
        raise InputError(f"there is no random model of shape {shape!r}; the shapes are {', '.join(SHAPES)}")
    if type not in FILE_TYPES:
        raise InputError(f"there is no random model of type {type!r}; the types are {', '.join(FILE_TYPES)}")
    cache_path = cache_folder() / "models" / f"random-{shape}-{type}.gguf"
    target = Path(path).expanduser() if path else get_writable_path(cache_path)
    name = f"Llama {shape} (random weights)"
    model = Model(write_whole(target, partial(write_random, SHAPES[shape], type, name)))
    if (model.name, model.file_type) != (name, type):
        raise InputError(f"{target} already holds another model; choose another path, or remove it")
    return model


def write_random(shape: LlamaShape, file_type: str, name: str, path: Path) -> None:
    rng = np.random.default_rng(0)

    def pieces(_: str, kind: Type, size: tuple[int, ...]) -> Iterator[NDArray[np.generic]]:
        if len(size) == 1:
            yield np.ones(size, np.float32)
        else:
            for rows in row_slices(size):
                yield random_blocks(kind, (rows.stop - rows.start, size[1]), size[1] ** -0.5, rng)

    metadata = {"general.name": name, "tokenizer.ggml.model": "none"}
    write_llama(path, shape, metadata, file_type, partial(_matrix_type, shape, file_type), pieces)


def _matrix_type(shape: LlamaShape, file_type: str, name: str) -> Type:
    """llama-quantize's mix: more bits for the output, and for the matrices that suffer most."""
    usual = Type[file_type.removesuffix("_M").removesuffix("_S")]
    if name == shape.output:
        return usual if file_type in ("F32", "F16", "BF16", "Q8_0") else Type.Q6_K
    if not name.startswith("blk."):
        return usual
    layer, role, n = int(name.split(".")[1]), name.split(".")[2], shape.layers
    grouped, early = shape.heads >= 4 * shape.kv_heads, layer < n // 8
    match file_type, role:
        case "Q4_K_M" | "Q5_K_M", "attn_v" | "ffn_down" if early or layer >= 7 * n // 8 or (layer - n // 8) % 3 == 2:
            return Type.Q6_K
        case "Q4_K_S" | "IQ4_NL" | "IQ4_XS", "ffn_down" if early:
            return Type.Q5_K
        case "Q4_K_S" | "IQ4_NL" | "IQ4_XS", "attn_v" if layer < 4 if file_type == "Q4_K_S" else grouped:
            return Type.Q5_K
        case "Q3_K_M", "attn_v" | "ffn_down" | "attn_output":
            return Type.Q5_K if layer < {"attn_v": 2, "ffn_down": n // 16}.get(role, 0) else Type.Q4_K
        case "Q2_K", "attn_v" | "ffn_down" | "attn_output":
            return Type.Q4_K if role == "attn_v" and grouped else Type.Q3_K
    return usual


def random_blocks(type: Type, shape: tuple[int, ...], std: float, rng: np.random.Generator) -> NDArray[np.uint8]:
    """Stored bytes, as (rows, bytes per row), of weights with a mean of about 0 and a deviation of about `std`."""
    n_rows, n_blocks = math.prod(shape[:-1]), math.prod(shape) // gguf.GGML_QUANT_SIZES[type][0]
    if type in (Type.F32, Type.F16, Type.BF16):  # picking from a table is several times as fast as drawing each
        table = gguf.quantize(rng.normal(0, std, 1 << 16).astype(np.float32), type)
        blocks = table.view(f"u{gguf.GGML_QUANT_SIZES[type][1]}").take(rng.integers(0, 1 << 16, n_blocks, np.uint16))
    else:
        offset_ratio, unit_std = _calibration(type)
        blocks = _blocks(type, n_blocks, std / unit_std, offset_ratio, rng)
    return blocks.view(np.uint8).reshape(n_rows, -1)


def _blocks(kind: Type, count: int, scale: float, offset_ratio: float, rng: np.random.Generator) -> NDArray[np.uint8]:
    block_bytes = gguf.GGML_QUANT_SIZES[kind][1]
    words = rng.integers(0, 1 << 64, count * block_bytes // 8 + 1, np.uint64)
    blocks = words.view(np.uint8)[: count * block_bytes].reshape(count, block_bytes)
    scales = scale * (0.5 + rng.random(count, np.float32))
    if kind == Type.MXFP4:  # its scale is a power of two
        blocks[:, 0] = np.rint(np.log2(scales) + 128).clip(0, 254)
        return blocks
    if len(fields := _FLOAT_FIELDS[kind]) == 1:  # the codes are not quite centred; either sign makes up for that
        scales *= 2 * rng.integers(0, 2, count, np.int8) - 1
    for at, factor in zip(fields, (1, offset_ratio), strict=False):
        blocks.view(np.float16)[:, at // 2] = scales * factor
    return blocks


@cache
def _calibration(kind: Type) -> tuple[float, float]:
    """The ratio of offset to scale that centres the weights, and their deviation at a scale of 1."""

    def sample(offset_ratio: float) -> NDArray[np.float32]:
        return gguf.dequantize(_blocks(kind, 1024, 1.0, offset_ratio, np.random.default_rng(0)), kind)

    without, with_one = float(sample(0).mean()), float(sample(1).mean())
    offset_ratio = without / (without - with_one) if without != with_one else 0.0
    return offset_ratio, float(sample(offset_ratio).std())
