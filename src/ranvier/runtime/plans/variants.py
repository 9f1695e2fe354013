"""Which inputs one plan serves, and how general the plan for new inputs should be."""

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
# An input's position, and one of its axes.
Axis = tuple[int, int]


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

    def sizes(self, arrays: Arrays) -> dict[str, int]:
        """The symbols' values for these inputs. Raises a ShapeError if they are not admitted."""
        sizes = match(self.variant.arguments, arrays)
        if sizes is None:
            raise ShapeError("the inputs are not those that the plan was made for")
        for requirement in self.requirements:
            requirement.check(sizes)
        for array, shape in zip(arrays, self.shapes, strict=False):
            if array is not None and dims.evaluate(shape, sizes) != array.shape:
                raise ShapeError(f"the model needs {show_shape(shape)}, not {list(array.shape)}")
        return sizes


def match(arguments: Arguments, arrays: Arrays) -> dict[str, int] | None:
    """The values of the arguments' symbols, or None if the arrays do not fit their pattern."""
    sizes: dict[str, int] = {}
    for argument, array in zip(arguments, arrays, strict=True):
        if argument is None or array is None:
            if argument is not None or array is not None:
                return None
            continue
        if len(argument.shape) != array.ndim or not all(
            _fits(dim, extent, sizes)
            for dim, extent in zip(argument.shape, array.shape, strict=True)
        ):
            return None
        if argument.value is not None and contents(argument.value) != contents(array):
            return None
    return sizes


def generalised(
    ports: Sequence[Port], arrays: Arrays, resized: Collection[Axis], valued: Collection[int]
) -> Arguments:
    """Arguments that fit the arrays, with a symbol for each extent that is known to vary."""
    sizes: dict[str, int] = {}
    # Inputs that are resized in step, as by a batch, share one symbol.
    symbols: dict[tuple[int, Dim | None, int], Expr] = {}
    arguments = list(concrete(arrays, valued))
    for position, (port, array) in enumerate(zip(ports, arrays, strict=True)):
        if array is None or position in valued:
            continue
        shape: list[Dim] = []
        for axis, extent in enumerate(array.shape):
            dim = None if port.shape is None else port.shape[axis]
            if dim is not None and (position, axis) not in resized and _fits(dim, extent, sizes):
                shape.append(dim)
            elif extent == 0:
                shape.append(0)
            else:
                fresh = axis_symbol(position, axis)
                shape.append(symbols.setdefault((axis, dim, extent), fresh))
        arguments[position] = Argument(tuple(shape))
    return tuple(arguments)


def with_ones_fixed(arguments: Arguments, arrays: Arrays) -> Arguments:
    """The arguments less the symbols that are 1, which a model may squeeze or branch on."""

    def fixed(argument: Argument | None, array: Array | None) -> Argument | None:
        if argument is None or array is None:
            return None
        pairs = zip(argument.shape, array.shape, strict=True)
        return argument._replace(shape=tuple(1 if extent == 1 else dim for dim, extent in pairs))

    return tuple(map(fixed, arguments, arrays))


def concrete(arrays: Arrays, valued: Collection[int]) -> Arguments:
    return tuple(
        None
        if array is None
        else Argument(array.shape, memory.copy(array) if i in valued else None)
        for i, array in enumerate(arrays)
    )


def resized_axes(ports: Sequence[Port], arrays: Arrays) -> Iterator[Axis]:
    """Where the arrays differ from an extent that is fixed."""
    for position, (port, array) in enumerate(zip(ports, arrays, strict=True)):
        if array is not None and port.shape is not None:
            for axis, (dim, extent) in enumerate(zip(port.shape, array.shape, strict=True)):
                if not isinstance(dim, Expr) and dim != extent:
                    yield position, axis


def axis_symbol(position: int, axis: int) -> Expr:
    return dims.symbol(f"input{position}_axis{axis}", low=1)


def contents(array: Array | None) -> bytes | None:
    return None if array is None else np.asarray(array, memory.native(array.dtype)).tobytes()


def _fits(dim: Dim, extent: int, sizes: dict[str, int]) -> bool:
    if not isinstance(dim, Expr):
        return dim == extent
    low, high = dim.range
    name = dim.name
    return name is not None and low <= extent <= high and sizes.setdefault(name, extent) == extent
