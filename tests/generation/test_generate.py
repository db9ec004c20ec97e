"""Scheduling and speculation, on a stand-in for the layers whose logits depend on every token that a sequence holds."""

import random
import zlib

import numpy as np
import pandas as pd
import pytest
import tiny

import workbench as wb
from workbench.engine.speculation import Guesser

N_VOCAB = 101


def hashed_logits(tokens):
    return np.random.default_rng(zlib.crc32(bytes(tokens))).normal(0, 2, N_VOCAB).astype(np.float32)


def copying_logits(tokens):
    """Usually repeats the token from 12 places back."""
    return hashed_logits(tokens) + 8 * np.eye(N_VOCAB, dtype=np.float32)[tokens[-12:][0]]


class Recorded(wb.Context):
    """The real cache and its limits. As with a sliding window, only the latest decode can be taken back."""

    can_rewind = True

    def __init__(self, model, rule=hashed_logits, **settings):
        super().__init__(model, backend="reference", **settings)
        self._backend.run = lambda step, logits: None
        self.rule, self.held, self.steps = rule, {}, []

    def decode(self, batch, logits="last"):
        before = {sequence: self.length(sequence) for sequence in batch}
        shapes = super().decode(batch, logits)
        self.steps.append({sequence: len(tokens) for sequence, tokens in batch.items()})
        for sequence, tokens in batch.items():
            held = self.held[sequence] = self.held.get(sequence, [])[: before[sequence]] + list(tokens)
            for back, row in enumerate(shapes[sequence][::-1]):
                row[:] = self.rule(held[: len(held) - back])
        return shapes

    def fork(self, source, target):
        super().fork(source, target)
        self.held[target] = self.held[source]

    def truncate(self, sequence, length):
        assert not length or (self.can_rewind and self.length(sequence) - length <= self.steps[-1][sequence])
        super().truncate(sequence, length)

    @property
    def n_decoded(self):
        return sum(sum(step.values()) for step in self.steps)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return wb.load(tiny.llama(tmp_path_factory.mktemp("generation") / "tiny.gguf", vocab=N_VOCAB))


def by_hand(prompt, count, rule=hashed_logits):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(rule(tokens).argmax()))
    return tokens[len(prompt) :]


def ids(count, seed):
    return random.Random(seed).choices(range(N_VOCAB), k=count)


@pytest.mark.parametrize("seed", range(40))
def test_any_mix_of_prompts_and_limits_gives_each_its_own_continuation(model, seed):
    rng, prompts = random.Random(seed), [ids(50, seed)]
    for index in range(rng.randrange(1, 14)):
        prompts.append(rng.choice(prompts)[: rng.randrange(70)] + ids(rng.choice([0, 1, 9, 30]), index) or [1])
    limits = [rng.choice([0, 1, 5, 40, 170]) for _ in prompts]
    n_batch, n_parallel = rng.choice([1, 3, 16, 512]), rng.choice([1, 2, 64])
    context = Recorded(model, copying_logits, n_ctx=rng.choice([330, 400, 4096]), n_batch=n_batch)
    context.decode({1: ids(33, 0)})
    context.steps.clear()
    results = context.generate(prompts, limits, n_parallel=n_parallel, speculate=seed % 2)
    assert [r.tokens for r in results] == [by_hand(*each, copying_logits) for each in zip(prompts, limits, strict=True)]
    assert all(sum(step.values()) <= n_batch and len(step) <= n_parallel for step in context.steps)
    assert context.sequences == {1: 33}


@pytest.mark.parametrize("seed", range(30))
def test_a_cache_that_just_holds_the_longest_is_enough_for_all(model, seed):
    rng, before, prompts = random.Random(seed), ids(27, 0) * (seed % 3 == 0), [ids(50, seed)]
    for index in range(rng.randrange(1, 10)):
        prompts.append(rng.choice(prompts)[: rng.randrange(70)] + ids(rng.choice([0, 1, 9, 30]), index) or [1])
    wanted = [(before + prompt, rng.choice([1, 2, 5, 20])) for prompt in prompts]
    n_ctx = max(len(tokens) + limit - 1 for tokens, limit in wanted) + rng.choice([0, 3, 20])
    context = Recorded(model, copying_logits, n_ctx=n_ctx, n_batch=rng.choice([7, 512]))
    context.decode({1: before})
    results = context.generate(prompts, [limit for _, limit in wanted], speculate=seed % 2, after=1 if before else None)
    assert [result.tokens for result in results] == [by_hand(*each, copying_logits) for each in wanted]


def test_prompts_and_limits_may_come_from_numpy_or_pandas(model):
    results = Recorded(model).generate(np.array([[1, 2], [3, 4]]), pd.Series([1, 2]), seed=np.array(7))
    assert [(result.tokens, result.seed) for result in results] == [(by_hand([1, 2], 1), 7), (by_hand([3, 4], 2), 8)]
    assert "nan" not in results._repr_html_()


@pytest.mark.parametrize(
    ("variant", "backend"), [(None, "cpu"), (None, "reference"), ("gemma3", "reference"), ("qwen35", "reference")]
)
def test_real_layers_agree_with_decoding_each_prompt_alone(model, tmp_path, variant, backend):
    model = wb.load(tiny.variant(tmp_path / "m.gguf", variant)) if variant else model
    prompts, expected = [ids(45, 0) + ids(n, n) for n in (0, 3, 40)] + [[7], [3, 4] * 40], []
    with wb.Context(model, n_ctx=512, n_batch=24, backend=backend) as context:
        for prompt in prompts:
            expected.append([])
            for _ in range(30):
                expected[-1].append(int(context.decode({0: expected[-1][-1:] or prompt})[0].argmax()))
            context.free(0)
        for speculate in False, True:
            assert [result.tokens for result in context.generate(prompts, 30, speculate=speculate)] == expected


@pytest.mark.parametrize("n_parallel", [1, 64])
def test_nested_prefixes_are_computed_once(model, n_parallel):
    system, document = ids(100, 0), ids(50, 1)
    prompts = [system + document + [i] * 5 for i in range(3)] + [system + [99] * 20] * 2
    context = Recorded(model)
    results = context.generate(prompts, 1, n_parallel=n_parallel)
    assert context.n_decoded == 100 + 50 + 3 * 5 + 19 + 2
    assert sum(result.n_shared for result in results) == sum(map(len, prompts)) - context.n_decoded


def test_a_shared_prefix_takes_room_once(model):
    context = Recorded(model, n_ctx=400)
    context.generate([[*ids(300, 0), i] for i in range(8)], 10)
    assert [len(step) for step in context.steps] == [1] + [8] * 10


def test_a_long_prompt_enters_beside_a_running_stream(model):
    context = Recorded(model, n_batch=16)
    context.generate([[1], [2], ids(40, 0)], [6, 1, 1], n_parallel=2)
    assert [list(step.values()) for step in context.steps] == [[1, 1], [1, 15], [1, 15], [1, 10], [1], [1]]


def test_more_prompts_and_prefixes_than_sequences(model):
    prompts = [[*ids(9, i % 150), i // 150] for i in range(300)]
    results = Recorded(model).generate(prompts, 2, n_parallel=1000)
    assert [result.tokens for result in results] == [by_hand(prompt, 2) for prompt in prompts]


def test_streams_that_outgrow_the_cache_take_turns_and_end_at_its_edge(model):
    results = Recorded(model, n_ctx=300).generate([[1], [2, 3]], None)
    assert [result.tokens for result in results] == [by_hand([1], 300), by_hand([2, 3], 299)]
    assert {result.finish_reason for result in results} == {"n_ctx"}


def test_a_seed_belongs_to_its_sequence(model):
    context, prompt = Recorded(model), ids(20, 0)
    together = context.generate([prompt] * 3, 12, 1.0, seed=5)
    assert len({tuple(result.tokens) for result in together}) == 3
    for result in [*together, *context.generate(prompt, 12, 1.0)]:
        assert context.generate([[9], prompt], 12, 1.0, seed=[0, result.seed])[1].tokens == result.tokens


@pytest.mark.parametrize("temperature", [0.0, 0.9])
def test_speculation_gives_the_same_tokens_in_fewer_passes(model, temperature):
    plain, guessing = Recorded(model, copying_logits), Recorded(model, copying_logits)
    [expected] = plain.generate(ids(12, 0), 300, temperature, seed=1)
    [result] = guessing.generate(ids(12, 0), 300, temperature, seed=1, speculate=True)
    assert result.tokens == expected.tokens
    assert len(guessing.steps) == 300 - result.n_accepted < 220
    assert result.n_guessed > result.n_accepted


def test_guesses_that_keep_failing_are_given_up():
    """The worst text for it: a phrase comes back again and again, and never goes on in the same way."""
    guesser, n_guessed = Guesser([0]), 0
    for fresh in range(100, 300):
        for token in [1, fresh]:
            n_guessed += len(guesser.guess(15))
            guesser.append(token)
    assert n_guessed == 0
    guesser = Guesser([0])
    for fresh in range(100, 300):
        for token in range(9):
            guesser.append(token)
        n_guessed += len(guesser.guess(15))
        guesser.append(fresh)
    assert n_guessed < 200 * 3


def test_no_guesses_where_they_could_not_be_taken_back(model):
    context = Recorded(model, copying_logits)
    context.can_rewind = False
    assert context.generate(ids(12, 0), 60, speculate=True)[0].n_guessed == 0


def test_after_continues_a_sequence_but_not_a_synthetic_one(model):
    context = Recorded(model)
    context.decode({4: ids(40, 0)})
    results = context.generate([[1] * 12, [1] * 11 + [2]], 5, after=4)
    assert [result.tokens for result in results] == [by_hand(ids(40, 0) + r.prompt_tokens, 5) for r in results]
    context.fill_synthetic(0, 64)
    with pytest.raises(wb.InputError, match="synthetic"):
        context.generate([1], after=0)
    assert context.sequences == {4: 40, 0: 64}


def test_an_interrupt_leaves_the_context_as_it_was(model):
    def rule(tokens):
        if len(tokens) > 25:
            raise KeyboardInterrupt
        return hashed_logits(tokens)

    context = Recorded(model, rule)
    context.decode({0: [1, 2]})
    with pytest.raises(KeyboardInterrupt):
        context.generate([ids(20, 0)] * 3)
    assert context.sequences == {0: 2}


@pytest.mark.parametrize(
    ("prompts", "options", "cause"),
    [
        (None, {}, "a prompt is"), ([[1], []], {}, "prompt 1 is empty"), ([N_VOCAB], {}, "outside the vocabulary"),
        ([1] * 65, {}, "raise n_ctx"), ("text", {}, "no vocabulary"), ([1], {"stop": "a"}, "no vocabulary"),
        ([1], {"stop": [""]}, "stop must"), ([1], {"max_tokens": -1}, "max_tokens"), ([1], {"seed": [1, 2]}, "2 val"),
        ([1], {"temperature": np.nan}, "temperature"), ([1], {"top_p": 95}, "top_p"), ([1], {"top_k": 0.5}, "top_k"),
        ([1], {"n_parallel": 0}, "n_parallel"), ([1], {"after": 3}, "empty"), ([1], {"on_text": True}, "on_text"),
    ],
)  # fmt: skip
def test_bad_requests(model, prompts, options, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        Recorded(model, n_ctx=64).generate(prompts, **options)
