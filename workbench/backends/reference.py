"""Every op in plain NumPy and float32: the specification that the other back ends are held to."""

import functools
import time
from collections.abc import Callable
from typing import Any, assert_never

import gguf
import numpy as np
from numpy.typing import NDArray

from workbench.backends.base import PAGE, Memory, Placement, Settings, Step
from workbench.formats.header import Tensor
from workbench.formats.quants import HADAMARD
from workbench.graph import ops

type Array = NDArray[Any]  # float32, which NumPy's own annotations lose track of


def rms_norm(x: Array, norm: ops.Norm | None) -> Array:
    if norm is None:
        return x
    runs = x.reshape(-1, len(norm.gain))
    return np.reshape(runs / np.sqrt(np.mean(runs * runs, axis=-1, keepdims=True) + norm.epsilon) * norm.gain, x.shape)


def sigmoid(x: Array) -> Array:
    return np.asarray((1 + np.tanh(x / 2)) / 2)  # 1 / (1 + exp(-x)) would overflow


ACTIVATIONS: dict[ops.Activation, Callable[[Array], Array]] = {
    "sigmoid": sigmoid,
    "silu": lambda x: x * sigmoid(x),
    "gelu": lambda x: x * sigmoid(1.5957691216 * (x + 0.044715 * x * x * x)),
}


def softmax(x: Array) -> Array:
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True))


def rotate(x: Array, rope: ops.Rope, positions: NDArray[np.int32]) -> Array:
    """`x` is (rows, heads, size). A pair is a complex number, and turning it is a multiplication."""
    n = len(rope.frequencies)
    real, imaginary = (
        (np.s_[..., :n], np.s_[..., n : 2 * n]) if rope.neox else (np.s_[..., : 2 * n : 2], np.s_[..., 1 : 2 * n : 2])
    )
    turned, out = (x[real] + 1j * x[imaginary]) * rope.rotations(positions)[:, None], x.copy()
    out[real], out[imaginary] = turned.real, turned.imag
    return out


def attention_weights(q: Array, k: Array, scale: float, window: int | None = None) -> Array:
    """(heads, rows, keys), for `q` as (rows, heads, size), the last rows of `k`, which is (keys, kv heads, size)."""
    (n_rows, n_heads, _), (n_keys, n_kv, _) = q.shape, k.shape
    scores = q.transpose(1, 0, 2).reshape(n_kv, n_heads // n_kv, n_rows, -1) @ k.transpose(1, 2, 0)[:, None]
    age = np.arange(n_keys - n_rows, n_keys)[:, None] - np.arange(n_keys)
    seen = (age >= 0) & (age < (window or n_keys))
    return softmax(np.where(seen, scores * np.float32(scale), -np.inf)).reshape(n_heads, n_rows, n_keys)


def attend(q: Array, k: Array, v: Array, scale: float, window: int | None = None) -> Array:
    weights = attention_weights(q, k, scale, window).reshape(k.shape[1], -1, len(q), len(k))
    return np.asarray((weights @ v.transpose(1, 0, 2)[:, None]).transpose(2, 0, 1, 3).reshape(len(q), -1))


def as_stored(x: Array, cache_type: str) -> Array:
    """What comes back out of a cache of this type. Blocks are rotated before they are rounded, to spread outliers."""
    if cache_type == "f16":
        return x.astype(np.float16).astype(np.float32)
    kind, padded = gguf.GGMLQuantizationType[cache_type.upper()], np.pad(x, [(0, 0), (0, 0), (0, -x.shape[2] % 32)])
    blocks = gguf.dequantize(gguf.quantize(padded.reshape(-1, 32) @ HADAMARD, kind), kind) @ HADAMARD
    return np.asarray(blocks.reshape(padded.shape)[..., : x.shape[2]])


def convolve(op: ops.Convolve, state: Array, x: Array) -> Array:
    rows = np.concatenate([state.reshape(-1, op.x.width), x])
    state[:] = rows[len(x) :].ravel()
    return ACTIVATIONS["silu"](np.sum([tap * rows[at : at + len(x)] for at, tap in enumerate(op.taps)], axis=0))


def delta_rule(op: ops.DeltaRule, state: Array, q: Array, k: Array, v: Array, alpha: Array, beta: Array) -> Array:
    memory, out = state.reshape(-1, op.size, op.size), np.empty_like(v)
    for row in range(len(v)):
        query, key, value = (np.resize(x[row], (len(memory), 1, op.size)) for x in (q, k, v))
        memory *= np.exp(op.rates * np.logaddexp(0, alpha[row]))[:, None, None]
        memory += key.mT * (value - key @ memory) * sigmoid(beta[row])[:, None, None]
        out[row] = (query @ memory).ravel()
    return out


class ReferenceBackend:
    """Holds the weights as float32, at 4 bytes each, and the cache as (slot, kv head, size)."""

    def __init__(self, program: ops.Program, settings: Settings) -> None:
        self.program, self.settings = program, settings
        self.buffers, self.weights = program.buffers(), dict[Tensor, Array]()
        self.held: dict[tuple[int, int], Array] = {}
        zeros = functools.partial(np.zeros, dtype=np.float32)
        self.cache: dict[int, list[Array]] = {
            layer: [zeros((settings.n_pages * PAGE, heads.n_kv, size)) for size in (heads.key_size, heads.value_size)]
            for layer, heads in program.cached_layers.items()
        }
        self.states = {op: zeros((settings.n_states, op.state_floats)) for op in program.recurrent_ops}

    @property
    def placement(self) -> list[Placement]:
        memory = Memory(
            weights=sum(weight.nbytes for weight in self.weights.values()),
            cache=self.settings.cache_bytes(self.program, lambda h: 4 * PAGE * h.n_kv * (h.key_size + h.value_size)),
            scratch=self.settings.n_ubatch * 4 * sum(width for width, _ in set(self.buffers.values())),
        )
        return [Placement("cpu", self.program.n_layers, memory)]

    def compute(self, op: ops.Op, step: Step, values: dict[ops.Value, Array]) -> list[Array]:
        """The op's outputs, given its inputs."""
        match op:
            case ops.Embed():
                return [op.table.values(step.tokens) * np.float32(op.scale)]
            case ops.Matmul():
                x = rms_norm(values[op.x], op.norm)
                outs = [x @ self._weight(weight).T + (values[op.add] if op.add else 0) for weight in op.weights]
                return [op.cap * np.tanh(out / op.cap) if op.cap else out for out in outs]
            case ops.GatedMatmul():
                x = rms_norm(values[op.x], op.norm)
                return [ACTIVATIONS[op.activation](x @ self._weight(op.gate).T) * (x @ self._weight(op.up).T)]
            case ops.Experts():
                return [self._experts(op, rms_norm(values[op.x], op.norm), values[op.scores])]
            case ops.Combine():
                add = values[op.add] if isinstance(op.add, ops.Value) else op.add
                return [(rms_norm(values[op.x], op.norm) + (0 if add is None else add)) * np.float32(op.scale)]
            case ops.Gate():
                return [ACTIVATIONS[op.activation](values[op.gate]) * values[op.x]]
            case ops.Columns():
                groups = values[op.x].reshape(-1, op.x.width // op.n_groups)
                return [groups[:, op.start : op.start + op.out.width // op.n_groups].reshape(-1, op.out.width)]
            case ops.RopeStore():
                h, positions = op.heads, step.rows_of(op.q).positions
                if op.k and op.v:
                    k, v = (values[x].reshape(len(positions), h.n_kv, -1) for x in (op.k, op.v))
                    slots = step.window_slots if h.window else step.slots
                    self.cache[op.layer][0][slots] = as_stored(rotate(k, op.rope, positions), self.settings.type_k)
                    self.cache[op.layer][1][slots] = as_stored(v, self.settings.type_v)
                q = values[op.q].reshape(-1, h.n_query, h.key_size)
                return [rotate(q, op.rope, positions).reshape(-1, op.q.width)]
            case ops.Attention():
                h, out = op.heads, np.empty((len(values[op.q]), op.out.width), np.float32)
                for span in step.rows_of(op.q).spans:
                    q = values[op.q][span.rows].reshape(-1, h.n_query, h.key_size)
                    out[span.rows] = attend(q, *self.cached(op, span.seen_slots(h.window)), op.scale, h.window)
                return [out]
            case ops.Convolve() | ops.DeltaRule():
                states, outs = self.states[op], []
                for span in step.spans:
                    states[span.state_out] = states[span.state_in] if span.state_in >= 0 else 0
                    rows = states[span.state_out], *(values[x][span.rows] for x in ops.inputs(op))
                    outs.append(convolve(op, *rows) if isinstance(op, ops.Convolve) else delta_rule(op, *rows))
                return [np.concatenate(outs)]
            case ops.SelectRows():
                return [values[op.x][step.selected]]
            case _:
                assert_never(op)

    def run(self, step: Step, logits: Array) -> None:
        self.prepare(step, logits)
        self.run_ops(0, len(self.program.ops))

    def profile(self, step: Step, logits: Array) -> list[float]:
        self.prepare(step, logits)
        times = [time.perf_counter()]
        for index in range(len(self.program.ops)):
            self.run_ops(index, index + 1)
            times.append(time.perf_counter())
        return list(np.diff(times))

    def prepare(self, step: Step, logits: Array) -> None:
        self.step, self.logits = step, logits

    def run_ops(self, start: int, stop: int) -> None:
        for op in self.program.ops[start:stop]:
            results = self.compute(op, self.step, {value: self.rows(value) for value in ops.inputs(op)})
            for value, result in zip(ops.outputs(op), results, strict=True):
                self.rows(value)[:] = result

    def rows(self, value: ops.Value) -> Array:
        if value is self.program.logits:
            return self.logits
        if (buffer := self.buffers[value]) not in self.held:
            self.held[buffer] = np.zeros((self.settings.n_ubatch, value.width), np.float32)
        return self.held[buffer][: len(self.step.rows_of(value).tokens)]

    def cached(self, op: ops.Attention, slots: NDArray[np.int32]) -> tuple[Array, Array]:
        keys, values = self.cache[op.source]
        return keys[slots], values[slots]

    def copy_page(self, source: int, target: int, windowed: bool = False) -> None:
        for paged in self._paged(windowed):
            paged[target] = paged[source]

    def fill_pages(self, pages: NDArray[np.int32], values: NDArray[np.float16], windowed: bool = False) -> None:
        for paged in self._paged(windowed):
            paged[pages] = np.resize(values, paged.shape[1])

    def close(self) -> None:
        self.weights.clear()
        self.cache.clear()

    def _experts(self, op: ops.Experts, x: Array, scores: Array) -> Array:
        chosen = np.argsort(-scores, kind="stable")[:, : op.n_used]
        shares, out = softmax(np.take_along_axis(scores, chosen, 1)) * op.scales[chosen], np.zeros_like(x)
        gates, ups = (self._weight(op.gate), self._weight(op.up)) if op.up else np.split(self._weight(op.gate), 2, 1)
        for expert in np.unique(chosen):
            rows, ranks = np.nonzero(chosen == expert)
            hidden = ACTIVATIONS[op.activation](x[rows] @ gates[expert].T) * (x[rows] @ ups[expert].T)
            out[rows] += shares[rows, ranks, None] * (hidden @ self._weight(op.down)[expert].T)
        return out

    def _paged(self, windowed: bool) -> list[Array]:
        layers = (layer for layer, heads in self.program.cached_layers.items() if bool(heads.window) == windowed)
        return [half.reshape(self.settings.n_pages, -1) for layer in layers for half in self.cache[layer]]

    def _weight(self, tensor: Tensor) -> Array:
        if tensor not in self.weights:
            self.weights[tensor] = tensor.values()
        return self.weights[tensor]
