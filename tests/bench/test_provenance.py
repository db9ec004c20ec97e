"""A row describes what really ran, and a printed command reproduces it."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import tiny

import workbench as wb
from workbench.bench.engines import native
from workbench.bench.engines.choose import open_engine
from workbench.bench.engines.programs import Programs
from workbench.bench.trial import Sample, Trial
from workbench.kernels.cpu import isa

WORK = {"n_prompt": 8, "n_gen": 0, "n_threads": 1}
TUNING = WORK | {"n_ubatch": 8, "flash_attn": True}
MIB = 2**20
GPU_LOG = """\
load_tensors: offloaded 2/3 layers to GPU
load_tensors:   CPU_Mapped model buffer size =   100.00 MiB
load_tensors:   CPU_Mapped model buffer size =    50.00 MiB
load_tensors:      Vulkan0 model buffer size =   200.00 MiB
llama_kv_cache:    Vulkan0 KV buffer size =    32.00 MiB
llama_kv_cache:    Vulkan0 KV buffer size =     0.50 MiB
llama_memory_recurrent:    Vulkan0 RS buffer size =    16.00 MiB
sched_reserve:    Vulkan0 compute buffer size =     8.00 MiB
"""


def count_lines(path):
    return len(path.read_text().splitlines())


def get_flag(words, flag):
    return words[words.index(flag) + 1]


def count_resumed_samples(model_file, output, **options):
    """Run a one-sample sweep on `output`, and return 1 if it reused a sample."""
    records = [json.loads(line) for line in output.read_text().splitlines()] if output.exists() else []
    output.write_text("".join(json.dumps(record | {"foreign_cpu_seconds": 0.0}) + "\n" for record in records))
    runs = wb.sweep(model_file, output=output, repetitions=1, **WORK, **options)
    assert runs.error.isna().all()
    return len(records) + 1 - count_lines(output)


@pytest.mark.parametrize("name", ["bin/libllama.so", "lib/libllama.so.0", "lib/libllama-common.dylib", "bin/llama.dll"])
def test_resume_rejects_samples_of_rebuilt_library(model_file, fake_llama_cpp, tmp_path, name):
    library = fake_llama_cpp.directory.parent / name
    library.write_bytes(b"old")
    status = library.stat()
    arguments = (model_file, tmp_path / "runs.jsonl")
    assert [count_resumed_samples(*arguments, engine=fake_llama_cpp.directory) for _ in range(2)] == [0, 1]
    library.write_bytes(b"new")
    os.utime(library, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert count_resumed_samples(*arguments, engine=fake_llama_cpp.directory) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="needs glibc's loader")
def test_build_id_covers_library_behind_wrapper_script(model_file, programs, tmp_path):
    libraries = list(programs.resolve().parent.glob("*/libllama.so.?"))
    if not libraries:
        pytest.skip("llama.cpp is linked statically")
    (tmp_path / "elsewhere").mkdir()
    library = Path(shutil.copy(libraries[0], tmp_path / "elsewhere"))
    wrapper = tmp_path / "llama-bench"
    library_path = shlex.quote(f"{library.parent}:{libraries[0].parent}")
    loader = shlex.quote(str(next(Path("/").glob("lib*/ld-linux-*64.so.?"))))
    wrapper.write_text(
        f'#!/bin/sh\nexec {loader} --library-path {library_path} --inhibit-rpath "" {programs}/llama-bench "$@"\n'
    )
    wrapper.chmod(0o755)
    original_id = open_engine(tmp_path, model_file).provenance["build_id"]
    assert open_engine(tmp_path, model_file).provenance["build_id"] == original_id
    with library.open("ab") as file:
        file.write(b"\0")
    assert open_engine(tmp_path, model_file).provenance["build_id"] != original_id


@pytest.mark.parametrize("name", ["GGML_CUDA_GRAPH_OPT", "CUDA_VISIBLE_DEVICES", "OMP_WAIT_POLICY"])
def test_resume_rejects_samples_of_other_environment(model_file, fake_llama_cpp, tmp_path, monkeypatch, name):
    resumed_counts = []
    for value in ("1", "0", "1"):
        monkeypatch.setenv(name, value)
        resumed_counts.append(count_resumed_samples(model_file, tmp_path / "o", engine=fake_llama_cpp.directory))
    assert resumed_counts == [0, 0, 1]


@pytest.mark.parametrize("isolate", [False, True])
def test_resume_rejects_samples_of_other_isa(model_file, tmp_path, monkeypatch, isolate):
    fastest = next(iter(isa.available()))
    if fastest == "portable":
        pytest.skip("this CPU has only one instruction set")
    resumed_counts = []
    for name in ("", "portable", fastest):
        monkeypatch.setenv("WORKBENCH_ISA", name)
        resumed_counts.append(count_resumed_samples(model_file, tmp_path / "o", backend="reference", isolate=isolate))
    assert resumed_counts == [0, 0, 1]


def test_rebuild_during_sweep_stops_it(model_file, fake_llama_cpp):
    library = fake_llama_cpp.directory / "libllama.so"
    library.write_bytes(b"old")
    fake_llama_cpp.configure(overwriting_run=3, source=__file__, target=str(library))
    with pytest.raises(wb.BackendError, match="rebuilt"):
        wb.sweep(model_file, engine=fake_llama_cpp.directory, **WORK)
    assert list(wb.recover_results().n_samples) == [2]


def test_model_id_covers_every_part_of_split_model(model_file, programs, tmp_path):
    command = [programs / "llama-gguf-split", "--split-max-tensors", "12", model_file, tmp_path / "m"]
    subprocess.run(command, check=True, capture_output=True)
    first_part, last_part = sorted(tmp_path.glob("m-*.gguf"))
    original_id = open_engine("workbench", first_part).provenance["model_id"]
    last_part.write_bytes(last_part.read_bytes()[:-40] + bytes(range(40)))
    assert open_engine("workbench", first_part).provenance["model_id"] != original_id


def test_bench_prints_real_binary_identity(command, programs, model_file):
    flags = ["-m", str(model_file), "-p", "4", "-n", "0", "-t", "1", "-r", "1", "-o", "json"]
    (expected,) = json.loads(subprocess.check_output([programs / "llama-bench", *flags]))
    (actual,) = json.loads(command("bench", "--engine", programs, *flags)[1])
    names = ("build_commit", "build_number", "backends", "gpu_info")
    assert [actual[name] for name in names] == [expected[name] for name in names]


@pytest.mark.parametrize("version", ["version: 9001 (abc1234)", "version: 1.2.0 (build 9001, commit abc1234)"])
@pytest.mark.parametrize("has_llama_bench", [True, False])
def test_commands_print_binary_identity(command, fake_llama_cpp, model_file, version, has_llama_bench):
    fake_llama_cpp.configure(version=version)
    if not has_llama_bench:
        (fake_llama_cpp.directory / "llama-bench").unlink()
    common = ["-m", model_file, "--engine", fake_llama_cpp.directory, "-r", 1]
    (row,) = json.loads(command("bench", *common, "-n", 0, "-o", "json")[1])
    actual = [row[name] for name in ("build_commit", "build_number", "backends", "gpu_info")]
    assert actual == ["abc1234", 9001, "Vulkan", "Test GPU"]
    markdown = command("bench", *common)[1]
    assert "build: abc1234 (9001) of llama.cpp" in markdown
    assert str(fake_llama_cpp.directory.parent) not in markdown
    assert "build: abc1234 (9001) of llama.cpp" in command("batched-bench", *common, "-npp", 8, "-ntg", 2, "-npl", 1)[1]


@pytest.mark.parametrize("engine", ["workbench", "llama-cpp-python", "directory"])
def test_relative_model_path_survives_chdir(tmp_path, monkeypatch, request, engine):
    if engine == "llama-cpp-python":
        pytest.importorskip("llama_cpp")
    engine = request.getfixturevalue("programs") if engine == "directory" else engine
    for name, layers in (("a", 2), ("b", 3)):
        (tmp_path / name).mkdir()
        tiny.llama(tmp_path / name / "m.gguf", layers=layers)
    options = {"engine": engine, "isolate": True, "backend": "reference", "repetitions": 1} | WORK
    monkeypatch.chdir(tmp_path / "a")
    model = wb.load("m.gguf")
    expected = wb.sweep(model, **options)
    monkeypatch.chdir(tmp_path / "b")
    names = ["model_id", "model_size", "memory_bytes"]
    assert wb.sweep(model, **options)[names].equals(expected[names])


@pytest.mark.parametrize("engine", ["workbench", "llama-cpp-python", "directory"])
def test_model_replaced_after_load_is_rejected(tmp_path, fake_llama_cpp, engine):
    if engine == "llama-cpp-python":
        pytest.importorskip("llama_cpp")
    model = wb.load(tiny.llama(tmp_path / "m.gguf"))
    tiny.llama(tmp_path / "new.gguf", layers=3).replace(model.path)
    with pytest.raises(wb.ModelError, match="replaced"):
        wb.sweep(model, engine=fake_llama_cpp.directory if engine == "directory" else engine, **WORK)


def test_model_overwritten_during_sweep_gives_no_sample(tmp_path, fake_llama_cpp):
    path = tiny.llama(tmp_path / "m.gguf")
    fake_llama_cpp.configure(overwriting_run=3, source=str(tiny.llama(tmp_path / "new.gguf", seed=1)), target=str(path))
    with pytest.raises(wb.ModelError, match="modified"):
        wb.sweep(path, engine=fake_llama_cpp.directory, **WORK)
    assert list(wb.recover_results().n_samples) == [2]


def test_relative_output_path_survives_chdir(simulate, tmp_path, monkeypatch):
    (tmp_path / "other").mkdir()
    monkeypatch.chdir(tmp_path)
    simulate(lambda trial: os.chdir(tmp_path / "other") or (1, 1))
    wb.sweep("m", output="runs.jsonl")
    assert count_lines(tmp_path / "runs.jsonl") == 5


def test_restarted_worker_must_be_same_build(model_file, monkeypatch):
    existing = set(psutil.Process().children())
    trial = Trial(**WORK, backend="reference")
    with open_engine("workbench", model_file, isolate=True) as engine:
        for child in set(psutil.Process().children()) - existing:
            child.kill()
        assert engine.measure(trial).error
        monkeypatch.setenv("OMP_WAIT_POLICY", "passive")
        with pytest.raises(wb.BackendError, match="rebuilt or reconfigured"):
            engine.measure(trial)


def test_memory_budget_counts_every_buffer(model_file, fake_llama_cpp):
    fake_llama_cpp.configure(log=GPU_LOG)
    options = {"engine": fake_llama_cpp.directory} | TUNING
    runs = wb.sweep(model_file, repetitions=1, **options)
    assert (runs.memory_bytes[0], runs.scratch_bytes[0], runs.n_offloaded_layers[0]) == (406.5 * MIB, 8 * MIB, 2)
    with pytest.raises(wb.InputError, match="the leanest needs 426 MB"):
        wb.tune(model_file, memory_budget=400 * MIB, **options)
    fake_llama_cpp.configure(log="")
    with pytest.raises(wb.BackendError, match="no buffer sizes"):
        wb.tune(model_file, memory_budget=1, **options)


@pytest.mark.parametrize("name", ["gemma3", "qwen35"])
@pytest.mark.parametrize("engine", ["workbench", "llama-cpp-python", "directory"])
def test_memory_includes_windows_and_recurrent_state(tmp_path, request, engine, name):
    if engine == "llama-cpp-python":
        pytest.importorskip("llama_cpp")
    engine = request.getfixturevalue("programs") if engine == "directory" else engine
    model = wb.load(tiny.variant(tmp_path / "m.gguf", name))
    settings = {"n_parallel": 4, "n_ubatch": 32, "n_threads": 1, "backend": "cpu", "engine": engine}
    runs = wb.sweep(model, n_prompt=[200, 1000], n_gen=0, repetitions=1, **settings)
    n_ctx = [800, 4000] if engine == "workbench" else [1024, 4096]
    plans = [wb.plan_memory(model, n_ctx=count, **settings) for count in n_ctx]
    expected = [plan.weights + plan.cache for plan in plans]
    # The log rounds each of four buffers to 0.01 MiB.
    assert list(runs.memory_bytes - runs.scratch_bytes) == pytest.approx(expected, abs=4 * 0.005 * MIB)


def test_llama_cpp_follows_backend_setting(model_file, fake_llama_cpp):
    runs = wb.sweep(model_file, engine=fake_llama_cpp.directory, backend=["cpu"], repetitions=1, **WORK)
    assert get_flag(fake_llama_cpp.read_runs()[0]["arguments"], "-ngl") == "0"
    runs = wb.sweep(model_file, engine=fake_llama_cpp.directory, backend="cuda", repetitions=1, **WORK)
    assert "offloaded no layer" in runs.error[0]


@pytest.fixture
def mtp_model(tmp_path):
    """Four blocks that run, and two for multi-token prediction."""
    return tiny.llama(tmp_path / "mtp.gguf", layers=6, metadata={"nextn_predict_layers": 2})


@pytest.fixture
def offloaded_counts(monkeypatch):
    """Fakes a GPU with capacity for 3 blocks under our engine, and collects each run's `n_gpu_layers`."""
    counts = []

    def run_trial(engine, trial, time_limit):
        counts.append(trial.n_gpu_layers)
        return Sample(1.0, 1.0, n_offloaded_layers=3 if trial.n_gpu_layers is None else min(trial.n_gpu_layers, 4))

    monkeypatch.setattr(native, "gpu_trouble", lambda: "")
    monkeypatch.setattr(native.Native, "_run", run_trial)
    return counts


@pytest.mark.parametrize(("n_gpu_layers", "expected"), [(0, "0"), (1, "4"), (None, "6"), (4, "7"), (99, "99")])
def test_tune_converts_n_gpu_layers(mtp_model, offloaded_counts, n_gpu_layers, expected):
    assert get_flag(shlex.split(wb.tune(mtp_model, n_gpu_layers=n_gpu_layers, **TUNING).command), "-ngl") == expected


def test_drop_in_commands_read_ngl_as_llama_cpp_does(command, mtp_model, offloaded_counts):
    flags = ["-m", mtp_model, "-r", 1]
    rows = json.loads(command("bench", *flags, "-ngl", "0,5,99", "-n", 0, "-o", "json")[1])
    assert sorted(offloaded_counts) == [0, 2, 4]
    assert [(row["n_gpu_layers"], row["n_offloaded_layers"]) for row in rows] == [(0, 0), (5, 5), (99, 7)]
    command("batched-bench", *flags, "-ngl", 4, "-npp", 8, "-ntg", 1, "-npl", 1)
    assert offloaded_counts[-1] == 1


def test_bench_table_states_partial_automatic_offload(command, mtp_model, offloaded_counts):
    runs = wb.read_results(command("bench", "-m", mtp_model, "-r", 1, "-n", 0)[1])
    assert (runs.n_gpu_layers[0], runs.n_offloaded_layers[0]) == (99, 6)


@pytest.mark.parametrize("kv_unified", [False, True])
def test_tune_command_has_measured_flags(model_file, fake_llama_cpp, kv_unified):
    fake_llama_cpp.configure(log=GPU_LOG)
    server = fake_llama_cpp.directory / "llama-server"
    server.touch(0o755)
    settings = TUNING | {"n_prompt": 256, "n_parallel": 2, "n_gpu_layers": 2, "kv_unified": kv_unified}
    words = shlex.split(wb.tune(model_file, engine=fake_llama_cpp.directory, **settings).command)
    measured = fake_llama_cpp.read_runs()[-1]["arguments"]
    assert words[0] == str(server)
    assert ("-kvu" in words) == ("-kvu" in measured) == kv_unified
    for flag in ("-m", "-c", "-t", "-tb", "-ngl", "-fa", "-b", "-ub", "-ctk", "-ctv"):
        assert get_flag(words, flag) == get_flag(measured, flag)


def test_tune_command_states_engine_defaults(tmp_path):
    path = tiny.variant(tmp_path / "m.gguf", "gemma3")
    words = shlex.split(wb.tune(path, backend="reference", n_parallel=2, **TUNING).command)
    assert "-kvu" in words
    assert get_flag(words, "-ngl") == "0"
    pytest.importorskip("llama_cpp")
    assert "--swa-full" in wb.tune(path, engine="llama-cpp-python", **TUNING).command


def test_identical_models_do_not_double_samples(model_file, tmp_path):
    copy = shutil.copy(model_file, tmp_path)
    runs = wb.sweep([model_file, copy, wb.load(model_file)], repetitions=2, backend="reference", **WORK)
    assert list(runs.n_samples) == [2]


def test_two_spellings_of_engine_do_not_double_samples(model_file, fake_llama_cpp):
    runs = wb.sweep(model_file, engine=[fake_llama_cpp.directory, f"{fake_llama_cpp.directory}/"], **WORK)
    assert list(runs.n_samples) == [len(fake_llama_cpp.read_runs())] == [5]


@pytest.mark.parametrize(
    ("arguments", "key"),
    [
        ("bench -p 8,8,8 -n 0 -o jsonl", "samples_ts"),
        ("batched-bench -npp 8,8,8 -ntg 0 -npl 1 --output-format jsonl", "samples_pp"),
    ],
)
def test_repeated_rows_have_their_own_samples(command, simulate, model_file, arguments, key):
    engine = simulate(lambda trial: (8 / len(engine.trials), 0))
    rows = [json.loads(line) for line in command(*arguments.split(), "-m", model_file, "-r", 2)[1].splitlines()]
    assert [row[key] for row in rows] == [[1, 4], [2, 5], [3, 6]]


def test_row_never_pools_different_offloads(model_file, fake_llama_cpp, tmp_path):
    options = {"engine": fake_llama_cpp.directory, "output": tmp_path / "runs.jsonl"} | WORK
    fake_llama_cpp.configure(log=GPU_LOG)
    wb.sweep(model_file, repetitions=1, **options)
    record = json.loads(options["output"].read_text()) | {"foreign_cpu_seconds": 0.0}
    options["output"].write_text(json.dumps(record) + "\n")
    fake_llama_cpp.configure(log=GPU_LOG.replace("2/3", "3/3"))
    runs = wb.sweep(model_file, repetitions=3, **options)
    assert (runs.n_samples[0], runs.n_offloaded_layers[0]) == (1, 2)
    assert "offloaded 3 layers" in runs.error[0]


def test_resume_reuses_samples_of_reinstalled_identical_build(model_file, fake_llama_cpp, tmp_path):
    arguments = (model_file, tmp_path / "runs.jsonl")
    count_resumed_samples(*arguments, engine=fake_llama_cpp.directory)
    os.utime(fake_llama_cpp.directory / "llama-bench", (1, 1))
    assert count_resumed_samples(*arguments, engine=fake_llama_cpp.directory) == 1


EDITING_SESSION = """
import sys, workbench as wb
from pathlib import Path

def get_build_id():
    return wb.sweep(sys.argv[1], n_prompt=1, n_gen=0, backend="reference", repetitions=1).build_id[0]

print(get_build_id())
Path(wb.__file__).with_name("engine").joinpath("edit.py").write_text("edited = True")
print(get_build_id())
"""


def test_source_edit_without_restart_is_not_the_edited_build(model_file, tmp_path):
    ignore = shutil.ignore_patterns("data", "notebooks")
    shutil.copytree(Path(wb.__file__).parent, tmp_path / "workbench", ignore=ignore)
    command = [sys.executable, "-c", EDITING_SESSION, model_file]
    original_id, stale_id = subprocess.check_output(command, cwd=tmp_path, text=True).split()
    edited_id, repeated_id = subprocess.check_output(command, cwd=tmp_path, text=True).split()
    assert len({original_id, stale_id, edited_id}) == 3
    assert repeated_id == edited_id


@pytest.mark.parametrize(
    ("home", "expected"), [("/", "{root}/bin"), ("{root}/b", "{root}/bin"), ("{root}", "~/bin")], ids=str
)
def test_engine_name_abbreviates_only_home_directory(model_file, fake_llama_cpp, monkeypatch, home, expected):
    root = fake_llama_cpp.directory.parent
    monkeypatch.setenv("HOME", home.format(root=root))
    actual = open_engine(fake_llama_cpp.directory, model_file).provenance["engine"]
    assert actual == f"llama.cpp ({expected.format(root=root)})"


@pytest.mark.parametrize("flash_attn", [True, False])
@pytest.mark.parametrize("engine", ["workbench", "llama-cpp-python"])
def test_memory_is_independent_of_other_rows(model_file, engine, flash_attn):
    if engine == "llama-cpp-python":
        pytest.importorskip("llama_cpp")
    options = WORK | {"engine": engine, "flash_attn": flash_attn, "backend": "cpu", "repetitions": 1}
    expected = wb.sweep(model_file, **options)
    actual = wb.sweep(model_file, **options | {"n_prompt": [8, 1000]})
    assert actual.scratch_bytes[0] == expected.scratch_bytes[0] < actual.scratch_bytes[1]


def test_memory_is_not_read_from_a_truncated_log(model_file, programs, monkeypatch):
    """The binaries log from a thread, and may exit before it has written everything."""
    settings = {"engine": programs, "depth": 8, "n_ctx": 8192, "repetitions": 1, **WORK}
    expected = wb.sweep(model_file, **settings).memory_bytes[0]
    execute, commands = Programs._execute, []

    def truncate_first_log(self, command, deadline):
        output = execute(self, command, deadline)
        commands.append(command)
        if len(commands) == 1:
            output = self.log = self.log.partition("KV buffer size")[0]
        return output

    monkeypatch.setattr(Programs, "_execute", truncate_first_log)
    assert wb.sweep(model_file, **settings).memory_bytes[0] == expected


def test_memory_of_prefill_at_depth_follows_n_ctx(model_file, programs):
    runs = wb.sweep(model_file, engine=programs, depth=[0, 8], n_ctx=8192, repetitions=1, **WORK)
    assert runs.memory_bytes[1] == runs.memory_bytes[0]


def test_peak_memory_includes_binary_behind_wrapper_script(model_file, fake_llama_cpp, monkeypatch):
    resident_bytes = 64 * MIB
    fake_llama_cpp.configure(resident_bytes=resident_bytes)
    marker = fake_llama_cpp.state_directory / "polled"
    get_memory_info = psutil.Process.memory_info

    def record_poll(process):
        info = get_memory_info(process)
        if info.rss >= resident_bytes:
            marker.touch()
        return info

    monkeypatch.setattr(psutil.Process, "memory_info", record_poll)
    runs = wb.sweep(model_file, engine=fake_llama_cpp.directory, repetitions=1, time_limit=20, **WORK)
    assert runs.peak_memory_bytes[0] >= resident_bytes


def test_tuned_settings_keep_the_model_on_the_cpu(model_file):
    assert wb.tune(model_file, backend="reference", **TUNING).settings["n_gpu_layers"] == 0
