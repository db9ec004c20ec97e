"""The bytes that each engine takes in main memory and on the GPU."""

from dataclasses import fields, replace
from types import SimpleNamespace
from typing import Any, Protocol

from gguf import GGML_QUANT_SIZES

from workbench.backends.base import Memory, Settings
from workbench.backends.cpu.lowering import Lowering
from workbench.backends.cuda.backend import fewest_layers, split
from workbench.backends.cuda.memory import GpuMemory
from workbench.bench.trial import Trial, padded
from workbench.engine.settings import resolve_settings
from workbench.graph.ops import Attention, Heads, Program
from workbench.instruments.anatomy import Anatomy, Layer
from workbench.kernels.cpu import isa
from workbench.kernels.cpu.pages import PageFormat
from workbench.llama_cpp.gpu_layers import get_max_ngl

BYTES_EACH = {kind.name.lower(): n_bytes / count for kind, (count, n_bytes) in GGML_QUANT_SIZES.items()}
BYTES_EACH["q6_0"] = 26 / 32  # ik_llama.cpp's
NOTHING = Memory(0, 0, 0)
LARGE_GPU: Any = SimpleNamespace(n_multiprocessors=132)  # only a few megabytes of scratch depend on the card


class Footprint(Protocol):
    n_layers: int  # the n_gpu_layers that offloads everything
    fewest_layers: int  # the least n_gpu_layers above 0 that the engine accepts

    def on_cpu(self, trial: Trial) -> Memory: ...
    def on_gpu(self, trial: Trial) -> Memory: ...


def tokens_in_a_pass(trial: Trial) -> int:
    return min(trial.n_ubatch or trial.n_batch, trial.n_batch, trial.n_ctx or trial.n_batch)


def token_bytes(layer: Layer, trial: Trial) -> float:
    return layer.key_width * BYTES_EACH[trial.type_k] + layer.value_width * BYTES_EACH[trial.type_v]


def sides(anatomy: Anatomy, n_layers: int, trial: Trial) -> tuple[list[Layer], list[Layer]]:
    """The CPU's layers and the GPU's, which are the last ones and the output."""
    layers = [*anatomy.blocks, anatomy.output]
    # llama.cpp's `n_layers` includes multi-token-prediction blocks, which are not among `layers`.
    cut = min(anatomy.n_layers, max(0, n_layers - trial.n_gpu_layers)) if trial.n_gpu_layers else len(layers)
    return layers[:cut], layers[cut:]


def our_settings(trial: Trial) -> Settings:
    return resolve_settings(**{setting.name: getattr(trial, setting.name) for setting in fields(Settings)})


class Ours:
    """The back ends' own sums."""

    def __init__(self, program: Program) -> None:
        self.program, self.n_layers, self.fewest_layers = program, program.n_layers, fewest_layers(program)
        self._small: dict[int, Memory] = {}

    def on_cpu(self, trial: Trial) -> Memory:
        settings = our_settings(trial)
        program = split(self.program, self._count(trial))[0] if trial.n_gpu_layers else self.program
        if not program.ops:
            return NOTHING
        # Lowering reserves addresses, which the system may refuse, so it is asked about a small context.
        if (key := len(program.ops)) not in self._small:
            small = replace(settings, n_ctx=512, n_ubatch=512, flash_attn=True)
            self._small[key] = Lowering(program, small, isa.chosen()).memory()
        weights, _, scratch = self._small[key]
        scratch = scratch * settings.n_ubatch // 512
        if not settings.flash_attn:
            kinds = {op.heads for op in program.ops if isinstance(op, Attention)}
            n_scores = sum(heads.n_query * min(settings.n_ctx, heads.window or settings.n_ctx) for heads in kinds)
            scratch += 4 * settings.n_ubatch * n_scores

        def page_bytes(heads: Heads) -> int:
            return heads.n_kv * PageFormat(trial.type_k, trial.type_v).head_bytes(heads.key_size, heads.value_size)

        return Memory(weights, settings.cache_bytes(program, page_bytes, trial.n_parallel), scratch)

    def on_gpu(self, trial: Trial) -> Memory:
        if not trial.n_gpu_layers:
            return NOTHING
        return GpuMemory(LARGE_GPU, split(self.program, self._count(trial))[1], our_settings(trial)).sizes

    def _count(self, trial: Trial) -> int:
        return min(trial.n_gpu_layers or 0, self.n_layers)


class LlamaCpp:
    """Its cache to the byte, and an estimate of its compute buffer. It counts the output matrix as a layer."""

    fewest_layers = 1

    def __init__(self, anatomy: Anatomy, whole_windows: bool) -> None:
        self.anatomy = anatomy
        self.whole_windows = whole_windows
        self.n_layers = get_max_ngl(anatomy.model)

    def on_cpu(self, trial: Trial) -> Memory:
        memory = self._memory(sides(self.anatomy, self.n_layers, trial)[0], trial)
        embeddings = self.anatomy.lookup_bytes - self.anatomy.tied_bytes * (not trial.n_gpu_layers)
        return memory._replace(weights=memory.weights + embeddings)

    def on_gpu(self, trial: Trial) -> Memory:
        return self._memory(sides(self.anatomy, self.n_layers, trial)[1], trial)

    def _memory(self, layers: list[Layer], trial: Trial) -> Memory:
        anatomy, n_ubatch = self.anatomy, tokens_in_a_pass(trial)
        n_streams = 1 if trial.kv_unified else trial.n_parallel
        cells, cache, peak = padded(padded(trial.n_ctx or 0) // n_streams), 0.0, 0
        widest = max(block.value_width for block in anatomy.blocks)
        for layer in layers:
            kept = cells
            if layer.window and not self.whole_windows:
                kept = padded(min(cells, layer.window * (trial.n_parallel // n_streams) + n_ubatch))
            # Without flash attention the values are stored transposed, all as wide as the widest.
            stored = layer if trial.flash_attn or not layer.value_width else replace(layer, value_width=widest)
            cache += layer.owns_cache * n_streams * kept * token_bytes(stored, trial)
            cache += 4 * layer.state_floats * trial.n_parallel
            # Floats for each token of a pass: the logits, or the mask and the larger half of a block.
            scores = 0 if trial.flash_attn or not layer.key_width else kept * layer.n_heads
            logits = anatomy.n_vocab * (layer is anatomy.output)
            in_block = cells + 5 * anatomy.width + max(scores, 3 * layer.hidden_width)
            peak = max(peak, logits + 3 * anatomy.width, in_block)
        return Memory(sum(layer.weight_bytes for layer in layers), round(cache), 4 * n_ubatch * peak)
