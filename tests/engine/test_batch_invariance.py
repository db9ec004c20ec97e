"""On the CPU, a sequence's logits are bit-identical whatever else is in the batch and however it is scheduled."""

import functools

import numpy as np
import pytest
import software_tiles
import tiny

import workbench as wb
from workbench.engine.sampling import Sampler
from workbench.kernels.cpu import isa

FASTEST = next(name for name, each in isa.available().items() if not each.has_amx)
LONG_WINDOW = tiny.VARIANTS["gemma3"]["metadata"] | {"attention.sliding_window": 1100}


def amplify_queries(tensors):
    """Query norms then straddle the limit above which int16 attention is too coarse."""
    for name in tensors:
        if name.endswith("attn_q.weight"):
            tensors[name] *= 9.7


MODELS = {
    "llama": ("Q8_0", {}),
    "outliers": ("F32", {"key_size": 64, "edit": amplify_queries}),
    "long window": ("Q8_0", tiny.VARIANTS["gemma3"] | {"metadata": LONG_WINDOW}),
    **{name: ("Q8_0", tiny.VARIANTS[name]) for name in ("qwen3moe", "qwen35", "gemma4")},
}
CASES = [
    *((name, FASTEST, {}) for name in MODELS),
    ("llama", FASTEST, {"type_k": "q8_0", "type_v": "q8_0"}),
    ("long window", FASTEST, {"flash_attn": False}),
    ("llama", "amx", {}),
    ("qwen3moe", "amx", {}),
]


@pytest.fixture(scope="module")
def load_model(tmp_path_factory):
    @functools.cache
    def load(name):
        weight_type, options = MODELS[name]
        return wb.load(tiny.model(tmp_path_factory.mktemp("invariance") / "m.gguf", weight_type, **options))

    return load


@pytest.fixture(params=CASES, ids=lambda case: "-".join([*case[:2], *case[2]]))
def open_context(request, load_model, monkeypatch):
    name, isa_name, settings = request.param
    software_tiles.choose(isa_name, monkeypatch)
    return functools.partial(wb.Context, load_model(name), backend="cpu", **settings)


@pytest.fixture
def check_against_alone(monkeypatch):
    """Generates from all prompts together, and compares the logits of each with those that it gets alone."""
    rows_by_seed = {}
    sample = Sampler.__call__

    def record(sampler, logits, rng):
        rows_by_seed.setdefault(rng.bit_generator.seed_seq.entropy, []).append(logits.copy())
        return sample(sampler, logits, rng)

    def generate(context, prompts, max_tokens, **options):
        rows_by_seed.clear()
        results = context.generate(prompts, max_tokens, **options)
        return results, [np.array(rows_by_seed[result.seed]) for result in results]

    def check(context, prompts, max_tokens, speculate=False, **options):
        results, actual = generate(context, prompts, max_tokens, seed=0, speculate=speculate, **options)
        for index, prompt in enumerate(prompts):
            _, [expected] = generate(context, [prompt], max_tokens, seed=index, **options)
            np.testing.assert_array_equal(actual[index], expected, f"prompt {index}")
        return results

    monkeypatch.setattr(Sampler, "__call__", record)
    return check


def make_tokens(count, seed=0):
    return np.random.default_rng([count, seed]).integers(0, 101, count).tolist()


@pytest.mark.parametrize("logits", ["last", "all"])
def test_decode_is_independent_of_other_sequences(open_context, logits):
    """The other sequences move the micro-batch edges, and change the size and the depth of every step."""
    alone = open_context(n_ctx=8192)
    batched = open_context(n_ctx=8192)
    batched.decode({1: make_tokens(2100)}, "none")
    counts = [(5, 40), (1, 30), (30, 500), (1400, 37), (1, 1), (3, 20), (13, 506), (1, 0), (300, 211), (1, 3)]
    for step, (n_tokens, n_other_tokens) in enumerate(counts):
        tokens = make_tokens(n_tokens, step)
        batch = {1: make_tokens(n_other_tokens), 0: tokens, 2: [step]}
        np.testing.assert_array_equal(batched.decode(batch, logits)[0], alone.decode({0: tokens}, logits)[0])


def test_chunked_prompts_match_each_prompt_alone(open_context, check_against_alone):
    prompts = [make_tokens(count) for count in [6, 1500, 30, 1290, *range(1, 27)]]
    check_against_alone(open_context(n_batch=301), prompts, 6, temperature=0.9)


def test_shared_prefixes_match_each_prompt_alone(open_context, check_against_alone):
    text = make_tokens(1400)
    prompts = [text[:length] + make_tokens(n_more) for length, n_more in [(1400, 0), (1399, 2), (1200, 9), (12, 3)]]
    prompts += [text[:12] + make_tokens(40), text[:1100]]
    results = check_against_alone(open_context(), prompts, 4)
    assert sum(result.n_shared for result in results) > 3600


def test_short_and_long_continuations_match_each_alone(open_context, check_against_alone):
    context = open_context()
    context.decode({0: make_tokens(1300)}, "none")
    text = make_tokens(200)
    check_against_alone(context, [text, text[:10], text[:11], text[:30]], 3, after=0)


def test_preempted_prompt_matches_it_alone(open_context, check_against_alone, monkeypatch):
    monkeypatch.setattr("workbench.engine.scheduling.HEADROOM", 0)
    context = open_context(n_ctx=1400)
    results = check_against_alone(context, [make_tokens(30), make_tokens(1270)], 70, temperature=0.9)
    assert results[1].token_seconds[50] < results[0].token_seconds[-1] < results[1].token_seconds[51]


def test_speculation_matches_plain_generation(open_context, check_against_alone, monkeypatch):
    monkeypatch.setattr("workbench.engine.speculation.Guesser.guess", lambda _, limit, n_streams: [7] * min(limit, 15))
    context = open_context()
    results = check_against_alone(context, [make_tokens(1520), make_tokens(1010)], 30, speculate=True)
    assert all(result.n_guessed > 100 for result in results) or not context.can_rewind


def test_seeded_text_is_independent_of_a_long_prompt(smollm):
    context = wb.Context(smollm(), backend="cpu")
    prompt = "Once upon a time, in a small village by the sea, there lived"
    [alone] = context.generate(prompt, 48, 0.9, seed=1, ignore_eos=True)
    batched = context.generate([make_tokens(1500), prompt], 48, 0.9, seed=0, ignore_eos=True)[1]
    assert batched.tokens == alone.tokens
