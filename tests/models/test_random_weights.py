import dataclasses
import math

import gguf
import numpy as np
import peer
import pytest

import workbench as wb
from workbench.models.random_weights import FILE_TYPES, SHAPES, random_blocks, write_random

SMALL = dataclasses.replace(SHAPES["1B"], width=256, ffn=256, heads=4, kv_heads=1, vocab=64, layers=8)
TYPES = {*(name.removesuffix("_M").removesuffix("_S") for name in FILE_TYPES), "MXFP4"}


@pytest.mark.parametrize("name", sorted(TYPES))
def test_blocks_have_the_mean_and_deviation_asked_for(name):
    kind = gguf.GGMLQuantizationType[name]
    values = gguf.dequantize(random_blocks(kind, (64, 1024), 0.02, np.random.default_rng(1)), kind)
    assert values.shape == (64, 1024)
    assert abs(values.mean()) < 0.001
    assert values.std() == pytest.approx(0.02, rel=0.1)


def test_the_shapes_have_the_published_parameter_counts():
    counts = {
        name: sum(math.prod(size) for tensor, size in shape.tensors().items() if tensor != "rope_freqs")
        for name, shape in SHAPES.items()
    }
    assert counts == {"1B": 1_235_814_400, "7B": 6_738_415_616, "8B": 8_030_261_248}


@pytest.mark.parametrize("file_type", FILE_TYPES[2:])
@pytest.mark.parametrize("shape", [SMALL, dataclasses.replace(SMALL, tied=False, kv_heads=4, layers=2)])
def test_the_mix_is_that_of_llama_quantize_and_llama_cpp_runs_it(tmp_path, shape, file_type):
    for name in "F16", file_type:
        write_random(shape, name, "random", tmp_path / name)
    models = wb.load(tmp_path / file_type), wb.load(peer.quantize(tmp_path / "F16", tmp_path / "peer", file_type))
    ours, theirs = ({name: tensor.type for name, tensor in model.weights.items()} for model in models)
    assert ours == theirs
    assert 0.5 < peer.logits(tmp_path / file_type, [1, 2, 3]).std() < 2


def test_a_random_model_is_cached_and_labelled(cache, monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(SHAPES, "1B", SMALL)
    path = wb.random_model("1B", "Q4_0").path
    capsys.readouterr()
    assert wb.load("random/1b:q4_0").path == path
    assert capsys.readouterr().err == ""
    assert "random" in wb.load(path.rename(tmp_path / "renamed.gguf")).name
    with pytest.raises(wb.InputError, match="another model"):
        wb.random_model("1B", "Q8_0", tmp_path / "renamed.gguf")
    with pytest.raises(wb.InputError, match="1B, 7B, 8B"):
        wb.load("random/3B")


def test_random_model_is_written_once_when_the_cache_cannot_be_created(cache, monkeypatch):
    monkeypatch.setitem(SHAPES, "1B", SMALL)
    cache.touch()
    first, second = (wb.random_model("1B", "Q4_0") for _ in range(2))
    first.check_paths()
    assert first.path == second.path
    assert first.file_type == "Q4_0"
