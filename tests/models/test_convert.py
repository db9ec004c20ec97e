import json
import subprocess
import sys

import numpy as np
import peer
import pytest
from tokenizers import Tokenizer

import workbench as wb
from workbench.cli import main

LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3["original_max_position_embeddings"] = 64
TEXTS = ["Hello, world!  It's 2024.\n\n\tdef f(x): return x**2", "naïve 日本語 🦙", "hi hi  high"]


def checkpoint_logits(config, weights, tokens):
    """The checkpoint's own conventions, in float64: a head's first half is rotated with its second."""
    n, scaling = len(tokens), config.get("rope_scaling") or {}
    frequencies = config["rope_theta"] ** -(np.arange(16) / 16)
    blend = np.clip((64 * frequencies / (2 * np.pi) - 1) / 3, 0, 1) if scaling == LLAMA_3 else 0
    frequencies = frequencies * (blend + (1 - blend) / scaling.get("factor", 1))
    turn = np.exp(1j * np.outer(np.arange(n), frequencies))

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * weights[f"model.{name}.weight"]

    x = weights["model.embed_tokens.weight"][tokens].astype(float)
    for layer in range(2):
        w = {name.split(".")[-2][:-5]: value.T for name, value in weights.items() if f"layers.{layer}." in name}
        normed = norm(x, f"layers.{layer}.input_layernorm")
        q, k, v = ((normed @ w[name]).reshape(n, -1, 32).swapaxes(0, 1) for name in "qkv")
        q, k = ((part[..., :16] + 1j * part[..., 16:]) * turn for part in (q, k))
        scores = np.tril(np.exp((q @ k.repeat(2, 0).conj().mT).real / 32**0.5))
        x = x + (scores / scores.sum(-1, keepdims=True) @ v.repeat(2, 0)).swapaxes(0, 1).reshape(n, -1) @ w["o"]
        normed = norm(x, f"layers.{layer}.post_attention_layernorm")
        gate = normed @ w["gate"]
        x = x + (gate / (1 + np.exp(-gate)) * (normed @ w["up"])) @ w["down"]
    output = "model.embed_tokens" if config.get("tie_word_embeddings") else "lm_head"
    return norm(x, "norm") @ weights[f"{output}.weight"].T


@pytest.mark.parametrize(
    ("file_type", "changes", "tolerance"),
    [
        ("F32", {}, 0.002),
        ("F16", {"shards": 3, "tie_word_embeddings": True}, 0.004),
        ("F32", {"rope_scaling": LLAMA_3}, 0.002),
        ("F32", {"rope_scaling": {"type": "linear", "factor": 4}}, 0.002),
    ],
)
def test_llama_cpp_computes_the_checkpoints_logits(checkpoint, tmp_path, file_type, changes, tolerance):
    folder, config, weights = checkpoint(**changes)
    model, tokens = wb.convert(folder, tmp_path, file_type), np.random.default_rng(0).integers(0, 320, 48)
    expected = checkpoint_logits(config, weights, tokens)
    assert model.file_type == next(iter(model.bytes_by_type)) == file_type
    assert np.linalg.norm(peer.logits(model.path, tokens) - expected) < tolerance * np.linalg.norm(expected)
    assert model.tokenizer.end_ids == {1, 7}


@pytest.mark.parametrize("file_type", ["BF16", "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0"])
def test_the_bytes_are_those_of_llama_quantize(checkpoint, tmp_path, file_type):
    folder = checkpoint()[0]
    ours, unquantized = wb.convert(folder, tmp_path, file_type), wb.convert(folder, tmp_path, "F32")
    theirs = wb.load(peer.quantize(unquantized.path, tmp_path / "peer.gguf", file_type))
    for name, tensor in theirs.weights.items():
        np.testing.assert_array_equal(ours.weights[name].data, tensor.data, name)
    assert np.isfinite(peer.logits(ours.path, [1, 2, 3])).all()


def test_the_default_model_tokenizes_as_its_tokenizer_json_does(smollm, peer_vocabulary):
    from huggingface_hub import hf_hub_download

    model = smollm()
    published = Tokenizer.from_file(hf_hub_download(wb.DEFAULT_MODEL.partition(":")[0], "tokenizer.json")).compile()
    theirs = peer_vocabulary(model.path)
    for text in TEXTS:
        assert model.tokenizer.encode(text) == list(published.encode(text).ids) == theirs.encode(text)
    ids = model.tokenizer.chat([{"role": "user", "content": "What is the capital of France?"}])
    ids += model.tokenizer.encode("The capital of France is")
    assert model.tokenizer.piece(peer.logits(model.path, ids)[-1].argmax()) == b" Paris"


def edit_tokenizer(folder, model=(), **changes):
    spec = json.loads((path := folder / "tokenizer.json").read_text()) | changes
    spec["model"] |= model
    for token in spec["added_tokens"]:
        token |= dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    path.write_text(json.dumps({"version": "1.0"} | spec))
    return path


def test_a_sentencepiece_vocabulary(checkpoint, tmp_path, peer_vocabulary):
    folder, merges = checkpoint()[0], ["i g", "▁ h", "h i", "▁h i", "▁ hi", "▁ ▁", "ig h"]
    tokens = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁hig", "hi", "▁▁", "▁hi", "igh", "▁h", "ig"]
    template = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
        "pair": [{"Sequence": {"id": "A", "type_id": 0}}, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
    }
    steps = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    path = edit_tokenizer(
        folder, {"vocab": {token: i for i, token in enumerate(tokens)}, "merges": merges, "byte_fallback": True},
        pre_tokenizer=None, normalizer={"type": "Sequence", "normalizers": steps}, post_processor=template,
    )  # fmt: skip
    model, published = wb.convert(folder, tmp_path), Tokenizer.from_file(str(path)).compile()
    for text in TEXTS:
        assert model.tokenizer.encode(text) == list(published.encode(text).ids)
        assert model.tokenizer.encode(text) == peer_vocabulary(model.path).encode(text)


@pytest.mark.parametrize(
    ("digits", "whole", "name"),
    [("{1,3}", True, "llama-bpe"), ("{1,3}", False, "dbrx"), ("", False, "qwen2"), ("{1,2}", False, None)],
)
def test_the_pre_tokenizer_is_identified_or_refused(checkpoint, tmp_path, digits, whole, name):
    pattern = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}" + digits
    pattern += r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    steps = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False},
        {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
    ]
    folder = checkpoint()[0]
    edit_tokenizer(folder, {"ignore_merges": whole}, pre_tokenizer={"type": "Sequence", "pretokenizers": steps})
    if name:
        assert wb.convert(folder, tmp_path).metadata["tokenizer.ggml.pre"] == name
    else:
        with pytest.raises(wb.ModelError, match="pre-tokenizer"):
            wb.convert(folder, tmp_path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "qwen2"}, "this is 'qwen2'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"rope_scaling": {"type": "dynamic"}}, "'dynamic'"),
        ({"rope_scaling": {"type": "llama3"}}, "original_max_position_embeddings"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"num_hidden_layers": 3}, "no tensor for blk.2"),
        ({"intermediate_size": 128}, "config.json implies"),
        ({"vocab_size": 100}, "token ids reach"),
        ({"edit": lambda w: w.update({"model.layers.0.self_attn.q_proj.bias": np.zeros(128, "f")})}, "has no place"),
        ({"edit": lambda w: w["lm_head.weight"].put(5, np.nan)}, "lm_head.weight holds NaN"),
    ],
)
def test_a_refused_checkpoint_leaves_nothing(checkpoint, cache, changes, cause):
    with pytest.raises(wb.ModelError, match=cause):
        wb.load(checkpoint(**changes)[0])
    assert not [path for path in cache.rglob("*") if path.is_file() and path.stat().st_size]


@pytest.mark.parametrize("name", ["model-1.safetensors", "config.json", "tokenizer.json"])
def test_a_cut_or_missing_file_is_named(checkpoint, cache, name):
    path = checkpoint(shards=2)[0] / name
    for damage in lambda: path.write_bytes(path.read_bytes()[:-9]), path.unlink:
        damage()
        with pytest.raises(wb.ModelError, match=name):
            wb.load(path.parent)


def test_a_folder_is_converted_once_until_it_changes(checkpoint, cache, capsys):
    folder = checkpoint()[0]
    first = wb.load(f"{folder}:f16").path
    assert "100%" in capsys.readouterr().err
    assert wb.load(f"{folder}:F16").path == first
    assert capsys.readouterr().err == ""
    checkpoint(rope_theta=77.0)
    assert wb.load(f"{folder}:F16").metadata["llama.rope.freq_base"] == 77
    assert len(list(cache.rglob("*.gguf"))) == 1
    with pytest.raises(wb.InputError, match="llama-quantize"):
        wb.load(f"{folder}:Q4_K_M")


def test_a_killed_conversion_leaves_no_entry(checkpoint, cache):
    folder = checkpoint()[0]
    script = "import os, sys, gguf, workbench; gguf.quantize = lambda *_: os._exit(9); workbench.load(sys.argv[1])"
    assert subprocess.run([sys.executable, "-c", script, folder], capture_output=True).returncode == 9
    assert list(cache.rglob("*.partial")) and not list(cache.rglob("*.gguf"))
    assert wb.load(folder).weights["output.weight"].values().any()
    assert not list(cache.rglob("*.partial"))


def test_the_command_overwrites_only_when_told(checkpoint, tmp_path, capsys):
    (target := tmp_path / "out.gguf").write_text("precious")
    command = ["convert", str(checkpoint()[0]), "-o", str(target), "--outtype", "q4_0"]
    assert main(command) == 1
    assert target.read_text() == "precious"
    assert main([*command, "--replace"]) == 0
    assert capsys.readouterr().out == f"{target}\n"
    assert wb.load(target).file_type == "Q4_0"
