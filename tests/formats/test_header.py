import struct
import tracemalloc

import gguf
import numpy as np
import pytest
from gguf import GGUFValueType as Value
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from workbench.errors import ModelError
from workbench.formats.header import read_gguf
from workbench.models.model import Model


def write_sample(path, alignment=32):
    writer, rng = gguf.GGUFWriter(path, "sample"), np.random.default_rng(0)
    writer.add_custom_alignment(alignment)
    for kind in set(Value) - {Value.STRING, Value.ARRAY}:
        value = {"U": 200, "I": -100, "F": -0.375, "B": True}[kind.name[0]]
        writer.add_key_value(f"one.{kind.name}", value, kind)
        writer.add_key_value(f"many.{kind.name}", [value, type(value)(0)], Value.ARRAY, kind)
    writer.add_string("general.name", "naïve 🦙")
    writer.add_array("texts", ["", "a b", "日本"])
    writer.add_tensor("vector", rng.normal(size=5).astype(np.float32))
    writer.add_tensor("cube", rng.normal(size=(2, 3, 7)).astype(np.float16))
    q8_0 = gguf.GGMLQuantizationType.Q8_0
    writer.add_tensor("matrix", gguf.quantize(rng.normal(size=(3, 64)).astype(np.float32), q8_0), raw_dtype=q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def text(value):
    return struct.pack("<Q", len(value)) + value


def raw(keys=(), tensors=(), version=3, data=256):
    """Keys are (name, type, bytes), and tensors (name, ggml's shape, type, offset)."""
    out = struct.pack("<4sIQQ", b"GGUF", version, len(tensors), len(keys))
    out += b"".join(text(name) + struct.pack("<I", kind) + value for name, kind, value in keys)
    for name, shape, kind, offset in tensors:
        out += text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)
    return out + bytes(-len(out) % 32 + data)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("alignment", [8, 32, 4096])
def test_agrees_with_the_gguf_package(tmp_path, alignment, version):
    path = write_sample(tmp_path / "a.gguf", alignment)
    path.write_bytes(b"GGUF" + struct.pack("<I", version) + path.read_bytes()[8:])
    (metadata, tensors, _), reader = read_gguf(path), gguf.GGUFReader(path)
    assert dict(metadata) == {key: field.contents() for key, field in reader.fields.items() if key[:5] != "GGUF."}
    assert list(tensors) == [tensor.name for tensor in reader.tensors]
    for theirs in reader.tensors:
        ours = tensors[theirs.name]
        assert (ours.type, ours.shape, ours.offset) == (theirs.tensor_type, (*theirs.shape[::-1],), theirs.data_offset)
        np.testing.assert_array_equal(ours.values(), gguf.dequantize(theirs.data, theirs.tensor_type))


def test_nested_and_empty_arrays_and_bytes_that_are_not_text(tmp_path):
    empty, pair = struct.pack("<IQ", Value.INT8, 0), struct.pack("<IQbb", Value.INT8, 2, 1, -1)
    keys = [(b"nested", Value.ARRAY, struct.pack("<IQ", Value.ARRAY, 2) + empty + pair), (b"odd", 8, text(b"\xff"))]
    (path := tmp_path / "a.gguf").write_bytes(raw(keys))
    metadata = read_gguf(path).metadata
    assert metadata["nested"] == [[], [1, -1]]
    assert metadata["odd"].encode(errors="surrogateescape") == b"\xff"


@given(st.lists(st.binary(max_size=9) | st.sampled_from([bytes(range(1, 9)), b"\xe6\x97", b"a" * 300])))
def test_any_bytes_survive_in_an_array_of_strings(tmp_path_factory, items):
    value = struct.pack("<IQ", Value.STRING, len(items)) + b"".join(map(text, items))
    (path := tmp_path_factory.mktemp("strings") / "a.gguf").write_bytes(raw([(b"k", Value.ARRAY, value)]))
    assert read_gguf(path)[0]["k"] == [item.decode(errors="surrogateescape") for item in items]


BAD = {
    "is empty": b"",
    "HTML page": b"\n<!DOCTYPE html><html>",
    "LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
    "old GGML": b"tjgg\3\0\0\0",
    "safetensors": struct.pack("<Q", 2) + b'{"a":1}',
    "not a GGUF": b"PK\3\4",
    "version 4": raw(version=4),
    "big-endian": raw(version=3 << 24),
    "claims 1,152,921,504,606,846,976 tensors": struct.pack("<4sIQQ", b"GGUF", 3, 2**60, 0),
    "claims 4,294,967,296 metadata keys": struct.pack("<4sIQQ", b"GGUF", 3, 0, 2**32),
    "needs 1,099,511,627,776 bytes": raw([(b"k", Value.STRING, struct.pack("<Q", 2**40))]),
    "needs 4,398,046,511,104 bytes": raw([(b"k", Value.ARRAY, struct.pack("<IQ", Value.FLOAT32, 2**40))]),
    "strings in k": raw([(b"k", Value.ARRAY, struct.pack("<IQ", Value.STRING, 2**40))]),
    "unknown type 99": raw([(b"k", 99, b"")]),
    "appears twice": raw([(b"k", 0, b"1"), (b"k", 0, b"2")]),
    "control characters": raw([(b"\x1b[2J", 0, b"1")]),
    "power of two": raw([(b"general.alignment", Value.UINT32, bytes(4))]),
    "a and b overlap": raw(tensors=[(b"a", [16], 0, 0), (b"b", [8], 0, 32)]),
    "a ends 32 bytes past": raw(tensors=[(b"a", [8], 0, 256)]),
    "off the alignment": raw(tensors=[(b"a", [8], 0, 4)]),
    "whole Q8_0 blocks": raw(tensors=[(b"a", [33], 8, 0)]),
    "claims the shape": raw(tensors=[(b"a", [0, 2**63], 0, 0)]),
    "5 dimensions": raw(tensors=[(b"a", [1] * 5, 0, 0)]),
    "fork of llama.cpp": raw(tensors=[(b"a", [256], 137, 0)]),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_file_gets_one_line_and_no_large_allocation(tmp_path, cause):
    (path := tmp_path / "bad.gguf").write_bytes(BAD[cause])
    tracemalloc.start()
    try:
        with pytest.raises(ModelError, match=rf"\A.*bad\.gguf: .*{cause}.*\Z"):
            read_gguf(path)
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("chunk_bytes", [0, 1, 13])
def test_header_is_loaded_in_chunks_of_any_size(tmp_path, monkeypatch, chunk_bytes):
    path = write_sample(tmp_path / "a.gguf")
    expected = dict(read_gguf(path).metadata)
    monkeypatch.setattr("workbench.formats.header.HEADER_CHUNK_BYTES", chunk_bytes)
    assert dict(read_gguf(path).metadata) == expected


def test_header_above_the_size_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr("workbench.formats.header.MAX_HEADER_BYTES", 500)
    monkeypatch.setattr("workbench.formats.header.HEADER_CHUNK_BYTES", 0)
    with pytest.raises(ModelError, match="exceeds the limit of 500 bytes"):
        read_gguf(write_sample(tmp_path / "a.gguf"))


@pytest.mark.parametrize(
    "rows",
    [slice(1, 9), slice(2, 1), slice(None, None, -2), np.array([[2, -3]]), [0], 1, np.array([True, False, True])],
)
def test_rows_are_indexed_as_in_numpy(tmp_path, rows):
    tensor = read_gguf(write_sample(tmp_path / "a.gguf")).tensors["matrix"]
    np.testing.assert_array_equal(tensor.read_rows(rows), tensor.data[rows], strict=True)
    with pytest.raises(IndexError):
        tensor.read_rows(np.array([3]))


def test_a_download_cut_anywhere_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("workbench.formats.file.TIMESTAMP_TICK_SECONDS", 0)
    path = write_sample(tmp_path / "a.gguf")
    whole, last = path.read_bytes(), read_gguf(path)[1]["matrix"]
    for length in range(4, last.offset + last.n_bytes):
        (cut := tmp_path / f"{length}.gguf").write_bytes(whole[:length])
        with pytest.raises(ModelError, match="incomplete"):
            read_gguf(cut)


PATCHES = st.binary(min_size=1, max_size=2) | st.sampled_from([bytes(8), b"\xff" * 8, b"\x09\0\0\0", b"\0\0\0\1"])


@settings(max_examples=400, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.integers(4, 1100), PATCHES), min_size=1, max_size=3))
def test_a_corrupt_file_is_refused_or_wholly_readable(tmp_path_factory, patches):
    path = write_sample(tmp_path_factory.mktemp("corrupt") / "a.gguf")
    content = bytearray(path.read_bytes())
    for at, patch in patches:
        content[at : at + len(patch)] = patch
    path.write_bytes(content)
    try:
        model = Model(path)
    except ModelError as error:
        assert str(error).isprintable() and "a.gguf" in str(error)
    else:
        assert f"{model}{model.metadata!r}".replace("\n", "").isprintable()
        assert all(tensor.data.size == tensor.n_bytes for tensor in model.weights.values())
