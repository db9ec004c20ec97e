"""Tilings and launches of sm90/matvec.cu and sm90/matmul.cu."""

import functools
import math
from itertools import product
from typing import NamedTuple

from workbench.backends.cuda.compiler import Module
from workbench.backends.cuda.device import GpuArray, Launch, ceil_div
from workbench.backends.cuda.weights import Layout, Matrix, Outputs

SM_SHARED_BYTES = 228 << 10  # of which the driver reserves 1 KB for each block
MAX_STAGES = 8  # as in sm90/pipeline.cuh
MAX_BLOCK_TOKENS = 256
MATVEC_WARPS = 8
MATVEC_WARP_UNITS = 4
MATVEC_MAX_STAGES = 8
MATVEC_PREFETCH_BYTES = 64 << 10  # for each block


def get_shared_limit(resident_blocks: int) -> int:
    return SM_SHARED_BYTES // resident_blocks - 1024


def get_matvec_module(layout: Layout) -> Module:
    warp_units = MATVEC_WARP_UNITS // (1 if layout.bits < 8 else layout.bits // 4)  # stages of 14 to 28 KB
    return Module.of("sm90/matvec.cu", **layout.constants, WARPS=MATVEC_WARPS, WARP_UNITS=warp_units)


def compute_matvec_ring(layout: Layout) -> tuple[int, int, int]:
    """Return the bytes of shared memory before the ring, the number of stages, and the bytes of each."""
    stage_units = MATVEC_WARPS * dict(get_matvec_module(layout).constants)["WARP_UNITS"]
    header_bytes = 128 + 192 * stage_units + 1152 * MATVEC_WARPS
    stage_bytes = stage_units * layout.unit_bytes
    return header_bytes, min(MATVEC_MAX_STAGES, (get_shared_limit(2) - header_bytes) // stage_bytes), stage_bytes


def build_matvec_launch(
    matrix: Matrix, x: GpuArray, gain: GpuArray, epsilon: float, outputs: Outputs, next_matrix: Matrix | None = None
) -> Launch:
    header_bytes, stage_count, stage_bytes = compute_matvec_ring(matrix.layout)
    prefetch: tuple[object, ...] = (None, 0, 0, 0, 0)
    if next_matrix:
        stack, ring_bytes = next_matrix.stack, math.prod(compute_matvec_ring(next_matrix.layout)[1:])
        prefetch = (next_matrix.words, sum(stack.tiles), stack.tile_bytes, ring_bytes, MATVEC_PREFETCH_BYTES)
    return Launch(
        get_matvec_module(matrix.layout),
        "matvec_sm90",
        grid=(min(sum(matrix.stack.tiles), matrix.n_multiprocessors),),
        threads=32 * MATVEC_WARPS + 32,
        arguments=(*matrix.get_arguments(outputs), x, gain, epsilon, stage_count, prefetch),
        shared_bytes=header_bytes + stage_count * stage_bytes,
    )


class MatmulTiling(NamedTuple):
    """The constants of sm90/matmul.cu."""

    tokens: int
    warpgroups: int
    depth: int
    resident_blocks: int

    @functools.cache  # noqa: B019 (there are only a few tilings)
    def get_module(self, layout: Layout) -> Module:
        constants = {name.upper(): value for name, value in self._asdict().items()}
        return Module.of("sm90/matmul.cu", **layout.constants, **constants)

    def build_prepare_launch(
        self,
        layout: Layout,
        x: GpuArray,
        gain: GpuArray,
        epsilon: float,
        shape: tuple[int, int],
        activations: GpuArray,
        factors: GpuArray,
    ) -> Launch:
        token_count, width = shape
        arguments = (x, gain, epsilon, width, activations, factors)
        shared_bytes = 64 + 128 * ceil_div(width, 64)
        return Launch(self.get_module(layout), "prepare_swizzled", (token_count,), 256, arguments, shared_bytes)

    def build_launch(
        self, matrix: Matrix, activations: GpuArray, factors: GpuArray, token_count: int, outputs: Outputs, splits: int
    ) -> Launch:
        warp_count = 4 * self.warpgroups
        header_bytes = 1024 * ceil_div(128 + 4 * self.tokens, 1024)
        stage_bytes = 1024 * ceil_div(self.depth * (128 * self.tokens + warp_count * matrix.layout.unit_bytes), 1024)
        fitting_stages = (get_shared_limit(self.resident_blocks) - header_bytes) // stage_bytes
        stage_count = max(2, min(MAX_STAGES, fitting_stages))
        weights, inputs = matrix.get_tensor_map(self.depth, warp_count), (activations, factors, token_count)
        exchange_bytes = 64 * warp_count * self.tokens if splits > 1 else 0
        return Launch(
            self.get_module(matrix.layout),
            "matmul_sm90",
            grid=(ceil_div(token_count, self.tokens), ceil_div(sum(matrix.stack.tiles), warp_count), splits),
            threads=32 * warp_count + (128 if self.tokens == MAX_BLOCK_TOKENS else 32),
            arguments=(weights, matrix.stack.width, matrix.pack_outputs(outputs), *inputs, stage_count),
            shared_bytes=header_bytes + max(stage_count * stage_bytes, exchange_bytes),
            cluster_size=splits,
        )


class Cost(NamedTuple):
    """Microseconds of one block: for each unit of its tiles, to start and end, and for each doubling of the splits.

    From 128 tokens up, they are fitted to a prototype of the kernel on an H200. The others are estimates.
    """

    unit: float
    fixed: float
    split: float


COSTS = {
    MatmulTiling(16, 1, 2, 5): Cost(0.075, 2.5, 1.0),
    MatmulTiling(32, 2, 2, 2): Cost(0.18, 2.5, 1.5),
    MatmulTiling(64, 2, 2, 2): Cost(0.27, 3.0, 2.0),
    MatmulTiling(128, 2, 2, 1): Cost(0.41, 5.0, 3.0),
    MatmulTiling(128, 3, 2, 1): Cost(0.51, 7.4, 4.0),
    MatmulTiling(256, 2, 2, 1): Cost(0.58, 12.0, 5.0),
}
TILINGS = tuple(COSTS)


def estimate_microseconds(
    tiling: MatmulTiling, splits: int, token_count: int, tile_count: int, width: int, sm_count: int
) -> float:
    cost = COSTS[tiling]
    block_count = ceil_div(token_count, tiling.tokens) * ceil_div(tile_count, 4 * tiling.warpgroups) * splits
    if splits > 2 and tiling.resident_blocks == 1:  # a cluster cannot span GPCs, so some multiprocessors stay idle
        sm_count -= sm_count // 11
    blocks_per_sm = ceil_div(block_count, sm_count)
    unit_count = ceil_div(width, 64 * tiling.depth * splits) * tiling.depth
    wave_count = ceil_div(blocks_per_sm, tiling.resident_blocks)
    load = max(blocks_per_sm, (tiling.resident_blocks + 1) / 2)  # fewer blocks cannot hide each other's latency
    return load * unit_count * cost.unit + wave_count * (cost.fixed + cost.split * math.log2(splits))


@functools.lru_cache(maxsize=1024)
def select_tiling(
    token_count: int, tile_count: int, width: int, sm_count: int, tilings: tuple[MatmulTiling, ...] = TILINGS
) -> tuple[MatmulTiling, int]:
    """Return the tiling and the number of splits. A model, not a timing, chooses them, so that results repeat."""
    choices = product(tilings, (1, 2, 4, 8))
    problem = (token_count, tile_count, width, sm_count)
    return min(choices, key=lambda choice: estimate_microseconds(choice[0], choice[1], *problem))
