"""Our own engine."""

from contextlib import suppress
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import Any

import llvmlite
import numpy as np

import workbench
from workbench.backends.base import MAX_SEQUENCES
from workbench.backends.cuda.backend import split
from workbench.backends.cuda.compiler import get_nvrtc_version
from workbench.backends.cuda.device import Device
from workbench.backends.cuda.memory import GpuMemory
from workbench.bench.engines.provenance import build_provenance
from workbench.bench.engines.resident import Resident, Slot
from workbench.bench.trial import FLAGS, Trial
from workbench.engine.context import Context
from workbench.engine.settings import resolve_settings
from workbench.errors import BackendError
from workbench.graph.ops import Heads
from workbench.kernels.cpu import isa
from workbench.models.model import Model

_SOURCE_PACKAGES = ("formats", "graph", "kernels", "backends", "engine")


def gpu_trouble(backend: str = "auto") -> str:
    """Why our engine cannot use a GPU; empty if it can."""
    if backend in ("cpu", "reference"):
        return f"the back end is set to {backend}"
    try:
        Device()
    except BackendError as error:
        return str(error)
    return ""


class Native(Resident[Context]):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        hardware = {"cpu_isa": isa.chosen().name}
        # After an edit, this process may run either version of a module, or a mix of them.
        fingerprints = [
            _IMPORTED_SOURCES_HASH,
            _hash_sources(),
            hardware["cpu_isa"],
            llvmlite.__version__,
            np.__version__,
        ]
        with suppress(BackendError):
            device = Device()
            hardware["gpu_info"] = device.name
            fingerprints += [f"driver {device.driver_version}", f"PDL {device.pdl}", f"sm_90a {device.uses_sm90}"]
            fingerprints.append(f"NVRTC {get_nvrtc_version()}")
        self.provenance = build_provenance("workbench", workbench.__version__, fingerprints, model) | hardware

    def _open(self, trial: Trial, room: int) -> Slot[Context]:
        context = Context(self.model, **_get_context_settings(trial, room))
        enough_copies = 0 < trial.n_prompts * len(trial.depths) <= MAX_SEQUENCES - trial.n_parallel
        return Slot(context, room, context.settings.n_gpu_layers or 0, keeps_each_depth=enough_copies)

    def _compute_cache_bytes(self, slot: Slot[Context], trial: Trial) -> int:
        """Sliding windows and recurrent state grow with the number of sequences, and the rest with their length."""
        from workbench.kernels.cpu.pages import PageFormat  # it imports Numba

        page_format = PageFormat(trial.type_k, trial.type_v)

        def get_page_bytes(heads: Heads) -> int:
            return heads.n_kv * page_format.head_bytes(heads.key_size, heads.value_size)

        context = slot.context
        settings = replace(context.settings, n_ctx=trial.n_ctx or trial.length * trial.n_parallel)
        required_bytes = settings.cache_bytes(context.program, get_page_bytes, trial.n_parallel)
        # A ratio, because each backend has its own page layout.
        return context.memory.cache * required_bytes // context.settings.cache_bytes(context.program, get_page_bytes)

    def _compute_scratch_bytes(self, slot: Slot[Context], trial: Trial, capacity: int) -> int:
        """From the backends' own layouts, which allocate no weights."""
        if trial.backend == "reference":
            return slot.context.memory.scratch
        from workbench.backends.cpu.lowering import Lowering  # it imports Numba

        settings = resolve_settings(**_get_context_settings(trial, capacity))
        program = slot.context.program
        if not slot.n_offloaded_layers:
            return Lowering(program, settings, isa.chosen()).memory().scratch
        cpu_program, gpu_program = split(program, slot.n_offloaded_layers)
        cpu_bytes = Lowering(cpu_program, settings, isa.chosen()).memory().scratch if cpu_program.ops else 0
        return cpu_bytes + GpuMemory(Device(), gpu_program, settings).sizes.scratch


def _get_context_settings(trial: Trial, capacity: int) -> dict[str, Any]:
    settings = {name: getattr(trial, name) for name in (*FLAGS, "backend")}
    return settings | {"n_ctx": trial.n_ctx or capacity * trial.n_parallel}


def _hash_sources() -> str:
    """An edited kernel is another build, whatever the version says."""
    root = Path(workbench.__file__).parent
    paths = [
        path for name in _SOURCE_PACKAGES for pattern in ("*.py", "*.cu*") for path in (root / name).rglob(pattern)
    ]
    return sha256(b"".join(map(Path.read_bytes, sorted(paths)))).hexdigest()


_IMPORTED_SOURCES_HASH = _hash_sources()
