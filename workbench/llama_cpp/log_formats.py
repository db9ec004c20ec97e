"""The format strings of llama.cpp (2023 on), ik_llama.cpp and Ollama, as patterns that match whole messages.

A `%s` is matched by the narrowest pattern that fits what llama.cpp puts there, since findings quote these lines.
"""

import re
from enum import Enum, auto

from workbench.llama_cpp.buffers import BUFFER_SIZE, CONTEXT_CREATION, MODEL_LOAD, RESERVATION
from workbench.llama_cpp.log_lines import FUNCTION, NUMBER


class Event(Enum):
    PROCESS_START = auto()  # printed before any model is loaded
    BACKEND_LOADED = auto()
    GPU_COUNT = auto()
    GPU_DEVICE = auto()
    GPU_FREE_MEMORY = auto()
    NO_GPU_DRIVER = auto()
    NO_GPU_SUPPORT = auto()
    SYSTEM_INFO = auto()
    THREAD_COUNTS = auto()
    NUMA_BALANCING = auto()
    TARGET_REQUESTED = auto()
    DRAFT_REQUESTED = auto()
    DRAFT_STATISTICS = auto()
    PROJECTOR_LOAD = auto()
    MODEL_LOAD = auto()
    VOCABULARY_ONLY = auto()
    MODEL_SIZE = auto()
    LAYER_COUNT = auto()
    OFFLOADED = auto()
    OFFLOADING = auto()
    TENSOR_OVERRIDE = auto()
    BUFFER_SIZE = auto()
    RESERVATION = auto()
    KV_CACHE_SIZE = auto()
    CONTEXT_CREATION = auto()
    SETTING = auto()
    FLASH_ATTENTION_RESOLVED = auto()
    MLOCK_FAILED = auto()
    WORKING_SET_EXCEEDED = auto()
    ALLOCATION_FAILED = auto()
    ABORT = auto()
    SERVER_READY = auto()
    DECODE_TIMING = auto()
    SLOT_RELEASED = auto()
    BENCHMARK_ROW = auto()
    GENERATION_START = auto()  # prompts and generated text follow, with no quotation marks
    GENERATION_END = auto()
    TURN_END = auto()
    # These two have no format of their own: `EventReader` derives them.
    PROMPT_QUOTED = auto()
    FAILURE_AFTER_TEXT = auto()  # on the same line as generated text, which ends without a newline


# The SRV_INF family of macros puts this before the format.
COMPONENT = r"(?:srv|slot|cmn|spec|spc|que|res) [\w()~]{1,40}: (?:id -?\d+ \| task -?\d+ \| ?)?"
_F = rf"{FUNCTION}: "
_OLLAMA = r"(?:time=\S+ )?level=[A-Z]+ (?:source=\S+ )?msg="
_DEVICE_NAME = r"[\w ()\[\]/@.,:'+®™-]{1,200}"
_GPU_API = r"(?:CUDA|ROCm|HIP|MUSA|SYCL|Vulkan|OpenCL)"
_FEATURES = r"[\w :;=,.…|()+-]*"
_THREADS = r"n_threads = -?\d+(?: \(n_threads_batch = -?\d+\))? / \d+"
_PAIRS = r"\w+ = -?\w+(?:, \w+(?: = -?\w+)?)*,?"
_EVAL_TIME = (
    rf"(?:generation )?eval time = {NUMBER} ms / \d+ (?:tokens|runs) "
    rf"\( ?{NUMBER} ms per token, {NUMBER} tokens per second\)"
)
_VULKAN_ERROR = r"(?:vk::)?[\w:]+: ErrorOutOf(?:Device|Host)Memory"
_ALLOCATION_EXCEPTION = (
    r"(?:unable to allocate (?:backend )?(?:\S+ )?buffer"
    r"|failed to allocate (?:buffer(?: for (?:kv|rs) cache)?|compute (?:pp |tg )?buffers)"
    rf"|std::bad_alloc|mmap failed: Cannot allocate memory|{_VULKAN_ERROR})"
)


def _build_server_pattern(message: str) -> str:
    """The text and JSON forms of a message of llama-server before September 2024, and of ik_llama.cpp's."""
    value = r'(?:[\w.+-]+|"[^"\\]*")'
    text_form = rf'(?:INFO|VERB|WARN) \[ ?\w+\] {message} \|(?: \w+={value})*(?: system_info="{_FEATURES})?'
    json_form = rf'\{{(?:"\w+": ?{value}, ?)*"(?:msg|message)": ?"{message}"(?:, ?"\w+": ?{value})*\}}'
    return f"{text_form}|{json_form}"


_FORMATS: dict[Event, list[str]] = {
    Event.PROCESS_START: [
        r"Log start",
        rf"{_F}(?:llama backend init|build = \d+ \(\w+\)|built with .+ for ?\S*|seed = \d+)",
        rf"(?:{_F})?build:? \d+ \(\w+\) with .+",
        r"build_info: b\d+-\w+",
        rf"(?:{_F})?verbosity = \d+ \(adjust with the `?-lv N`? CLI arg\)",
        _build_server_pattern("build info"),
        rf'{_OLLAMA}"starting (?:llama server|llama-server|runner|go runner|ollama engine)"(?: cmd=.*)?',
    ],
    Event.BACKEND_LOADED: [r"load_backend: loaded \w+ backend from .+"],
    Event.GPU_COUNT: [
        rf"(?:{_F})?[Ff]ound [1-9]\d* {_GPU_API} devices?(?: \(Total VRAM: \d+ MiB\))?:?",
    ],
    Event.GPU_DEVICE: [
        rf"Device \d+: {_DEVICE_NAME}, (?:compute capability \d+\.\d+|VMM: \w+)(?:, [\w ]+: [\w ]+)*",
        rf"ggml_vulkan: \d+ = {_DEVICE_NAME}(?: \|[\w :|]*)?",
        rf"ggml_opencl: (?:selecting )?device: {_DEVICE_NAME}",
        rf"ggml_metal\w*_init: (?:found device|GPU name): {_DEVICE_NAME}",
        rf"{_F}using {_GPU_API} for GPU acceleration",
        rf"- (?:{_GPU_API}|MTL)\d+ ?: {_DEVICE_NAME} \(\d+ MiB, \d+ MiB free\)",
    ],
    Event.GPU_FREE_MEMORY: [rf"{_F}using device (?!CPU|BLAS)\S+ \({_DEVICE_NAME}\) - \d{{1,9}} MiB free"],
    Event.NO_GPU_DRIVER: [
        rf"ggml_\w+: failed to initialize {_GPU_API}: [\w /,.()-]{{1,120}}",
        r"ggml_vulkan: No devices found\.?",
        r"CUDA error(?: \d+ at \S+)?: no CUDA-capable device is detected",
    ],
    Event.NO_GPU_SUPPORT: [
        r"warning: (?:no usable GPU found|not compiled with GPU offload support), --(?:n-)?gpu-layers(?:-draft)? "
        r"option will be ignored",
        r"warning: one possible reason is that llama\.cpp was compiled without GPU support",
        r"warning: llama\.cpp was compiled without support for GPU offload\. Setting [\w ]{1,20} has no effect\.",
        _build_server_pattern(r"Not compiled with GPU offload support, [\w .-]+"),
    ],
    Event.SYSTEM_INFO: [
        rf"system_info: {_THREADS}|(?:system_info: )?{_THREADS} \|{_FEATURES}",
        rf"(?:system_info: )?(?:AVX = [01] \||(?:CPU|Metal|MTL|{_GPU_API}) : [A-Z]){_FEATURES}",
        _build_server_pattern("system info"),
        rf"{_OLLAMA}system(?: \w+\.\d+\.\w+=\S+)+(?: compiler=\S+)?",
        rf'{_OLLAMA}system info="{_FEATURES}"(?: threads=\d+)?',
    ],
    Event.THREAD_COUNTS: [r"system info: n_threads = \d+, n_threads_batch = -?\d+, total_threads = \d+"],
    Event.NUMA_BALANCING: [
        r"(?:WARNING: )?/proc/sys/kernel/numa_balancing is enabled, this has been observed to impair performance"
    ],
    Event.TARGET_REQUESTED: [r"loading model '.*"],
    Event.DRAFT_REQUESTED: [
        rf"(?:{_F})?(?:loading draft model|creating MTP draft context against the target model) '.*",
        _build_server_pattern("loading draft model"),
    ],
    Event.DRAFT_STATISTICS: [r"n_drafted = \d+"],
    Event.PROJECTOR_LOAD: [r"clip_(?:model_load|model_loader|init|ctx): .+"],
    Event.MODEL_LOAD: [MODEL_LOAD.pattern],
    Event.VOCABULARY_ONLY: [rf"{_F}vocab only - skipping tensors"],
    Event.MODEL_SIZE: [rf"(?:print_info|llm_load_print_meta): (?:model|file) size = {NUMBER} [GM]iB(?: \(.* BPW\))?"],
    Event.LAYER_COUNT: [
        rf"{_F}n_layer(?:_all|_nextn)? = \d{{1,4}}",
        r"llama_model_loader: - kv \d+: [\w-]+\.nextn_predict_layers u32 = \d{1,4}",
    ],
    Event.OFFLOADED: [
        rf"{_F}offloaded \d{{1,4}}/\d{{1,4}} layers to GPU",
        rf'{_OLLAMA}"offloaded \d{{1,4}}/\d{{1,4}} layers to GPU"',
    ],
    Event.OFFLOADING: [rf"{_F}(?:\[\w+\] )?offloading \d{{1,4}} (?:repeating )?layers to GPU"],
    Event.TENSOR_OVERRIDE: [r"[Tt]ensor [\w.]+ (?:\([\w .=]+\) )?buffer type overrid+en to (?:CPU|\w+_Host)"],
    Event.BUFFER_SIZE: [BUFFER_SIZE.pattern],
    Event.RESERVATION: [RESERVATION.pattern],
    Event.KV_CACHE_SIZE: [rf"{_F}(?:KV|kv) self size = {NUMBER} Mi?B(?:, [\w ^():.,]+)?"],
    Event.CONTEXT_CREATION: [CONTEXT_CREATION.pattern],
    Event.SETTING: [
        r"llama_\w+: (?:n_ctx|n_batch|n_ubatch|flash_attn) = \w{1,10}",
        rf"{_F}(?=n_kv_max = ){_PAIRS}",
    ],
    Event.FLASH_ATTENTION_RESOLVED: [
        rf"{_F}Flash Attention (?:(?:was auto|not supported), set to )?(?:en|dis)abled",
        rf"{_F}flash_attn (?:is not compatible with \w+|requires \w+ == \w+) - forcing off",
    ],
    Event.MLOCK_FAILED: [
        r"warning: failed to (?:mlock|VirtualLock) \d+-byte buffer(?: \(after previously locking \d+ bytes\))?"
        r": [\w .]{1,100}"
    ],
    Event.WORKING_SET_EXCEEDED: [
        r"ggml_\w+: (?:allocated [\w ',.=()/]+, )?warning: current allocated size is greater than the recommended "
        r"max working set size"
    ],
    Event.ALLOCATION_FAILED: [
        rf"(?:{_F}allocating {NUMBER} Mi?B on device \d+: )?\w+Malloc\w* failed: out of memory",
        rf"{_F}(?:error: )?failed to allocate (?:\S+ )?buffer(?: of size \d+|, size = {NUMBER}(?: Mi?B)?)",
        rf"{_F}failed to allocate (?:memory for kv cache|graph|(?:output buffer of size )?{NUMBER} Mi?B)",
        rf"{_F}failed to allocate Metal buffer of \d+ bytes \(out of memory\)",
        rf"{_F}insufficient memory \(attempted to allocate {NUMBER} MB\)",
        rf"{_F}can't (?:allocate|malloc) \d+ Bytes (?:of )?memory on device",
        rf"{_F}(?:error: )?command buffer \d+ failed with status 5",
        rf"{_F}llama_kv_cache_init\(\) failed for self-attention cache",
        rf"(?:{_F})?(?:error loading model: |failed to initialize the context: )?{_ALLOCATION_EXCEPTION}",
        rf"{_GPU_API} error(?: \d+ at .{{1,260}}:\d+)?: out of memory",
        r"ggml_vulkan: Device memory allocation of size \d+ failed\.?",
        r"terminate called after throwing an instance of '(?:std::bad_alloc|vk::OutOf\w+MemoryError)'",
        r"error: Insufficient Memory \(\w+:\w+ErrorOutOfMemory\)",
        rf'{_OLLAMA}"[\w ]+" (?:\w+=\S+ )*error="llama runner process has terminated: '
        r'(?:\w+Malloc failed|\w+ error): out of memory[^"]{0,200}"',
        r"Error: (?:500 Internal Server Error: )?llama runner process has terminated: "
        rf"(?:(?:\w+Malloc failed|\w+ error): out of memory|error loading model: {_ALLOCATION_EXCEPTION})",
    ],
    Event.ABORT: [
        r"current device: \d+(?:, in function .+)?",
        rf"GGML_ASSERT: .+|.{{1,260}}\.(?:c|cpp|cu|m):\d+: (?:GGML_ASSERT\(.*|{_GPU_API} error|fatal error)",
        r"\w+ ?: failed to (?:eval|decode, ret = -\d)",
        r"Aborted(?: \(core dumped\))?",
    ],
    Event.SERVER_READY: [
        r"(?:main: )?model loaded",
        _build_server_pattern("model loaded"),
        rf'{_OLLAMA}"llama runner started in {NUMBER} seconds"',
    ],
    Event.DECODE_TIMING: [rf"(?:{_F})?{_EVAL_TIME}", _build_server_pattern(_EVAL_TIME.replace(" ", " +"))],
    Event.SLOT_RELEASED: [
        r"stop processing: n_(?:past|tokens) = \d+, truncated = \d",
        _build_server_pattern("slot released"),
    ],
    Event.BENCHMARK_ROW: [rf"\|(?: \d{{1,9}} \|){{3}}(?: {NUMBER} \|){{4}}"],
    Event.GENERATION_START: [rf"generate: (?=n_ctx = ){_PAIRS}", r"/exit or Ctrl\+C stop or exit"],
    Event.GENERATION_END: [rf"{_F}sampl(?:e|ing) time = {NUMBER} ms(?: / .+)?", r"Exiting\.\.\."],
    Event.TURN_END: [rf"\[ Prompt: {NUMBER} t/s \| Generation: {NUMBER} t/s \]"],
}
_ALTERNATIVES = "|".join(f"(?P<{event.name}>{'|'.join(formats)})" for event, formats in _FORMATS.items())
_ANY_FORMAT = re.compile(f"(?:{COMPONENT})?+(?:{_ALTERNATIVES})")


def classify_message(message: str) -> Event | None:
    """The event that `message` reports. None unless the whole message has one of the formats."""
    match = _ANY_FORMAT.fullmatch(message)
    return Event[match.lastgroup] if match and match.lastgroup else None
