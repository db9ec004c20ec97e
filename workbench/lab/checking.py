"""`wb.check_attention`: run a function against attention's definition in float64."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from html import escape
from numbers import Real
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike, NDArray

from workbench.backends.samples import plain_attention
from workbench.errors import InputError
from workbench.lab.cases import CASES, Attention, Case, Place

if TYPE_CHECKING:
    from workbench.bench.plot import Plot

TOLERANCES = {"float32": 1e-3, "float16": 3e-3}  # of the largest output; either allows softmax weights in float16


@dataclass(frozen=True)
class Outcome:
    case: Case
    problem: str = ""
    errors: NDArray[np.float64] | None = field(default=None, repr=False)  # in the output's shape; NaN counts as inf
    exception: Exception | None = field(default=None, repr=False)

    def __str__(self) -> str:
        return f"{self.case}: {self.problem or 'passed'}"


@dataclass(frozen=True, repr=False)
class AttentionCheck:
    outcomes: list[Outcome]  # smallest case first
    smallest_failure: Outcome | None  # the first failure, shrunk for as long as it still fails
    tolerance: float

    @property
    def failures(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.problem]

    @property
    def passed(self) -> bool:
        return not self.failures

    def plot(self) -> "Plot":
        """Where the error lies, in the first case with wrong numbers, or else in the one with the largest error."""
        from workbench.lab.pictures import error_map

        if not (drawn := [(each.case, each.errors) for each in self.outcomes if each.errors is not None]):
            raise InputError(f"no case gave an output to draw; {self.smallest_failure}")
        return error_map(*max(drawn, key=lambda each: min(each[1].max(), 1.001 * self.tolerance)), self.tolerance)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        if self.passed:
            return f"passed all {len(self.outcomes)} cases"
        return f"failed {len(self.failures)} of {len(self.outcomes)} cases; the smallest is {self.smallest_failure}"

    def _repr_html_(self) -> str:
        from workbench.lab.pictures import as_image

        verdict = f"<p><b>{'✓' if self.passed else '✗'}</b> {escape(repr(self))}</p>"
        if self.passed:
            return verdict
        picture = as_image(self.plot()) if any(each.errors is not None for each in self.failures) else ""
        items = "".join(f"<li>{escape(str(failure))}</li>" for failure in self.failures)
        return f"{verdict}{picture}<details><summary>Every failure</summary><ul>{items}</ul></details>"


def check_attention(
    function: Attention,
    device: str = "cpu",
    *,
    dtype: DTypeLike | None = None,
    tolerance: float | None = None,
    only: Callable[[Case], bool] = lambda case: True,
) -> AttentionCheck:
    """Check a function that has `wb.flash_attention`'s signature.

    It is given float32 NumPy arrays, or with `device="cuda"` float16 CuPy arrays, unless `dtype` says otherwise.
    `only` picks the cases that it is meant to handle, as in `only=lambda case: case.dim == 64`.
    """
    if not callable(function):
        raise InputError(f"check_attention needs a function such as wb.flash_attention, not {function!r:.40}")
    if not callable(only) or not (cases := sorted(filter(only, CASES), key=lambda case: case.n_scores)):
        raise InputError("`only` must be a function that leaves some case, such as lambda case: case.dim == 64")
    place = Place(device, dtype)
    tolerance = TOLERANCES[place.dtype] if tolerance is None else tolerance
    if not (isinstance(tolerance, Real) and 0 < tolerance < 1):
        raise InputError(f"tolerance must be between 0 and 1, not {tolerance!r:.40}")
    run = partial(_run, function, place, tolerance)
    outcomes = list(map(run, cases))
    first = next((outcome for outcome in outcomes if outcome.problem), None)
    return AttentionCheck(outcomes, first and _shrunk(first, run, only), tolerance)


def _run(function: Attention, place: Place, tolerance: float, case: Case) -> Outcome:
    q, k, v = arrays = case.arrays(place.dtype)
    try:
        given = list(map(place.put, arrays))
        with np.errstate(all="ignore"):  # a NaN is reported below, with its place
            returned = function(*given, **case.options)
        place.wait()
        if not hasattr(returned, "shape"):
            return Outcome(case, f"it returned {type(returned).__name__}, not an array")
        found = place.get(returned).astype(np.float64)
        if not all(map(np.array_equal, arrays, map(place.get, given))):
            return Outcome(case, "it changed q, k or v")
    except Exception as error:  # whatever the function raises is a finding
        return Outcome(case, f"it raised {type(error).__name__}: {' '.join(str(error).split())[:300]}", None, error)
    if found.shape != q.shape:
        return Outcome(case, f"the output's shape is {found.shape}, not {q.shape}")
    expected = plain_attention(q, k, v, case.causal, case.dim**-0.5 if case.scale is None else case.scale, case.window)
    errors = np.where(np.isfinite(found), np.abs(found - expected), np.inf) / np.abs(expected).max()
    worst = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
    problem = f"output{list(worst)} is {found[worst]:.4g}, not {expected[worst]:.4g}"
    return Outcome(case, problem if errors[worst] > tolerance else "", errors)


def _shrunk(failure: Outcome, run: Callable[[Case], Outcome], only: Callable[[Case], bool]) -> Outcome:
    while True:
        case = failure.case
        q_len, k_len, group = case.q_len, case.k_len, case.heads // case.kv_heads
        smaller = [
            replace(case, batch=case.batch - 1),
            replace(case, heads=case.heads - group, kv_heads=case.kv_heads - 1),
            replace(case, heads=case.heads - case.kv_heads),
        ]
        for cut in (k_len // 2, k_len // 16, 1):
            smaller += [replace(case, q_len=q_len - a, k_len=k_len - b) for a, b in ((cut, cut), (cut, 0), (0, cut))]
        valid = [each for each in smaller if each != case and min(each.q_len, each.n_scores) > 0 and only(each)]
        same_kind = (
            each for each in map(run, valid) if each.problem and (each.errors is None) == (failure.errors is None)
        )
        if not (next_failure := next(same_kind, None)):
            return failure
        failure = next_failure
