"""The AMX kernels on a CPU that has no tile unit: its instructions are spelled out, from Intel's description."""

import zlib
from dataclasses import replace
from functools import partial
from pathlib import Path

from workbench.kernels.cpu import amx, compiler, isa, library
from workbench.kernels.cpu.vector import Variable
from workbench.storage import load_or_build

LINES = WORDS = 16


def execute(v, instruction, registers=(), at=None, stride=0):
    if instruction == "ldtilecfg":
        for line in v.loop(8 * LINES):
            (v.local_floats(8 * LINES * WORDS) + line * WORDS).store(v.constant(0.0))
    first, *sources = [v.local_floats(8 * LINES * WORDS) + index * LINES * WORDS for index in registers] or [None]
    for line in v.loop(LINES) if first else ():
        held = first + line * WORDS
        if instruction in ("tileloadd", "tileloaddt1"):
            held.store((at.view("u8") + line * stride).view("f32").load())
        elif instruction == "tilestored":
            (at.view("u8") + line * stride).view("f32").store(held.load())
        else:
            assert instruction == "tdpbf16ps"
            total = Variable(held.load())
            for word in v.loop(WORDS):
                a, b = sources[0].view("i32")[line * WORDS + word], (sources[1] + word * WORDS).view("i32").load()
                for x, y in ((a << 16, b << 16), (a & -0x10000, b & -0x10000)):
                    total.set(v.fma(y.view("f32"), x.view("f32"), total.get()))
            held.store(total.get())


def compile_here(missing):
    compiler.allow_pointer_arithmetic()
    return {kernel: load_or_build(kernel.path, partial(compiler.compile_object, kernel)) for kernel in missing}


def choose(name, patch):
    """That instruction set. Where AMX is missing, the fastest one with tiles in software stands in for it."""
    if name not in (real := isa.available()):
        assert name == "amx"
        version = zlib.crc32(Path(__file__).read_bytes())  # compiled kernels are kept under the name
        stand_in = replace(next(iter(real.values())), name=f"software-tiles-{version}", has_amx=True)
        patch.setattr(isa, "available", lambda: real | {name: stand_in})
        patch.setattr(amx, "execute", execute)
        patch.setattr(library, "_compile", compile_here)
        patch.setattr(library, "_target", lambda _, target=library._target: target(next(iter(real.values()))))
    patch.setenv("WORKBENCH_ISA", name)
