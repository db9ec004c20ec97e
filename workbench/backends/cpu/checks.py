"""Before newly compiled kernels give a result, small random programs on them must agree with the reference."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from workbench.backends import samples
from workbench.backends.base import Backend, Settings
from workbench.backends.cpu.lowering import Lowering
from workbench.errors import BackendError
from workbench.formats.quants import held_as
from workbench.graph.ops import Program
from workbench.kernels.cpu import attention
from workbench.kernels.cpu.library import Kernel
from workbench.storage import load_or_build

TOLERANCE = 0.06  # of the largest result: activations are rounded to 8 bits, while a wrong instruction gives about 1
DEEP_STEPS = (*samples.STEPS, *[(150, 0)] * 7, (1, 1))  # as far as split keys and int16


def sample_error(open_backend: Callable[[Program, Settings], Backend], program: Program, settings: Settings) -> float:
    settings = replace(samples.SETTINGS, type_k=settings.type_k, type_v=settings.type_v)
    with closing(open_backend(program, settings)) as backend:
        return samples.worst_error(
            backend.run, program, settings, DEEP_STEPS if program.cached_layers else samples.STEPS
        )


def stamp_of(kernel: Kernel) -> Path:
    return kernel.path.with_suffix(".passed")


def verify_once(open_backend: Callable[[Program, Settings], Backend], lowered: Lowering) -> None:
    """Checks the matmuls and the attention, since they hold all that depends on the instruction set."""
    isa, types = lowered.isa, {packed.repacker(lowered.isa): packed.tensor.type for packed in lowered.products.matrices}
    checks = {
        kernel: (f"{kind.name} weights", partial(samples.matmuls, held_as(kind))) for kernel, kind in types.items()
    }
    checks[Kernel(attention.attention, isa, (lowered.page_format,))] = "attention", partial(samples.attention, 64, 64)

    def run_self_test(name: str, build_program: Callable[[], Program]) -> bytes:
        if not (error := sample_error(open_backend, build_program(), lowered.settings)) <= TOLERANCE:
            raise BackendError(
                f"the {isa.name} kernels for {name} give wrong results on this CPU (an error of {error:.2g}); "
                "set WORKBENCH_ISA=portable, and please report it"
            )
        return b"passed"

    for kernel, check in checks.items():
        load_or_build(stamp_of(kernel), partial(run_self_test, *check))
