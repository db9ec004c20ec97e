"""Where the time of a real step goes, op by op, beside what the hardware allows."""

import itertools
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from workbench.backends.base import MAX_SEQUENCES, Step
from workbench.backends.cuda.backend import split
from workbench.backends.cuda.device import Device
from workbench.engine.batching import Batch
from workbench.engine.context import Context
from workbench.engine.settings import one_of, whole_number
from workbench.errors import InputError
from workbench.instruments.costs import Cost, op_cost, op_name
from workbench.instruments.profile_result import HOST, Profile
from workbench.instruments.roof import Roof, measure_roof

SECONDS, LEAST_REPETITIONS, MOST_REPETITIONS = 1.0, 3, 200


def profile(
    context: Context,
    phase: str | Batch = "decode",
    *,
    n_prompt: int | None = None,
    n_parallel: int = 1,
    depth: int = 0,
    repetitions: int | None = None,
    roof: Roof | None = None,
) -> Profile:
    """Time each op of a "decode" step, of the "prefill" of `n_prompt` tokens, or of a batch such as {0: ids}.

    The `n_parallel` sequences start at a synthetic `depth`; those of a batch start from what they hold. The context
    is left as it was. The step is repeated for about a second. `roof` is the CPU's, which is measured unless given.
    """
    if not isinstance(context, Context):
        raise InputError(f"profile needs a context, as in wb.profile(wb.Context(model)), not {context!r:.40}")
    if repetitions is not None:
        whole_number("repetitions", repetitions, 1)
    spare = itertools.count(max(context.sequences, default=0) + 1)
    with _workload(context, phase, n_prompt, n_parallel, depth, spare) as batch:
        steps, seconds, plain = _repeat(context, batch, dict(zip(batch, spare, strict=False)), repetitions)
    settings, program = context.settings, context.program
    n_tokens = sum(len(step.tokens) for step in steps)
    n_on_cpu = len(split(program, settings.n_gpu_layers)[0].ops) if settings.n_gpu_layers else len(program.ops)
    roofs = {}
    if n_on_cpu:
        roofs["cpu"] = roof or measure_roof(settings.n_threads_batch if n_tokens > 1 else settings.n_threads)
    if settings.n_gpu_layers:
        roofs["gpu"] = _gpu_roof()
    rows: list[tuple[Any, ...]] = [(0, -1, HOST, "cpu", *Cost())]
    for number, step in enumerate(steps):
        rows += [
            (number, op.layer, op_name(op), "cpu" if index < n_on_cpu else "gpu", *op_cost(op, step, settings))
            for index, op in enumerate(program.ops)
        ]
    table = pd.DataFrame(rows, columns=["step", "layer", "op", "device", *Cost._fields]).assign(seconds=seconds)
    work = f"{phase if isinstance(phase, str) else 'batch'} of {n_tokens:,} token{'s' * (n_tokens > 1)}"
    return Profile(table, plain, roofs, f"{work}{f' at a synthetic depth of {depth:,}' * bool(depth)}", n_tokens)


@contextmanager
def _workload(
    context: Context, phase: str | Batch, n_prompt: int | None, n_parallel: int, depth: int, spare: Iterator[int]
) -> Iterator[Batch]:
    if isinstance(phase, Mapping):
        if (n_prompt, n_parallel, depth) != (None, 1, 0):
            raise InputError("a batch says what the work is; leave out n_prompt, n_parallel and depth")
        yield phase
        return
    if one_of("phase", phase, ("prefill", "decode")) == "decode" and n_prompt is not None:
        raise InputError("n_prompt is for the prefill; to decode after a prompt, give depth")
    sequences = list(itertools.islice(spare, whole_number("n_parallel", n_parallel, 1, MAX_SEQUENCES // 2)))
    depth, settings = whole_number("depth", depth), context.settings
    usual = max(1, min(settings.n_ubatch, context.n_free - n_parallel * depth) // n_parallel)  # one full pass
    n_prompt = whole_number("n_prompt", usual if n_prompt is None else n_prompt, 1, settings.n_ctx)
    try:
        for sequence in sequences if depth else ():
            context.fill_synthetic(sequence, depth)
        tokens = np.random.default_rng(0).integers(
            context.n_vocab, size=(n_parallel, 1 if phase == "decode" else n_prompt)
        )
        yield dict(zip(sequences, tokens, strict=True))
    finally:
        for sequence in sequences:
            context.free(sequence)


def _repeat(
    context: Context, batch: Batch, copies: Mapping[int, int], repetitions: int | None
) -> tuple[list[Step], NDArray[np.float64], float]:
    """The steps; the seconds of the host and of each of their ops; and the seconds without profiling, run in turns."""

    def timed(method: Any) -> tuple[Any, float]:
        try:
            for source in filter(context.length, batch):
                context.fork(source, copies[source])
            work, began = {copies[source]: tokens for source, tokens in batch.items()}, time.perf_counter()
            return method(work), time.perf_counter() - began
        finally:
            for copy in copies.values():
                context.free(copy)

    timed(context.decode)  # touches the scratch, and wakes the threads
    profiled, plain = list[list[float]](), list[list[float]]()
    while len(plain) < (repetitions or MOST_REPETITIONS):
        if not (steps := timed(context.time_ops)[0]):
            raise InputError("there is nothing to profile: the batch has no tokens")
        # The host's time comes from the plain run: in the other, it would include the profiler's own sums.
        before = context.backend_seconds
        plain.append([timed(context.decode)[1]])
        host = plain[-1][0] - (context.backend_seconds - before)
        profiled.append([host, *(each for _, seconds in steps for each in seconds)])
        if not repetitions and len(plain) >= LEAST_REPETITIONS and 2 * np.sum(plain) > SECONDS:
            break
    return [step for step, _ in steps], typical(profiled), float(typical(plain)[0])


def typical(repetitions: list[list[float]]) -> NDArray[np.float64]:
    """The mean of the faster half of the steps. A median for each op would drop the delays that every step has."""
    return np.asarray(np.mean(sorted(repetitions, key=sum)[: (len(repetitions) + 1) // 2], axis=0))


def _gpu_roof() -> Roof:
    device = Device()
    bandwidth, peak = device.roof()
    return Roof(device.name, bandwidth, peak, peak)  # our GPU kernels multiply everything in 16-bit floats
