"""The verbs that an architecture is written in. Each adds ops to the list and returns their result."""

from typing import NamedTuple

import numpy as np

from workbench.formats.header import Tensor
from workbench.graph import ops
from workbench.graph.ops import Activation, Heads, Norm, Op, Program, Rope, Value, Vector
from workbench.graph.reader import Reader
from workbench.models.model import Model

MAX_EXPERTS = 1024


class Normed(NamedTuple):
    """A norm is done by the op that reads it, so that a back end can do both in one pass."""

    x: Value
    norm: Norm | None = None


class Graph(Reader):
    def __init__(self, model: Model, n_ctx: int) -> None:
        super().__init__(model)
        self.n_ctx = n_ctx
        self.epsilon = self.real("attention.layer_norm_rms_epsilon")
        self.ops: list[Op] = []
        self.residuals: list[Value] = []

    def embed(self, name: str, n_vocab: int, width: int, scale: float = 1.0) -> Value:
        return self._add(ops.Embed(self.layer, Value(name, width), self.tensor(name, n_vocab, width), scale))

    def rms_norm(self, x: Value, name: str | None, size: int | None = None, factor: float = 1.0) -> Normed:
        """Of whole rows, or of each `size` columns. The gain is the named tensor, if any, times `factor`."""
        gain = self.vector(name, size or x.width) if name else np.ones(size or x.width, np.float32)
        return Normed(x, Norm(gain * np.float32(factor), self.epsilon))

    def with_length(self, x: Value, size: int, length: float) -> Value:
        """Each `size` columns, scaled to this Euclidean length."""
        return self.combine(Normed(x, Norm(np.full(size, length * size**-0.5, np.float32), self.epsilon / size)))

    def combine(self, x: Normed, add: Value | Vector | None = None, scale: float = 1.0) -> Value:
        return self._add(ops.Combine(self.layer, self._like(x.x, "combined"), *x, add, scale))

    def gate(self, x: Value, gate: Value, activation: Activation) -> Value:
        return self._add(ops.Gate(self.layer, self._like(x, "gated"), x, gate, activation))

    def columns(self, x: Value, start: int, size: int, n_groups: int = 1) -> Value:
        return self._add(ops.Columns(self.layer, self._like(x, "columns", size * n_groups), x, start, n_groups))

    def select_rows(self, x: Value) -> Value:
        return self._add(ops.SelectRows(self.layer, Value(f"{x.name}.selected", x.width, selected=True), x))

    def project(self, x: Normed, fused: str = "", cap: float | None = None, **widths: int) -> list[Value]:
        """Several matmuls of one input, each given as tensor=output width, or all `fused` in one tensor."""
        sizes = list(widths.values())
        if fused and self.has(fused):
            weights = self.stacked(fused, sizes, x.x.width)
        else:
            weights = [self.tensor(name, width, x.x.width) for name, width in widths.items()]
        biases = {name: self.vector(f"{name}.bias", size) for name, size in widths.items() if self.has(f"{name}.bias")}
        if self.has(f"{fused}.bias") and not biases:
            parts = np.split(self.vector(f"{fused}.bias", sum(sizes)), np.cumsum(sizes)[:-1])
            biases = dict(zip(widths, parts, strict=True))
        outs = zip(widths, self._multiply(x, dict(zip(widths, weights, strict=True)), cap=cap), strict=True)
        return [self.combine(Normed(out), biases[name]) if name in biases else out for name, out in outs]

    def matmul(self, x: Value, name: str, add: Value, post_norm: str = "") -> Value:
        """add + post_norm(x @ name.T): the end of a residual branch."""
        if not post_norm and not self.has(f"{name}.bias"):
            return self._multiply(Normed(x), {name: self.tensor(name, add.width, x.width)}, add)[0]
        (branch,) = self.project(Normed(x), "", None, **{name: add.width})
        return self.combine(self.rms_norm(branch, post_norm) if post_norm else Normed(branch), add)

    def gated_matmul(self, x: Normed, size: int, activation: Activation) -> Value:
        if self.has("ffn_gate"):
            gate, up = (self.tensor(name, size, x.x.width) for name in ("ffn_gate", "ffn_up"))
        else:
            gate, up = self.stacked("ffn_up", [size, size], x.x.width)
        if gate.type != up.type or self.has("ffn_gate.bias") or self.has("ffn_up.bias"):
            gates, ups = self.project(x, ffn_gate=size, ffn_up=size)
            return self.gate(ups, gates, activation)
        return self._add(ops.GatedMatmul(self.layer, self._like(x.x, "ffn_gate", size), *x, gate, up, activation))

    def experts(self, x: Normed, router_input: Normed, activation: Activation) -> Value:
        n_experts, n_used, width = self.count("expert_count"), self.count("expert_used_count"), x.x.width
        down = self.tensor("ffn_down_exps", n_experts, width, None)
        size = down.shape[2]
        if not n_used <= n_experts <= MAX_EXPERTS or size % 32 or width % 32:
            raise self.error(
                f"using {n_used:,} of {n_experts:,} experts of {size:,} × {width:,} cannot be run: there may be "
                f"{MAX_EXPERTS} experts at most, with sizes that are multiples of 32"
            )
        if self.has("ffn_gate_up_exps"):
            gate, up = self.tensor("ffn_gate_up_exps", n_experts, 2 * size, width), None
        else:
            gate, up = (self.tensor(name, n_experts, size, width) for name in ("ffn_gate_exps", "ffn_up_exps"))
        scaled = self.has("ffn_down_exps.scale")
        scales = self.vector("ffn_down_exps.scale", n_experts) if scaled else np.ones(n_experts, np.float32)
        (scores,) = self.project(router_input, ffn_gate_inp=n_experts)
        out = self._like(x.x, "experts")
        return self._add(ops.Experts(self.layer, out, *x, scores, n_used, gate, up, down, scales, activation))

    def attention(self, q: Value, k: Value | None, v: Value | None, heads: Heads, rope: Rope, scale: float) -> Value:
        """Without `k` and `v`, it reads the cache of the last layer that has the same heads."""
        rotated = self._add(ops.RopeStore(self.layer, self._like(q, "attn_q_rotated"), q, k, v, heads, rope))
        stores = (op.layer for op in reversed(self.ops) if isinstance(op, ops.RopeStore) and op.k and op.heads == heads)
        if (source := next(stores, None)) is None:
            raise self.error(f"layer {self.layer} shares keys and values, but no layer before it has the same heads")
        out = self._like(q, "attn", heads.n_query * heads.value_size)
        return self._add(ops.Attention(self.layer, out, rotated, heads, scale, source))

    def convolve(self, x: Value, name: str) -> Value:
        taps = np.ascontiguousarray(self.tensor(name, x.width, None).values().T)
        return self._add(ops.Convolve(self.layer, self._like(x, name), x, taps))

    def delta_rule(self, q: Value, k: Value, v: Value, alpha: Value, beta: Value, size: int) -> Value:
        rates = self.vector("ssm_a", alpha.width)
        return self._add(ops.DeltaRule(self.layer, self._like(v, "delta"), q, k, v, alpha, beta, rates, size))

    def finish(self) -> Program:
        if self.unused:  # ignoring a tensor gives fluent, wrong output
            raise self.error(
                f"tensor {next(iter(self.unused))} has no place in the {self.model.architecture} architecture "
                "as it is implemented here, so the model cannot be run"
            )
        return Program(tuple(self.ops), self.n_layers, tuple(self.residuals))

    def _multiply(
        self, x: Normed, weights: dict[str, Tensor], add: Value | None = None, cap: float | None = None
    ) -> tuple[Value, ...]:
        outs = tuple(self._like(x.x, name, weight.shape[0]) for name, weight in weights.items())
        self.ops.append(ops.Matmul(self.layer, outs, *x, tuple(weights.values()), add, cap))
        return outs

    def _add(self, op: Op) -> Value:
        self.ops.append(op)
        return ops.outputs(op)[0]

    def _like(self, x: Value, name: str, width: int | None = None) -> Value:
        return Value(self.qualified(name), width or x.width, x.selected)
