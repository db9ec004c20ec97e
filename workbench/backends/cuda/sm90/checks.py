"""Self-tests of the Hopper matmuls. They force each tiling, since small inputs would select only a few."""

from typing import NamedTuple

import numpy as np
from gguf import GGMLQuantizationType as Type

from workbench.backends.cuda.checks import TOLERANCE
from workbench.backends.cuda.compiler import Module, compile_modules
from workbench.backends.cuda.device import Device, Launch, ceil_div
from workbench.backends.cuda.sm90.matmul import TILINGS, MatmulTiling, build_matvec_launch, get_matvec_module
from workbench.backends.cuda.weights import Layout, Matrix, Outputs, Stack, layout_of
from workbench.backends.samples import Sample, relative_error

SHAPE = (75, 2304)  # a partial tile; with its 36 units, every ring wraps, and 8 splits leave a ragged and an empty one
MATVEC_SHAPE = (75, 18_688)  # nine full stages, which wrap its ring, and a partial one


def list_matmul_modules(layout: Layout) -> list[Module]:
    return [get_matvec_module(layout), *(tiling.get_module(layout) for tiling in TILINGS)]


def compute_matmul_error(
    device: Device,
    ggml_type: Type,
    tiling: MatmulTiling | None,
    token_count: int = 1,
    splits: int = 1,
    shape: tuple[int, int] = SHAPE,
) -> float:
    """The error of RMSNorm, a matmul and a residual against NumPy. Without a `tiling`, the matvec runs."""
    sample, (height, width) = Sample(), shape
    tensor, gain, epsilon = sample.tensor(ggml_type, *shape), sample.vector(width), 1e-5
    x = sample.rng.standard_normal((token_count, width), np.float32) * sample.vector(token_count, 1, mean=1e4)
    residual = sample.rng.standard_normal((token_count, height), np.float32)
    expected = x / np.sqrt((x * x).mean(1, keepdims=True) + epsilon) * gain @ tensor.values().T + residual

    matrix = Matrix(device, Stack((tensor,)))
    out = device.upload(np.full_like(residual, np.nan))
    inputs, outputs = (device.upload(x), device.upload(gain), epsilon), Outputs([out], device.upload(residual))
    launches: list[Launch]
    if tiling:
        padded_count = ceil_div(token_count, tiling.tokens) * tiling.tokens
        activations = device.empty((padded_count, 256 * ceil_div(width, 256)), np.float16)
        factors = device.empty(token_count, np.float32)
        launches = [
            tiling.build_prepare_launch(matrix.layout, *inputs, x.shape, activations, factors),
            tiling.build_launch(matrix, activations, factors, token_count, outputs, splits),
        ]
    else:
        launches = [build_matvec_launch(matrix, *inputs, outputs)]
    device.run(launches)
    return relative_error(out.get(), expected)


class MatmulCheck(NamedTuple):
    ggml_type: Type
    limit: float = TOLERANCE

    @property
    def name(self) -> str:
        return f"{self.ggml_type.name} weights in each sm_90a tiling"

    def error(self, device: Device) -> float:
        compile_modules(list_matmul_modules(layout_of(self.ggml_type)), device.arch)
        errors = [compute_matmul_error(device, self.ggml_type, None, shape=MATVEC_SHAPE)]
        for tiling in TILINGS:
            for token_count, splits in ((tiling.tokens + 3, 1), (tiling.tokens - 3, 8)):
                errors.append(compute_matmul_error(device, self.ggml_type, tiling, token_count, splits))
        return float(np.max(errors))
