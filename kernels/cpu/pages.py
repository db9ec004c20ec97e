"""How keys and values lie in the cache, and the kernel that rotates them and puts them there.

A layer is [page][kv head][the keys' tiles, the values' tiles]. A tile is 32 tokens by 32 dimensions. Keys are
[dimension][token] and values [token][dimension], so both products of attention run along 32 lanes and never sum
across them. A quantized tile is followed by a float16 scale for each token, and its 32 dimensions are rotated, so
that one large key dimension does not take all the precision. Queries get the same rotation, which keeps the scores.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench.formats.quants import HADAMARD
from workbench.kernels.cpu.bridge import F32, I32, U8, Body, compiled, traced
from workbench.kernels.cpu.isa import CHUNK, LANES, Isa
from workbench.kernels.cpu.vector import Emitter, Ptr, Vec

PAGE = CHUNK


@dataclass(frozen=True)
class Tile:
    type: str
    of_keys: bool

    @property
    def bits(self) -> int:
        return {"f32": 32, "f16": 16, "q8_0": 8, "q4_0": 4}[self.type]

    @property
    def code_bytes(self) -> int:
        return PAGE * CHUNK * self.bits // 8

    @property
    def n_bytes(self) -> int:
        return self.code_bytes + (2 * PAGE if self.bits < 16 else 0)

    def vector(self, tile: Ptr, line: Vec, half: int) -> Vec:
        """Half of a line: of one dimension's keys, or of one token's value. Codes are not scaled yet."""
        if self.bits >= 16:
            return (tile.view(self.type) + line * CHUNK + half * LANES).load()
        if self.bits == 8:
            codes = (tile.view("i8") + line * CHUNK + half * LANES).load()
        elif self.of_keys:  # a byte holds dimensions d and d + 16 of one token
            codes = ((tile + line % LANES * CHUNK + half * LANES).load() >> (line // LANES * 4).to_i32() & 15) - 8
        else:
            codes = ((tile + line * LANES).load() >> 4 * half & 15) - 8
        return codes.to_float()

    def scaled_vector(self, tile: Ptr, line: Vec, half: int) -> Vec:
        codes, scales = self.vector(tile, line, half), (tile + self.code_bytes).view("f16")
        return codes if self.bits >= 16 else codes * ((scales + half * LANES).load() if self.of_keys else scales[line])

    def rotated(self, v: Emitter, x: Vec) -> Vec:
        """x @ HADAMARD if the tile is quantized, as five rounds of sums and differences."""
        if self.bits >= 16:
            return x
        for gap in (1, 2, 4, 8, 16):
            signs = v.constant([-1 if lane & gap else 1 for lane in range(CHUNK)])
            x = v.fma(x, signs, x.pick(lane ^ gap for lane in range(CHUNK)))
        return x * float(CHUNK**-0.5)

    def put(self, v: Emitter, tile: Ptr, slot: Vec, x: Vec) -> None:
        """One token's 32 dimensions."""
        x = self.rotated(v, x)
        if self.bits == 8:
            largest = x.size_bits().reduce(v.maximum).view("f32")
            x, scale = (x * (127.0 / v.maximum(largest, 1e-30))).rounded(), largest * (1 / 127)
        elif self.bits == 4:  # the value furthest from zero gets the code -8, whatever its sign
            high, low = x.reduce(v.maximum), x.reduce(v.minimum)
            scale = v.where(high + low > 0.0, high, low) * -0.125
            x = v.minimum((x * v.where(scale * scale > 0.0, 1.0 / scale, 0.0)).rounded() + 8, 15)
            x = x.pick(range(LANES)) | x.pick(range(LANES, CHUNK)) << 4
        if self.bits < 16:
            (tile + self.code_bytes).view("f16")[slot] = scale
        elements = tile.view(self.type if self.bits >= 16 else "u8")
        (elements + slot).store(x, stride=PAGE) if self.of_keys else (elements + slot * x.lanes).store(x)

    def read(self, tiles: NDArray[np.uint8]) -> NDArray[np.float32]:
        """[..., byte] as [..., token, dimension]."""
        codes = tiles[..., : self.code_bytes].view({32: np.float32, 16: np.float16, 8: np.int8, 4: np.uint8}[self.bits])
        shape = tiles.shape[:-1]
        lines = codes.reshape(*shape, -1, PAGE).mT if self.of_keys else codes.reshape(*shape, PAGE, -1)
        if self.bits == 4:
            lines = np.concatenate([lines & 15, lines >> 4], axis=-1).view(np.int8) - 8
        if self.bits >= 16:
            return lines.astype(np.float32)
        return np.asarray(lines @ HADAMARD * tiles[..., self.code_bytes :].view(np.float16)[..., None], np.float32)

    def filled(self, values: NDArray[np.float16]) -> NDArray[np.uint8]:
        """A tile of numbers about as large as these, which are about 1."""
        scales = np.full((self.n_bytes - self.code_bytes) // 2, 4 / 2**self.bits, np.float16)
        return np.concatenate([np.resize(values.view(np.uint8), self.code_bytes), scales.view(np.uint8)])


@dataclass(frozen=True)
class PageFormat:
    type_k: str
    type_v: str

    @property
    def tiles(self) -> tuple[Tile, Tile]:
        return Tile(self.type_k, of_keys=True), Tile(self.type_v, of_keys=False)

    def head_bytes(self, key_size: int, value_size: int) -> int:
        return sum(tile.n_bytes * n_chunks(size) for tile, size in zip(self.tiles, (key_size, value_size), strict=True))

    def read(self, pages: NDArray[np.uint8], *sizes: int) -> list[NDArray[np.float32]]:
        """[page][kv head][byte] as keys and values, each [page][token][kv head][dimension]."""
        halves, results = np.split(pages, [self.tiles[0].n_bytes * n_chunks(sizes[0])], axis=2), []
        for tile, half, size in zip(self.tiles, halves, sizes, strict=True):
            chunks = tile.read(half.reshape(*pages.shape[:2], -1, tile.n_bytes)).transpose(0, 3, 1, 2, 4)
            results.append(chunks.reshape(*chunks.shape[:3], -1)[..., :size])
        return results

    def filled(self, values: NDArray[np.float16], *sizes: int) -> NDArray[np.uint8]:
        """The bytes of one head's page."""
        pairs = zip(self.tiles, sizes, strict=True)
        return np.concatenate([np.tile(tile.filled(values), n_chunks(size)) for tile, size in pairs])


def n_chunks(size: int) -> int:
    return (size + CHUNK - 1) // CHUNK


class Store(NamedTuple):
    """A task is a token."""

    q: F32
    k: F32
    v: F32
    rotated_q: F32
    n_query: int
    n_kv: int  # 0 if the layer stores nothing
    key_size: int
    value_size: int
    rotations: F32  # [token][pair][cos, sin]
    n_pairs: int
    slots: I32
    cache: U8
    head_bytes: int


def rope_store(isa: Isa, page_format: PageFormat, neox: bool) -> Body:
    def put(v: Emitter, kind: Tile, head: Ptr, size: Vec, tiles: Ptr, slot: Vec) -> None:
        for chunk in v.loop((size + CHUNK - 1) // CHUNK):
            kind.put(v, tiles + chunk * kind.n_bytes, slot, (head + chunk * CHUNK).load_first(size - chunk * CHUNK))

    put_key, put_value = (traced(isa, put, kind) for kind in page_format.tiles)
    key_tile_bytes, chunks = page_format.tiles[0].n_bytes, compiled(n_chunks)

    @compiled
    def rotate(a: Store, token: int, head: F32, out: F32) -> None:
        turn = a.rotations + token * 2 * a.n_pairs
        for pair in range(a.n_pairs):
            first, second = (pair, pair + a.n_pairs) if neox else (2 * pair, 2 * pair + 1)
            x, y, cos, sin = head[first], head[second], turn[2 * pair], turn[2 * pair + 1]
            out[first], out[second] = x * cos - y * sin, x * sin + y * cos
        for i in range(2 * a.n_pairs, a.key_size):
            out[i] = head[i]

    def run(a: Store, begin: int, end: int, key: F32) -> None:
        q_stride, k_stride = CHUNK * chunks(a.n_query * a.key_size), CHUNK * chunks(a.n_kv * a.key_size)
        v_stride = CHUNK * chunks(a.n_kv * a.value_size)
        for token in range(begin, end):
            for head in range(a.n_query):
                at = token * q_stride + head * a.key_size
                rotate(a, token, a.q + at, a.rotated_q + at)
            page, slot = divmod(a.slots[token], PAGE)
            for head in range(a.n_kv):
                tiles = a.cache + (page * a.n_kv + head) * a.head_bytes
                rotate(a, token, a.k + token * k_stride + head * a.key_size, key)
                put_key(key, a.key_size, tiles, slot)
                value = a.v + token * v_stride + head * a.value_size
                put_value(value, a.value_size, tiles + chunks(a.key_size) * key_tile_bytes, slot)

    return run
