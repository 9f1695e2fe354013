"""Looks at a graph's requirements together: drops the implied, and finds those that conflict.

Two kinds of conflict are found: bounds on one expression that leave it no value, and conditions
on one symbol, such as two remainders, that no value meets.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ranvier.graph import dims
from ranvier.graph.dims import Condition, Dim, Expr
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

    def restated(self, symbol: Expr) -> list[Requirement]:
        """The requirements as plain bounds, where the expression is a symbol."""
        if len(set(self.reasons.values())) == 1 and self.low == self.high:
            (reason, *_) = self.reasons.values()
            return [reason._replace(condition=Condition(symbol, "==", self.low))]
        bounds = {
            "low": Condition(symbol, ">=", self.low),
            "high": Condition(self.high, ">=", symbol),
        }
        return [reason._replace(condition=bounds[end]) for end, reason in self.reasons.items()]


def distilled(requirements: Sequence[Requirement]) -> tuple[Requirement, ...]:
    """The requirements less the bounds that others imply. Raises if they cannot all be met."""
    intervals: dict[Expr, _Interval] = {}
    kept = []
    for requirement in _highest_bounds(requirements):
        left, relation, right = requirement.condition
        if relation == "is 1 or" or not isinstance(difference := left - right, Expr):
            kept.append(requirement)
            continue
        form, low, high = _simplest(difference, 0, difference.range[1] if relation == ">=" else 0)
        if form not in intervals:
            intervals[form] = _Interval(*form.range)
        intervals[form].narrow(low, high, requirement)

    for form, interval in intervals.items():
        kept += interval.restated(form) if form.name else dict.fromkeys(interval.reasons.values())
    groups: dict[str, list[Requirement]] = {}
    for requirement in kept:
        if len(names := requirement.condition.symbols) == 1:
            groups.setdefault(min(names), []).append(requirement)
    for name, group in groups.items():
        # A size that is read from data may be negative, which the search does not try.
        if len(group) <= _MOST_CONDITIONS and name.isidentifier():
            _search(name, intervals.get(dims.symbol(name), _Interval(0, MAX_EXTENT)), group)
    return tuple(sorted(kept, key=lambda requirement: requirement.origin.position))


def _highest_bounds(requirements: Sequence[Requirement]) -> Iterable[Requirement]:
    """A quick first cut. Each layer of a long chain asks a little more of the same extent."""
    kept: dict[object, tuple[int, Requirement]] = {}
    for requirement in requirements:
        left, relation, right = requirement.condition
        if relation == ">=" and isinstance(left, Expr) and isinstance(right, int):
            form, least = left - left.offset, right - left.offset
            if form not in kept or least > kept[form][0]:
                kept[form] = least, requirement
        else:
            kept[requirement.condition] = 0, requirement
    return (requirement for _, requirement in kept.values())


def _simplest(form: Expr, low: int, high: int) -> tuple[Expr, int, int]:
    """Restate `low <= form <= high` without offsets, common factors or outer divisions."""
    bare, low, high = form - form.offset, low - form.offset, high - form.offset
    assert isinstance(bare, Expr)
    factor = dims.divisor(bare) * (1 if next(iter(bare.terms.values())) > 0 else -1)
    if factor != 1:
        bare = Expr({monomial: c // factor for monomial, c in bare.terms.items()})
        low, high = (low, high) if factor > 0 else (high, low)
        low, high = -(-low // factor), high // factor
    atom = bare.atom
    if atom and atom.function == "floordiv":
        top, bottom = atom.arguments
        if isinstance(top, Expr) and isinstance(bottom, int):
            return _simplest(top, low * bottom, (high + 1) * bottom - 1)
    return bare, low, high


def _search(name: str, bounds: _Interval, group: list[Requirement]) -> None:
    """Look for a value of the symbol that meets every requirement of the group."""
    count, reasons = bounds.high - bounds.low + 1, [*bounds.reasons.values()]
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
    cause = last.demand + "".join(f", while {other}" for other in others)
    return ShapeError(cause, where=last.origin, remedy="no input fits: correct the model")
