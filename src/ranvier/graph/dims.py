"""Symbolic dimensions: a small integer algebra.

A dimension is an `int` or an `Expr`. An `Expr` is a polynomial over atoms, kept in a canonical
form so that equal dimensions usually compare equal. Arithmetic that yields a constant yields an
`int`. `==` compares forms; `>=` and its kin give a `bool` where ranges decide it, and otherwise a
`Condition` to hand to `Facts.require`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import wraps
from typing import Any, Literal, NamedTuple, TypeAlias

from ranvier.graph.errors import ExpressionError, UndecidedError
from ranvier.graph.lazy import cached_property
from ranvier.graph.limits import MAX_EXPRESSION_DEPTH, MAX_EXPRESSION_TERMS, MAX_EXTENT

Dim: TypeAlias = "int | Expr"
Shape: TypeAlias = "tuple[Dim, ...]"
Function = Literal["symbol", "floordiv", "min", "max", "broadcast"]
Range = tuple[int, int]
_TYPICAL_EXTENT = 64
_MOST_REMEMBERED = 1 << 12
Operation: TypeAlias = "Callable[[Any, Any], Dim]"


def _remembered(operation: Operation) -> Operation:
    """Repeated layers ask for the same few results again and again, and get the same objects.

    An expression goes by its identity, because symbols of one name may differ in their ranges.
    """
    results: dict[Hashable, tuple[Dim, Dim, Dim]] = {}

    @wraps(operation)
    def recall(a: Dim, b: Dim) -> Dim:
        is_a_open, is_b_open = type(a) is Expr, type(b) is Expr
        if not (is_a_open or is_b_open):
            return operation(a, b)
        key = id(a) if is_a_open else (a,), id(b) if is_b_open else (b,)
        if (found := results.get(key)) is None:
            if len(results) >= _MOST_REMEMBERED:
                results.clear()
            # The operands are kept, so that no other object takes their identities.
            found = results[key] = operation(a, b), a, b
        return found[0]

    return recall


class Atom:
    """A symbol, or a function of two dimensions that a polynomial cannot express."""

    def __init__(self, function: Function, arguments: Shape, bounds: Range, name: str = "") -> None:
        self.function, self.arguments, self.range, self.name = function, arguments, bounds, name
        self.symbols: frozenset[str] = symbols_of(arguments) if arguments else frozenset([name])
        self.weight: int = 1 + sum(a.weight for a in arguments if isinstance(a, Expr))
        inner = (atom.depth for a in arguments for monomial in _terms(a) for atom in monomial)
        self.depth: int = max(inner, default=-1) + 1
        if self.depth > MAX_EXPRESSION_DEPTH:
            raise ExpressionError(f"a symbolic size nests more than {MAX_EXPRESSION_DEPTH} deep")
        parts = ",".join(a.key if isinstance(a, Expr) else str(a) for a in arguments)
        self.key: str = f"{function}({parts})" if arguments else repr(name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __str__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        """Kept, because each operator of a chain spells the same nested size for its messages."""
        return _spell_atom(self)


Monomial = tuple[Atom, ...]


class Expr:
    """A dimension that depends on symbols."""

    __slots__ = ("key", "range", "symbols", "terms", "weight")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        # Writing a kernel makes thousands of these, so it is all one pass.
        weight = low = high = 0
        symbols: set[str] = set()
        spelled = []
        for monomial, coefficient in terms.items():
            key, least, most = "", coefficient, coefficient
            for atom in monomial:
                key = f"{key}*{atom.key}" if key else atom.key
                weight += atom.weight
                symbols |= atom.symbols
                first, last = atom.range
                corners = least * first, least * last, most * first, most * last
                least, most = min(corners), max(corners)
            low, high = low + least, high + most
            spelled.append((not monomial, key, monomial, coefficient))
        if weight > MAX_EXPRESSION_TERMS:
            raise ExpressionError(f"a symbolic size has more than {MAX_EXPRESSION_TERMS} terms")
        spelled.sort()
        self.terms = {monomial: coefficient for _, _, monomial, coefficient in spelled}
        self.key: str = "+".join([f"{coefficient}*{key}" for _, key, _, coefficient in spelled])
        self.weight, self.symbols = weight, frozenset(symbols)
        self.range: Range = low, high

    @property
    def atom(self) -> Atom | None:
        """The atom, if the expression is nothing more."""
        if len(self.terms) > 1:
            return None
        ((monomial, coefficient),) = self.terms.items()
        return monomial[0] if coefficient == len(monomial) == 1 else None

    @property
    def offset(self) -> int:
        """The constant term."""
        return self.terms.get((), 0)

    @property
    def name(self) -> str | None:
        """The symbol's name, if the expression is one symbol."""
        atom = self.atom
        return atom.name if atom and atom.function == "symbol" else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    @_remembered
    def __add__(self, other: Dim) -> Dim:
        if not isinstance(other, Expr):
            return self._shifted(int(other))
        terms = dict(self.terms)
        for monomial, coefficient in other.terms.items():
            terms[monomial] = terms.get(monomial, 0) + coefficient
        return _polynomial(terms)

    def _shifted(self, change: int) -> Expr:
        """The commonest sum by far. Only the constant term changes, which always comes last."""
        if not change:
            return self
        result = object.__new__(Expr)
        result.range = self.range[0] + change, self.range[1] + change
        result.terms = self.terms.copy()
        old = result.terms.pop((), 0)
        result.key = self.key.rpartition("+")[0] if old else self.key
        if offset := old + change:
            result.terms[()], result.key = offset, f"{result.key}+{offset}*"
        result.symbols, result.weight = self.symbols, self.weight
        return result

    def _scaled(self, factor: int) -> Expr:
        """The commonest product. The terms keep their order."""
        result = object.__new__(Expr)
        result.terms = {monomial: c * factor for monomial, c in self.terms.items()}
        result.key = "+".join(
            f"{c}*{'*'.join([atom.key for atom in m])}" for m, c in result.terms.items()
        )
        ends = self.range[0] * factor, self.range[1] * factor
        result.range = ends if factor > 0 else ends[::-1]
        result.symbols, result.weight = self.symbols, self.weight
        return result

    @_remembered
    def __mul__(self, other: Dim) -> Dim:
        if other == 1:
            return self
        if isinstance(other, int) and other:
            return self._scaled(other)
        if len(self.terms) * len(_terms(other)) > MAX_EXPRESSION_TERMS:
            raise ExpressionError(f"a symbolic size has more than {MAX_EXPRESSION_TERMS} terms")
        terms: dict[Monomial, int] = {}
        for left, a in self.terms.items():
            for right, b in _terms(other).items():
                monomial = tuple(sorted(left + right, key=lambda atom: atom.key))
                terms[monomial] = terms.get(monomial, 0) + a * b
        return _polynomial(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other if isinstance(other, Expr) else self._shifted(-int(other))

    def __rsub__(self, other: int) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return floor_divide(self, other)

    def __rfloordiv__(self, other: int) -> Dim:
        return floor_divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: int) -> Dim:
        return other - other // self * self

    def __ge__(self, other: Dim) -> bool | Condition:
        return at_least(self, other)

    def __gt__(self, other: Dim) -> bool | Condition:
        return at_least(self, other + 1)

    def __le__(self, other: Dim) -> bool | Condition:
        return at_least(other, self)

    def __lt__(self, other: Dim) -> bool | Condition:
        return at_least(other, self + 1)

    def __repr__(self) -> str:
        return _spell(self)


class Condition(NamedTuple):
    """A relation between dimensions that only their values can decide."""

    left: Dim
    relation: Literal[">=", "==", "is 1 or"]
    right: Dim

    @property
    def symbols(self) -> frozenset[str]:
        return symbols_of((self.left, self.right))

    def given(self, sizes: Mapping[str, Dim]) -> bool | Condition:
        """What remains of the condition once these symbols are known."""
        decide = _RELATIONS[self.relation]
        return decide(substitute(self.left, sizes), substitute(self.right, sizes))

    def __bool__(self) -> bool:
        raise UndecidedError(f"whether {self} must be known before the model runs")

    def __str__(self) -> str:
        return f"{self.left} {self.relation} {self.right}"


def symbol(name: str, low: int = 0, high: int = MAX_EXTENT) -> Expr:
    """A named unknown. Its name is its identity."""
    return Expr({(Atom("symbol", (), (low, high), name),): 1})


def symbols_of(dims: Iterable[Dim]) -> frozenset[str]:
    sets = [dim.symbols for dim in dims if isinstance(dim, Expr)]
    return sets[0] if len(sets) == 1 else frozenset().union(*sets)


def range_of(dim: Dim) -> Range:
    """Inclusive bounds on the dimension's value."""
    return dim.range if isinstance(dim, Expr) else (dim, dim)


def product(dims: Iterable[Dim]) -> Dim:
    """Numbers are multiplied apart, which spares an expression for each."""
    number = 1
    symbolic: Dim = 1
    for dim in dims:
        if isinstance(dim, Expr):
            symbolic = symbolic * dim if number else 0
        else:
            number *= dim
    return symbolic * number


def static_shape(shape: Iterable[Dim]) -> tuple[int, ...] | None:
    """The extents as integers, or None if any is symbolic."""
    dims = tuple(shape)
    known = tuple(dim for dim in dims if not isinstance(dim, Expr))
    return known if len(known) == len(dims) else None


def at_least(a: Dim, b: Dim) -> bool | Condition:
    # Most comparisons are with a number, which need not be subtracted.
    difference, least = (a - b, 0) if isinstance(b, Expr) else (a, b)
    if not isinstance(difference, Expr):
        return bool(difference >= least)
    low, high = difference.range
    if low < least <= high:
        low, high = _range_with_remainders(difference)
    return True if low >= least else False if high < least else Condition(a, ">=", b)


def equals(a: Dim, b: Dim) -> bool | Condition:
    if a == b:
        return True
    difference = a - b
    if not isinstance(difference, Expr):
        return bool(difference == 0)
    low, high = difference.range
    step = math.gcd(*(c for monomial, c in difference.terms.items() if monomial))
    if low > 0 or high < 0 or difference.offset % step:
        return False
    return Condition(a, "==", b)


def one_or_equals(a: Dim, b: Dim) -> bool | Condition:
    """Whether `a` broadcasts to `b`."""
    if a in (1, b):
        return True
    is_one, same = equals(a, 1), equals(a, b)
    if is_one is True or same is True:
        return True
    return same if is_one is False else is_one if same is False else Condition(a, "is 1 or", b)


@_remembered
def floor_divide(a: Dim, b: Dim) -> Dim:
    """`a // b`. Division by zero gives zero, as it does in generated code."""
    if isinstance(b, Expr):
        exact = _exact_quotient(a, b)
        if exact is not None:
            return exact
        low, high = range_of(a)
        reach = max(-low, high)
        return _apply("floordiv", a, b, (0 if low >= 0 and b.range[0] >= 0 else -reach, reach))
    if b in (0, 1):
        return a if b else 0
    if not isinstance(a, Expr):
        return a // b
    if b < 0:
        return floor_divide(-a, -b)
    whole = _polynomial({m: c // b for m, c in a.terms.items() if c % b == 0 or not m})
    rest = a - whole * b
    if not isinstance(rest, Expr):
        return whole
    common = math.gcd(b, *(c for monomial, c in rest.terms.items() if monomial))
    rest, b = _polynomial({m: c // common for m, c in rest.terms.items()}), b // common
    offset = _terms(rest).get((), 0)
    inner = rest - offset
    if isinstance(inner, Expr) and inner.atom and inner.atom.function == "floordiv":
        top, bottom = inner.atom.arguments
        if isinstance(bottom, int):
            return whole + floor_divide(top + offset * bottom, bottom * b)
    low, high = range_of(rest)
    return whole + _apply("floordiv", rest, b, (low // b, high // b))


def ceil_divide(a: Dim, b: Dim) -> Dim:
    """`a / b` rounded up, for a positive `b`."""
    return floor_divide(a + b - 1, b)


@_remembered
def minimum(a: Dim, b: Dim) -> Dim:
    if at_least(a, b) is True or _wraps(b, "min", a):
        return b
    if at_least(b, a) is True or _wraps(a, "min", b):
        return a
    (a_low, a_high), (b_low, b_high) = range_of(a), range_of(b)
    return _apply("min", *_ordered(a, b), (min(a_low, b_low), min(a_high, b_high)))


@_remembered
def maximum(a: Dim, b: Dim) -> Dim:
    if at_least(a, b) is True or _wraps(a, "max", b):
        return a
    if at_least(b, a) is True or _wraps(b, "max", a):
        return b
    (a_low, a_high), (b_low, b_high) = range_of(a), range_of(b)
    return _apply("max", *_ordered(a, b), (max(a_low, b_low), max(a_high, b_high)))


def broadcast(a: Dim, b: Dim) -> Dim:
    """The extent that `a` and `b` broadcast to, given that they do."""
    if a == b or b == 1 or _wraps(a, "broadcast", b):
        return a
    if a == 1 or _wraps(b, "broadcast", a):
        return b
    if not isinstance(a, Expr) or not isinstance(b, Expr):
        return b if isinstance(a, Expr) else a
    a_stays, b_stays = equals(a, 1) is False, equals(b, 1) is False
    if a_stays != b_stays:
        return a if a_stays else b
    bounds = min(a.range[0], b.range[0]), max(a.range[1], b.range[1])
    return _apply("broadcast", *_ordered(a, b), bounds)


_RELATIONS = {">=": at_least, "==": equals, "is 1 or": one_or_equals}
_FUNCTIONS: dict[Function, Callable[[Dim, Dim], Dim]] = {
    "floordiv": floor_divide,
    "min": minimum,
    "max": maximum,
    "broadcast": broadcast,
}


def substitute(dim: Dim, sizes: Mapping[str, Dim]) -> Dim:
    """The dimension with these symbols replaced."""
    if not isinstance(dim, Expr) or sizes.keys().isdisjoint(dim.symbols):
        return dim
    return _substituted(dim, sizes, {})


def atoms_of(dims: Iterable[Dim]) -> set[Atom]:
    """Every atom in these dimensions, however deep."""
    found: set[Atom] = set()
    pending = list(dims)
    while pending:
        new = {atom for monomial in _terms(pending.pop()) for atom in monomial} - found
        found |= new
        pending += (argument for atom in new for argument in atom.arguments)
    return found


def with_atoms(dim: Dim, values: Mapping[Atom, Dim]) -> Dim:
    """The dimension with these atoms, none of them a symbol, replaced."""
    if not isinstance(dim, Expr) or not values:
        return dim
    unchanged = {a.name: Expr({(a,): 1}) for a in atoms_of([dim]) if not a.arguments}
    return _substituted(dim, unchanged, dict(values))


def evaluate(shape: Iterable[Dim], sizes: Mapping[str, int]) -> tuple[int, ...] | None:
    """The concrete shape, or None while a symbol in it is unbound."""
    extents = []
    for dim in shape:
        if isinstance(dim, Expr):
            dim = _substituted(dim, sizes, {})
            if isinstance(dim, Expr):
                return None
        extents.append(dim)
    return tuple(extents)


def divisor(dim: Dim) -> int:
    """A number that divides the dimension, whatever its symbols are. Zero for zero."""
    return math.gcd(*_terms(dim).values())


def typical(dim: Dim) -> int:
    """A guess at the dimension's value, for estimates of cost."""
    if not isinstance(dim, Expr):
        return dim
    guess = substitute(dim, dict.fromkeys(dim.symbols, _TYPICAL_EXTENT))
    assert isinstance(guess, int)
    return max(guess, 1)


def _substituted(dim: Dim, sizes: Mapping[str, Dim], done: dict[Atom, Dim]) -> Dim:
    """`done` has the atoms met so far: a nested size may hold the same one thousands of times."""
    total: Dim = 0
    for monomial, coefficient in _terms(dim).items():
        term: Dim = coefficient
        for atom in monomial:
            if atom.function == "symbol" and atom.name in sizes:
                term *= sizes[atom.name]
            elif sizes.keys().isdisjoint(atom.symbols):
                term *= Expr({(atom,): 1})
            else:
                if atom not in done:
                    a, b = (_substituted(argument, sizes, done) for argument in atom.arguments)
                    done[atom] = _FUNCTIONS[atom.function](a, b)
                term *= done[atom]
        total += term
    return total


def _terms(dim: Dim) -> dict[Monomial, int]:
    return dim.terms if isinstance(dim, Expr) else {(): int(dim)}


def _polynomial(terms: dict[Monomial, int]) -> Dim:
    if not all(terms.values()):
        terms = {monomial: c for monomial, c in terms.items() if c}
    return Expr(terms) if any(terms) else terms.get((), 0)


def _apply(function: Function, a: Dim, b: Dim, bounds: Range) -> Dim:
    return bounds[0] if bounds[0] == bounds[1] else Expr({(Atom(function, (a, b), bounds),): 1})


def _ordered(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    return (b, a) if not isinstance(a, Expr) or (isinstance(b, Expr) and b.key < a.key) else (a, b)


def _wraps(outer: Dim, function: Function, inner: Dim) -> bool:
    atom = outer.atom if isinstance(outer, Expr) else None
    return atom is not None and atom.function == function and inner in atom.arguments


def _exact_quotient(a: Dim, b: Expr) -> Dim | None:
    """Long division, which is what inferring a reshape's -1 needs."""

    def leading(dim: Dim) -> tuple[Monomial, int]:
        return max(_terms(dim).items(), key=lambda t: (len(t[0]), [atom.key for atom in t[0]]))

    divisor, scale = leading(b)
    quotient: Dim = 0
    while a != 0:
        monomial, coefficient = leading(a)
        factors = list(monomial)
        for atom in divisor:
            if atom not in factors:
                return None
            factors.remove(atom)
        if coefficient % scale:
            return None
        term = _polynomial({tuple(factors): coefficient // scale})
        quotient, a = quotient + term, a - term * b
    return quotient


def _range_with_remainders(dim: Expr) -> Range:
    """A range that sees `2 * (x // 2) - x` is small, by writing a quotient as `(x - r) / d`."""
    if len(dim.terms) - (() in dim.terms) < 2:
        return dim.range
    quotients = [
        (Expr({m: c}), c, m[0].arguments[0], bottom)
        for m, c in dim.terms.items()
        if len(m) == 1 and m[0].function == "floordiv"
        if isinstance(bottom := m[0].arguments[1], int)
    ]
    if not quotients:
        return dim.range
    scale = math.lcm(*(bottom for *_, bottom in quotients))
    scaled, low, high = dim * scale, 0, 0
    for term, coefficient, top, bottom in quotients:
        factor = coefficient * scale // bottom
        scaled = scaled - term * scale + top * factor
        remainder = -factor * (bottom - 1)
        low, high = low + min(remainder, 0), high + max(remainder, 0)
    least, most = range_of(scaled)
    return max(-(-(least + low) // scale), dim.range[0]), min((most + high) // scale, dim.range[1])


def _spell(dim: Expr) -> str:
    """The dimension as people write it, in Python's syntax."""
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


def _spell_atom(atom: Atom) -> str:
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
