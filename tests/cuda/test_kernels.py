"""The real .cu sources on the host stand-in, against the reference."""

from itertools import pairwise

import pytest
from gguf import GGMLQuantizationType as Type
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from workbench.backends.cuda import checks
from workbench.backends.cuda.attention import HEAD_SIZES
from workbench.backends.cuda.checks import TOLERANCE
from workbench.backends.cuda.flash import TOLERANCES, attention_error
from workbench.gpu import primitives

QUANTIZED = checks.attention_check(64, 64, "q8_0", "q8_0")
HALF = TOLERANCES["float16"]
MATMULS, FLASH, PLAIN = checks.weights_check(Type.Q4_0), checks.attention_check(64, 64), checks.attention_check(48, 20)


def test_the_primitives(device):
    assert max(primitives.primitive_errors(device).values()) < primitives.TOLERANCE


def test_a_primitive_that_differs_is_named(gpu, device):
    gpu.plant("probe.cu", "load_matrices<true>", "load_matrices<false>")
    errors = primitives.primitive_errors(device)
    assert [name for name in errors if errors[name] > primitives.TOLERANCE] == ["ldmatrix.trans"]


@pytest.mark.parametrize("check", checks.every_check(), ids=lambda check: check.name)
def test_each_op_weight_type_and_cache(gpu, device, check):
    assert check.error(device) < check.limit
    assert gpu.n_replays


@pytest.mark.parametrize(
    "check, kernels",
    [(MATMULS, "matvec_one matvec matmul"), (FLASH, "attend attend_decode combine"), (PLAIN, "attend_plainly")],
)
def test_a_check_reaches_every_path(gpu, device, check, kernels):
    check.error(device)
    assert set(kernels.split()) <= {name for name, _ in gpu.log}


@pytest.mark.parametrize("size", [64, 128])
def test_decoding_with_fused_rope_and_split_keys(gpu, device, size):
    device.n_multiprocessors = 8
    assert checks.attention_check(size, size).error(device, checks.DEEP_STEPS) < TOLERANCE
    assert ("attend_decode", "combine") in pairwise(name for name, _ in gpu.log)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("heads, kv_heads", [(2, 2), (8, 1), (22, 2)])
def test_decoding_with_any_group_size(gpu, device, dtype, heads, kv_heads):
    assert attention_error(device, dtype, 128, 1, 300, heads=heads, kv_heads=kv_heads, window=290) < TOLERANCES[dtype]
    assert gpu.log[0][0] == "attend_decode"


def test_plain_attention_over_several_rounds(device):
    assert PLAIN.error(device, [(150, 0), (150, 1)]) < TOLERANCE


@pytest.mark.parametrize("size", HEAD_SIZES)
def test_prefill_with_split_keys(device, size):
    assert attention_error(device, "float16", size, 33, 530, window=520) < HALF


@pytest.mark.parametrize("n_queries", [2, 90])
def test_bfloat16(device, n_queries):
    assert attention_error(device, "bfloat16", 64, n_queries, 200) < TOLERANCES["bfloat16"]


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    n_queries=st.sampled_from([1, 2, 15, 17, 33, 64, 129]),
    n_keys=st.sampled_from([0, 1, 31, 32, 33, 64, 65, 130, 257, 600]),
    heads=st.sampled_from([(1, 1), (2, 2), (3, 1), (4, 2)]),
    mask=st.sampled_from([(False, None), (True, None), (True, 1), (True, 33), (True, 100), (True, 2**31 - 1)]),
    scale=st.sampled_from([0.125, 4.0, 0.0, -0.2]),
    batch=st.integers(1, 2),
)
def test_attention_on_any_shape_and_mask(device, n_queries, n_keys, heads, mask, scale, batch):
    options = {"heads": heads[0], "kv_heads": heads[1], "causal": mask[0], "window": mask[1], "scale": scale}
    assert attention_error(device, "float16", 64, n_queries, n_keys, batch=batch, **options) < HALF


BUGS = {
    "no barrier in attention": (FLASH, "attention.cu", "__syncthreads();  // this tile", "//"),
    "no barrier in plain attention": (PLAIN, "heads.cu", "__syncthreads();  // every weight", "//"),
    "no barrier in matmul": (MATMULS, "matmul.cu", "__syncthreads();  // this stage", "//"),
    "no barrier before the sum": (MATMULS, "matmul.cu", "__syncthreads();  // every warp's sums", "//"),
    "no barrier after the sum": (MATMULS, "matmul.cu", "__syncthreads();  // and read", "//"),
    "no barrier in the norm": (MATMULS, "common.cuh", "__syncthreads();", ""),
    "a wait for too few copies": (FLASH, "attention.cu", "copy_wait<SLOTS - 2>", "copy_wait<SLOTS - 1>"),
    "a mask one key too wide": (FLASH, "attention.cu", "min(at + ahead, end - 1)", "min(at + ahead + 1, end - 1)"),
    "unused slots read": (FLASH, "attention.cu", "valid = first + key < end", "valid = true"),
    "no barrier after dequantizing": (QUANTIZED, "attention.cu", "__syncthreads();  // the whole tile", "//"),
    "unused quantized slots read": (QUANTIZED, "attention.cu", "i / HEAD < n_valid", "true"),
    "no barrier after the fused RoPE": (FLASH, "attention_decode.cu", "__syncthreads();  // the queries", "//"),
    "no barrier before the warps merge": (FLASH, "attention_decode.cu", "__syncthreads();  // every warp's", "//"),
    "unused slots read in decoding": (FLASH, "attention_decode.cu", "lowest_key), end - 1)", "lowest_key), end)"),
    "a window one key too wide": (PLAIN, "heads.cu", "end - 1 - behind", "end - 2 - behind"),
    "the wrong rotary style": (PLAIN, "rope.cuh", "neox ? n_pairs : 1", "1"),
    "no barrier among the experts": (checks.EXPERTS, "experts.cu", "__syncthreads();", ""),
    "no barrier in the convolution": (checks.RECURRENCE, "recurrent.cu", "__syncthreads();", ""),
    "a state that never fades": (checks.RECURRENCE, "recurrent.cu", "*= fade", "*= 1"),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught(gpu, device, bug):
    check, *change = BUGS[bug]
    gpu.plant(*change)
    assert not check.error(device) < check.limit


def test_a_planted_window_bug_is_caught(gpu, device):
    gpu.plant("attention.cu", "from = at - behind - mine", "from = at - behind - mine - 1")
    assert attention_error(device, "float16", 64, 3, 100, window=33) > HALF


@pytest.mark.parametrize(
    "old, new, complaint",
    [
        ("factors[row] = factor;", "factors[row] = factors[-1] = factor;", "beyond an allocation"),
        ("= from[source * length + i]", "= ((uint4*)((char*)from + 4))[i]", "misaligned"),
        ("int length) {\n    wait_for_predecessor();", "int length) {", "never waited"),
    ],
)
def test_the_stand_in_notices_what_a_gpu_would_punish(gpu, device, old, new, complaint):
    gpu.plant("rows.cu", old, new)
    with pytest.raises(AssertionError, match=complaint):
        MATMULS.error(device)
