"""Holds a slice's bounds in range, and notices where the model itself rules clamping out.

`table[:n]` has `min(n, 512)` rows. That is right for every `n`, but once it is added to a tensor of
`n` rows, no later operator can tell that the two extents are equal, and kernels are slower for it.
A model that joins them counts on the slice not being clamped. So the lowering starts again, and
this time requires that of the inputs. Other slices stay exact, and cost no further plan.
"""

from __future__ import annotations

from collections.abc import Iterable

from ranvier.formats.onnx.sizes import is_natural
from ranvier.graph import dims
from ranvier.graph.builder import Builder
from ranvier.graph.dims import Atom, Condition, Dim, Expr

# After this many fresh starts, no clamp is expected to take effect.
_MOST_STARTS = 4


class StartAgain(Exception):
    """Some clamps have turned out to be needless."""


class Clamps:
    """One serves all the attempts at lowering a model."""

    def __init__(self) -> None:
        self._starts = 0
        # A clamp is known by its slack: by how much its bound is in range, had no other any effect.
        self._needless: set[Dim] = set()
        # For each clamp of this attempt: what it usually gives, and its slack.
        self._made: dict[Expr, tuple[Dim, Dim]] = {}

    def at_most(self, builder: Builder, dim: Dim, high: Dim) -> Dim:
        return self._held(builder, dim, high - dim, dims.minimum(dim, high))

    def at_least(self, builder: Builder, dim: Dim, low: Dim) -> Dim:
        return self._held(builder, dim, dim - low, dims.maximum(dim, low))

    def _held(self, builder: Builder, usual: Dim, slack: Dim, exact: Dim) -> Dim:
        if is_natural(builder, slack):
            return usual
        is_decided = (slack >= 0) is False or not isinstance(exact, Expr) or exact.atom is None
        # What a branch needs says nothing about the inputs, because it may never run.
        if is_decided or builder.parent or not dims.symbols_of([slack]) <= builder.facts.solvable:
            return exact
        assert isinstance(exact, Expr)
        key = dims.with_atoms(slack, self._usual(builder))
        is_needless = key in self._needless or self._starts >= _MOST_STARTS
        if is_needless and builder.assume(slack >= 0):
            return usual
        self._made[exact] = dims.with_atoms(usual, self._usual(builder)), key
        return exact

    def review(self, builder: Builder, conditions: Iterable[Condition]) -> None:
        """Raise `StartAgain` if an operator needs extents to agree that only clamps keep apart."""
        if not self._made or self._starts >= _MOST_STARTS:
            return
        for left, relation, right in conditions:
            if relation == ">=":
                continue
            usual, resolve = self._usual(builder), builder.facts.resolve
            left, right = resolve(left), resolve(right)
            if dims.with_atoms(left, usual) != dims.with_atoms(right, usual):
                continue
            met = dims.atoms_of([left, right])
            slacks = {
                slack
                for exact, (_, slack) in self._made.items()
                if _atom(resolve(exact)) in met and slack not in self._needless
            }
            if slacks:
                self._needless |= slacks
                self._starts, self._made = self._starts + 1, {}
                raise StartAgain

    def _usual(self, builder: Builder) -> dict[Atom, Dim]:
        resolve = builder.facts.resolve
        return {
            atom: resolve(usual)
            for exact, (usual, _) in self._made.items()
            if (atom := _atom(resolve(exact))) and atom.arguments
        }


def _atom(dim: Dim) -> Atom | None:
    return dim.atom if isinstance(dim, Expr) else None
