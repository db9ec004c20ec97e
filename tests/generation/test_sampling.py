import ctypes
from types import SimpleNamespace

import numpy as np
import peer
import pytest
from scipy.special import softmax

import workbench as wb
from workbench.engine.sampling import Sampler

SETTINGS = [(1.0, 0, 1.0, 0.0), (0.7, 40, 1.0, 0.0), (0.8, 40, 0.95, 0.05), (1.3, 0, 0.9, 0.0), (1.5, 0, 1.0, 0.02),
            (0.5, 700, 0.99, 0.0), (2.0, 3, 0.5, 0.0), (1.0, 0, 0.0, 0.0), (1.0, 10**6, 0.98, 0.0)]  # fmt: skip


def row(n_vocab, spread, seed=0):
    return np.random.default_rng(seed).normal(0, spread, n_vocab).astype(np.float32)


def llama_cpp_probabilities(logits, temperature, top_k, top_p, min_p):
    lc = peer.library()
    data = np.zeros(len(logits), [("id", "i4"), ("logit", "f4"), ("p", "f4")])
    data["id"], data["logit"] = range(len(logits)), logits
    array = lc.llama_token_data_array(data.ctypes.data_as(ctypes.POINTER(lc.llama_token_data)), len(data), -1, False)
    for sampler in (
        lc.llama_sampler_init_top_k(top_k), lc.llama_sampler_init_top_p(top_p, 1),
        lc.llama_sampler_init_min_p(min_p, 1), lc.llama_sampler_init_temp(temperature),
    ):  # fmt: skip
        lc.llama_sampler_apply(sampler, ctypes.byref(array))
        lc.llama_sampler_free(sampler)
    left, probabilities = data[: array.size], np.zeros(len(logits))
    probabilities[left["id"]] = softmax(left["logit"].astype(float))
    return probabilities


def by_definition(logits, temperature, top_k, top_p, min_p):
    order = np.argsort(-logits)[: top_k or None]
    shares = softmax(logits[order].astype(float))
    order = order[
        ((shares.cumsum() - shares < top_p) | (shares == shares[0]) | (top_p == 1)) & (shares >= min_p * shares[0])
    ]
    probabilities = np.zeros(len(logits))
    probabilities[order] = softmax(logits[order].astype(float) / temperature)
    return probabilities


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize(
    ("judge", "n_vocab", "spread"),
    [
        (llama_cpp_probabilities, 7, 1),
        (llama_cpp_probabilities, 1500, 2),
        (by_definition, 32_001, 4),  # llama.cpp sums in float32, which moves top-p's edge in a large vocabulary
        (by_definition, 128, 40),
        (by_definition, 900, 0.1),
    ],
)
def test_a_draw_is_the_inverse_of_the_distribution(settings, judge, n_vocab, spread):
    sampler = Sampler(n_vocab, *settings)
    for seed in range(3):
        logits = row(n_vocab, spread, seed) + np.float32(30 * (seed - 1))
        logits[[0, -1]] = -np.inf
        expected = judge(logits, *settings)
        ends = expected.cumsum()
        for uniform in [0, 1 - 2**-53, *np.random.default_rng(seed).random(100)]:
            token = sampler(logits, SimpleNamespace(random=lambda uniform=uniform: uniform))
            assert expected[token] and ends[token] - expected[token] - 1e-5 <= uniform <= ends[token] + 1e-5


def test_ties_and_too_few_tokens():
    logits, rng = np.float32([0, -np.inf, 0, 0, -1, -np.inf, -np.inf]), np.random.default_rng(0)
    for top_k, expected in (2, {0, 2, 3}), (6, {0, 2, 3, 4}):
        sampler = Sampler(7, 1.0, top_k, 1.0, 0.0)
        assert {sampler(logits, rng) for _ in range(200)} == expected


@pytest.mark.parametrize("temperature", [0, 1e-300, 1e-20])
def test_the_cold_limit_is_greedy(temperature):
    logits = row(2000, 30)
    assert Sampler(2000, temperature, 0, 1, 0)(logits, np.random.default_rng(0)) == logits.argmax()


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("n_vocab", [3, 64])
def test_logits_that_are_not_finite_are_refused(temperature, value, n_vocab):
    with pytest.raises(wb.ModelError, match="not finite"):
        Sampler(n_vocab, temperature, 2, 0.9, 0)(np.full(n_vocab, value, np.float32), np.random.default_rng(0))
