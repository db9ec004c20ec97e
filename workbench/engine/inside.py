"""Steps that stop between ops: to run a user's attention function, or to copy values out."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench.backends.base import Span, Step, Stepwise
from workbench.backends.reference import attention_weights
from workbench.errors import InputError
from workbench.graph import ops

type Floats = NDArray[np.float32]
type AttentionFunction = Callable[..., Any]
NAMES = ("residual", "q", "k", "v", "attention_weights", "attention")
MAX_RECOVERY_ERROR = 0.05  # relative L2 norm; it allows for a function that rounds its values to 8 bits


def walk(
    backend: Stepwise,
    program: ops.Program,
    step: Step,
    logits: Floats,
    attention: AttentionFunction | None,
    stops: Collection[ops.Op] = (),
) -> Iterator[ops.Op]:
    """Runs the step, and pauses after each of the `stops`."""
    backend.prepare(step, logits)
    done = 0
    for index, op in enumerate(program.ops):
        if attention and isinstance(op, ops.Attention):
            backend.run_ops(done, index)
            _attend(backend, op, step, attention)
        elif op in stops:
            backend.run_ops(done, index + 1)
        else:
            continue
        done = index + 1
        if op in stops:
            yield op
    backend.run_ops(done, len(program.ops))


def _attend(backend: Stepwise, op: ops.Attention, step: Step, attention: AttentionFunction) -> None:
    for span in step.rows_of(op.q).spans:
        k, v = backend.cached(op, span.seen_slots(op.heads.window))
        out = _call_attention(attention, op, backend.rows(op.q)[span.rows], k, v)
        backend.rows(op.out)[span.rows] = out.reshape(span.n_rows, -1)


def _call_attention(attention: AttentionFunction, op: ops.Attention, query_rows: Any, k: Any, v: Any) -> Any:
    heads = op.heads
    q = query_rows.reshape(1, -1, heads.n_query, heads.key_size).copy()
    out = attention(q, k[None], v[None], causal=True, scale=op.scale, window=heads.window)
    expected_shape = (*q.shape[:3], heads.value_size)
    if (shape := getattr(out, "shape", type(out).__name__)) != expected_shape:
        raise InputError(f"the attention function must return an array of shape {expected_shape}, not {shape}")
    return out


def _recover_weights(backend: Stepwise, op: ops.Attention, span: Span, attention: AttentionFunction) -> Floats:
    """The weights that `attention` applies, as (heads, rows, keys). Given one-hot values, it returns them."""
    heads = op.heads
    k, v = backend.cached(op, span.seen_slots(heads.window))
    columns = []
    for first_key in range(0, len(k), heads.value_size):
        one_hot = np.eye(len(k), heads.value_size, -first_key, v.dtype)[:, None].repeat(heads.n_kv, axis=1)
        if hasattr(v, "set"):  # a CuPy array
            probe = v.copy()
            probe.set(one_hot)
        else:
            probe = one_hot
        columns.append(_on_host(_call_attention(attention, op, backend.rows(op.q)[span.rows], k.copy(), probe))[0])
    weights = np.concatenate(columns, axis=2)[..., : len(k)].swapaxes(0, 1)

    values = _on_host(v).swapaxes(0, 1).repeat(heads.group, axis=0)
    actual = _on_host(backend.rows(op.out)[span.rows]).reshape(span.n_rows, heads.n_query, -1).swapaxes(0, 1)
    if np.linalg.norm(weights @ values - actual) > MAX_RECOVERY_ERROR * np.linalg.norm(actual):
        raise InputError(
            f"cannot capture 'attention_weights' of layer {op.layer}: the attention function's result is not a "
            "deterministic weighted sum of v; capture 'q', 'k', 'v' and 'attention' instead"
        )
    return weights


class Capture:
    """Collects named values of some layers, step by step."""

    def __init__(
        self, program: ops.Program, names: Collection[str], layers: Collection[int], attention: AttentionFunction | None
    ) -> None:
        self.attention = attention
        self.parts: dict[tuple[int, str], list[Floats]] = {}
        self.stops: dict[ops.Op, list[tuple[int, str]]] = {}
        writer = {value: op for op in program.ops for value in ops.outputs(op)}
        attentions = {op.layer: op for op in program.ops if isinstance(op, ops.Attention)}
        for layer in layers:
            for name in names:
                if op := writer[program.residuals[layer]] if name == "residual" else attentions.get(layer):
                    self.stops.setdefault(op, []).append((layer, name))

    def read(self, backend: Stepwise, op: ops.Op, step: Step) -> None:
        for key in self.stops[op]:
            parts = self.parts.setdefault(key, [])
            if isinstance(op, ops.Attention):
                parts += _from_attention(backend, op, step, key[1], self.attention)
            else:
                parts.append(_on_host(backend.rows(ops.outputs(op)[0])))

    def arrays(self) -> dict[tuple[int, str], Floats]:
        """Rows end to end. Attention weights are padded with zeros to the longest sequence."""
        arrays = {}
        for key, parts in self.parts.items():
            width = max(part.shape[-1] for part in parts)
            padded = [np.pad(part, [(0, 0)] * (part.ndim - 1) + [(0, width - part.shape[-1])]) for part in parts]
            arrays[key] = np.concatenate(padded, axis=int(key[1] == "attention_weights"))
        return arrays


def _from_attention(
    backend: Stepwise, op: ops.Attention, step: Step, name: str, attention: AttentionFunction | None
) -> Iterator[Floats]:
    heads = op.heads
    for span in step.spans:
        rows = _on_host(backend.rows(op.out if name == "attention" else op.q)[span.rows])
        rows = rows.reshape(span.n_rows, heads.n_query, -1)
        if name in ("q", "attention"):
            yield rows
            continue
        k, v = map(_on_host, backend.cached(op, span.seen_slots(heads.window)))
        if name == "attention_weights":
            before_window = span.position + span.n_rows - len(k)
            if attention:
                weights = _recover_weights(backend, op, span, attention)
            else:
                weights = attention_weights(rows, k, op.scale, heads.window)
            yield np.pad(weights, [(0, 0), (0, 0), (before_window, 0)])
        else:
            yield (k if name == "k" else v)[-span.n_rows :]


def _on_host(array: Any) -> Floats:
    return np.array(array.get() if hasattr(array, "get") else array, np.float32)
