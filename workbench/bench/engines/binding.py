"""llama.cpp through llama-cpp-python. It aborts where we would raise, so only `Isolated` should open this."""

import ctypes
import os
import sys
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import llama_cpp as lc
import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import ArrayLike

from workbench.bench.engines.llama_log import find_failure, parse_memory, parse_offloaded_layers
from workbench.bench.engines.provenance import build_provenance, find_llama_cpp_libraries, fingerprint_llama_cpp
from workbench.bench.engines.resident import FILLED, Resident, Slot
from workbench.bench.trial import Trial, padded
from workbench.engine.batching import Logits
from workbench.errors import BackendError, InputError, ModelError
from workbench.llama_cpp.buffers import sum_buffer_bytes
from workbench.models.model import Model

_GPU_DEVICE_TYPES = (1, 2)  # GGML_BACKEND_DEVICE_TYPE_GPU and _IGPU


class Binding(Resident["_LlamaContext"]):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._models: dict[int | None, tuple[Any, str]] = {}  # by n_gpu_layers, each with its part of the log
        self._lines: list[bytes] = []
        self._callback = lc.llama_log_callback(self._note)
        lc.llama_log_set(self._callback, None)
        lc.llama_backend_init()
        library = lc.llama_cpp._lib  # LLAMA_CPP_LIB_PATH may have put it outside the package
        fingerprints = fingerprint_llama_cpp(find_llama_cpp_libraries(Path(library._name).parent), os.environ)
        self.provenance = build_provenance("llama-cpp-python", lc.__version__, fingerprints, model)
        with suppress(AttributeError):  # Windows does not look symbols up in a library's dependencies
            self.provenance |= _read_identity(library)

    def system_info(self) -> str:
        return f"system_info: {lc.llama_print_system_info().decode(errors='replace').strip()}"

    def _note(self, level: int, text: bytes, data: object) -> None:
        self._lines.append(text)
        sys.stderr.buffer.write(text)  # after an abort, this is all that is left to say why
        sys.stderr.buffer.flush()

    def _take_log(self) -> str:
        lines, self._lines = self._lines, []
        return b"".join(lines).decode(errors="replace")

    def _load(self, n_gpu_layers: int | None) -> tuple[Any, str]:
        if n_gpu_layers not in self._models:
            self.close()  # two copies of the weights may not fit
            params = lc.llama_model_default_params()
            params.n_gpu_layers = params.n_gpu_layers if n_gpu_layers is None else n_gpu_layers
            model, log = lc.llama_model_load_from_file(os.fsencode(self.model.path), params), self._take_log()
            if not model:
                kind = MemoryError if "alloc" in find_failure(log) else ModelError
                raise kind(f"llama.cpp cannot load {self.model.path.name}: {find_failure(log)}")
            self._models[n_gpu_layers] = model, log
        return self._models[n_gpu_layers]

    def _open(self, trial: Trial, room: int) -> "Slot[_LlamaContext]":
        model, loading = self._load(trial.llama_ngl)
        params = lc.llama_context_default_params()
        params.n_ctx, params.n_seq_max = trial.n_ctx or padded(room) * trial.n_parallel, trial.n_parallel
        for name in ("n_batch", "n_ubatch", "n_threads", "n_threads_batch", "kv_unified"):
            setattr(params, name, getattr(trial, name))
        params.flash_attn_type = int(trial.flash_attn)
        params.type_k, params.type_v = (GGMLQuantizationType[kind.upper()] for kind in (trial.type_k, trial.type_v))
        self._take_log()
        context, opening = lc.llama_init_from_model(model, params), self._take_log()
        self.log = loading + opening
        if not context:
            raise BackendError(f"llama.cpp cannot make this context: {find_failure(opening)}")
        recurrent = lc.llama_model_is_recurrent(model) or lc.llama_model_is_hybrid(model)
        decoder = _LlamaContext(model, context, self.log, trial.kv_unified)
        return Slot(decoder, room, parse_offloaded_layers(loading), keeps_each_depth=recurrent)

    def _compute_cache_bytes(self, slot: "Slot[_LlamaContext]", trial: Trial) -> int:
        """The library keeps every token of a sliding-window layer, so only recurrent state ignores the length."""
        context = slot.context
        if trial.n_ctx:
            return context.memory.cache
        kv_bytes = context.memory.cache - context.recurrent_bytes
        return context.recurrent_bytes + kv_bytes * padded(trial.length + 1) // padded(slot.room)

    def _compute_scratch_bytes(self, slot: "Slot[_LlamaContext]", trial: Trial, capacity: int) -> int:
        """llama.cpp reports the size only by allocating it. If that fails, the larger context's size is a bound."""
        scratch_bytes, log = slot.context.memory.scratch, self.log
        if padded(capacity) != padded(slot.room):
            with suppress(BackendError), closing(self._open(trial, capacity).context) as context:
                scratch_bytes = context.memory.scratch
            self.log = log
        return scratch_bytes

    def close(self) -> None:
        super().close()
        while self._models:
            lc.llama_model_free(self._models.popitem()[1][0])


def _read_identity(library: ctypes.CDLL) -> dict[str, str]:
    """llama-bench's build_commit, backends and gpu_info, from ggml's registry."""

    def call(name: str, result_type: Any, *arguments: int) -> Any:
        prototype = ctypes.CFUNCTYPE(result_type, *[ctypes.c_void_p] * len(arguments))
        return prototype((name, library))(*arguments)

    def list_handles(prefix: str) -> list[int]:
        count = call(f"{prefix}_count", ctypes.c_size_t)
        return [call(f"{prefix}_get", ctypes.c_void_p, index) for index in range(count)]

    registries = list_handles("ggml_backend_reg")
    registries = [handle for handle in registries if call("ggml_backend_reg_dev_count", ctypes.c_size_t, handle)]
    names = [call("ggml_backend_reg_name", ctypes.c_char_p, handle).decode() for handle in registries]
    identity = {"backends": ",".join(name for name in names if name != "CPU") or "CPU"}
    devices = list_handles("ggml_backend_dev")
    gpus = [handle for handle in devices if call("ggml_backend_dev_type", ctypes.c_int, handle) in _GPU_DEVICE_TYPES]
    if gpus:
        descriptions = [call("ggml_backend_dev_description", ctypes.c_char_p, handle) for handle in gpus]
        identity["gpu_info"] = b", ".join(descriptions).decode(errors="replace")
    return identity | {"build_commit": call("ggml_commit", ctypes.c_char_p).decode()}


class _LlamaContext:
    """A llama_context with the methods of ours. A fill is kept outside the cache, where attention cannot see it."""

    def __init__(self, model: Any, context: Any, log: str, unified: bool) -> None:
        self.unified = unified
        self.context = context
        self.cache = lc.llama_get_memory(context)
        self.memory = parse_memory(log)
        self.recurrent_bytes = sum_buffer_bytes(log)["recurrent"]
        self.n_vocab: int = lc.llama_vocab_n_tokens(lc.llama_model_get_vocab(model))
        self.fills: dict[int, tuple[int, Any]] = {}

    def decode(self, batch: Mapping[int, ArrayLike], logits: Logits) -> None:
        counts = [np.size(tokens) for tokens in batch.values()]
        sequences = np.repeat(np.array(list(batch), np.int32), counts)
        positions = [self.length(s) + np.arange(n, dtype=np.int32) for s, n in zip(batch, counts, strict=True)]
        wanted = np.zeros(len(sequences), np.int8)
        wanted[np.cumsum(counts) - 1] = logits != "none"
        columns: dict[str, Any] = {
            "token": np.concatenate(list(batch.values()), dtype=np.int32),
            "pos": np.concatenate(positions),
            "n_seq_id": np.ones_like(sequences),
            "seq_id": sequences.ctypes.data + sequences.itemsize * np.arange(len(sequences), dtype=np.uintp),
            "logits": wanted,
        }
        types, n_batch = dict(lc.llama_batch._fields_), lc.llama_n_batch(self.context)
        for start in range(0, len(sequences), n_batch):
            pointers = {name: ctypes.cast(column[start:].ctypes.data, types[name]) for name, column in columns.items()}
            piece = lc.llama_batch(n_tokens=min(n_batch, len(sequences) - start), **pointers)
            if status := lc.llama_decode(self.context, piece):
                raise BackendError("the cache is full" if status == 1 else f"llama_decode returned {status}")
        lc.llama_synchronize(self.context)

    def fill_synthetic(self, sequence: int, n_tokens: int) -> None:
        raise InputError("only the workbench engine can fill its cache synthetically")

    def fork(self, source: int, target: int) -> None:
        if self.unified and max(source, target) < FILLED:
            lc.llama_memory_seq_cp(self.cache, source, target, -1, -1)
            return
        # Between separate caches, that call would leave the copying to the next decode, which is a timed one.
        if source >= FILLED:
            state = self.fills[source][1]
        else:
            state = (ctypes.c_uint8 * lc.llama_state_seq_get_size(self.context, source))()
            lc.llama_state_seq_get_data(self.context, state, len(state), source)
        if target >= FILLED:
            self.fills[target] = self.length(source), state
        elif not lc.llama_state_seq_set_data(self.context, state, len(state), target):
            raise BackendError("llama.cpp could not restore the filled cache")

    def truncate(self, sequence: int, length: int) -> None:
        if length < self.length(sequence) and not lc.llama_memory_seq_rm(self.cache, sequence, length, -1):
            raise BackendError("this model's state cannot be cut back; sweep one depth at a time")

    def length(self, sequence: int) -> int:
        if sequence >= FILLED:
            return self.fills.get(sequence, (0, None))[0]
        return int(lc.llama_memory_seq_pos_max(self.cache, sequence)) + 1

    def close(self) -> None:
        lc.llama_free(self.context)
