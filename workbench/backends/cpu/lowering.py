"""Turns each op into stages: kernel calls on buffers whose addresses never change."""

from typing import assert_never

import numpy as np
from numpy.typing import NDArray

from workbench.backends.base import MAX_SEQUENCES, Memory, Settings
from workbench.backends.cpu.attention import AttentionPlan
from workbench.backends.cpu.memory import Floats, Scratch, allocate, padded
from workbench.backends.cpu.products import Input, Product, Products, norm_arguments
from workbench.backends.cpu.team import Stage
from workbench.formats.quants import QUANTS
from workbench.graph import ops
from workbench.kernels.cpu import embed, pages, recurrent, repack, routing, rows
from workbench.kernels.cpu.isa import CHUNK, LANES, Isa
from workbench.kernels.cpu.layout import Layout
from workbench.kernels.cpu.library import Kernel


class Lowering:
    """Nothing here is touched until a step runs, so building one also tells what a context would take.

    What comes in pairs, or is keyed by a flag, is for all of a step's rows and for its selected rows.
    """

    def __init__(self, program: ops.Program, settings: Settings, isa: Isa) -> None:
        self.program, self.settings, self.isa = program, settings, isa
        self.scratch, self.page_format = Scratch(settings.n_ubatch), pages.PageFormat(settings.type_k, settings.type_v)
        self.cache = {layer: self._pages(heads) for layer, heads in program.cached_layers.items()}
        # What the back end writes before each step.
        self.n_rows, self.n_spans = (np.zeros(1, np.int64), np.zeros(1, np.int64)), np.zeros(1, np.int64)
        self.slots, self.window_slots, self.selected = allocate((3, settings.n_ubatch), np.int32)
        self.nominal_rows = tuple(allocate((2, settings.n_ubatch), np.int32))
        self.embeddings, self.n_panels = dict[ops.Embed, NDArray[np.uint8]](), np.zeros(1, np.int64)
        self.spans = allocate((MAX_SEQUENCES, 4), np.int32)
        self.rotations: dict[tuple[ops.Rope, bool], NDArray[np.complex64]] = {}
        self.plans: dict[tuple[ops.Heads, bool], AttentionPlan] = {}
        # The last value goes straight into the caller's array: this address stands for that one in the table.
        self.result_stand_in = np.broadcast_to(allocate(1), (1, padded(program.logits.width)))

        self.products, self._buffer_of = Products(isa, self.scratch), program.buffers()
        self._routers = list(map(self.products.route, self.n_rows, self.nominal_rows))
        self.stages = [self._lower(op) for op in program.ops]
        self.stages[0][:0] = self._routers

    def memory(self, n_sequences: int = 1) -> Memory:
        def page_bytes(h: ops.Heads) -> int:
            return h.n_kv * self.page_format.head_bytes(h.key_size, h.value_size)

        return Memory(
            weights=sum(packed.panels.nbytes for packed in set(self.products.matrices)),
            cache=self.settings.cache_bytes(self.program, page_bytes, n_sequences),
            scratch=self.scratch.n_bytes + sum(plan.n_bytes for plan in self.plans.values()),
        )

    def buffer(self, value: ops.Value) -> Floats:
        if value is self.program.logits:
            return self.result_stand_in
        return self.scratch.of(self._buffer_of[value], padded(value.width))

    def _lower(self, op: ops.Op) -> list[Stage]:
        buffer, value = self.buffer, ops.outputs(op)[0]
        out, n_rows, stride = buffer(value), self.n_rows[value.selected], padded(value.width)
        match op:
            case ops.Embed():
                return self._embed(op, out) if op.table.type in QUANTS else []  # NumPy widens floats well enough
            case ops.Matmul():
                finish = "add" if op.add else "cap" if op.cap else "store"
                operand = buffer(op.add) if op.add else np.array([op.cap or 0], np.float32)
                products = [Product([w], buffer(y), finish, operand) for w, y in zip(op.weights, op.outs, strict=True)]
                return self.products.stages(self._input(op.x, op.norm), products)
            case ops.GatedMatmul():
                return self.products.stages(self._input(op.x, op.norm), [Product([op.gate, op.up], out, op.activation)])
            case ops.Experts():
                nominal_rows = self.nominal_rows[value.selected]
                return self.products.experts(op, buffer(op.x), buffer(op.scores), out, n_rows, nominal_rows)
            case ops.Combine():
                return [Stage(Kernel(rows.combine, self.isa), self._combine(op, out), n_rows)]
            case ops.Gate():
                gate = rows.Gate(buffer(op.gate), buffer(op.x), stride, out)
                return [Stage(Kernel(rows.gate, self.isa, (op.activation,)), gate, n_rows)]
            case ops.Columns() | ops.SelectRows():
                return [Stage(Kernel(rows.gather, self.isa), self._gather(op, out), n_rows)]
            case ops.RopeStore():
                store = Kernel(pages.rope_store, self.isa, (self.page_format, op.rope.neox))
                return [Stage(store, self._store(op, out), n_rows)]
            case ops.Attention():
                if (op.heads, value.selected) not in self.plans:
                    sizes = self.settings.n_ubatch, self.settings.n_ctx, self.settings.flash_attn
                    self.plans[op.heads, value.selected] = AttentionPlan(self.isa, self.page_format, op.heads, *sizes)
                return self.plans[op.heads, value.selected].stages(buffer(op.q), out, self.cache[op.source], op.scale)
            case ops.Convolve():
                taps = np.pad(op.taps, [(0, 0), (0, stride - value.width)])
                states = self._states(taps[1:].size)
                convolve = recurrent.Convolve(self.spans, states, buffer(op.x), stride, taps, len(taps), out)
                return [Stage(Kernel(recurrent.convolve, self.isa), convolve, self.n_spans, stride // CHUNK)]
            case ops.DeltaRule():
                delta = recurrent.DeltaRule(
                    self.spans, self._states(op.state_floats), buffer(op.q), buffer(op.k), op.k.width, buffer(op.v),
                    stride, op.size, buffer(op.alpha), buffer(op.beta), padded(op.alpha.width), op.rates, out,
                )  # fmt: skip
                return [Stage(Kernel(recurrent.delta_rule, self.isa), delta, self.n_spans, stride // CHUNK)]
            case _:
                assert_never(op)

    def _embed(self, op: ops.Embed, out: Floats) -> list[Stage]:
        layout, n_panels = Layout.of(op.table.type), -(-self.scratch.n_tokens // LANES)
        n_blocks, row_bytes = op.out.width // layout.block_columns, op.table.row_bytes
        self.embeddings[op] = stored = self.scratch.of(op, row_bytes, np.uint8, n_panels * LANES)
        panels = self.scratch.of("panels", n_blocks * layout.block_bytes, np.uint8, n_panels)
        packing = repack.Repack(stored, row_bytes, panels, n_blocks)
        unpacking = embed.Embed(panels, op.out.width, op.scale, self.n_rows[0], out)
        return [
            Stage(Kernel(repack.repack, self.isa, (op.table.type,)), packing, self.n_panels),
            Stage(Kernel(embed.embed, self.isa, (layout,)), unpacking, self.n_panels),
        ]

    def _combine(self, op: ops.Combine, out: Floats) -> rows.Combine:
        width, stride = op.x.width, padded(op.x.width)
        bias = np.zeros(width, np.float32) if op.add is None else op.add
        add, add_stride = (self.buffer(bias), stride) if isinstance(bias, ops.Value) else (bias, 0)
        gain, epsilon = norm_arguments(op.norm, width)
        size, scale = len(op.norm.gain) if op.norm else width, np.array([op.scale], np.float32)
        return rows.Combine(self.buffer(op.x), width, stride, gain, size, epsilon, add, add_stride, scale, out)

    def _gather(self, op: ops.Columns | ops.SelectRows, out: Floats) -> rows.Gather:
        x, listed, n_groups = self.buffer(op.x), self.selected, 1
        if isinstance(op, ops.Columns):
            x, listed, n_groups = x[:, op.start :], self.scratch.in_order(self.scratch.n_tokens), op.n_groups
        size, step = op.out.width // n_groups, op.x.width // n_groups
        return rows.Gather(x, padded(op.x.width), listed, n_groups, size, step, out, padded(op.out.width))

    def _store(self, op: ops.RopeStore, out: Floats) -> pages.Store:
        h, key, n_pairs = op.heads, (op.rope, op.q.selected), len(op.rope.frequencies)
        self.rotations[key] = self.scratch.of(key, n_pairs, np.complex64)
        k, v = (self.buffer(value) if value else 0 for value in (op.k, op.v))
        return pages.Store(
            self.buffer(op.q), k, v, out, h.n_query, h.n_kv if op.k else 0, h.key_size, h.value_size,
            self.rotations[key], n_pairs, self.window_slots if h.window else self.slots, self.cache.get(op.layer, 0),
            self.page_format.head_bytes(h.key_size, h.value_size),
        )  # fmt: skip

    def _input(self, x: ops.Value, norm: ops.Norm | None) -> Input:
        route = self._routers[x.selected].args
        assert isinstance(route, routing.Route)
        return Input(self.buffer(x), x.width, norm, route, route.token_of)

    def _pages(self, heads: ops.Heads) -> NDArray[np.uint8]:
        n_pages, head_bytes = self.settings.n_pages, self.page_format.head_bytes(heads.key_size, heads.value_size)
        return allocate((n_pages, heads.n_kv, head_bytes), np.uint8, self.settings.pages_used(heads.window) / n_pages)

    def _states(self, n_floats: int) -> Floats:
        return allocate((1 + self.settings.n_states, n_floats), used=0)[1:]  # slot -1 stays zero
