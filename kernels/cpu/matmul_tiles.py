"""The vector arithmetic of `matmul.py`, for a tile of tokens and a slab of two panels."""

from collections.abc import Callable
from itertools import product

from workbench.kernels.cpu.dot import Dot, dot_for
from workbench.kernels.cpu.isa import CHUNK, LANES
from workbench.kernels.cpu.layout import QUAD_BYTES, QUADS, Layout
from workbench.kernels.cpu.rows import activate
from workbench.kernels.cpu.vector import Emitter, Ptr, Variable, Vec

FINISHES = ("store", "add", "cap", "silu", "gelu")


def tile(
    v: Emitter, layout: Layout, pace: int, count: Vec, n_blocks: Vec, x: Ptr, sums: Ptr, n_tasks: Vec, gap_bytes: Vec,
    first: Ptr, second: Ptr, *upcoming: Ptr,
) -> None:  # fmt: skip
    """sums[task][token][panel] += the panels' rows · the token's, while `pace` bytes a chunk are fetched for later."""
    chunks, dot = layout.block_chunks, dot_for(v.isa, layout.encoding)
    multiply = _multiply_codes if layout.encoding.code_bits else _multiply_floats
    for n_tokens in v.cases(count, range(1, dot.tile_rows + 1)):
        for block in v.loop(n_blocks):
            for chunk in v.loop(chunks):
                records = x + (block * chunks + chunk) * (n_tokens * dot.record_bytes)
                for task in v.loop(n_tasks):
                    for stream, line in product(upcoming, range(0, pace, 64)):
                        (stream + task * gap_bytes + (block * chunks + chunk) * pace + line).prefetch()
                    at, totals = task * gap_bytes + block * layout.block_bytes, sums + task * (n_tokens * CHUNK)
                    for halves in in_registers(v, n_tokens):
                        blocks = {half: (first, second)[half] + at for half in halves}
                        multiply(v, layout, blocks, chunk, records, n_tokens, totals)


def in_registers(v: Emitter, n_rows: int) -> list[tuple[int, ...]]:
    """A tile's two halves: together if their sums fit in registers, otherwise in turn."""
    return [(0, 1)] if 2 * n_rows <= v.isa.accumulators else [(0,), (1,)]


def _multiply_codes(
    v: Emitter, layout: Layout, blocks: dict[int, Ptr], chunk: Vec, records: Ptr, n_tokens: int, sums: Ptr
) -> None:
    encoding, dot = layout.encoding, dot_for(v.isa, layout.encoding)
    words = [(records + token * dot.record_bytes).view("i32") for token in range(n_tokens)]
    for group in range(encoding.n_groups):
        dots = {(token, half): dot.start(words[token], group) for token in range(n_tokens) for half in blocks}
        for quad in range(group * encoding.group // 4, (group + 1) * encoding.group // 4, dot.n_quads):
            quads = range(quad, quad + dot.n_quads)
            codes = {half: [_operand(dot, layout, block, chunk, at) for at in quads] for half, block in blocks.items()}
            for token, record in enumerate(words):
                x = [record[at] for at in quads]
                for half in blocks:
                    dots[token, half] = dot.add(dots[token, half], codes[half], x, record, quad)
        factors = {half: _factors(layout, block, chunk * encoding.n_groups + group) for half, block in blocks.items()}
        for token, half in dots:
            cell, floats = sums + (2 * token + half) * LANES, words[token].view("f32")
            result = dot.add_to(cell.load(), dots[token, half], factors[half][0], words[token])
            cell.store(
                v.fma(factors[half][1], floats[encoding.sum_word(group)], result) if encoding.has_offsets else result
            )


def _codes(dot: Dot, layout: Layout, block: Ptr, chunk: Vec, quad: int) -> Vec:
    stored = (block + layout.codes_at + chunk * layout.chunk_bytes).view("i32")
    codes = layout.unpack_quad(lambda vector: (stored + vector * LANES).load(), quad)
    return dot.look_up(layout.table, codes) if layout.table else codes


def _operand(dot: Dot, layout: Layout, block: Ptr, chunk: Vec, quad: int) -> Vec:
    codes = _codes(dot, layout, block, chunk, quad)
    return codes if layout == layout.unpacked else dot.prepared(codes)


def _factors(layout: Layout, block: Ptr, group: Vec) -> list[Vec]:
    """A group's scale, and its offset if it has one."""
    factors = []
    for factor in range(layout.n_factors):
        stored = (block + layout.factor_at(factor)).view(layout.element)
        value = (stored + group * LANES if layout == layout.unpacked else stored).load()
        if layout.has_subscales:
            value *= (block + layout.subfactors_at(factor) + group * LANES).view("i8").load().to_float()
        factors.append(value * 0.5 if layout.element == "bf16" else value)  # an exponent byte stands for half of that
    return [factors[0], factors[1] - factors[0] * float(layout.recentred)] if layout.recentred else factors


def dequantized(layout: Layout, block: Ptr, chunk: Vec) -> list[Vec]:
    """Each column of a chunk, as floats."""
    encoding, columns, v = layout.encoding, [], block.v
    for group in range(encoding.n_groups):
        scale, *offset = _factors(layout, block, chunk * encoding.n_groups + group)
        base = sum((0.0 - each for each in offset), scale * -float(encoding.zero))
        for quad in range(group * encoding.group // 4, (group + 1) * encoding.group // 4):
            codes = _codes(dot_for(v.isa, encoding), layout, block, chunk, quad)
            # A byte is converted where it lies, and its scale makes up for the shift.
            columns += [v.fma((codes & 255 << at).to_float(), scale * 2.0**-at, base) for at in (0, 8, 16)]
            columns.append(v.fma((codes >> 24).to_float(), scale, base))
    return columns


def unpack_slab(v: Emitter, layout: Layout, blocks: Ptr, n_blocks: Vec, out: Ptr) -> None:
    encoding, unpacked, chunks = layout.encoding, layout.unpacked, layout.block_chunks
    dot = dot_for(v.isa, encoding)
    for block in v.loop(n_blocks):
        for chunk in v.loop(chunks):
            source, target = blocks + block * layout.block_bytes, out + (block * chunks + chunk) * unpacked.block_bytes
            for group in range(encoding.n_groups):
                for factor, value in enumerate(_factors(layout, source, chunk * encoding.n_groups + group)):
                    ((target + unpacked.factor_at(factor)).view("f32") + group * LANES).store(value)
            for quad in range(QUADS):
                (target + unpacked.codes_at + quad * QUAD_BYTES).view("i32").store(
                    _operand(dot, layout, source, chunk, quad)
                )


def _multiply_floats(
    v: Emitter, layout: Layout, blocks: dict[int, Ptr], chunk: Vec, records: Ptr, n_tokens: int, sums: Ptr
) -> None:
    cells = {(token, half): sums + (2 * token + half) * LANES for token in range(n_tokens) for half in blocks}
    totals = {key: Variable(cell.load()) for key, cell in cells.items()}
    add_products(
        v, totals, records.view("f32"), CHUNK, lambda i, half: (blocks[half].view(layout.element) + i * LANES).load()
    )
    for key, cell in cells.items():
        cell.store(totals[key].get())


def add_products(
    v: Emitter, totals: dict[tuple[int, int], Variable], rows: Ptr, count: Vec | int, vector: Callable[[Vec, int], Vec]
) -> None:
    """totals[row, half] += rows[row][i] * vector(i, half), for each i below `count`. Rows are a chunk long.

    They hold floats, or pairs of int16.
    """
    add = v.fma if rows.kind == "f32" else v.add_pair_products
    for i in v.loop(count):
        vectors = {half: vector(i, half) for half in sorted({half for _, half in totals})}
        for (row, half), total in totals.items():
            total.set(add(vectors[half], (rows + i)[row * CHUNK], total.get()))


def finish(
    v: Emitter, kind: Vec, count: Vec, sums: Ptr, units: Ptr, operand: Ptr, out: Ptr, start: Vec, stride: Vec,
    half_width: Vec,
) -> None:  # fmt: skip
    for mode in (FINISHES[index] for index in v.cases(kind, range(len(FINISHES)))):
        for token in v.loop(count):
            first, second = ((sums + token * CHUNK + half * LANES).load() * units[token] for half in (0, 1))
            # Rows are too far apart for the CPU to foresee. A fetch past the last would be a wasted page walk.
            row, ahead = start + token * stride, v.minimum(count - 1 - token, 8) * stride
            if mode in ("silu", "gelu"):
                (out + row + ahead).prefetch()
                (out + row).store(activate(v, mode, first) * second)
                continue
            for result, at in ((first, row), (second, row + half_width)):
                for rows in (out, operand) if mode == "add" else (out,):
                    (rows + at + ahead).prefetch()
                if mode == "cap":  # tanh(y) is 2 sigmoid(2y) - 1
                    result = (v.sigmoid(result * (2.0 / operand[0])) * 2.0 - 1.0) * operand[0]
                (out + at).store(result + (operand + at).load() if mode == "add" else result)
