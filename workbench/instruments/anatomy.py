"""What each layer of any model stores and reads, from the header alone. No architecture has to be runnable."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from workbench.errors import ModelError
from workbench.formats.header import Tensor, printable
from workbench.models.model import Model

# What llama.cpp knows and the files do not say: every nth layer sees all tokens, the last of n or (below 0) the first.
FULL_LAYER_EVERY = {
    "gemma2": 2, "gpt-oss": 2, "gemma3n": 5, "gemma3": 6, "gemma-embedding": 6, "plamo3": 8, "cohere2": 4, "olmo2": 4,
    "exaone4": 4, "exaone-moe": 4, "llama4": 4, "afmoe": 4, "mellum": 4, "smallthinker": -4, "cohere2moe": -4,
    "laguna": -4,
}  # fmt: skip
UNSTATED_WINDOW = {"gemma2": 4096, "llama4": 8192}
_RECURRENT = re.compile(r"ssm_|shortconv|time_mix")
_KNOWN = re.compile(
    r"attn_(?!compress)|ffn_|post_|exp_probs_b|ssm_|shortconv|(time|channel)_mix|layer_out|altup|laurel|inp_gate|proj"
    r"|rope_f|nextn"
)
_LOOKED_UP = re.compile(r"(per_layer_)?token_embd\.|position_embd|token_types")


@dataclass(frozen=True)
class Layer:
    weight_bytes: int
    read_bytes: float  # for one token, which visits only some experts
    n_products: float  # likewise
    key_width: int = 0  # numbers cached for each token
    value_width: int = 0
    window: int = 0  # 0: it sees every token
    owns_cache: bool = True  # or else it reads an earlier layer's
    state_floats: int = 0  # for each sequence, however long
    n_heads: int = 0
    hidden_width: int = 0


class Anatomy:
    """`blocks`, then the `output` matrix. `lookup_bytes` are embeddings, of which a token reads only a row."""

    def __init__(self, model: Model) -> None:
        self.model, self.notes = model, list[str]()
        by_layer: defaultdict[int, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in model.weights.items():
            inside = re.fullmatch(r"blk\.(\d{1,5})\.(.*)", name)
            by_layer[int(inside[1]) if inside else -1][inside[2] if inside else name] = tensor
        outer, self.width = by_layer.pop(-1, {}), self.count("embedding_length")
        # Layers that only draft tokens for speculation are not loaded.
        self.n_layers = self.count("block_count") - self.count("nextn_predict_layers")
        if not 0 < self.n_layers <= len(by_layer) or not self.width:
            raise ModelError(
                f"{model.path}: no memory can be planned: it lacks the numbered layers of a language model"
            )
        self.blocks = [self._block(number, by_layer[number]) for number in range(self.n_layers)]
        self.lookup_bytes = sum(tensor.n_bytes for name, tensor in outer.items() if _LOOKED_UP.match(name))
        embeddings = outer.get("token_embd.weight")
        tied = [embeddings] if embeddings and "output.weight" not in outer else []
        self.tied_bytes = sum(tensor.n_bytes for tensor in tied)
        self.output = Layer(*self._weights([t for name, t in outer.items() if not _LOOKED_UP.match(name)] + tied))
        self.n_vocab = embeddings.shape[0] if embeddings else 0

        strange = {name.split(".")[0] for tensors in by_layer.values() for name in tensors if not _KNOWN.match(name)}
        if strange:
            names = printable(", ".join(sorted(strange)[:4]))[:200]
            self.notes.append(f"Layers with {names} are of an unknown type: any cache of their own is not counted.")
        if self.count("attention.sliding_window") and not any(block.window for block in self.blocks):
            self.notes.append("The file states a sliding window, but not for which layers, so all are counted as full.")

    def count(self, key: str, layer: int = 0) -> int:
        """A whole number of the metadata, which may be given for each layer; 0 if it is absent."""
        value = self._stated(key)
        if isinstance(value, list):
            value = value[layer] if layer < len(value) else 0
        if not isinstance(value, int | None) or (value or 0) < 0:
            raise ModelError(f"{self.model.path}: {key} must be a whole number, not {value!r:.40}")
        return int(value or 0)

    def _stated(self, key: str) -> Any:
        return self.model.metadata.get(f"{self.model.architecture}.{key}")

    def _weights(self, tensors: list[Tensor]) -> tuple[int, float, float]:
        used = min(1, self.count("expert_used_count") / max(1, self.count("expert_count")) or 1)
        shares = [(tensor, used if "_exps" in tensor.name else 1) for tensor in tensors]
        return (
            sum(tensor.n_bytes for tensor in tensors),
            sum(share * tensor.n_bytes for tensor, share in shares),
            sum(share * math.prod(tensor.shape) for tensor, share in shares),
        )

    def _block(self, number: int, tensors: dict[str, Tensor]) -> Layer:
        n_heads, window = self.count("attention.head_count", number), self._window(number)
        grouped = self._stated("attention.head_count_kv") is not None
        n_kv = self.count("attention.head_count_kv", number) if grouped else n_heads
        if "attn_output.weight" not in tensors or self._stated("attention.causal") is False:
            n_kv = 0
        key, value = (
            (self.count(f"attention.{side}_length_swa") if window else 0)
            or self.count(f"attention.{side}_length")
            or self.width // max(1, n_heads)
            for side in ("key", "value")
        )
        if self.count("attention.key_length_mla"):  # latent attention: the values are part of the keys
            value = 0
        n_owners = self.n_layers - self.count("attention.shared_kv_layers")
        state = self._state_floats(n_heads) if any(map(_RECURRENT.match, tensors)) else 0
        experts_width = self.count("expert_used_count") * self.count("expert_feed_forward_length", number)
        hidden = max(self.count("feed_forward_length", number), experts_width)
        weights = self._weights(list(tensors.values()))
        return Layer(*weights, n_kv * key, n_kv * value, window, number < n_owners, state, n_heads, hidden)

    def _window(self, number: int) -> int:
        architecture, key = self.model.architecture, "attention.sliding_window"
        window = UNSTATED_WINDOW.get(architecture, 0) if self._stated(key) is None else self.count(key)
        if isinstance(self._stated(f"{key}_pattern"), list):
            return window * bool(self.count(f"{key}_pattern", number))
        usual = FULL_LAYER_EVERY.get(architecture, 1)
        period = self.count(f"{key}_pattern") or abs(usual)
        return window * bool((number + (usual > 0)) % period)

    def _state_floats(self, n_heads: int) -> int:
        """The convolution's history and the state proper, for RWKV, LFM2, Kimi's delta attention and Mamba's kin."""
        history = max(0, self.count("ssm.conv_kernel") - 1)
        if size := self.count("wkv.head_size"):
            return ((self.count("token_shift_count") or 2) + size) * self.width
        if size := self.count("shortconv.l_cache"):
            return (size - 1) * self.width
        if size := self.count("kda.head_dim"):
            return (3 * history + size) * n_heads * size
        inner, size = self.count("ssm.inner_size"), self.count("ssm.state_size")
        note = "Its recurrent layers are of an unknown type; their state is not counted."
        if not inner * size and note not in self.notes:
            self.notes.append(note)
        return history * (inner + 2 * self.count("ssm.group_count") * size) + inner * size
