"""`attention.py` on plain arrays. A task lays out each block of keys and values as pages just before it needs them."""

from workbench.kernels.cpu.attention import BLOCK_PAGES, Attend, Block, Rows, attention
from workbench.kernels.cpu.bridge import Body, compiled, traced
from workbench.kernels.cpu.isa import CHUNK, Isa
from workbench.kernels.cpu.pages import PAGE, PageFormat, Tile, n_chunks
from workbench.kernels.cpu.vector import Emitter, Ptr, Vec

FORMAT = PageFormat("f32", "f32")
# The words of `Attend.arrays`. KEYS and VALUES each begin an offset from `cache` and the first three strides, in bytes.
N_QUERIES, N_KEYS, KEYS, VALUES = 0, 1, 2, 6
SQUARE = 8  # keys are transposed this many at a time


def attention_on_arrays(isa: Isa, element: str) -> Body:
    """The arrays are [item][key][head][dimension], with whole chunks of adjacent dimensions."""
    lay_out_keys, lay_out_values = (traced(isa, _lay_out, tile, element) for tile in FORMAT.tiles)
    as_bytes, chunks = traced(isa, lambda v, p: p, returns="U8"), compiled(n_chunks)

    def fetch(a: Attend, r: Rows, block: int, end_page: int) -> Block:
        item, k, v = r.token // a.arrays[N_QUERIES], a.arrays + KEYS, a.arrays + VALUES
        keys, values = k[0] + item * k[1] + r.kv_head * k[3], v[0] + item * v[1] + r.kv_head * v[3]
        key_chunks, value_chunks = chunks(a.key_size), chunks(a.value_size)
        for page in range(min(BLOCK_PAGES, end_page - block)):
            first, tiles = (block + page) * PAGE, r.block + page * a.head_bytes // 4
            last = a.arrays[N_KEYS] - 1 - first
            lay_out_keys(a.cache + keys + first * k[2], k[2], last, key_chunks, tiles)
            lay_out_values(a.cache + values + first * v[2], v[2], last, value_chunks, tiles + key_chunks * PAGE * CHUNK)
        return Block(as_bytes(r.block), a.pages, a.head_bytes)

    return attention(isa, FORMAT, fetch)


def _lay_out(v: Emitter, kind: Tile, element: str, rows: Ptr, stride: Vec, last: Vec, count: Vec, tiles: Ptr) -> None:
    """`count` tiles of a page. The `last` row stands in for those past it, which are masked."""
    for square in v.loop(PAGE // SQUARE):
        sources = [rows + v.minimum(square * SQUARE + row, last) * stride for row in range(SQUARE)]
        for chunk in v.loop(count):
            tile, parts = tiles + chunk * (PAGE * CHUNK), [row.view(element) + chunk * CHUNK for row in sources]
            for part in parts:  # rows are too far apart for the CPU to foresee
                for line in range(0, CHUNK, 16 if element == "f32" else CHUNK):
                    ((part + line).view("u8") + stride * (2 * SQUARE)).prefetch()
            for at in range(0, CHUNK, SQUARE):
                lines = [(part + at).load(SQUARE) for part in parts]
                corner = at * PAGE + square * SQUARE if kind.of_keys else square * (SQUARE * CHUNK) + at
                for index, vector in enumerate(_transposed(lines) if kind.of_keys else lines):
                    (tile + corner + index * CHUNK).store(vector)


def _transposed(rows: list[Vec]) -> list[Vec]:
    """Swaps the off-diagonal corners of ever larger squares."""
    for gap in (1, 2, 4):
        low = [lane + SQUARE - gap if lane & gap else lane for lane in range(SQUARE)]
        high = [lane + gap for lane in low]
        rows = [rows[at & ~gap].pick(high if at & gap else low, rows[at | gap]) for at in range(SQUARE)]
    return rows
