"""The base of kernel families."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from hashlib import sha256
from typing import Any, ClassVar

from ranvier.backends.llvm.body import Body
from ranvier.backends.llvm.codegen.kernel import Kernel
from ranvier.backends.llvm.codegen.target import Target
from ranvier.graph import dims
from ranvier.graph.dims import Dim, Expr
from ranvier.graph.lazy import cached_property
from ranvier.graph.limits import MAX_TENSOR_BYTES


@dataclass(frozen=True)
class Family:
    """Everything that decides one kernel's code. Equal ones are compiled once.

    The kernel is `function(words, begin, end, share)`. The words are addresses, by slot, and below
    them the values of `symbols`. It does the part `begin:end` of `work`; `begin` is a multiple of
    `granule`. Threads run different parts, each with its own `share` number.
    """

    # How many words the function takes after the first.
    integers: ClassVar[int] = 3

    @property
    def work(self) -> Dim:
        return 1

    @property
    def granule(self) -> int:
        return 1

    @property
    def scratch(self) -> Dim:
        """The bytes of working memory that each thread needs."""
        return 0

    @property
    def callees(self) -> tuple[Family, ...]:
        return ()

    @cached_property
    def _expressions(self) -> list[Expr]:
        return _expressions_in(self)

    @cached_property
    def symbols(self) -> tuple[str, ...]:
        return tuple(sorted(dims.symbols_of(self._expressions)))

    @cached_property
    def name(self) -> str:
        """A name for the linker that has none of the user's text in it."""
        # The code relies on symbols' ranges, which their names do not show.
        spelled = ascii((self, [(dim.key, dim.range) for dim in self._expressions]))
        return f"{type(self).__name__.lower()}_{sha256(spelled.encode()).hexdigest()[:24]}"

    def emit(self, body: Body) -> None:
        raise NotImplementedError

    def generate(self, target: Target) -> str:
        """The kernel's LLVM module."""
        k = Kernel(target, self.name, integers=self.integers)
        self.emit(Body(k, self.symbols, self.work, self.granule))
        return str(k.finish())


def generalised(kernel: Family) -> tuple[Family, dict[str, Dim]]:
    """The kernel with a plain symbol for each of its symbolic sizes, and what those stand for.

    Kernels that differ only in how their sizes come about are then the same kernel. A constant
    factor stays, because it may show that a size is a whole number of vectors.
    """
    symbols: dict[Dim, Expr] = {}

    def general(dim: Expr) -> Dim:
        factor = math.gcd(*dim.terms.values())
        if (rest := dim // factor) not in symbols:
            low = -MAX_TENSOR_BYTES if dims.range_of(rest)[0] < 0 else 0
            symbols[rest] = dims.symbol(f"s{len(symbols):02}", low, MAX_TENSOR_BYTES)
        return symbols[rest] * factor

    return _with_expressions(kernel, general), {str(name): dim for dim, name in symbols.items()}


def _expressions_in(thing: object) -> list[Expr]:
    found: list[Expr] = []

    def note(dim: Expr) -> Dim:
        found.append(dim)
        return dim

    _with_expressions(thing, note)
    return found


def _with_expressions(thing: Any, change: Callable[[Expr], Dim]) -> Any:
    """Nested tuples and dataclasses with each symbolic size changed."""
    if isinstance(thing, Expr):
        return change(thing)
    if not isinstance(thing, tuple) and not hasattr(thing, "__dataclass_fields__"):
        return thing
    old = thing if isinstance(thing, tuple) else [getattr(thing, f.name) for f in fields(thing)]
    # A kernel that another calls has symbols of its own.
    new = [p if isinstance(p, (int, Family)) else _with_expressions(p, change) for p in old]
    if all(map(operator.is_, old, new)):
        return thing
    if isinstance(thing, tuple):
        return getattr(thing, "_make", tuple)(new)
    return replace(thing, **{f.name: part for f, part in zip(fields(thing), new, strict=True)})
