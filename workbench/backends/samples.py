"""Small programs with random weights. Between them they use every op and option, and each op shows in the result."""

import mmap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from workbench.backends.base import PAGE, Settings, Span, Step
from workbench.backends.reference import ReferenceBackend
from workbench.formats.header import Tensor
from workbench.graph import ops
from workbench.models.random_weights import random_blocks

N_VOCAB = 77
SETTINGS = Settings(
    n_ctx=512, n_batch=160, n_ubatch=160, n_threads=1, n_threads_batch=1, n_gpu_layers=1, flash_attn=True,
    type_k="f16", type_v="f16", backend="cuda",
)  # fmt: skip
N_PAGES = 24
# New tokens for each of two sequences. Between them they reach every kernel, a replayed graph and split keys.
STEPS = ((133, 2), (3, 17), (1, 0), (1, 0))


class Sample:
    def __init__(self) -> None:
        self.rng, self.ops = np.random.default_rng(0), list[ops.Op]()

    def tensor(self, kind: Type, *shape: int) -> Tensor:
        stored = random_blocks(kind, shape, shape[-1] ** -0.5, self.rng)
        memory = mmap.mmap(-1, stored.size)
        memory[:] = stored.tobytes()
        return Tensor("random", kind, shape, 0, memory)

    def vector(self, *shape: int, mean: float = 1.0) -> ops.Vector:
        return (mean * self.rng.uniform(0.5, 1.5, shape)).astype(np.float32)

    def norm(self, size: int) -> ops.Norm:
        return ops.Norm(self.vector(size), 1e-5)

    def add(self, kind: type, like: ops.Value, *fields: object, layer: int = 0) -> ops.Value:
        """An op whose one result is shaped `like` this."""
        self.ops.append(kind(layer, out := replace(like), *fields))
        return out

    def input(self, width: int, kind: Type = Type.F16) -> ops.Value:
        """In F16, the rows are the same to the bit on every back end."""
        return self.add(ops.Embed, ops.Value("rows", width), self.tensor(kind, N_VOCAB, width), width**0.5)

    def select(self, x: ops.Value) -> ops.Value:
        return self.add(ops.SelectRows, replace(x, selected=True), x)

    def program(self) -> ops.Program:
        return ops.Program(tuple(self.ops), 1)


def matmuls(kind: Type) -> ops.Program:
    s = Sample()
    x = s.select(s.input(256, kind))
    hidden = s.add(ops.GatedMatmul, x, x, s.norm(256), s.tensor(kind, 256, 256), s.tensor(kind, 256, 256))
    a, b, c, d = (ops.Value("odd", 21, selected=True) for _ in range(4))
    s.ops.append(ops.Matmul(0, (a, b, c), hidden, s.norm(256), tuple(s.tensor(kind, 21, 256) for _ in range(3)), cap=2))
    s.ops.append(ops.Matmul(0, (d,), x, None, (s.tensor(kind, 21, 256),), add=c))
    s.add(ops.Combine, a, s.add(ops.Gate, a, a, b, "sigmoid"), None, d)
    return s.program()


def experts() -> ops.Program:
    s = Sample()
    x, scores = s.select(s.input(96)), s.select(s.input(4))
    gate, up, down, both = (s.tensor(Type.F16, 4, *shape) for shape in ((32, 96), (32, 96), (96, 32), (64, 96)))
    x = s.add(ops.Experts, x, x, s.norm(96), scores, 2, gate, up, down, s.vector(4), "silu")
    s.add(ops.Experts, x, x, None, scores, 1, both, None, down, s.vector(4), "gelu")
    return s.program()


def recurrence() -> ops.Program:
    s, keys, values = Sample(), ops.Value("keys", 64), ops.Value("values", 128)
    x = s.input(200)
    x = s.add(ops.Convolve, x, x, s.vector(4, 200))
    q, k = (s.add(ops.Columns, keys, x, start, 2) for start in (0, 40))
    k = s.add(ops.Combine, k, k, ops.Norm(s.vector(32, mean=0.12), 1e-5), s.vector(64, mean=0.02), 0.9)
    v = s.add(ops.Columns, values, x, 72)
    s.add(ops.DeltaRule, values, q, k, v, s.input(4), s.input(4), s.vector(4, mean=-0.25), 32)
    return s.program()


def attention(key_size: int, value_size: int) -> ops.Program:
    """A layer that sees everything, one with a window, and one that borrows the second's cache for selected rows."""
    s, full = Sample(), ops.Heads(2, 1, key_size, value_size)
    q, k, v = map(s.input, (2 * key_size, key_size, value_size))
    rope, sliding = ops.Rope(tuple(0.8**i for i in range(key_size // 2 - 4))), replace(full, window=40)
    neox, results = replace(rope, neox=True, magnitude=0.9), []
    for layer, given in enumerate(
        [(q, k, v, full, rope), (q, k, v, sliding, neox), (s.select(q), None, None, sliding, rope)]
    ):
        turned = s.add(ops.RopeStore, given[0], *given, layer=layer)
        like = replace(turned, width=2 * value_size)
        results.append(s.add(ops.Attention, like, turned, given[3], key_size**-0.5, min(layer, 1), layer=layer))
    both = s.add(ops.Combine, results[0], results[0], None, results[1])
    s.add(ops.Combine, results[2], s.select(both), None, results[2])
    return s.program()


def steps(counts: Sequence[tuple[int, int]]) -> Iterator[Step]:
    """Two sequences whose pages are interleaved and run backwards. The later half of each one's rows want logits."""
    rng, lengths = np.random.default_rng(1), [0, 0]
    n_pages = max(N_PAGES, 2 * (int(np.sum(counts, 0).max()) // PAGE + 1))
    for step in counts:
        spans, selected, n_rows = list[Span](), list[int](), 0
        for sequence, count in enumerate(step):
            pages = np.arange(n_pages - 1 - sequence, -1, -2, dtype=np.int32)
            state = sequence if lengths[sequence] else -1
            spans += [Span(n_rows, count, lengths[sequence], pages, pages[::-1], state, sequence)] if count else []
            selected += range(n_rows + count // 2, n_rows + count)
            lengths[sequence], n_rows = lengths[sequence] + count, n_rows + count
        yield Step(rng.integers(0, N_VOCAB, n_rows, np.int32), spans, np.array(selected, np.int32))


def worst_error(
    run: Callable[[Step, NDArray[np.float32]], object],
    program: ops.Program,
    settings: Settings,
    counts: Sequence[tuple[int, int]] = STEPS,
) -> float:
    """How far from the reference's are the results that `run(step, out)` writes."""
    reference, errors = ReferenceBackend(program, settings), []
    for step in steps(counts):
        found, expected = np.empty((2, len(step.rows_of(program.logits).tokens), program.logits.width), np.float32)
        run(step, found)
        reference.run(step, expected)
        errors.append(relative_error(found, expected))
    return float(np.max(errors))


def plain_attention(q: Any, k: Any, v: Any, causal: bool, scale: float, window: int | None) -> NDArray[np.float64]:
    """The definition, in float64, that `wb.flash_attention` and functions like it are checked against."""
    q, k, v = (np.repeat(x.astype(np.float64), q.shape[2] // x.shape[2], 2).swapaxes(1, 2) for x in (q, k, v))
    back = np.arange(k.shape[2] - q.shape[2], k.shape[2])[:, None] - np.arange(k.shape[2])
    seen = ((back >= 0) | (not causal)) & (back < (window or np.inf))
    scores = np.where(seen, q @ k.swapaxes(2, 3) * scale, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e300))
    return np.asarray(weights / np.maximum(weights.sum(-1, keepdims=True), 1) @ v).swapaxes(1, 2)


def relative_error(found: NDArray[Any], expected: NDArray[Any]) -> float:
    """The largest difference as a share of the largest expected value; NaN if either has one."""
    return float(np.abs(found.astype(np.float64) - expected).max(initial=0) / np.abs(expected).max(initial=1e-30))
