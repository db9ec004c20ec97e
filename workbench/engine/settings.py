"""Check what a caller passes in. The compiled kernels have no bounds checks, so nothing unchecked may reach them."""

from collections.abc import Collection

import numpy as np
from numpy.typing import ArrayLike, NDArray

from workbench.backends.base import CACHE_TYPES, Settings
from workbench.errors import InputError
from workbench.machine import default_threads

MAX_CONTEXT = 1 << 24
MAX_THREADS = 1024
BACKENDS = ("auto", "cpu", "cuda", "reference")


def whole_number(name: str, value: object, least: int = 0, most: int = 2**31 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not least <= value <= most:
        raise InputError(f"{name} must be a whole number from {least:,} to {most:,}, not {value!r:.40}")
    return int(value)


def one_of(name: str, value: str, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r:.40}")
    return value


def token_ids(owner: str, tokens: ArrayLike, n_vocab: int) -> NDArray[np.int32]:
    try:
        ids = np.asarray(tokens)
    except ValueError:
        ids = np.asarray(None)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise InputError(f"{owner} needs a flat list of token ids, not {tokens!r:.40}")
    is_one_valid_id = len(ids) == 1 and 0 <= ids.item() < n_vocab  # decoding, where array operations would dominate
    if not is_one_valid_id and (outside := ids[(ids < 0) | (ids >= n_vocab)]).size:
        raise InputError(f"{owner} has the token id {outside[0]}, outside the vocabulary of {n_vocab:,}")
    return ids.astype(np.int32)


def resolve_settings(
    *,
    n_ctx: int,
    n_batch: int,
    n_ubatch: int,
    n_threads: int | None,
    n_threads_batch: int | None,
    n_gpu_layers: int | None,
    flash_attn: bool,
    type_k: str,
    type_v: str,
    backend: str,
) -> Settings:
    if flash_attn not in (True, False):
        raise InputError(f"flash_attn must be True or False, not {flash_attn!r:.40}")
    n_ctx = whole_number("n_ctx", n_ctx, 1, MAX_CONTEXT)
    n_batch = min(whole_number("n_batch", n_batch, 1), n_ctx)
    n_threads = whole_number("n_threads", default_threads() if n_threads is None else n_threads, 1, MAX_THREADS)
    n_threads_batch = n_threads if n_threads_batch is None else n_threads_batch
    return Settings(
        n_ctx=n_ctx,
        n_batch=n_batch,
        n_ubatch=min(whole_number("n_ubatch", n_ubatch) or n_batch, n_batch),
        n_threads=n_threads,
        n_threads_batch=whole_number("n_threads_batch", n_threads_batch, 1, MAX_THREADS),
        n_gpu_layers=None if n_gpu_layers is None else whole_number("n_gpu_layers", n_gpu_layers),
        flash_attn=bool(flash_attn),
        type_k=one_of("type_k", type_k, CACHE_TYPES),
        type_v=one_of("type_v", type_v, CACHE_TYPES),
        backend=one_of("backend", backend, BACKENDS),
    )
