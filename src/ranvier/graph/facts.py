"""What shape rules have demanded of the symbols so far."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from ranvier.graph import dims
from ranvier.graph.dims import Condition, Dim, Expr, Shape
from ranvier.graph.errors import ShapeError
from ranvier.graph.origin import NO_ORIGIN, Origin
from ranvier.graph.types import show_shape


class Requirement(NamedTuple):
    """A condition that must hold at run time, and the operator that needs it."""

    condition: Condition
    because: str
    origin: Origin

    @property
    def demand(self) -> str:
        return f"{self.because}: it needs {self.condition}"

    def __str__(self) -> str:
        return f"{self.origin} needs {self.condition} ({self.because})"

    def check(self, sizes: Mapping[str, int]) -> None:
        if self.condition.given(sizes) is False:
            raise self.violation(sizes)

    def violation(self, sizes: Mapping[str, int]) -> ShapeError:
        names = sorted(self.condition.symbols & sizes.keys())
        if not names:
            return ShapeError(self.because, where=self.origin)
        found = " and ".join(f"{name} is {sizes[name]}" for name in names)
        return ShapeError(f"{self.demand}, but {found}", where=self.origin)


class Facts:
    """Collects requirements, notices those that contradict, and learns which symbols are equal.

    Only `solvable` symbols, those of the model's inputs, are replaced by what they must equal. A
    size that comes from data has to be checked when it appears, so it stays a symbol.
    """

    def __init__(self) -> None:
        self.origin = NO_ORIGIN
        self.requirements: dict[Condition, Requirement] = {}
        self.solvable: set[str] = set()
        self.solved: dict[str, Dim] = {}
        self._solved_by: dict[str, Requirement] = {}
        # For each symbol that is still free: its open requirements, and the symbols that equal it.
        self._about: dict[str, list[Requirement]] = {}
        self._twins: dict[str, list[str]] = {}

    def resolve(self, dim: Dim) -> Dim:
        return dims.substitute(dim, self.solved)

    def require(self, *conditions: bool | Condition, because: str) -> None:
        for condition in conditions:
            if not isinstance(condition, Condition):
                if not condition:
                    raise ShapeError(because, where=self.origin)
            elif condition not in self.requirements:
                self._record(Requirement(condition, because, self.origin))

    def equal(self, a: Dim, b: Dim, *, because: str) -> Dim:
        """Require `a == b`, and return the better known of the two."""
        if a == b:
            return a
        same = dims.equals(a, b)
        if same is False:
            self._contradict(f"{because}: {a} is not {b}", self._solvers_of(a, b))
        self.require(same, because=because)
        return self.resolve(b if isinstance(a, Expr) and not isinstance(b, Expr) else a)

    def same_shape(self, a: Shape, b: Shape, *, because: str) -> Shape:
        if a == b:
            return a
        because = f"{because} ({show_shape(a)} and {show_shape(b)})"
        self.require(len(a) == len(b), because=because)
        return tuple(self.equal(x, y, because=because) for x, y in zip(a, b, strict=True))

    def broadcast(self, *shapes: Shape) -> Shape:
        """The shape that these broadcast to, by NumPy's rule."""
        rank = max(map(len, shapes))
        result: list[Dim] = [1] * rank
        for shape in shapes:
            for axis, dim in enumerate(shape, rank - len(shape)):
                if result[axis] == 1:
                    result[axis] = dim
                elif dim != 1 and dim != result[axis]:
                    joined = dims.broadcast(result[axis], dim)
                    fits = dims.one_or_equals(result[axis], joined), dims.one_or_equals(dim, joined)
                    if any(fit is not True for fit in fits):
                        listed = " and ".join(map(show_shape, shapes))
                        self.require(*fits, because=f"shapes {listed} must broadcast")
                    result[axis] = joined
        return tuple(result)

    def _record(self, requirement: Requirement) -> None:
        condition = requirement.condition
        symbols = condition.symbols
        # A bound that no solved symbol bears on is as open as when it was made.
        if condition.relation == ">=" and symbols and self.solved.keys().isdisjoint(symbols):
            self._keep(requirement, symbols)
            return
        remaining = condition.given(self.solved)
        if remaining is False:
            causes = [self._solved_by[name] for name in sorted(symbols & self.solved.keys())]
            self._contradict(requirement.demand, causes)
        if not isinstance(remaining, Condition):
            return
        self._keep(requirement, remaining.symbols)
        if remaining.relation == "==" and remaining.symbols <= self.solvable:
            self._solve(remaining.left - remaining.right, requirement)

    def _keep(self, requirement: Requirement, symbols: frozenset[str]) -> None:
        self.requirements[requirement.condition] = requirement
        for name in symbols:
            self._about.setdefault(name, []).append(requirement)

    def _solve(self, zero: Dim, requirement: Requirement) -> None:
        """Learn from `zero == 0` that a symbol is a constant, or is another symbol."""
        assert isinstance(zero, Expr)
        terms = [(Expr({m: 1}), c) for m, c in zero.terms.items() if m]
        offset = zero.offset
        match terms:
            case [(unknown, scale)] if unknown.name:
                self._learn(unknown.name, -offset // scale, requirement)
            case [(kept, a), (unknown, b)] if kept.name and unknown.name and a == -b and not offset:
                self._learn(unknown.name, kept, requirement)

    def _learn(self, name: str, value: Dim, requirement: Requirement) -> None:
        names = [name, *self._twins.pop(name, ())]
        self.solved.update(dict.fromkeys(names, value))
        self._solved_by[name] = requirement
        still_open = []
        for other in self._about.pop(name):
            remaining = other.condition.given(self.solved)
            if remaining is False:
                self._contradict(requirement.demand, [other])
            if remaining is not True:
                still_open.append(other)
        for heir in dims.symbols_of([value]):
            self._about[heir] += still_open
            self._twins.setdefault(heir, []).extend(names)

    def _solvers_of(self, *values: Dim) -> list[Requirement]:
        """The requirements that may have fixed these constants."""
        return [self._solved_by[name] for name, dim in self.solved.items() if dim in values]

    def _contradict(self, cause: str, others: list[Requirement]) -> None:
        cause += "".join(f", while {other}" for other in others)
        raise ShapeError(cause, where=self.origin)
