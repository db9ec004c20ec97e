"""Write a llama GGUF file a piece at a time, so that a model need not fit in memory."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray
from tqdm import tqdm

PIECE_VALUES = 1 << 21


@dataclass(frozen=True)
class LlamaShape:
    layers: int
    width: int
    ffn: int
    heads: int
    kv_heads: int
    head_size: int
    vocab: int
    context: int
    rope_base: float
    tied: bool
    norm_epsilon: float = 1e-5
    rope_scaling: Mapping[str, Any] | None = None  # Llama 3's, as in config.json

    def metadata(self) -> dict[str, Any]:
        settings = {
            "block_count": self.layers,
            "context_length": self.context,
            "embedding_length": self.width,
            "feed_forward_length": self.ffn,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": self.norm_epsilon,
            "rope.dimension_count": self.head_size,
            "rope.freq_base": self.rope_base,
            "vocab_size": self.vocab,
        }
        return {f"llama.{key}": value for key, value in settings.items()}

    def tensors(self) -> dict[str, tuple[int, ...]]:
        """Every tensor's name, less `.weight`, and its shape."""
        width, q_width, kv_width = self.width, self.heads * self.head_size, self.kv_heads * self.head_size
        block = {
            "attn_norm": (width,), "attn_q": (q_width, width), "attn_k": (kv_width, width),
            "attn_v": (kv_width, width), "attn_output": (width, q_width), "ffn_norm": (width,),
            "ffn_gate": (self.ffn, width), "ffn_up": (self.ffn, width), "ffn_down": (width, self.ffn),
        }  # fmt: skip
        return {
            **({"rope_freqs": (self.head_size // 2,)} if self.rope_scaling else {}),
            "token_embd": (self.vocab, width),
            **{f"blk.{layer}.{name}": shape for layer in range(self.layers) for name, shape in block.items()},
            "output_norm": (width,),
            **({} if self.tied else {"output": (self.vocab, width)}),
        }

    @property
    def output(self) -> str:
        return "token_embd" if self.tied else "output"

    def rope_freqs(self) -> NDArray[np.float32]:
        """What each rotary frequency is divided by: 1 for fast pairs, `factor` for slow ones, and a blend between."""
        scaling = self.rope_scaling or {}
        frequencies = self.rope_base ** -(np.arange(0, self.head_size, 2) / self.head_size)
        turns = scaling["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        limits = scaling["low_freq_factor"], scaling["high_freq_factor"]
        return np.asarray(1 / np.interp(turns, limits, (1 / scaling["factor"], 1)), np.float32)


def row_slices(shape: tuple[int, ...]) -> list[slice]:
    """Cut a matrix into pieces of a few megabytes."""
    step = max(1, PIECE_VALUES // shape[-1])
    return [slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step)]


def write_llama(
    path: Path,
    shape: LlamaShape,
    metadata: Mapping[str, Any],
    file_type: str,
    matrix_type: Callable[[str], Type],
    pieces: Callable[[str, Type, tuple[int, ...]], Iterable[NDArray[Any]]],
) -> None:
    """`pieces(name, type, shape)` gives a tensor's stored bytes, in order. Vectors are always F32."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if file_type == "F32" else f"MOSTLY_{file_type}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in (shape.metadata() | dict(metadata)).items():
        value_type = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, value_type)
    plan = [(name, matrix_type(name) if len(size) > 1 else Type.F32, size) for name, size in shape.tensors().items()]
    total_bytes = 0
    for name, kind, size in plan:
        n_bytes = math.prod(gguf.quant_shape_to_byte_shape(size, kind))
        writer.add_tensor_info(f"{name}.weight", size, np.dtype(np.float32), n_bytes, kind)
        total_bytes += n_bytes
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    label = f"Writing {metadata['general.name']} as {file_type}"
    with path.open("ab") as file, tqdm(desc=label, total=total_bytes, unit="B", unit_scale=True) as progress:
        for name, kind, size in plan:
            writer.write_padding(file, file.tell())
            for piece in [shape.rope_freqs()] if name == "rope_freqs" else pieces(name, kind, size):
                progress.update(file.write(np.ascontiguousarray(piece).data))
        writer.write_padding(file, file.tell())
