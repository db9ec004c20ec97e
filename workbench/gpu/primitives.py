"""What each PTX primitive should do, in NumPy, against what `probe` in kernels/cuda/probe.cu finds that it does.

The tests' stand-in for a GPU follows our reading of the PTX manual. This is how a real GPU judges that reading.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench.backends.cuda.compiler import PROBE
from workbench.backends.cuda.device import Device, Launch
from workbench.backends.cuda.flash import narrowed, widened
from workbench.backends.samples import relative_error

TOLERANCE = 1e-5  # for sums and ex2.approx; any other result has the right bits or an error of 1


def primitive_errors(device: Device) -> dict[str, float]:
    given = np.random.default_rng(0).standard_normal((32, 14), np.float32)
    halves, x, y = given[:, :12].astype(np.float16), given[:, 12].copy(), given[:, 13].copy()
    words = np.column_stack([halves.view(np.uint32), x.view(np.uint32), y.view(np.uint32)])
    out = device.empty((32, 32), np.uint32)
    device.run([Launch(PROBE, "probe", (1,), 32, (device.upload(words), out), 1024)])
    found = out.get()

    def differs(first: int, expected: NDArray[Any]) -> float:
        wanted = np.ascontiguousarray(expected).view(np.uint32).reshape(32, -1)
        return float((found[:, first : first + wanted.shape[1]] != wanted).any())

    def error(first: int, expected: NDArray[Any]) -> float:
        return relative_error(found[:, first : first + expected.shape[1]].view(np.float32), expected)

    matrices = halves[:, :8].reshape(4, 8, 8)  # a lane gives one row
    a, b, c = (halves[:, at : at + 2].astype(np.float64) for at in (0, 2, 4))
    pairs = np.column_stack([x, y])
    return {
        "cp.async and ldmatrix": differs(0, _among_lanes(matrices)),
        "ldmatrix.trans": differs(4, _among_lanes(matrices.swapaxes(1, 2))),
        "mma f16": error(8, _product(widened(halves))),
        "mma bf16": error(12, _product(widened(halves.view(np.uint16)))),
        "cp.async of zeros": differs(16, np.zeros((32, 4), np.uint32)),
        "cvt to f16x2": differs(20, narrowed(pairs, "float16")),
        "cvt to bf16x2": differs(21, narrowed(pairs, "bfloat16")),
        "sub f16x2": differs(22, (a - b).astype(np.float16)),
        "fma f16x2": differs(23, (a * b + c).astype(np.float16)),
        "lop3": differs(24, words[:, 0] & words[:, 1] | words[:, 2]),
        "cvt to f32": differs(25, widened(halves[:, 0])),
        "ex2": error(26, np.exp2(x)[:, None]),
        "shfl": differs(27, x[np.arange(32) ^ 5]),
        "prmt": differs(28, halves[:, [1, 1]]),
        "movmatrix": differs(29, halves[:, :2].reshape(8, 8).T),
    }


def _among_lanes(matrices: NDArray[Any]) -> NDArray[Any]:
    """Lane 4g + t holds elements 2t and 2t + 1 of row g of each 8 x 8 matrix."""
    return matrices.reshape(-1, 32, 2).swapaxes(0, 1).reshape(32, -1)


def _product(held: NDArray[np.float32]) -> NDArray[Any]:
    """The lanes hold the four quarters of a, down and then across, and the two halves of b, transposed."""
    m = held.astype(np.float64).reshape(32, 6, 2).swapaxes(0, 1).reshape(6, 8, 8)
    return _among_lanes(np.block([[m[0], m[2]], [m[1], m[3]]]) @ np.vstack([m[4].T, m[5].T]))
