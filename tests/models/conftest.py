import ctypes
import json
import os

import gguf
import numpy as np
import peer
import pytest
from safetensors.numpy import save_file

from workbench.models.merging import BYTE_OF


class PeerVocabulary:
    """llama.cpp's tokenizer for a file."""

    def __init__(self, path):
        self.lc = lc = peer.library()
        params = lc.llama_model_default_params()
        params.vocab_only = True
        self.model = lc.llama_model_load_from_file(os.fsencode(path), params)
        assert self.model, f"llama.cpp refuses {path}"
        self.vocab = lc.llama_model_get_vocab(self.model)
        self.n_vocab = lc.llama_vocab_n_tokens(self.vocab)

    def encode(self, text, add_special=True, parse_special=False):
        data = text.encode()
        ids = (ctypes.c_int32 * (3 * len(data) + 8))()
        return ids[: self.lc.llama_tokenize(self.vocab, data, len(data), ids, len(ids), add_special, parse_special)]

    def piece(self, token, special=False):
        buffer = ctypes.create_string_buffer(1024)
        return buffer[: self.lc.llama_token_to_piece(self.vocab, token, buffer, len(buffer), 0, special)]

    @property
    def end_ids(self):
        return {token for token in range(self.n_vocab) if self.lc.llama_vocab_is_eog(self.vocab, token)}


@pytest.fixture(scope="session")
def peer_vocabulary():
    return PeerVocabulary


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def checkpoint(tmp_path):
    """Writes a small Hugging Face Llama folder, and returns it with its config and weights."""

    def write(shards=1, edit=lambda weights: None, **changes):
        folder, rng = tmp_path / "tiny-llama", np.random.default_rng(0)
        folder.mkdir(exist_ok=True)
        config = {
            "model_type": "llama", "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 32,
            "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 320, "rms_norm_eps": 1e-5,
            "rope_theta": 500.0, "max_position_embeddings": 256, "bos_token_id": 0, "eos_token_id": [1, 7],
        } | changes  # fmt: skip
        block = {
            "input_layernorm": (64,), "post_attention_layernorm": (64,), "self_attn.q_proj": (128, 64),
            "self_attn.k_proj": (64, 64), "self_attn.v_proj": (64, 64), "self_attn.o_proj": (64, 128),
            "mlp.gate_proj": (96, 64), "mlp.up_proj": (96, 64), "mlp.down_proj": (64, 96),
        }  # fmt: skip
        shapes = {"model.embed_tokens": (320, 64), "model.norm": (64,), "lm_head": (320, 64)}
        shapes |= {f"model.layers.{i}.{name}": shape for i in range(2) for name, shape in block.items()}
        weights = {
            f"{name}.weight": rng.normal(len(shape) == 1, shape[-1] ** -0.5, shape).astype(np.float32)
            for name, shape in shapes.items()
        }
        edit(weights)
        files = {name: f"model{f'-{i % shards}' if shards > 1 else ''}.safetensors" for i, name in enumerate(weights)}
        for file in set(files.values()):
            save_file({name: weights[name] for name in weights if files[name] == file}, folder / file)
        tokenizer = {
            "added_tokens": [{"id": i, "content": text, "special": True} for i, text in enumerate(["<s>", "</s>"])],
            "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False},
            "model": {
                "type": "BPE",
                "vocab": {t: i for i, t in enumerate([*BYTE_OF, "hi"], 2)},
                "merges": [["h", "i"]],
            },
        }
        documents = {"config.json": config, "tokenizer.json": tokenizer}
        documents |= {"model.safetensors.index.json": {"weight_map": files}} if shards > 1 else {}
        for name, document in documents.items():
            (folder / name).write_text(json.dumps(document))
        return folder, config, weights

    return write


@pytest.fixture
def split():
    """Writes a model of three tensors as three parts, with the `gguf` package."""

    def write(path):
        writer = gguf.GGUFWriter(path, "llama", split_max_tensors=1)
        writer.add_name("in parts")
        for i, name in enumerate("abc"):
            writer.add_tensor(name, np.full((2, 32), i, np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return sorted(path.parent.glob(f"{path.stem}-*"))

    return write
