"""What `make bench` runs: us beside llama.cpp, in turns, on the same files and threads.

The peer is llama-cpp-python, built for this CPU, at the better of flash attention on and off.
"""

import argparse
import json
import statistics
import sys
from contextlib import ExitStack
from dataclasses import replace
from datetime import date
from pathlib import Path
from tempfile import TemporaryDirectory

import workbench as wb
from workbench.bench.engines.choose import open_engine
from workbench.bench.progress import progress_bar
from workbench.bench.trial import Trial, share_contexts
from workbench.instruments.costs import op_cost
from workbench.kernels.cpu import isa

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import accuracy
import peer

WORK = {
    "prefill 512": Trial(512, 0),
    "decode": Trial(0, 32),
    "decode of 4 sequences": Trial(0, 16, n_parallel=4),
    "decode of 16 sequences": Trial(0, 8, n_parallel=16),
    "prefill at depth 4096": Trial(512, 0, depth=4096),
    "decode at depth 4096": Trial(0, 16, depth=4096),
}
MODELS = {"135M Q8_0": list(WORK), "1B Q4_K_M": list(WORK), "1B Q4_0": list(WORK)[:2], "1B Q8_0": list(WORK)[:2]}


def costs_of_a_step(model, trial):
    with wb.Context(model, n_ctx=trial.n_parallel * trial.length, backend="cpu") as context:
        context.fill_synthetic(0, trial.depth)
        ((step, _),) = context.time_ops({sequence: [0] * (trial.n_prompt or 1) for sequence in range(trial.n_parallel)})
        return [op_cost(op, step, context.settings) for op in context.program.ops]


def seconds_at_the_roof(costs, roof):
    """Each op takes as long as its reading or its arithmetic, whichever is slower."""
    peaks = (roof.int8_ops_per_second if c.in_integers else roof.float_ops_per_second * (1 + c.in_int16) for c in costs)
    pairs = zip(costs, peaks, strict=True)
    return sum(max(cost.n_bytes / roof.read_bytes_per_second, cost.n_operations / peak) for cost, peak in pairs)


def speeds(model, works, repetitions):
    """Medians, from rounds in which the three contestants take turns. The roof moves, so each turn has its own."""
    trials = dict(zip(works, share_contexts(replace(WORK[work], backend="cpu") for work in works), strict=True))
    samples, roofs = {work: [[], [], []] for work in works}, {work: [] for work in works}
    with ExitStack() as stack:
        ours, theirs = (stack.enter_context(open_engine(name, model)) for name in ("workbench", "llama-cpp-python"))
        bar = stack.enter_context(progress_bar(repetitions * len(works), None, model.name))
        for _ in range(repetitions):
            for work, trial in trials.items():
                roofs[work].append(wb.measure_roof())
                turns = (ours, trial), (theirs, trial), (theirs, replace(trial, flash_attn=False))
                for seconds, (engine, asked) in zip(samples[work], turns, strict=True):
                    if (sample := engine.measure(asked, None)).error:
                        raise SystemExit(f"{model.name}, {work}: {sample.error}")
                    seconds.append(sample.prefill_seconds + sample.decode_seconds)
                bar.update(1)
        build = theirs.provenance["build"]
    for work, trial in trials.items():
        mine, *peers = map(statistics.median, samples[work])
        n_tokens, costs = trial.n_parallel * (trial.n_prompt + trial.n_gen), costs_of_a_step(model, trial)
        rounds = zip(roofs[work], samples[work][0], strict=True)
        share = statistics.median(seconds_at_the_roof(costs, roof) * (trial.n_gen or 1) / took for roof, took in rounds)
        row = {"workbench": n_tokens / mine, "llama.cpp": n_tokens / min(peers), "ratio": min(peers) / mine}
        yield {"work": work, **row, "share of the roof": share}, {"roof": str(roofs[work][-1]), "llama.cpp": build}


def divergences(folder):
    """From a float32 pass over the same file."""
    for file_type in ("F16", "Q8_0", "Q4_0", "Q4_K_M"):
        model = accuracy.smollm(file_type, folder)
        tokens = model.tokenizer.encode(accuracy.TEXT)
        exact, ours = (wb.Context(model, backend=name).decode({0: tokens}, "all")[0] for name in ("reference", "cpu"))
        kls = accuracy.mean_kl(exact, ours), accuracy.mean_kl(exact, peer.logits(model.path, tokens))
        yield {"SmolLM2-135M": file_type, "KL, workbench": kls[0], "KL, llama.cpp": kls[1]}


def markdown(rows, formats):
    cells = [[format(value, spec) for value, spec in zip(row.values(), formats, strict=True)] for row in rows]
    lines = [list(rows[0]), ["--:" if spec else "---" for spec in formats], *cells]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-r", "--repetitions", type=int, default=3)
    parser.add_argument("-o", "--output", type=Path, default=Path("reports/against-llama-cpp.json"))
    args = parser.parse_args()
    args.output.parent.mkdir(parents=True, exist_ok=True)
    result = {"date": str(date.today()), "kernels": isa.chosen().name, "repetitions": args.repetitions, "speeds": []}
    for name, works in MODELS.items():
        model = wb.random_model(*name.split()) if name.startswith("1B") else wb.load(wb.DEFAULT_MODEL)
        for row, provenance in speeds(model, works, args.repetitions):
            result["speeds"].append({"model": name + " (random weights)" * name.startswith("1B"), **row})
            result |= provenance
    with TemporaryDirectory() as folder:
        result["accuracy"] = list(divergences(Path(folder)))
    args.output.write_text(json.dumps(result, indent=1) + "\n")
    print(f"The last roof: {result['roof']}")
    print(f"Tokens/s of the {result['kernels']} kernels, and of llama-cpp-python {result['llama.cpp']}:")
    print(markdown(result["speeds"], ["", "", ",.1f", ",.1f", ".2f", ".0%"]), end="\n\n")
    print(markdown(result["accuracy"], ["", ".1e", ".1e"]))


if __name__ == "__main__":
    main()
