"""Writes symbolic dimensions as people write them, in Python's syntax."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ranvier.graph.dims import Atom, Dim, Expr


def spell(dim: Expr) -> str:
    text = ""
    for monomial, coefficient in dim.terms.items():
        is_quotient = len(monomial) == 1 and monomial[0].function == "floordiv"
        if is_quotient and (shorter := _as_one_division(dim, monomial[0], coefficient)):
            return shorter
        is_alone = coefficient == len(monomial) == 1
        factors = [str(abs(coefficient))] if abs(coefficient) != 1 or not monomial else []
        for atom in monomial:
            is_bare = is_alone or atom.function != "floordiv"
            factors.append(str(atom) if is_bare else f"({atom})")
        text += (" - " if coefficient < 0 else " + ") + " * ".join(factors)
    return text[3:] if text.startswith(" + ") else "-" + text[3:]


def spell_atom(atom: Atom) -> str:
    if atom.function == "symbol":
        return atom.name
    a, b = atom.arguments
    if atom.function == "floordiv":
        return f"{_bracketed(a)} // {_bracketed(b)}"
    return f"{atom.function}({a}, {b})"


def _as_one_division(dim: Expr, quotient: Atom, coefficient: int) -> str | None:
    """The whole dimension as a quotient or as a remainder, if it is one."""
    top, bottom = quotient.arguments
    if coefficient == 1 and len(dim.terms) == 2 and dim.offset < 0:
        # Division keeps its offset outside, but people read it more easily inside.
        return f"{_bracketed(top + dim.offset * bottom)} // {_bracketed(bottom)}"
    if coefficient < -1:
        rest = dim - coefficient * (top // bottom)
        if rest % -coefficient == dim:
            return f"{_bracketed(rest)} % {-coefficient}"
    return None


def _bracketed(dim: Dim) -> str:
    is_plain = isinstance(dim, int) or (dim.atom and dim.atom.function != "floordiv")
    return str(dim) if is_plain else f"({dim})"
