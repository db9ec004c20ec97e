"""llama.cpp as the judge, through llama-cpp-python. Tests that use it skip, visibly, where it is not installed."""

import ctypes
import functools
import os

import numpy as np
import pytest


@functools.cache
def library():
    llama_cpp = pytest.importorskip("llama_cpp")
    library.quiet = llama_cpp.llama_log_callback(lambda level, text, data: None)
    llama_cpp.llama_log_set(library.quiet, None)
    llama_cpp.llama_backend_init()
    return llama_cpp


def quantize(source, target, file_type, pure=False):
    """What `llama-quantize [--pure] source target file_type` does."""
    lc = library()
    params = lc.llama_model_quantize_default_params()
    params.ftype, params.pure = getattr(lc, f"LLAMA_FTYPE_MOSTLY_{file_type}"), pure
    assert lc.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.byref(params)) == 0
    return target


def logits(path, tokens, n_prefill=None, flash_attn=True, cache_type="f16"):
    """Logits for every token: the first `n_prefill` in one batch, then one at a time."""
    lc, n_prefill = library(), n_prefill or len(tokens)
    model = lc.llama_model_load_from_file(os.fsencode(path), lc.llama_model_default_params())
    assert model, f"llama.cpp refuses {path}"
    params = lc.llama_context_default_params()
    params.n_ctx, params.n_batch = len(tokens) + 256, max(512, n_prefill)
    params.n_threads = params.n_threads_batch = 1
    params.flash_attn_type = int(flash_attn)
    params.type_k = params.type_v = getattr(lc, f"GGML_TYPE_{cache_type.upper()}")
    context, batch = lc.llama_init_from_model(model, params), lc.llama_batch_init(n_prefill, 0, 1)
    n_vocab, rows = lc.llama_vocab_n_tokens(lc.llama_model_get_vocab(model)), []
    for positions in [range(n_prefill), *([position] for position in range(n_prefill, len(tokens)))]:
        batch.n_tokens = len(positions)
        for row, position in enumerate(positions):
            batch.token[row], batch.pos[row], batch.logits[row] = int(tokens[position]), position, True
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, 0
        assert lc.llama_decode(context, batch) == 0
        rows.append(np.ctypeslib.as_array(lc.llama_get_logits(context), (len(positions), n_vocab)).copy())
    lc.llama_batch_free(batch)
    lc.llama_free(context)
    lc.llama_model_free(model)
    return np.concatenate(rows)
