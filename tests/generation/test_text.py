"""Text in and out, on the real model."""

import itertools
import random
import subprocess
import sys

import numpy as np
import peer
import pytest

import workbench as wb
from workbench.cli import main
from workbench.engine.completion import Generation, Writer
from workbench.engine.generation import checked_stops

QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def context(smollm):
    with wb.Context(smollm(), n_ctx=512) as context:
        yield context


def written(tokenizer, text, stops=()):
    ids, pieces, result = tokenizer.prompt(text), [], Generation([], 0)
    writer = Writer(result, len(ids), tokenizer, checked_stops(stops), pieces.append, 0.0)
    for token in ids:
        if not result.finish_reason:
            writer.add(token)
    assert "".join(pieces) == result.text
    return pieces, result.finish_reason


def test_split_characters_and_stop_strings_are_held_back(smollm):
    tokenizer = smollm().tokenizer
    assert written(tokenizer, "a🦙") == (["a", "🦙"], "max_tokens")
    assert written(tokenizer, "one two three four", ["four", "wo thr"]) == (["one", " t"], "stop")
    assert written(tokenizer, "one two three", ["wo four", "three!"]) == (["one", " t", "wo ", "three"], "max_tokens")
    assert written(tokenizer, "one two", ["two"]) == (["one", " "], "stop")


def test_with_many_stop_strings_only_what_may_begin_one_is_held_back(smollm):
    rng, tokenizer = random.Random(0), smollm().tokenizer
    for _ in range(200):
        text, *stops = ("".join(rng.choices("0123", k=k)) for k in [30, *rng.choices(range(3, 9), k=30)])
        shown = []
        for end in range(1, len(text) + 1):  # each digit is a token
            if found := [text.index(stop) for stop in stops if stop in text[:end]]:
                shown.append(min(found))
                break
            held = [at for at in range(end) for stop in stops if stop.startswith(text[at:end])]
            shown.append(min(held, default=end))
        cuts = sorted({0, *shown, *[len(text)] * (not found)})
        assert written(tokenizer, text, stops)[0] == [text[start:end] for start, end in itertools.pairwise(cuts)]


def test_a_control_token_can_be_a_stop_string(smollm):
    assert written(smollm().tokenizer, "one<|im_start|>two", ["<|im_start|>", "ex"]) == (["on", "e"], "stop")


def test_greedy_tokens_are_llama_cpps_likeliest(context):
    [result] = context.generate("def fibonacci(n):\n", 16)
    theirs = peer.logits(context.model.path, result.prompt_tokens + result.tokens)[len(result.prompt_tokens) - 1 : -1]
    assert (theirs.max(axis=1) - theirs[np.arange(16), result.tokens]).max() < 0.25  # both round their activations


def test_a_chat_ends_by_itself_and_streams(context):
    streamed = ["", ""]

    def on_text(index, text):
        streamed[index] += text

    results = context.generate([QUESTION, [{"role": "user", "content": QUESTION}]], chat=True, on_text=on_text)
    assert streamed == [result.text for result in results] == [results[0].text] * 2
    assert "Paris" in streamed[0] and results[0].finish_reason == "end"
    assert 0 < results[0].seconds_to_first_token < results[0].token_seconds[-1] and results[0].tokens_per_second > 0
    [longer] = context.generate(QUESTION, len(results[0].tokens) + 2, chat=True, ignore_eos=True)
    assert longer.finish_reason == "max_tokens" and not context.model.tokenizer.end_ids & set(longer.tokens)


def test_text_stays_text_in_html():
    assert "&lt;script&gt;" in Generation([1], 0, text="<script>")._repr_html_()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_command_prints_only_the_continuation(context, tmp_path, capsys, encoding):
    (tmp_path / "prompt.txt").write_bytes("Café:\r\n1, 2, 3,\r\n".encode(encoding))
    flags = ["-m", str(context.model.path), "-n", "6", "--temp", "0", "-c", "64", "-r", "6"]
    assert main(["generate", "-f", str(tmp_path / "prompt.txt"), *flags]) == 0
    out, err = capsys.readouterr()
    assert out == context.generate("Café:\n1, 2, 3,", 6, stop="6")[0].text + "\n"
    assert "tokens/s" in err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["-p", ""], "empty"), (["-f", "absent.txt"], "absent.txt"), (["-p", "1 2 3", "-c", "2"], "room for 2"),
        (["-p", "a", "--top-p", "95"], "top_p"), (["-p", "a", "-n", "-5"], "-n must"), (["-p", "a", "-r", ""], "stop"),
        (["-p", "a", "-s", "-2"], "--seed"), (["-p", "\udcff"], "not valid Unicode"),
    ],
)  # fmt: skip
def test_a_mistake_is_one_line(context, capsys, flags, cause):
    assert main(["generate", "-m", str(context.model.path), *flags]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line


@pytest.mark.parametrize(("flags", "line_break"), [([], "\n"), (["--no-escape"], r"\n")])
def test_escapes_are_read_as_in_llama_cpp(context, capsys, flags, line_break):
    flags += ["-m", str(context.model.path), "-n", "6", "--temp", "0", "-c", "64", "-ngl", "auto"]
    assert main(["generate", "-p", r"é\d\n1\n2\n3\n", "-r", r"\n", *flags]) == 0
    [expected] = context.generate(line_break.join([r"é\d", "1", "2", "3", ""]), 6, stop=line_break)
    assert capsys.readouterr().out == expected.text + "\n" == "4\n"


def test_the_command_needs_no_heavy_library(context):
    script = f"""
import sys
from workbench.cli import main
assert main(["generate", "-m", {str(context.model.path)!r}, "-p", "Hi", "-n", "1"]) == 0
assert not {{"pandas", "matplotlib", "numba", "scipy"}} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", script], check=True)
