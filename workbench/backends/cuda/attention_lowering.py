"""The RopeStore and Attention ops as kernel launches, for steps of one shape."""

from workbench.backends.base import PAGE
from workbench.backends.cuda.attention import LOG2_E, Work, head_bytes, keys_behind
from workbench.backends.cuda.compiler import HEADS
from workbench.backends.cuda.device import GpuArray, Launch, ceil_div
from workbench.backends.cuda.memory import GpuMemory
from workbench.backends.cuda.sm90.attention import PrefillProblem, TensorView
from workbench.backends.cuda.steps import Shape, Spans
from workbench.graph import ops


class AttentionLowering:
    def __init__(self, memory: GpuMemory, shape: Shape, step: dict[object, GpuArray], pages: GpuArray) -> None:
        self.memory, self.scratch, self.cache = memory, memory.scratch, memory.cache
        self.bounds, self.step, self.pages = dict(shape.bounds), step, pages

    def lower_rope_store(self, op: ops.RopeStore, n_rows: int) -> Launch:
        heads, cache, buffer = op.heads, self.cache, self.memory.buffer
        # A layer that stores nothing still needs the format of the cache that it will read.
        layer = op.layer if op.k else next(layer for layer, page in cache.pages.items() if page.heads == heads)
        arguments = (
            *map(buffer, (op.q, op.k, op.v)),
            heads.n_query,
            heads.n_kv,
            heads.key_size,
            heads.value_size,
            self.step["positions", op.q.selected],
            self._get_rope(op),
            buffer(op.out),
            self.scratch.get("queries"),
            self.step["slots", bool(heads.window)] if op.k else None,
            *cache.pages[layer].halves(cache.arrays[layer]),
        )
        # A warp for each head, unless the rows alone fill the GPU.
        head_count = heads.n_query + 2 * heads.n_kv * bool(op.k)
        head_blocks = min(ceil_div(head_count, 8), ceil_div(12 * self.memory.device.n_multiprocessors, n_rows))
        return Launch(HEADS, "rope_store", (n_rows, head_blocks), 256, arguments, 8 * len(op.rope.frequencies))

    def lower_attention(self, op: ops.Attention, n_rows: int) -> list[Launch]:
        """With a quantized cache, it relies on the RopeStore just before it for its queries."""
        page, buffer = self.cache.pages[op.source], self.memory.buffer
        q, out = (self.scratch["queries"], self.scratch["found"]) if page.quantized else map(buffer, (op.q, op.out))
        launches = [launch for name in self._list_spans(op) for launch in self._attend(op, name, n_rows, q, out)]
        if page.quantized:
            values = page.halves(self.cache.arrays[op.source])[1]
            arguments = (out, values, op.heads.value_size, buffer(op.out))
            launches.append(Launch(HEADS, "restore_heads", (n_rows, op.heads.n_query), 32, arguments))
        return launches

    def lower_fused(self, rope_store: ops.Op, op: ops.Op) -> list[Launch]:
        """Both ops in the decode kernel, if they are a RopeStore and its Attention and that kernel can run them."""
        if not (isinstance(rope_store, ops.RopeStore) and isinstance(op, ops.Attention) and op.q is rope_store.out):
            return []
        if rope_store.k and (rope_store.k.selected != op.q.selected or op.source != rope_store.layer):
            return []
        names = self._list_spans(op)
        if len(names) != 1 or not (work := self._get_work(op, names[0])) or not work.uses_decode_kernel:
            return []
        buffer = self.memory.buffer
        projections = (*map(buffer, (rope_store.q, rope_store.k, rope_store.v)), *self._get_rope(rope_store))
        return self._run_work(op, names[0], work, None, buffer(op.out), projections)

    def _list_spans(self, op: ops.Attention) -> list[Spans]:
        names = (Spans(op.q.selected, bool(op.heads.window), decoding) for decoding in (True, False))
        return [name for name in names if name in self.bounds]

    def _get_rope(self, op: ops.RopeStore) -> tuple[object, ...]:
        return self.memory.vectors[op.rope], len(op.rope.frequencies), op.rope.neox, float(op.rope.magnitude)

    def _get_work(self, op: ops.Attention, name: Spans) -> Work | None:
        """None if no tensor-core kernel applies."""
        heads, (n_spans, n_queries, n_keys) = op.heads, self.bounds[name]
        if not (tiling := self.memory.settings.flash_attn and self.cache.pages[op.source].tiling(name.decoding)):
            return None
        n_visible = min(n_keys, (heads.window or n_keys) + n_queries)
        return Work(tiling, n_spans, n_queries, n_visible, heads.n_kv, heads.group)

    def _attend(self, op: ops.Attention, name: Spans, n_rows: int, q: GpuArray, out: GpuArray) -> list[Launch]:
        heads, page, device = op.heads, self.cache.pages[op.source], self.memory.device
        spans, window_left, scale = self.step[name], keys_behind(heads.window), op.scale * LOG2_E
        if not (work := self._get_work(op, name)):
            n_spans, n_queries, _ = self.bounds[name]
            halves = page.halves(self.cache.arrays[op.source])
            arguments = (spans, self.pages, q, *halves, heads.group, window_left, scale, out)
            grid = (n_queries, heads.n_query, n_spans)
            return [Launch(HEADS, "attend_plainly", grid, 256, arguments, 2048 + 4 * page.sizes[1])]
        sizes = (work.n_sequences, work.n_queries, work.n_keys, heads.n_query, heads.group, heads.key_size)
        problem = PrefillProblem(*sizes, scale, window_left, window_right=0)
        if name.decoding or page.quantized or not problem.prefers_sm90(device):
            return self._run_work(op, name, work, q, out)
        views = self._get_paged_views(op, n_rows)
        return [problem.build_launch(device, views, out, self.memory.tile_counter, spans=spans, pages=self.pages)]

    def _run_work(
        self,
        op: ops.Attention,
        name: Spans,
        work: Work,
        q: GpuArray,
        out: GpuArray,
        projections: tuple[object, ...] = (),
    ) -> list[Launch]:
        halves = self.cache.pages[op.source].halves(self.cache.arrays[op.source])
        k, v = ((array, page_bytes // 2, size, head_bytes(bits, size) // 2) for array, page_bytes, bits, size in halves)
        return work.launches(
            self.memory.device,
            [(q, 0, op.heads.n_query * work.tiling.size, work.tiling.size), k, v],
            out,
            self.scratch["partials"],
            scale=op.scale,
            window=op.heads.window,
            spans=self.step[name],
            pages=self.pages,
            projections=projections,
        )

    def _get_paged_views(self, op: ops.Attention, n_rows: int) -> list[TensorView]:
        """Q, and K and V of an f16 KV cache."""
        heads, pages, row_bytes = op.heads, self.cache.arrays[op.source], 2 * op.heads.key_size
        q_shape = (1, n_rows, heads.n_query, heads.key_size)
        views = [TensorView(self.memory.buffer(op.q), q_shape, (0, heads.n_query * row_bytes, row_bytes))]
        for array, page_bytes, _, _ in self.cache.pages[op.source].halves(pages):
            shape = (len(pages), PAGE, heads.n_kv, heads.key_size)
            views.append(TensorView(array, shape, (page_bytes, row_bytes, PAGE * row_bytes)))
        return views
