"""Pick the back end that the settings ask for."""

import logging
from dataclasses import replace

from workbench.backends.base import Backend, Settings
from workbench.backends.cuda.device import Device, NoGpuError
from workbench.errors import BackendError
from workbench.graph.ops import Program

log = logging.getLogger(__name__)


def open_backend(program: Program, settings: Settings) -> tuple[Backend, Settings]:
    """The back end, and the settings with `backend` and `n_gpu_layers` as they turned out."""
    if settings.backend in ("cpu", "reference") and settings.n_gpu_layers:
        raise BackendError(f"n_gpu_layers={settings.n_gpu_layers} needs the CUDA back end, not {settings.backend!r}")
    if settings.backend == "reference":
        from workbench.backends.reference import ReferenceBackend

        return ReferenceBackend(program, settings), replace(settings, n_gpu_layers=0)
    insists = settings.backend == "cuda" or settings.n_gpu_layers
    if insists or (settings.backend == "auto" and settings.n_gpu_layers is None):
        try:
            device = Device()
            if settings.n_gpu_layers != 0:
                from workbench.backends.cuda.backend import CudaBackend

                backend = CudaBackend(device, program, settings)
                return backend, replace(settings, backend="cuda", n_gpu_layers=backend.n_gpu_layers)
        except BackendError as error:
            if insists:
                raise
            log.log(logging.DEBUG if isinstance(error, NoGpuError) else logging.WARNING, "using the CPU: %s", error)
    from workbench.backends.cpu import CpuBackend

    return CpuBackend(program, settings), replace(settings, backend="cpu", n_gpu_layers=0)
