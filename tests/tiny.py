"""Small random files of every architecture, with weights large enough that every part of the model matters."""

import functools

import gguf
import numpy as np

from workbench.models.random_weights import random_blocks


def write_gguf(path, metadata, tensors, architecture="llama"):
    """`tensors` maps a name to a float32 array, or to (stored bytes, type)."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in metadata.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def model(
    path, kind="F32", *, architecture="llama", width=64, ffn=96, heads=4, kv_heads=2, key_size=None, value_size=None,
    layers=2, vocab=101, tied=False, experts=0, rope_freqs=False, extra=(), metadata=(), edit=lambda tensors: None,
    block=lambda layer, shapes: shapes, seed=0, keys=(),
):  # fmt: skip
    """`kind` is a type's name, or a function from a tensor's name to one.

    `block` may change a layer's shapes (None drops one), `extra` adds shapes, and `edit` may change the tensors.
    `metadata` adds keys under the architecture's prefix, and `keys` adds any others.
    """
    rng = np.random.default_rng(seed)
    key_size = key_size or width // heads
    value_size = value_size or key_size
    shapes = {"token_embd": (vocab, width), "output_norm": (width,), "output": None if tied else (vocab, width)}
    each = {
        "attn_norm": (width,), "attn_q": (heads * key_size, width), "attn_k": (kv_heads * key_size, width),
        "attn_v": (kv_heads * value_size, width), "attn_output": (width, heads * value_size), "ffn_norm": (width,),
    }  # fmt: skip
    matrices = {"ffn_gate": (ffn, width), "ffn_up": (ffn, width), "ffn_down": (width, ffn)}
    if experts:
        matrices = {f"{name}_exps": (experts, *shape) for name, shape in matrices.items()}
        matrices["ffn_gate_inp"] = (experts, width)
    if architecture.startswith(("qwen3", "gemma")):
        each |= {"attn_q_norm": (key_size,), "attn_k_norm": (key_size,)}
    if architecture.startswith("gemma"):
        each |= {"post_attention_norm": (width,), "post_ffw_norm": (width,)}
    for layer in range(layers):
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in block(layer, each | matrices).items()}
    shapes |= dict(extra) | {"rope_freqs": (key_size // 2,) if rope_freqs else dict(extra).get("rope_freqs")}

    def tensor(name, shape):
        if len(shape) == 1:
            low, high = (1, 8) if "rope" in name else (-1, 1) if "bias" in name else (0.5, 1.5)
            return rng.uniform(*((-1, -0.02) if name.endswith("ssm_a") else (low, high)), shape).astype(np.float32)
        std, type_name = shape[-1] ** -0.5, kind(name) if callable(kind) else kind
        if type_name == "F32" or name.endswith(("gate_inp", "conv1d")):
            return rng.normal(0, std, shape).astype(np.float32)
        stored_as = gguf.GGMLQuantizationType[type_name]
        return random_blocks(stored_as, shape, std, rng).reshape(*shape[:-1], -1), stored_as

    def full_name(name):
        return name if name.endswith((".bias", ".scale", "ssm_a")) else f"{name}.weight"

    tensors = {full_name(name): tensor(name, shape) for name, shape in shapes.items() if shape}
    edit(tensors)
    settings = {
        "block_count": layers, "context_length": 4096, "embedding_length": width, "feed_forward_length": ffn,
        "attention.head_count": heads, "attention.head_count_kv": kv_heads, "attention.key_length": key_size,
        "attention.value_length": value_size, "attention.layer_norm_rms_epsilon": 1e-5, "vocab_size": vocab,
    } | ({"expert_count": experts, "expert_used_count": 2} if experts else {}) | dict(metadata)  # fmt: skip
    all_keys = {f"{architecture}.{key}": value for key, value in settings.items()} | {"tokenizer.ggml.model": "none"}
    return write_gguf(path, all_keys | dict(keys), tensors, architecture)


llama = model


def _biased(*names):
    return lambda _, shapes: shapes | {f"{name}.bias": shapes[name][:1] for name in names}


def _phi3_block(_, shapes):
    fused = {"attn_qkv": (128, 64), "ffn_up": (192, 64)}
    return shapes | dict.fromkeys(["attn_q", "attn_k", "attn_v", "ffn_gate"]) | fused


def _qwen35_block(layer, shapes):
    shapes |= {"ffn_norm": None, "post_attention_norm": (64,)}
    if layer % 2:
        return shapes | {"attn_q": (256, 64)}
    return {name: shape for name, shape in shapes.items() if name == "attn_norm" or not name.startswith("attn")} | {
        "attn_qkv": (256, 64), "attn_gate": (128, 64), "ssm_conv1d": (256, 4), "ssm_dt.bias": (4,), "ssm_a": (4,),
        "ssm_beta": (4, 64), "ssm_alpha": (4, 64), "ssm_norm": (32,), "ssm_out": (64, 128),
    }  # fmt: skip


def _gemma4_block(layer, shapes, per_layer):
    """Even layers slide, with heads of 32; odd ones have heads of 64, and one kv head that serves as values too."""
    shapes |= {"layer_output_scale": (1,)}
    if layer % 2:
        shapes |= {"attn_q": (256, 64), "attn_k": (64, 64), "attn_v": None, "attn_output": (64, 256)}
        shapes |= {"attn_q_norm": (64,), "attn_k_norm": (64,)}
    if per_layer:
        return shapes | {"inp_gate": (32, 64), "proj": (64, 32), "post_norm": (64,)}
    if layer:  # after llama.cpp's float16 GELU, a near tie between two experts could go either way
        return shapes
    norms = dict.fromkeys(["ffn_gate_inp.scale", "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"], (64,))
    experts = {"ffn_gate_up_exps": (5, 64, 64), "ffn_down_exps": (5, 64, 32), "ffn_down_exps.scale": (5,)}
    return shapes | norms | experts | {"ffn_gate_inp": (5, 64)}


def _gemma4(per_layer, metadata, extra=()):
    def soften(tensors):  # Gemma 4 does not scale its scores, so its norms do
        for name in tensors:
            if name.endswith("attn_q_norm.weight"):
                tensors[name] *= 0.2

    settings = {
        "attention.sliding_window": 24, "attention.sliding_window_pattern": [True, False] * 2,
        "attention.head_count_kv": [2, 1] * 2, "attention.key_length": 64, "attention.value_length": 64,
        "attention.key_length_swa": 32, "attention.value_length_swa": 32, "rope.dimension_count_swa": 32,
        "rope.freq_base": 1e5, "rope.freq_base_swa": 1e3, "final_logit_softcapping": 2.0,
        "embedding_length_per_layer_input": 32 * per_layer,
    }  # fmt: skip
    return {
        "architecture": "gemma4", "layers": 4, "key_size": 32, "tied": True, "metadata": settings | metadata,
        "extra": {"rope_freqs": (32,), **dict(extra)}, "block": functools.partial(_gemma4_block, per_layer=per_layer),
        "edit": soften,
    }  # fmt: skip


def _longrope(original):
    return {
        "architecture": "phi3", "block": _phi3_block, "extra": {"rope_factors_long": (6,), "rope_factors_short": (6,)},
        "metadata": {
            "rope.dimension_count": 12, "rope.scaling.original_context_length": original,
            "rope.scaling.attn_factor": 1.2, "attention.sliding_window": 16,
        },
    }  # fmt: skip


_YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 64}
_FUSED_WITH_BIAS = {"attn_qkv": (128, 64), "attn_qkv.bias": (128,)}
VARIANTS = {
    "llama": {},
    "llama-3": {"rope_freqs": True, "tied": True, "key_size": 32, "metadata": {"rope.freq_base": 5e5}},
    "llama-linear": {"metadata": {"rope.scaling.type": "linear", "rope.scaling.factor": 4.0}},
    "llama-yarn": {"metadata": _YARN},
    "llama-biases": {"block": _biased("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")},
    "mixtral": {"experts": 4},
    "phi3-short": _longrope(4096),
    "phi3-long": _longrope(64),
    "qwen2": {"architecture": "qwen2", "block": _biased("attn_q", "attn_k", "attn_v")},
    "qwen2-fused": {
        "architecture": "qwen2",
        "block": lambda _, shapes: shapes | dict.fromkeys(["attn_q", "attn_k", "attn_v"]) | _FUSED_WITH_BIAS,
    },
    "qwen3": {"architecture": "qwen3", "key_size": 32, "tied": True},
    "qwen3-yarn": {"architecture": "qwen3", "metadata": _YARN},
    "qwen3moe": {"architecture": "qwen3moe", "experts": 7, "metadata": {"expert_feed_forward_length": 96}},
    "qwen35": {
        "architecture": "qwen35", "layers": 4, "key_size": 32, "block": _qwen35_block,
        "metadata": {
            "full_attention_interval": 2, "rope.dimension_count": 16, "rope.dimension_sections": [3, 3, 2, 0],
            "ssm.conv_kernel": 4, "ssm.inner_size": 128, "ssm.state_size": 32, "ssm.time_step_rank": 4,
            "ssm.group_count": 2,
        },
    },
    "gemma3": {
        "architecture": "gemma3", "layers": 3, "key_size": 32, "tied": True,
        "metadata": {
            "attention.sliding_window": 24, "attention.sliding_window_pattern": 3, "rope.freq_base": 1e6,
            "rope.scaling.type": "linear", "rope.scaling.factor": 8.0, "final_logit_softcapping": 2.0,
        },
    },
    "gemma4": _gemma4(
        True,
        {"attention.shared_kv_layers": 2},
        {"per_layer_token_embd": (101, 128), "per_layer_model_proj": (128, 64), "per_layer_proj_norm": (32,)},
    ),
    "gemma4-experts": _gemma4(False, {"expert_count": 5, "expert_used_count": 3, "expert_feed_forward_length": 32}),
}  # fmt: skip


def variant(path, name, kind="F32"):
    return model(path, kind, **VARIANTS[name])
