"""What the doctor found, as text, HTML and JSON."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from html import escape
from typing import Any

from workbench.bench.trial import as_flags
from workbench.formats.header import printable
from workbench.redaction import redact_text

# Every id. A finding whose cure cannot be timed is ranked as if it gained this much; the figure is never shown.
USUAL_GAIN = {
    "out-of-memory": float("inf"), "paging-from-disk": 20, "swapping": 10, "cpu-only-build": 8, "no-gpu-offload": 8,
    "no-simd-build": 4, "partial-offload": 3, "ubatch-too-small": 2.5, "restricted-affinity": 2, "busy-cpu": 1.8,
    "busy-gpu": 1.8, "thread-oversubscription": 1.6, "too-few-threads": 1.5, "throttling": 1.4, "numa": 1.3,
    "flash-attention-off": 1.3, "efficiency-cores": 1.2, "ubatch-not-raised": 1.2, "depth": 1,
}  # fmt: skip


def rate(tokens_per_second: float) -> str:
    return f"{tokens_per_second:,.0f}" if tokens_per_second >= 100 else f"{tokens_per_second:.3g}"


@dataclass(frozen=True)
class Gain:
    """Tokens/s before and after a change, run in turns. If the run before was `cut_off`, it is slower than stated."""

    phase: str
    before: float
    after: float
    beyond_noise: bool
    cut_off: bool = False

    @property
    def speedup(self) -> float:
        return self.after / self.before

    def __str__(self) -> str:
        under, over = ("under ", "over ") if self.cut_off else ("", "")
        remark = "cut off" if self.cut_off else "" if self.beyond_noise else "no clear gain"
        ratio = ", ".join(filter(None, [f"{over}{self.speedup:.2f}×", remark]))
        return f"{self.phase} {under}{rate(self.before)} to {rate(self.after)} tokens/s ({ratio})"


@dataclass(frozen=True)
class Finding:
    id: str
    summary: str
    evidence: Sequence[str]
    fix: str
    settings: Mapping[str, Any] = field(default_factory=dict)  # the part of the fix that `Context` takes
    gains: Sequence[Gain] = ()
    settle: str = ""  # for a finding that is only likely, the run that would prove or refute it

    def __post_init__(self) -> None:
        object.__setattr__(self, "evidence", [redact_text(line) for line in self.evidence])

    @property
    def speedup(self) -> float | None:
        """The speed after the fix over the speed before, in the phase that gains most. None if it was not measured."""
        return max((gain.speedup for gain in self.gains), default=None)

    @property
    def likely(self) -> bool:
        return bool(self.settle)

    def to_dict(self) -> dict[str, Any]:
        gains = [asdict(gain) | {"speedup": gain.speedup} for gain in self.gains]
        return asdict(self) | {"gains": gains, "speedup": self.speedup, "likely": self.likely}

    def rows(self) -> list[tuple[str, str]]:
        parts = {"evidence": self.evidence, "fix": [self.fix], "measured": self.gains, "to be sure": [self.settle]}
        return [
            (label * (number == 0), printable(str(line)))
            for label, lines in parts.items()
            for number, line in enumerate(filter(None, lines))
        ]


@dataclass(frozen=True)
class Speed:
    """A phase's tokens/s once every fix is applied, and the most that the hardware allows."""

    phase: str
    tokens_per_second: float
    ceiling: float | None = None
    limit: str = ""

    def __str__(self) -> str:
        speed = f"{self.phase.capitalize()} runs at {rate(self.tokens_per_second)} tokens/s"
        if not self.ceiling:
            return f"{speed}."
        share = self.tokens_per_second / self.ceiling
        cached = " Part of the model stays in the processor's caches." if share > 1.1 and self.phase == "decode" else ""
        return f"{speed}, {share:.0%} of the roof: {self.limit} allows {rate(self.ceiling)}.{cached}"


def ranked(findings: Iterable[Finding | None]) -> list[Finding]:
    return sorted(filter(None, findings), key=lambda found: -(found.speedup or USUAL_GAIN[found.id]))


@dataclass(frozen=True, repr=False)
class Diagnosis:
    subject: str
    findings: list[Finding]  # the largest gain first
    settings: Mapping[str, Any]  # what to change, all fixes together
    notes: Sequence[str] = ()
    unchecked: Sequence[str] = ()  # what the log does not show, or there was no time for
    speeds: Sequence[Speed] = ()
    runs: Sequence[Mapping[str, Any]] = ()  # every timing, as rows that `wb.plot` takes in a DataFrame

    def __post_init__(self) -> None:
        """People paste a diagnosis in public, and an engine's name and its errors hold paths."""
        runs = [{**run, "error": run["error"] and redact_text(run["error"])} for run in self.runs]
        object.__setattr__(self, "subject", redact_text(self.subject))
        object.__setattr__(self, "notes", [redact_text(note) for note in self.notes])
        object.__setattr__(self, "unchecked", [redact_text(item) for item in self.unchecked])
        object.__setattr__(self, "runs", runs)

    @property
    def ids(self) -> list[str]:
        return [finding.id for finding in self.findings]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"findings": [finding.to_dict() for finding in self.findings]}

    def __repr__(self) -> str:
        blocks = [
            "\n".join([self._title(number), *(f"   {label:<10} {text}" for label, text in finding.rows())])
            for number, finding in enumerate(self.findings)
        ]
        return "\n\n".join(filter(None, [self._headline(), *blocks, "\n".join(self._closing())]))

    def _repr_html_(self) -> str:
        parts, cell = [f"<p><b>{escape(self._headline())}</b></p>"], 'style="text-align:left;vertical-align:top"'
        for number, finding in enumerate(self.findings):
            rows = (f"<tr><th {cell}>{label}</th><td {cell}>{escape(text)}</td></tr>" for label, text in finding.rows())
            parts.append(
                f'<div style="border-left:4px solid {"#E69F00" if finding.likely else "#D55E00"};padding-left:1em">'
                f'<p><b>{escape(self._title(number))}</b></p><table style="margin-left:0;table-layout:auto">'
                f"{''.join(rows)}</table></div>"
            )
        parts.append(f"<p>{'<br>'.join(map(escape, self._closing()))}</p>")
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'

    def _headline(self) -> str:
        count = len(self.findings)
        healthy = "no fault in what could be checked" if self.unchecked else "no fault found"
        return printable(f"{self.subject}: {f'{count} finding' + 's' * (count > 1) if count else healthy}")

    def _title(self, number: int) -> str:
        finding = self.findings[number]
        return printable(f"{number + 1}. {finding.id}{' (likely)' * finding.likely}: {finding.summary}")

    def _closing(self) -> list[str]:
        together = [f"The fixes together: {as_flags(self.settings)}"] if self.settings else []
        unchecked = [f"Not checked: {'; '.join(self.unchecked)}."] if self.unchecked else []
        return [printable(str(line)) for line in (*together, *self.speeds, *self.notes, *unchecked)]
