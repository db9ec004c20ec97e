"""A model file that changes on disk gives the original results or a ModelError."""

import os
import pickle
import shutil

import numpy as np
import pytest
import tiny

import workbench as wb

TOKENS = list(range(60, 101))


@pytest.fixture(params=["F32", "Q8_0"])
def paths(tmp_path, request):
    """Two files of the same size and header, with different weights."""
    return [tiny.llama(tmp_path / f"{seed}.gguf", request.param, seed=seed) for seed in (0, 1)]


def overwrite_and_restore_mtime(path, other_path):
    stat = path.stat()
    shutil.copyfile(other_path, path)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def get_embedding_table(path):
    """The first tensor, and the only one that an open CPU context reads again."""
    return next(iter(wb.load(path).weights.values()))


def flip_embedding_byte(path, _):
    table = get_embedding_table(path)
    with path.open("r+b") as file:
        file.seek(table.offset + table.n_bytes - 1)
        file.write(bytes([table.data[-1, -1] ^ 1]))


def get_embedding_midpoint(path):
    table = get_embedding_table(path)
    return table.offset + table.n_bytes // 2


def rename_and_restore(path, _):
    path.rename(path.with_name("moved.gguf")).rename(path)


MODIFICATIONS = {
    "cp": lambda path, other_path: shutil.copyfile(other_path, path),
    "cp with the old mtime": overwrite_and_restore_mtime,
    "one byte": flip_embedding_byte,
    "truncate to zero": lambda path, _: os.truncate(path, 0),
    "truncate to half the embeddings": lambda path, _: os.truncate(path, get_embedding_midpoint(path)),
}
REPLACEMENTS = {
    "replace by rename": lambda path, other_path: other_path.replace(path),
    "delete": lambda path, _: path.unlink(),
    "rename": lambda path, _: path.rename(path.with_name("moved.gguf")),
}
ATTRIBUTE_CHANGES = {
    "chmod": lambda path, _: path.chmod(0o400),
    "hard link": lambda path, _: path.with_name("link.gguf").hardlink_to(path),
}
TIMESTAMP_CHANGES = {
    "touch": lambda path, _: path.touch(),
    "chmod to the same mode": lambda path, _: path.chmod(path.stat().st_mode),
    "rename and restore": rename_and_restore,
    "rewrite the same bytes": lambda path, _: path.write_bytes(path.read_bytes()),
}


def parametrize_change(changes):
    return pytest.mark.parametrize("change", changes.values(), ids=changes)


@parametrize_change(MODIFICATIONS)
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_modified_file_raises_on_every_tensor_read(paths, change, backend):
    model = wb.load(paths[0])
    context = wb.Context(model, backend=backend)
    context.decode({0: [1, 2]})
    change(*paths)
    for read in (
        lambda: context.decode({0: TOKENS}),
        lambda: context.generate(TOKENS),
        lambda: wb.Context(model, backend=backend),
        lambda: model.weights["output.weight"].values(),
    ):
        with pytest.raises(wb.ModelError, match=r"0\.gguf: the file was modified after it was opened"):
            read()
    assert context.sequences == {0: 2}


@parametrize_change(MODIFICATIONS)
def test_metadata_and_tokenizer_survive_modification(tmp_path, change):
    def write_vocabulary(name, tokens):
        metadata = {"general.name": name, "tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": tokens}
        metadata |= {"tokenizer.ggml.scores": [float(ord(name))] * 4}
        return tiny.write_gguf(tmp_path / f"{name}.gguf", metadata, {name: np.zeros(8, np.float32)})

    paths = write_vocabulary("a", ["?", "^", "$", "x"]), write_vocabulary("b", ["?", "^", "$", "y"])
    model = wb.load(paths[0])
    change(*paths)
    assert model.name == "a"
    assert model.tokenizer.decode([3]) == "x"
    assert model.metadata["tokenizer.ggml.scores"] == [97.0] * 4
    assert model.tensors["name"].tolist() == ["a"]


@parametrize_change(REPLACEMENTS | ATTRIBUTE_CHANGES)
def test_unmodified_contents_give_the_original_logits(paths, change):
    expected = wb.Context(wb.load(paths[0]), backend="cpu").decode({0: TOKENS})[0]
    model = wb.load(paths[0])
    context = wb.Context(model, backend="cpu")
    change(*paths)
    np.testing.assert_array_equal(context.decode({0: TOKENS})[0], expected)
    np.testing.assert_array_equal(wb.Context(model, backend="cpu").decode({0: TOKENS})[0], expected)


@parametrize_change(TIMESTAMP_CHANGES)
def test_open_context_survives_a_timestamp_change(paths, change):
    context = wb.Context(wb.load(paths[0]), backend="cpu")
    expected = context.decode({0: TOKENS})[0]
    change(*paths)
    np.testing.assert_array_equal(context.decode({1: TOKENS})[1], expected)


@parametrize_change(ATTRIBUTE_CHANGES)
def test_attribute_change_does_not_hide_an_overwrite_from_an_open_context(paths, change):
    context = wb.Context(wb.load(paths[0]), backend="cpu")
    overwrite_and_restore_mtime(*paths)
    change(*paths)
    with pytest.raises(wb.ModelError, match="the file was modified"):
        context.decode({0: TOKENS})


@parametrize_change(MODIFICATIONS | REPLACEMENTS)
def test_model_is_not_reopened_from_a_changed_path(paths, change):
    model = wb.load(paths[0])
    pickled_before = pickle.dumps(model)
    change(*paths)
    for pickled in pickled_before, pickle.dumps(model):
        with pytest.raises(wb.ModelError, match=r"0\.gguf"):
            pickle.loads(pickled)
    with pytest.raises(wb.ModelError, match=r"0\.gguf"):
        model.check_paths()


@parametrize_change(ATTRIBUTE_CHANGES)
def test_model_is_reopened_after_an_attribute_change(paths, change):
    model = wb.load(paths[0])
    change(*paths)
    model.check_paths()
    assert pickle.loads(pickle.dumps(model)).path == paths[0]


def test_relative_path_survives_chdir(tmp_path, monkeypatch):
    for name, n_vocab in ("first", 101), ("second", 77):
        (tmp_path / name).mkdir()
        tiny.llama(tmp_path / name / "m.gguf", vocab=n_vocab)
    monkeypatch.chdir(tmp_path / "first")
    model = wb.load("m.gguf")
    monkeypatch.chdir(tmp_path / "second")
    assert model.path == tmp_path / "first" / "m.gguf"
    assert pickle.loads(pickle.dumps(model)).weights["output.weight"].shape == (101, 64)


def test_file_is_readable_without_preadv(paths, monkeypatch):
    tensor = wb.load(paths[0]).weights["output.weight"]
    expected = tensor.values()
    monkeypatch.delattr(os, "preadv", raising=False)
    np.testing.assert_array_equal(tensor.values(np.array([5, 2])), expected[[5, 2]])
