"""Weight matrices on the GPU, in the layout of kernels/cuda/weights.cuh, and the launches that read them."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from workbench.backends.cuda.compiler import Module
from workbench.backends.cuda.device import Device, GpuArray, Launch, ceil_div
from workbench.errors import BackendError
from workbench.formats.header import Tensor
from workbench.formats.quants import QUANTS, Field
from workbench.graph import ops

MATVEC_TOKENS = 48  # beyond this, re-reading the activations for each tile should cost more than `matmul`'s idle blocks
MAX_STAGED_WIDTH = 32_768  # `matvec_one` keeps its row in shared memory
ACTIVATIONS = {None: 0, "silu": 1, "gelu": 2, "sigmoid": 3}  # as in common.cuh


class Layout(NamedTuple):
    bits: int
    zero: int = 0
    group: int = 32
    has_offset: bool = False
    table: tuple[int, ...] = ()

    @property
    def unit_bytes(self) -> int:
        """Of 16 rows by 64 columns."""
        return 128 * self.bits + (2048 // self.group * (1 + self.has_offset) if self.bits < 16 else 0)

    @property
    def stages(self) -> int:
        return 3 if self.bits < 16 else 2  # the smaller GPUs give a block 99 KB of shared memory

    @property
    def constants(self) -> dict[str, int]:
        """Those of weights.cuh."""
        table = {f"TABLE_{i}": word for i, word in enumerate(np.array(self.table or [0] * 16, np.uint8).view(np.int32))}
        return {"BITS": self.bits, "ZERO": self.zero, "GROUP": self.group, "HAS_OFFSET": self.has_offset, **table}

    @property
    def module(self) -> Module:
        return Module.of("matmul.cu", **self.constants, STAGES=self.stages)


def layout_of(kind: Type) -> Layout:
    if quant := QUANTS.get(kind):
        return Layout(quant.bits, quant.zero, quant.group, quant.offset_at is not None, quant.table)
    return Layout(16)


@dataclass(frozen=True)
class Stack:
    """Matrices that one launch multiplies: up to three of one type, one below the other, or a gate and its `up`.

    Experts lie one below the other too. A lone gated tensor has each expert's `up` below its gate.
    """

    tensors: tuple[Tensor, ...]
    gated: bool = False

    @functools.cached_property
    def type(self) -> Type:
        """What the kernels are given. Floats, types without a description, and a pair of two types become f16."""
        first, last = self.tensors[0].type, self.tensors[-1].type
        return first if first == last and first in QUANTS else Type.F16

    @functools.cached_property
    def heights(self) -> list[int]:
        """The width of each output."""
        heights = [tensor.shape[-2] for tensor in self.tensors]
        return [sum(heights) // 2] if self.gated else heights

    @functools.cached_property
    def tiles(self) -> list[int]:
        """For each output, of one expert."""
        return [ceil_div(height, 8 if self.gated else 16) for height in self.heights]

    @property
    def n_experts(self) -> int:
        return math.prod(self.tensors[0].shape[:-2])

    @property
    def width(self) -> int:
        return self.tensors[0].shape[-1]

    @property
    def tile_bytes(self) -> int:
        return ceil_div(self.width, 64) * layout_of(self.type).unit_bytes

    @property
    def n_bytes(self) -> int:
        return self.n_experts * sum(self.tiles) * self.tile_bytes


def stacks_of(op: ops.Op) -> list[Stack]:
    match op:
        case ops.Embed():
            return [Stack((op.table,))]
        case ops.Matmul():
            runs: list[list[Tensor]] = []
            for tensor in op.weights:
                if runs and runs[-1][0].type == tensor.type and len(runs[-1]) < 3:
                    runs[-1].append(tensor)
                else:
                    runs.append([tensor])
            return [Stack(tuple(run)) for run in runs]
        case ops.GatedMatmul():
            return [Stack((op.gate, op.up), gated=True)]
        case ops.Experts():
            return [Stack((op.gate, op.up) if op.up else (op.gate,), gated=True), Stack((op.down,))]
    return []


class Outputs(NamedTuple):
    """Where a stack's products go, and what is done to them on the way."""

    arrays: Sequence[GpuArray]
    add: GpuArray = None
    activation: ops.Activation | None = None
    cap: float | None = None


class Matrix:
    """A stack in GPU memory. The file's bytes are uploaded as they are, and repacked there."""

    def __init__(self, device: Device, stack: Stack) -> None:
        self.stack, self.layout = stack, layout_of(stack.type)
        self.device, self.module, self.n_multiprocessors = device, self.layout.module, device.n_multiprocessors
        self.tensor_maps: dict[tuple[int, int], tuple[int, ...]] = {}
        self.words = rest = device.empty(stack.n_bytes, np.uint8)
        block: tuple[Any, ...] = (None, *GGML_QUANT_SIZES[stack.type], 0, 0, 0, 0)
        if quant := QUANTS.get(stack.type):
            scale, offset = (quant.scale_at, quant.scale_is_exponent), (quant.offset_at, 2 * quant.offset_is_added - 1)
            block = (device.upload(_fields(stack.type)), *block[1:3], *scale, *offset)
        stored = list(map(self._stored, stack.tensors))
        if stack.gated and len(stored) == 1:
            stored = np.split(stored[0].reshape(stack.n_experts, -1), 2, axis=1)
        up = device.upload(stored.pop()) if stack.gated else None
        for rows, height, n_tiles in zip(stored, stack.heights, stack.tiles, strict=True):
            arguments = (device.upload(rows), up, stack.n_experts * height, stack.width, *block, rest)
            grid = (stack.n_experts * n_tiles, ceil_div(stack.width, 64))
            device.run([Launch(self.module, "repack", grid, 32, arguments)])
            rest = rest[n_tiles * stack.tile_bytes :]

    def embed(self, tokens: GpuArray, scale: float, out: GpuArray) -> Launch:
        grid = (len(tokens), ceil_div(self.stack.width, 64))
        return Launch(self.module, "embed", grid, 32, (self.words, self.stack.width, tokens, float(scale), out))

    def times_one(self, x: GpuArray, gain: GpuArray, epsilon: float, outputs: Outputs) -> Launch:
        """One float32 row, normalised on the way."""
        arguments = (*self.get_arguments(outputs), x, gain, epsilon)
        # The blocks loop over the tiles. Three on a multiprocessor leave room for the next kernel's to start.
        grid = (min(sum(self.stack.tiles), 3 * self.n_multiprocessors),)
        return Launch(self.module, "matvec_one", grid, 256, arguments, 4096 + 128 * ceil_div(self.stack.width, 64))

    def times(self, halves: GpuArray, factors: GpuArray, n_rows: int, outputs: Outputs, tasks: GpuArray) -> Launch:
        """Rows that the `prepare` kernel has made. Any `tasks` give each 16 of them an expert."""
        n_tiles, arguments = sum(self.stack.tiles), (*self.get_arguments(outputs), halves, factors, n_rows)
        if n_rows <= MATVEC_TOKENS or tasks is not None:
            groups = ceil_div(n_rows, 16)  # side by side, so that all but one find the weights in L2
            grid = (min(n_tiles, ceil_div(2 * self.n_multiprocessors, min(groups, 8))), groups)
            return Launch(self.module, "matvec", grid, 256, (*arguments, tasks), 8192)
        shared_bytes = self.layout.stages * (128 * 144 + 8 * self.layout.unit_bytes)
        grid = (ceil_div(n_rows, 128), ceil_div(n_tiles, 8))
        return Launch(self.module, "matmul", grid, 256, arguments, shared_bytes)

    def get_arguments(self, outputs: Outputs) -> tuple[object, ...]:
        """The first four arguments of the matmul kernels that read the weights through a pointer."""
        return self.words, sum(self.stack.tiles), self.stack.width, self.pack_outputs(outputs)

    def pack_outputs(self, outputs: Outputs) -> tuple[object, ...]:
        """The `Outputs` of epilogue.cuh."""
        destinations = (*[*outputs.arrays, None, None][:3], *[*self.stack.heights, 0, 0][:3])
        return *destinations, outputs.add, ACTIVATIONS[outputs.activation], float(outputs.cap or 0)

    def get_tensor_map(self, unit_count: int, tile_count: int) -> tuple[int, ...]:
        """For TMA copies of `unit_count` units of each of `tile_count` tiles."""
        if (key := (unit_count, tile_count)) not in self.tensor_maps:
            stack, unit_bytes = self.stack, self.layout.unit_bytes
            sizes = (unit_bytes // 8, ceil_div(stack.width, 64), sum(stack.tiles), 1)
            strides, box = (unit_bytes, stack.tile_bytes, stack.n_bytes), (sizes[0], *key, 1)
            self.tensor_maps[key] = self.device.encode_tensor_map(self.words, sizes, strides, box, is_swizzled=False)
        return self.tensor_maps[key]

    def _stored(self, tensor: Tensor) -> NDArray[Any]:
        if tensor.type == self.stack.type:
            return tensor.data
        halves = np.empty((tensor.n_rows, self.stack.width), np.float16)
        for start in range(0, len(halves), 1024):  # as float32, the whole might not fit in the host's memory
            with np.errstate(over="ignore"):
                halves[start : start + 1024] = tensor.values(slice(start, start + 1024))
            if np.isinf(halves[start : start + 1024]).any():
                raise BackendError(f"tensor {tensor.name} has weights too large for f16, in which the GPU keeps them")
        return halves


@functools.cache
def _fields(kind: Type) -> NDArray[np.int32]:
    """The `Field`s of repack.cuh, found by showing the format's description a block of zeros, then each single bit."""
    quant, (block_size, block_bytes) = QUANTS[kind], GGML_QUANT_SIZES[kind]
    blocks = np.packbits(np.eye(8 * block_bytes + 1, 8 * block_bytes, -1, np.uint8), 1, "little").astype(np.int32)

    def terms(field: Field | None, index: int) -> NDArray[np.int32]:
        found = field(lambda n: blocks[:, n], index) if field else np.ones(1)
        bits = np.flatnonzero(found[1:] - found[0])
        row = np.zeros(17, np.int32)
        row[0], row[1::2][: len(bits)], row[2::2][: len(bits)] = found[0], bits, found[1:][bits] - found[0]
        return row

    n_groups = block_size // quant.group
    parts = ((quant.code, block_size), (quant.subscale, n_groups), (quant.suboffset, n_groups))
    return np.stack([terms(field, index) for field, count in parts for index in range(count)])
