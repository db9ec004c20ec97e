import ctypes
import os
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import peer
import pytest
import tiny

import workbench as wb

SETTINGS = [
    {"n_ctx": 1000},
    {"n_ctx": 5000, "n_parallel": 3, "n_ubatch": 300},
    {"n_ctx": 5000, "n_parallel": 3, "n_ubatch": 64, "kv_unified": True},
    {"n_ctx": 3000, "flash_attn": False},
    {"n_ctx": 3000, "type_k": "q8_0", "type_v": "q4_0"},
]


@pytest.fixture(scope="module")
def variant(tmp_path_factory):
    return lambda name, kind="F32": wb.load(tiny.variant(tmp_path_factory.mktemp("plan") / "tiny.gguf", name, kind))


def logged_cache_mib(path, swa_full, n_ctx, n_parallel=1, flash_attn=True, type_k="f16", type_v="f16", **others):
    """Each cache buffer that llama.cpp reports, or None if it refuses the settings."""
    lc, lines = peer.library(), []
    model = lc.llama_model_load_from_file(os.fsencode(path), lc.llama_model_default_params())
    params = lc.llama_context_default_params()
    types = {"type_k": getattr(lc, f"GGML_TYPE_{type_k.upper()}"), "type_v": getattr(lc, f"GGML_TYPE_{type_v.upper()}")}
    given = {"n_ctx": n_ctx, "n_seq_max": n_parallel, "flash_attn_type": int(flash_attn), "swa_full": swa_full}
    for name, value in (given | types | others).items():
        setattr(params, name, value)
    listener = lc.llama_log_callback(lambda level, text, data: lines.append(text.decode()))
    lc.llama_log_set(listener, ctypes.c_void_p())
    context = lc.llama_init_from_model(model, params)
    lc.llama_log_set(peer.library.quiet, None)
    lc.llama_free(context)
    lc.llama_model_free(model)
    return list(map(float, re.findall(r"(?:KV|RS) buffer size = +(\S+)", "".join(lines)))) if context else None


@pytest.mark.parametrize("name", ["llama-3", "qwen3moe", "qwen35", "gemma3", "gemma4", "gemma4-experts"])
def test_the_cache_is_what_llama_cpp_logs(variant, name):
    model, n_compared = variant(name), 0
    for settings in SETTINGS:
        for engine in ("llama.cpp", "llama-cpp-python"):
            if logged := logged_cache_mib(model.path, engine == "llama-cpp-python", **settings):
                planned = wb.plan_memory(model, engine=engine, **settings).cache / 2**20
                assert planned == pytest.approx(sum(logged), abs=0.0051 * len(logged)), (engine, settings)  # 2 decimals
                n_compared += 1
    assert n_compared >= 8


@pytest.mark.parametrize("settings", [{}, {"n_ubatch": 100, "flash_attn": False}, {"n_ctx": 9000, "type_k": "q8_0"}])
def test_the_plan_is_what_a_context_reports(smollm, settings):
    with wb.Context(smollm(), backend="cpu", **settings) as context:
        plan, memory = wb.plan_memory(context.model, **settings), context.memory
    assert (plan.weights, plan.cache) == memory[:2] and plan.scratch == pytest.approx(memory.scratch, rel=0.05)


FILL = """
import sys, psutil, workbench as wb
def fill(model, n_ctx):
    context = wb.Context(model, n_ctx=n_ctx, backend="cpu")
    context.decode({0: range(512)})
    context.fill_synthetic(0, n_ctx - 512)
    return context
model = wb.load(sys.argv[1])
fill(model, 544).close()  # loads the libraries and kernels, which are no part of a plan
before = psutil.Process().memory_info()
context = fill(model, 8192)
after = psutil.Process().memory_info()
print(after.rss - after.shared - (before.rss - before.shared))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's count of private pages")
def test_the_plan_is_what_the_process_really_takes(smollm):
    taken = int(subprocess.check_output([sys.executable, "-c", FILL, smollm().path]))
    assert wb.plan_memory(smollm(), n_ctx=8192).total == pytest.approx(taken, rel=0.05)


@pytest.mark.parametrize("engine", ["workbench", "llama.cpp"])
def test_the_largest_settings_fit_and_the_next_do_not(variant, engine):
    plan = wb.plan_memory(variant("gemma3"), engine=engine, n_ctx=2048, n_parallel=2, budget=9e6)
    assert plan.changed(n_ctx=plan.max_n_ctx).total <= 9e6 < plan.changed(n_ctx=plan.max_n_ctx + 512).total
    fitting, over = (plan.changed(n_parallel=n, n_ctx=1024 * n) for n in (plan.max_n_parallel, plan.max_n_parallel + 1))
    assert fitting.fits and not over.fits
    assert wb.plan_memory(variant("gemma3"), engine=engine, budget=1000).max_n_ctx is None


@pytest.mark.parametrize("engine", ["workbench", "llama.cpp"])
def test_layers_on_the_gpu(smollm, engine):
    plan = wb.plan_memory(smollm(), engine=engine, n_gpu_layers=99, budget=260e6, bandwidth=1e10, gpu_bandwidth=1e12)
    assert not plan.fits and plan.cpu.cache == 0 and plan.gpu.weights == pytest.approx(smollm().n_bytes, rel=0.03)
    most, more = (plan.changed(n_gpu_layers=plan.max_n_gpu_layers + extra) for extra in (0, 1))
    assert sum(most.gpu) <= 260e6 < sum(more.gpu) and most.cpu.cache
    assert (
        1e10 / smollm().n_bytes
        < most.decode_ceiling()
        < plan.decode_ceiling()
        == pytest.approx(1e12 / smollm().n_bytes)
    )


def test_layers_that_share_a_cache_go_to_the_gpu_together(variant):
    plan = wb.plan_memory(variant("gemma4"), n_gpu_layers=2)
    assert "last 4 layers share a cache" in plan.notes[0]
    whole = sum(plan.changed(n_gpu_layers=4).gpu)
    assert [replace(plan, budget=budget).max_n_gpu_layers for budget in (whole, whole - 1)] == [4, None]


def test_llama_cpp_plan_counts_mtp_layers_in_ngl(tmp_path):
    path = tiny.llama(tmp_path / "m.gguf", layers=6, metadata={"nextn_predict_layers": 2})
    plan = wb.plan_memory(path, engine="llama.cpp", n_ctx=256, budget=1e9)
    assert plan.n_layers == plan.max_n_gpu_layers == 7
    layer_cache_bytes = 256 * 2 * 32 * 2
    offloaded_blocks = [plan.changed(n_gpu_layers=ngl).gpu.cache / layer_cache_bytes for ngl in range(9)]
    assert offloaded_blocks == [0, 0, 0, 0, 1, 2, 3, 4, 4]
    assert plan.changed(n_gpu_layers=1).gpu.weights == 4 * (101 * 64 + 64)  # the output matrix and its norm


def foreign(path, architecture, metadata, block):
    shapes = {"token_embd.weight": (50, 64), "output.weight": (50, 64)}
    shapes |= {f"blk.{layer}.{name}.weight": shape for layer in range(4) for name, shape in block.items()}
    metadata = {"block_count": 4, "embedding_length": 64, "attention.head_count": 4} | metadata
    tensors = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    return tiny.write_gguf(
        path, {f"{architecture}.{key}": value for key, value in metadata.items()}, tensors, architecture
    )


def test_experts_and_windows_of_a_model_that_we_cannot_run(tmp_path):
    metadata = {"attention.sliding_window": 128, "expert_count": 8, "expert_used_count": 2}
    path = foreign(tmp_path / "m.gguf", "gpt-oss", metadata, {"attn_output": (64, 64), "ffn_up_exps": (8, 32, 64)})
    plan = wb.plan_memory(path, n_ctx=8192, bandwidth=1e9)
    assert plan.cache == 2 * (8192 + 768) * 256 and "cannot run this model" in str(plan)
    weights = 4 * (4 * (64 * 64 + 2 * 32 * 64) + 50 * 64)
    assert plan.decode_ceiling(1000) == pytest.approx(1e9 / (weights + 2 * (1000 + 128) * 256))


def test_latent_attention_keeps_only_keys(tmp_path):
    metadata = {"attention.head_count_kv": 1, "attention.key_length": 576, "attention.key_length_mla": 192}
    assert (
        wb.plan_memory(foreign(tmp_path / "m.gguf", "deepseek2", metadata, {"attn_output": (64, 64)})).cache
        == 4 * 4096 * 576 * 2
    )


@pytest.mark.parametrize(
    ("metadata", "block", "words"),
    [
        ({}, {"<hyena>": (4, 4)}, "Layers with &lt;hyena&gt; are of an unknown type"),
        ({}, {"ssm_in": (4, 4)}, "recurrent layers are of an unknown type"),
        ({"attention.sliding_window": 64}, {"attn_output": (64, 64)}, "all are counted as full"),
    ],
)
def test_what_is_not_known_is_said(tmp_path, metadata, block, words):
    assert words in wb.plan_memory(foreign(tmp_path / "m.gguf", "novel", metadata, block), bandwidth=1e9)._repr_html_()


@pytest.mark.parametrize(
    ("metadata", "arguments", "cause"),
    [
        ({"block_count": 10**9}, {}, "numbered layers"),
        ({"attention.head_count": "many"}, {}, "head_count"),
        ({}, {"budget": "8GB"}, "budget"),
        ({}, {"n_ctx": 0}, "n_ctx"),
    ],
)
def test_mistakes_are_named(tmp_path, metadata, arguments, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        wb.plan_memory(foreign(tmp_path / "m.gguf", "novel", metadata, {"attn_output": (64, 64)}), **arguments)


@pytest.mark.parametrize("engine", ["workbench", "llama.cpp"])
def test_cuda_backend_without_layer_count_plans_every_layer(tmp_path, engine):
    path = tiny.llama(tmp_path / "m.gguf")
    expected = wb.plan_memory(path, engine=engine, n_gpu_layers=99)
    actual = wb.plan_memory(path, engine=engine, backend="cuda")
    assert (actual.cpu, actual.gpu) == (expected.cpu, expected.gpu)
