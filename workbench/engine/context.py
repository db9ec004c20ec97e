"""A model, its cache and a back end: the thing that decodes."""

import logging
import os
import time
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from workbench.backends.base import PAGE, Backend, BatchInvariant, Memory, Placement, Step, Stepwise
from workbench.backends.choose import open_backend
from workbench.engine.batching import Batch, Chunk, Logits, Request, cut_into_steps
from workbench.engine.cache import InternalId, PagedCache
from workbench.engine.generation import Generation, Prompts, generate
from workbench.engine.inside import NAMES, AttentionFunction, Capture, walk
from workbench.engine.locking import Serialized, exclusive
from workbench.engine.settings import one_of, resolve_settings, token_ids, whole_number
from workbench.errors import BackendError, InputError
from workbench.graph.architectures import build_program
from workbench.graph.ops import Op
from workbench.models.model import Model

log = logging.getLogger(__name__)


class Context(Serialized):
    """Decodes many sequences at once. The settings have llama.cpp's names and meanings; docs/api.md lists them.

    Calls from several threads are serialized. A call that fails or is interrupted changes no sequence.
    """

    def __init__(
        self,
        model: Model,
        n_ctx: int = 4096,
        n_batch: int = 2048,
        n_ubatch: int = 512,
        n_threads: int | None = None,
        n_threads_batch: int | None = None,
        n_gpu_layers: int | None = None,
        flash_attn: bool = True,
        type_k: str = "f16",
        type_v: str = "f16",
        backend: str = "auto",
        attention: AttentionFunction | None = None,
    ) -> None:
        if not isinstance(model, Model):
            raise InputError(f"a context needs a model from wb.load(...), not {model!r:.40}")
        if attention is not None and not callable(attention):
            raise InputError(f"attention must be a function like wb.flash_attention, not {attention!r:.40}")
        if attention and backend == "auto" and not n_gpu_layers:
            backend = "cpu"  # a function gets CuPy arrays only if it asks for them
        asked = resolve_settings(
            n_ctx=n_ctx, n_batch=n_batch, n_ubatch=n_ubatch, n_threads=n_threads, n_threads_batch=n_threads_batch,
            n_gpu_layers=n_gpu_layers, flash_attn=flash_attn, type_k=type_k, type_v=type_v, backend=backend,
        )  # fmt: skip
        self.model, self.program, self.attention = model, build_program(model, asked.n_ctx), attention
        self.n_vocab = self.program.logits.width
        self._backend: Backend | None
        self._backend, self.settings = open_backend(self.program, asked)
        self._cache = PagedCache(asked, self.program.window, bool(self.program.recurrent_ops))
        self._pid = os.getpid()
        super().__init__()
        self.backend_seconds = 0.0  # that `decode` has spent in the back end; the profiler calls the rest overhead
        for device, n_layers, memory in self.placement:
            sizes = ", ".join(f"{name} {size / 1e6:,.0f} MB" for name, size in memory._asdict().items())
            log.info("%s: %d of %d layers; %s", device, n_layers, self.program.n_layers, sizes)

    @exclusive
    def decode(self, batch: Batch, logits: Logits | Mapping[int, Logits] = "last") -> dict[int, NDArray[np.float32]]:
        """Append tokens to each sequence, and return its logits as (rows, n_vocab).

        `logits` asks for the "last" row, "all" or "none", for every sequence or for each.
        """
        requests = self._checked(batch, logits)
        with self._appending(requests) as (backend, steps):
            rows, done = np.empty((sum(request.n_logits for request in requests), self.n_vocab), np.float32), 0
            for step in steps:
                if self.attention:
                    list(self._walk(step, rows[done : done + len(step.selected)]))
                else:
                    began = time.perf_counter()
                    backend.run(step, rows[done : done + len(step.selected)])
                    self.backend_seconds += time.perf_counter() - began
                done += len(step.selected)
            results = {}
            for request in requests:
                results[request.sequence], rows = rows[: request.n_logits], rows[request.n_logits :]
        return results

    def decode_greedy(self, batch: Batch) -> dict[int, int]:
        """Append tokens to each sequence, and return its likeliest next token. A GPU keeps the logits to itself."""
        if self.attention or not hasattr(self._backend, "run_greedy"):
            return {sequence: int(rows.argmax()) for sequence, rows in self.decode(batch).items() if len(rows)}
        return self._decode_greedy_on_gpu(batch)

    @exclusive
    def _decode_greedy_on_gpu(self, batch: Batch) -> dict[int, int]:
        requests = self._checked(batch, "last")
        with self._appending(requests) as (backend, steps):
            tokens = [int(token) for step in steps for token in backend.run_greedy(step)]  # type: ignore[attr-defined]
        return dict(zip((request.sequence for request in requests if request.n_logits), tokens, strict=True))

    def generate(
        self, prompts: Prompts, max_tokens: int | Sequence[int] | None = 64, temperature: float = 0.0, **options: Any
    ) -> list[Generation]:
        """Continue each prompt, all in one batch; see docs/generation.md. Sequences already in the context stay."""
        # Not `exclusive`: callbacks run between steps and cannot name internal sequences, so they may use the context.
        with self._lock:
            self._check_no_active_call("generate")
            self._get_backend()
            existing_ids = self._cache.sequences.keys()
            try:
                return generate(self, prompts, max_tokens, temperature, **options)
            finally:
                self._cache = self._cache.drop_internal_sequences(kept_ids=existing_ids)

    @exclusive
    def capture(
        self, batch: Batch, names: Collection[str], layers: Iterable[int] | None = None
    ) -> dict[tuple[int, str], NDArray[np.float32]]:
        """Append tokens as `decode` does, and return values from inside the layers by (layer, name)."""
        names = [one_of("a name", name, NAMES) for name in dict.fromkeys([names] if isinstance(names, str) else names)]
        last = self.program.n_layers - 1
        chosen = range(last + 1) if layers is None else {whole_number("a layer", layer, 0, last) for layer in layers}
        capture = Capture(self.program, names, chosen, self.attention)
        with self._appending(self._checked(batch, "all")) as (_, steps):
            for step in steps:
                for op in self._walk(step, self._logits_for(step), capture.stops):
                    capture.read(self._stepwise(), op, step)
            return capture.arrays()

    @exclusive
    def time_ops(self, batch: Batch, logits: Logits = "last") -> list[tuple[Step, list[float]]]:
        """Append tokens as `decode` does, and return each step with the seconds of each op of `program`."""
        if self.attention:
            raise InputError("ops cannot be timed in a context with an attention function")
        with self._appending(self._checked(batch, logits)) as (backend, steps):
            return [(step, backend.profile(step, self._logits_for(step))) for step in steps]

    @property
    def can_rewind(self) -> bool:
        """Whether `truncate` can always take back the latest 32 tokens. Recurrent layers keep no past state."""
        return not self.program.recurrent_ops

    @exclusive
    def fill_synthetic(self, sequence: int, n_tokens: int) -> None:
        """Lengthen a sequence without running the layers, to time work at depth. Its logits then mean nothing."""
        sequence, n_tokens = _check_sequence_id(sequence), whole_number("n_tokens", n_tokens)
        backend = self._get_backend()
        before, cache = self._cache[sequence], self._reserve(backend, {sequence: n_tokens})
        if before.length % PAGE and before.n_real is None:
            raise InputError(f"synthetic tokens start on a page edge, but sequence {sequence} ends inside a page")
        # Unit normals, like real keys and values: zeros would be easier on the CPU and the memory than those.
        values, held = np.random.default_rng(0).standard_normal(1 << 16).astype(np.float16), cache[sequence]
        backend.fill_pages(held.pages[len(before.pages) :], values)
        backend.fill_pages(held.window_pages[max(len(before.pages), held.n_released) :], values, windowed=True)
        n_real = before.length if before.n_real is None and n_tokens else before.n_real
        self._cache = cache.updated({sequence: replace(held, n_real=n_real, state=before.state)})

    def is_synthetic(self, sequence: int) -> bool:
        return self._cache[_check_sequence_id(sequence)].n_real is not None

    @exclusive
    def fork(self, source: int, target: int) -> None:
        """Make `target` a copy of `source`, replacing what it held. They share pages, so nothing is copied yet."""
        self._get_backend()
        if not self.length(source):
            raise InputError(f"sequence {source} is empty, so it cannot be forked")
        self._cache = self._cache.forked(source, _check_sequence_id(target))

    @exclusive
    def truncate(self, sequence: int, length: int) -> None:
        """Keep only the first `length` tokens of a sequence."""
        self._get_backend()
        length = whole_number(f"the new length of sequence {sequence}", length, 0, self.length(sequence))
        self._cache = self._cache.truncated(sequence, length)

    def free(self, sequence: int) -> None:
        self.truncate(sequence, 0)

    def length(self, sequence: int) -> int:
        return self._cache[_check_sequence_id(sequence)].length

    @property
    def sequences(self) -> dict[int, int]:
        """The length of each sequence in the cache."""
        entries = sorted(self._cache.sequences.items())
        return {sequence: entry.length for sequence, entry in entries if not isinstance(sequence, InternalId)}

    @property
    def n_free(self) -> int:
        """How many more tokens fit."""
        return self.settings.n_ctx - self._cache.n_used

    @property
    def placement(self) -> list[Placement]:
        """How many layers and bytes are on each device."""
        with self._lock:
            return self._get_backend().placement

    @property
    def memory(self) -> Memory:
        """Bytes of weights, cache and scratch, on all devices together."""
        return Memory(*map(sum, zip(*(place.memory for place in self.placement), strict=True)))

    @exclusive
    def close(self) -> None:
        """Free the threads and memory now. Dropping the context does the same."""
        backend, self._backend = self._backend, None
        if backend:
            backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in asdict(self.settings).items())
        return f"Context({self.model.name!r}, {settings})"

    def __reduce__(self) -> NoReturn:
        raise InputError(
            "a Context cannot be copied or pickled, since it owns its KV cache; "
            "call fork() to copy a sequence, or create another Context from the model"
        )

    def _discard_abandoned_call(self) -> None:
        super()._discard_abandoned_call()
        self._cache = self._cache.drop_internal_sequences()

    def _get_backend(self) -> Backend:
        if self._backend is None:
            raise InputError("this context is closed")
        if self.settings.n_gpu_layers and self._pid != os.getpid():
            raise BackendError("a CUDA context cannot be used in a forked process; use the 'spawn' start method")
        return self._backend

    def _get_kernel_variant(self, n_prompt_tokens: int, position: int) -> Hashable:
        """Prompts that start at `position` may share a prefix only if this is equal for them."""
        if not isinstance(self._backend, BatchInvariant):
            return None
        nominal_rows = min(n_prompt_tokens, self.settings.n_ubatch)
        return self._backend.get_kernel_variant(nominal_rows, position + n_prompt_tokens)

    def _checked(self, batch: Batch, logits: Logits | Mapping[int, Logits]) -> list[Request]:
        if not isinstance(batch, Mapping):
            raise InputError(f"decode needs a mapping of sequences to token ids, such as {{0: ids}}, not {batch!r:.40}")
        requests = []
        for sequence, tokens in batch.items():
            ids = token_ids(f"sequence {sequence}", tokens, self.n_vocab)
            n_logits = {"last": min(len(ids), 1), "all": len(ids), "none": 0}
            wanted = one_of("logits", logits.get(sequence, "last") if isinstance(logits, Mapping) else logits, n_logits)
            nominal_rows = min(tokens.nominal_rows if isinstance(tokens, Chunk) else len(ids), self.settings.n_ubatch)
            requests.append(Request(_check_sequence_id(sequence), ids, n_logits[wanted], nominal_rows))
        return requests

    @contextmanager
    def _appending(self, requests: list[Request]) -> Iterator[tuple[Backend, Iterator[Step]]]:
        """The steps to run. The sequences grow only if the block ends without an error."""
        backend = self._get_backend()
        cache = self._reserve(backend, {request.sequence: len(request.tokens) for request in requests})
        yield backend, cut_into_steps(requests, self._cache, cache)
        self._cache = cache

    def _reserve(self, backend: Backend, counts: Mapping[int, int]) -> PagedCache:
        cache, copies = self._cache.extended(counts)
        for copy in copies:
            backend.copy_page(*copy)
        return cache

    def _stepwise(self) -> Stepwise:
        if not isinstance(self._backend, Stepwise):
            raise BackendError(f"the {self.settings.backend} back end cannot stop between ops; use backend='cpu'")
        return self._backend

    def _walk(self, step: Step, logits: NDArray[np.float32], stops: Collection[Op] = ()) -> Iterator[Op]:
        return walk(self._stepwise(), self.program, step, logits, self.attention, stops)

    def _logits_for(self, step: Step) -> NDArray[np.float32]:
        return np.empty((len(step.selected), self.n_vocab), np.float32)


def _check_sequence_id(sequence: object) -> int:
    return sequence if isinstance(sequence, InternalId) else whole_number("a sequence", sequence)
