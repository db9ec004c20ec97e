"""Flash attention over the paged cache (see `pages.py`).

A task is a few tokens of one sequence, with all the query heads that share one kv head, so each key is read once
for the lot. Keys come a block at a time. For up to 12 query rows the block's scores are computed, exponentiated
against the running maximum and multiplied into the values while they are still in the L1 cache; a new maximum
rescales what has been summed so far. The score matrix never exists.

Deep in a context, blocks that a token attends to in full are multiplied in integers (see `attention_int16.py`).

A row's result does not depend on the other rows of its task or step. Blocks, and segments of 512 keys, start at fixed
positions of the sequence; a masked key changes no sum; and int16 is chosen for each token. Each segment yields a
partial result, and the partials are merged in order. A task merges its own, unless the step has too few tasks for the
threads: then each segment is a task, and `merge` applies the same arithmetic afterwards.

With a `matrix`, one block spans all the keys and every score is written there: naive attention.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from workbench.kernels.cpu import attention_int16 as int16
from workbench.kernels.cpu import attention_tiles as tiles
from workbench.kernels.cpu.attention_tiles import NO_SCORE, PARTIAL_HEADER, ROW_MAX, ROW_SUM, STATE
from workbench.kernels.cpu.bridge import F32, I32, I64, U8, Body, compiled, traced
from workbench.kernels.cpu.isa import CHUNK, LANES, Isa
from workbench.kernels.cpu.pages import PAGE, PageFormat, n_chunks

BLOCK_PAGES = 4
TASK_ROWS = 120  # query rows that share a pass over the keys: whole tiles on every CPU
SEGMENT_PAGES = 16
INT16_KEYS = 1024  # tokens at earlier positions stay in float32
INT16_ROWS = 24  # with fewer query rows, rounding a block costs more than it saves
RUN_WORDS = 4


class Attend(NamedTuple):
    """A task is (run of tokens, split, kv head)."""

    q: F32
    out: F32
    n_kv: int
    group: int
    key_size: int
    value_size: int
    scale: float
    window: int
    cache: U8
    head_bytes: int
    runs: I32  # [run][first token, number of tokens, its sequence's offset in `pages`, whether it may use int16]
    pages: I32
    ends: I32  # a token sees the `window` keys before this one; it never falls within a run
    n_splits: I64  # 1, or at least as many as the segments of any run
    parts: F32  # [token][query head][split], each a partial result
    matrix: F32
    matrix_pages: int  # 0 for flash attention
    arrays: I64  # for `attention_arrays.py`


class Rows(NamedTuple):
    """A task's query rows, token by token. Each tile of them is [chunk][row][32], the way `add_products` reads."""

    token: int
    kv_head: int
    n_rows: int
    pages: I32
    scores: F32
    queries: F32
    sums: F32
    states: F32
    rescales: F32
    partials: F32  # one for each row, and a temporary one
    # The queries in 16 bits, and the scales of a tile's weights.
    rounded_queries: F32
    query_scales: F32
    weight_scales: F32
    token_scales: F32  # the largest of each token's `query_scales`
    uses_int16: F32  # 1 or 0 for each row, in the current block
    block: F32  # room for one, of this kv head


class Block(NamedTuple):
    """A kv head's page `i` is at `start + pages[i] * page_bytes`."""

    start: U8
    pages: I32
    page_bytes: int


def count_partial_floats(value_size: int) -> int:
    return PARTIAL_HEADER + (value_size + CHUNK - 1) // CHUNK * CHUNK


def scratch_floats(isa: Isa, group: int, key_size: int, value_size: int) -> int:
    n_rows = max(TASK_ROWS, group) + isa.tile_rows
    key_chunks = n_chunks(key_size)
    value_chunks = n_chunks(value_size)
    row_floats = CHUNK * (2 * key_chunks + value_chunks) + STATE + 4
    partial_floats = (n_rows + 1) * count_partial_floats(value_size)
    block_floats = BLOCK_PAGES * (key_chunks + value_chunks) * PAGE * CHUNK
    return n_rows * row_floats + partial_floats + LANES + isa.tile_rows * BLOCK_PAGES * PAGE + block_floats


def _write_output(partial: F32, value_size: int, out: F32) -> None:
    factor = 1 / partial[ROW_SUM] if partial[ROW_SUM] else 0.0
    for i in range(value_size):
        out[i] = partial[PARTIAL_HEADER + i] * factor


def _in_cache(a: Attend, r: Rows, block: int, end_page: int) -> Block:
    return Block(a.cache + r.kv_head * a.head_bytes, r.pages + block, a.n_kv * a.head_bytes)


def attention(isa: Isa, page_format: PageFormat, find_block: Callable[..., Block] = _in_cache) -> Body:
    (key_tile, value_tile), fetch = page_format.tiles, compiled(find_block)
    most, key_tile_bytes, chunks = isa.tile_rows, key_tile.n_bytes, compiled(n_chunks)
    score, mix = traced(isa, tiles.score, key_tile), traced(isa, tiles.mix, value_tile)
    start_row, mask = traced(isa, tiles.start_row, key_tile), traced(isa, tiles.mask)
    soften = traced(isa, tiles.soften)
    export_partial = traced(isa, tiles.export_partial, value_tile)
    merge_partial = traced(isa, tiles.merge_partial)
    partial_floats = compiled(count_partial_floats)
    write_output = compiled(_write_output)
    has_int16 = isa.is_x86 and key_tile.bits <= 16  # elsewhere integers are no faster, or too coarse
    prefetch = traced(isa, lambda v, line: line.prefetch(level=2))
    round_row = traced(isa, int16.round_row, returns="float32")
    round_keys, round_values = (traced(isa, int16.round_columns, kind, returns="float32") for kind in page_format.tiles)
    multiply = int16.multiply if has_int16 else lambda *_: None
    score_rounded, mix_rounded = (traced(isa, multiply, kind.of_keys) for kind in page_format.tiles)

    @compiled
    def place(tiled: F32, row: int, size: int) -> F32:
        return tiled + ((row - row % most) * chunks(size) + row % most) * CHUNK

    @compiled
    def start(a: Attend, run: I32, kv_head: int, scratch: F32) -> Rows:
        n_rows, queries = run[1] * a.group, scratch + most * BLOCK_PAGES * PAGE
        room = (n_rows + most - 1) // most * most
        sums = queries + room * chunks(a.key_size) * CHUNK
        rounded = sums + room * chunks(a.value_size) * CHUNK
        block = rounded + room * chunks(a.key_size) * CHUNK
        partials = block + BLOCK_PAGES * (chunks(a.key_size) + chunks(a.value_size)) * PAGE * CHUNK
        states = partials + (room + 1) * partial_floats(a.value_size)
        for row in range(n_rows):
            q = a.q + (run[0] + row // a.group) * CHUNK * chunks(a.n_kv * a.group * a.key_size)
            head, scale = q + (kv_head * a.group + row % a.group) * a.key_size, a.scale * math.log2(math.e)
            query, total = place(queries, row, a.key_size), place(sums, row, a.value_size)
            start_row(head, a.key_size, scale, query, total, chunks(a.value_size), states + row * STATE)
        rescales = states + room * STATE
        scales = rescales + LANES
        return Rows(
            token=run[0],
            kv_head=kv_head,
            n_rows=n_rows,
            pages=a.pages + run[2],
            scores=scratch,
            queries=queries,
            sums=sums,
            states=states,
            rescales=rescales,
            partials=partials,
            rounded_queries=rounded,
            query_scales=scales,
            weight_scales=scales + room,
            token_scales=scales + 2 * room,
            uses_int16=scales + 3 * room,
            block=block,
        )

    @compiled
    def attend_in_float32(
        a: Attend, r: Rows, held: Block, tile: int, block: int, block_end: int, end_page: int, n_int16_rows: int
    ) -> None:
        """For the tile's rows that do not use int16."""
        count, ends, (keys, pages, page_bytes) = min(most, r.n_rows - tile), a.ends + r.token, held
        first_end, last_end = ends[tile // a.group], ends[(tile + count - 1) // a.group]
        n_keys = min(last_end, PAGE * block_end) - PAGE * block
        if n_keys <= 0:
            return
        matrix_row = r.token * a.n_kv * a.group + r.kv_head * r.n_rows + tile
        scores = a.matrix + matrix_row * a.matrix_pages * PAGE if a.matrix_pages else r.scores
        key_chunks, n_pages = chunks(a.key_size), chunks(n_keys)
        score(count, place(r.queries, tile, a.key_size), key_chunks, keys, pages, n_pages, page_bytes, scores)
        if n_int16_rows or first_end < PAGE * (block + n_pages) or last_end - a.window > PAGE * block:
            for row in range(count):
                is_done = n_int16_rows > 0 and r.uses_int16[tile + row] != 0
                seen = 0 if is_done else ends[(tile + row) // a.group] - PAGE * block
                mask(scores + row * PAGE, count, n_pages, seen - a.window, seen)
        soften(scores, count, n_pages, r.states + tile * STATE, r.rescales)
        values, sums = keys + key_chunks * key_tile_bytes, place(r.sums, tile, a.value_size)
        ahead = min(BLOCK_PAGES, end_page - block - n_pages)
        mix(count, scores, n_keys, keys, values, pages, ahead, page_bytes, sums, chunks(a.value_size), r.rescales)

    @compiled
    def round_queries(a: Attend, r: Rows) -> None:
        for token in range(r.n_rows // a.group):
            r.token_scales[token] = 0
            for row in range(token * a.group, (token + 1) * a.group):
                query = place(r.queries, row, a.key_size)
                rounded = place(r.rounded_queries, row, a.key_size)
                r.query_scales[row] = round_row(query, chunks(a.key_size), most * CHUNK, rounded)
                r.token_scales[token] = max(r.token_scales[token], r.query_scales[row])

    @compiled
    def select_int16_rows(a: Attend, r: Rows, block: int, largest_key_scale: float) -> bool:
        """Sets `uses_int16` from each token's own position and queries. Returns whether any row uses it."""
        any_selected = False
        for token in range(r.n_rows // a.group):
            end = a.ends[r.token + token]
            # A value's scale must not depend on a masked one; and the first token's weight may dwarf its block's.
            is_unmasked = max(1, end - a.window) <= PAGE * block <= end - BLOCK_PAGES * PAGE
            is_accurate = r.token_scales[token] * largest_key_scale <= int16.COARSEST
            is_selected = end >= INT16_KEYS and is_unmasked and is_accurate
            for row in range(token * a.group, (token + 1) * a.group):
                r.uses_int16[row] = is_selected
            any_selected |= is_selected
        return any_selected

    @compiled
    def locate_rounded_values(a: Attend, r: Rows) -> F32:
        return r.block + BLOCK_PAGES * chunks(a.key_size) * (int16.TILE_WORDS + CHUNK)

    @compiled
    def round_block(a: Attend, r: Rows, held: Block, block: int) -> bool:
        """Returns whether any row uses int16 for this block."""
        if block % BLOCK_PAGES or not select_int16_rows(a, r, block, 0.0):
            return False
        keys, pages, page_bytes = held
        largest_key_scale = round_keys(keys, pages, BLOCK_PAGES, page_bytes, chunks(a.key_size), r.block)
        if not select_int16_rows(a, r, block, largest_key_scale):
            return False
        values = keys + chunks(a.key_size) * key_tile_bytes
        round_values(values, pages, BLOCK_PAGES, page_bytes, chunks(a.value_size), locate_rounded_values(a, r))
        return True

    @compiled
    def attend_in_int16(a: Attend, r: Rows, held: Block, tile: int) -> None:
        """For the tile's rows that use int16."""
        keys, pages, page_bytes = held
        count = min(most, r.n_rows - tile)
        scores = r.scores
        for page in range(BLOCK_PAGES, 2 * BLOCK_PAGES):  # each tile prefetches its fraction of the next block
            for line in range(tile * a.head_bytes // r.n_rows // 64, (tile + count) * a.head_bytes // r.n_rows // 64):
                prefetch(keys + pages[page] * page_bytes + 64 * line)
        queries = place(r.rounded_queries, tile, a.key_size)
        score_rounded(count, queries, r.query_scales + tile, chunks(a.key_size), r.block, BLOCK_PAGES, scores, 0)
        for row in range(count):
            if not r.uses_int16[tile + row]:
                mask(scores + row * PAGE, count, BLOCK_PAGES, 0, 0)
        soften(scores, count, BLOCK_PAGES, r.states + tile * STATE, r.rescales)
        for row in range(count):
            r.weight_scales[row] = round_row(scores + row * PAGE, BLOCK_PAGES, count * PAGE, scores + row * PAGE)
        values = locate_rounded_values(a, r)
        sums = place(r.sums, tile, a.value_size)
        mix_rounded(count, scores, r.weight_scales, BLOCK_PAGES, values, chunks(a.value_size), sums, r.rescales)

    @compiled
    def attend_to_segment(a: Attend, r: Rows, block: int, segment_end: int, end_page: int, allows_int16: bool) -> None:
        while block < segment_end:
            block_end = segment_end if a.matrix_pages else min(segment_end, block - block % BLOCK_PAGES + BLOCK_PAGES)
            held = fetch(a, r, block, block_end)
            is_rounded = allows_int16 and round_block(a, r, held, block)
            for tile in range(0, r.n_rows, most):
                count = min(most, r.n_rows - tile)
                n_int16_rows = 0
                for row in range(tile, tile + count if is_rounded else tile):
                    n_int16_rows += r.uses_int16[row] != 0
                if has_int16 and n_int16_rows > 0:
                    attend_in_int16(a, r, held, tile)
                if n_int16_rows < count:
                    attend_in_float32(a, r, held, tile, block, block_end, end_page, n_int16_rows)
            block = block_end

    @compiled
    def locate_part(a: Attend, token: int, head: int, split: int) -> F32:
        return a.parts + ((token * a.n_kv * a.group + head) * a.n_splits[0] + split) * partial_floats(a.value_size)

    @compiled
    def finish_segment(a: Attend, r: Rows, split: int, is_first: bool) -> None:
        """Moves each row's state into its partial result."""
        stride = partial_floats(a.value_size)
        temporary = r.partials + r.n_rows * stride
        for row in range(r.n_rows):
            partial = r.partials + row * stride
            if a.n_splits[0] > 1:
                partial = locate_part(a, r.token + row // a.group, r.kv_head * a.group + row % a.group, split)
            sums = place(r.sums, row, a.value_size)
            export_partial(r.states + row * STATE, sums, chunks(a.value_size), partial if is_first else temporary)
            if not is_first:
                merge_partial(partial, temporary, chunks(a.value_size))

    @compiled
    def write_outputs(a: Attend, r: Rows) -> None:
        token_floats = CHUNK * chunks(a.n_kv * a.group * a.value_size)
        for row in range(r.n_rows):
            head = r.kv_head * a.group + row % a.group
            out = a.out + (r.token + row // a.group) * token_floats + head * a.value_size
            write_output(r.partials + row * partial_floats(a.value_size), a.value_size, out)

    @compiled
    def run_task(a: Attend, run: I32, split: int, kv_head: int, scratch: F32) -> None:
        last_end = a.ends[run[0] + run[1] - 1]
        page = max(0, a.ends[run[0]] - a.window) // PAGE
        end_page = chunks(last_end)
        if a.n_splits[0] > 1:
            segment = page // SEGMENT_PAGES + split
            page = max(page, segment * SEGMENT_PAGES)
            end_page = min(end_page, (segment + 1) * SEGMENT_PAGES)
            if page >= end_page:  # this run has fewer segments than the step's longest
                for token in range(run[0], run[0] + run[1]):
                    for head in range(kv_head * a.group, (kv_head + 1) * a.group):
                        locate_part(a, token, head, split)[ROW_SUM] = 0
                return
        r = start(a, run, kv_head, scratch)
        allows_int16 = has_int16 and run[3] != 0 and last_end >= INT16_KEYS and not a.matrix_pages
        if allows_int16:
            round_queries(a, r)
        is_first = True
        while is_first or page < end_page:
            segment_end = end_page if a.matrix_pages else min(end_page, page - page % SEGMENT_PAGES + SEGMENT_PAGES)
            attend_to_segment(a, r, page, segment_end, end_page, allows_int16)
            finish_segment(a, r, split, is_first)
            page = segment_end
            is_first = False
        if a.n_splits[0] == 1:
            write_outputs(a, r)

    def run(a: Attend, begin: int, end: int, scratch: F32) -> None:
        n_splits = a.n_splits[0]
        for task in range(begin, end):
            run_words = a.runs + task // (n_splits * a.n_kv) * RUN_WORDS
            run_task(a, run_words, task // a.n_kv % n_splits, task % a.n_kv, scratch)

    return run


class Merge(NamedTuple):
    """A task is a token's query head."""

    parts: F32
    n_splits: I64
    n_heads: int
    value_size: int
    out: F32


def merge(isa: Isa) -> Body:
    merge_partial = traced(isa, tiles.merge_partial)
    chunks = compiled(n_chunks)
    partial_floats = compiled(count_partial_floats)
    write_output = compiled(_write_output)

    def run(a: Merge, begin: int, end: int, total: F32) -> None:
        stride = partial_floats(a.value_size)
        for task in range(begin, end):
            for i in range(stride):
                total[i] = 0
            total[ROW_MAX] = NO_SCORE
            for split in range(a.n_splits[0]):
                partial = a.parts + (task * a.n_splits[0] + split) * stride
                if partial[ROW_SUM] != 0:  # the rest of an empty partial is stale
                    merge_partial(total, partial, chunks(a.value_size))
            out = a.out + task // a.n_heads * CHUNK * chunks(a.n_heads * a.value_size) + task % a.n_heads * a.value_size
            write_output(total, a.value_size, out)

    return run
