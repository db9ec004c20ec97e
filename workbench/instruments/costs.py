"""The least that an op must read and compute in a step. Activations stay in the caches, so they are not counted."""

import math
import re
from typing import NamedTuple

import numpy as np
from gguf import GGMLQuantizationType as Type

from workbench.backends.base import Settings, Step
from workbench.formats.header import Tensor
from workbench.formats.quants import held_as
from workbench.graph import ops
from workbench.instruments.footprint import BYTES_EACH
from workbench.kernels.cpu import isa
from workbench.kernels.cpu.attention import INT16_KEYS, INT16_ROWS


class Cost(NamedTuple):
    n_bytes: float = 0
    n_operations: float = 0  # a multiply and an add are two
    in_integers: bool = False
    in_int16: bool = False  # which doubles the floats' peak


def op_name(op: ops.Op) -> str:
    """A matmul goes by its weights, such as "attn_q+attn_k+attn_v"."""
    names = (re.sub(r"^blk\.\d+\.|\.weight$", "", tensor.name) for tensor in _matrices(op))
    name = "+".join(dict.fromkeys(names)).replace("token_embd", "output")
    return name or re.sub(r"(?<=.)([A-Z])", r"_\1", type(op).__name__).lower()


def op_cost(op: ops.Op, step: Step, settings: Settings) -> Cost:
    rows = step.rows_of(ops.outputs(op)[0])
    n_rows = len(rows.tokens)
    if not n_rows:
        return Cost()
    if matrices := _matrices(op):
        used = op.n_used / op.scores.width if isinstance(op, ops.Experts) else 1.0
        visited = 1 - (1 - used) ** n_rows  # if tokens choose their experts at random
        n_bytes = sum(math.prod(m.shape) * BYTES_EACH[held_as(m.type).name.lower()] for m in matrices)
        n_operations = 2 * n_rows * used * sum(math.prod(m.shape) for m in matrices)
        return Cost(visited * n_bytes, n_operations, held_as(matrices[0].type) not in (Type.F32, Type.F16, Type.BF16))
    match op:
        case ops.Embed():
            return Cost(n_rows * op.table.n_bytes / op.table.shape[0])
        case ops.RopeStore():
            return Cost(n_rows * _token_bytes(op.heads, settings) * bool(op.k))
        case ops.Attention(heads=heads):
            n_keys = sum(len(span.seen_slots(heads.window)) for span in rows.spans)
            n_pairs = int(np.minimum(rows.positions + 1, heads.window or 1 << 30).sum(dtype=np.int64))
            each = 2 * heads.n_query * (heads.key_size + heads.value_size)
            deep = any(
                span.position + span.n_rows > INT16_KEYS and span.get_nominal_rows() * heads.group >= INT16_ROWS
                for span in rows.spans
            )
            in_int16 = deep and settings.flash_attn and settings.backend == "cpu" and isa.chosen().is_x86
            return Cost(n_keys * _token_bytes(heads, settings), n_pairs * each, in_int16=in_int16)
        case ops.Convolve():
            return Cost(8 * len(rows.spans) * op.state_floats, 2 * n_rows * op.taps.size)
        case ops.DeltaRule():  # for each cell: fade it, then a product to recall, to correct and to read out
            return Cost(8 * len(rows.spans) * op.state_floats, 7 * n_rows * op.state_floats)
    return Cost()


def _matrices(op: ops.Op) -> list[Tensor]:
    match op:
        case ops.Matmul():
            return list(op.weights)
        case ops.GatedMatmul():
            return [op.gate, op.up]
        case ops.Experts():
            return [tensor for tensor in (op.gate, op.up, op.down) if tensor]
    return []


def _token_bytes(heads: ops.Heads, settings: Settings) -> float:
    return heads.n_kv * (heads.key_size * BYTES_EACH[settings.type_k] + heads.value_size * BYTES_EACH[settings.type_v])
