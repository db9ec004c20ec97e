"""Each quantized type, described once: how the bytes of a block become codes, scales and offsets.

    weight[i] = scale * subscale[g] * (code[i] - zero)  -  offset * suboffset[g],    where g = i // group

With a `table`, the stored code is an index into it.

The functions only shift, mask and combine what `byte(n)` gives them. So they run unchanged on NumPy or CuPy
integers, and on the vectors from which the CPU's repacking kernel is compiled.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, dequantize
from gguf import GGMLQuantizationType as Type
from gguf.quants import IQ4_NL, MXFP4

type Bytes = Callable[[int], Any]
type Field = Callable[[Bytes, int], Any]


@dataclass(frozen=True)
class Quant:
    bits: int
    zero: int
    code: Field  # unsigned
    scale_at: int = 0  # where the block's float16 scale is
    group: int = 32
    subscale: Field | None = None  # a signed byte for each group
    offset_at: int | None = None  # where the block's float16 offset is
    suboffset: Field | None = None
    offset_is_added: bool = False
    table: tuple[int, ...] = ()  # of unsigned codes
    scale_is_exponent: bool = False  # a byte e that stands for 2 ** (e - 128)


def _nibble(byte: Bytes, start: int, i: int, run: int) -> Any:
    """`run` bytes hold `run` codes in their low halves, and the next `run` codes in their high halves."""
    return byte(start + i // (2 * run) * run + i % run) >> 4 * (i // run % 2) & 15


def _crumb(byte: Bytes, start: int, i: int) -> Any:
    """32 bytes hold four runs of 32 two-bit codes."""
    return byte(start + i // 128 * 32 + i % 32) >> 2 * (i // 32 % 4) & 3


def _nibbles(start: int, run: int = 16) -> Field:
    return lambda byte, i: _nibble(byte, start, i, run)


def _five_bits(start: int) -> Field:
    """A word of top bits, then the nibbles."""
    return lambda byte, i: _nibble(byte, start + 4, i, 16) | (byte(start + i // 8) >> i % 8 & 1) << 4


def _q3_k_code(byte: Bytes, i: int) -> Any:
    return _crumb(byte, 32, i) | (byte(i % 32) >> i // 32 & 1) << 2


def _q3_k_subscale(byte: Bytes, g: int) -> Any:
    return (_nibble(byte, 96, g, 8) | (byte(104 + g % 4) >> 2 * (g // 4) & 3) << 4) - 32


def _iq4_xs_subscale(byte: Bytes, g: int) -> Any:
    return (_nibble(byte, 4, g, 1) | (byte(2 + g // 4) >> 2 * (g % 4) & 3) << 4) - 32


def _q5_k_code(byte: Bytes, i: int) -> Any:
    return _nibble(byte, 48, i, 32) | (byte(16 + i % 32) >> i // 32 & 1) << 4


def _q6_k_code(byte: Bytes, i: int) -> Any:
    return _nibble(byte, 0, i, 64) | _crumb(byte, 128, i) << 4


def _six_bits(start: int, shift: int) -> Field:
    """Q4_K's and Q5_K's eight 6-bit numbers: four have a byte each, and lend its top two bits to the other four."""
    return lambda byte, g: byte(start + g) & 63 if g < 4 else byte(8 + g) >> shift & 15 | byte(start + g - 4) >> 6 << 4


_K_SCALES: dict[str, Any] = {"subscale": _six_bits(4, 0), "offset_at": 2, "suboffset": _six_bits(8, 4)}
_Q2_K_SCALES: dict[str, Any] = {"subscale": lambda byte, g: byte(g) & 15, "suboffset": lambda byte, g: byte(g) >> 4}
_IQ4_TABLE = tuple(128 + value for value in IQ4_NL.kvalues)

QUANTS = {
    Type.Q8_0: Quant(8, 128, lambda byte, i: byte(2 + i) ^ 128),
    Type.Q4_0: Quant(4, 8, _nibbles(2)),
    Type.Q4_1: Quant(4, 0, _nibbles(4), offset_at=2, offset_is_added=True),
    Type.Q5_0: Quant(5, 16, _five_bits(2)),
    Type.Q5_1: Quant(5, 0, _five_bits(4), offset_at=2, offset_is_added=True),
    Type.Q2_K: Quant(2, 0, lambda byte, i: _crumb(byte, 16, i), scale_at=80, group=16, offset_at=82, **_Q2_K_SCALES),
    Type.Q3_K: Quant(3, 4, _q3_k_code, scale_at=108, group=16, subscale=_q3_k_subscale),
    Type.Q4_K: Quant(4, 0, _nibbles(16, 32), **_K_SCALES),
    Type.Q5_K: Quant(5, 0, _q5_k_code, **_K_SCALES),
    Type.Q6_K: Quant(6, 32, _q6_k_code, scale_at=208, group=16, subscale=lambda byte, g: byte(192 + g)),
    Type.IQ4_NL: Quant(4, 128, _nibbles(2), table=_IQ4_TABLE),
    Type.IQ4_XS: Quant(4, 128, _nibbles(8), subscale=_iq4_xs_subscale, table=_IQ4_TABLE),
    Type.MXFP4: Quant(4, 12, _nibbles(1), table=tuple(12 + value for value in MXFP4.kvalues), scale_is_exponent=True),
}
TUNED_TYPES = (Type.F32, Type.F16, Type.BF16, *QUANTS)
# The rotation of each block of a quantized cache. It is its own inverse.
HADAMARD = np.asarray((-1.0) ** np.bitwise_count(np.arange(32)[:, None] & np.arange(32)) / 32**0.5, np.float32)


def held_as(kind: Type) -> Type:
    """A type without kernels of its own is dequantized when the model is loaded."""
    return kind if kind in TUNED_TYPES else Type.F16


@cache
def is_runnable(kind: Type) -> bool:
    try:
        return kind in TUNED_TYPES or dequantize(np.zeros(GGML_QUANT_SIZES[kind][1], np.uint8), kind) is not None
    except NotImplementedError:
        return False
