"""Sampling settings that a GGUF file carries."""

import numpy as np
import pytest
import tiny

import workbench as wb
from workbench.cli import main

SUPPRESS_TOKENS = "tokenizer.ggml.suppress_tokens"
VOCABULARY = {
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": ["<unk>", "<s>", "</s>", "▁", *(chr(0x4E00 + index) for index in range(97))],
}
PROMPT = "一丁七"
COMMAND_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}


@pytest.fixture
def load_model(tmp_path):
    def load(keys):
        return wb.load(tiny.llama(tmp_path / f"{len(list(tmp_path.iterdir()))}.gguf", keys=keys))

    return load


@pytest.mark.parametrize("vocabulary", [{}, VOCABULARY], ids=["ids only", "with a tokenizer"])
@pytest.mark.parametrize("options", [{}, {"temperature": 1.5}, {"speculate": True}])
def test_suppressed_tokens_are_never_generated(load_model, vocabulary, options):
    allowed = {40, 50, 60}
    suppressed = [token for token in range(101) if token not in allowed] + [-51, 5000]
    context = wb.Context(load_model(vocabulary | {SUPPRESS_TOKENS: suppressed}))
    logits = context.decode({0: [5, 6]})[0][0]
    [result] = context.generate([5, 6], 100, seed=0, **options)
    assert np.isfinite(logits).all()
    assert len(result.tokens) == 100
    if "temperature" in options:
        assert set(result.tokens) == allowed
    else:
        assert set(result.tokens) <= allowed
        assert result.tokens[0] == max(allowed, key=logits.__getitem__)


@pytest.mark.parametrize(("value", "cause"), [("7", "array of token ids"), (list(range(101)), "leaves no token")])
def test_invalid_suppress_tokens_are_rejected(load_model, value, cause):
    with pytest.raises(wb.ModelError, match=cause):
        wb.Context(load_model({SUPPRESS_TOKENS: value})).generate([5])


@pytest.mark.parametrize("speculate", [False, True])
def test_repeat_penalty_follows_the_rule_of_llama_cpp(load_model, speculate):
    context = wb.Context(load_model({}), backend="cpu")
    prompt = [5, 6, 5, 6]
    tokens = list(prompt)
    logits = context.decode({0: prompt})[0][0]
    for _ in range(80):
        for token in set(tokens[-6:]):
            logits[token] = logits[token] * 1.7 if logits[token] <= 0 else logits[token] / 1.7
        tokens.append(int(logits.argmax()))
        logits = context.decode({0: tokens[-1:]})[0][0]
    [result] = context.generate(prompt, 80, repeat_penalty=1.7, repeat_last_n=6, speculate=speculate)
    assert result.tokens == tokens[4:] != context.generate(prompt, 80)[0].tokens


def run_command(model, *flags):
    return main(["generate", "-m", str(model.path), "-p", PROMPT, "-n", "40", "-s", "1", "--ignore-eos", *flags])


@pytest.mark.parametrize(
    ("file_settings", "flags", "expected_options"),
    [
        ({"temp": 0.0}, [], {"temperature": 0}),
        ({"top_k": 2}, [], {"top_k": 2}),
        ({"top_p": 0.25}, [], {"top_p": 0.25}),
        ({"min_p": 0.5}, [], {"min_p": 0.5}),
        ({"penalty_repeat": 2.0, "penalty_last_n": 20}, [], {"repeat_penalty": 2, "repeat_last_n": 20}),
        ({"temp": 0.0, "top_k": 2}, ["--temp", "0.8"], {"top_k": 2}),
        ({"top_k": -1.0, "top_p": 1.5, "min_p": -1.0}, [], {"top_k": 0, "top_p": 1, "min_p": 0}),
        ({"temp": "hot"}, ["--temp", "2"], {"temperature": 2}),
    ],
)
def test_command_takes_flags_then_the_file_then_defaults(load_model, capsys, file_settings, flags, expected_options):
    model = load_model(VOCABULARY | {f"general.sampling.{key}": value for key, value in file_settings.items()})
    context = wb.Context(model)
    expected, default = (
        context.generate(PROMPT, 40, seed=1, ignore_eos=True, **COMMAND_DEFAULTS | options)[0].text
        for options in (expected_options, {})
    )
    assert run_command(model, *flags) == 0
    assert capsys.readouterr().out == expected + "\n" != default + "\n"


@pytest.mark.parametrize("value", ["hot", float("nan"), [1.0], 1e9])
def test_invalid_sampling_key_is_named(load_model, capsys, value):
    assert run_command(load_model(VOCABULARY | {"general.sampling.temp": value})) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert "general.sampling.temp" in line
    assert "--temp" in line


def test_unimplemented_sampler_is_named(load_model, capsys):
    assert run_command(load_model(VOCABULARY | {"general.sampling.mirostat": 2})) == 0
    assert "general.sampling.mirostat is 2" in capsys.readouterr().err
