import gc
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import workbench as wb

TOKENS = np.random.default_rng(0).integers(0, 101, 1500)


def test_n_batch_and_n_ubatch_both_cut_the_steps(small):
    def steps(**settings):
        timed = wb.Context(small(), **settings).time_ops({0: TOKENS[:15], 1: TOKENS[:10]})
        return [len(step.tokens) for step, _ in timed]

    assert steps(n_batch=10, n_ubatch=4) == [4, 4, 2, 4, 4, 2, 4, 1]
    assert steps(n_batch=10, n_ubatch=0) == steps(n_batch=10, n_ubatch=99) == [10, 10, 5]


def test_each_sequence_gets_the_logits_that_it_asks_for(small):
    context = wb.Context(small(), n_ubatch=4, backend="cpu")
    rows = context.decode({5: TOKENS[:9], 2: TOKENS[:9], 7: TOKENS[:9], 1: []}, {5: "all", 2: "none"})
    assert {sequence: logits.shape for sequence, logits in rows.items()} == {
        5: (9, 101),
        2: (0, 101),
        7: (1, 101),
        1: (0, 101),
    }
    np.testing.assert_array_equal(rows[7], rows[5][-1:])


@pytest.mark.parametrize("name", ["llama", "qwen3moe", "qwen35", "gemma4"])
def test_the_thread_count_changes_no_bit(small, name):
    def run(n_threads):
        context = wb.Context(small(name, "Q8_0"), n_threads=n_threads, backend="cpu")
        return np.concatenate([context.decode({0: TOKENS}, "all")[0], context.decode({0: [1]})[0]])

    one = run(1)
    for n_threads in (2, 3, 16):
        np.testing.assert_array_equal(run(n_threads), one)


def test_plain_attention_builds_the_score_matrix(small):
    flash, plain = (wb.Context(small(), n_ctx=2048, flash_attn=on, backend="cpu") for on in (True, False))
    assert plain.memory.scratch - flash.memory.scratch == 512 * 4 * 2048 * 4
    np.testing.assert_allclose(plain.decode({0: TOKENS})[0], flash.decode({0: TOKENS})[0], atol=1e-3)
    assert all(plan.matrix.any() for plan in plain._backend.lowered.plans.values())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: c.decode([1, 2]), "needs a mapping"),
        (lambda c: c.decode({0: [1], 1: [101]}), "token id 101, outside"),
        (lambda c: c.decode({0: [-1]}), "token id -1"),
        (lambda c: c.decode({0: [1.5]}), "flat list of token ids"),
        (lambda c: c.decode({0: "text"}), "flat list of token ids"),
        (lambda c: c.decode({0: [[1], [2, 3]]}), "flat list of token ids"),
        (lambda c: c.decode({-1: [1]}), "a sequence must be"),
        (lambda c: c.decode({0: [1]}, "first"), "logits must be"),
        (lambda c: c.decode({sequence: [1] for sequence in range(300)}), "at most 256 sequences"),
        (lambda c: c.truncate(0, 4), "from 0 to 3"),
        (lambda c: c.fork(9, 0), "sequence 9 is empty"),
        (lambda c: c.capture({0: [1]}, ["keys"]), "a name must be"),
        (lambda c: c.capture({0: [1]}, ["k"], [2]), "a layer must be"),
    ],
)
def test_a_bad_call_changes_nothing(small, call, message):
    context = wb.Context(small())
    context.decode({0: [1, 2, 3]})
    with pytest.raises(wb.WorkbenchError, match=message):
        call(context)
    assert context.sequences == {0: 3}


@pytest.mark.parametrize(
    "setting",
    [
        {"n_ctx": 0},
        {"n_ctx": 10**12},
        {"n_batch": 1.5},
        {"n_threads": 0},
        {"type_k": "q3"},
        {"backend": "tpu"},
        {"attention": 1},
    ],
)
def test_a_bad_setting_is_named(small, setting):
    with pytest.raises(wb.InputError, match=f"{next(iter(setting))} must be"):
        wb.Context(small(), **setting)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs an interval timer")
def test_a_real_interrupt_leaves_the_context_usable(small):
    context = wb.Context(small(), n_ctx=100_000, backend="cpu")
    context.decode({0: TOKENS[:40]})
    context.fork(0, 1)
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            context.decode({0: np.resize(TOKENS, 99_000)})
    finally:
        signal.signal(signal.SIGALRM, before)
    assert context.sequences == {0: 40, 1: 40}
    np.testing.assert_array_equal(*context.decode({0: [1], 1: [1]}).values())


def test_two_threads_take_turns(small):
    def run(context, sequence):
        return np.concatenate([context.decode({sequence: [token]})[sequence] for token in TOKENS[:150]])

    shared = wb.Context(small(), backend="cpu")
    with ThreadPoolExecutor(2) as pool:
        for rows in pool.map(run, [shared] * 2, [0, 1]):
            np.testing.assert_array_equal(rows, run(wb.Context(small(), backend="cpu"), 0))


@pytest.mark.parametrize("close", [True, False])
def test_closing_or_dropping_frees_threads_and_memory(small, close):
    gc.collect()
    process, n_threads = psutil.Process(), threading.active_count()
    context = wb.Context(small(), n_ctx=1 << 19, n_threads=4, backend="cpu")
    context.fill_synthetic(0, 1 << 19)
    full, cache_bytes = process.memory_info().rss, context.memory.cache
    assert threading.active_count() == n_threads + 3
    if close:
        context.close()
        with pytest.raises(wb.InputError, match="closed"):
            context.decode({0: [1]})
    else:
        del context
    assert threading.active_count() == n_threads
    assert full - process.memory_info().rss > 0.9 * cache_bytes
