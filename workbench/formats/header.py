"""Open a GGUF file and check its header, which is copied into memory.

`gguf.GGUFReader` makes an array for every string, which takes many seconds on a large vocabulary. Here an array of
strings is only stepped over, and decoded when somebody asks for it.
"""

import math
import mmap
import struct
from array import array
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType, dequantize
from numpy.typing import NDArray

from workbench.errors import ModelError
from workbench.formats.file import ModelFile, compute_checksums

MAX_ENTRIES = 65_536  # keys, and tensors; the largest models have a few thousand
MAX_ITEMS = 3_000_000  # strings in all arrays together; the largest vocabularies with their merges have 800,000
MAX_HEADER_BYTES = 1 << 29  # the largest vocabularies take 16 MB
HEADER_CHUNK_BYTES = 1 << 20
CHECKSUM_CHUNK_BYTES = 1 << 18
MAX_NAME_BYTES = 65_535
MAX_DIMENSIONS = 4
MAX_VALUES = 2**48  # in one tensor
MAX_NESTING = 8

_CODES = {
    "UINT8": "B", "INT8": "b", "UINT16": "H", "INT16": "h", "UINT32": "I", "INT32": "i", "UINT64": "Q", "INT64": "q",
    "FLOAT32": "f", "FLOAT64": "d", "BOOL": "?",
}  # fmt: skip
_SCALARS = {GGUFValueType[name]: struct.Struct(f"<{code}") for name, code in _CODES.items()}
_MARK = "\1\2\3\4\5\6\7\10"
_U32, _U64 = _SCALARS[GGUFValueType.UINT32], _SCALARS[GGUFValueType.UINT64]


@dataclass(frozen=True, eq=False)
class Tensor:
    """A tensor in a file or in memory. `shape` is NumPy's order, the reverse of ggml's: a matrix is (rows, columns)."""

    name: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]
    offset: int
    file: ModelFile | mmap.mmap = field(repr=False)
    row_checksums: NDArray[np.uint32] | None = field(default=None, repr=False)

    @property
    def n_bytes(self) -> int:
        return self.n_rows * self.row_bytes

    @property
    def n_rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def row_bytes(self) -> int:
        block_size, block_bytes = GGML_QUANT_SIZES[self.type]
        return self.shape[-1] // block_size * block_bytes

    @property
    def data(self) -> NDArray[np.uint8]:
        """All the stored bytes, as (n_rows, row_bytes). Each access reads the file."""
        return self.read_rows(slice(None))

    @cached_property
    def checksummed(self) -> "Tensor":
        """This tensor, read once to checksum each row. Rows read by index then stay readable until they change."""
        checksums = np.empty(self.n_rows, np.uint32)
        chunk_rows = 1 + CHECKSUM_CHUNK_BYTES // self.row_bytes
        buffer = np.empty(chunk_rows * self.row_bytes, np.uint8)
        for start in range(0, self.n_rows, chunk_rows):
            rows = slice(start, start + chunk_rows)
            checksums[rows] = compute_checksums(self.read_rows(rows, buffer))
        return replace(self, row_checksums=checksums)

    def read_rows(
        self, rows: slice | NDArray[np.integer], buffer: NDArray[np.uint8] | None = None
    ) -> NDArray[np.uint8]:
        """The stored bytes of `rows`, possibly in `buffer`. Raises ModelError if the file was modified."""
        n_rows = self.n_rows
        row_bytes = self.row_bytes
        if not isinstance(self.file, ModelFile):
            return np.frombuffer(self.file, np.uint8, self.n_bytes, self.offset).reshape(n_rows, row_bytes)[rows]
        if isinstance(rows, slice) and rows.step is None:
            selected = range(n_rows)[rows]
            stored = self.file.read(self.offset + selected.start * row_bytes, len(selected) * row_bytes, buffer)
            return stored.reshape(len(selected), row_bytes)
        # Indexing a range checks the bounds and wraps negative indices, without an array of n_rows elements.
        row_offsets = range(self.offset, self.offset + n_rows * row_bytes, row_bytes)
        indices = np.arange(n_rows)[rows] if np.asarray(rows).dtype.kind not in "iu" else np.asarray(rows)
        offsets = [row_offsets[index] for index in indices.ravel().tolist()]
        checksums = None if self.row_checksums is None else self.row_checksums[indices.ravel()].tolist()
        return self.file.read_ranges(offsets, row_bytes, buffer, checksums).reshape(*indices.shape, row_bytes)

    def values(self, rows: slice | NDArray[np.integer] | None = None) -> NDArray[np.float32]:
        """The whole tensor, or some rows of a matrix, as float32."""
        if rows is None:
            return self.values(slice(None)).reshape(self.shape)
        return np.asarray(dequantize(self.read_rows(rows), self.type), np.float32)


class Metadata(Mapping[str, Any]):
    """The file's keys and values. Arrays are lists, made on first use."""

    def __init__(self, entries: dict[str, Any]) -> None:
        self._entries = entries

    def __getitem__(self, key: str) -> Any:
        self._entries[key] = value = _resolved(self._entries[key])
        return value

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return "\n".join(f"{key}: {_brief(value)}" for key, value in self.items())


class Gguf(NamedTuple):
    metadata: Metadata
    tensors: dict[str, Tensor]
    file: ModelFile


def read_gguf(path: Path) -> Gguf:
    try:
        file = ModelFile(path)
        _check_magic(file.read(0, min(256, file.size)).tobytes())
        return Gguf(*_Parser(file).parse(), file)
    except (ModelError, OSError) as error:
        cause = getattr(error, "strerror", None) or str(error).removeprefix(f"{path}: ")
        raise ModelError(f"{path}: {cause}") from None


def printable(text: str) -> str:
    """Text from a file, with whatever could steer a terminal written as an escape."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _check_magic(start: bytes) -> None:
    if start.startswith(b"GGUF"):
        return
    if not start:
        raise ModelError("the file is empty; download it again")
    if start.startswith(b"version https://git-lfs"):
        raise ModelError("this is a Git LFS pointer, not the model; run `git lfs pull`")
    if b"<html" in start.lower() or b"<!doctype" in start.lower():
        raise ModelError("this is an HTML page, not a model; download the file itself (/resolve/, not /blob/)")
    if start[:4] in (b"lmgg", b"fmgg", b"tjgg"):
        raise ModelError("this is the old GGML format; convert the model to GGUF")
    if start[8:10] == b'{"':
        raise ModelError("this is a safetensors file, not GGUF; give its folder, which is then converted")
    raise ModelError(f"not a GGUF file: it starts with {start[:4]!r}, not b'GGUF'")


class _Parser:
    def __init__(self, file: ModelFile) -> None:
        self.file = file
        self.header = bytearray()  # the start of the file, extended as the parser advances
        self.position = 4
        self.items_left = MAX_ITEMS

    def parse(self) -> tuple[Metadata, dict[str, Tensor]]:
        version = self.number(_U32)
        if version in (2 << 24, 3 << 24):
            raise ModelError("this GGUF file is big-endian; only little-endian files can be read")
        if version not in (2, 3):
            raise ModelError(f"GGUF version {version} is unknown; versions 2 and 3 can be read")
        n_tensors, n_keys = self.count("tensors", MAX_ENTRIES), self.count("metadata keys", MAX_ENTRIES)
        entries: dict[str, Any] = {}
        for _ in range(n_keys):
            key = self.name(entries)
            entries[key] = self.value(key, self.number(_U32))
        alignment = entries.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
            raise ModelError(f"general.alignment is {_brief(_resolved(alignment))}, not a power of two")

        described: dict[str, tuple[GGMLQuantizationType, tuple[int, ...], int]] = {}
        for _ in range(n_tensors):
            name = self.name(described)
            described[name] = self.tensor(name, alignment)
        start = self.position + -self.position % alignment
        tensors = {
            name: Tensor(name, kind, shape, start + offset, self.file)
            for name, (kind, shape, offset) in described.items()
        }
        self.check_extents(sorted(tensors.values(), key=lambda tensor: (tensor.offset, tensor.n_bytes)))
        return Metadata(entries), tensors

    def advance(self, n_bytes: int) -> int:
        """Skip `n_bytes`, load them into `header`, and return their offset."""
        start = self.position
        self.position += n_bytes
        self.load_header(start, n_bytes)
        return start

    def load_header(self, start: int, n_bytes: int) -> None:
        if start + n_bytes <= len(self.header):
            return
        if start + n_bytes > self.file.size:
            raise ModelError(
                f"the header needs {n_bytes:,} bytes at offset {start:,}, but the file ends at {self.file.size:,}; "
                "the download is incomplete or corrupt"
            )
        if start + n_bytes > MAX_HEADER_BYTES:
            raise ModelError(f"the header exceeds the limit of {MAX_HEADER_BYTES:,} bytes; the file is corrupt")
        end = min(start + n_bytes + HEADER_CHUNK_BYTES, self.file.size)
        self.header += self.file.read(len(self.header), end - len(self.header)).data

    def number(self, layout: struct.Struct) -> Any:
        return layout.unpack_from(self.header, self.advance(layout.size))[0]

    def count(self, what: str, limit: int) -> int:
        count: int = self.number(_U64)
        if count > limit:
            raise ModelError(f"the header claims {count:,} {what}, over the limit of {limit:,}; the file is damaged")
        return count

    def name(self, seen: Mapping[str, object]) -> str:
        length = self.count("bytes in a name", MAX_NAME_BYTES)
        name = _text(self.header, self.advance(length), length)
        if not name.isprintable():
            raise ModelError(f"the name {name[:40]!r} holds control characters; the file is damaged")
        if name in seen:
            raise ModelError(f"the name {name[:80]!r} appears twice in the header; the file is damaged")
        return name

    def value(self, key: str, kind: int, depth: int = 0) -> Any:
        """A number, or a `partial` that makes the value: nothing large is allocated before the header is checked."""
        if kind in _SCALARS:
            return self.number(_SCALARS[GGUFValueType(kind)])
        if kind == GGUFValueType.STRING:
            length = self.number(_U64)
            return partial(_text, self.header, self.advance(length), length)
        if kind != GGUFValueType.ARRAY or depth > MAX_NESTING:
            raise ModelError(f"key {key} has a value of unknown type {kind}; the file is damaged")
        item_kind = self.number(_U32)
        if layout := _SCALARS.get(item_kind):
            count = self.number(_U64)
            return partial(_decode_numbers, self.header, layout.format, count, self.advance(count * layout.size))
        if item_kind == GGUFValueType.STRING:
            count = self.count(f"strings in {key}", self.items_left)
            self.items_left -= count
            return partial(_texts, self.header, self.skip_strings(count))
        count = self.count(f"arrays in {key}", self.items_left // 100)  # each costs as much as many strings
        self.items_left -= 100 * count
        items = [self.value(key, item_kind, depth + 1) for _ in range(count)]
        return partial(lambda: [_resolved(item) for item in items])

    def skip_strings(self, count: int) -> "array[int]":
        """Where each string starts, and the last ends."""
        header = self.header
        unpack_length = _U64.unpack_from
        end = self.position
        edges = array("Q", [end])
        while len(edges) <= count:
            self.load_header(end, _U64.size)
            with suppress(struct.error, OverflowError):  # the next length is beyond the loaded part of the header
                for _ in range(count + 1 - len(edges)):
                    end += 8 + unpack_length(header, end)[0]
                    edges.append(end)
            self.advance(end - self.position)
        return edges

    def tensor(self, name: str, alignment: int) -> tuple[GGMLQuantizationType, tuple[int, ...], int]:
        n_dimensions = self.number(_U32)
        if n_dimensions > MAX_DIMENSIONS:
            raise ModelError(f"tensor {name} claims {n_dimensions:,} dimensions; the file is damaged")
        shape = tuple(self.number(_U64) for _ in range(n_dimensions))[::-1] or (1,)
        kind, offset = self.number(_U32), self.number(_U64)
        if math.prod(size or 1 for size in shape) > MAX_VALUES:
            raise ModelError(f"tensor {name} claims the shape {shape}; the file is damaged")
        if kind not in GGML_QUANT_SIZES:
            raise ModelError(f"tensor {name} has the unknown type {kind}; it may come from a fork of llama.cpp")
        kind = GGMLQuantizationType(kind)
        if shape[-1] % GGML_QUANT_SIZES[kind][0]:
            raise ModelError(f"tensor {name} has rows of {shape[-1]:,} values, which are not whole {kind.name} blocks")
        if offset % alignment:
            raise ModelError(f"tensor {name} starts at {offset:,}, off the alignment of {alignment}")
        return kind, shape, offset

    def check_extents(self, in_file_order: list[Tensor]) -> None:
        for tensor in in_file_order:
            if (missing := tensor.offset + tensor.n_bytes - self.file.size) > 0:
                raise ModelError(
                    f"tensor {tensor.name} ends {missing:,} bytes past the end of the file; "
                    "the download is incomplete or damaged"
                )
        for tensor, following in pairwise(in_file_order):
            if tensor.offset + tensor.n_bytes > following.offset:
                raise ModelError(f"tensors {tensor.name} and {following.name} overlap; the file is damaged")


def _decode_numbers(header: bytearray, dtype: str, count: int, offset: int) -> Any:
    return np.frombuffer(header, dtype, count, offset).tolist()


def _text(header: bytearray, start: int, length: int) -> str:
    # Some vocabularies hold bytes that are not UTF-8; `surrogateescape` keeps them.
    return header[start : start + length].decode(errors="surrogateescape")


def _texts(header: bytearray, edges: "array[int]") -> list[str]:
    """Much of a tokenizer's start. With a mark written over each string's length, all are decoded in one go."""
    data = header[edges[0] : edges[-1]]
    at_each_byte = np.ndarray(max(len(data) - 7, 0), "S8", data, strides=(1,))
    at_each_byte[np.asarray(edges)[:-1] - edges[0]] = _MARK.encode()
    texts = data.decode(errors="surrogateescape").split(_MARK)[1:]
    if len(texts) == len(edges) - 1:
        return texts
    return [_text(header, start + 8, end - start - 8) for start, end in pairwise(edges)]  # some string holds the mark


def _resolved(value: Any) -> Any:
    return value() if isinstance(value, partial) else value


def _brief(value: Any) -> str:
    if isinstance(value, list) and len(value) > 4:
        return f"[{', '.join(map(_brief, value[:3]))}, … {len(value):,} items]"
    text = repr(value)
    return text if len(text) <= 70 else f"{text[:69]}…"
