"""Which inputs one plan serves, and the ways to plan for given inputs."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ranvier.graph import dims
from ranvier.graph.dims import Dim, Expr, Shape
from ranvier.graph.errors import ShapeError
from ranvier.graph.facts import Requirement
from ranvier.graph.source import Argument, Port
from ranvier.graph.types import Array, show_shape
from ranvier.runtime import memory

Arguments: TypeAlias = "tuple[Argument | None, ...]"
Arrays: TypeAlias = "Sequence[Array | None]"


class Variant(NamedTuple):
    """One way to lower a model. With `per_item`, it is run on each item of a batch alone."""

    arguments: Arguments
    per_item: bool = False

    @property
    def key(self) -> tuple[object, ...]:
        def extent(dim: Dim) -> object:
            return (dim.key, dim.range) if isinstance(dim, Expr) else dim

        arguments = (
            None if a is None else (tuple(map(extent, a.shape)), contents(a.value))
            for a in self.arguments
        )
        return self.per_item, *arguments


class Admission(NamedTuple):
    """What a graph assumes about its inputs: `shapes` are the arguments' once they are solved."""

    variant: Variant
    shapes: tuple[Shape, ...]
    requirements: tuple[Requirement, ...]

    def check(self, arrays: Arrays, sizes: dict[str, int]) -> None:
        """Raise a ShapeError unless these inputs, which match the variant, are admitted."""
        for requirement in self.requirements:
            requirement.check(sizes)
        for array, given, shape in zip(arrays, self.variant.arguments, self.shapes, strict=False):
            is_solved = given is not None and given.shape != shape
            if array is not None and is_solved and dims.evaluate(shape, sizes) != array.shape:
                raise ShapeError(f"the model needs {show_shape(shape)}, not {list(array.shape)}")


class DeclaredInputs:
    """Admits arrays to the plan for the declared shapes, as `patterns` and `check` would.

    A decoder has new shapes at every step, for dozens of inputs that are declared alike. So each
    kind of input is looked at once.
    """

    def __init__(self, ports: Sequence[Port], admission: Admission) -> None:
        pairs = [
            (port.shape or (), shape) for port, shape in zip(ports, admission.shapes, strict=False)
        ]
        numbers = {pair: number for number, pair in enumerate(dict.fromkeys(pairs))}
        self._kinds, self._kind_of = list(numbers), [numbers[pair] for pair in pairs]
        self._requirements = admission.requirements

    def sizes(self, shapes: Sequence[tuple[int, ...] | None]) -> dict[str, int] | None:
        """The symbols' values, if that plan takes these shapes."""
        found = dict.fromkeys(zip(self._kind_of, shapes, strict=True))
        sizes: dict[str, int] = {}
        for kind, shape in found:
            pairs = zip(self._kinds[kind][0], shape or (), strict=False)
            if shape is None or not all(_fits(dim, extent, sizes) for dim, extent in pairs):
                return None
        if any(dims.evaluate(self._kinds[kind][1], sizes) != shape for kind, shape in found):
            return None
        is_broken = any(r.condition.given(sizes) is False for r in self._requirements)
        return None if is_broken else sizes


def patterns(
    ports: Sequence[Port], arrays: Arrays, valued: Collection[int]
) -> Iterator[tuple[Arguments, dict[str, int]]]:
    """Arguments that fit the arrays, with their symbols' values, the most general first.

    They follow from the arrays alone, so what ran before has no say in which plan serves these.
    """
    general, sizes = _generalised(ports, arrays, valued)
    yield general, sizes
    # A model may squeeze an extent of 1, or branch on it.
    for settled in ({name for name, extent in sizes.items() if extent == 1}, set(sizes)):
        known = {name: sizes[name] for name in settled}
        fixed = tuple(
            a and a._replace(shape=tuple(dims.substitute(dim, known) for dim in a.shape))
            for a in general
        )
        yield fixed, {name: extent for name, extent in sizes.items() if name not in settled}


def _generalised(
    ports: Sequence[Port], arrays: Arrays, valued: Collection[int]
) -> tuple[Arguments, dict[str, int]]:
    """The declared shapes, with a new symbol for each extent that the arrays do not fit."""
    sizes: dict[str, int] = {}
    # Inputs that are resized in step, as by a batch, share one symbol.
    symbols: dict[tuple[int, Dim | None, int], Expr] = {}
    arguments: list[Argument | None] = []
    for position, (port, array) in enumerate(zip(ports, arrays, strict=True)):
        if array is None or position in valued:
            arguments.append(None if array is None else Argument(array.shape, memory.copy(array)))
            continue
        shape: list[Dim] = []
        for axis, extent in enumerate(array.shape):
            dim = None if port.shape is None else port.shape[axis]
            if dim is None or not _fits(dim, extent, sizes):
                dim = symbols.setdefault((axis, dim, extent), axis_symbol(position, axis))
                dim = dim if _fits(dim, extent, sizes) else extent
            shape.append(dim)
        arguments.append(Argument(tuple(shape)))
    return tuple(arguments), sizes


def axis_symbol(position: int, axis: int) -> Expr:
    return dims.symbol(f"input{position}_axis{axis}")


def contents(array: Array | None) -> bytes | None:
    return None if array is None else np.asarray(array, memory.native(array.dtype)).tobytes()


def _fits(dim: Dim, extent: int, sizes: dict[str, int]) -> bool:
    if not isinstance(dim, Expr):
        return dim == extent
    low, high = dim.range
    name = dim.name
    return name is not None and low <= extent <= high and sizes.setdefault(name, extent) == extent
