"""What a run of ops keeps on the GPU. Its size is known before any of it is allocated."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from workbench.backends.base import Memory, Settings
from workbench.backends.cuda.cache import Cache
from workbench.backends.cuda.device import Device, GpuArray, ceil_div
from workbench.backends.cuda.sm90.matmul import MAX_BLOCK_TOKENS
from workbench.backends.cuda.steps import StepFormat
from workbench.backends.cuda.weights import Matrix, Stack, stacks_of
from workbench.errors import BackendError
from workbench.graph import ops


def most_tasks(op: ops.Experts, n_rows: int) -> int:
    """See kernels/cuda/experts.cu: each expert may have one task that is not full."""
    return min(n_rows * op.n_used, n_rows * op.n_used // 16 + op.scores.width)


class GpuMemory:
    def __init__(self, device: Device, program: ops.Program, settings: Settings) -> None:
        self.device, self.program, self.settings = device, program, settings
        self.stacks = list(dict.fromkeys(stack for op in program.ops for stack in stacks_of(op)))
        if odd := [stack.tensors[0].name for stack in self.stacks if stack.width % 4]:
            raise BackendError(f"the CUDA back end needs rows that are a multiple of 4 wide, unlike those of {odd[0]}")
        self.cache, self.format = Cache(program, settings), StepFormat(program)
        self._vectors = {key: values for op in program.ops for key, values in _vectors(op)}
        made = program.buffers()
        self.incoming = list(dict.fromkeys(x for op in program.ops for x in ops.inputs(op) if x not in made))
        self.buffers = made | {value: (value.width, -1 - number) for number, value in enumerate(self.incoming)}
        self._words = defaultdict[object, int](int)
        for name, n_words in self._scratch():
            self._words[name] = max(self._words[name], n_words)

    @property
    def weight_types(self) -> list[Type]:
        return sorted({stack.type for stack in self.stacks})

    @property
    def sizes(self) -> Memory:
        weights = sum(stack.n_bytes for stack in self.stacks) + sum(values.nbytes for values in self._vectors.values())
        return Memory(weights, self.cache.n_bytes, 4 * sum(self._words.values()))

    def allocate(self, before_moving: Callable[[], None]) -> None:
        device = self.device
        # The largest first: each is held twice while it is repacked.
        self.matrices = {stack: Matrix(device, stack) for stack in sorted(self.stacks, key=lambda s: -s.n_bytes)}
        self.next_matrices = dict(pairwise(self.matrices[stack] for stack in self._list_dense_stacks()))
        self.vectors = {key: device.upload(values) for key, values in self._vectors.items()}
        device.free_bytes()
        self.cache.allocate(device, before_moving)
        self.scratch = {name: device.empty(n_words, np.float32) for name, n_words in self._words.items()}
        self.tile_counter = device.allocate_counter()

    def buffer(self, value: ops.Value | None) -> GpuArray:
        return self.scratch[self.buffers[value]] if value else None

    def vector(self, values: ops.Vector) -> GpuArray:
        return self.vectors[id(values)]

    def _list_dense_stacks(self) -> list[Stack]:
        """Those that every step reads whole, in order."""
        matmuls = [op for op in self.program.ops if isinstance(op, ops.Matmul | ops.GatedMatmul)]
        return [stack for op in matmuls for stack in stacks_of(op)]

    def _scratch(self) -> Iterator[tuple[object, int]]:
        """Each use of a scratch buffer, with the 4-byte words that it needs."""
        n_rows = self.settings.n_ubatch
        yield from ((key, n_rows * key[0]) for key in self.buffers.values())
        yield from (("step", self.format.most_words(self.settings)), ("best", n_rows))
        for op in self.program.ops:
            n = 16 * most_tasks(op, n_rows) if isinstance(op, ops.Experts) else n_rows
            for stack in () if isinstance(op, ops.Embed) else stacks_of(op):
                # Hopper's matmul pads to whole blocks of tokens, and to whole stages of up to 256 columns.
                padded_count = ceil_div(n, MAX_BLOCK_TOKENS) * MAX_BLOCK_TOKENS
                yield from (("halves", padded_count * 128 * ceil_div(stack.width, 256)), ("factors", n))
            if isinstance(op, ops.Experts):
                yield from ((name, n) for name in ("chosen", "tasks", "sources", "places"))
                yield from (("hidden", n * op.down.shape[2]), ("results", n * op.out.width))
        for page in self.cache.pages.values():
            tilings = filter(None, map(page.tiling, (False, True)))
            yield from (("partials", tiling.partial_floats(self.device)) for tiling in tilings)
            if page.quantized:
                yield "queries", n_rows * page.heads.n_query * page.sizes[0] // 2
                yield "found", n_rows * page.heads.n_query * page.sizes[1]


def _vectors(op: ops.Op) -> Iterator[tuple[object, NDArray[Any]]]:
    for part in vars(op).values():
        if isinstance(part, ops.Rope):
            yield part, np.array(part.frequencies) / math.tau
        elif isinstance(values := part.gain if isinstance(part, ops.Norm) else part, np.ndarray):
            yield id(values), np.asarray(values, np.float32)
