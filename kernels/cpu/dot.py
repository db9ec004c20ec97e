"""The integer dot product at the heart of quantized matmuls, and the rounding that suits it, for each instruction set.

`codes` hold four unsigned bytes in each of 16 lanes, one lane for each weight row. They meet `x`, four signed bytes of
a token's record (see `layout.py`). A run of `add`s between `start` and `add_to` gives, in each lane, the sum of
(code - zero) * x. Instructions that take the codes as they are start from a bias of -zero * sum(x).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from workbench.kernels.cpu.isa import CHUNK, LANES, Isa
from workbench.kernels.cpu.layout import QUADS, Encoding
from workbench.kernels.cpu.vector import Ptr, Vec


@dataclass(frozen=True)
class Dot:
    """The portable one, a byte at a time."""

    isa: Isa
    encoding: Encoding
    granule: ClassVar[int] = 1  # every tile but the last has a multiple of this many tokens
    n_quads: ClassVar[int] = 1  # that one `add` takes
    n_scale_words: ClassVar[int] = 1
    has_whole_scales: ClassVar[bool] = False  # multiples of a unit, which the row has one of

    @property
    def tile_rows(self) -> int:
        return self.isa.tile_rows

    @property
    def record_bytes(self) -> int:
        return 4 * (self.encoding.scale_word + self.n_scale_words if self.encoding.code_bits else CHUNK)

    def scales(self, x: Vec) -> Vec:
        """What a step of a chunk's codes stands for."""
        return x.size_bits().fold(16, 8, 4, 2, 1, combine=x.v.maximum).view("f32") / 127.0

    def rounded(self, x: Vec, scales: Vec) -> Vec:
        return (x * (1.0 / x.v.maximum(scales.lane(0), 1e-32))).rounded()

    def write(self, record: Ptr, x: Vec, scales: Vec) -> None:
        encoding, codes = self.encoding, self.rounded(x, scales)
        scale = scales.rounded() if self.has_whole_scales else scales.lane(0)
        record.view("i8").store(codes)
        (record + encoding.scale_word).view("i16" if self.has_whole_scales else "f32").store(scale)
        for group in range(encoding.n_groups):
            part = codes.pick(range(group * encoding.group, (group + 1) * encoding.group))
            if encoding.zero:
                record[encoding.bias_word(group)] = self.bias(part, scale)
            if encoding.has_offsets:
                record.view("f32")[encoding.sum_word(group)] = self.sum(0 - part, scale)

    def bias(self, x: Vec, scale: Vec) -> Vec:
        return x.reduce() * -self.encoding.zero

    def sum(self, x: Vec, scale: Vec) -> Vec:
        return x.reduce().to_float() * scale

    def prepared(self, codes: Vec) -> Vec:
        """In the form that `add` takes."""
        return codes

    def start(self, record: Ptr, group: int) -> Vec:
        return record[self.encoding.bias_word(group)].splat() if self.encoding.zero else record.v.constant(0, "i32")

    def add(self, sums: Vec, codes: Sequence[Vec], x: Sequence[Vec], record: Ptr, quad: int) -> Vec:
        for shift in range(0, 32, 8):
            sums += (codes[0] >> shift & 255) * (((x[0] >> shift & 255) ^ 128) - 128)
        return sums

    def add_to(self, total: Vec, sums: Vec, factor: Vec, record: Ptr) -> Vec:
        """total + the sums, times the weights' factor and the record's scale."""
        return sums.v.fma(sums.to_float(), factor * record.view("f32")[self.encoding.scale_word], total)

    def look_up(self, table: tuple[int, ...], codes: Vec) -> Vec:
        """Each byte of `codes`, which is below 16, replaced by that entry of the table."""
        index, result = codes.view("u8"), codes.v.constant(table[0], "u8", 4 * LANES)
        for code in range(1, 16):
            result = codes.v.where(index < code, result, table[code])
        return result.view("i32")


class X86(Dot):
    def look_up(self, table: tuple[int, ...], codes: Vec) -> Vec:
        name = "llvm.x86.avx512.pshuf.b.512" if self.isa.register_bits == 512 else "llvm.x86.avx2.pshuf.b"
        return codes.v.instruction(name, "u8", codes.v.constant(table * 4, "u8"), codes.view("u8")).view("i32")


class Vnni(X86):
    def add(self, sums: Vec, codes: Sequence[Vec], x: Sequence[Vec], record: Ptr, quad: int) -> Vec:
        name = f"llvm.x86.avx512.vpdpbusd.{self.isa.register_bits}"
        return sums.v.in_place("", sums.v.instruction(name, "i32", sums, codes[0], x[0].splat()))


class Avx2(X86):
    """For codes of up to 6 bits. A lane has two 16-bit sums, one for each half of the quads, for a whole group.

    They may wrap around on the way: once the bias of each half is in it, the true value fits. The instruction that
    widens them multiplies too, so each half has a whole number for its scale, which costs nothing.
    """

    has_whole_scales = True

    def scales(self, x: Vec) -> Vec:
        return x.v.ceil(x.size_bits().fold(16, 8, 4, 1, combine=x.v.maximum).view("f32") / 127.0)

    def rounded(self, x: Vec, scales: Vec) -> Vec:
        owners = (lane * self.n_scale_words // CHUNK * 2 + lane // 2 % 2 for lane in range(CHUNK))
        return (x * (1.0 / x.v.maximum(scales, 1.0)).pick(owners)).rounded()

    def halves(self, x: Vec) -> Vec:
        return x.fold(*(gap for gap in (16, 8, 4, 1) if gap < x.lanes))

    def bias(self, x: Vec, scale: Vec) -> Vec:
        halves = self.halves(x) * -self.encoding.zero
        return halves.lane(0) & 0xFFFF | halves.lane(1) << 16

    def sum(self, x: Vec, scale: Vec) -> Vec:
        return (self.halves(x) * scale).reduce().to_float()

    def start(self, record: Ptr, group: int) -> Vec:
        return super().start(record, group).view("i16")

    def add(self, sums: Vec, codes: Sequence[Vec], x: Sequence[Vec], record: Ptr, quad: int) -> Vec:
        products = self.products(codes[0], x[0])
        if quad * 4 % self.encoding.group == 0:
            return sums + products  # which is no instruction at all without a bias
        return sums.v.in_place("vpaddw $2, $0, $0", sums, products)

    def add_to(self, total: Vec, sums: Vec, factor: Vec, record: Ptr) -> Vec:
        return sums.v.fma(sums.v.pair_products(sums, record[self.encoding.scale_word]).to_float(), factor, total)

    def products(self, codes: Vec, x: Vec) -> Vec:
        return x.v.instruction("llvm.x86.avx2.pmadd.ub.sw", "i16", codes.view("u8"), x.splat().view("i8"))


class Avx2Bytes(Avx2):
    """For 8-bit codes, where 16 bits hold only 255 × 128. So each sum takes just four activations, from two quads.

    The four have a scale of their own, at which neither the positive nor the negative ones add up to more than 128.
    An outlier then spoils three neighbours, not 31.
    """

    n_quads = 2
    n_scale_words = QUADS // 2

    @property
    def tile_rows(self) -> int:
        return self.isa.tile_rows - 1  # the second quad takes a token's registers

    def scales(self, x: Vec) -> Vec:
        twice_the_larger = x.size_bits().view("f32").fold(4, 1) + x.fold(4, 1).size_bits().view("f32")
        return x.v.ceil(twice_the_larger / (2 * 126.0))  # rounding may add 2

    def bias(self, x: Vec, scale: Vec) -> Vec:
        return (x.fold(4, 1) * scale).reduce() * -self.encoding.zero

    def start(self, record: Ptr, group: int) -> Vec:
        return Dot.start(self, record, group)

    def add(self, sums: Vec, codes: Sequence[Vec], x: Sequence[Vec], record: Ptr, quad: int) -> Vec:
        narrow = self.products(codes[0], x[0]) + self.products(codes[1], x[1])
        return sums.v.add_pair_products(narrow, record[self.encoding.scale_word + quad // 2], sums)

    def add_to(self, total: Vec, sums: Vec, factor: Vec, record: Ptr) -> Vec:
        return sums.v.fma(sums.to_float(), factor, total)


class Neon(Dot):
    def prepared(self, codes: Vec) -> Vec:
        return (codes.view("u8") - self.encoding.zero).view("i32")

    def start(self, record: Ptr, group: int) -> Vec:
        return record.v.constant(0, "i32")

    def add(self, sums: Vec, codes: Sequence[Vec], x: Sequence[Vec], record: Ptr, quad: int) -> Vec:
        name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
        return sums.v.in_place("", sums.v.instruction(name, "i32", sums, codes[0].view("i8"), x[0].splat().view("i8")))

    def look_up(self, table: tuple[int, ...], codes: Vec) -> Vec:
        tables = codes.v.constant(table * 4, "u8")
        return codes.v.instruction("llvm.aarch64.neon.tbl1.v16i8", "u8", tables, codes.view("u8")).view("i32")


def dot_for(isa: Isa, encoding: Encoding) -> Dot:
    if not encoding.code_bits or not isa.features:
        return Dot(isa, encoding)
    if not isa.is_x86:
        return Neon(isa, encoding)
    return (Vnni if isa.has_vnni else Avx2Bytes if encoding.code_bits == 8 else Avx2)(isa, encoding)
