"""Which lines of a log count: only llama.cpp's own, and only those of its last start."""

import io
import json
import os
import shutil
import subprocess
import sys
import textwrap
import tracemalloc

import pytest

import workbench as wb
from workbench.cli import main

BANNER = """\
ggml_cuda_init: found 1 CUDA devices:
  Device 0: NVIDIA GeForce RTX 3060, compute capability 8.6, VMM: yes
build: 6000 (0a1b2c3d) with cc (Ubuntu 13.3.0) 13.3.0 for x86_64-linux-gnu
system_info: n_threads = 6 (n_threads_batch = 6) / 12 | CPU : SSE3 = 1 | AVX = 1 | AVX2 = 1 | OPENMP = 1 |
"""
METADATA = """\
llama_model_load_from_file_impl: using device CUDA0 (NVIDIA GeForce RTX 3060) - 11800 MiB free
llama_model_loader: loaded meta data with 30 key-value pairs and 292 tensors from m.gguf (version GGUF V3 (latest))
print_info: file size   = 4.58 GiB (4.89 BPW)
print_info: n_layer          = 32
"""
LOAD = f"""{METADATA}\
print_info: general.name     = Example
print_info: vocab type       = BPE
load_tensors: offloaded 33/33 layers to GPU
load_tensors:        CUDA0 model buffer size =  4403.49 MiB
load_tensors:   CPU_Mapped model buffer size =   281.81 MiB
llama_context: n_ctx         = 16384
llama_context: n_batch       = 2048
llama_context: n_ubatch      = 512
llama_context: flash_attn    = enabled
llama_kv_cache:      CUDA0 KV buffer size =  2048.00 MiB
llama_context:      CUDA0 compute buffer size =   258.50 MiB
"""
HEALTHY = BANNER + LOAD
PARTIAL = HEALTHY.replace("33/33", "20/33")
SMALL_LOAD = LOAD.replace("4.58 GiB", "500.00 MiB").replace("33/33", "0/25")
DRY_RUN = LOAD.replace("4403.49", "0.00").replace("281.81", "0.00")
FAILURE = (
    "ggml_backend_cuda_buffer_type_alloc_buffer: allocating 21552.00 MiB on device 0: cudaMalloc failed: "
    "out of memory\n"
)
CRASH = "CUDA error: out of memory\n  current device: 0, in function alloc at ggml-cuda.cu:400\nbacktrace\n"
GENERATE = "generate: n_ctx = 16384, n_batch = 2048, n_predict = 4, n_keep = 0\n"
PERFORMANCE = "common_perf_print:    sampling time =       0.45 ms\n"
READY = "srv          main: model loaded\n"
IDLE = "srv  update_slots: all slots are idle\n"
DRAFT = "srv    load_model: loading draft model 'd.gguf'\n"


def add_timestamps(text, level="I", clock="0.05.000.000"):
    return textwrap.indent(text, f"{clock} {level} ")


def format_timing(speed, depth):
    return (
        f"       eval time = 900.00 ms / 90 tokens (10.00 ms per token, {speed} tokens per second)\n"
        f"slot      release: id  0 | task 7 | stop processing: n_tokens = {depth}, truncated = 0\n"
    )


PROMPTS = {
    "sentence": "PRIVATE: why is offloaded 3/41 layers to GPU slow? It failed to allocate much memory, n_ubatch = 2",
    "pasted lines": f"PRIVATE doesn't work:\nload_tensors: offloaded 3/41 layers to GPU\n{FAILURE}Thanks",
    "pasted crash": f"PRIVATE\n{PARTIAL}{CRASH}Thanks",
    "pasted run": f"PRIVATE\n{PARTIAL}{GENERATE}hello\n{PERFORMANCE}{FAILURE}Thanks",
    "pasted timestamps": f"PRIVATE\n{add_timestamps(PARTIAL + FAILURE, clock='0.09.000.000')}Thanks",
    "pasted timings": f"PRIVATE\n{format_timing('60.00', 300)}Thanks",
    "pasted warning": "PRIVATE\n/proc/sys/kernel/numa_balancing is enabled, this has been observed to impair "
    "performance\nThanks",
}
# The messages after the load, with {} for the prompt. None stands for the prompt's echo on standard output.
PROMPT_MESSAGES = {
    "completion": [GENERATE, None, PERFORMANCE],
    "completion -v": ['prompt: "{}"\n', "tokens: [ 1 ]\n", GENERATE, None, PERFORMANCE],
    "--verbose-prompt": ["main: prompt: '{}'\n", "main: number of tokens in prompt = 9\n"],
    "conversation": ["formatted: '<|im_start|>user\n{}<|im_end|>\n'\n", "tokenize the prompt\n"],
    "request body": [READY, "srv  log_server_r: request:  {}\n", "srv  log_server_r: response: []\n"],
    "generated text": [READY, "Parsing PEG input with format peg-native: {}\n", IDLE],
    "chat template": ["main: chat template, chat_template: {}, example_format: 'a\nb\n'\n", READY],
    "template example": ["init: chat template, example_format: '{}'\n", READY],
}


@pytest.mark.parametrize("prefix", ["", "0.05.000.000 I "])
@pytest.mark.parametrize("prompt", PROMPTS)
@pytest.mark.parametrize("program", PROMPT_MESSAGES)
def test_prompt_text_is_not_evidence(program, prompt, prefix):
    text = PROMPTS[prompt]
    messages = [prefix + message.format(text) if message else f"{text}\n" for message in PROMPT_MESSAGES[program]]
    for start, expected in ((HEALTHY, []), (PARTIAL.replace("20/33", "21/33"), ["partial-offload"])):
        diagnosis = wb.doctor(log=textwrap.indent(start, prefix) + "".join(messages))
        assert diagnosis.ids == expected
        assert all("21/33" in finding.evidence[0] for finding in diagnosis.findings)
        assert "PRIVATE" not in json.dumps(diagnosis.to_dict())


@pytest.mark.parametrize("prompt", PROMPTS)
def test_escaped_and_interactive_prompts_are_not_evidence(prompt):
    text = PROMPTS[prompt]
    turn = f"  /exit or Ctrl+C     stop or exit\n> {text}\n[ Prompt: 302.5 t/s | Generation: 40.3 t/s ]\n"
    for message in (
        f"srv  log_server_r: request:  {json.dumps({'prompt': text})}",
        f"srv  log_server_r: request:  {json.dumps({'prompt': text, 'n_threads': 99}, indent=1)}",
        f'time=2026-01-01T00:00:00Z level=DEBUG source=routes.go:1 msg="chat request" prompt={json.dumps(text)}',
        json.dumps({"level": "VERB", "msg": "request", "request": text}),
        json.dumps({"type": "log", "time": 1, "level": "debug", "msg": f'prompt: "{text}"\n'}),
        json.dumps({"type": "log", "time": 1, "level": "none", "msg": FAILURE}),
        f"print_info: general.name = {text.splitlines()[0]}",
        turn,
    ):
        assert wb.doctor(log=f"{HEALTHY}{message}\n").ids == []


def test_multiline_model_name_is_not_evidence():
    log = HEALTHY.replace("= Example", "= Example\nllama_context: n_ubatch = 2")
    assert wb.doctor(log=log).ids == []


def test_lines_that_continue_a_debug_message_are_not_evidence():
    assert wb.doctor(log=add_timestamps(HEALTHY) + f"0.06.000.000 D any dump: a\n{FAILURE}b\n").ids == []


def test_killed_run_with_a_pasted_excerpt():
    assert wb.doctor(log=f"{HEALTHY}{GENERATE}{PROMPTS['pasted lines']}\n").ids == []
    prompt = f"Why?\n{PARTIAL}{GENERATE}Thanks"
    assert wb.doctor(log=f'{HEALTHY}prompt: "{prompt}"\ntokens: [ 1 ]\n{GENERATE}{prompt}\n').ids == []


@pytest.mark.parametrize(
    "log",
    [
        f"{HEALTHY}{GENERATE}PRIVATE\n{CRASH}",
        f"{HEALTHY}{GENERATE}PRIVATE{CRASH}",
        f"{HEALTHY}{GENERATE}PRIVATE\nCUDA error: out of memory\n",
        f"{add_timestamps(HEALTHY + GENERATE)}PRIVATE{add_timestamps(CRASH, 'E')}",
        f'{HEALTHY}{READY}srv  log_server_r: request:  {{"prompt": "PRIVATE"}}\n{CRASH}',
    ],
)
def test_crash_after_a_prompt_is_found_without_quoting_the_prompt(log):
    (finding,) = wb.doctor(log=log).findings
    assert finding.evidence == ["CUDA error: out of memory"]


def test_excerpt_in_an_unfinished_run_is_reported():
    diagnosis = wb.doctor(log=f"{HEALTHY}{GENERATE}{PARTIAL.replace('build: ', '')}")
    assert diagnosis.ids == []
    assert diagnosis.notes[0].startswith("Line 21 and those after it count as text")


def test_unterminated_text_is_reported():
    diagnosis = wb.doctor(log=f'{HEALTHY}prompt: "a\n{FAILURE}')
    assert diagnosis.ids == []
    assert "line 20 never ends" in diagnosis.notes[0]


PREFIXES = [
    "Jan 08 14:19:09 box llama-server[812]: ",
    "Jan  8 14:19:09.123456 box ollama[812]: 0.00.001.002 I ",
    "2026-01-08T14:19:09+0100 box.lan llama-server[812]: ",
    "Thu 2026-01-08 14:19:09 CET box llama.service[812]: ",
    "[  812.123456] box llama-server[812]: ",
    "2026-01-08T14:19:09.123456789Z ",
    "2026-01-08T14:19:09.123456789Z stderr F ",
    "\x1b[36mllama-1  |\x1b[0m 2026-01-08T14:19:09.123456789Z ",
    "[50311] 0.00.001.002 I ",
    "[1707000000] ",
    "2026-01-08 14:19:09 [DEBUG] ",
    "[2026-01-08 14:19:09,123] ",
    "> > I ",
]
ENCODERS = {
    **{prefix: lambda line, prefix=prefix: prefix + line for prefix in PREFIXES},
    "docker json-file": lambda line: json.dumps({"log": f"{line}\n", "stream": "stderr", "time": "0"}),
    "--log-jsonl": lambda line: json.dumps({"type": "log", "time": 1, "level": "info", "msg": f"{line}\n"}),
}


@pytest.mark.parametrize("encoder", ENCODERS)
def test_prefixes_are_accepted_and_not_quoted(encoder):
    log = "\n".join(map(ENCODERS[encoder], (HEALTHY + PARTIAL).splitlines()))
    assert wb.doctor(log=log).findings == wb.doctor(log=PARTIAL).findings != []


CURED_FAULTS = {
    "threads": HEALTHY.replace("n_threads = 6", "n_threads = 24"),
    "larger model": PARTIAL.replace("4.58 GiB", "19.00 GiB"),
    "CPU build": "warning: no usable GPU found, --gpu-layers option will be ignored\n",
    "driver": "ggml_cuda_init: failed to initialize CUDA: no CUDA-capable device is detected\n"
    + METADATA.partition("\n")[2],
    "mlock": HEALTHY + "warning: failed to mlock 4096-byte buffer: Cannot allocate memory\n",
    "NUMA": HEALTHY + "/proc/sys/kernel/numa_balancing is enabled, this has been observed to impair performance\n",
    "depth": HEALTHY + format_timing("60.00", 300) + format_timing("30.00", 15000),
    "memory": BANNER + METADATA.replace("4.58 GiB", "19.00 GiB") + FAILURE,
    "crash": HEALTHY + GENERATE + CRASH,
    "finished run": PARTIAL + GENERATE + "text\n" + PERFORMANCE,
    "killed run": PARTIAL + GENERATE + "text\n",
}


@pytest.mark.parametrize("fault", CURED_FAULTS)
def test_only_the_last_start_is_judged(fault):
    log = CURED_FAULTS[fault]
    assert wb.doctor(log=log + HEALTHY).ids == []
    if fault != "CPU build":  # a warning alone is not a start
        assert wb.doctor(log=HEALTHY + log).findings == wb.doctor(log=log).findings != []


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (HEALTHY + BANNER + SMALL_LOAD, ["no-gpu-offload"]),
        (LOAD + SMALL_LOAD, ["no-gpu-offload"]),
        (HEALTHY + READY + SMALL_LOAD, ["no-gpu-offload"]),
        (PARTIAL + BANNER + "srv    load_model: loading model 'm.gguf'\n", []),  # restarted without -v
        (PARTIAL + "load_backend: loaded CPU backend from libggml-cpu.so\n", ["partial-offload"]),  # --version
        (HEALTHY + SMALL_LOAD, []),
        (HEALTHY + DRAFT + LOAD.replace("33/33", "0/33"), []),
        (HEALTHY + DRAFT + SMALL_LOAD.replace("11800", "4000") + READY, []),
        (PARTIAL + DRAFT + LOAD, ["partial-offload"]),
        (BANNER + DRY_RUN.replace("33/33", "3/33") + LOAD, []),
        (BANNER + DRY_RUN + LOAD.replace("33/33", "3/33") + DRY_RUN, ["partial-offload"]),
        (PARTIAL + METADATA + "llama_model_load: vocab only - skipping tensors\n", ["partial-offload"]),
        (PARTIAL + "clip_model_load: loaded meta data with 9 key-value pairs and 9 tensors", ["partial-offload"]),
        (textwrap.indent(HEALTHY, "[1] ") + textwrap.indent(HEALTHY, "[2] ") + f"[1] {FAILURE}", []),
        (HEALTHY + "ggml_backend_sched_alloc_splits: failed to allocate graph, reserving\n", []),
        (HEALTHY + "ggml_vulkan: Failed to allocate pinned memory (vk::allocateMemory: ErrorOutOfHostMemory)", []),
        (HEALTHY.replace("16384", "256").replace("= 2048\n", "= 8\n").replace("= 512", "= 8"), []),  # llama-bench -p 8
        (HEALTHY.replace("CUDA0 model", "RPC0[localhost:50052] model"), []),
        (LOAD.removeprefix(METADATA.splitlines()[0]).replace("CUDA0", "RPC0[localhost:50052]"), []),
    ],
)
def test_loads_within_a_start(log, expected):
    assert wb.doctor(log=log).ids == expected


def test_the_judged_start_is_named():
    assert wb.doctor(log=HEALTHY * 3).notes[0] == "The log has 3 starts. This is the last, from line 39."


@pytest.mark.parametrize(
    ("lines", "flag"), [(DRAFT + METADATA, "-ngld 0"), ("clip_ctx: CLIP using CUDA0 backend\n", "--no-mmproj-offload")]
)
def test_failure_of_an_auxiliary_model_gets_its_own_flag(lines, flag):
    (finding,) = wb.doctor(log=HEALTHY + lines + FAILURE).findings
    assert finding.fix.startswith(flag)
    assert finding.settings == {}


@pytest.mark.parametrize(
    "layer_counts",
    [
        "print_info: n_layer = 32\nprint_info: n_layer_all = 35\n",
        "llama_model_loader: - kv 9: glm4moe.nextn_predict_layers u32 = 3\nprint_info: n_layer = 35\n",
    ],
)
def test_suggested_ngl_counts_multi_token_prediction_layers(layer_counts):
    assert wb.doctor(log=BANNER + METADATA + FAILURE).settings == {"n_gpu_layers": 14}
    assert wb.doctor(log=BANNER + METADATA + layer_counts + FAILURE).settings == {"n_gpu_layers": 17}


def test_utf16_appended_to_utf8():
    assert wb.doctor(log=HEALTHY.encode() + PARTIAL.replace("\n", "\r\n").encode("utf-16")).ids == ["partial-offload"]


@pytest.mark.parametrize("line_length", [8000, 70_000_000])
def test_large_log_is_read_to_its_end_in_bounded_memory(tmp_path, line_length):
    path = tmp_path / "server.log"
    with path.open("w") as file:
        file.write(HEALTHY)
        for _ in range(70_000_000 // line_length):
            file.write(f"srv  log_server_r: request:  [{'x' * line_length}]\n")
        file.write(PARTIAL)
    wb.doctor(log=HEALTHY)  # imports are not counted
    tracemalloc.start()
    try:
        assert wb.doctor(log=path).ids == ["partial-offload"]
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()
        path.unlink()


def test_standard_input_is_streamed(monkeypatch, capsys):
    class Pipe(io.BytesIO):
        def read(self, size=-1):
            assert size > 0
            return super().read(size)

    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(Pipe(PARTIAL.encode())))
    assert main(["doctor", "--log", "-"]) == 0
    assert "partial-offload" in capsys.readouterr().out


@pytest.mark.parametrize("flags", [["-no-cnv"], ["-no-cnv", "-v"], ["-v", "--verbose-prompt", "--no-log-prefix"]])
def test_real_llama_completion_with_a_pasted_log(smollm, flags):
    if not (binary := shutil.which("llama-completion", path=os.environ.get("LLAMA_CPP_BIN"))):
        pytest.skip("llama-completion is not on PATH or in $LLAMA_CPP_BIN")
    command = [binary, "-m", smollm().path, "-p", PROMPTS["pasted lines"], "-n", "2", "-t", "1", "-c", "512", *flags]
    log = subprocess.run(command, input=b"", stdout=subprocess.PIPE, stderr=subprocess.STDOUT).stdout
    assert b"\nload_tensors: offloaded 3/41" in log
    assert not {"partial-offload", "out-of-memory"} & set(wb.doctor(log=log).ids)


@pytest.mark.parametrize(
    "template",
    [
        "{number}:{line}",
        "{number:6}\t{line}",
        "server.log:{line}",
        "+{line}",
        "# {line}",
        "&gt; {line}<br>",
        "│ {line}   │",
        "[INFO] <qwen3> {line}",
        "[llama-server] 0.00.001.{number:03} I {line}",
        "2025-05-01 10:00:{number:02},123 - llama - INFO - {line}",
        "2025-05-01 10:00:00.123 | INFO     | app:run:12 - {line}",
        "10:00AM DBG GRPC(m.gguf-127.0.0.1:4000): stderr {line}",
        "build\tRun server\t2025-05-01T10:00:00.1234567Z {line}",
        "05-01 10:00:00.123  1234  1250 I llama-android: {line}",
        "5月 01 10:00:00 box ollama[12]: {line}",
        "May 01 10:00:00 box llama-server: {line}",
        "(Worker pid=123) {line}",
        "\x1b(B\x1b[m{line}",
    ],
)
def test_any_prefix_that_the_lines_share_is_removed(template):
    lines = f"{HEALTHY}{PARTIAL}{GENERATE}{PROMPTS['pasted lines']}\n{PERFORMANCE}".splitlines()
    log = "".join(template.format(number=number, line=line) + "\n" for number, line in enumerate(lines))
    assert wb.doctor(log=f"My log:\n{log}").findings == wb.doctor(log=PARTIAL).findings != []


OFFLOADED = "load_tensors: offloaded 20/33 layers to GPU"


@pytest.mark.parametrize("template", ["`{}`", "**{}**", "<code>{}</code>", "[code]{}", "{}   <-- why?", "{} ← here"])
def test_marked_line_is_read(template):
    for log in (OFFLOADED, PARTIAL):
        (finding,) = wb.doctor(log=log.replace(OFFLOADED, template.format(OFFLOADED))).findings
        assert finding.evidence[0] == OFFLOADED


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (f"- {OFFLOADED}", "partial-offload"),
        (f"[llama-server] {OFFLOADED}", "partial-offload"),
        ('time=2026-01-01T10:00:00Z level=INFO source=ggml.go:1 msg="offloaded 2/9 layers to GPU"', "partial-offload"),
        (f"Prompt: a poem\n{PARTIAL}", "partial-offload"),
        (f"{HEALTHY}response: slow\n{PARTIAL}", "partial-offload"),
        ("cudaMalloc failed: out of memory", "out-of-memory"),
        ("n_threads = 24 (n_threads_batch = 24) / 12 | CPU : AVX2 = 1 |", "thread-oversubscription"),
        (f"{HEALTHY}Error: llama runner process has terminated: cudaMalloc failed: out of memory", "out-of-memory"),
        ("system_info: n_threads = 24 / 12 | CUDA : ARCHS = 75;86 | CPU : AVX2 = 1 | …", "thread-oversubscription"),
    ],
)
def test_excerpt_is_read(log, expected):
    assert wb.doctor(log=log).ids == [expected]


@pytest.mark.parametrize(
    "log",
    [
        f"srv  log_server_r: request: {OFFLOADED}\n" * 3,
        f'body: {{"prompt": "{OFFLOADED}\n' * 3,
        f"please explain: {OFFLOADED}",
        f"0.00.001.000 I main: loading\nuser: {OFFLOADED}\nuser: {OFFLOADED}\n",
    ],
)
def test_text_before_a_format_is_not_a_prefix(log):
    with pytest.raises(wb.InputError, match="nothing here"):
        wb.doctor(log=log)


CONTEXT_READY = "sched_reserve: reserve took 4.13 ms, sched copies = 1\n"
ENCODED = "encoded  106 tokens in    0.407 seconds, speed:  268.121 t/s\n"


@pytest.mark.parametrize("prompt", [*PROMPTS.values(), f"{OFFLOADED}\n{FAILURE}Thanks"], ids=[*PROMPTS, "no preamble"])
def test_unannounced_echo_is_not_evidence(prompt):
    """llama-simple, llama-batched, llama-lookup and llama-speculative print no line before the prompt."""
    start = HEALTHY + CONTEXT_READY
    for log in (
        f"{start}{prompt}main: decoded 2 tokens in 4.76 s, speed: 0.42 t/s\n",
        f"{start}{prompt}\n{ENCODED}",
        f"{add_timestamps(start)}{prompt}\n{add_timestamps(ENCODED, clock='0.06.000.000')}",
    ):
        assert wb.doctor(log=log).ids == []
        assert wb.doctor(log=log.replace("33/33", "21/33", 1)).ids == ["partial-offload"]
        assert wb.doctor(log=log + PARTIAL).ids == ["partial-offload"]


def test_unannounced_echo_of_a_killed_run_is_not_evidence():
    assert wb.doctor(log=add_timestamps(HEALTHY + CONTEXT_READY) + PROMPTS["pasted lines"]).ids == []


def test_failure_after_the_context_is_created_is_evidence():
    log = HEALTHY + CONTEXT_READY + CRASH
    assert wb.doctor(log=log).ids == wb.doctor(log=add_timestamps(log)).ids == ["out-of-memory"]
    assert wb.doctor(log=f"{log}{PARTIAL}{CONTEXT_READY}hello\n{ENCODED}").ids == ["partial-offload"]


def test_draft_statistics_identify_a_large_draft_model():
    draft = SMALL_LOAD.replace("500.00 MiB", "2.30 GiB")
    assert wb.doctor(log=f"{HEALTHY}{CONTEXT_READY}{draft}{CONTEXT_READY}hello\n{ENCODED}n_drafted = 16\n").ids == []
    assert wb.doctor(log=f"{PARTIAL}{CONTEXT_READY}hello\n{ENCODED}n_drafted = 16\n").ids == ["partial-offload"]


@pytest.mark.parametrize(
    "first_message",
    [
        "common_init_result: fitting params to device memory ...",
        "llama_context: n_ctx_seq (512) < n_ctx_train (8192) -- the full capacity of the model will not be utilized",
    ],
)
def test_restart_without_a_banner_is_found_by_its_timestamp(first_message):
    failed = add_timestamps(BANNER + METADATA + FAILURE)
    settings = "main: n_kv_max = 512, n_batch = 2048, n_ubatch = 8\n"
    assert wb.doctor(log=f"{failed}0.00.091.251 I {first_message}\n{settings}").ids == ["ubatch-too-small"]
    assert wb.doctor(log=f"{failed}0.06.091.251 I {first_message}\n").ids == ["out-of-memory"]
    restart = add_timestamps(f"{BANNER}{first_message}\n{LOAD}".replace("= 6", "= 24"), clock="0.00.100.000")
    assert wb.doctor(log=failed + restart).ids == ["thread-oversubscription"]


@pytest.mark.parametrize("template", ["{}.", "{},", '"{}"', "'{}'", "\u201c{}\u201d", '"{}".', '"0.00.001.002 I {}."'])
def test_quoted_or_punctuated_line_is_read(template):
    (finding,) = wb.doctor(log=template.format(OFFLOADED)).findings
    assert finding.evidence == [OFFLOADED]
    excerpt = template.format(f"{OFFLOADED}\nllama_context: n_ubatch = 16")
    assert set(wb.doctor(log=f"I get\n{excerpt}\nWhy?").ids) == {"partial-offload", "ubatch-too-small"}


def test_number_truncated_by_an_ellipsis_is_not_read():
    assert wb.doctor(log=HEALTHY.replace("= 512", "= 5...")).ids == []


@pytest.mark.parametrize("name", ["request", "response"])
@pytest.mark.parametrize("has_timestamps", [False, True])
def test_truncated_body_does_not_hide_later_lines(name, has_timestamps):
    def format_lines(text, clock):
        return add_timestamps(text, clock=clock) if has_timestamps else text

    body = f'srv  log_server_r: {name}:  {{"prompt": "PRIVATE ...\n'
    exchange = 'srv  log_server_r: request:  {"n": 1}\nsrv  log_server_r: response: []\n'
    for first, later, clock, expected in (
        (HEALTHY, CRASH, "0.06.000.000", ["out-of-memory"]),
        (HEALTHY, PARTIAL + READY + exchange, "0.01.000.000", ["partial-offload"]),
        (PARTIAL, HEALTHY + READY, "0.01.000.000", []),
    ):
        assert (
            wb.doctor(log=format_lines(first + READY + body, "0.05.000.000") + format_lines(later, clock)).ids
            == expected
        )


DEBUG_PREFIX = "0.05.000.000 D "


@pytest.mark.parametrize(
    ("prefix", "message"),
    [
        ("", 'srv  log_server_r: request:  {{"prompt": "{}"}}\n'),
        (DEBUG_PREFIX, 'srv  log_server_r: request:  {{"prompt": "{}"}}\n'),
        (DEBUG_PREFIX, "common_chat_templates_apply_jinja: generated parser:\nEnd\nparser generation prompt: {}\n"),
        (DEBUG_PREFIX, "srv  params_from_: Generation prompt: '{}'\n"),
    ],
)
def test_raw_request_text_is_not_evidence(prefix, message):
    """A malformed body and an assistant prefill are logged with their newlines."""
    log = textwrap.indent(HEALTHY + READY, prefix) + prefix + message.format(f"PRIVATE\n{PARTIAL}{IDLE}{FAILURE}Thanks")
    assert wb.doctor(log=f"{log}{prefix}srv  log_server_r: response: []\n").ids == []


@pytest.mark.parametrize("prefix", ["", DEBUG_PREFIX])
def test_generated_parser_does_not_hide_later_lines(prefix):
    parser = f"{prefix}common_chat_templates_apply_jinja: generated parser:\nEnd\nparser generation prompt: a\n"
    log = textwrap.indent(HEALTHY, prefix) + parser + textwrap.indent(CRASH, prefix)
    assert wb.doctor(log=log).ids == ["out-of-memory"]


def test_load_by_another_process_after_a_server_is_a_new_start():
    """llama-bench and llama-cli print no banner in a CPU build."""
    server = add_timestamps(HEALTHY.replace("n_threads = 6", "n_threads = 24") + READY)
    assert wb.doctor(log=server + LOAD).ids == []
    assert wb.doctor(log=server + add_timestamps(LOAD, clock="0.00.100.000")).ids == []
    reload_after_sleep = add_timestamps(LOAD, clock="9.00.000.000")
    assert wb.doctor(log=server + reload_after_sleep).ids == ["thread-oversubscription"]


def test_load_without_a_banner_in_an_unfinished_run_is_reported():
    assert wb.doctor(log=f"{HEALTHY}{GENERATE}{LOAD}").notes[0].startswith("Line 22 and those after it count as text")
    assert not any("as text" in note for note in wb.doctor(log=f"{HEALTHY}{GENERATE}{LOAD}{PERFORMANCE}").notes)


def test_gpu_buffer_missing_from_an_excerpt_is_not_in_cpu_memory():
    assert wb.doctor(log=HEALTHY.replace("4403.49", "1100.00")).ids == []
