"""Finds requirements that can each be met, but not all at once.

Two kinds are found: bounds on one expression that leave it no value, and conditions on one symbol,
such as two remainders, that no value meets.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ranvier.graph import dims
from ranvier.graph.dims import Dim, Expr
from ranvier.graph.errors import ShapeError
from ranvier.graph.facts import Requirement
from ranvier.graph.limits import MAX_EXTENT

# Past these the search is given up, and the conditions are only checked when sizes are known.
_MOST_CANDIDATES = 512
_MOST_CONDITIONS = 32


@dataclass
class _Interval:
    """The values left to an expression, and the requirements that set each end."""

    low: int
    high: int
    reasons: dict[str, Requirement] = field(default_factory=dict)

    def narrow(self, low: int, high: int, requirement: Requirement) -> None:
        if low > self.low:
            self.low, self.reasons["low"] = low, requirement
        if high < self.high:
            self.high, self.reasons["high"] = high, requirement
        if self.low > self.high:
            raise _contradiction(self.reasons.values())


def check_together(requirements: Sequence[Requirement]) -> None:
    intervals: dict[Expr, _Interval] = {}
    intricate: dict[str, list[Requirement]] = {}
    for requirement in requirements:
        left, relation, right = requirement.condition
        form = difference = left - right
        if relation != "is 1 or" and isinstance(difference, Expr):
            form, low, high = _simplest(difference, 0, difference.range[1] * (relation == ">="))
            intervals.setdefault(form, _Interval(*form.range)).narrow(low, high, requirement)
        is_bound = relation != "is 1 or" and isinstance(form, Expr) and form.name
        if not is_bound and len(requirement.condition.symbols) == 1:
            intricate.setdefault(min(requirement.condition.symbols), []).append(requirement)
    for name, group in intricate.items():
        bounds = intervals.get(dims.symbol(name), _Interval(0, MAX_EXTENT))
        if len(group) <= _MOST_CONDITIONS and not name.startswith("size#"):
            _search(name, bounds, group)


def _simplest(form: Expr, low: int, high: int) -> tuple[Expr, int, int]:
    """Restate `low <= form <= high` without offsets, common factors or outer divisions."""
    offset = form.terms.get((), 0)
    terms = {monomial: c for monomial, c in form.terms.items() if monomial}
    factor = math.gcd(*terms.values()) * (1 if next(iter(terms.values())) > 0 else -1)
    low, high = (low - offset, high - offset)[:: 1 if factor > 0 else -1]
    low, high = -(-low // factor), high // factor
    if offset or factor != 1:
        form = Expr({monomial: c // factor for monomial, c in terms.items()})
    if form.atom and form.atom.function == "floordiv":
        top, bottom = form.atom.arguments
        if isinstance(top, Expr) and isinstance(bottom, int):
            return _simplest(top, low * bottom, (high + 1) * bottom - 1)
    return form, low, high


def _search(name: str, bounds: _Interval, group: list[Requirement]) -> None:
    """Look for a value of the symbol that meets every requirement of the group."""
    count, reasons = bounds.high - bounds.low + 1, list(bounds.reasons.values())
    if count > _MOST_CANDIDATES:
        periods = {r: _period(name, r) for r in group}
        group = [requirement for requirement, period in periods.items() if period]
        count, reasons = math.lcm(*filter(None, periods.values())), []
    if count > _MOST_CANDIDATES:
        return
    for value in range(bounds.low, bounds.low + count):
        failed = next((r for r in group if r.condition.given({name: value}) is False), None)
        if failed is None:
            return
        reasons.append(failed)
    raise _contradiction(reasons)


def _period(name: str, requirement: Requirement) -> int | None:
    """How soon the condition repeats as the symbol grows, if it does."""
    left, relation, right = requirement.condition
    difference: Dim = left - right
    if relation == "is 1 or" or not isinstance(difference, Expr):
        return None
    atoms = (atom for monomial in difference.terms for atom in monomial)
    divisors = (atom.arguments[1] for atom in atoms if atom.function == "floordiv")
    period = math.lcm(*(divisor for divisor in divisors if isinstance(divisor, int)))
    later = dims.substitute(difference, {name: dims.symbol(name) + period})
    return period if later == difference else None


def _contradiction(requirements: Iterable[Requirement]) -> ShapeError:
    *others, last = sorted(dict.fromkeys(requirements), key=lambda r: r.origin.position)
    cause = f"{last.because}: it needs {last.condition}"
    cause += "".join(f", while {r.origin} needs {r.condition} ({r.because})" for r in others)
    return ShapeError(cause, where=last.origin, remedy="no input fits: correct the model")
