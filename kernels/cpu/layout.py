"""How weights and activations lie in memory for the matmul kernel.

Weights are repacked into panels of 16 rows, one row to a lane, so that a matmul never sums across lanes. A panel is
a run of blocks, each as wide as a block of the file. Everything in a block is 16 lanes wide:

    scale | offset | a subscale for each group | a suboffset for each group | the codes of each 32-column chunk

The codes are in quads: 4 columns × 16 rows, a byte each once unpacked, which is what one dot instruction takes.
A byte holds as many whole codes as fit, and the last quads are split over the bits that are left (see `unpack_quad`).
Float weights are simply [column][row].

Activations are records of one token's chunk, in the order in which the matmul reads them: [slab][tile][chunk][token].
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from workbench.formats.quants import QUANTS
from workbench.kernels.cpu.isa import CHUNK, LANES
from workbench.kernels.cpu.vector import Vec

QUADS = CHUNK // 4
QUAD_BYTES = 4 * LANES
EACH_BYTE = 0x01010101
SLAB_CHUNKS = 16  # two panels' share of this many, unpacked, stays in the L1 cache


@dataclass(frozen=True)
class Encoding:
    """A record: 32 floats; or 32 int8, for each group of them the words that the weights need, and their scale.

    Codes with a `zero` need the dot product's bias, and weights with offsets the float -sum.
    """

    code_bits: int = 0  # at most, in the weights once unpacked; 0 for floats
    group: int = CHUNK
    zero: int = 0
    has_offsets: bool = False

    @property
    def n_groups(self) -> int:
        return CHUNK // self.group

    def bias_word(self, group: int) -> int:
        return QUADS + group

    def sum_word(self, group: int) -> int:
        return self.bias_word(group) + self.n_groups * bool(self.zero)

    @property
    def scale_word(self) -> int:
        return self.sum_word(self.n_groups * self.has_offsets)


@dataclass(frozen=True)
class Layout:
    bits: int
    encoding: Encoding
    element: str = "f16"  # the type of float weights, or of the scales and offsets
    block_columns: int = CHUNK
    has_subscales: bool = False
    table: tuple[int, ...] = ()
    recentred: int = 0  # the part of the encoding's zero that the type does not have, and its offsets make up for

    @classmethod
    def of(cls, kind: GGMLQuantizationType) -> "Layout":
        block_columns, block_bytes = GGML_QUANT_SIZES[kind]
        if (quant := QUANTS.get(kind)) is None:
            return cls(8 * block_bytes, Encoding(), kind.name.lower())
        code_bits = max(quant.table).bit_length() if quant.table else quant.bits
        zero = quant.zero or 16 * (code_bits == 5)  # centred codes keep a group's sum within 16 bits
        encoding = Encoding(8 if code_bits == 8 else 6, quant.group, zero, quant.offset_at is not None)
        element = "bf16" if quant.scale_is_exponent else "f16"
        return cls(quant.bits, encoding, element, block_columns, bool(quant.subscale), quant.table, zero - quant.zero)

    @property
    def unpacked(self) -> "Layout":
        """What a slab is turned into when many tiles will read it: a byte a code, and a float for each factor."""
        return Layout(8, self.encoding, "f32")

    @property
    def n_factors(self) -> int:
        """Scales alone, or scales and offsets."""
        return 1 + self.encoding.has_offsets

    def factor_at(self, factor: int) -> int:
        return factor * LANES * (4 * self.encoding.n_groups if self.element == "f32" else 2)

    def subfactors_at(self, factor: int) -> int:
        n_groups = self.block_columns // self.encoding.group * self.has_subscales
        return self.factor_at(self.n_factors) + factor * n_groups * LANES

    @property
    def codes_at(self) -> int:
        return self.subfactors_at(self.n_factors) if self.encoding.code_bits else 0

    @property
    def chunk_bytes(self) -> int:
        return CHUNK * LANES * self.bits // 8

    @property
    def block_chunks(self) -> int:
        return self.block_columns // CHUNK

    @property
    def block_bytes(self) -> int:
        return self.codes_at + self.block_chunks * self.chunk_bytes

    @property
    def pace(self) -> int:
        """The bytes that go by with each chunk."""
        return self.block_bytes // self.block_chunks

    def pieces(self, quad: int) -> list[tuple[int, int, int, int]]:
        """Where a quad's bits are in its chunk: (which stored vector, bit in the byte, bit in the code, width)."""
        per_byte, n_spare = divmod(8, self.bits)
        if (split := quad - per_byte * self.bits) < 0:
            return [(quad // per_byte, quad % per_byte * self.bits, 0, self.bits)]
        places = [divmod(split * self.bits + bit, n_spare) for bit in range(self.bits)]
        return [
            (vector, 8 - n_spare + at, bit, min(n_spare - at, self.bits - bit))
            for bit, (vector, at) in enumerate(places)
            if bit == 0 or at == 0
        ]

    def unpack_quad(self, stored: Callable[[int], Vec], quad: int) -> Vec:
        """Pieces are not masked one by one. They are stored so as to cancel the bits that come along with them."""
        first, *others = (stored(vector) >> in_byte - in_code for vector, in_byte, in_code, _ in self.pieces(quad))
        return reduce(operator.xor, others, first) & ((1 << self.bits) - 1) * EACH_BYTE
