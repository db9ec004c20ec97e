"""The few coarse ops that a model is made of. `backends/reference.py` says exactly what each computes."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from workbench.formats.header import Tensor

type Activation = Literal["silu", "gelu", "sigmoid"]
type Vector = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Value:
    """A float32 matrix with a row for each token of the step or, if `selected`, for each that wants logits."""

    name: str
    width: int
    selected: bool = False


@dataclass(frozen=True, eq=False)
class Norm:
    """RMS normalisation of each run of `len(gain)` columns: of the whole row, when it is part of a matmul."""

    gain: Vector
    epsilon: float


@dataclass(frozen=True)
class Rope:
    """Turns pair `i` of a head by position × frequency `i`. Dimensions beyond the pairs stay as they are."""

    frequencies: tuple[float, ...]
    neox: bool = False  # pair i is (i, i + n_pairs), not (2i, 2i + 1)
    magnitude: float = 1.0

    def rotations(self, positions: NDArray[np.int32]) -> NDArray[np.complex64]:
        """cos + i sin, as (positions, pairs). Angles are float64: float32 drifts at long context."""
        turns = np.exp(np.multiply.outer(positions, 1j * np.array(self.frequencies)))
        return np.asarray(turns * self.magnitude, np.complex64)


@dataclass(frozen=True)
class Heads:
    n_query: int
    n_kv: int
    key_size: int
    value_size: int
    window: int | None = None  # a query sees itself and the `window - 1` keys before it

    @property
    def group(self) -> int:
        """How many query heads share a key and a value."""
        return self.n_query // self.n_kv


@dataclass(frozen=True, eq=False)
class Embed:
    layer: int
    out: Value
    table: Tensor
    scale: float = 1.0


@dataclass(frozen=True, eq=False)
class Matmul:
    """outs[i] = norm(x) @ weights[i].T, then either + add or squeezed softly to within ± cap."""

    layer: int
    outs: tuple[Value, ...]
    x: Value
    norm: Norm | None
    weights: tuple[Tensor, ...]
    add: Value | None = None
    cap: float | None = None


@dataclass(frozen=True, eq=False)
class GatedMatmul:
    """out = activation(norm(x) @ gate.T) * (norm(x) @ up.T), for two matrices of one type."""

    layer: int
    out: Value
    x: Value
    norm: Norm | None
    gate: Tensor
    up: Tensor
    activation: Activation = "silu"


@dataclass(frozen=True, eq=False)
class Experts:
    """Each row goes through the `n_used` gated feed-forward networks with its highest `scores`.

    Their results are summed, weighted by the softmax of those scores times `scales`. The tensors are
    (expert, rows, columns); without `up`, the second half of each expert's `gate` is its up matrix.
    """

    layer: int
    out: Value
    x: Value
    norm: Norm | None
    scores: Value
    n_used: int
    gate: Tensor
    up: Tensor | None
    down: Tensor
    scales: Vector
    activation: Activation


@dataclass(frozen=True, eq=False)
class Combine:
    """out = (norm(x) + add) * scale, where `add` may be a bias for every row."""

    layer: int
    out: Value
    x: Value
    norm: Norm | None
    add: Value | Vector | None = None
    scale: float = 1.0


@dataclass(frozen=True, eq=False)
class Gate:
    """out = activation(gate) * x"""

    layer: int
    out: Value
    x: Value
    gate: Value
    activation: Activation


@dataclass(frozen=True, eq=False)
class Columns:
    """Cuts `x` into `n_groups` equal runs of columns, and keeps a part of each, from `start` on."""

    layer: int
    out: Value
    x: Value
    start: int
    n_groups: int = 1


@dataclass(frozen=True, eq=False)
class RopeStore:
    """out = rope(q); rope(k) and v, unless the layer borrows another's, go into the layer's cache."""

    layer: int
    out: Value
    q: Value
    k: Value | None
    v: Value | None
    heads: Heads
    rope: Rope


@dataclass(frozen=True, eq=False)
class Attention:
    """Each row attends to its own sequence in the cache of layer `source`, up to and including itself."""

    layer: int
    out: Value
    q: Value
    heads: Heads
    scale: float
    source: int


@dataclass(frozen=True, eq=False)
class Convolve:
    """out = silu of each column's causal convolution along its sequence. The state is the rows before the step."""

    layer: int
    out: Value
    x: Value
    taps: Vector  # (oldest first, width)

    @property
    def state_floats(self) -> int:
        return self.taps[1:].size


@dataclass(frozen=True, eq=False)
class DeltaRule:
    """Gated DeltaNet. Each value head keeps a (size, size) memory, which fades and is corrected token by token.

    Value head `h` uses query and key head `h % n_key_heads`.
    """

    layer: int
    out: Value
    q: Value
    k: Value
    v: Value
    alpha: Value  # the memory fades by exp(rates * softplus(alpha))
    beta: Value  # and sigmoid(beta) of its error is corrected
    rates: Vector
    size: int

    @property
    def state_floats(self) -> int:
        return self.v.width * self.size


@dataclass(frozen=True, eq=False)
class SelectRows:
    """Keeps the rows that want logits. Once the last keys are stored, the others have nothing left to do."""

    layer: int
    out: Value
    x: Value


Recurrent = Convolve | DeltaRule
Op = Embed | Matmul | GatedMatmul | Experts | Combine | Gate | Columns | RopeStore | Attention | Recurrent | SelectRows


def outputs(op: Op) -> tuple[Value, ...]:
    return op.outs if isinstance(op, Matmul) else (op.out,)


def inputs(op: Op) -> list[Value]:
    values = (getattr(op, field.name) for field in fields(op) if field.name != "out")
    return [value for value in values if isinstance(value, Value)]


@dataclass(frozen=True)
class Program:
    """Ops in the order they run; the last writes the logits. `layer` is -1 before the blocks and `n_layers` after."""

    ops: tuple[Op, ...]
    n_layers: int
    residuals: tuple[Value, ...] = ()  # what goes into each block

    @property
    def logits(self) -> Value:
        return outputs(self.ops[-1])[0]

    @cached_property
    def cached_layers(self) -> dict[int, Heads]:
        return {op.layer: op.heads for op in self.ops if isinstance(op, RopeStore) and op.k}

    @cached_property
    def window(self) -> int:
        """The widest sliding window, or 0."""
        return max((heads.window or 0 for heads in self.cached_layers.values()), default=0)

    @cached_property
    def recurrent_ops(self) -> list[Recurrent]:
        return [op for op in self.ops if isinstance(op, Recurrent)]

    def buffers(self) -> dict[Value, tuple[int, int]]:
        """Each value's scratch buffer, as (width, number). Values share one if they are never alive together."""
        last_reader = {value: index for index, op in enumerate(self.ops) for value in inputs(op)}
        assigned: dict[Value, tuple[int, int]] = {}
        busy_until: dict[tuple[int, int], int] = {}
        for index, op in enumerate(self.ops):
            for value in outputs(op):
                number = 0
                while busy_until.get((value.width, number), -1) >= index:
                    number += 1
                assigned[value] = (value.width, number)
                busy_until[assigned[value]] = last_reader.get(value, index)
        return assigned
