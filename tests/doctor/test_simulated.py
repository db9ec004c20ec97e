"""The live checks, on the machines of `sysfs.py` and an engine whose speed is a formula."""

import functools
import json
import random
from dataclasses import replace
from types import SimpleNamespace

import pynvml
import pytest
import sysfs
import tiny

import workbench as wb
from workbench.bench.engines.base import Engine
from workbench.bench.trial import Sample
from workbench.cli import main
from workbench.diagnosis import system
from workbench.diagnosis.doctor import examine
from workbench.diagnosis.exam import Exam
from workbench.diagnosis.system import Gpu, describe_system
from workbench.instruments.roof import Roof

GPU_LOG = "ggml_cuda_init: found 1 CUDA devices:"
CARD = Gpu("a card", 24 << 30, read_bytes_per_second=1e9)


class Formula(Engine):
    """Its clock moves only by what its runs take. `pace` is the share of full speed for a trial and a thread count."""

    def __init__(self, pace, log, noise, foreign):
        self.pace, self.log, self.noise, self.foreign = pace, log, noise, foreign
        self.provenance, self.now = {"engine": "llama.cpp", "model": "tiny"}, 0.0

    def system_info(self):
        return "system_info: CPU : AVX2 = 1 | NEON = 1 |"

    def _run(self, trial, time_limit):
        prefill = trial.n_prompt / (1000 * self.pace(trial, trial.n_threads_batch)) * self.noise()
        decode = trial.n_gen / (100 * self.pace(trial, trial.n_threads)) * self.noise()
        wall = min(prefill + decode + 0.01, time_limit or 1e9)
        self.now += wall
        if wall == time_limit:
            return Sample(error="cut off", cut_off=True, wall_seconds=wall)
        layers = min(3, 3 if trial.n_gpu_layers is None else trial.n_gpu_layers) if self.log else 0
        return Sample(prefill, decode, (), 0, 0, 0, layers, wall, self.foreign * wall)


def best_at(count, beyond=0.5):
    return lambda trial, n: n / count if n <= count else beyond


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return wb.load(tiny.llama(tmp_path_factory.mktemp("doctor") / "tiny.gguf"))


@pytest.fixture
def describe(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(system, "_nvidia_gpus", tuple)
    return lambda files, allowed=None: describe_system(
        sysfs.write(tmp_path_factory.mktemp("root"), files), set(allowed or range(sum("siblings" in f for f in files)))
    )


@pytest.fixture
def visit(model, describe):
    def visit(machine=None, pace=None, *, later=None, log="", others=0.0, noise=lambda: 1, budget=60, **settings):
        machine = machine or describe(sysfs.DESKTOP)
        visit.engine = engine = Formula(pace or best_at(machine.usual_threads), log, noise, others)
        plan = wb.plan_memory(model, engine="llama.cpp", **{"n_threads": machine.usual_threads} | settings)
        exam = Exam(engine, plan, plan.trial, machine, budget, clock=lambda: engine.now)
        roof = Roof("a CPU", 200 * sum(plan.read_bytes()), 1e12, 1e12)
        return examine(exam, lambda: later or machine, lambda _: (others, ["make (process 7)"]), lambda _: roof)

    return visit


def test_a_healthy_setup_is_told_how_near_the_roof_it_is(visit):
    found = visit()
    assert not found.findings and not found.unchecked and not found.settings
    assert "Decode runs at 100 tokens/s, 50% of the roof" in str(found)


def test_noise_raises_no_finding_and_hides_none(visit, describe):
    """Half the threads are as fast as all of them, which is the case that noise could tip."""
    machine, rng = describe(sysfs.DESKTOP), random.Random(0)
    noisy = functools.partial(visit, machine, noise=lambda: 1 + rng.expovariate(5))
    assert sum(bool(noisy(lambda trial, n: min(1, n / 4)).findings) for _ in range(200)) <= 2
    assert sum(noisy(best_at(8), n_threads=16).ids == ["thread-oversubscription"] for _ in range(50)) >= 49


@pytest.mark.parametrize(
    ("files", "allowed", "given", "best", "name", "words"),
    [
        (sysfs.DESKTOP, None, 24, 8, "thread-oversubscription", "24 threads take turns on 16 CPUs"),
        (sysfs.DESKTOP, None, 16, 8, "thread-oversubscription", "share 8 physical cores"),
        (sysfs.DESKTOP, None, 8, 4, "thread-oversubscription", "waiting for each other"),
        (sysfs.DESKTOP | sysfs.QUOTA_V1, None, 8, 2, "thread-oversubscription", "a quota of 2 CPUs"),
        (sysfs.DESKTOP | sysfs.QUOTA_V2, None, 8, 2, "thread-oversubscription", "a quota of 2 CPUs"),
        (sysfs.DESKTOP, None, 2, 8, "too-few-threads", "2 of the 8 cores"),
        (sysfs.HYBRID, None, 14, 6, "efficiency-cores", "the 6 fast ones"),
        (sysfs.HYBRID | {"sys/devices/cpu_atom/cpus": "12-19"}, None, 14, 6, "efficiency-cores", "the 6 fast ones"),
        (sysfs.BIG_LITTLE, None, 20, 10, "efficiency-cores", "the 10 fast ones"),
        (sysfs.TWO_SOCKETS, None, 16, 8, "numa", "span memory nodes"),
        (sysfs.TWO_SOCKETS | {"sys/devices/system/node/node2/cpulist": ""}, None, 16, 8, "numa", "span memory nodes"),
    ],
)
def test_the_best_thread_count_and_the_reason_for_it(visit, describe, files, allowed, given, best, name, words):
    (finding,) = visit(describe(files, allowed), best_at(best), n_threads=given).findings
    assert (finding.id, finding.settings) == (name, {"n_threads": best, "n_threads_batch": best})
    assert words in finding.summary and finding.fix.endswith(f"-t {best} -tb {best}") and not finding.likely
    assert finding.speedup == pytest.approx(1 / best_at(best)(None, given))


def test_prefill_and_decode_are_searched_apart_from_one_thread_up(visit):
    found = visit(pace=lambda trial, n: best_at(8 if trial.n_prompt else 2)(trial, n))
    assert found.settings == {"n_threads": 2, "n_threads_batch": 8}
    assert [run["n_threads"] for run in found.runs if run["phase"] == "decode"][1:4] == [1, 2, 4]


def test_a_crawl_is_cut_off_and_its_gain_is_a_lower_bound(visit):
    found = visit(pace=best_at(8, beyond=1e-4), n_threads=64)
    (finding,) = found.findings
    assert all(gain.cut_off for gain in finding.gains) and 10 < finding.speedup < 1e4
    assert "over" in str(finding.gains[0]) and not found.unchecked and len(found.speeds) == 2


@pytest.mark.parametrize("budget", [0.01, 1, 5])
def test_the_budget_is_kept_and_what_it_left_out_is_said(visit, budget):
    found = visit(pace=lambda trial, n: best_at(8)(trial, n) / 20, n_threads=64, budget=budget)
    assert visit.engine.now <= budget + 0.21  # the first run loads the model, and is not counted
    assert found.unchecked and "no fault found" not in str(found)


def test_each_fault_is_credited_with_its_own_gain_and_ranked_by_it(visit):
    found = visit(
        pace=lambda t, n: best_at(8)(t, n) / (5 if t.n_prompt and t.n_ubatch < 8 else 1), n_threads=24, n_ubatch=2
    )
    assert [(f.id, round(f.speedup, 6)) for f in found.findings] == [
        ("ubatch-too-small", 5),
        ("thread-oversubscription", 2),
    ]
    assert found.settings == {"n_threads": 8, "n_threads_batch": 8, "n_ubatch": 512}


def test_a_small_ubatch_that_costs_nothing_is_no_fault(visit):
    assert not visit(n_ubatch=64).findings


@pytest.mark.parametrize(("gain", "settings"), [(1.5, {"n_ubatch": 2048}), (1, {})])
def test_ubatch_not_raised(visit, gain, settings):
    (finding,) = visit(pace=lambda t, n: min(1, n / 8) * (gain if t.n_ubatch > 512 else 1), n_batch=8192).findings
    assert (finding.id, finding.settings, finding.speedup) == ("ubatch-not-raised", settings, pytest.approx(gain))


@pytest.mark.parametrize(
    ("n_ctx", "off", "ids"), [(32768, 0.5, ["flash-attention-off"]), (2048, 0.5, []), (32768, 2, [])]
)
def test_flash_attention_off(visit, n_ctx, off, ids):
    found = visit(
        pace=lambda t, n: min(1, n / 8) * (off if t.depth and not t.flash_attn else 1), flash_attn=False, n_ctx=n_ctx
    )
    assert found.ids == ids and all(finding.speedup == pytest.approx(2) for finding in found.findings)
    assert ("better left off" in str(found)) == (off > 1)


def test_slowdown_that_is_merely_depth(visit):
    (finding,) = visit(pace=lambda trial, n: min(1, n / 8) / (1 + trial.depth / 2048), depth=2048).findings
    assert finding.id == "depth" and "2.0× slower" in finding.summary and finding.speedup is None


@pytest.mark.parametrize(("layers", "name", "speedup"), [(0, "no-gpu-offload", 4), (1, "partial-offload", 2)])
def test_layers_left_on_the_cpu(visit, describe, layers, name, speedup):
    machine = replace(describe(sysfs.DESKTOP), gpus=(CARD,))
    (finding,) = visit(machine, lambda trial, n: 1 + trial.n_gpu_layers, log=GPU_LOG, n_gpu_layers=layers).findings
    assert (finding.id, finding.fix, finding.speedup) == (name, "-ngl 3", pytest.approx(speedup))


def test_multi_token_prediction_layers_are_not_counted_as_cpu_blocks(visit, describe, model, monkeypatch):
    monkeypatch.setattr(model, "metadata", {**model.metadata, "llama.block_count": 3, "llama.nextn_predict_layers": 1})
    machine = replace(describe(sysfs.DESKTOP), gpus=(CARD,))
    (finding,) = visit(machine, lambda trial, n: 1 + trial.n_gpu_layers, log=GPU_LOG, n_gpu_layers=3).findings
    assert finding.fix == "-ngl 4"
    assert finding.summary.startswith("1 of 2 blocks run on the CPU")


def test_interrupt_prints_the_findings_so_far(visit, monkeypatch, capsys):
    def interrupt_prefill_search(trial, n_threads):
        if trial.n_prompt and n_threads == 2:
            raise KeyboardInterrupt
        return best_at(8)(trial, n_threads)

    monkeypatch.setattr(
        "workbench.cli.doctor.doctor", lambda *_, **__: visit(pace=interrupt_prefill_search, n_threads=24)
    )
    assert main(["doctor", "-o", "json"]) == 130
    diagnosis = json.loads(capsys.readouterr().out)
    (finding,) = diagnosis["findings"]
    assert finding["id"] == "thread-oversubscription"
    assert [gain["phase"] for gain in finding["gains"]] == ["decode"]
    assert diagnosis["settings"]["n_threads"] == 8
    assert diagnosis["unchecked"][0].startswith("thread count, ubatch too small")


def test_diagnosis_keeps_no_directory(visit, monkeypatch):
    def fail_to_load(self, trial, time_limit):
        self.provenance["engine"] = "llama.cpp (/mnt/c/Users/Bob Smith/llama.cpp)"
        return Sample(error="out of memory: cannot load /nfs/home/carol/m.gguf", wall_seconds=1)

    monkeypatch.setattr(Formula, "_run", fail_to_load)
    diagnosis = visit()
    assert diagnosis.findings[0].evidence == ["out of memory: cannot load m.gguf"]
    assert diagnosis.subject.startswith("tiny on llama.cpp (llama.cpp)")
    assert "carol" not in json.dumps(diagnosis.to_dict())


def test_a_model_that_crawls_on_the_cpu_still_gets_its_gain(visit, describe):
    machine = replace(describe(sysfs.DESKTOP), gpus=(CARD,))
    found = visit(machine, lambda trial, n: 1 if trial.n_gpu_layers else 1e-3, log=GPU_LOG, n_gpu_layers=0, budget=100)
    assert found.ids == ["no-gpu-offload"] and found.findings[0].speedup > 50 and found.settings == {"n_gpu_layers": 3}


def test_a_build_without_vector_instructions(visit, monkeypatch):
    monkeypatch.setattr(Formula, "system_info", lambda _: "system_info: CPU : SSE3 = 1 | LLAMAFILE = 1 |")
    assert visit().ids == ["no-simd-build"]
    monkeypatch.setattr(Formula, "system_info", lambda _: "")
    assert "Not checked: the build's instruction sets" in str(visit())


def test_a_gpu_that_the_build_cannot_see(visit, describe):
    assert visit(replace(describe(sysfs.DESKTOP), gpus=(CARD,))).ids == visit(n_gpu_layers=99).ids == ["cpu-only-build"]


@pytest.mark.parametrize(
    ("card", "ids"),
    [(CARD, []), (replace(CARD, busy_percent=97), ["busy-gpu"]), (replace(CARD, slowed_by="heat"), ["throttling"])],
)
def test_the_state_of_the_gpu(visit, describe, card, ids):
    assert visit(replace(describe(sysfs.DESKTOP), gpus=(card,)), log=GPU_LOG).ids == ids


def test_nvml_is_read_even_if_it_refuses_some_questions(monkeypatch):
    def refuse(handle):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    answers = {
        "Init": None,
        "Shutdown": None,
        "DeviceGetCount": 1,
        "DeviceGetHandleByIndex": object(),
        "DeviceGetName": "A6000",
        "DeviceGetMemoryInfo": SimpleNamespace(free=5),
        "DeviceGetMaxClockInfo": 8000,
        "DeviceGetMemoryBusWidth": 384,
        "DeviceGetCurrentClocksThrottleReasons": pynvml.nvmlClocksThrottleReasonSwThermalSlowdown,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", lambda *_, answer=answer: answer)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", refuse)
    assert describe_system().gpus == (Gpu("A6000", 5, 0, 768e9, "heat"),)


@pytest.mark.parametrize(
    ("files", "allowed", "ids"),
    [
        (sysfs.DESKTOP, {0, 1, 8, 9}, ["restricted-affinity"]),
        (sysfs.DESKTOP, range(8), []),
        (sysfs.HYBRID, range(12), []),
        (sysfs.TWO_SOCKETS, range(8), []),
        (sysfs.TWO_SOCKETS, None, ["numa"]),
        (sysfs.DESKTOP | {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpuset.cpus.effective": "0-1"}, {0, 1}, []),
        (
            sysfs.hyper_threaded(4, cpufreq__scaling_max_freq=lambda _: 1200, cpufreq__cpuinfo_max_freq=lambda _: 4800),
            None,
            ["throttling"],
        ),
    ],
)
def test_made_up_machines(visit, describe, files, allowed, ids):
    assert visit(describe(files, allowed)).ids == ids


@pytest.mark.parametrize(
    ("name", "before", "after", "ids"),
    [
        ("sys/devices/system/cpu/cpu0/thermal_throttle/core_throttle_count", 40, 55, ["throttling"]),
        ("sys/devices/system/cpu/cpu0/thermal_throttle/core_throttle_count", 40, 40, []),
        ("proc/vmstat", "pswpin 900000", "pswpin 1900000", ["swapping"]),
        ("proc/vmstat", "pswpin 900000", "pswpin 900100", []),
        ("proc/vmstat", "pgpgin 5", "pgpgin 5000000", ["paging-from-disk"]),
    ],
)
def test_counts_that_rise_during_the_runs(visit, describe, model, name, before, after, ids):
    before, after = (describe(sysfs.DESKTOP | {name: text}) for text in (before, after))
    tight = int(1.5 * wb.plan_memory(model, engine="llama.cpp").total)
    assert visit(replace(before, available_bytes=tight), later=after).ids == ids


def test_a_busy_neighbour_is_named_and_fewer_threads_are_measured(visit):
    (finding,) = visit(pace=best_at(4), others=7.0).findings
    assert finding.id == "busy-cpu" and "make (process 7)" in finding.evidence
    assert finding.speedup == pytest.approx(2) and finding.fix.endswith("while they run, -t 4 -tb 4")
    assert not visit(others=1.0).findings  # a spare hyper-thread takes it


@pytest.mark.parametrize(
    ("settings", "what", "cure"),
    [
        ({"n_ctx": 1 << 20, "n_ubatch": 32}, "cache", "n_ctx"),
        ({"n_ctx": 32768, "flash_attn": False}, "compute buffer", "flash_attn"),
    ],
)
def test_a_container_too_small_is_given_settings_that_fit(visit, describe, model, settings, what, cure):
    limit = {"sys/fs/cgroup/memory.max": 150_000_000, "sys/fs/cgroup/memory.stat": "anon 50000000\nfile 90000000"}
    (finding,) = visit(describe(sysfs.DESKTOP | {"proc/self/cgroup": "0::/"} | limit), **settings).findings
    assert finding.id == "out-of-memory" and finding.summary.endswith(what) and list(finding.settings) == [cure]
    assert wb.plan_memory(model, engine="llama.cpp", budget=100e6, **settings | finding.settings).fits


def test_too_many_layers_for_the_gpu(visit, describe, model):
    needed = sum(wb.plan_memory(model, engine="llama.cpp", n_gpu_layers=99, n_ctx=1 << 20).gpu)
    machine = replace(describe(sysfs.DESKTOP), gpus=(replace(CARD, free_bytes=needed),), available_bytes=1 << 40)
    (finding,) = visit(machine, log=GPU_LOG, n_gpu_layers=99, n_ctx=1 << 20).findings
    assert finding.summary.startswith("the GPU has no room") and finding.settings


def test_weights_larger_than_memory_are_not_run(visit, describe):
    found = visit(replace(describe(sysfs.DESKTOP), available_bytes=1000))
    assert found.ids == ["paging-from-disk"] and not found.runs and "it does not fit" in str(found)
