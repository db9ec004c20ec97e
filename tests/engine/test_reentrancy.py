"""Using a context from its own callbacks, from a copy, and from a forked process."""

import copy
import multiprocessing
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import workbench as wb
from workbench.kernels.cpu import library, scheduler

TOKENS = np.random.default_rng(0).integers(0, 101, 60).tolist()
PROMPTS = ["Once upon a time", "def add(a, b):"]
HANG_TIMEOUT_SECONDS = 30
requires_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs os.fork")
ignore_fork_warning = pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")


@pytest.fixture
def context(smollm):
    with wb.Context(smollm(), n_ctx=512, backend="cpu") as context:
        yield context


def list_tokens(results):
    return [result.tokens for result in results]


def test_decode_from_on_text_affects_only_its_own_sequence(context):
    expected_tokens = list_tokens(context.generate(PROMPTS, 6))
    rows = []

    def on_text(index, text):
        assert context.sequences == ({0: len(rows)} if rows else {})
        rows.append(context.decode({0: [TOKENS[len(rows)]]})[0][0])

    assert list_tokens(context.generate(PROMPTS, 6, on_text=on_text)) == expected_tokens
    assert context.sequences == {0: 12}
    rows.append(context.decode({0: [TOKENS[12]]})[0][0])
    np.testing.assert_array_equal(rows, context.decode({1: TOKENS[:13]}, "all")[1])


CALLBACKS = {
    "free": lambda context: [context.free(sequence) for sequence in range(4)],
    "truncate": lambda context: context.truncate(0, 3),
    "fork": lambda context: [context.fork(0, sequence) for sequence in (1, 2, 3)],
    "decode": lambda context: context.decode({0: [5], 1: [6]}),
    "capture": lambda context: context.capture({1: [5]}, "k", [0]),
    "fill_synthetic": lambda context: context.fill_synthetic(1, 32),
    "generate": lambda context: context.generate([[1], [2]], 2),
}


@pytest.mark.parametrize("callback", CALLBACKS.values(), ids=CALLBACKS)
def test_calls_from_on_text_do_not_change_the_generation(context, callback):
    """With n_parallel=1, the second prompt starts after the callback has changed the sequence that it continues."""
    context.decode({0: context.model.tokenizer.encode("Here is a story and some code.\n")})
    expected = list_tokens(context.generate(PROMPTS, 3, after=0, n_parallel=1))
    actual = context.generate(PROMPTS, 3, after=0, n_parallel=1, on_text=lambda *_: callback(context))
    assert list_tokens(actual) == expected
    for sequence in context.sequences:
        context.free(sequence)
    assert context.n_free == 512


def test_error_from_on_text_frees_the_internal_sequences_only(context):
    def on_text(index, text):
        context.decode({0: [1, 2]})
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        context.generate(PROMPTS, on_text=on_text)
    assert context.sequences == {0: 2}
    assert context.n_free == 510


@pytest.mark.parametrize("name", [*CALLBACKS, "close"])
def test_call_from_an_attention_function_is_rejected(small, name):
    context = wb.Context(small(), backend="cpu")
    context.decode({0: TOKENS})

    def attention(*qkv, **options):
        context.attention = None
        CALLBACKS.get(name, wb.Context.close)(context)
        return wb.flash_attention(*qkv, **options)

    context.attention = attention
    with pytest.raises(wb.InputError, match=r"was called inside decode\(\) on the same context"):
        context.decode({0: [1, 2]})
    assert context.sequences == {0: 60}
    np.testing.assert_array_equal(*context.decode({0: [1], 1: [*TOKENS, 1]}).values())


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_copying_a_context_is_rejected(small, duplicate):
    with pytest.raises(wb.InputError, match=r"cannot be copied or pickled.*fork\(\)"):
        duplicate(wb.Context(small()))


def call_in_forked_child(function):
    fork_context = multiprocessing.get_context("fork")
    receiver, sender = fork_context.Pipe(duplex=False)
    child = fork_context.Process(target=lambda: sender.send(function()))
    child.start()
    sender.close()
    try:
        assert receiver.poll(HANG_TIMEOUT_SECONDS), "the child hangs"
        return receiver.recv()
    finally:
        child.kill()
        child.join()


@requires_fork
@ignore_fork_warning
def test_child_forked_during_generate_in_another_thread_can_use_the_context(small):
    context = wb.Context(small(), n_threads=3, backend="cpu")
    context.decode({0: TOKENS})
    expected = list_tokens(context.generate([[1], [2]], 20, after=0))
    is_paused = threading.Event()
    may_resume = threading.Event()
    backend = context._backend

    def pause_after_step(step, logits):
        del backend.run
        backend.run(step, logits)
        backend.team.control[scheduler.N_INSIDE] += 1  # as while a pool thread is working
        is_paused.set()
        may_resume.wait()
        backend.team.control[scheduler.N_INSIDE] -= 1

    def use_context():
        state = context.sequences, context.n_free
        return state, list_tokens(context.generate([[1], [2]], 20, after=0)), threading.active_count()

    backend.run = pause_after_step
    with ThreadPoolExecutor(1) as pool:
        parent_results = pool.submit(context.generate, [[1], [2]], 20, after=0)
        is_paused.wait()
        try:
            assert call_in_forked_child(use_context) == (({0: 60}, 4096 - 60), expected, 3)
        finally:
            may_resume.set()
        assert list_tokens(parent_results.result()) == expected


@requires_fork
@ignore_fork_warning
def test_child_forked_while_another_thread_loads_kernels_can_open_a_context(small):
    expected = list_tokens(wb.Context(small(), backend="cpu").generate([1], 5))
    is_locked = threading.Event()
    has_forked = threading.Event()

    def hold_lock():
        with library._linking:
            is_locked.set()
            has_forked.wait(0.5)

    threading.Thread(target=hold_lock).start()
    is_locked.wait()
    actual = call_in_forked_child(lambda: list_tokens(wb.Context(small(), backend="cpu").generate([1], 5)))
    has_forked.set()
    assert actual == expected
