"""Whatever is done to a context's sequences, each goes on as if it had been decoded alone from its start."""

import contextlib
import itertools
from dataclasses import replace

import numpy as np
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from workbench.backends.base import Span, Step
from workbench.backends.samples import SETTINGS
from workbench.engine.cache import PagedCache

N_CTX = 400
sequences, counts = st.integers(0, 3), st.sampled_from([0, 1, 2, 7, 31, 32, 33, 64, 150])
actions = st.one_of(
    st.tuples(st.just("decode"), st.dictionaries(sequences, counts, min_size=1)),
    st.tuples(st.just("interrupt"), st.dictionaries(sequences, counts, min_size=1)),
    st.tuples(st.just("fork"), st.tuples(sequences, sequences)),
    st.tuples(st.just("take back"), st.tuples(sequences, counts)),
)


def interrupted(context, batch):
    """Ctrl-C just after the last step has written its keys."""
    backend, n_left = context._backend, sum(map(len, batch.values()))

    def run(step, logits):
        nonlocal n_left
        type(backend).run(backend, step, logits)
        if not (n_left := n_left - len(step.tokens)):
            raise KeyboardInterrupt

    backend.run = run
    try:
        if n_left:
            with pytest.raises(KeyboardInterrupt):
                context.decode(batch)
    finally:
        del backend.run


@pytest.mark.parametrize("name", ["llama", "gemma4", "qwen35"])
@settings(max_examples=40)
@given(script=st.lists(actions, min_size=6, max_size=16), n_ubatch=st.sampled_from([5, 32, 512]))
def test_any_history(small, name, script, n_ubatch):
    context, alone = (wb.Context(small(name), n_ctx=N_CTX, n_ubatch=n, backend="cpu") for n in (n_ubatch, 512))
    for windowed in (False, True):
        context._backend.fill_pages(np.arange(40, dtype=np.int32), np.full(1, np.nan, np.float16), windowed)
    rng, texts = np.random.default_rng(0), {sequence: [] for sequence in range(4)}
    for action, what in [*script, ("decode", dict.fromkeys(texts, 1))]:
        if action == "fork" and texts[what[0]]:
            context.fork(*what)
            texts[what[1]] = texts[what[0]]
        elif action == "take back":
            length = max(0, len(texts[what[0]]) - what[1])
            try:
                context.truncate(what[0], length)
                texts[what[0]] = texts[what[0]][:length]
            except wb.InputError:
                assert name != "llama" and length
        elif action != "fork":
            batch = {sequence: rng.integers(0, 101, count).tolist() for sequence, count in what.items()}
            if sum(what.values()) > context.n_free:
                with pytest.raises(wb.CacheFullError):
                    context.decode(batch)
            elif action == "interrupt":
                interrupted(context, batch)
            else:
                for sequence, logits in context.decode(batch).items():
                    texts[sequence] = texts[sequence] + batch[sequence]
                    if batch[sequence]:
                        alone.free(0)
                        np.testing.assert_allclose(logits, alone.decode({0: texts[sequence]})[0], atol=2e-3)
        assert context.sequences == {sequence: len(text) for sequence, text in texts.items() if text}


@settings(max_examples=300)
@given(st.lists(st.tuples(st.sampled_from("++f-"), st.integers(0, 4), st.integers(0, 70)), min_size=10, max_size=50))
def test_every_token_is_counted_once_and_never_overwritten(script):
    """On the bare cache, with a number for each token. What the cache held before a call must outlast it."""
    cache, serial = PagedCache(replace(SETTINGS, n_ctx=300), window=40), itertools.count()
    texts, memory = {sequence: [] for sequence in range(5)}, np.full((2, cache.settings.n_pages * 32), -1)

    def slots(cache, sequence, windowed, first):
        held = cache[sequence]
        first = min(max(0, first), held.length)
        step = Step(None, [Span(0, held.length - first, first, held.pages, held.window_pages)], None)
        return step.window_slots if windowed else step.slots

    def check():
        assert cache.n_used == len(set().union(*texts.values()))
        for sequence, text in texts.items():
            assert memory[0, slots(cache, sequence, False, 0)].tolist() == text
            assert memory[1, slots(cache, sequence, True, len(text) - 39)].tolist() == text[-39:]

    for action, sequence, number in script:
        if action == "f" and texts[sequence]:
            cache, texts[number % 5] = cache.forked(sequence, number % 5), texts[sequence]
        elif action == "-":
            with contextlib.suppress(wb.InputError):
                length = max(0, len(texts[sequence]) - number)
                cache, texts[sequence] = cache.truncated(sequence, length), texts[sequence][:length]
        elif action == "+" and cache.n_used + number + 3 <= 300:
            added = {number % 5: list(itertools.islice(serial, 3)), sequence: list(itertools.islice(serial, number))}
            after, copies = cache.extended({each: len(tokens) for each, tokens in added.items()})
            for source, target, windowed in copies:
                memory[int(windowed)].reshape(-1, 32)[target] = memory[int(windowed)].reshape(-1, 32)[source]
            for (each, tokens), windowed in itertools.product(added.items(), (False, True)):
                memory[int(windowed), slots(after, each, windowed, len(texts[each]))] = tokens
            check()
            cache, texts = after, texts | {each: texts[each] + tokens for each, tokens in added.items()}
        check()


def test_one_nan_does_not_outlast_its_sequence(tmp_path):
    model = wb.load(tiny.llama(tmp_path / "m.gguf", width=40, ffn=50))
    context = wb.Context(model, attention=lambda q, *_, **__: q * np.nan)
    assert np.isnan(context.decode({0: [1, 2]})[0]).all()
    context.attention = None
    assert np.isfinite(context.decode({1: [1, 2]})[1]).all()


def test_forks_share_their_tokens(small):
    context = wb.Context(small(), n_ctx=100)
    context.decode({0: [1] * 70})
    for target in range(1, 30):
        context.fork(0, target)
    context.decode({sequence: [2] for sequence in range(30)})
    assert context.n_free == 0
    with pytest.raises(wb.CacheFullError, match="raise n_ctx"):
        context.decode({0: [3]})


def test_a_window_reuses_its_pages_and_can_take_back_a_page(small):
    context = wb.Context(small("gemma3"), n_ctx=4096, n_ubatch=64)
    context.decode({0: [1] * 3000})
    for _ in range(40):
        context.decode({0: [2] * 20})
    assert context._cache[0].window_pages.max() <= context.settings.ring_pages(24)
    with pytest.raises(wb.InputError, match="sliding window has moved on"):
        context.truncate(0, 3000)
    context.truncate(0, 3800 - 32)


def test_recurrent_state_cannot_be_taken_back(small):
    context = wb.Context(small("qwen35"))
    context.decode({0: [1, 2, 3]})
    assert not context.can_rewind
    with pytest.raises(wb.InputError, match="keep no past state"):
        context.truncate(0, 2)


@pytest.mark.parametrize("name", ["llama", "gemma4", "qwen35"])
@pytest.mark.parametrize("cache_type", ["f16", "q4_0"])
def test_synthetic_tokens_are_finite_and_marked(small, name, cache_type):
    context = wb.Context(small(name), type_k=cache_type, type_v=cache_type)
    context.fill_synthetic(0, 1001)
    assert context.is_synthetic(0) and np.isfinite(context.decode({0: [1, 2]})[0]).all()
    context.free(0)
    assert not context.is_synthetic(0)
