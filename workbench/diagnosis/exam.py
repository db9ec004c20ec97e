"""The patient on the table: short timed runs within a budget, and comparisons that noise does not win."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from workbench.bench.engines.base import Engine
from workbench.bench.trial import FLAGS, Sample, Trial
from workbench.diagnosis.findings import Gain
from workbench.diagnosis.log import Log, parse_log
from workbench.diagnosis.system import System
from workbench.instruments.plan import Plan

PHASES = ("prefill", "decode")
REAL_GAIN = 1.2  # anything less is not worth a finding, and hard to tell from a shared machine's noise
ROUNDS = 4
RUNS_IN_BUDGET = 150  # a run is sized to take this small a part of the budget
PATIENCE = 15  # a run that takes this many times longer than a healthy one is cut off


class Run(NamedTuple):
    phase: str
    trial: Trial
    sample: Sample

    @property
    def speed(self) -> float:
        """0 if it failed or was cut off."""
        seconds = self.sample.prefill_seconds + self.sample.decode_seconds
        return (self.trial.n_prompt + self.trial.n_gen) * self.trial.n_parallel / seconds if seconds else 0.0


def single_gain(old: Run | None, new: Run | None) -> Gain | None:
    """From one run of each side, which is proof only of a large gain."""
    if not old or not new or not new.speed or not (old.speed or old.sample.cut_off):
        return None
    # Loading and warming up count in both wall times, so the true gain can only be larger.
    before = old.speed or new.speed * new.sample.wall_seconds / old.sample.wall_seconds
    return Gain(new.phase, before, new.speed, new.speed > 1.5 * before, old.sample.cut_off)


@dataclass
class Exam:
    """A check reads `trial` and `system`, times changes with `compare`, and passes those that cure to `adopt`."""

    engine: Engine
    plan: Plan  # of the settings as they were given
    trial: Trial  # the settings with every cure so far
    system: System  # before the first run
    budget: float
    clock: Callable[[], float] = time.perf_counter
    on_run: Callable[[float], object] = lambda spent: None
    log: Log = field(default_factory=lambda: parse_log(""))
    later: System | None = None  # after the last run
    gpu_trouble: str = ""  # why our engine cannot use a GPU
    others: float = 0.0  # CPUs that other processes keep busy while we sleep
    neighbours: list[str] = field(default_factory=list)
    cures: dict[str, Any] = field(default_factory=dict)
    runs: list[Run] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    short_of_time: bool = False  # a run was refused, or stopped by the budget
    share: float = 1.0  # of the budget, up to which runs may start

    def __post_init__(self) -> None:
        self.began = self.clock()

    @property
    def ours(self) -> bool:
        return bool(self.engine.provenance["engine"] == "workbench")

    @property
    def now(self) -> Plan:
        return replace(self.plan, trial=self.trial)

    @property
    def left(self) -> float:
        return self.began + self.share * self.budget - self.clock()

    @property
    def n_offloaded(self) -> int:
        return self.trial.n_gpu_layers or 0

    @property
    def n_taken(self) -> float:
        """CPUs that our threads need and others use. They must show both while we sleep and while we run."""
        wall = sum(run.sample.wall_seconds for run in self.runs)
        beside_us = sum(run.sample.foreign_cpu_seconds for run in self.runs) / wall if wall else self.others
        taken = self.others - (self.system.n_cpus - self.system.usual_threads) / 2
        return taken if taken >= max(0.5, self.system.usual_threads / 10) and beside_us >= 0.2 else 0.0

    def best_speed(self, phase: str) -> float:
        return max((run.speed for run in self.runs if run.phase == phase), default=0.0)

    def n_tokens(self, phase: str) -> int:
        """A power of two that the fastest run so far would do in a run's time."""
        least, most = (16, 512) if phase == "prefill" else (2, 64)
        wanted = self.best_speed(phase) * self.budget / RUNS_IN_BUDGET / self.trial.n_parallel
        return max(1, min(most, max(least, 1 << max(0, int(wanted).bit_length() - 1)), self.room // 2))

    @property
    def room(self) -> int:
        """The tokens that a sequence can hold, less what keeping a fill takes."""
        each = (self.trial.n_ctx or 0) // self.trial.n_parallel
        return each - 64 if each > 128 else each

    def probe(self, phase: str, n_tokens: int = 0, **changes: Any) -> Trial:
        n_tokens = n_tokens or self.n_tokens(phase)
        n_prompt, n_gen = (n_tokens * (phase == each) for each in PHASES)
        return replace(replace(self.trial, n_prompt=n_prompt, n_gen=n_gen, depth=0, room=self.room), **changes)

    def run(self, phase: str, trial: Trial, limit: float | None = None) -> Run | None:
        """None if the budget has no room for it. Give a `limit` where the runs so far do not foretell its time."""
        walls = [run.sample.wall_seconds for run in self.runs if run.speed]
        filling = trial.length * trial.n_parallel / (self.best_speed("prefill") or float("inf"))
        expected = 0 if limit else filling + min(walls, default=0)
        limit = limit or max(PATIENCE * self.budget / RUNS_IN_BUDGET, 4 * expected)
        if (left := self.left) < max(expected, 1e-3):
            self.short_of_time = True
            return None
        sample = self.engine.measure(trial, min(limit, left))
        self.short_of_time |= sample.cut_off and left < limit
        if sample.cut_off:
            sample = replace(sample, wall_seconds=min(limit, left))
        self.runs.append(Run(phase, trial, sample))
        self.on_run(self.clock() - self.began)
        return self.runs[-1]

    def compare(self, phase: str, changes: Mapping[str, Any], n_tokens: int = 0, **work: Any) -> Gain | None:
        """Run with and without the changes, in turns and afresh. None if they fail, or there is no time."""
        before = self.probe(phase, n_tokens, **work)
        pairs: list[tuple[float, float]] = []
        while len(pairs) < ROUNDS:
            new = self.run(phase, replace(before, **changes))
            old = self.run(phase, before) if new and new.speed else None
            if not new or not old or not old.speed:
                if not pairs and (gain := single_gain(old, new)) and gain.beyond_noise:
                    return gain
                break
            pairs.append((old.speed, new.speed))
            ratios = [after / before for before, after in pairs]
            if min(ratios) > 5 or (len(pairs) > 1 and (min(ratios) > 2 or max(ratios) < 1.05)):
                break
        if not pairs:
            return None
        # Noise only ever slows a run, so the best of each side must agree with the middle of the pairs.
        olds, news = zip(*pairs, strict=True)
        least = min(max(news) / max(olds), statistics.median(ratios))
        needed = REAL_GAIN if len(pairs) > 2 else 3 / len(pairs)
        return Gain(phase, statistics.median(olds), statistics.median(news), beyond_noise=least >= needed)

    def adopt(self, changes: Mapping[str, Any]) -> None:
        """Later checks start from here, so that one fault neither hides another nor takes credit for its cure."""
        self.trial = replace(self.trial, **changes)
        self.cures.update(changes)

    def rows(self) -> list[dict[str, Any]]:
        names = ("n_prompt", "n_gen", "n_parallel", "depth", "depth_fill", *FLAGS)
        return [
            {"phase": run.phase, "tokens_per_second": run.speed or None, "error": run.sample.error}
            | {name: getattr(run.trial, name) for name in names}
            for run in self.runs
        ]
