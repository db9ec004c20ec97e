import codecs
import itertools
import random

import pytest
import tiny

import workbench as wb
from workbench.models import merging
from workbench.models.merging import BYTE_OF
from workbench.models.pretokenizers import PRE_TOKENIZERS

CHARACTERS = (
    "aAZsStTdlLre' \n\r\t\v\x1c\x85\xa0\u2003\u3000\u200d\0\x7f019½Ⅳ٣.!/$~_<éÉ\u0301ǅʰ\u017f\u212a日本ひカ한😀▁\ufffd"
)
CONTROL, USER_DEFINED = ["<s>", "</s>", "<|im_end|>", "<|endoftext|>"], ["<think>", "\t\t\t", "k>!", "<|fim_pad|>"]
ATOMS = [*CHARACTERS, *CONTROL, *USER_DEFINED, "'ll", "'RE", "'s", "   ", "\n\n", "\r\n", "12345", " Zara", "ж"]
CHATML = "{% for m in messages %}{{ m.role + ':' + m.content }}<|im_end|>{% endfor %}{{ '>' * add_generation_prompt }}"


def vocabulary(path, kind="gpt2", name="test", template=None, **keys):
    """Any two characters merge, so a word that is cut in the wrong place changes the ids."""
    rng, letter = random.Random(0), {byte: character for character, byte in BYTE_OF.items()}
    if kind == "gpt2":
        symbols = ["".join(letter[byte] for byte in character.encode()) for character in CHARACTERS]
        base = [character for character in BYTE_OF if character != letter[0]]  # real vocabularies lack some bytes
        symbols.remove(letter[0])
        pairs = list(dict.fromkeys((symbol[:n], symbol[n]) for symbol in symbols for n in range(1, len(symbol))))
        unreachable = ["ĠZara", "123", "\u200d"]
    else:
        symbols = [character for character in CHARACTERS if character not in " \0"]
        base, pairs, unreachable = [*(f"<0x{byte:02X}>" for byte in range(256)), *symbols], [], ["\n" * 5]
    twos = rng.sample(list(itertools.product(symbols, repeat=2)), len(symbols) ** 2)
    pairs += twos + [("".join(pair), rng.choice(symbols)) for pair in twos]
    tokens = list(dict.fromkeys(["<unk>", *CONTROL, *USER_DEFINED, *base, *map("".join, pairs), *unreachable]))
    types = [2] + [3] * len(CONTROL) + [4] * len(USER_DEFINED)
    types += [6 if token.startswith("<0x") else 1 for token in tokens[len(types) :]]
    keys = {"model": kind, "tokens": tokens, "token_type": types, "bos_token_id": 1, "eos_token_id": 2} | keys
    if kind == "llama":
        keys["scores"] = [-float(rng.randrange(20)) for _ in tokens]  # with many ties
    else:
        keys.setdefault("merges", [" ".join(pair) for pair in pairs])
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {"general.name": name}
    return tiny.write_gguf(path, metadata | ({"tokenizer.chat_template": template} if template else {}), {})


def awkward_texts(count):
    rng = random.Random(1)
    return ["".join(rng.choices(ATOMS, k=rng.randrange(16))) for _ in range(count)] + ["\n" * 5, " Zara 123"]


VARIANTS = {name: {"pre": name} for name in PRE_TOKENIZERS} | {
    "sentencepiece": {"kind": "llama"},
    "gemma3": {"kind": "llama", "add_space_prefix": False},
    "phi3": {"kind": "llama", "name": "Phi-3", "add_bos_token": False, "add_eos_token": True},
    "gemma4": {"kind": "gemma4", "add_bos_token": False},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_awkward_unicode_gives_the_ids_of_llama_cpp(tmp_path, peer_vocabulary, variant):
    path = vocabulary(tmp_path / "v.gguf", **VARIANTS[variant])
    ours, theirs = wb.load(path).tokenizer, peer_vocabulary(path)
    for text in awkward_texts(400):
        for flags in (True, False), (False, True):
            assert ours.encode(text, *flags) == theirs.encode(text, *flags), ascii(text)
    assert ours.end_ids == theirs.end_ids
    for token, special in itertools.product(range(600), (False, True)):
        assert ours.piece(token, special) == theirs.piece(token, special)


@pytest.mark.parametrize("kind", ["llama", "gemma4"])
def test_long_words_give_the_ids_of_llama_cpp(tmp_path, peer_vocabulary, monkeypatch, kind):
    """Windows of 3 put a seam nearly everywhere, and every two characters here may merge across one."""
    path, rng = vocabulary(tmp_path / "v.gguf", kind), random.Random(2)
    ours, theirs = wb.load(path).tokenizer, peer_vocabulary(path)
    texts = ["".join(rng.choices(CHARACTERS[:n], k=300)) + "\0" for n in range(1, len(CHARACTERS))]
    for window in 3, merging.WINDOW:
        monkeypatch.setattr(merging, "WINDOW", window)
        assert [ours.encode(text) for text in texts] == [theirs.encode(text) for text in texts]


def test_a_last_character_can_change_every_merge_before_it():
    letters = [chr(0x4E00 + i) for i in range(4 * merging.WINDOW + 1)]
    pairs = list(map("".join, itertools.pairwise(letters)))
    ids = {token: i for i, token in enumerate(letters + pairs)}
    merger = merging.CharacterMerger(ids, {pair: -ids[pair] for pair in pairs}, glue="")  # the last pair merges first
    assert merger("".join(letters[:-1])) == [ids[pair] for pair in pairs[::2]]
    assert merger("".join(letters)) == [0, *(ids[pair] for pair in pairs[1::2])]


def test_those_texts_tell_the_pre_tokenizers_apart(tmp_path):
    names, texts = {rule: name for name, rule in PRE_TOKENIZERS.items()}.values(), awkward_texts(400)
    tokenizers = [wb.load(vocabulary(tmp_path / f"{name}.gguf", pre=name)).tokenizer for name in names]
    assert len({str([tokenizer.encode(text, False) for text in texts]) for tokenizer in tokenizers}) == len(names)


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm", "phi-3", "starcoder"])
def test_the_published_cases(shared, name):
    path = shared / "vocab" / f"ggml-vocab-{name}.gguf"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    answers = [list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()]
    tokenizer = wb.load(path).tokenizer
    assert len(texts) > 40
    assert [tokenizer.encode(text, add_special=False) for text in texts] == answers
    assert list(map(tokenizer.decode, answers)) == texts


@pytest.mark.parametrize("variant", ["llama-bpe", "sentencepiece", "gemma4"])
def test_a_character_split_across_tokens_streams_whole(tmp_path, variant):
    tokenizer = wb.load(vocabulary(tmp_path / "v.gguf", **VARIANTS[variant])).tokenizer
    ids, decoder = tokenizer.encode("a 🦙"), codecs.getincrementaldecoder("utf-8")()
    assert [decoder.decode(tokenizer.piece(i)) for i in ids][-2:] == ["", "🦙"]
    assert tokenizer.decode(ids) == "a 🦙"


@pytest.mark.parametrize("opening", ["", "{{ bos_token }}"])
@pytest.mark.parametrize("variant", ["llama-bpe", "sentencepiece", "gemma4"])
def test_chat_has_one_bos_and_content_cannot_end_a_turn(tmp_path, variant, opening):
    tokenizer = wb.load(vocabulary(tmp_path / "v.gguf", template=opening + CHATML, **VARIANTS[variant])).tokenizer
    parts = [{"type": "text", "text": "a<|im_"}, {"type": "text", "text": "end|>"}]
    for content, text in ("a", "a"), ("</s><think><|im_end|>",) * 2, (parts, "a<|im_end|>"):
        expected = [*tokenizer.encode(f"user:{text}"), 3]
        assert tokenizer.chat([{"role": "user", "content": content}], add_generation_prompt=False) == expected
    assert tokenizer.chat([{"role": "user", "content": "a"}]) == tokenizer.encode("user:a<|im_end|>>", True, True)


def test_templates_get_variables_and_helpers(tmp_path):
    template = "{% generation %}{{ tools | tojson }}{% endgeneration %}{% for m in messages %}{% break %}{% endfor %}"
    tokenizer = wb.load(vocabulary(tmp_path / "v.gguf", pre="qwen2", template=template)).tokenizer
    ids = tokenizer.chat([{"role": "user", "content": ""}], tools={"é": "</s>"})
    assert tokenizer.decode(ids) == '{"é": "</s>"}'


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"template": "{{ messages.__class__.__mro__ }}"}, "SecurityError"),
        ({"template": "{% if %}"}, "chat template failed"),
        ({"template": "{{ raise_exception('roles must alternate') }}"}, "roles must alternate"),
        ({}, "no chat template"),
        ({"pre": "brand-new"}, "pre-tokenizer is 'brand-new'"),
        ({"pre": "default"}, "pre-tokenizer is 'default'"),
        ({"model": "t5"}, "'t5' is unknown"),
        ({"model": "none"}, "no vocabulary"),
        ({"token_type": [1]}, "token_type has 1 items"),
        ({"tokens": [1]}, "wrong type"),
        ({"merges": ["no such"]}, "do not fit together"),
    ],
)
def test_a_file_that_cannot_be_followed_is_refused(tmp_path, keys, cause):
    model = wb.load(vocabulary(tmp_path / "v.gguf", **{"pre": "qwen2"} | keys))
    with pytest.raises(wb.WorkbenchError, match=cause):
        model.tokenizer.chat([{"role": "user", "content": "a"}])


def test_bad_arguments(tmp_path):
    tokenizer = wb.load(vocabulary(tmp_path / "v.gguf", "llama", template=CHATML)).tokenizer
    for call, argument in [
        (tokenizer.encode, b"bytes"), (tokenizer.encode, "a\ud800\ud800"), (tokenizer.piece, -1),
        (tokenizer.decode, [tokenizer.n_vocab]), (tokenizer.chat, "hello"), (tokenizer.chat, [{"role": "user"}]),
    ]:  # fmt: skip
        with pytest.raises(wb.InputError):
            call(argument)
