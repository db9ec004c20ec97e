import json
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
import tiny

import workbench as wb
from workbench.instruments.profile import typical
from workbench.instruments.profile_result import Profile
from workbench.instruments.roof import Roof
from workbench.kernels.cpu import isa

QUICK = {"roof": Roof("a <CPU>", 1e10, 1e11, 4e11), "repetitions": 1}


@pytest.fixture(scope="module")
def context(tmp_path_factory):
    model = wb.load(tiny.llama(tmp_path_factory.mktemp("profile") / "tiny.gguf"))
    with wb.Context(model, n_ctx=512, n_ubatch=16, backend="cpu") as context:
        yield context


def test_a_decode_step_reads_each_matrix_once_and_the_cache_so_far(context):
    found = wb.profile(context, depth=99, n_parallel=2, **QUICK).by_op
    matrices = [t for name, t in context.model.weights.items() if len(t.shape) == 2 and "embd" not in name]
    products = found.drop(["attention", "embed", "rope_store"])
    assert 1e6 * products["MB"].sum() == pytest.approx(sum(t.n_bytes for t in matrices))
    assert 1e9 * products["GOP"].sum() == pytest.approx(2 * 2 * sum(np.prod(t.shape) for t in matrices))
    # 2 layers, 2 sequences, 100 keys; 2 kv heads and 4 query heads of 16.
    assert 1e6 * found.loc["attention", "MB"] == pytest.approx(2 * 2 * 100 * 2 * 32 * 2)
    assert 1e9 * found.loc["attention", "GOP"] == pytest.approx(2 * 2 * 100 * 4 * 32 * 2)


def test_a_prefill_is_causal_and_asks_for_one_row_of_logits(context):
    ops = wb.profile(context, "prefill", n_prompt=40, **QUICK).ops
    assert ops["step"].nunique() == 3
    assert ops.query("op == 'attention' and layer == 0")["n_operations"].sum() == 40 * 41 / 2 * 4 * 32 * 2
    assert ops.query("op == 'output'")["n_operations"].tolist() == [0, 0, 2 * 101 * 64]


@pytest.mark.parametrize("name", ["qwen3moe", "qwen35", "gemma4"])
def test_other_kinds_of_layer(tmp_path, name):
    model = wb.load(tiny.variant(tmp_path / "tiny.gguf", name))
    with wb.Context(model, n_ctx=512, backend="reference") as context:
        found = wb.profile(context, depth=200, **QUICK)
    # The planner counts from the header, and the profile from the ops. They differ by the norms and the embedding.
    assert found.ops["n_bytes"].sum() == pytest.approx(sum(wb.plan_memory(model).read_bytes(201)), rel=0.08)


def test_the_context_is_left_as_it_was(context):
    context.decode({3: [5, 6, 7]})
    context.fork(3, 4)
    wb.profile(context, {3: [8], 9: [1, 2]}, **QUICK)
    with pytest.raises(wb.CacheFullError):
        wb.profile(context, "prefill", depth=480, n_prompt=100, **QUICK)
    assert context.sequences == {3: 3, 4: 3}
    np.testing.assert_array_equal(context.decode({3: [8]})[3], context.decode({4: [8]})[4])
    context.free(3)
    context.free(4)


@pytest.mark.parametrize(
    ("n_bytes", "n_operations", "bound", "share"),
    [(8e6, 1e7, "memory", 80), (1e6, 2e8, "arithmetic", 50), (1e5, 1e6, "overhead", 1)],
)
def test_the_verdict(n_bytes, n_operations, bound, share):
    row = {"step": 0, "layer": 0, "op": "<b>", "device": "cpu", "in_integers": True, "seconds": 1e-3}
    ops = pd.DataFrame([row | {"in_int16": False, "n_bytes": n_bytes, "n_operations": n_operations}])
    found = Profile(ops, 1e-3, {"cpu": QUICK["roof"]}, "decode of 1 token", 1)
    assert found.bound == bound and f"reaches {share}% of the roof" in found.verdict
    assert found.plot().axes[0].get_title("left").endswith(bound) and "<b>" not in found._repr_html_()


@pytest.mark.parametrize(("depth", "n_prompt", "peak"), [(0, 40, 1e11), (1024, 1, 1e11), (1024, 40, 2e11)])
def test_attention_in_int16_has_twice_the_peak(tmp_path, depth, n_prompt, peak):
    context = wb.Context(wb.load(tiny.llama(tmp_path / "m.gguf")), backend="cpu")
    roof = Roof("a CPU", 1e20, 1e11, 4e11)
    found = wb.profile(context, "prefill", n_prompt=n_prompt, depth=depth, roof=roof, repetitions=1)
    attention = found.ops.query("op == 'attention'").iloc[0]
    assert attention.n_operations / attention.roof_seconds == pytest.approx(peak if isa.chosen().is_x86 else 1e11)


def test_a_delay_that_every_step_has_somewhere_is_kept_and_a_stall_is_not():
    assert typical([[2, 1, 1], [1, 2, 1], [1, 1, 2], [90, 1, 1], [1, 70, 1]]).sum() == pytest.approx(4)


def test_the_trace_has_every_op_that_ran_end_to_end(context, tmp_path):
    found = wb.profile(context, "prefill", n_prompt=20, **QUICK)
    found.ops["seconds"] = np.random.default_rng(0).uniform(1e-6, 1e-3, len(found.ops)) * (found.ops.index % 7 > 0)
    events = json.loads(found.save_trace(tmp_path / "trace.json").read_text())["traceEvents"]
    ops = [event for event in events if event["args"]]
    assert [event["name"] for event in ops] == found.ops.query("seconds > 0")["op"].tolist()
    assert all(event["ph"] == "X" and event["dur"] > 0 for event in events)
    assert all(a["ts"] + a["dur"] == b["ts"] for a, b in pairwise(ops))
    assert all((1000.0 * event[key]).is_integer() for event in events for key in ("ts", "dur"))  # Perfetto's unit
    assert sum(event["dur"] for event in events) == pytest.approx(2e6 * found.seconds, abs=0.126)  # rounded to 1/8
    assert found.by_layer["ms"].sum() == pytest.approx(1e3 * found.seconds)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"phase": "both"}, "phase"),
        ({"phase": {0: []}}, "no tokens"),
        ({"n_prompt": 8}, "prefill"),
        ({"depth": -1}, "depth"),
    ],
)
def test_mistakes_are_named(context, arguments, cause):
    with pytest.raises(wb.InputError, match=cause):
        wb.profile(context, **arguments)
