"""The Hopper kernels on the emulator, against the reference."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import workbench as wb
from workbench.backends.cuda import checks
from workbench.backends.cuda.checks import TOLERANCE
from workbench.backends.cuda.device import Device
from workbench.backends.cuda.flash import TOLERANCES, attention_error
from workbench.backends.cuda.sm90.attention import HEAD_DIMS, PrefillProblem
from workbench.backends.cuda.sm90.checks import MatmulCheck, compute_matmul_error
from workbench.backends.cuda.sm90.matmul import TILINGS
from workbench.backends.samples import plain_attention, relative_error
from workbench.formats.quants import QUANTS
from workbench.gpu.cases import MODEL_TOLERANCE

from .test_models import error_of

REUSES_FIXTURES = [HealthCheck.function_scoped_fixture]
PAGED_ATTENTION = checks.attention_check(64, 64)


def test_every_tiling(hopper):
    assert MatmulCheck(Type.Q4_K).error(hopper) < TOLERANCE


@pytest.mark.parametrize("ggml_type", [Type.F16, *QUANTS], ids=lambda ggml_type: ggml_type.name)
def test_matvec_for_each_weight_type(hopper, ggml_type):
    assert compute_matmul_error(hopper, ggml_type, None) < TOLERANCE


@settings(max_examples=25, suppress_health_check=REUSES_FIXTURES)
@given(
    tiling=st.sampled_from([None, *TILINGS]),
    token_count=st.sampled_from([2, 7, 17, 70]),
    splits=st.sampled_from([1, 2, 4, 8]),
    shape=st.tuples(st.sampled_from([1, 16, 65, 200, 600]), st.sampled_from([256, 768, 2304])),
)
def test_matmul_on_any_shape(hopper, tiling, token_count, splits, shape):
    assert compute_matmul_error(hopper, Type.Q4_K, tiling, token_count if tiling else 1, splits, shape) < TOLERANCE


@pytest.mark.parametrize("width", [4, 100, 192])
def test_matmul_pads_columns_to_whole_stages(hopper, width):
    assert compute_matmul_error(hopper, Type.F16, TILINGS[0], 5, 2, shape=(20, width)) < TOLERANCE


def test_matmul_epilogues(gpu, hopper):
    assert checks.weights_check(Type.Q4_K).error(hopper) < TOLERANCE
    assert {"matvec_sm90", "matmul_sm90"} <= dict(gpu.log).keys()


@pytest.mark.parametrize("head_dim", HEAD_DIMS)
def test_attention_on_a_paged_cache_with_nan_in_unused_slots(gpu, hopper, head_dim):
    assert checks.attention_check(head_dim, head_dim).error(hopper, [(133, 2), (60, 95)]) < TOLERANCE
    assert "attend_sm90" in dict(gpu.log)


@pytest.mark.parametrize("dtype, head_dim", [("bfloat16", 64), ("float16", 128), ("float16", 256)])
def test_attention_on_arrays(gpu, hopper, dtype, head_dim):
    assert attention_error(hopper, dtype, head_dim, 200, 450, window=380) < TOLERANCES[dtype]
    assert list(dict(gpu.log)) == ["attend_sm90"]


@settings(max_examples=50, suppress_health_check=REUSES_FIXTURES)
@given(
    query_count=st.sampled_from([1, 63, 128, 129, 300]),
    key_count=st.sampled_from([1, 31, 128, 129, 257, 600]),
    heads=st.sampled_from([(1, 1), (3, 1), (4, 2)]),
    mask=st.sampled_from([(False, None), (True, None), (True, 1), (True, 129), (True, 300), (True, 2**31 - 1)]),
    scale=st.sampled_from([0.125, 4.0]),
    batch=st.integers(1, 2),
)
def test_attention_on_any_shape_and_mask(hopper, monkeypatch, query_count, key_count, heads, mask, scale, batch):
    monkeypatch.setattr(PrefillProblem, "prefers_sm90", lambda *_: True)
    options = {"heads": heads[0], "kv_heads": heads[1], "causal": mask[0], "window": mask[1], "scale": scale}
    error = attention_error(hopper, "float16", 64, query_count, key_count, batch=batch, **options)
    assert error < TOLERANCES["float16"]


@pytest.mark.parametrize(
    "index, scale, kernel",
    [(np.s_[:, :, 1:], 0.1, "attend_sm90"), (np.s_[:, ::-1], 0.1, "attend"), (np.s_[:], -0.1, "attend")],
)
def test_views_and_scales_select_a_kernel_that_supports_them(trusted, hopper, index, scale, kernel):
    x = np.random.default_rng(0).standard_normal((2, 100, 3, 64)).astype(np.float16)
    actual = wb.flash_attention(*[hopper.upload(x)[index]] * 3, scale=scale).get()
    assert relative_error(actual, plain_attention(*[x[index]] * 3, True, scale, None)) < TOLERANCES["float16"]
    assert list(dict(trusted.log)) == [kernel]


@pytest.mark.parametrize("switch, uses_sm90", [("1", True), ("0", False)])
def test_a_model(trusted, hopper, model, monkeypatch, switch, uses_sm90):
    monkeypatch.setenv("WORKBENCH_SM90", switch)
    assert error_of(model) < MODEL_TOLERANCE
    kernels = {name for name, _ in trusted.log if name.endswith("sm90")}
    assert kernels == ({"attend_sm90", "matmul_sm90", "matvec_sm90"} if uses_sm90 else set())


def test_peak_flops_count_wgmma(gpu, hopper):
    assert hopper.roof()[1] == 1000 * 16 * 2 * 8 * (2 * 64 * 128 * 16)  # a kernel takes the emulator a millisecond
    assert "multiply_wgmma" in dict(gpu.log)


def run_matvec(device: Device):
    return compute_matmul_error(device, Type.Q4_0, None, shape=(600, 4608))


def run_matmul(device: Device):
    return compute_matmul_error(device, Type.Q4_0, TILINGS[0], 9, 2, shape=(75, 4608))


def run_attention(device: Device):
    return attention_error(device, "float16", 64, 200, 450)


FAULTS = {
    "wrong phase": (run_matvec, "pipeline.cuh", "full[cursor.stage], cursor.phase)", "full[cursor.stage], 0)"),
    "no wait for a free stage": (
        run_matmul,
        "pipeline.cuh",
        "wait_barrier(empty[cursor.stage], cursor.phase - 1);",
        "",
    ),
    "no wait for a full stage": (run_matvec, "matvec.cu", "shared.ring.wait(cursor);", ""),
    "no release": (run_matvec, "matvec.cu", "shared.ring.release(cursor);", ""),
    "wrong byte count": (run_matmul, "matmul.cu", "sizeof stage.activations + ", ""),
    "no swizzle": (run_matmul, "matmul.cu", "(i % 8 ^ token % 8)", "i % 8"),
    "no wgmma fence": (run_matmul, "matmul.cu", "fence_wgmma();", ""),
    "copy before the dependency wait": (run_matmul, "matmul.cu", "wait_for_predecessor();\n        Cursor", "Cursor"),
    "no cluster barrier": (run_matmul, "matmul.cu", "sync_cluster();  // every", "//"),
    "early exit from a cluster": (run_matmul, "matmul.cu", "if (gridDim.z > 1) sync_cluster();", ""),
    "no wait for the scores": (run_attention, "attention.cu", "wait_wgmma<1>();", "wait_wgmma<2>();"),
    "wrong descriptor stride": (run_attention, "pipeline.cuh", "(1024 >> 4)", "(512 >> 4)"),
    "unused values read": (PAGED_ATTENTION.error, "attention.cu", "if (IS_PAGED) clear_unused", "if (0) clear_unused"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_an_injected_fault_is_detected(gpu, hopper, fault):
    run, file, old, new = FAULTS[fault]
    assert run(hopper) < TOLERANCE
    gpu.plant(f"sm90/{file}", old, new)
    with pytest.raises(AssertionError):  # from the emulator, or from the comparison
        assert run(Device()) < TOLERANCE
