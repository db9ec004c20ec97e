import json
import subprocess
import sys
import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from workbench.cli import main

HEALTHY = """\
ggml_cuda_init: found 1 CUDA devices:
  Device 0: NVIDIA GeForce RTX 3060, compute capability 8.6, VMM: yes
system_info: n_threads = 6 (n_threads_batch = 6) / 12 | CUDA : ARCHS = 860 | USE_GRAPHS = 1 | CPU : SSE3 = 1 | \
SSSE3 = 1 | AVX = 1 | AVX2 = 1 | F16C = 1 | FMA = 1 | LLAMAFILE = 1 | OPENMP = 1 | REPACK = 1 |
llama_model_load_from_file_impl: using device CUDA0 (NVIDIA GeForce RTX 3060) - 11800 MiB free
llama_model_loader: loaded meta data with 30 key-value pairs and 292 tensors from m.gguf (version GGUF V3 (latest))
llama_model_loader: - kv  28: tokenizer.chat_template str = CUDA error: out of memory
print_info: file size   = 4.58 GiB (4.89 BPW)
print_info: n_layer          = 32
load_tensors: offloaded 33/33 layers to GPU
load_tensors:        CUDA0 model buffer size =  4403.49 MiB
load_tensors:   CPU_Mapped model buffer size =   281.81 MiB
llama_context: n_ctx         = 16384
llama_context: n_batch       = 2048
llama_context: n_ubatch      = 512
llama_context: flash_attn    = auto
llama_kv_cache:      CUDA0 KV buffer size =  2048.00 MiB
llama_context: Flash Attention was auto, set to enabled
llama_context:      CUDA0 compute buffer size =   258.50 MiB
"""
SIMD = "SSSE3 = 1 | AVX = 1 | AVX2 = 1 | F16C = 1 | FMA = 1 | "
OLD_X86 = "AVX = 0 | AVX2 = 0 | FMA = 0 | NEON = 0 | ARM_FMA = 0 | BLAS = 0 | SSE3 = 0 | VSX = 0 |"
OLD_ARM = OLD_X86.replace("NEON = 0", "NEON = 1")
NO_ROOM = (
    "ggml_backend_cuda_buffer_type_alloc_buffer: allocating {} MiB on device 0: cudaMalloc failed: out of memory\n"
)
NO_GPU = "warning: no usable GPU found, --gpu-layers option will be ignored\n"


def changed(old, new):
    assert old in HEALTHY
    return HEALTHY.replace(old, new)


def until(line):
    return HEALTHY[: HEALTHY.index(line)]


SMALL_LOAD = changed("4.58 GiB", "500.00 MiB").replace("33/33", "0/25").removeprefix(until("llama_model_load_from"))


def timing(speed, depth):
    return (
        f"prompt eval time = 50.00 ms / 100 tokens (0.50 ms per token, 2000.00 tokens per second)\n"
        f"       eval time = 900.00 ms / 90 tokens (10.00 ms per token, {speed} tokens per second)\n"
        f"slot      release: id  0 | task 7 | stop processing: n_tokens = {depth}, truncated = 0\n"
    )


# A question mark stands for "likely".
CASES = [
    (HEALTHY, ""),
    (changed("33/33", "20/33"), "partial-offload"),
    (changed("4403.49", "403.49").replace("281.81", "4281.81"), "partial-offload"),
    (changed("281.81", "4685.30"), ""),  # a mapped buffer that spans the whole file
    (changed("33/33", "0/33"), "no-gpu-offload"),
    ("llm_load_tensors: offloaded 0/33 layers to GPU", "no-gpu-offload?"),
    ("llama_model_load_internal: [cublas] offloading 0 layers to GPU", "no-gpu-offload?"),
    ("ggml_cuda_init: failed to initialize CUDA: CUDA driver version is insufficient\n" + NO_GPU, "no-gpu-offload"),
    (NO_GPU + "load_tensors: offloaded 0/33 layers to GPU", "cpu-only-build"),
    ("warning: not compiled with GPU offload support, --n-gpu-layers option will be ignored", "cpu-only-build"),
    (
        "llm_load_print_meta: model size = 3.80 GiB\nllm_load_tensors: offloaded 33/33 layers to GPU\n"
        "llm_load_tensors:   CPU_Mapped model buffer size =  3891.24 MiB",
        "cpu-only-build",
    ),
    ("llm_load_tensors: offloaded 33/33 layers to GPU\nllm_load_tensors: CPU buffer size = 70.31 MiB", ""),
    (changed(SIMD, ""), "no-simd-build"),
    (changed(SIMD, "NEON = 1 | ARM_FMA = 1 | "), ""),
    (until("SSSE3"), "no-simd-build?"),
    (f"system_info: n_threads = 4 / 8 | {OLD_X86}", "no-simd-build"),
    (f"system_info: n_threads = 8 / 8 | {OLD_ARM}", ""),
    (f"system_info: n_threads = 8 / 8 | {OLD_ARM}\nggml_metal_init: found device: Apple M1", "efficiency-cores?"),
    ('level=INFO msg=system CPU.0.LLAMAFILE=1 CPU.1.AVX=1 CPU.1.AVX2=1 compiler=cgo(gcc)', ""),
    (changed("n_threads = 6 ", "n_threads = 24 "), "thread-oversubscription"),
    (changed("n_threads_batch = 6", "n_threads_batch = 24"), "thread-oversubscription"),
    (changed("n_threads = 6 ", "n_threads = 12 "), "thread-oversubscription?"),
    ('{"message":"system info","n_threads":32,"n_threads_batch":-1,"total_threads":16}', "thread-oversubscription"),
    ("system info: n_threads = 2, n_threads_batch = 2, total_threads = 32", "too-few-threads?"),
    (changed("n_threads = 6 ", "n_threads = 1 "), ""),  # the GPU does the work
    (changed("n_ubatch      = 512", "n_ubatch      = 8"), "ubatch-too-small"),
    (changed("n_ubatch      = 512", "n_ubatch      = 128"), "ubatch-too-small?"),
    ("generate: n_ctx = 512, n_batch = 8, n_predict = 128, n_keep = 0", "ubatch-too-small"),
    (changed("= 2048\n", "= 8192\n"), "ubatch-not-raised"),
    (changed("set to enabled", "set to disabled"), "flash-attention-off"),
    (changed("set to enabled", "set to disabled").replace("16384", "2048"), ""),
    (until("llama_kv_cache").replace("= auto", "= disabled"), "flash-attention-off"),
    (until("load_tensors") + NO_ROOM.format("20000.00"), "out-of-memory"),
    (HEALTHY + "ggml_vulkan: vk::Device::allocateMemory: ErrorOutOfDeviceMemory", "out-of-memory"),
    (HEALTHY + "ggml_cuda_host_malloc: failed to allocate 300.00 MiB of pinned memory: out of memory", ""),
    (until("load_tensors") + NO_ROOM.format("20000.00") + HEALTHY, ""),  # a second attempt went well
    (
        HEALTHY + NO_ROOM.format("900.00") + "llama_context: compute buffer allocation failed, retrying without "
        "pipeline parallelism\nllama_context: CUDA0 compute buffer size = 258.50 MiB",
        "",
    ),
    (HEALTHY + SMALL_LOAD, ""),  # a draft model on the CPU
    (changed("11800 MiB", "5800 MiB"), "swapping?"),
    (HEALTHY + "warning: failed to mlock 4096-byte buffer: Cannot allocate memory", "paging-from-disk?"),
    (HEALTHY + "/proc/sys/kernel/numa_balancing is enabled, this has been observed to impair performance", "numa?"),
    (HEALTHY + timing("60.00", 300) + timing("31.50", 15000), "depth?"),
    (HEALTHY + timing("60.00", 300) + timing("55.50", 15000), ""),
]  # fmt: skip
PASTES = {
    "as printed": lambda text: text,
    "decimal commas": lambda text: text.replace(".00 ", ",00 ").replace(".49", ",49").replace(".5", ",5"),
    "quoted on Windows": lambda text: textwrap.indent(text, "> ").replace("\n", "\r\n"),
    "coloured and timed": lambda text: textwrap.indent(text, "\x1b[34m0.01.234.567\x1b[0m \x1b[32mI \x1b[0m"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "broken UTF-8": lambda text: b"load: token '\xc4\xe2\x96'\n" + text.encode(),
}


def marked(diagnosis):
    return " ".join(finding.id + "?" * finding.likely for finding in diagnosis.findings)


@pytest.mark.parametrize("paste", PASTES)
def test_each_fault_is_found_however_the_log_was_pasted(paste):
    for text, expected in CASES:
        assert marked(wb.doctor(log=PASTES[paste](text + "\n"))) == expected, text


def test_many_requests_hide_no_fault():
    requests = "".join(timing("60.00", depth) for depth in range(2560))
    assert marked(wb.doctor(log=HEALTHY + requests)) == ""
    assert marked(wb.doctor(log=HEALTHY + requests + timing("31.50", 15000))) == "depth?"
    assert marked(wb.doctor(log=HEALTHY + requests + "CUDA error: out of memory")) == "out-of-memory"
    assert marked(wb.doctor(log=HEALTHY * 257 + changed("33/33", "20/33"))) == "partial-offload"


def test_reading_a_log_imports_no_table_library():
    code = f"import sys, workbench as wb; wb.doctor(log={HEALTHY!r}); print('pandas' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"


def test_evidence_is_quoted_from_the_log():
    for text, _ in CASES:
        lines = [" ".join(line.split()) for line in text.splitlines()]
        for finding in wb.doctor(log=text + "\n").findings:
            assert finding.evidence and set(finding.evidence) <= set(lines)


@pytest.mark.parametrize("width", range(72, 135, 3))
def test_a_wrapped_list_of_features_is_not_a_missing_one(width):
    cut = "\n".join(line[at : at + width] for line in HEALTHY.splitlines() for at in range(0, len(line), width))
    assert "no-simd-build" not in wb.doctor(log=cut).ids
    assert "no-simd-build" not in wb.doctor(log="\n".join(textwrap.fill(x, width) for x in HEALTHY.split("\n"))).ids


@pytest.mark.parametrize(
    ("text", "what", "settings"),
    [
        (
            until("load_tensors") + NO_ROOM.format("21552.00") + "unable to allocate CUDA0 buffer",
            "weights",
            {"n_gpu_layers": 14},
        ),
        (
            until("llama_kv_cache") + NO_ROOM.format("12745.02") + "failed to allocate buffer for kv cache",
            "cache",
            {"n_ctx": 8192},
        ),
        (
            HEALTHY + NO_ROOM.format("9000.00") + "failed to allocate compute pp buffers",
            "compute buffer",
            {"n_ubatch": 128},
        ),
    ],
)
def test_running_out_of_memory_names_the_buffer_and_settings_that_fit(text, what, settings):
    (finding,) = wb.doctor(log=text).findings
    assert finding.summary.endswith(what) and finding.settings == settings


def test_real_logs(shared):
    folder = shared / "samples/logs"
    for name, expected in json.loads((folder / "expected.json").read_text()).items():
        found = set(wb.doctor(log=folder / name).ids)
        assert found >= set(expected["must_find"]) and found.isdisjoint(expected["must_not_find"]), name


@pytest.mark.parametrize("text", ["", "\n", "why is it slow?\nI set n_ctx = 4096", b"\x00\xff\x80" * 99])
def test_text_with_nothing_in_it_is_not_healthy(text):
    with pytest.raises(wb.InputError, match="nothing here is from llama"):
        wb.doctor(log=text)


def test_what_a_log_does_not_show_is_said():
    said = str(wb.doctor(log="load_tensors: offloaded 33/33 layers to GPU"))
    assert "no fault in what could be checked" in said and "the threads and cores (not in the log)" in said


LINES = sorted({line for text, _ in CASES for line in text.splitlines()})


@given(st.lists(st.tuples(st.sampled_from(LINES), st.sampled_from(["", "0", "9" * 400, "1,2,3"])), max_size=30))
def test_any_jumble_of_lines_gives_a_diagnosis_or_an_input_error(lines):
    text = "".join(
        (line.replace("12", digits).replace("3", digits) if digits else line) + "\n" for line, digits in lines
    )
    try:
        found = wb.doctor(log=text)
    except wb.InputError:
        return
    assert json.loads(json.dumps(found.to_dict(), allow_nan=False))["subject"] in str(found)


def test_a_log_stays_text_in_html_and_on_a_terminal():
    found = wb.doctor(log=changed("CUDA0 model", "X<script>\x07 model").replace("33/33", "3/33"))
    assert "&lt;script&gt;" in found._repr_html_() and "<script>" not in found._repr_html_()
    assert "\x07" not in str(found)


def test_the_command(tmp_path, capsys):
    (path := tmp_path / "a: b.log").write_text(changed("33/33", "0/33").replace("n_threads = 6 ", "n_threads = 12 "))
    assert main(["doctor", "--log", str(path), "-o", "json"]) == 0
    first, second = json.loads(capsys.readouterr().out)["findings"]
    assert (first["id"], first["likely"], first["speedup"]) == ("no-gpu-offload", False, None)
    assert second["likely"] and second["settle"] == "llama-bench -m MODEL -t 1,2,4,6,12"
    for arguments, cause in {
        (tmp_path / "none.log",): "none.log",
        (tmp_path,): "directory",
        (path, "-t", 4): "n_threads",
    }.items():
        assert main(["doctor", "--log", *map(str, arguments)]) == 1
        out, error = capsys.readouterr()
        assert not out and cause in error and error.count("\n") == 1


def test_a_forums_escaped_underscores_hide_nothing():
    assert wb.doctor(log="llama\\_context: n\\_ubatch = 2").ids == ["ubatch-too-small"]
