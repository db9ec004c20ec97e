"""Vector code written in Python.

A traced function runs once, when its kernel is compiled. Its arguments stand for run-time values, and arithmetic on
them emits LLVM instructions. So an ordinary Python loop unrolls, which is how a tile of accumulators comes to live
in registers, while `v.loop` and `v.when` emit a real loop and a real branch.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from llvmlite import ir

from workbench.kernels.cpu.isa import CHUNK, LANES, Isa

TYPES = {
    "i8": ir.IntType(8), "u8": ir.IntType(8), "i16": ir.IntType(16), "i32": ir.IntType(32), "i64": ir.IntType(64),
    "f16": ir.IntType(16), "bf16": ir.IntType(16), "f32": ir.FloatType(),
}  # fmt: skip
BYTES = {"i8": 1, "u8": 1, "i16": 2, "i32": 4, "i64": 8, "f16": 2, "bf16": 2, "f32": 4}
ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float's low bits

type Number = Vec | int | float


@functools.cache  # llvmlite is slow to make constants, and kernels use the same few thousands of times
def _mask(*lanes: int) -> Any:
    return ir.VectorType(TYPES["i32"], len(lanes))(list(lanes))


def _operator(on_ints: str, on_floats: str = "", swapped: bool = False) -> Callable[["Vec", Number], "Vec"]:
    def emit(self: "Vec", other: Number) -> "Vec":
        left, right = self.paired(other)[:: -1 if swapped else 1]
        name, builder = on_floats if self.is_float else on_ints, self.v.builder
        if name.isidentifier():
            return Vec(self.v, getattr(builder, name)(left, right))
        return Vec(self.v, (builder.fcmp_ordered if self.is_float else builder.icmp_signed)(name, left, right))

    return emit


@dataclass(frozen=True, eq=False)
class Vec:
    """A run-time vector or scalar. A scalar beside a vector is broadcast. `>>` brings in zeros."""

    v: "Emitter"
    value: Any

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", swapped=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", swapped=True)
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")
    __lt__, __gt__, __ge__ = _operator("<", "<"), _operator(">", ">"), _operator(">=", ">=")

    @property
    def lanes(self) -> int:
        return getattr(self.value.type, "count", 0)

    @property
    def is_float(self) -> bool:
        return isinstance(getattr(self.value.type, "element", self.value.type), ir.FloatType)

    def paired(self, other: Number) -> tuple[Any, Any]:
        if not isinstance(other, Vec):
            return self.value, self.value.type([other] * self.lanes if self.lanes else other)
        lanes = max(self.lanes, other.lanes)
        return self.splat(lanes).value, other.splat(lanes).value

    def splat(self, lanes: int = LANES) -> "Vec":
        return self if self.lanes == lanes else self.v.join([self]).pick([0] * lanes)

    def pick(self, lanes: Iterable[int], other: "Vec | None" = None) -> "Vec":
        """Some lanes of this vector followed by `other`."""
        return Vec(self.v, self.v.builder.shuffle_vector(self.value, (other or self).value, _mask(*lanes)))

    def lane(self, index: int) -> "Vec":
        return Vec(self.v, self.v.builder.extract_element(self.value, TYPES["i32"](index)))

    def convert(self, instruction: str, element: Any) -> "Vec":
        kind = ir.VectorType(element, self.lanes) if self.lanes else element
        return Vec(self.v, getattr(self.v.builder, instruction)(self.value, kind))

    def view(self, kind: str) -> "Vec":
        """The same bits, as lanes of another type."""
        lanes = self.lanes * getattr(getattr(self.value.type, "element", None), "width", 32) // (8 * BYTES[kind])
        return Vec(
            self.v, self.v.builder.bitcast(self.value, ir.VectorType(TYPES[kind], lanes) if lanes else TYPES[kind])
        )

    def to_float(self) -> "Vec":
        return self.convert("sitofp", TYPES["f32"])

    def to_i32(self) -> "Vec":
        """From a 64-bit scalar, such as an index."""
        return self.convert("trunc", TYPES["i32"])

    def to_i64(self) -> "Vec":
        return self.convert("sext", TYPES["i64"])

    def rounded(self) -> "Vec":
        return (self + ROUNDER).view("i32") - 0x4B400000

    def fold(self, *gaps: int, combine: Callable[["Vec", "Vec"], "Vec"] = operator.add) -> "Vec":
        """For each gap in turn, lanes that far apart become one."""
        if not gaps:
            return self
        kept = [lane for lane in range(self.lanes) if not lane & gaps[0]]
        return combine(self.pick(kept), self.pick(lane + gaps[0] for lane in kept)).fold(*gaps[1:], combine=combine)

    def reduce(self, combine: Callable[["Vec", "Vec"], "Vec"] = operator.add) -> "Vec":
        """Fold the halves together until one number is left: the same order, and so the same bits, on every CPU."""
        return self.fold(*(self.lanes >> n for n in range(1, self.lanes.bit_length())), combine=combine).lane(0)

    def size_bits(self) -> "Vec":
        """Of the absolute value. Compared as integers, a NaN is the largest, and so shows in the result."""
        return self.view("i32") & 0x7FFFFFFF


@dataclass(frozen=True, eq=False)
class Ptr:
    """An address. Indexing gives one element and `load` a vector; both widen to float32 or int32."""

    v: "Emitter"
    address: Any
    kind: str

    def __add__(self, count: "Vec | int") -> "Ptr":
        index = count.value if isinstance(count, Vec) else TYPES["i64"](count)
        return Ptr(self.v, self.v.builder.gep(self._to(TYPES[self.kind]), [index]), self.kind)

    def __getitem__(self, index: "Vec | int") -> Vec:
        return (self + index).load(lanes=0)

    def __setitem__(self, index: "Vec | int", value: Vec) -> None:
        (self + index).store(value)

    def view(self, kind: str) -> "Ptr":
        return Ptr(self.v, self.address, kind)

    def load(self, lanes: int = LANES) -> Vec:
        element = TYPES[self.kind]
        raw = Vec(self.v, self.v.builder.load(self._to(ir.VectorType(element, lanes) if lanes else element), align=1))
        if self.kind == "f16":
            return self.v.from_half(raw)
        if self.kind == "bf16":
            return (raw.convert("zext", TYPES["i32"]) << 16).view("f32")
        return raw.convert("zext" if self.kind == "u8" else "sext", TYPES["i32"]) if BYTES[self.kind] < 4 else raw

    def load_first(self, count: Vec) -> Vec:
        """A chunk whose lanes from `count` on are zero. They are read all the same, so buffers end with spare room."""
        return self.v.where(self.v.constant(range(CHUNK), "i32") < count.to_i32(), self.load(CHUNK), 0.0)

    def store(self, value: Vec, stride: int = 1) -> None:
        if BYTES[self.kind] < 4:
            value = self.v.to_half(value) if value.is_float else value.convert("trunc", TYPES[self.kind])
        for index, part in enumerate([value] if stride == 1 else map(value.lane, range(value.lanes))):
            self.v.builder.store(part.value, (self + index * stride)._to(part.value.type), align=1)

    def prefetch(self, level: int = 1) -> None:
        """Start fetching this cache line. Any address will do: a prefetch never faults."""
        read, keep, data = (TYPES["i32"](flag) for flag in (0, 4 - level, 1))
        self.v.call("llvm.prefetch.p0", ir.VoidType(), self._to(TYPES["i8"]), read, keep, data)

    def _to(self, pointee: Any) -> Any:
        return self.v.builder.bitcast(self.address, pointee.as_pointer())


class Variable:
    """A value that changes from one turn of a run-time loop to the next."""

    def __init__(self, initial: Vec) -> None:
        self.v = initial.v
        with self.v.builder.goto_entry_block():
            self.slot = self.v.builder.alloca(initial.value.type)
        self.set(initial)

    def get(self) -> Vec:
        return Vec(self.v, self.v.builder.load(self.slot))

    def set(self, value: Vec) -> None:
        self.v.builder.store(value.value, self.slot)


@dataclass(frozen=True)
class Emitter:
    builder: Any
    isa: Isa
    locals: dict[int, Ptr] = field(default_factory=dict)

    def loop(self, count: Vec | int) -> Iterator[Vec]:
        """`for i in v.loop(n)`: the body is traced once and runs `n` times."""
        index = Variable(Vec(self, TYPES["i64"](0)))
        test, body, after = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch((index.get() < count).value, body, after)
        self.builder.position_at_end(body)
        yield index.get()
        index.set(index.get() + 1)
        self.builder.branch(test)
        self.builder.position_at_end(after)

    def cases(self, value: Vec, choices: Iterable[int]) -> Iterator[int]:
        """`for n in v.cases(value, choices)`: the body is traced for each choice, and the one equal to `value` runs."""
        after = self.builder.append_basic_block()
        switch = self.builder.switch(value.value, after)
        for choice in choices:
            switch.add_case(value.value.type(choice), body := self.builder.append_basic_block())
            self.builder.position_at_end(body)
            yield choice
            self.builder.branch(after)
        self.builder.position_at_end(after)

    def when(self, condition: Vec) -> AbstractContextManager[None]:
        branch: AbstractContextManager[None] = self.builder.if_then(condition.value)
        return branch

    def call(self, name: str, returns: Any, *args: Any) -> Vec:
        values, module = [getattr(arg, "value", arg) for arg in args], self.builder.module
        function = module.globals.get(name) or ir.Function(
            module, ir.FunctionType(returns, [x.type for x in values]), name
        )
        return Vec(self, self.builder.call(function, values))

    def each_register(self, function: Callable[..., Vec], *operands: Vec) -> Vec:
        """Call it on each register's share of the operands, and put the results end to end."""
        n = 32 * LANES // self.isa.register_bits
        parts = [
            function(*(x.pick(range(i * x.lanes // n, (i + 1) * x.lanes // n)) for x in operands)) for i in range(n)
        ]
        while len(parts) > 1:
            parts = [a.pick(range(2 * a.lanes), b) for a, b in zip(parts[::2], parts[1::2], strict=True)]
        return parts[0]

    def instruction(self, name: str, returns: str, *operands: Vec) -> Vec:
        kind = ir.VectorType(TYPES[returns], self.isa.register_bits // TYPES[returns].width)
        return self.each_register(lambda *shares: self.call(name, kind, *shares), *operands)

    def in_place(self, assembly: str, sums: Vec, *operands: Vec) -> Vec:
        """An instruction that updates $0. Left to itself, LLVM reorders additions and renames sums until they spill."""
        register = "v" if self.isa.is_x86 else "w"

        def update(*shares: Vec) -> Vec:
            values, constraints = [share.value for share in shares], f"={register},0" + f",{register}" * len(operands)
            kind = ir.FunctionType(values[0].type, [value.type for value in values])
            return Vec(self, self.builder.asm(kind, assembly, constraints, values, side_effect=True))

        return self.each_register(update, sums, *operands)

    def pair_products(self, pairs: Vec, pair: Vec) -> Vec:
        """In each lane, the dot product of its two int16 with the two of `pair`. It needs AVX2."""
        return self.instruction("llvm.x86.avx2.pmadd.wd", "i32", pairs.view("i16"), pair.splat().view("i16"))

    def add_pair_products(self, pairs: Vec, pair: Vec, sums: Vec) -> Vec:
        if self.isa.has_vnni:
            name = f"llvm.x86.avx512.vpdpwssd.{self.isa.register_bits}"
            return self.instruction(name, "i32", sums, pairs, pair.splat())
        return self.in_place("vpaddd $2, $0, $0", sums, self.pair_products(pairs, pair))

    def constant(self, value: float | Sequence[int], kind: str = "f32", lanes: int = LANES) -> Vec:
        values = list(value) if isinstance(value, Sequence) else [value] * lanes
        return Vec(self, ir.VectorType(TYPES[kind], len(values))(values))

    def local_floats(self, count: int) -> Ptr:
        """One buffer on the stack for all who ask for this size: a large frame would need the system's help."""
        if count not in self.locals:
            with self.builder.goto_entry_block():
                self.locals[count] = Ptr(self, self.builder.alloca(TYPES["f32"], count), "f32")
        return self.locals[count]

    def join(self, scalars: Sequence[Vec]) -> Vec:
        vector = ir.VectorType(scalars[0].value.type, len(scalars))(ir.Undefined)
        for index, scalar in enumerate(scalars):
            vector = self.builder.insert_element(vector, scalar.value, TYPES["i32"](index))
        return Vec(self, vector)

    def where(self, condition: Vec, chosen: Vec, otherwise: Number) -> Vec:
        return Vec(self, self.builder.select(condition.value, *chosen.paired(otherwise)))

    def maximum(self, a: Vec, b: Number) -> Vec:
        return self.where(a > b, a, b)

    def minimum(self, a: Vec, b: Number) -> Vec:
        return self.where(a < b, a, b)

    def fma(self, a: Vec, b: Number, c: Number) -> Vec:
        """a * b + c, for a vector `a`."""
        return self.call(f"llvm.fmuladd.v{a.lanes}f32", a.value.type, a, a.paired(b)[1], a.paired(c)[1])

    def sqrt(self, x: Vec) -> Vec:
        return self.call(f"llvm.sqrt.v{x.lanes}f32" if x.lanes else "llvm.sqrt.f32", x.value.type, x)

    def ceil(self, x: Vec) -> Vec:
        return self.call(f"llvm.ceil.v{x.lanes}f32", x.value.type, x)

    def exp2(self, x: Vec) -> Vec:
        """2**x for x up to 127, to float32's precision; exactly 0 below -100, which keeps slow denormals out."""
        shifted = x + (ROUNDER + 127)
        fraction = x - (shifted - (ROUNDER + 127))
        series = self.constant(_EXP2_SERIES[0], lanes=x.lanes)
        for coefficient in _EXP2_SERIES[1:]:
            series = self.fma(series, fraction, coefficient)
        return self.where(
            x < -100.0, self.constant(0.0, lanes=x.lanes), series * (shifted.view("i32") << 23).view("f32")
        )

    def sigmoid(self, x: Vec) -> Vec:
        return 1.0 / (self.exp2(self.minimum(x * -math.log2(math.e), 100.0)) + 1.0)

    def softplus(self, x: Vec) -> Vec:
        """log(1 + exp(x)), from the series log(1 + y) = 2 artanh(y / (2 + y)) with y = exp(-|x|)."""
        y = self.exp2(self.minimum(x, 0.0 - x) * math.log2(math.e))
        z, series = y / (y + 2.0), self.constant(0.0, lanes=x.lanes)
        for power in range(15, 0, -2):
            series = self.fma(series, z * z, 2 / power)
        return self.maximum(x, 0.0) + series * z

    def from_half(self, bits: Vec) -> Vec:
        if self.isa.features:
            return bits.convert("bitcast", ir.HalfType()).convert("fpext", TYPES["f32"])
        wide = bits.convert("zext", TYPES["i32"])  # without an instruction for it, LLVM would call a C library
        size = ((wide & 0x7FFF) << 13).view("f32") * 2.0**112
        return (self.where(size < 65536.0, size, math.nan).view("i32") | wide >> 15 << 31).view("f32")

    def to_half(self, x: Vec) -> Vec:
        if self.isa.features:
            return x.convert("fptrunc", ir.HalfType()).convert("bitcast", TYPES["i16"])
        size = (self.minimum(x.size_bits().view("f32"), 65536.0) * 2.0**-112).view("i32")
        nearest_even = size + 0xFFF + (size >> 13 & 1) >> 13
        return (nearest_even | x.view("i32") >> 31 << 15).convert("trunc", TYPES["i16"])


# 2**x on [-1/2, 1/2], highest power first: the Chebyshev interpolant of degree 5, within 3e-7. It is made exact at 0,
# so that a block of keys that a row cannot see leaves its sums as they were.
_EXP2_SERIES = (0.00133908634, 0.00967603192, 0.0555035711, 0.240221075, 0.693147188, 1.0)
