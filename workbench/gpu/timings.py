"""The cases of `workbench gpu-check` that measure speed: the roof, attention beside PyTorch's, and whole models."""

import os
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from workbench.backends.cuda.device import gpu_device
from workbench.backends.cuda.flash import TOLERANCES
from workbench.backends.samples import relative_error
from workbench.engine.attention import flash_attention
from workbench.gpu.cases import random_file
from workbench.gpu.check import Case, Record
from workbench.models.random_weights import SHAPES


class Attention(NamedTuple):
    batch: int
    q_len: int
    k_len: int
    heads: int
    kv_heads: int
    dim: int = 128


# Prefill as in FlashAttention's papers: 16k tokens in all, and 2048 wide. Decoding reads a cache of 1 GB.
ATTENTION = [
    *(Attention(16_384 // length, length, length, 16, 16) for length in (1024, 2048, 4096, 8192, 16_384)),
    *(Attention(batch, 1, 262_144 // batch, 32, 8) for batch in (4, 64)),
]
N_PROMPT, N_GEN, N_PARALLEL = 512, 128, (16, 64)
REPETITIONS, ATTENTION_ROUNDS, CALLS = 3, 9, 20
PARALLEL_MIN_BYTES = 16 << 30  # for the weights and the KV cache of 64 sequences
TORCH_BACKENDS = ("CUDNN_ATTENTION", "FLASH_ATTENTION")


def timings(folder: Path) -> Iterator[Case]:
    yield Case("speed: the roof", _roof)
    for work in ATTENTION:
        yield Case(f"speed: attention of {work.batch} x {work.q_len} on {work.k_len} keys", partial(_attention, work))
    yield Case("speed: 7B Q4_0 with PDL on", partial(_time_model, folder, "7B", "Q4_0", pdl=True), 150)
    yield Case("speed: 8B Q4_K_M", partial(_time_model, folder, "8B", "Q4_K_M", pdl=True), 150)
    yield Case("speed: 7B Q4_0 with PDL off", partial(_time_model, folder, "7B", "Q4_0", pdl=False), 150)


def attention_speeds(found: Record) -> list[Record]:
    """A row for each attention function and shape in what `workbench gpu-check` wrote."""
    return [
        {"gpu": found["gpu"], "date": found["time"][:10], "function": function, **case["shape"], **speed}
        for case in found["cases"]
        if case["status"] == "passed"
        for function, speed in case.get("speeds", {}).items()
    ]


def time_interleaved(functions: dict[str, Callable[[], object]]) -> dict[str, float]:
    """The median seconds of a call of each. The order rotates, since a GPU slows down as it nears its power limit."""
    device, names, samples = gpu_device(0), deque(functions), defaultdict(list)
    for _ in range(ATTENTION_ROUNDS):
        names.rotate()
        for name in names:
            functions[name]()
            device.synchronize()  # CuPy and PyTorch are both on the default stream
            start_time = time.perf_counter()
            for _ in range(CALLS):
                functions[name]()
            device.synchronize()
            samples[name].append((time.perf_counter() - start_time) / CALLS)
    return {name: statistics.median(samples[name]) for name in functions}


def _roof() -> Record:
    read, multiply = gpu_device(0).roof()
    return {"gb_per_second": read / 1e9, "tflop_per_second": multiply / 1e12}


def _attention(work: Attention) -> Record:
    device, noise = gpu_device(0), np.random.default_rng(0).standard_normal(999_983).astype(np.float16)
    shapes = [(work.q_len, work.heads), *[(work.k_len, work.kv_heads)] * 2]
    q, k, v = (device.upload(np.resize(noise[i:], (work.batch, *shape, work.dim))) for i, shape in enumerate(shapes))
    n_pairs = work.q_len * (work.k_len - (work.q_len - 1) / 2)
    n_ops, n_bytes = 4 * work.batch * work.heads * work.dim * n_pairs, 2 * (q.nbytes + k.nbytes)
    functions: dict[str, Callable[[], object]] = {"workbench": partial(flash_attention, q, k, v)}
    record: Record = {"shape": work._asdict()}
    for backend in TORCH_BACKENDS:
        try:
            run_peer, tensors = _torch_attention(backend, q, k, v)
            expected = run_peer().cpu().numpy()
        except Exception as error:  # a peer that is missing, old or built without CUDA is no failure of ours
            record.setdefault("missing", {})[backend] = str(error)[:200]
            continue
        functions[f"PyTorch {backend}"] = run_peer
        difference = relative_error(flash_attention(*tensors).get(), expected)  # through DLPack, too
        if not difference <= TOLERANCES["float16"]:
            record |= {"status": "failed", "reason": f"the result differs from {backend}'s by {difference:.2g}"}
    record["speeds"] = {
        name: {"tflop_per_second": n_ops / seconds / 1e12, "gb_per_second": n_bytes / seconds / 1e9}
        for name, seconds in time_interleaved(functions).items()
    }
    return record


def _torch_attention(backend: str, *arrays: Any) -> tuple[Callable[[], Any], list[Any]]:
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    tensors = [torch.from_dlpack(array) for array in arrays]
    q, k, v = (tensor.transpose(1, 2) for tensor in tensors)
    # Its causal mask is top left, so a lone query must have none.
    options = {"is_causal": q.shape[2] > 1, "enable_gqa": q.shape[1] != k.shape[1]}

    def attend() -> Any:
        with sdpa_kernel(getattr(SDPBackend, backend)):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2)

    return attend, tensors


def _time_model(directory: Path, shape_name: str, file_type: str, pdl: bool) -> Record:
    """As llama-bench's pp512 and tg128: all start from an empty KV cache, and every step's logits reach the host."""
    from workbench.bench.sweep import sweep  # the other cases need none of its libraries

    os.environ["WORKBENCH_PDL"] = str(int(pdl))  # the cases have a process to themselves
    if not pdl and gpu_device(0).arch < 90:
        return {"status": "skipped", "reason": "dependent launch needs sm_90, so it was off in the other cases too"}
    model = random_file(directory, SHAPES[shape_name], file_type)
    engines = ["workbench", "llama-cpp-python"] if pdl and find_spec("llama_cpp") else ["workbench"]
    measure = partial(sweep, model, engine=engines, n_gpu_layers=999, repetitions=REPETITIONS, progress=False)
    workloads = {"prefill": (N_PROMPT, 0, 1), "decode": (0, N_GEN, 1)}
    if gpu_device(0).free_bytes() >= PARALLEL_MIN_BYTES:
        workloads |= {f"decode_{count}_sequences": (0, N_GEN, count) for count in N_PARALLEL}
    record: Record = {}
    # One sweep for each workload, so that each engine has only one copy of the weights on the GPU.
    for name, (n_prompt, n_gen, n_parallel) in workloads.items():
        for row in measure(n_prompt=n_prompt, n_gen=n_gen, n_parallel=n_parallel).to_dict("records"):
            engine, key = row["engine"], f"{name}_tokens_per_second"
            if engine == "workbench":
                if row["error"] or not row["n_offloaded_layers"]:
                    return record | {"status": "failed", "reason": f"{name}: {row['error'] or 'it ran on the CPU'}"}
                record[key] = row["tokens_per_second"]
            elif row["error"] or not row["n_offloaded_layers"]:
                record.setdefault("missing", {})[engine] = row["error"] or "it was built without CUDA"
            else:
                peer = record.setdefault("peers", {}).setdefault(f"{engine} {row['build']}", {})
                peer[key] = row["tokens_per_second"]
    return record
