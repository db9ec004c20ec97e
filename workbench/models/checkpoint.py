"""Read a Hugging Face Llama folder: its shape, its safetensors files, and its vocabulary as GGUF keys."""

import json
import re
from pathlib import Path
from typing import Any

from gguf import GGMLQuantizationType as Type
from gguf import TokenType

from workbench.errors import ModelError
from workbench.formats.file import ModelFile
from workbench.formats.header import Tensor
from workbench.models.llama_file import LlamaShape
from workbench.models.pretokenizers import DIGIT, GPT2, PRE_TOKENIZERS, PUBLISHED_SPELLINGS

INDEX = "model.safetensors.index.json"
SETTINGS_FILES = (
    "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja", INDEX,
)  # fmt: skip
MAX_LAYERS, MAX_VOCAB = 4096, 2_000_000


def read_json(path: Path, required: bool = True) -> dict[str, Any]:
    if not required and not path.exists():
        return {}
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelError(f"{path}: {getattr(error, 'strerror', None) or f'not valid JSON ({error})'}") from None
    if not isinstance(value, dict):
        raise ModelError(f"{path}: not a JSON object")
    return value


def read_shape(folder: Path) -> tuple[LlamaShape, dict[str, Any]]:
    """The shape, and any metadata that it does not cover."""
    config = read_json(path := folder / "config.json")
    plain = {"hidden_act": "silu", "partial_rotary_factor": 1, "quantization_config": None, "sliding_window": None}
    if config.get("model_type") not in ("llama", "mistral"):
        raise ModelError(
            f"{path}: only Llama and Mistral models are converted, and this is {config.get('model_type')!r}; "
            "load a GGUF of it, or use llama.cpp's convert_hf_to_gguf.py"
        )
    for key, expected in plain.items():
        if config.get(key, expected) != expected:
            raise ModelError(f"{path}: a model with {key} = {config[key]!r:.60} cannot be converted")

    def count(key: str, default: int | None = None, limit: int = 2**31) -> int:
        value = config.get(key) or default
        if type(value) is not int or not 0 < value <= limit:
            raise ModelError(f"{path}: {key} must be a whole number from 1 to {limit:,}, not {value!r:.40}")
        return value

    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    scaling = rope.get("rope_type", rope.get("type", "default"))
    if scaling not in ("default", "linear", "llama3"):
        raise ModelError(f"{path}: rotary scaling of type {scaling!r} cannot be converted")
    width, heads = count("hidden_size"), count("num_attention_heads")
    shape = LlamaShape(
        layers=count("num_hidden_layers", limit=MAX_LAYERS), width=width, ffn=count("intermediate_size"), heads=heads,
        kv_heads=count("num_key_value_heads", heads), head_size=count("head_dim", width // heads),
        vocab=count("vocab_size", limit=MAX_VOCAB), context=count("max_position_embeddings", 2048),
        rope_base=float(rope.get("rope_theta", config.get("rope_theta", 10_000))),
        tied=bool(config.get("tie_word_embeddings")), norm_epsilon=float(config.get("rms_norm_eps", 1e-6)),
        rope_scaling=rope if scaling == "llama3" else None,
    )  # fmt: skip
    if scaling == "linear":
        return shape, {"llama.rope.scaling.type": "linear", "llama.rope.scaling.factor": float(rope["factor"])}
    return shape, {}


def weight_files(folder: Path) -> list[str]:
    weight_map = read_json(folder / INDEX, required=False).get("weight_map", {"": "model.safetensors"})
    return sorted({Path(name).name for name in weight_map.values()})


def read_weights(folder: Path) -> dict[str, Tensor]:
    from safetensors import SafetensorError, safe_open

    tensors = {}
    for path in (folder / name for name in weight_files(folder)):
        if not path.is_file():
            raise ModelError(f"{path}: this file of weights is missing")
        file = ModelFile(path)
        try:
            safe_open(path, "numpy")  # it checks the whole layout, but cannot give NumPy a bfloat16 tensor
        except SafetensorError as error:
            raise ModelError(f"{path}: an incomplete download, a Git LFS pointer, or damaged ({error})") from None
        start = 8 + int.from_bytes(file.read(0, 8).tobytes(), "little")
        for name, entry in json.loads(file.read(8, start - 8).tobytes()).items():
            if name == "__metadata__" or name.endswith(".rotary_emb.inv_freq"):
                continue
            if entry["dtype"] not in ("F32", "F16", "BF16"):
                raise ModelError(f"{path}: tensor {name!r} is {entry['dtype']}; only F32, F16 and BF16 are converted")
            offset = start + entry["data_offsets"][0]
            tensors[name] = Tensor(name, Type[entry["dtype"]], tuple(entry["shape"]), offset, file)
    return tensors


def read_vocabulary(folder: Path, n_vocab: int) -> dict[str, Any]:
    spec, settings = read_json(path := folder / "tokenizer.json"), read_json(folder / "tokenizer_config.json", False)
    model, added = spec["model"], spec.get("added_tokens") or []
    if model.get("type", "BPE") != "BPE":
        raise ModelError(f"{path}: a {model['type']!r} tokenizer cannot be converted, only BPE and SentencePiece")
    ids = model["vocab"] | {token["content"]: token["id"] for token in added}
    if not 0 <= min(ids.values()) <= max(ids.values()) < n_vocab:
        raise ModelError(f"{path}: token ids reach {max(ids.values()):,}, but the model has {n_vocab:,} embeddings")
    tokens, types = [f"[PAD{i}]" for i in range(n_vocab)], [TokenType.UNUSED] * n_vocab
    sentencepiece = bool(model.get("byte_fallback"))
    for text, i in ids.items():
        is_byte = sentencepiece and re.fullmatch("<0x[0-9A-F]{2}>", text)
        tokens[i], types[i] = text, TokenType.BYTE if is_byte else TokenType.NORMAL
    for token in added:
        types[token["id"]] = TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
    keys = _sentencepiece(path, spec, tokens, merges) if sentencepiece else _byte_level(path, spec, merges)
    keys |= {"tokens": tokens, "token_type": [int(kind) for kind in types]} | _special_ids(folder, spec, settings, ids)

    template_file, template = folder / "chat_template.jinja", settings.get("chat_template")
    if template_file.exists():
        template = template_file.read_text("utf-8-sig")
    elif isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    chat = {"tokenizer.chat_template": template} if template else {}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | chat


def _steps(component: dict[str, Any] | None) -> list[dict[str, Any]]:
    """A normalizer, pre-tokenizer or post-processor, with its sequences flattened."""
    if not component or component["type"] != "Sequence":
        return [component] if component else []
    (parts,) = (value for value in component.values() if isinstance(value, list))
    return [step for part in parts for step in _steps(part)]


def _sentencepiece(path: Path, spec: dict[str, Any], tokens: list[str], merges: list[str]) -> dict[str, Any]:
    steps = _steps(spec.get("normalizer")) + _steps(spec.get("pre_tokenizer"))
    if unknown := [step["type"] for step in steps if step["type"] not in ("Prepend", "Replace", "Metaspace")]:
        raise ModelError(f"{path}: GGUF's SentencePiece tokenizer has no {unknown[0]!r} step")
    # SentencePiece makes the token of the highest score first, so a token scores as its earliest merge.
    ranks = {merge.replace(" ", ""): rank for rank, merge in reversed(list(enumerate(merges)))}
    prefix = any(
        step.get("add_prefix_space", step.get("prepend_scheme") != "never")
        for step in steps
        if step["type"] != "Replace"
    )
    scores = [-float(ranks.get(token, len(merges))) for token in tokens]
    return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": prefix}


def _byte_level(path: Path, spec: dict[str, Any], merges: list[str]) -> dict[str, Any]:
    """Find the name whose rules are those in the file. A near miss would give fluent text from the wrong ids."""
    steps, patterns = _steps(spec.get("pre_tokenizer")), []
    for step in [step for step in _steps(spec.get("normalizer")) if step["type"] != "NFC"] + steps:
        match step:
            case {"type": "Digits", "individual_digits": True}:
                patterns.append(DIGIT)
            case {"type": "ByteLevel", "add_prefix_space": False}:
                patterns += [GPT2] if step.get("use_regex", True) else []
            case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
                for published, ours in PUBLISHED_SPELLINGS.items():
                    pattern = pattern.replace(published, ours)
                patterns.append(pattern)
            case _:
                patterns.append(step["type"])
    if any(step["type"] == "ByteLevel" for step in steps):
        for name, rule in PRE_TOKENIZERS.items():
            if (rule.patterns, rule.whole_words) == (tuple(patterns), bool(spec["model"].get("ignore_merges"))):
                return {"model": "gpt2", "pre": name, "merges": merges}
    raise ModelError(f"{path}: its pre-tokenizer is not one that is known here; use llama.cpp's convert_hf_to_gguf.py")


def _special_ids(folder: Path, spec: dict[str, Any], settings: dict[str, Any], ids: dict[str, int]) -> dict[str, Any]:
    config = read_json(folder / "config.json") | read_json(folder / "generation_config.json", required=False)
    keys: dict[str, Any] = {}
    for role, names in {"bos": ["bos"], "eos": ["eos", "eot", "eom"], "unk": ["unknown"], "pad": ["padding"]}.items():
        text, listed = settings.get(f"{role}_token"), config.get(f"{role}_token_id")
        found = [ids.get(text["content"] if isinstance(text, dict) else text or "")]
        found += listed if isinstance(listed, list) else [listed]
        valid = [i for i in dict.fromkeys(found) if i in ids.values()]
        keys |= {f"{name}_token_id": i for name, i in zip(names, valid, strict=False)}
    templates = [step["single"] for step in _steps(spec.get("post_processor")) if step["type"] == "TemplateProcessing"]
    for role, end in ("bos", 0), ("eos", -1):
        wrapped = "SpecialToken" in templates[0][end] if templates else settings.get(f"add_{role}_token")
        keys[f"add_{role}_token"] = bool(wrapped)
    return keys
