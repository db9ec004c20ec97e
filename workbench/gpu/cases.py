"""The cases of `workbench gpu-check` that compare results: primitives, kernels, a whole model, and PDL."""

import hashlib
import math
import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from workbench.backends.cuda import checks
from workbench.backends.cuda.attention import DECODE_HEAD_SIZES, HEAD_SIZES
from workbench.backends.cuda.device import Device, gpu_device
from workbench.backends.cuda.flash import TOLERANCES, attention_error
from workbench.backends.cuda.sm90.checks import MatmulCheck
from workbench.backends.samples import relative_error
from workbench.engine.attention import flash_attention
from workbench.engine.context import Context
from workbench.formats.quants import TUNED_TYPES
from workbench.gpu import primitives
from workbench.gpu.check import Case, Record
from workbench.models.llama_file import LlamaShape
from workbench.models.model import Model
from workbench.models.random_weights import write_random
from workbench.storage import write_whole

SHAPE = LlamaShape(4, 1024, 2816, 8, 2, 128, 4000, 4096, 1e4, False)
PDL_STEPS = 600
MODEL_TOLERANCE = 0.01  # of the largest logit, after several layers of rounding to f16
CPU_TOLERANCE = 0.1  # the CPU's layers round their activations to 8 bits


def comparisons(folder: Path, has_sm90: bool = False) -> Iterator[Case]:
    def case(name: str, limit: float, errors: Callable[..., float | Mapping[str, float]], *arguments: Any) -> Case:
        return Case(name, partial(_within, limit, errors, *arguments))

    yield case("primitives", primitives.TOLERANCE, primitives.primitive_errors)
    for check in checks.every_check():
        yield case(check.name, check.limit, check.error)
    for size in DECODE_HEAD_SIZES:
        deep_error = partial(checks.attention_check(size, size).error, counts=checks.DEEP_STEPS)
        yield case(f"decoding with split keys and heads of {size}", checks.TOLERANCE, deep_error)
    for sm90_check in map(MatmulCheck, TUNED_TYPES if has_sm90 else ()):
        yield case(sm90_check.name, sm90_check.limit, _compute_sm90_errors, sm90_check)
    for dtype, limit in TOLERANCES.items():
        for size in HEAD_SIZES:
            yield case(f"{dtype} attention on arrays with heads of {size}", limit, _array_errors, dtype, size)
    yield case("a model on the GPU", MODEL_TOLERANCE, _model_error, folder, SHAPE.layers)
    half = case("a model half on the GPU", CPU_TOLERANCE, _model_error, folder, SHAPE.layers // 2)
    yield half._replace(time_limit=120)  # it may have to compile the CPU's kernels
    yield Case("equal bits with PDL on and off", partial(_pdl_bits, folder))
    yield Case("PyTorch tensors that are freed on a side stream", _check_side_stream)


def open_context(model: Model, pdl: bool, **settings: Any) -> Context:
    os.environ["WORKBENCH_PDL"] = str(int(pdl))  # the cases have a process to themselves
    return Context(model, backend="cuda", n_gpu_layers=999, **settings)


def random_file(folder: Path, shape: LlamaShape, file_type: str) -> Model:
    path = folder / f"{shape.layers}x{shape.width}-{file_type}.gguf"
    return Model(write_whole(path, partial(write_random, shape, file_type, path.stem)))


def _within(limit: float, errors: Callable[..., float | Mapping[str, float]], *arguments: Any) -> Record:
    actual_errors: dict[str, float] = {}
    for device in gpu_device(0).list_kernel_families():
        with device.active():
            result = errors(device, *arguments)
        suffix = " (sm_90a)" if device.uses_sm90 else ""
        named_errors = result if isinstance(result, Mapping) else {"result": result}
        actual_errors |= {name + suffix: error for name, error in named_errors.items()}
    record = {
        "limit": limit,
        "errors": {name: error if math.isfinite(error) else None for name, error in actual_errors.items()},
    }
    wrong = ", ".join(f"{name} is off by {error:.2g}" for name, error in actual_errors.items() if not error <= limit)
    return {"status": "failed", "reason": wrong, **record} if wrong else record


def _compute_sm90_errors(device: Device, check: MatmulCheck) -> dict[str, float]:
    return {"result": check.error(device)} if device.uses_sm90 else {}


def _array_errors(device: Device, dtype: str, size: int) -> dict[str, float]:
    error = partial(attention_error, device, dtype, size)
    return {
        "prefill": error(150, 170, batch=2, heads=4, kv_heads=2),
        "decoding": error(1, 700, heads=3),
        "a few queries": error(3, 700, heads=3),
        "a window": error(70, 600, window=530),
        "a short window": error(300, 450, window=100),
        "no mask": error(70, 50, causal=False),
        "rows that see nothing": error(70, 7),
    }


def _model_error(device: Device, folder: Path, n_gpu_layers: int) -> float:
    os.environ["WORKBENCH_SM90"] = str(int(device.uses_sm90))  # the last family leaves it as it was
    model, rng = random_file(folder, SHAPE, "Q4_K_M"), np.random.default_rng(0)
    batches = [
        {sequence: rng.integers(0, SHAPE.vocab, count) for sequence, count in enumerate(counts)}
        for counts in ((150, 33, 1), (9, 30, 20), (1, 1, 1), (1,), (1,), (1,))
    ]

    def logits(**settings: Any) -> Any:
        with Context(model, n_ctx=512, n_ubatch=128, **settings) as context:
            return np.concatenate([rows for batch in batches for rows in context.decode(batch, "all").values()])

    return relative_error(logits(backend="cuda", n_gpu_layers=n_gpu_layers), logits(backend="reference"))


def _pdl_bits(folder: Path) -> Record:
    if gpu_device(0).arch < 90:
        return {"status": "skipped", "reason": "dependent launch needs sm_90"}

    def digests(pdl: bool) -> Iterator[bytes]:
        rng = np.random.default_rng(0)
        with open_context(random_file(folder, SHAPE, "Q4_K_M"), pdl, n_ctx=8192) as context:
            for step in range(PDL_STEPS):  # mostly single tokens, whose short kernels overlap most
                counts = (70,) if step % 50 == 0 else (1, 2, 1) if step % 5 == 0 else (1,)
                logits = context.decode({i: rng.integers(0, SHAPE.vocab, count) for i, count in enumerate(counts)})
                yield hashlib.sha256(np.concatenate(list(logits.values())).data).digest()

    with_pdl, without = list(digests(True)), list(digests(False))
    if wrong := [step for step in range(PDL_STEPS) if with_pdl[step] != without[step]]:
        return {"status": "failed", "reason": f"{len(wrong)} of {PDL_STEPS} steps differ, from step {wrong[0]}"}
    return {"steps": PDL_STEPS}


def _check_side_stream() -> Record:
    """PyTorch reuses a freed tensor's memory at once on the tensor's own stream, which does not wait for ours."""
    try:
        import torch

        stream = torch.cuda.Stream()
    except Exception as error:  # missing, or built without CUDA
        return {"status": "skipped", "reason": f"PyTorch with CUDA is needed: {error}"[:200]}
    with torch.cuda.stream(stream):
        source = torch.randn(1, 16_384, 16, 128, dtype=torch.half, device="cuda")
        expected = flash_attention(source, source, source).get()
        for _ in range(3):  # the first allocations synchronize the GPU
            temporary = source.clone()
            out = flash_attention(temporary, temporary, temporary)
            del temporary
            torch.full_like(source, math.nan)
            if not np.array_equal(out.get(), expected):
                return {"status": "failed", "reason": "the inputs were overwritten while the kernel read them"}
    return {}
