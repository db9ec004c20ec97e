"""What a start-up log proves or suggests. A check is a function of the log, listed in CHECKS."""

import re

from workbench.bench.trial import PADDING, as_flags
from workbench.diagnosis.findings import Diagnosis, Finding, ranked
from workbench.diagnosis.log import Log, read_log
from workbench.errors import InputError
from workbench.llama_cpp.buffers import sum_mib
from workbench.llama_cpp.gpu_layers import convert_from_ngl, convert_to_ngl, get_max_ngl
from workbench.llama_cpp.log_formats import Event
from workbench.llama_cpp.log_lines import NUMBER, parse_number

LONG_CONTEXT, TINY_UBATCH = 8192, 32
USUAL_BATCH, USUAL_UBATCH = 2048, 512
SPARE_MIB = 1024  # of a GPU, for compute buffers and the driver
GPU_BUILD = (
    "install a GPU build: cmake -B build -DGGML_CUDA=ON (or -DGGML_VULKAN=ON, -DGGML_HIP=ON); for llama-cpp-python, "
    'CMAKE_ARGS="-DGGML_CUDA=ON" pip install --force-reinstall --no-cache-dir llama-cpp-python'
)
NATIVE_BUILD = "build it on this machine: cmake -B build -DGGML_NATIVE=ON && cmake --build build --config Release"
MAKE_ROOM = "make room with a smaller -c, -ctk q8_0 -ctv q8_0, or a smaller quantization"
_AUXILIARY_MODELS = {"draft": ("the draft model", "-ngld 0"), "projector": ("the projector", "--no-mmproj-offload")}


def cpu_only_build(log: Log) -> Finding | None:
    warnings = log.get_messages(Event.NO_GPU_SUPPORT)
    # Some versions print "offloaded 33/33" whether or not there is a GPU.
    whole = [buffer.line for buffer in log.buffers if buffer.kind == "model" and buffer.mib > log.model_mib / 2 > 0]
    claimed = [log.offload[2], whole[0]] if log.offload and log.offload[0] and whole else []
    if log.gpus or log.get_messages(Event.NO_GPU_DRIVER) or not (warnings or claimed):
        return None
    summary = "GPU layers were asked for, but this build sees no GPU and runs everything on the CPU"
    return Finding("cpu-only-build", summary, warnings[:2] or claimed, f"{GPU_BUILD}. With no GPU, drop -ngl")


def no_gpu_offload(log: Log) -> Finding | None:
    if (failed := log.get_messages(Event.NO_GPU_DRIVER)) and not log.gpus:
        fix = "see that nvidia-smi works, the driver is recent and CUDA_VISIBLE_DEVICES is unset; Docker needs --gpus"
        return Finding("no-gpu-offload", "the build supports a GPU, but could not start one", failed[:1], fix)
    weights = [buffer for buffer in log.buffers if buffer.kind == "model"]
    if log.offload and not log.offload[0]:
        proof = log.offload[2]
    elif log.gpus and weights and not log.offload and all(buffer.on_host for buffer in weights):
        proof = weights[0].line
    else:
        return None
    if cpu_only_build(log):
        return None
    settle = "" if log.gpus else "llama-cli --list-devices: this log names no GPU, so the build may see none"
    fix = "-ngl 999, or as many layers as fit"
    summary = f"no layer is on the GPU{', though one is there' * bool(log.gpus)}"
    return Finding("no-gpu-offload", summary, [*log.gpus[:2], proof], fix, {"n_gpu_layers": 999}, settle=settle)


def partial_offload(log: Log) -> Finding | None:
    if not log.offload or not log.offload[0] or cpu_only_build(log) or no_gpu_offload(log):
        return None
    done, total, line = log.offload
    weights = sorted((buffer for buffer in log.buffers if buffer.kind == "model"), key=lambda buffer: -buffer.mib)
    on_host, on_gpu = ([buffer for buffer in weights if buffer.on_host == side] for side in (True, False))
    # A mapped buffer may span weights that are on the GPU too, so the file's size is the better whole.
    whole = log.model_mib or sum(buffer.mib for buffer in weights)
    # An excerpt may omit a GPU's buffer: what is not on a listed GPU counts only as far as host buffers hold it.
    share = min(whole - sum_mib(on_gpu), sum_mib(on_host)) / whole if whole and on_gpu else 0
    moved = log.get_messages(Event.TENSOR_OVERRIDE)
    evidence = [line, *(buffer.line for buffer in on_host[:1] + on_gpu[:1])]
    if done < total:
        summary = f"{total - done} of {total} layers run on the CPU, and every token waits for them"
        return Finding("partial-offload", summary, evidence, f"raise -ngl towards {total}; {MAKE_ROOM}")
    if share > (0.15 if moved else 0.5):
        summary = f"all layers count as offloaded, but {share:.0%} of the weights are in CPU memory"
        fix = f"send fewer tensors to the CPU (-ot, --n-cpu-moe) if the GPU has room; {MAKE_ROOM}"
        return Finding("partial-offload", summary, evidence + moved[:1], fix)
    return None


def no_simd_build(log: Log) -> Finding | None:
    if not log.features:
        return None
    features, line = log.features
    if any(on and re.search(r"AVX|NEON|SVE|ARM_FMA|VSX|VXE|RISCV_V|WASM_SIMD", name) for name, on in features.items()):
        return None
    # New builds list only what they have, so AVX is known to be missing only if the list reaches its end.
    whole = features.keys() & {"AVX", "LLAMAFILE", "OPENMP", "REPACK", "AARCH64_REPACK"}
    if not whole and "SSE3" not in features:
        return None
    settle = "" if whole else "paste the whole system_info line: this one may be cut short"
    summary = (
        "this build uses neither AVX nor NEON, so whatever runs on the CPU is several times slower than it could be"
    )
    return Finding("no-simd-build", summary, [line], NATIVE_BUILD, settle=settle)


def thread_count(log: Log) -> Finding | None:
    if not log.threads or not log.threads[2]:
        return None
    decode, prefill, total, line = log.threads
    on_arm, half = bool(log.features and log.features[0].get("NEON")), max(1, total // 2)
    better = {"n_threads": half, "n_threads_batch": half}
    fix = f"{as_flags(better)}, or one for each physical core"
    counts = sorted({*(2**power for power in range(half.bit_length())), half, total})
    settle = f"llama-bench -m MODEL -t {','.join(map(str, counts))}"
    if max(decode, prefill) > total:
        summary = f"{max(decode, prefill)} threads take turns on {total} logical CPUs, and each waits for the others"
        return Finding("thread-oversubscription", summary, [line], fix, better)
    if decode == total > 1 and not on_arm:
        summary = f"all {total} logical CPUs are in use; if they are hyper-threads, half as many is faster"
        return Finding("thread-oversubscription", summary, [line], fix, better, settle=settle)
    if decode == total > 4 and (chip := _find_hybrid_chip(log)):
        summary = f"all {total} cores are in use, and on this kind of chip the slow ones hold up the fast"
        fix = "-t with the number of performance cores (sysctl hw.perflevel0.physicalcpu on a Mac)"
        return Finding("efficiency-cores", summary, list(dict.fromkeys([line, chip[0]])), fix, settle=settle)
    if 0 < 4 * decode <= total and decode < 32 and (not log.gpus or partial_offload(log) or no_gpu_offload(log)):
        summary = f"the CPU does the work with {decode} of its {total} logical CPUs"
        return Finding("too-few-threads", summary, [line], fix, better, settle=settle)
    return None


def _find_hybrid_chip(log: Log) -> list[str]:
    lines = log.get_messages(Event.PROCESS_START, Event.GPU_DEVICE, Event.GPU_FREE_MEMORY, Event.SYSTEM_INFO)
    pattern = r"for \S*(?:apple-darwin|[Aa]ndroid)|Apple M\d|Adreno|ACCELERATE = 1"
    return [line for line in lines if re.search(pattern, line)]


def micro_batch(log: Log) -> Finding | None:
    batch, ubatch, context = log.get_setting("n_batch"), log.get_setting("n_ubatch"), log.get_setting("n_ctx|n_kv_max")
    if batch and ubatch and batch.value > USUAL_BATCH and ubatch.value == USUAL_UBATCH:
        summary = f"-b is raised to {batch.value}, but a pass through the layers still takes {USUAL_UBATCH} tokens"
        fix = "-ub 2048, if its larger compute buffer fits; it pays on a GPU, most when weights are in CPU memory"
        lines = list(dict.fromkeys([batch.line, ubatch.line]))
        return Finding("ubatch-not-raised", summary, lines, fix, {"n_ubatch": 2048})
    size = min(filter(None, (ubatch, batch)), key=lambda fact: fact.value, default=None)
    if not size or size.value > (128 if log.gpus else TINY_UBATCH) or (context and context.value <= size.value):
        return None
    # llama.cpp clamps both sizes to the requested n_ctx, and then pads n_ctx.
    if batch and ubatch and context and batch.value == ubatch.value and context.value <= PADDING:
        return None
    better = {"n_ubatch": USUAL_UBATCH} if ubatch else {}
    better |= {"n_batch": USUAL_BATCH} if batch and batch.value < USUAL_UBATCH else {}
    settle = f"llama-bench -m MODEL -n 0 -ub {size.value},{USUAL_UBATCH}" if size.value > TINY_UBATCH else ""
    summary = f"prefill reads all the weights again for every {size.value} tokens"
    return Finding("ubatch-too-small", summary, [size.line], as_flags(better), better, settle=settle)


def flash_attention_off(log: Log) -> Finding | None:
    flash, context = log.flash_attn, log.get_setting("n_ctx|n_kv_max")
    if not flash or flash.value or not context or context.value < LONG_CONTEXT:
        return None
    summary = f"flash attention is off at a context of {context.value:,}, so the whole attention matrix is written out"
    evidence = list(dict.fromkeys([context.line, flash.line]))
    if re.search(r"Flash Attention|forcing off", flash.line):
        fix = "the build turned it off for this model, cache type or device: try a newer build, and -ctk f16 -ctv f16"
        return Finding("flash-attention-off", summary, evidence, fix)
    return Finding("flash-attention-off", summary, evidence, "-fa on (in older builds, -fa)", {"flash_attn": True})


def out_of_memory(log: Log) -> Finding | None:
    failures = log.get_messages(Event.ALLOCATION_FAILED)
    if not failures:
        return None
    if log.failed_component != "target":
        name, flag = _AUXILIARY_MODELS[log.failed_component]
        return Finding("out-of-memory", f"there was no room for {name}", failures[:4], f"{flag}, or {MAKE_ROOM}")
    failure_text = " ".join(failures)
    fraction = _estimate_fitting_fraction(log, failure_text)
    has_cache = log.get_messages(Event.KV_CACHE_SIZE) or any(buffer.kind == "KV" for buffer in log.buffers)
    settings: dict[str, int] = {}
    if re.search(r"(?i)(?:kv|rs).cache|self-attention cache", failure_text):
        name, alternatives = "the cache", "-ctk q8_0 -ctv q8_0 (half the size), or a lower -ngl"
        if context := log.get_setting("n_ctx"):
            settings["n_ctx"] = max(256, int(context.value * (fraction or 0.5)) // 256 * 256)
    elif has_cache or re.search(r"compute (?:\w+ )?buffers|gallocr", failure_text):
        name, alternatives = "the compute buffer", "a smaller -c, or a lower -ngl"
        if log.flash_attn and not log.flash_attn.value:
            settings["flash_attn"] = True
            alternatives = f"-ub 128, {alternatives}"
        else:
            ubatch = log.get_setting("n_ubatch")
            settings["n_ubatch"] = max(1, int(ubatch.value if ubatch else USUAL_UBATCH) // 4)
    else:
        name = "the weights"
        alternatives = "a lower -ngl, --cpu-moe for a mixture of experts, or a smaller quantization"
        if fraction and (model := log.model):
            block_count = convert_from_ngl(model, log.offload[0] if log.offload else get_max_ngl(model))
            # The output matrix counts as one more block, and a tenth of the memory is left for the KV cache.
            fitting_count = int(0.9 * fraction * (block_count + 1)) - 1
            settings["n_gpu_layers"] = convert_to_ngl(model, max(0, fitting_count))
    fix = f"{as_flags(settings)}; or {alternatives}" if settings else alternatives
    fix += ". wb.plan_memory(model, engine='llama.cpp', budget=...) gives the largest settings that fit"
    return Finding("out-of-memory", f"there was no room for {name}", failures[:4], fix, settings)


def _estimate_fitting_fraction(log: Log, failure_text: str) -> float:
    """The part of the failed allocation that fits. 0 unless it was on the only GPU, and its free memory is stated."""
    request = re.search(rf"allocating ({NUMBER}) Mi?B|buffer of size (\d{{6,20}})\b", failure_text)
    if not request or len(log.free_mib) != 1 or re.search(r"cpu_buffer|CPU\w* buffer", failure_text):
        return 0
    requested_mib = parse_number(request[1]) if request[1] else int(request[2]) / 2**20
    (free,) = log.free_mib.values()
    available_mib = free.value - sum_mib(buffer for buffer in log.buffers if not buffer.on_host) - SPARE_MIB
    return min(available_mib / requested_mib, 0.9) if available_mib > 0 and requested_mib else 0


def gpu_memory_spill(log: Log) -> Finding | None:
    evidence = log.get_messages(Event.WORKING_SET_EXCEEDED)[:1]
    for device, free in log.free_mib.items():
        held = [buffer for buffer in log.buffers if buffer.device == device]
        if sum(buffer.mib for buffer in held) > free.value > 0:
            evidence += [free.line, *(buffer.line for buffer in held)]
    if not evidence or out_of_memory(log):
        return None
    summary = "the buffers are larger than the GPU's free memory, so the driver swaps them with system memory"
    fix, settle = f"lower -ngl, or {MAKE_ROOM}", "run with a few layers fewer: if that is faster, it was swapping"
    return Finding("swapping", summary, evidence[:5], fix, settle=settle)


def lock_refused(log: Log) -> Finding | None:
    if not (warnings := log.get_messages(Event.MLOCK_FAILED)):
        return None
    summary, fix = "--mlock failed, so the system may drop the weights and read them again", "ulimit -l unlimited"
    settle = "vmstat 1 while generating: bi should stay near 0"
    return Finding("paging-from-disk", summary, warnings[:1], fix, settle=settle)


def numa_balancing(log: Log) -> Finding | None:
    if not (warnings := log.get_messages(Event.NUMA_BALANCING)):
        return None
    summary, fix = "the kernel moves the weights between memory nodes", "sudo sysctl kernel.numa_balancing=0"
    return Finding(
        "numa", summary, warnings[:1], fix, settle="llama-bench -m MODEL --numa distribute, before and after"
    )


def depth(log: Log) -> Finding | None:
    if not log.decode_speeds:
        return None
    (shallow, fast), (deep, slow) = log.decode_speeds[0], log.decode_speeds[-1]
    if deep < shallow + 2048 or not 0 < slow.value < 0.75 * fast.value:
        return None
    summary = f"decode falls to {slow.value / fast.value:.0%} from depth {shallow:,} to {deep:,}, as attention grows"
    fix = "nothing is broken: keep conversations shorter, and see that flash attention is on"
    return Finding("depth", summary, [fast.line, slow.line], fix, settle=f"llama-bench -m MODEL -p 0 -d 0,{deep}")


CHECKS = (
    out_of_memory, cpu_only_build, no_gpu_offload, partial_offload, no_simd_build, thread_count, micro_batch,
    flash_attention_off, gpu_memory_spill, lock_refused, numa_balancing, depth,
)  # fmt: skip


def diagnose_log(source: object) -> Diagnosis:
    where, log = read_log(source)
    findings = ranked(check(log) for check in CHECKS)
    shown = {
        "where the layers are": log.offload or log.buffers,
        "the build's instruction sets": log.features,
        "the threads and cores": log.threads,
        "the batch sizes": log.get_setting("n_u?batch"),
        "flash attention": log.flash_attn,
    }
    if not findings and not any(shown.values()):
        message = f"{where}: nothing here is from llama.cpp's start-up; paste all that it prints, run with -v"
        raise InputError(". ".join([message, *log.notes]))
    missing = [f"{topic} (not in the log)" for topic, fact in shown.items() if not fact]
    notes = ["A log cannot show other processes, heat or the roof; `workbench doctor -m MODEL` measures those."]
    if log.buffers and not log.gpus and not {"cpu-only-build", "no-gpu-offload"} & {found.id for found in findings}:
        notes.insert(0, "The log names no GPU. If the machine has one, this build does not see it.")
    # The first finding has the last word, and running out of memory rules out whatever needs more.
    fixes = [finding for finding in findings if not finding.likely]
    fixes = fixes[:1] if fixes and fixes[0].id == "out-of-memory" else fixes
    settings = {name: value for finding in reversed(fixes) for name, value in finding.settings.items()}
    return Diagnosis(where, findings, settings, [*log.notes, *notes], missing)
