"""The forward pass, described once for every back end. Families differ from Llama by a few flags."""

from dataclasses import dataclass

from workbench.errors import ModelError
from workbench.graph.builder import Graph, Normed
from workbench.graph.heads import read_heads, read_rope
from workbench.graph.ops import Activation, Program, Value
from workbench.models.model import Model


@dataclass(frozen=True)
class Family:
    neox: bool = True
    qk_norm: bool = False
    v_norm: bool = False  # and then scores are not scaled down
    gemma: bool = False  # GELU, a norm after each branch, scaled embeddings, sliding windows
    hybrid: bool = False  # most layers are gated DeltaNet, and attention has a gate


ARCHITECTURES = {
    "llama": Family(neox=False),
    "phi3": Family(),
    "qwen2": Family(),
    "qwen3": Family(qk_norm=True),
    "qwen3moe": Family(qk_norm=True),
    "qwen35": Family(qk_norm=True, hybrid=True),
    "gemma3": Family(qk_norm=True, gemma=True),
    "gemma4": Family(qk_norm=True, gemma=True, v_norm=True),
}


def build_program(model: Model, n_ctx: int = 0) -> Program:
    if (family := ARCHITECTURES.get(model.architecture)) is None:
        raise ModelError(
            f"{model.path}: the architecture {model.architecture!r} can be inspected but not run; "
            f"those that run are: {', '.join(ARCHITECTURES)}"
        )
    g = Graph(model, n_ctx)
    if not g.setting("attention.causal", True):
        raise g.error("its attention is not causal, so it is an embedding model, which cannot be run")
    if any(key.startswith("prism.hadamard.") for key in model.metadata):
        raise g.error("its weights are stored rotated (prism.hadamard), which cannot be run")
    width = g.count("embedding_length")
    n_vocab = g.tensor("token_embd", None, width).shape[0]
    x = g.embed("token_embd", n_vocab, width, scale=width**0.5 if family.gemma else 1.0)
    layer_inputs = per_layer_inputs(g, x, n_vocab)
    for layer in range(g.n_layers):
        g.layer = layer
        g.residuals.append(x)
        x = feed_forward(g, mix_tokens(g, x, family), family)
        if layer_inputs:
            layer_inputs = g.select_rows(layer_inputs) if x.selected > layer_inputs.selected else layer_inputs
            x = add_layer_input(g, x, layer_inputs)
        if g.has("layer_output_scale"):
            x = g.combine(Normed(x), scale=float(g.vector("layer_output_scale", 1)[0]))
    g.layer = g.n_layers
    cap = g.real("final_logit_softcapping", 30.0 if family.v_norm else 0.0) if family.gemma else 0.0
    g.project(g.rms_norm(x, "output_norm"), "", cap or None, **{"output" if g.has("output") else "token_embd": n_vocab})
    return g.finish()


def mix_tokens(g: Graph, x: Value, family: Family) -> Value:
    normed, n_storing = g.rms_norm(x, "attn_norm"), g.n_layers - g.count("attention.shared_kv_layers", 0)
    if family.hybrid and g.setting("attention.recurrent_layers", (g.layer + 1) % g.count("full_attention_interval", 4)):
        mixed, output = delta_net(g, normed), "ssm_out"
    else:
        mixed, output = attention(g, normed, family, stores=g.layer < n_storing), "attn_output"
    if g.layer == n_storing - 1:
        x, mixed = g.select_rows(x), g.select_rows(mixed)
    return g.matmul(mixed, output, add=x, post_norm="post_attention_norm" if family.gemma else "")


def attention(g: Graph, x: Normed, family: Family, stores: bool) -> Value:
    heads = read_heads(g, sliding_window(g) if family.gemma else None)
    size, k, v = heads.key_size, None, None
    widths = {"attn_q": heads.n_query * size * (1 + family.hybrid)}
    if stores or g.has("attn_qkv"):
        widths |= {"attn_k": heads.n_kv * size, "attn_v": heads.n_kv * heads.value_size}
        if family.v_norm and g.has("attn_k") and not g.has("attn_v") and size == heads.value_size:
            del widths["attn_v"]  # the keys serve as values too
    q, *stored = g.project(x, "attn_qkv", None, **widths)
    if family.hybrid:
        q, gate = g.columns(q, 0, size, heads.n_query), g.columns(q, size, size, heads.n_query)
    if family.qk_norm:
        q = g.combine(g.rms_norm(q, "attn_q_norm", size))
    if stores:
        k = g.combine(g.rms_norm(stored[0], "attn_k_norm", size)) if family.qk_norm else stored[0]
        v = g.combine(g.rms_norm(stored[-1], None, heads.value_size)) if family.v_norm else stored[-1]
    else:
        g.ignore("attn_k", "attn_v", "attn_k_norm")
    if family.gemma and g.n_layers == 62:  # Gemma 3 27B, which no key tells apart
        size = x.x.width // heads.n_query or 1
    attended = g.attention(q, k, v, heads, read_rope(g, heads, family.neox), 1.0 if family.v_norm else size**-0.5)
    if family.hybrid and gate.width != attended.width:
        raise g.error("gated attention needs keys and values of one size")
    return g.gate(attended, gate, "sigmoid") if family.hybrid else attended


def sliding_window(g: Graph) -> int | None:
    """The pattern is a flag for each layer, or how often a layer sees everything."""
    key = "attention.sliding_window_pattern"
    if isinstance(g.model.metadata.get(f"{g.model.architecture}.{key}"), list):
        slides = g.setting(key)
    else:
        slides = (g.layer + 1) % g.count(key, 6)
    return g.count("attention.sliding_window", 0) or None if slides else None


def feed_forward(g: Graph, x: Value, family: Family) -> Value:
    activation: Activation = "gelu" if family.gemma else "silu"
    normed = g.rms_norm(x, "post_attention_norm" if family.hybrid else "ffn_norm")
    if g.has("ffn_gate_inp") and not family.gemma:
        return g.combine(Normed(g.experts(normed, normed, activation)), add=x)
    hidden = g.gated_matmul(normed, g.count("feed_forward_length"), activation)
    if not g.has("ffn_gate_inp"):
        return g.matmul(hidden, "ffn_down", add=x, post_norm="post_ffw_norm" if family.gemma else "")
    # Gemma 4 runs its experts beside a dense network.
    router_input = g.rms_norm(x, "ffn_gate_inp.scale", factor=x.width**-0.5)
    routed = g.experts(g.rms_norm(x, "pre_ffw_norm_2"), router_input, activation)
    both = g.matmul(hidden, "ffn_down", g.combine(g.rms_norm(routed, "post_ffw_norm_2")), "post_ffw_norm_1")
    return g.combine(g.rms_norm(both, "post_ffw_norm"), add=x)


def delta_net(g: Graph, x: Normed) -> Value:
    size, n_heads, n_key_heads = (g.count(f"ssm.{key}") for key in ("state_size", "time_step_rank", "group_count"))
    if size % 32:
        raise g.error(f"a DeltaNet head of {size} dimensions cannot be run; it must be a multiple of 32")
    keys, values = n_key_heads * size, n_heads * size
    mixed, gate = g.project(x, "attn_qkv_gate", attn_qkv=2 * keys + values, attn_gate=values)
    beta, alpha = g.project(x, "ssm_beta_alpha", ssm_beta=n_heads, ssm_alpha=n_heads)
    mixed = g.convolve(mixed, "ssm_conv1d")
    q, k = (
        g.with_length(g.columns(mixed, 0, keys), size, size**-0.5),
        g.with_length(g.columns(mixed, keys, keys), size, 1),
    )
    v = g.columns(mixed, 2 * keys, values)
    recalled = g.delta_rule(q, k, v, g.combine(Normed(alpha), g.vector("ssm_dt.bias", n_heads)), beta, size)
    return g.gate(g.combine(g.rms_norm(recalled, "ssm_norm", size)), gate, "silu")


def per_layer_inputs(g: Graph, x: Value, n_vocab: int) -> Value | None:
    """The small Gemma 4 models give each layer an embedding of its own. Here they are, side by side."""
    if not (size := g.count("embedding_length_per_layer_input", 0)):
        return None
    looked_up = g.embed("per_layer_token_embd", n_vocab, size * g.n_layers, scale=size**0.5)
    (projected,) = g.project(Normed(x), per_layer_model_proj=looked_up.width)
    projected = g.combine(Normed(projected), scale=x.width**-0.5)
    return g.combine(g.rms_norm(projected, "per_layer_proj_norm", size), add=looked_up, scale=0.5**0.5)


def add_layer_input(g: Graph, x: Value, layer_inputs: Value) -> Value:
    size = layer_inputs.width // g.n_layers
    (gate,) = g.project(Normed(x), inp_gate=size)
    return g.matmul(g.gate(g.columns(layer_inputs, g.layer * size, size), gate, "gelu"), "proj", x, "post_norm")
