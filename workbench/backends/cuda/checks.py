"""Compare the kernels with the reference on small random programs: at first use, in `gpu-check` and in the tests."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from workbench.backends import samples
from workbench.backends.base import Settings, Step
from workbench.backends.cuda.attention import HEAD_SIZES
from workbench.backends.cuda.device import Device
from workbench.backends.cuda.layers import GpuLayers
from workbench.backends.cuda.memory import GpuMemory
from workbench.formats.quants import TUNED_TYPES
from workbench.graph import ops

TOLERANCE = 5e-3  # of a value's largest entry; weights and activations are rounded to f16 on the way
Q4_CACHE_TOLERANCE = 0.03  # a number that lies between two of its 16 codes may go to either
DEEP_STEPS = ((150, 10), (150, 0), (1, 1), (1, 1))  # decoding splits the keys of both a long and a short sequence


class Check(NamedTuple):
    name: str
    program: Callable[[], ops.Program]
    settings: Settings = samples.SETTINGS
    limit: float = TOLERANCE

    def error(self, device: Device, counts: Sequence[tuple[int, int]] = samples.STEPS) -> float:
        """The worst error of the program's result, with NaN in the cache wherever nothing was stored."""
        program, pages = self.program(), np.arange(samples.N_PAGES, dtype=np.int32)
        with device.active(device.new_stream()):
            layers = GpuLayers(GpuMemory(device, program, self.settings))
            for windowed in (False, True):
                layers.memory.cache.fill_pages(pages, np.full(1, np.nan, "f2"), windowed)

            def run(step: Step, out: NDArray[np.float32]) -> None:
                layers.prepare(step)
                layers.run()
                layers.fetch(layers.rows(program.logits), out)

            return samples.worst_error(run, program, self.settings, counts)


EXPERTS, RECURRENCE = Check("experts", samples.experts), Check("gated DeltaNet", samples.recurrence)


def weights_check(kind: Type) -> Check:
    return Check(f"{kind.name} weights", partial(samples.matmuls, kind))


def attention_check(keys: int, values: int, type_k: str = "f16", type_v: str = "f16", flash: bool = True) -> Check:
    name = f"attention on {type_k} keys of {keys} and {type_v} values of {values}{'' if flash else ', without flash'}"
    settings = replace(samples.SETTINGS, type_k=type_k, type_v=type_v, flash_attn=flash)
    limit = Q4_CACHE_TOLERANCE if "q4_0" in (type_k, type_v) else TOLERANCE
    return Check(name, partial(samples.attention, keys, values), settings, limit)


def checks_for(memory: GpuMemory) -> list[Check]:
    """Those that run the kernels that a model will."""
    program, settings = memory.program, memory.settings
    sizes = sorted({(heads.key_size, heads.value_size) for heads in program.cached_layers.values()})
    return [
        *map(weights_check, memory.weight_types),
        *(attention_check(*pair, settings.type_k, settings.type_v, settings.flash_attn) for pair in sizes),
        *[EXPERTS] * any(isinstance(op, ops.Experts) for op in program.ops),
        *[RECURRENCE] * bool(program.recurrent_ops),
    ]


def every_check() -> list[Check]:
    caches = {64: ("q8_0", "q8_0"), 80: ("f16", "q8_0"), 128: ("q4_0", "q4_0"), 512: ("q8_0", "q4_0")}
    return [
        *map(weights_check, TUNED_TYPES),
        *(attention_check(size, size) for size in HEAD_SIZES),
        *(attention_check(size, size, *types) for size, types in caches.items()),
        attention_check(48, 20),
        attention_check(48, 20, "q4_0", "q8_0"),
        EXPERTS,
        RECURRENCE,
    ]
