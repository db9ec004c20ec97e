"""Why is it slow? Run the checks, and say how near the cured setup is to the hardware's roof."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from workbench.bench.engines.choose import EngineName, ModelSource, as_model, open_engine
from workbench.bench.engines.native import gpu_trouble
from workbench.bench.progress import seconds_bar
from workbench.bench.trial import as_flags, positive
from workbench.diagnosis import log_checks, machine_checks, setting_checks
from workbench.diagnosis.exam import PHASES, Exam
from workbench.diagnosis.findings import Diagnosis, Finding, Speed, ranked
from workbench.diagnosis.log import parse_log
from workbench.diagnosis.system import System, describe_system, watch_others
from workbench.diagnosis.threads import thread_count
from workbench.errors import BackendError, InputError
from workbench.graph.architectures import build_program
from workbench.instruments.plan import plan_memory
from workbench.instruments.roof import Roof, measure_roof
from workbench.llama_cpp.gpu_layers import convert_to_ngl
from workbench.machine import default_threads

# In order, each with the share of the budget that may be spent by its end. A new check is a function listed here.
TIMED_CHECKS: dict[Callable[[Exam], Iterator[Finding]], float] = {
    setting_checks.no_simd_build: 0.4,
    setting_checks.gpu_offload: 0.6,
    thread_count: 0.75,
    setting_checks.ubatch_too_small: 0.9,
    setting_checks.flash_attention_off: 0.9,
    setting_checks.ubatch_not_raised: 0.9,
    setting_checks.merely_depth: 0.9,
}
MACHINE_CHECKS = (
    machine_checks.restricted_affinity, machine_checks.numa, machine_checks.busy_cpu, machine_checks.busy_gpu,
    machine_checks.throttling, machine_checks.paging,
)  # fmt: skip


def doctor(
    model: ModelSource | None = None,
    *,
    log: object = None,
    engine: EngineName = "workbench",
    time_budget: float = 60.0,
    progress: bool | None = None,
    **settings: Any,
) -> Diagnosis:
    """Examine a model with these settings on this machine, or else read a llama.cpp `log` (a file, or its text).

    `engine` is as for `sweep`. `time_budget` is in seconds, not counting the first loading of the model.
    """
    if (model is None) == (log is None):
        raise InputError("give the doctor either a model to run or log= to read")
    if model is None:
        if settings or engine != "workbench":
            raise InputError(f"a log states its own settings; leave out {next(iter(settings), 'engine')}")
        return log_checks.diagnose_log(log)
    positive("time_budget", time_budget)
    system = describe_system()
    if settings.get("n_threads") in (None, -1):  # llama.cpp's own default heeds neither affinity nor quota
        settings["n_threads"] = default_threads() if engine == "workbench" else system.n_machine_cores
    model = as_model(model)
    if settings.get("n_ctx") == 0:  # llama.cpp's way to ask for the trained context
        settings["n_ctx"] = model.metadata.get(f"{model.architecture}.context_length")
    plan = plan_memory(model, engine=engine, **settings)
    if plan.trial.depth * plan.trial.n_parallel >= (plan.trial.n_ctx or 0):
        raise InputError(f"a depth of {plan.trial.depth:,} leaves no room in n_ctx={plan.trial.n_ctx}")
    if engine == "workbench":
        build_program(model)  # says why, if we cannot run it
    with open_engine(engine, model) as opened, seconds_bar(time_budget, progress, "examining") as show:
        exam = Exam(opened, plan, plan.trial, system, time_budget, on_run=show)
        exam.gpu_trouble = gpu_trouble(plan.trial.backend) if exam.ours else ""
        return examine(exam, describe_system, watch_others, measure_roof)


def examine(
    exam: Exam,
    describe: Callable[[], System],
    watch: Callable[[float], tuple[float, list[str]]],
    roof: Callable[[int], Roof],
) -> Diagnosis:
    """The three functions look at the real machine, or in tests at a simulated one.

    A `KeyboardInterrupt` leaves with the findings so far in its `diagnosis` attribute.
    """
    findings: list[Finding] = []
    unchecked: list[str] = []
    pending = list(TIMED_CHECKS)
    try:
        findings += setting_checks.out_of_memory(exam)
        exam.others, exam.neighbours = first_load = watch(min(0.3, max(0.1, exam.budget / 100)))
        cannot_fit = any(not finding.settings for finding in findings)
        obstacle = "it does not fit" if cannot_fit else _start(exam, findings)
        if obstacle:
            unchecked.append(f"whatever needs a run ({obstacle})")
            pending.clear()
        elif not exam.ours and not exam.log.features:
            unchecked.append(
                "the build's instruction sets (they are read from llama-perplexity, beside the benchmarks)"
            )
        while pending:
            check = pending[0]
            exam.share = TIMED_CHECKS[check]
            exam.short_of_time = False
            findings += check(exam)
            pending.remove(check)
            if exam.short_of_time:
                unchecked.append(f"{_name_check(check)}, in full (the time budget ran out)")
        exam.share = 1.0
        exam.later = describe()
        if exam.others > 0.3:  # other processes count only if they are still running
            exam.others, exam.neighbours = min(first_load, watch(0.3))
        speeds = [] if obstacle else _speeds(exam, roof)
    except KeyboardInterrupt as interrupt:
        unchecked.append(f"{', '.join([*map(_name_check, pending), 'the final speeds'])} (interrupted)")
        exam.later = exam.later or describe()
        diagnosis = _build_diagnosis(exam, findings, unchecked, [])
        interrupt.__dict__["diagnosis"] = diagnosis
        interrupt.add_note(f"The findings so far, also in sys.last_exc.diagnosis:\n\n{diagnosis}")
        raise
    return _build_diagnosis(exam, findings, unchecked, speeds)


def _name_check(check: Callable[[Exam], Iterator[Finding]]) -> str:
    return check.__name__.replace("_", " ")


def _build_diagnosis(exam: Exam, findings: list[Finding], unchecked: list[str], speeds: list[Speed]) -> Diagnosis:
    findings = [*findings, *(finding for check in MACHINE_CHECKS for finding in check(exam))]
    names = ("n_threads", "n_ctx", "n_batch", "n_ubatch", "flash_attn")
    requested = {name: getattr(exam.plan.trial, name) for name in names}
    subject = f"{exam.engine.provenance['model']} on {exam.engine.provenance['engine']} ({as_flags(requested)})"
    notes = [*exam.notes, *exam.plan.notes]
    if exam.ours and (n_gpu_layers := exam.cures.get("n_gpu_layers")):
        ngl = convert_to_ngl(exam.plan.anatomy.model, n_gpu_layers)
        notes.append(f"llama.cpp counts layers differently: there, -ngl {ngl} offloads the same {n_gpu_layers}.")
    return Diagnosis(subject, ranked(_merged(findings)), exam.cures, notes, unchecked, speeds, exam.rows())


def _start(exam: Exam, findings: list[Finding]) -> str:
    """Load the model, and learn its pace on threads that cannot crawl. Returns what stops us, if anything does."""
    if exam.gpu_trouble:
        exam.trial = replace(exam.trial, n_gpu_layers=0, backend=exam.trial.backend.replace("cuda", "cpu"))
    n_threads = 1 if exam.others >= 0.5 and exam.system.usual_threads <= 2 else exam.system.usual_threads
    threads = {"n_threads": n_threads, "n_threads_batch": n_threads}
    system_info = exam.engine.system_info()
    loaded = exam.engine.measure(exam.probe("decode", 1, **threads), None if exam.ours else 10 * exam.budget)
    exam.began = exam.clock()  # the budget starts once the model is loaded
    exam.log = parse_log(f"{system_info}\n{exam.engine.log}")
    if loaded.error:
        if shortage := log_checks.out_of_memory(exam.log):
            findings.append(shortage)
        elif "memory" in loaded.error or "MB free" in loaded.error:
            findings.append(Finding("out-of-memory", "it cannot start", [loaded.error], "lower -c, -ub or -ngl"))
        elif not loaded.cut_off:
            raise BackendError(f"these settings cannot run: {loaded.error}")
        return loaded.error
    # Pinned, because an engine that fits layers to the free memory would give each later context fewer.
    if exam.trial.n_gpu_layers is not None or loaded.n_offloaded_layers:
        has_gpu = exam.ours or exam.log.gpus  # some builds log layers as offloaded without one
        exam.trial = replace(exam.trial, n_gpu_layers=(loaded.n_offloaded_layers or 0) if has_gpu else 0)
    for phase in reversed(PHASES):
        exam.run(phase, exam.probe(phase, **threads), exam.budget / 5)
    return ""


def _speeds(exam: Exam, measure: Callable[[int], Roof]) -> list[Speed]:
    speeds = {}
    for phase in PHASES:
        fresh = [exam.run(phase, exam.probe(phase)) for _ in range(3)]
        cured = (run for run in exam.runs if run.phase == phase and run.trial == exam.probe(phase))  # if time is up
        if timed := [run.speed for run in fresh if run and run.speed] or [run.speed for run in cured if run.speed]:
            speeds[phase] = statistics.median(timed)
    exam.engine.close()
    roof, anatomy = measure(min(exam.system.n_cores, exam.system.max_threads)), exam.plan.anatomy
    rated = min((gpu.read_bytes_per_second for gpu in exam.system.gpus), default=0) if exam.n_offloaded else 0
    plan = replace(exam.now, given_bandwidth=roof.read_bytes_per_second, gpu_bandwidth=rated)
    reading = f"the GPU's rated {rated / 1e9:,.0f} GB/s" if rated else f"reading {plan.bandwidth / 1e9:,.1f} GB/s"
    limits = {"decode": ((plan.decode_ceiling() or 0) * exam.trial.n_parallel, reading)}
    if not exam.n_offloaded:
        floats = anatomy.model.file_type in ("F32", "F16", "BF16")
        peak = roof.float_ops_per_second if floats else roof.int8_ops_per_second
        ceiling = peak / (2 * sum(block.n_products for block in anatomy.blocks))
        limits["prefill"] = ceiling, f"{peak / 1e9:,.0f} GOP/s in {'floats' if floats else 'int8'}"
    return [Speed(phase, speed, *limits.get(phase, (None, ""))) for phase, speed in speeds.items()]


def _merged(findings: Sequence[Finding]) -> list[Finding]:
    """One finding for each id: the thread search may have measured a cure for what a check of the machine names."""
    merged: dict[str, Finding] = {}
    for finding in findings:
        if first := merged.get(finding.id):
            evidence, fix = [*finding.evidence, *first.evidence], f"{finding.fix}; {first.fix}"
            settings = {**first.settings, **finding.settings}
            finding = replace(first, summary=finding.summary, evidence=evidence, fix=fix, settings=settings)
        merged[finding.id] = finding
    return list(merged.values())
