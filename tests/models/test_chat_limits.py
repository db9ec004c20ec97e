"""A chat template runs within limits of time, memory and output."""

import importlib
import json
import multiprocessing
import os
import pickle
import string
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import tiny

import workbench as wb
from workbench.models import chat

CHARACTERS = string.ascii_letters + string.digits + string.punctuation + "▁"
MESSAGES = [{"role": "user", "content": "hello"}]
ECHO = "{% for message in messages %}{{ message.content }}{% endfor %}"
SLOW_TEMPLATES = {
    "nested loops": "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
    "recursion": "{% macro f(n) %}{% if n %}{% set _ = f(n - 1) ~ f(n - 1) %}{% endif %}{% endmacro %}{{ f(60) }}",
    "constant power": "{{ 7 ** 99999999 > 0 }}",
    "quadratic filter": "{{ ([[0] * 9] * 999999) | sum(start=[]) | length }}",
}
LARGE_TEMPLATES = {
    "repeated content": "{{ messages[0].content * 1500000000 }}",
    "repeated list": "{{ ([0] * 1500000000) | length }}",
    "padding filter": "{{ 'a' | center(1500000000) }}",
    "padding method": "{{ 'a'.ljust(1500000000) }}",
    "format width": "{{ '%1500000000s' % 'a' }}",
    "JSON indent": "{{ messages | tojson(indent=1500000000) }}",
    "doubling": "{% set s = namespace(x='a') %}{% for i in range(31) %}{% set s.x = s.x ~ s.x %}{% endfor %}",
}


@pytest.fixture
def load_tokenizer(tmp_path):
    def load(template):
        metadata = {
            "tokenizer.ggml.model": "llama",
            "tokenizer.ggml.tokens": ["<unk>", "<s>", "</s>", *CHARACTERS],
            "tokenizer.ggml.token_type": [2, 3, 3, *[1] * len(CHARACTERS)],
            "tokenizer.ggml.add_space_prefix": False,
            "tokenizer.chat_template": template,
        }
        return wb.load(tiny.write_gguf(tmp_path / f"{len(list(tmp_path.iterdir()))}.gguf", metadata, {})).tokenizer

    return load


def render(tokenizer, content="hello", **variables):
    return tokenizer.decode(tokenizer.chat([{"role": "user", "content": content}], **variables))


@pytest.mark.parametrize("template", SLOW_TEMPLATES.values(), ids=SLOW_TEMPLATES)
def test_slow_template_is_rejected(load_tokenizer, monkeypatch, template):
    with monkeypatch.context() as patch:
        patch.setattr("workbench.models.chat.BASE_TIMEOUT_SECONDS", 0.3)
        with pytest.raises(wb.ModelError, match=r"0\.gguf: the chat template exceeded its time limit"):
            load_tokenizer(template).chat(MESSAGES)
    assert render(load_tokenizer(ECHO)) == "hello"


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
@pytest.mark.parametrize("template", LARGE_TEMPLATES.values(), ids=LARGE_TEMPLATES)
def test_template_that_allocates_too_much_is_rejected(load_tokenizer, template):
    with pytest.raises(wb.ModelError, match=r"0\.gguf: the chat template exceeded its memory limit of 256 MB"):
        load_tokenizer(template).chat(MESSAGES)
    assert render(load_tokenizer(ECHO)) == "hello"


def test_oversized_output_is_rejected_before_it_is_tokenized(load_tokenizer):
    with pytest.raises(wb.ModelError, match="wrote 5,000,000 characters"):
        load_tokenizer("{{ messages[0].content * 1000000 }}").chat(MESSAGES)


def test_limits_grow_with_the_conversation(load_tokenizer):
    messages = [{"role": "user", "content": "a" * 1000}] * 600
    assert len(load_tokenizer(ECHO).chat(messages)) == 1 + 600_000


def test_variables_may_be_functions_and_local_classes(load_tokenizer):
    @dataclass
    class Tool:
        name: str

    tokenizer = load_tokenizer("{{ strftime_now('%Y') }}{{ tool.name }}")
    assert render(tokenizer, strftime_now=lambda form: print(form, flush=True) or "1999", tool=Tool("add")) == "1999add"
    with pytest.raises(wb.InputError, match="must be picklable"):
        render(tokenizer, tool=threading.Lock())


def test_variables_may_be_iterators_and_views(load_tokenizer):
    tokenizer = load_tokenizer("{% for tool in tools %}{{ tool }}{% endfor %}")
    tools = {"first": "a</s>", "second": "b"}
    expected = load_tokenizer(ECHO).chat([{"role": "user", "content": "a</s>b"}])
    assert tokenizer.chat(MESSAGES, tools=(tool for tool in tools.values())) == expected
    assert tokenizer.chat(MESSAGES, tools=tools.values()) == expected


def test_variable_may_come_from_a_directory_added_to_sys_path_later(load_tokenizer, tmp_path, monkeypatch):
    tokenizer = load_tokenizer("{{ tool.name }}")
    assert render(tokenizer, tool={"name": "first"}) == "first"
    (tmp_path / "late_tools.py").write_text("class Tool:\n    name = 'second'\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert render(tokenizer, tool=importlib.import_module("late_tools").Tool()) == "second"


def test_worker_starts_with_a_path_object_in_sys_path(load_tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, tmp_path])
    chat._get_worker(os.getpid())._stop()
    assert render(load_tokenizer(ECHO)) == "hello"


def test_template_may_modify_its_own_copy_of_the_variables(load_tokenizer):
    """Kimi K2's template collects the ids of tool calls in a list."""
    names = ["a"]
    assert render(load_tokenizer("{% set _ = names.append('b') %}{{ names | join }}"), names=names) == "ab"
    assert names == ["a"]


@pytest.mark.parametrize(
    ("expression", "format_value"), [("arguments", repr), ("arguments | tojson(ensure_ascii=True)", json.dumps)]
)
def test_control_token_text_survives_escaping(load_tokenizer, expression, format_value):
    arguments = {"html": "<s>old</s>"}
    expected = load_tokenizer(ECHO).chat([{"role": "user", "content": format_value(arguments)}])
    assert load_tokenizer("{{ " + expression + " }}").chat(MESSAGES, arguments=arguments) == expected


def test_time_limit_is_quadratic_in_the_message_count(load_tokenizer, monkeypatch):
    """For each message, Gemma 4's template scans the others."""
    limits = []
    monkeypatch.setattr(chat.TemplateWorker, "render", lambda *arguments: limits.append(arguments[-1]) or "")
    load_tokenizer(ECHO).chat(MESSAGES * 2000)
    assert limits[0].seconds == pytest.approx(3 + 40, abs=0.5)


def test_reply_to_an_interrupted_call_is_discarded(load_tokenizer, monkeypatch):
    def interrupt(file):
        raise KeyboardInterrupt

    tokenizer = load_tokenizer(ECHO)
    with monkeypatch.context() as patch:
        patch.setattr(pickle, "load", interrupt)
        with pytest.raises(KeyboardInterrupt):
            render(tokenizer, "first")
    assert render(tokenizer, "second") == "second"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs os.fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
def test_threads_and_forked_children_get_their_own_replies(load_tokenizer):
    tokenizer = load_tokenizer(ECHO)

    def check_replies(prefix):
        contents = [f"{prefix}{index}" for index in range(300)]
        assert [render(tokenizer, content) for content in contents] == contents

    check_replies("first")
    child = multiprocessing.get_context("fork").Process(target=check_replies, args=["child"], daemon=True)
    with ThreadPoolExecutor(2) as pool:
        results = pool.map(check_replies, ["a", "b"])
        child.start()
        list(results)
    child.join(60)
    assert child.exitcode == 0
