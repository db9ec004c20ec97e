import os
import re
import shutil
import subprocess
from importlib.resources import files
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
from accuracy import TEXT, mean_kl
from scipy.special import log_softmax

import workbench as wb

IDS = np.random.default_rng(0).integers(0, 101, 1300)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quality")
    return [wb.load(tiny.llama(folder / f"{seed}.gguf", seed=seed)) for seed in (0, 1)]


def test_perplexity_is_llama_perplexitys(smollm, tmp_path):
    if not (program := shutil.which("llama-perplexity", path=os.environ.get("LLAMA_CPP_BIN"))):
        pytest.skip("llama-perplexity is not on PATH or in $LLAMA_CPP_BIN")
    (tmp_path / "text").write_text(TEXT)
    command = [program, "-m", smollm("F16").path, "-f", tmp_path / "text", "-c", "64", "-b", "64", "--no-warmup"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True)
    theirs = re.search(r"PPL = (\S+) \+/- (\S+)", printed.stdout + printed.stderr).groups()
    ours = wb.perplexity(smollm("F16"), TEXT, n_ctx=64)
    assert [ours.value, ours.error] == pytest.approx(list(map(float, theirs)), rel=0.01)


def test_the_figures_follow_their_definitions(models):
    base, other = (wb.Context(model, n_ctx=700, backend="reference") for model in models)
    other.decode({0: [1, 2]})
    found, chunks = wb.kl_divergence(base, other, IDS, n_ctx=601), IDS[:1202].reshape(2, 601)
    assert (base.sequences, other.sequences) == ({}, {0: 2})
    p, q = (
        np.concatenate([wb.Context(m, backend="reference").decode({0: c}, "all")[0][300:-1] for c in chunks])
        for m in models
    )
    expected = np.exp(-log_softmax(q.astype(float), axis=1)[range(600), chunks[:, 301:].ravel()].mean())
    assert found.mean == pytest.approx(mean_kl(p, q), rel=1e-3) != mean_kl(q, p)
    assert found.same_top == pytest.approx((p.argmax(1) == q.argmax(1)).mean(), abs=0.002)
    assert float(found.perplexity) == pytest.approx(expected, rel=1e-3)
    assert wb.perplexity(other, IDS, n_ctx=601) == found.perplexity
    assert wb.perplexity(other, IDS, n_ctx=601, n_chunks=1).n_tokens == 300
    assert wb.kl_divergence(base, base, IDS[:99], n_ctx=32).mean < 1e-9
    assert "99th" in found._repr_html_()


def test_every_chunk_starts_with_bos_where_the_file_asks_for_it(models, monkeypatch):
    marked = IDS[:64].copy()
    marked[::32] = 7
    expected = wb.perplexity(models[0], marked, 32, backend="reference")
    monkeypatch.setitem(vars(models[0]), "tokenizer", SimpleNamespace(opening=[7]))
    assert wb.perplexity(models[0], IDS[:64], 32, backend="reference") == expected


def test_the_built_in_text_has_two_chunks_and_ranks_the_types(smollm):
    assert len(smollm().tokenizer.encode((files("workbench") / "data/sample.txt").read_text("utf-8"))) > 1024
    fine, coarse = (wb.kl_divergence(smollm("F16"), smollm(kind), n_ctx=64, n_chunks=1) for kind in ("Q8_0", "Q4_0"))
    assert 0 < 10 * fine.mean < coarse.mean < 1


def test_bad_requests(models, tmp_path):
    context = wb.Context(models[0], n_ctx=64, backend="reference")
    wider = wb.Context(wb.load(tiny.llama(tmp_path / "wider.gguf", vocab=102)), backend="reference")
    for cause, call in {
        "less than a chunk": lambda: wb.perplexity(context, IDS[:10], 32),
        "lower n_ctx=100": lambda: wb.perplexity(context, IDS, n_ctx=100),
        "already has its settings": lambda: wb.perplexity(context, IDS, n_ubatch=4),
        "n_ctx must": lambda: wb.perplexity(context, IDS, n_ctx=2),
        "different vocabularies": lambda: wb.kl_divergence(context, wider, IDS, 32),
    }.items():
        with pytest.raises(wb.WorkbenchError, match=cause):
            call()
        assert not context.sequences
