"""`workbench gpu-check`: its cases on the stand-in at small sizes, and its handling of crashes."""

import json
import multiprocessing
import os
import pickle
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial

import pytest

from workbench.cli import main
from workbench.gpu import cases, check, timings
from workbench.gpu.check import Case, run_cases


@pytest.fixture
def small(gpu, monkeypatch):
    shape = replace(cases.SHAPE, layers=2, width=256, ffn=256, heads=2, kv_heads=1, head_size=128, vocab=64)
    for name, value in {"SHAPE": shape, "PDL_STEPS": 7}.items():
        monkeypatch.setattr(cases, name, value)
    attention = [timings.Attention(1, 40, 40, 2, 1)]
    counts = {"N_PROMPT": 4, "N_GEN": 2, "N_PARALLEL": (3,), "REPETITIONS": 1, "ATTENTION_ROUNDS": 1, "CALLS": 1}
    monkeypatch.setattr(timings, "PARALLEL_MIN_BYTES", 0)
    for name, value in {"SHAPES": {"7B": shape, "8B": shape}, "ATTENTION": attention, **counts}.items():
        monkeypatch.setattr(timings, name, value)
    monkeypatch.setattr("workbench.backends.cuda.self_test._run_unless_cached", lambda *_: None)
    monkeypatch.setattr(check, "PROCESSES", multiprocessing.get_context("fork"))  # so that the stand-in comes along
    monkeypatch.setenv("WORKBENCH_SM90", "1")  # the cases change it
    monkeypatch.setitem(sys.modules, "torch", None)
    return gpu


@pytest.mark.parametrize("name", ["bfloat16 attention on arrays with heads of 64", "a model", "equal bits"])
def test_comparisons_pass(small, tmp_path, name):
    chosen = [case for case in cases.comparisons(tmp_path) if name in case.name]
    assert chosen and not any("status" in case.run() for case in chosen)


def test_every_case_can_be_sent_to_another_process(tmp_path):
    names = [
        case.name
        for case in pickle.loads(pickle.dumps([*cases.comparisons(tmp_path, True), *timings.timings(tmp_path)]))
    ]
    assert len(set(names)) == len(names) > 50


def test_bits_that_vary_are_a_failure(small, tmp_path):
    small.plant("matmul.cu", "__syncthreads();  // and read", "//")
    [case] = (case for case in cases.comparisons(tmp_path) if "equal bits" in case.name)
    assert "steps differ" in case.run()["reason"]


def test_the_command_writes_its_timings(small, tmp_path, capsys):
    path = tmp_path / "found.json"
    assert main(["gpu-check", "-k", "speed", "-o", str(path)]) == 0
    found = json.loads(path.read_text())
    roof, attention, with_pdl, _, without = found["cases"]
    assert found["gpu"] == "host stand-in" and roof["gb_per_second"] > 0
    assert list(attention["speeds"]) == ["workbench"] and list(attention["missing"]) == list(timings.TORCH_BACKENDS)
    assert [(row["function"], row["k_len"]) for row in timings.attention_speeds(found)] == [("workbench", 40)]
    assert with_pdl["decode_tokens_per_second"] > 0 < without["prefill_tokens_per_second"]
    assert with_pdl["decode_3_sequences_tokens_per_second"] > 0
    assert "peers" not in with_pdl  # a llama.cpp that runs on the CPU is no baseline
    assert capsys.readouterr().out.count("per_second") == 13


def test_the_command_fails_on_a_wrong_primitive(small, tmp_path, capsys):
    small.plant("probe.cu", "fast_exp2(x)", "fast_exp2(x) * __int_as_float(0x7FC00000)")
    path = tmp_path / "found.json"
    assert main(["gpu-check", "-k", "primitives", "-o", str(path)]) == 1
    assert "ex2 is off by nan" in capsys.readouterr().out
    assert json.loads(path.read_text())["cases"][0]["errors"]["ex2"] is None


def test_it_carries_on_past_an_error_and_a_crash():
    work = [Case("raises", partial(int, "x")), Case("dies", partial(os._exit, 1)), Case("fine", partial(dict, n=1))]
    raised, died, fine = run_cases(work, 600)
    assert raised["reason"].startswith("ValueError") and died["reason"] == "the process died"
    assert (raised["status"], died["status"], fine["status"], fine["n"]) == ("failed", "failed", "passed", 1)


def test_a_hang_is_cut_off_and_so_is_the_whole():
    hangs = Case("hangs", partial(time.sleep, 600), 0.1)
    assert [record["status"] for record in run_cases([hangs, hangs], 600)] == ["failed", "failed"]
    assert [record["status"] for record in run_cases([hangs._replace(time_limit=600), hangs], 0.2)][1] == "not run"
    assert not multiprocessing.active_children()


def test_it_needs_no_compiled_package_that_a_bare_gpu_machine_lacks(tmp_path):
    absent = ("psutil", "scipy", "safetensors", "huggingface_hub", "charset_normalizer", "ml_dtypes", "cupy")
    script = f"import sys; sys.modules.update(dict.fromkeys({absent})); import workbench.backends.cpu, workbench.cli"
    script += "; import workbench.backends.cuda.backend; sys.exit(workbench.cli.main(['gpu-check']))"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 1 and done.stderr.startswith("workbench: the GPU needs CuPy"), done.stderr
    assert not list(tmp_path.iterdir())
