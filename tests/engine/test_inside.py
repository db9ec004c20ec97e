import numpy as np
import pytest

import workbench as wb
from workbench.engine.inside import NAMES

TOKENS = np.random.default_rng(0).integers(0, 101, 90)


@pytest.mark.parametrize("name", ["llama", "gemma4", "qwen35"])
def test_captured_values_agree_between_back_ends_and_with_each_other(small, name):
    ours, exact = (
        wb.Context(small(name), backend=backend, n_ubatch=n_ubatch).capture({0: TOKENS}, NAMES)
        for backend, n_ubatch in (("cpu", 40), ("reference", 512))
    )
    assert ours.keys() == exact.keys()
    for (layer, kind), values in ours.items():
        np.testing.assert_allclose(values, exact[layer, kind], atol=5e-3)
        if kind == "attention_weights":
            v = np.repeat(ours[layer, "v"], len(values) // ours[layer, "v"].shape[1], axis=1)
            np.testing.assert_allclose(np.einsum("hrk,khd->rhd", values, v), ours[layer, "attention"], atol=1e-4)


def test_the_first_residual_is_the_embedding(small):
    context = wb.Context(small())
    captured = context.capture({0: TOKENS[:3], 1: TOKENS[3:5]}, "residual", [0])
    np.testing.assert_array_equal(captured[0, "residual"], small().weights["token_embd.weight"].values(TOKENS[:5]))
    assert context.sequences == {0: 3, 1: 2}


@pytest.mark.parametrize("name", ["llama", "gemma4"])
@pytest.mark.parametrize("cache_type", ["f16", "q8_0", "q4_0"])
def test_the_model_runs_on_a_users_attention(small, name, cache_type):
    def logits(attention):
        context = wb.Context(
            small(name), n_ubatch=40, type_k=cache_type, type_v=cache_type, backend="cpu", attention=attention
        )
        return context.decode({0: TOKENS, 1: TOKENS[:7]})[0]

    np.testing.assert_allclose(logits(wb.flash_attention), logits(None), atol=2e-3)
    assert np.abs(logits(lambda *qkv, **options: wb.flash_attention(*qkv, window=2)) - logits(None)).max() > 0.1


@pytest.mark.parametrize("name", ["llama", "gemma4"])
def test_captured_weights_are_those_of_the_attention_function(small, name):
    def average_last_three(q, k, v, **options):
        k *= 0  # in place, which must not affect later calls
        return wb.flash_attention(q, k, v, window=3)

    context = wb.Context(small(name), n_ubatch=40, attention=average_last_three)
    captured = context.capture({0: TOKENS}, "attention_weights")
    mask = np.tri(90) - np.tri(90, k=-3)
    expected = np.broadcast_to(mask / mask.sum(axis=1, keepdims=True), (4, 90, 90))
    assert len(captured) == context.program.n_layers
    for weights in captured.values():
        np.testing.assert_allclose(weights, expected, atol=1e-6)


def test_captured_weights_of_an_equivalent_function_match_the_built_in_ones(small):
    actual, expected = (
        wb.Context(small(), backend="cpu", attention=attention).capture({0: TOKENS}, "attention_weights", [0])
        for attention in (wb.flash_attention, None)
    )
    np.testing.assert_allclose(actual[0, "attention_weights"], expected[0, "attention_weights"], atol=1e-6)


def test_weights_of_a_nonlinear_attention_function_are_rejected(small):
    context = wb.Context(small(), attention=lambda *qkv, **options: np.maximum(wb.flash_attention(*qkv, **options), 0))
    with pytest.raises(wb.InputError, match="not a deterministic weighted sum of v"):
        context.capture({0: TOKENS}, "attention_weights")
    assert context.sequences == {}
    assert context.capture({0: TOKENS}, "attention")[0, "attention"].min() == 0


def test_a_result_of_the_wrong_shape_is_refused(small):
    context = wb.Context(small(), attention=lambda q, k, v, **options: v)
    with pytest.raises(wb.InputError, match=r"shape \(1, 2, 4, 16\), not \(1, 2, 2, 16\)"):
        context.decode({0: [1, 2]})
    assert context.sequences == {}
