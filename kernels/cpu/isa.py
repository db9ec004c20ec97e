"""The instruction sets that the kernels can be compiled for, and which of them this CPU has."""

import ctypes
import functools
import os
import sys
from dataclasses import dataclass

import llvmlite.binding as llvm

from workbench.errors import BackendError

LANES = 16  # floats in a vector. LLVM splits it where registers are narrower, so no layout depends on the CPU.
CHUNK = 32  # columns that kernels take at a time


@dataclass(frozen=True)
class Isa:
    name: str
    features: tuple[str, ...]
    accumulators: int  # vectors that a tile can keep in registers beside its operands
    tile_rows: int
    prefetches_streams: bool = True  # Zen 3 follows plain streams a fifth faster when it is left to itself
    has_amx: bool = False

    @property
    def register_bits(self) -> int:
        return 512 if "avx512f" in self.features else 256 if self.is_x86 else 128

    @property
    def is_x86(self) -> bool:
        return "avx2" in self.features

    @property
    def has_vnni(self) -> bool:
        return any(feature.endswith("vnni") for feature in self.features)


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")
FASTEST_FIRST = (
    Isa("amx", (*_AVX512, "amx-tile", "amx-bf16"), 24, 12, has_amx=True),
    Isa("avx512", _AVX512, 24, 12),
    Isa("avx-vnni", (*_AVX2, "avxvnni"), 6, 6),
    Isa("avx2", _AVX2, 5, 5, prefetches_streams=False),
    Isa("neon", ("neon", "dotprod"), 6, 6),
    Isa("portable", (), 2, 2),
)


@functools.cache
def available() -> dict[str, Isa]:
    try:
        features = dict(llvm.get_host_cpu_features())
    except RuntimeError:
        features = {}
    if llvm.get_process_triple().startswith("arm64-apple"):  # LLVM lists no features there; every such CPU has these
        features |= {"neon": True, "dotprod": True}
    features["amx-tile"] = features.get("amx-tile") and _may_use_tiles()
    return {isa.name: isa for isa in FASTEST_FIRST if all(features.get(feature) for feature in isa.features)}


def _may_use_tiles() -> bool:
    """Linux kills a process that has not asked, since the tiles make its signal frames larger."""
    arch_prctl, request_permission, tile_data = map(ctypes.c_long, (158, 0x1023, 18))
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data)


def chosen() -> Isa:
    """The fastest that this CPU has, or the one that WORKBENCH_ISA names."""
    usable = available()
    name = os.environ.get("WORKBENCH_ISA") or next(iter(usable))
    if name not in usable:
        raise BackendError(f"WORKBENCH_ISA is {name!r}, but this CPU can run only: {', '.join(usable)}")
    return usable[name]
