"""Vocabularies unlike the default model's, on small random files."""

import pytest
import tiny

import workbench as wb

TOKENS = ["<unk>", "<s>", "</s>", "▁", "a", "b"]


def context_with(path, **changes):
    """Its output matrix has 101 rows, far more than there are tokens."""
    model = wb.load(tiny.llama(path / "m.gguf"))
    keys = {"model": "llama", "tokens": TOKENS, "token_type": [2, 3, 3, 1, 1, 1]} | changes
    model.metadata = {**model.metadata, **{f"tokenizer.ggml.{key}": value for key, value in keys.items()}}
    model.metadata["tokenizer.chat_template"] = "{{ bos_token }}{{ messages[0].content }}</s>"
    return wb.Context(model, n_ctx=64, backend="reference")


@pytest.mark.parametrize("add_eos", [False, True])
def test_a_text_gets_one_bos_and_no_eos(tmp_path, add_eos):
    results = context_with(tmp_path, add_eos_token=add_eos).generate(["a", "<s>a"], 0)
    assert [result.prompt_tokens for result in results] == [[1, 3, 4]] * 2


def test_a_continuation_gets_no_bos_and_no_space(tmp_path):
    context = context_with(tmp_path)
    context.decode({0: [1, 3, 4]})
    results = context.generate(["b", " b", [{"role": "user", "content": "b"}]], 0, after=0)
    assert [result.prompt_tokens for result in results] == [[5], [3, 5], [3, 5, 2]]


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_rows_that_stand_for_no_token_are_never_chosen(tmp_path, temperature):
    [result] = context_with(tmp_path).generate("a", 20, temperature, seed=0, ignore_eos=True)
    assert len(result.tokens) == 20 and max(result.tokens) < len(TOKENS)


@pytest.mark.parametrize(("kind", "warns"), [("none", False), ("rwkv", True)])
def test_ids_run_without_a_usable_tokenizer_but_not_silently(tmp_path, caplog, kind, warns):
    assert len(context_with(tmp_path, model=kind).generate([1], 3)[0].tokens) == 3
    assert ("end token" in caplog.text) == warns
