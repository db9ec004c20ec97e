"""`Context(backend="cuda")` and `wb.flash_attention`, on the host stand-in."""

import logging
import sys

import numpy as np
import pytest
import tiny

import workbench as wb
from workbench.backends.cuda import backend, checks
from workbench.backends.cuda.compiler import PROBE
from workbench.backends.cuda.flash import TOLERANCES
from workbench.backends.samples import plain_attention, relative_error
from workbench.gpu.cases import MODEL_TOLERANCE

CUDA = {"backend": "cuda", "n_ctx": 256, "n_ubatch": 64}


@pytest.mark.parametrize("asked, layers", [(None, [3]), (999, [3]), (1, [2, 1])])
def test_placement(trusted, model, caplog, asked, layers):
    with caplog.at_level(logging.DEBUG, "workbench"):
        context = wb.Context(model, n_ctx=256, n_gpu_layers=asked)
    assert [place.n_layers for place in context.placement] == layers
    assert (context.settings.backend, context.settings.n_gpu_layers) == ("cuda", layers[-1])
    assert f"cuda:0: {layers[-1]} of 3 layers" in caplog.text
    assert trusted.used_bytes == pytest.approx(sum(context.placement[-1].memory), rel=0.001)
    context.close()
    assert trusted.used_bytes == 0


def test_as_many_layers_as_fit(trusted, model):
    with wb.Context(model, **CUDA, n_gpu_layers=2) as context:
        trusted.capacity = sum(context.placement[-1].memory) + backend.HEADROOM_BYTES
    assert wb.Context(model, **CUDA).settings.n_gpu_layers == 2


def test_the_cache_grows_for_many_short_sequences(trusted, model):
    batch = {sequence: [sequence] for sequence in range(14)}
    contexts = [wb.Context(model, n_ctx=64, backend=name) for name in ("cuda", "reference")]
    for context in contexts:
        for _ in range(2):  # so that there is a graph, which holds the old addresses
            context.decode({20: [1]})
        context.decode(batch)
    assert relative_error(*(context.decode({20: [2]})[20] for context in contexts)) < MODEL_TOLERANCE


def test_a_decode_step_is_one_graph_of_dependent_launches(trusted, model):
    context = wb.Context(model, **CUDA)
    context.decode({0: range(9)})
    trusted.log.clear()
    context.decode({0: [1]})
    assert [early for _, early in trusted.log] == [False] + [True] * (len(trusted.log) - 1)
    assert {name for name, _ in trusted.log} == {"embed", "matvec_one", "attend_decode", "copy_rows"}
    context.decode({0: [1]})
    trusted.log.clear()
    context.decode({0: [1]})
    assert (trusted.log, trusted.n_replays) == ([], 2)


@pytest.mark.parametrize("major, switch", [(8, "1"), (12, "0")])
def test_no_dependent_launch_before_sm_90_or_when_switched_off(trusted, model, monkeypatch, major, switch):
    trusted.properties["major"] = major
    monkeypatch.setenv("WORKBENCH_PDL", switch)
    wb.Context(model, **CUDA).decode({0: [1]})
    assert trusted.log and not any(early for _, early in trusted.log)


def test_argmax_on_the_device(trusted, model):
    batch = {0: [5, 6, 7], 1: [8], 2: []}
    expected = {i: int(rows.argmax()) for i, rows in wb.Context(model, **CUDA).decode(batch).items() if len(rows)}
    assert wb.Context(model, **CUDA).decode_greedy(batch) == expected
    assert trusted.log[-1][0] == "argmax"


def test_greedy_generation_leaves_the_logits_on_the_device(trusted, model):
    context, prompts = wb.Context(model, **CUDA), [[5, 6, 7], [8]]
    found = context.generate(prompts, 4)
    assert "argmax" in dict(trusted.log)
    trusted.log.clear()
    drawn = context.generate(prompts, 4, temperature=1.0, top_p=0.0)
    assert [each.tokens for each in found] == [each.tokens for each in drawn] and "argmax" not in dict(trusted.log)


def test_greedy_generation_on_the_device_refuses_nan(trusted, tmp_path):
    path = tiny.model(tmp_path / "m.gguf", layers=1, edit=lambda tensors: tensors["output_norm.weight"].fill(np.nan))
    with pytest.raises(wb.ModelError, match="not finite"):
        wb.Context(wb.load(path), **CUDA).generate([1], 2)


def test_synthetic_depth_leaves_no_nan(trusted, model):
    context = wb.Context(model, **CUDA)
    context.fill_synthetic(0, 100)
    assert np.isfinite(context.decode({0: [1]})[0]).all()


def test_the_roof(device):
    assert device.roof() == (1000 << 18, 1000 * 16 * 8 * 8 * 4096)  # a kernel takes the stand-in a millisecond


def test_the_check_at_first_use_runs_once_and_stops_wrong_kernels(gpu, model, monkeypatch):
    gpu.plant("attention.cu", "__syncthreads();  // this tile", "//")
    with pytest.raises(wb.BackendError, match=r"attention on .* give wrong results on host stand-in"):
        wb.Context(model, **CUDA)
    gpu.plant("attention.cu", "// has arrived", "__syncthreads();  //")
    wb.Context(model, **CUDA)
    monkeypatch.setattr(checks.Check, "error", lambda *_: 1.0)
    wb.Context(model, **CUDA)
    gpu.properties["name"] = b"another GPU"
    with pytest.raises(wb.BackendError, match="wrong results on another GPU"):
        wb.Context(model, **CUDA)


def no_driver():
    raise RuntimeError("cudaErrorInsufficientDriver")


@pytest.mark.parametrize(
    "spoil, complaint, warns",
    [
        (lambda gpu, patch: patch.setitem(sys.modules, "cupy", None), "needs CuPy", False),
        (lambda gpu, patch: patch.setattr(gpu.cupy.cuda.runtime, "getDevice", no_driver), "no NVIDIA GPU", False),
        (lambda gpu, patch: gpu.properties.update(major=7, minor=5), "too old: it is sm_75", True),
        (lambda gpu, patch: patch.setattr(gpu, "capacity", 1000), "0 MB free", True),
    ],
)
def test_an_unusable_gpu_is_an_error_unless_any_back_end_will_do(
    gpu, model, monkeypatch, caplog, spoil, complaint, warns
):
    spoil(gpu, monkeypatch)
    for settings in ({"backend": "cuda"}, {"n_gpu_layers": 1}):
        with pytest.raises(wb.BackendError, match=complaint):
            wb.Context(model, **settings)
    assert wb.Context(model).settings.backend == "cpu"
    assert (complaint in caplog.text) == warns


def test_memory_that_runs_out_later_leaves_the_sequences(trusted, model):
    context = wb.Context(model, backend="cuda", n_ctx=64)
    trusted.capacity = trusted.used_bytes
    with pytest.raises(wb.BackendError, match="out of memory"):
        context.decode({sequence: [1] for sequence in range(30)})
    assert context.sequences == {} and np.isfinite(context.decode({0: [1]})[0]).all()


class Foreign:
    """Another library's tensor."""

    def __init__(self, array):
        self.shape, self.__dlpack__, self.__dlpack_device__ = array.shape, lambda: array, array.__dlpack_device__


def test_flash_attention_reads_views_and_dlpack_in_place_on_the_current_stream(gpu, device, monkeypatch):
    packed = np.random.default_rng(0).standard_normal((2, 40, 4, 64)).astype(np.float16)
    parts = np.s_[:, :, :2], np.s_[:, :30, 2:3], np.s_[:, :30, 3:]  # so the first ten queries see nothing
    on_gpu = device.upload(packed)
    monkeypatch.delattr(gpu.cupy.ndarray, "copy")
    with device.new_stream():  # the stand-in refuses a launch on any other
        found = wb.flash_attention(Foreign(on_gpu[parts[0]]), on_gpu[parts[1]], on_gpu[parts[2]], window=7).get()
    expected = plain_attention(*(packed[part] for part in parts), causal=True, scale=0.125, window=7)
    assert found.dtype == np.float16 and not found[:, :10].any()
    assert relative_error(found, expected) < TOLERANCES["float16"]


@pytest.mark.parametrize("wrap, synchronization_count", [(Foreign, 1), (lambda array: array, 0)])
def test_flash_attention_finishes_before_it_releases_foreign_inputs(
    trusted, device, monkeypatch, wrap, synchronization_count
):
    launch_counts = []
    monkeypatch.setattr(type(device), "synchronize", lambda _: launch_counts.append(len(trusted.log)))
    x = device.upload(np.ones((1, 9, 1, 64), np.float16))
    wb.flash_attention(x, wrap(x), x)
    assert launch_counts == [len(trusted.log)] * synchronization_count


def test_a_corrupt_cubin_is_compiled_again(monkeypatch, tmp_path):
    pytest.importorskip("cuda.bindings")
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path))
    expected = PROBE.cubin(80)
    [path] = tmp_path.glob("cuda/*.cubin")
    path.write_bytes(path.read_bytes()[:-100])
    assert PROBE.cubin(80) == expected


def test_flash_attention_copies_what_is_misaligned(trusted, device):
    x = np.random.default_rng(0).standard_normal((1, 9, 1, 65)).astype(np.float16)
    found = wb.flash_attention(*[device.upload(x)[..., 1:]] * 3, causal=False).get()
    assert relative_error(found, plain_attention(*[x[..., 1:]] * 3, False, 0.125, None)) < TOLERANCES["float16"]


@pytest.mark.parametrize("dtype, size, complaint", [("f4", 64, "float16 or bfloat16"), ("f2", 40, "head size")])
def test_flash_attention_refuses_what_it_lacks(device, dtype, size, complaint):
    with pytest.raises(wb.InputError, match=complaint):
        wb.flash_attention(*[device.empty((1, 2, 1, size), dtype)] * 3)
