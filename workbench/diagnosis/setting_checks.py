"""Faults of the build and the settings. Where a setting is the cure, it is run before and after."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from workbench.bench.trial import as_flags
from workbench.diagnosis import log_checks
from workbench.diagnosis.exam import PHASES, REAL_GAIN, Exam, single_gain
from workbench.diagnosis.findings import Finding, Gain, rate
from workbench.diagnosis.log_checks import LONG_CONTEXT, SPARE_MIB, TINY_UBATCH, USUAL_BATCH, USUAL_UBATCH
from workbench.instruments.plan import Plan, size
from workbench.kernels.cpu import isa
from workbench.llama_cpp.gpu_layers import convert_from_ngl


def out_of_memory(exam: Exam) -> Iterator[Finding]:
    """By arithmetic, before anything is allocated: a system that runs out may kill the process rather than refuse."""
    on_gpu, in_memory = gpu_bytes(exam), exam.system.available_bytes
    asked = exam.trial.n_gpu_layers
    plan = replace(exam.plan, budget=on_gpu)
    if on_gpu and asked and not plan.fits:
        yield _shortage(exam, plan, "the GPU")
        plan = plan.changed(**exam.cures)
    layers = 0 if not on_gpu else (plan.max_n_gpu_layers or 0) if asked is None else exam.trial.n_gpu_layers
    plan = replace(plan.changed(n_gpu_layers=layers), budget=in_memory)
    if sum(plan.cpu) <= in_memory:
        return
    if plan.cpu.weights > in_memory and not exam.ours:  # llama.cpp maps the file, so it starts all the same
        summary = "the weights do not fit in memory, so llama.cpp reads them from disk again and again"
        evidence = [f"{size(plan.cpu.weights)} of weights, and {size(in_memory)} of memory available"]
        yield Finding("paging-from-disk", summary, evidence, "use a smaller quantization, or put layers on a GPU")
    else:  # what the GPU holds is taken as given
        yield _shortage(exam, replace(plan.changed(n_gpu_layers=0), budget=in_memory + sum(plan.gpu)), "main memory")


def gpu_bytes(exam: Exam) -> int:
    """Ours uses one GPU, and llama.cpp all of them. 0 if there is none to use, or its memory is not known."""
    free = [gpu.free_bytes for gpu in exam.system.gpus[: 1 if exam.ours else None] if gpu.free_bytes]
    return 0 if exam.gpu_trouble else sum(max(1, each - (SPARE_MIB << 19)) for each in free)


def _shortage(exam: Exam, plan: Plan, place: str) -> Finding:
    needs, room = plan.gpu if plan.trial.n_gpu_layers else plan.cpu, plan.budget or 0
    what = "weights" if needs.weights > room else "cache" if needs.cache > needs.scratch else "compute buffer"
    plan = replace(plan, budget=0.9 * room)  # a cure that only just fits is no cure
    lean = {"flash_attn": True, "n_ubatch": min(128, plan.trial.n_ubatch or 128)}
    options: list[dict[str, Any]] = [
        {"flash_attn": True}, {"n_ubatch": USUAL_UBATCH}, {"n_ctx": plan.max_n_ctx}, lean,
        lean | {"n_ctx": plan.changed(**lean).max_n_ctx},
        {"n_gpu_layers": plan.max_n_gpu_layers or 0} if plan.trial.n_gpu_layers else {"n_gpu_layers": None},
    ]  # fmt: skip
    cures = [
        changes
        for changes in options
        if None not in changes.values() and (changes.get("n_gpu_layers") == 0 or plan.changed(**changes).fits)
    ]
    evidence = [f"{', '.join(f'{name} {size(n)}' for name, n in needs._asdict().items())}; {size(room)} is available"]
    fix = ", or ".join(map(as_flags, cures[:1] + cures[1:][-1:])) or "use a smaller quantization or a smaller model"
    cure = cures[0] if cures else {}
    exam.adopt(cure)
    if "n_ctx" in cure:  # the examination goes on in a small context, which leaves the machine usable
        exam.trial = replace(exam.trial, n_ctx=min(cure["n_ctx"], LONG_CONTEXT * plan.trial.n_parallel))
    return Finding("out-of-memory", f"{place} has no room for the {what}", evidence, fix, cure)


def gpu_offload(exam: Exam) -> Iterator[Finding]:
    gpus, asked, total = exam.system.gpus, exam.plan.trial.n_gpu_layers, exam.plan.n_layers
    seen = [f"this machine has {gpu.name}" for gpu in gpus[:2]]
    if not exam.n_offloaded and (exam.gpu_trouble if exam.ours else not exam.log.gpus):
        if asked or (gpus and exam.trial.backend not in ("cpu", "reference")):
            evidence = [*(seen or [f"-ngl {asked} was asked for"]), exam.gpu_trouble or "llama.cpp's log names no GPU"]
            mend = "mend what the evidence says, or use a llama.cpp built for the GPU"
            fix = mend if exam.ours else log_checks.GPU_BUILD
            fix = fix if gpus else f"drop -ngl if this machine has no GPU; otherwise {fix}"
            summary = "the engine cannot use a GPU, so everything runs on the CPU"
            yield log_checks.no_gpu_offload(exam.log) or Finding("cpu-only-build", summary, evidence, fix)
        return
    if exam.n_offloaded >= total:
        yield from filter(None, [log_checks.partial_offload(exam.log), log_checks.gpu_memory_spill(exam.log)])
        return
    room = gpu_bytes(exam)
    most = (replace(exam.now, budget=room).max_n_gpu_layers or 0) if room else total
    gains, cure = list[Gain](), dict[str, Any](n_gpu_layers=most)
    if most > exam.n_offloaded and "n_gpu_layers" not in exam.cures:
        # Each side is loaded once, and alone: the GPU may not hold both.
        sides, probes = [], {phase: exam.probe(phase) for phase in PHASES}
        for changes in (cure, {}):
            exam.engine.close()
            sides.append([exam.run(phase, replace(probes[phase], **changes), exam.budget / 8) for phase in PHASES])
        gains = [gain for new, old in zip(*sides, strict=True) if (gain := single_gain(old, new))]
    name = "partial-offload" if exam.n_offloaded else "no-gpu-offload"
    anatomy = exam.plan.anatomy
    gpu_block_count = exam.n_offloaded if exam.ours else convert_from_ngl(anatomy.model, exam.n_offloaded)
    summary = f"{anatomy.n_layers - gpu_block_count} of {anatomy.n_layers} blocks run on the CPU, though there is a GPU"
    evidence = [*(seen or exam.log.gpus[:2]), f"{exam.n_offloaded} of {total} layers are offloaded"]
    if not gains:
        yield Finding(name, summary, evidence, f"raise -ngl; if no more layers fit, {log_checks.MAKE_ROOM}")
    elif max(gain.speedup for gain in gains) > 1.02:
        exam.engine.close()
        exam.adopt(cure)
        fix = as_flags(cure) + f"; for the rest, {log_checks.MAKE_ROOM}" * (most < total)
        yield Finding(name, summary, evidence, fix, cure, gains)
    else:
        exam.notes.append(f"{as_flags(cure)} is no faster here: {'; '.join(map(str, gains))}.")


def no_simd_build(exam: Exam) -> Iterator[Finding]:
    best, (features, line) = next(iter(isa.available().values())), exam.log.features or ({}, "")
    if exam.ours and isa.chosen().name == "portable" != best.name and exam.n_offloaded < exam.plan.n_layers:
        evidence = [f"WORKBENCH_ISA is portable, but this CPU runs {best.name}"]
        yield Finding("no-simd-build", "the kernels use no vector instructions", evidence, "unset WORKBENCH_ISA")
    elif features and "avx2" in best.features and not features.get("AVX2"):
        summary = "this build does not use the CPU's AVX2, so it is several times slower than it could be"
        yield Finding("no-simd-build", summary, [line, f"this CPU runs {best.name}"], log_checks.NATIVE_BUILD)
    elif best.features:
        yield from filter(None, [log_checks.no_simd_build(exam.log)])


def ubatch_too_small(exam: Exam) -> Iterator[Finding]:
    trial = exam.trial
    each = min(trial.n_ubatch or trial.n_batch, trial.n_batch)
    if 2 * each > min(USUAL_UBATCH, exam.room) or "n_ubatch" in exam.cures:
        return
    usual = {"n_ubatch": USUAL_UBATCH, "n_batch": USUAL_BATCH}
    cure = {name: value for name, value in usual.items() if 0 < getattr(trial, name) < USUAL_UBATCH}
    gain = exam.compare("prefill", cure, min(max(exam.n_tokens("prefill"), 4 * each, 32), USUAL_UBATCH, exam.room))
    if gain.beyond_noise if gain else each <= TINY_UBATCH:
        exam.adopt(cure)
        summary = f"prefill reads all the weights again for every {each} token{'s' * (each > 1)}"
        evidence = [f"-b {trial.n_batch} -ub {trial.n_ubatch}: a prompt of 512 tokens takes {-(-512 // each)} passes"]
        settle = "" if gain else "give the doctor a larger time budget"
        yield Finding("ubatch-too-small", summary, evidence, as_flags(cure), cure, [gain] if gain else [], settle)


def ubatch_not_raised(exam: Exam) -> Iterator[Finding]:
    if exam.plan.trial.n_batch <= USUAL_BATCH or exam.plan.trial.n_ubatch != USUAL_UBATCH or "n_ubatch" in exam.cures:
        return
    cure, n_tokens = {"n_ubatch": 2048}, min(2048 if _affordable(exam) >= 2048 else 1024, exam.room)
    gain = exam.compare("prefill", cure, n_tokens) if n_tokens > USUAL_UBATCH else None
    summary = f"-b {exam.trial.n_batch} changes nothing by itself: a pass through the layers still takes 512 tokens"
    fix = "-ub 2048, if its larger compute buffer fits"
    if gain and gain.beyond_noise:
        exam.adopt(cure)
    elif gain:
        fix, cure = "leave -b at 2048: -ub 2048 gains nothing on this machine either", {}
    evidence = [f"-b {exam.trial.n_batch} -ub {USUAL_UBATCH}"]
    yield Finding("ubatch-not-raised", summary, evidence, fix, cure, [gain] if gain else [])


def flash_attention_off(exam: Exam) -> Iterator[Finding]:
    if exam.trial.flash_attn:
        yield from filter(None, [log_checks.flash_attention_off(exam.log)])  # the build may have refused
        return
    if exam.room < LONG_CONTEXT - 256 and exam.trial.depth < LONG_CONTEXT // 4:
        return
    cure, depth = {"flash_attn": True}, _at_depth(exam, exam.trial.depth or LONG_CONTEXT)
    gains = [gain for phase in PHASES if (gain := exam.compare(phase, cure, **depth))]
    off, on = (exam.now.changed(n_ctx=exam.plan.trial.n_ctx, flash_attn=flash).scratch for flash in (False, True))
    evidence = [f"scratch memory is {size(off)} without it, and {size(on)} with it"]
    evidence += [f"timed at a {depth['depth_fill']} depth of {depth['depth']:,}"] * bool(gains)
    if gains and max(gain.speedup for gain in gains) < 1 / REAL_GAIN:
        exam.notes.append(f"Flash attention is better left off here: {'; '.join(map(str, gains))}.")
        return
    exam.adopt(cure)
    summary = f"flash attention is off at a context of {exam.plan.trial.n_ctx:,}"
    yield Finding("flash-attention-off", summary, evidence, as_flags(cure), cure, gains)


def merely_depth(exam: Exam) -> Iterator[Finding]:
    if not exam.trial.depth:
        return
    depth = _at_depth(exam, exam.trial.depth)
    gain = exam.compare("decode", {"depth": 0}, **depth)
    if gain and gain.beyond_noise:
        deep, shallow = (size(sum(exam.now.read_bytes(n))) for n in (depth["depth"], 0))
        evidence = [
            f"decode: {rate(gain.after)} tokens/s in an empty cache, and {rate(gain.before)} at a "
            f"{depth['depth_fill']} depth of {depth['depth']:,}",
            f"a token reads {shallow} in an empty cache, and {deep} there",
        ]
        summary = f"decode is {gain.speedup:.1f}× slower at depth, because every token attends to all before it"
        yield Finding("depth", summary, evidence, "nothing is broken: keep conversations short, or try -ctk q8_0")
    elif gain:
        exam.notes.append(f"At a depth of {depth['depth']:,}, decode still runs at {rate(gain.before)} tokens/s.")


def _affordable(exam: Exam) -> int:
    """The longest prompt that a comparison can run several times over."""
    return int(exam.best_speed("prefill") * max(0, exam.left) / 10 / exam.trial.n_parallel)


def _at_depth(exam: Exam, wanted: int) -> dict[str, Any]:
    """Only our engine can skip computing the tokens that fill the cache."""
    depth = min(wanted, exam.room - max(map(exam.n_tokens, PHASES)), wanted if exam.ours else _affordable(exam))
    return {"depth": max(0, depth) // 32 * 32, "depth_fill": "synthetic" if exam.ours else "real"}
