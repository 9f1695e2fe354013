"""Graphs that apply every elementwise function to one type, which random graphs would not."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import get_args

from ranvier.graph.errors import ShapeError
from ranvier.graph.types import DType, boolean, f32, i8, i32, u8
from ranvier.ops.elementwise import BinaryFunction, Relation, UnaryFunction
from ranvier.ops.tensor import Tensor
from ranvier.testing.layers import Case, Maker


def every_function(dtype: DType, seed: int) -> Case:
    make, results = Maker(seed), []
    x, y = make.input(dtype, 3, 37, free=(0,)), make.input(dtype, 37)
    for apply in _applications(x, y):
        try:
            results.append(apply())
        except ShapeError:
            continue  # The function does not take this type.
    return make.case(*results)


def _applications(x: Tensor, y: Tensor) -> Iterator[Callable[[], Tensor]]:
    yield from (partial(x.unary, function) for function in get_args(UnaryFunction))
    yield from (partial(x.binary, function, y) for function in get_args(BinaryFunction))
    yield from (partial(x.compare, relation, y) for relation in get_args(Relation))
    yield from (partial(x.cast, dtype) for dtype in (f32, i32, i8, u8, boolean))
