"""Find the best settings for a workload without trying them all.

The settings act almost independently, so the search changes one at a time, with one sample each, and cuts off a run
that has clearly lost. The few that come close play off, and the winner is then measured afresh: the samples that
made it win are the lucky ones.
"""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd

from workbench.bench.engines.base import Engine
from workbench.bench.engines.choose import EngineName, ModelSource, as_model, open_engine
from workbench.bench.journal import Journal, Record
from workbench.bench.progress import seconds_bar
from workbench.bench.recovery import save_samples
from workbench.bench.server_command import build_server_command
from workbench.bench.sweep import check_fill
from workbench.bench.table import sample_rows, tidy
from workbench.bench.trial import FLAGS, Sample, Trial, as_list, grid, positive, share_contexts
from workbench.engine.settings import one_of
from workbench.errors import BackendError, InputError
from workbench.formats.header import printable
from workbench.machine import default_threads
from workbench.models.summary import as_html, as_text

TUNABLE = [name for name in FLAGS if name != "n_ctx"]
GOALS = {"total": ("prefill", "decode"), "prefill": ("prefill",), "decode": ("decode",)}
CLOSE, N_FINALISTS, N_CONFIRMATIONS = 1.12, 3, 3


@dataclass(frozen=True)
class Tuning:
    settings: dict[str, Any]  # as `Context` takes them, with `n_gpu_layers` in the count of the tuned engine
    command: str  # the same for llama.cpp
    runs: pd.DataFrame  # the winner, measured again
    baseline: pd.DataFrame  # the starting settings, measured in turns with it
    tried: pd.DataFrame  # the search
    speedup: float  # of the winner over the baseline; NaN if that failed or no time was left
    seconds: float
    finished: bool  # False if the time budget ended the search or the confirmation

    def summary(self) -> dict[str, str]:
        facts = {"best": ", ".join(f"{name}={value}" for name, value in self.settings.items())}
        for row in self.runs.to_dict("records"):
            interval = f" (95% interval {row['ci_low']:,.1f} to {row['ci_high']:,.1f})" * (row["n_samples"] > 1)
            fill = f", {row['depth_fill']} depth {row['depth']:,}" * bool(row["depth"])
            facts[row["phase"]] = f"{row['tokens_per_second']:,.1f} tokens/s{interval}{fill}"
        if self.speedup == 1:
            facts["gain"] = "none: nothing that was tried beats the starting settings"
        elif not math.isnan(self.speedup):
            facts["gain"] = f"{self.speedup:.2f}× the speed of the starting settings"
        n_tried = len(self.tried.drop_duplicates(TUNABLE))
        ended = "" if self.finished else "; the time budget ran out, so give it more to be sure"
        facts["tried"] = f"{n_tried} configurations on {self.runs['engine'].iloc[0]} in {self.seconds:.0f} s{ended}"
        return {name: printable(text) for name, text in facts.items()}

    def __repr__(self) -> str:
        return f"{as_text(self.summary())}\n{printable(self.command)}"

    def _repr_html_(self) -> str:
        return as_html(self.summary() | {"llama.cpp": printable(self.command)})


def tune(
    model: ModelSource,
    *,
    goal: str = "total",
    time_budget: float = 120.0,
    memory_budget: float | None = None,
    engine: EngineName = "workbench",
    progress: bool | None = None,
    **settings: Any,
) -> Tuning:
    """The settings that finish a workload soonest: all of it, or with `goal` only its "prefill" or "decode".

    State the workload as for `sweep`. A setting given one value is fixed, and one given a list is searched over it.
    Threads, n_ubatch and flash_attn are searched unless given. The budgets are in seconds, not counting the loading
    of the model, and in bytes of weights, cache and scratch. After an interrupt, `recover_results()` returns the
    finished samples.
    """
    phases = GOALS[one_of("goal", goal, GOALS)]
    positive("time_budget", time_budget)
    memory = math.inf if memory_budget is None else positive("memory_budget", memory_budget)
    start, options = _space(settings, phases)
    check_fill([start], [engine])
    model = as_model(model)
    with open_engine(engine, model) as opened, seconds_bar(time_budget, progress, "tuning") as show:
        opened.measure(replace(start, n_prompt=1, n_gen=0, depth=0, room=start.length))  # loads, and compiles
        search = Search(opened, phases, time_budget, memory, show)
        with save_samples(lambda: search.records) as search.on_record:
            winner = search.find(start, options)
            fresh = search.confirm(winner, start)
    runs, baseline = (_table(fresh, opened, [trial]) for trial in (winner, start))
    before, after = (table["seconds"][table["phase"].isin(phases)].sum(min_count=1) for table in (baseline, runs))
    if math.isnan(after):  # no time was left to measure it again
        runs = _table(search.journal, opened, [winner])
    elif after >= before and search.seconds(start) < math.inf:  # it won by luck, and not for want of memory
        winner, runs, after = start, baseline, before
    chosen = {name: getattr(winner, name) for name in TUNABLE if getattr(winner, name) is not None}
    if winner.backend in ("cpu", "reference"):  # otherwise a `Context` with these settings would use a GPU
        chosen["n_gpu_layers"] = 0
    command = build_server_command(model, engine, winner, search.scores[winner][-1].n_offloaded_layers)
    tried = _table(search.journal, opened, list(search.scores))
    return Tuning(chosen, command, runs, baseline, tried, float(before / after), search.spent, search.finished)


def _space(settings: dict[str, Any], phases: tuple[str, ...]) -> tuple[Trial, list[list[dict[str, Any]]]]:
    """Where to start, and for each setting the changes to try."""
    lists = {name: as_list(name, value) for name, value in settings.items()}
    if several := [name for name, values in lists.items() if len(values) > 1 and name not in TUNABLE]:
        raise InputError(f"tune needs one workload, but {several[0]} has several values")
    for name, values in lists.items():
        lists[name] = [getattr(trial, name) for trial in grid({name: values})]
    work = share_contexts(grid({name: values[0] for name, values in lists.items()}))[0]
    if not any({"prefill": work.n_prompt, "decode": work.n_gen}[phase] for phase in phases):
        raise InputError(f"the goal is {phases[0]}, but the workload has no such tokens")
    cores, n_prompt = default_threads(), work.n_prompt * work.n_prompts * ("prefill" in phases)
    threads = sorted({max(1, cores * eighths // 8) for eighths in (8, 7, 6, 4, 2)}, reverse=True)
    tied = "n_threads" in lists and "n_threads_batch" not in lists  # as in a sweep, and in llama.cpp
    # Sizes that take the whole prompt in one pass are all alike, so only one of them is tried.
    sizes = [512, *(n for n in (256, 128, 64, 32) if n < n_prompt), *(n for n in (1024, 2048) if n < 2 * n_prompt)]
    usual: dict[str, list[Any]] = {"n_ubatch": sizes, "flash_attn": [True, False]}
    usual["n_threads"] = threads if work.n_gen and "decode" in phases else [cores]
    usual |= {"n_threads_batch": threads} if n_prompt and not tied else {}
    lists, default = usual | lists, Trial()
    options = [
        [{name: value} | ({"n_threads_batch": value} if tied and name == "n_threads" else {}) for value in lists[name]]
        for name in TUNABLE
        if name in lists
    ]
    for changes in options:  # start as near to the defaults as the lists allow
        name = next(iter(changes[0]))
        nearest = min(changes, key=lambda change: _distance(change[name], getattr(default, name)))
        work = replace(work, **nearest)
    return work, [changes for changes in options if len(changes) > 1]


def _distance(value: Any, default: Any) -> float:
    return abs(value - default) if isinstance(value, int) and isinstance(default, int) else value != default


@dataclass
class Search:
    engine: Engine
    phases: tuple[str, ...]
    time_budget: float
    memory_budget: float
    report: Callable[[float], object]
    spent: float = 0.0
    finished: bool = True
    journal: Journal = field(default_factory=Journal)
    scores: dict[Trial, list[Sample]] = field(default_factory=dict)
    records: list[Record] = field(default_factory=list)  # of the search and the confirmation
    on_record: Callable[[Record], object] = lambda record: None

    def find(self, start: Trial, options: list[list[dict[str, Any]]]) -> Trial:
        best = start
        self._try(start, best)
        for changes in options:
            for trial in [replace(best, **change) for change in changes]:
                if trial not in self.scores:
                    self._try(trial, best)
                    if self._rank(trial) < self._rank(best) and self.seconds(best) < CLOSE * self.seconds(trial):
                        self._try(best, trial)  # too near to trust one sample of either
                best = min(best, trial, key=self._rank)
        for _ in range(2):
            close = [trial for trial in self.scores if self.seconds(trial) < CLOSE * self.seconds(best)]
            for trial in sorted(close, key=self._rank)[:N_FINALISTS] if len(close) > 1 else []:
                self._try(trial, best)
            best = min(self.scores, key=self._rank)
        if self.seconds(best) == math.inf:
            last = self.scores[best][-1]
            why = last.error or f"the leanest needs {(last.memory_bytes or 0) / 1e6:,.0f} MB"
            raise InputError(f"no setting that was tried runs this workload within the budgets: {why}")
        return best

    def confirm(self, winner: Trial, start: Trial) -> Journal:
        fresh, failed = Journal(), self.scores[start][-1].error
        rivals = [winner] if failed or winner == start else [winner, start]
        for trial in rivals * N_CONFIRMATIONS:
            if self.spent + self._wall(trial) > self.time_budget:
                self.finished = False
            elif not (sample := self._measure(trial, self.time_budget - self.spent)).cut_off:
                self._add_sample(fresh, trial, sample)
        for trial in {winner, start}:  # an empty row, rather than none, for what there was no time for
            if not fresh.get_records(self.engine.provenance, trial):
                fresh.add(self.engine.provenance, trial, Sample(error=failed or "no time was left"))
        return fresh

    def _try(self, trial: Trial, best: Trial) -> None:
        left = self.time_budget - self.spent
        if self.seconds(best) < math.inf:
            left -= min(2 * N_CONFIRMATIONS * self._wall(best), self.time_budget / 3)
            if left < self._wall(best):
                self.finished = False
                return
            if trial not in self.scores:  # it has the same fill to do as the best had at first
                left = min(left, 1.5 * max(sample.wall_seconds for sample in self.scores[best]) + 0.05)
        elif left <= 0:
            self.finished = False
            return
        sample = self._measure(trial, left)
        if not (sample.cut_off and trial in self.scores):
            self.scores.setdefault(trial, []).append(sample)
            self._add_sample(self.journal, trial, sample)

    def _add_sample(self, journal: Journal, trial: Trial, sample: Sample) -> None:
        record = journal.add(self.engine.provenance, trial, sample)
        self.records.append(record)
        self.on_record(record)

    def _measure(self, trial: Trial, time_limit: float) -> Sample:
        began = time.perf_counter()
        sample = self.engine.measure(trial, time_limit)
        self.spent += max(sample.wall_seconds, time.perf_counter() - began)
        self.report(self.spent)
        if self.memory_budget < math.inf and sample.memory_bytes is None and not sample.error:
            raise BackendError(f"{self.engine.provenance['engine']} logs no buffer sizes; tune without memory_budget")
        return sample

    def _wall(self, trial: Trial) -> float:
        return min(sample.wall_seconds for sample in self.scores[trial])

    def seconds(self, trial: Trial) -> float:
        """Infinite if it failed, or needs more memory than the budget."""
        samples = self.scores.get(trial, [])
        if not samples or any(sample.error or (sample.memory_bytes or 0) > self.memory_budget for sample in samples):
            return math.inf
        # Noise only ever adds time, so of two samples the lower is the truer.
        return statistics.median_low(sum(getattr(s, f"{phase}_seconds") for phase in self.phases) for s in samples)

    def _rank(self, trial: Trial) -> tuple[float, float]:
        """Until something fits the memory budget, less memory is better."""
        return self.seconds(trial), self.scores.get(trial, [Sample()])[-1].memory_bytes or math.inf


def _table(journal: Journal, engine: Engine, trials: list[Trial]) -> pd.DataFrame:
    records = (record for trial in trials for record in journal.get_records(engine.provenance, trial))
    return tidy(pd.DataFrame(sample_rows(records)))
