"""What a model needs in memory with given settings, and the largest settings that fit, from the header alone."""

import bisect
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from workbench.backends.base import MAX_SEQUENCES, Memory
from workbench.bench.engines.choose import EngineName, ModelSource, as_model
from workbench.bench.trial import PADDING, Trial, grid, positive
from workbench.engine.settings import MAX_CONTEXT, whole_number
from workbench.errors import InputError, ModelError
from workbench.graph.architectures import build_program
from workbench.instruments.anatomy import Anatomy, Layer
from workbench.instruments.footprint import Footprint, LlamaCpp, Ours, sides, token_bytes, tokens_in_a_pass
from workbench.instruments.roof import measure_roof
from workbench.models.summary import as_html, as_text

USUAL_CONTEXT = 4096


def size(n_bytes: float) -> str:
    return f"{n_bytes / 1e9:,.2f} GB" if n_bytes >= 1e9 else f"{n_bytes / 1e6:,.1f} MB"


def plan_memory(
    model: ModelSource,
    *,
    engine: EngineName = "workbench",
    budget: float | None = None,
    bandwidth: float | None = None,
    gpu_bandwidth: float | None = None,
    **settings: Any,
) -> "Plan":
    """Plan for our engine, or for "llama.cpp" (or a folder of its programs) or "llama-cpp-python".

    `n_ctx` is shared by `n_parallel` sequences. `budget` is in bytes: of the GPU if `n_gpu_layers` is positive or
    `backend` is "cuda", otherwise of main memory. The bandwidths are in bytes a second; that of main memory is
    measured unless it is given.
    """
    if engine not in ("workbench", "llama.cpp", "llama-cpp-python") and not Path(str(engine)).expanduser().is_dir():
        raise InputError(
            f"the engine must be 'workbench', 'llama.cpp', 'llama-cpp-python' or a folder, not {engine!r:.40}"
        )
    limits = {"budget": budget, "bandwidth": bandwidth, "gpu_bandwidth": gpu_bandwidth}
    checked = [None if value is None else positive(name, value) for name, value in limits.items()]
    trial, *others = grid(settings)
    if others:
        raise InputError("give each setting one value here; wb.sweep takes lists")
    trial = replace(trial, n_ctx=trial.n_ctx or max(USUAL_CONTEXT, trial.llama_n_ctx))
    anatomy = Anatomy(as_model(model))
    # The library keeps every token of a windowed layer unless told otherwise; the programs tell it otherwise.
    footprint: Footprint = LlamaCpp(anatomy, whole_windows=engine == "llama-cpp-python")
    if engine == "workbench":
        try:
            footprint = Ours(build_program(anatomy.model))
        except ModelError:
            anatomy.notes.append("Our engine cannot run this model, so this is what llama.cpp needs.")
    if 0 < (trial.n_gpu_layers or 0) < (fewest := footprint.fewest_layers):
        anatomy.notes.append(f"The last {fewest} layers share a cache, so the GPU will take no fewer than that.")
    return Plan(anatomy, trial, footprint, *checked)


@dataclass(frozen=True, repr=False)
class Plan:
    """Sizes are in bytes, with the cache full."""

    anatomy: Anatomy
    trial: Trial
    footprint: Footprint
    budget: float | None = None
    given_bandwidth: float | None = None
    gpu_bandwidth: float | None = None

    def changed(self, **settings: Any) -> "Plan":
        return replace(self, trial=replace(self.trial, **settings))

    @property
    def weights(self) -> int:
        return self.cpu.weights + self.gpu.weights

    @property
    def cache(self) -> int:
        return self.cpu.cache + self.gpu.cache

    @property
    def scratch(self) -> int:
        return self.cpu.scratch + self.gpu.scratch

    @property
    def total(self) -> int:
        return sum(self.cpu) + sum(self.gpu)

    @cached_property
    def cpu(self) -> Memory:
        return self.footprint.on_cpu(self._placed_trial)

    @cached_property
    def gpu(self) -> Memory:
        return self.footprint.on_gpu(self._placed_trial)

    @property
    def fits(self) -> bool | None:
        memory = self.gpu if self._placed_trial.n_gpu_layers else self.cpu
        return None if self.budget is None else sum(memory) <= self.budget

    @property
    def max_n_ctx(self) -> int | None:
        """These three change one setting and keep the others. None: nothing fits, or there is no budget."""
        step = PADDING * self.trial.n_parallel
        return self._largest(range(step, MAX_CONTEXT + 1, step), "n_ctx")

    @property
    def max_n_parallel(self) -> int | None:
        """Each sequence keeps the length that it has now."""
        each = max(1, self._n_ctx // self.trial.n_parallel)
        return self._largest(range(1, min(MAX_SEQUENCES, MAX_CONTEXT // each) + 1), "n_parallel", each)

    @property
    def max_n_gpu_layers(self) -> int | None:
        return self._largest(range(self.footprint.fewest_layers, self.n_layers + 1), "n_gpu_layers")

    @property
    def n_layers(self) -> int:
        """The `n_gpu_layers` that offloads everything."""
        return self.footprint.n_layers

    @property
    def notes(self) -> list[str]:
        return self.anatomy.notes

    @cached_property
    def bandwidth(self) -> float:
        return self.given_bandwidth or measure_roof().read_bytes_per_second

    def read_bytes(self, depth: int = 0) -> tuple[float, float]:
        """What decoding one token at this depth must read, from main memory and from the GPU's."""
        whole_number("depth", depth)

        def read(layer: Layer) -> float:
            cached = min(depth, layer.window or depth) * token_bytes(layer, self.trial)
            return layer.read_bytes + 4 * layer.state_floats + cached

        on_cpu, on_gpu = sides(self.anatomy, self.n_layers, self._placed_trial)
        return sum(map(read, on_cpu)), sum(map(read, on_gpu))

    def decode_ceiling(self, depth: int = 0) -> float | None:
        """Tokens/s of one sequence if reading were all there is to do. None with GPU layers but no `gpu_bandwidth`."""
        on_cpu, on_gpu = self.read_bytes(depth)
        if on_gpu and not self.gpu_bandwidth:
            return None
        return 1 / ((on_cpu and on_cpu / self.bandwidth) + on_gpu / (self.gpu_bandwidth or 1))

    def summary(self) -> dict[str, str]:
        trial, model, length = self._placed_trial, self.anatomy.model, self._n_ctx // self.trial.n_parallel
        facts = {
            "model": f"{model.name}, {model.file_type}",
            "engine": "workbench" if isinstance(self.footprint, Ours) else "llama.cpp",
            "settings": f"n_ctx={self._n_ctx}, n_parallel={trial.n_parallel}, n_ubatch={tokens_in_a_pass(trial)}, "
            f"flash_attn={trial.flash_attn}, type_k={trial.type_k}, type_v={trial.type_v}",
        }
        for name, on_gpu in (self.gpu._asdict() | {"total": sum(self.gpu)}).items():
            facts[name] = size(getattr(self, name)) + f" ({size(on_gpu)} on the GPU)" * bool(trial.n_gpu_layers)
        if self.budget:
            largest = {name: getattr(self, f"max_{name}") for name in ("n_ctx", "n_parallel", "n_gpu_layers")}
            facts["budget"] = f"{size(self.budget)}: it {'fits' if self.fits else 'does not fit'}"
            facts["largest that fits"] = " or ".join(f"{name}={n}" for name, n in largest.items() if n) or "nothing"
        reading = " and ".join(size(sum(self.read_bytes(depth))) for depth in (0, length))
        facts["a token reads"] = f"{reading}, at depths 0 and {length:,}"
        if empty := self.decode_ceiling():
            facts["decode ceiling"] = f"{empty:,.1f} and {self.decode_ceiling(length):,.1f} tokens/s"
        return facts | ({"note": " ".join(self.notes)} if self.notes else {})

    def __repr__(self) -> str:
        return as_text(self.summary())

    def _repr_html_(self) -> str:
        return as_html(self.summary())

    def _largest(self, values: range, name: str, context_each: int = 0) -> int | None:
        def too_large(value: int) -> bool:
            return not self.changed(**{name: value} | ({"n_ctx": value * context_each} if context_each else {})).fits

        count = bisect.bisect(values, False, key=too_large) if self.budget else 0
        return values[count - 1] if count else None

    @property
    def _placed_trial(self) -> Trial:
        """backend="cuda" without a layer count offloads every layer."""
        if self.trial.backend == "cuda" and self.trial.n_gpu_layers is None:
            return replace(self.trial, n_gpu_layers=self.n_layers)
        return self.trial

    @property
    def _n_ctx(self) -> int:
        return self.trial.n_ctx or USUAL_CONTEXT
