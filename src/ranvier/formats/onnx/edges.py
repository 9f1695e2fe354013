"""How an input or an output that is not a tensor crosses the model's edge, as tensors.

A sequence enters as one tensor for each item, so each length is a model of its own. A sequence or
an optional leaves as two: every element in one row, and a layout. The layout is empty if there is
no value; otherwise it is 1, followed by the rank and the extents of each item.

A map enters as two vectors, of its keys and of its values.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ranvier.formats.onnx.document import Declaration
from ranvier.formats.onnx.operator import Item
from ranvier.formats.recipes import ranks
from ranvier.formats.recipes.movement import join
from ranvier.formats.recipes.ranks import Alternatives
from ranvier.graph.builder import Builder
from ranvier.graph.dims import Dim
from ranvier.graph.errors import InputError, ModelError, UnsupportedError
from ranvier.graph.ir import Value
from ranvier.graph.source import Argument
from ranvier.graph.types import TensorType
from ranvier.ops.tensor import Tensor


def entering(builder: Builder, declared: Declaration, arguments: Iterator[Argument | None]) -> Item:
    """The input, made of as many of the arguments as it takes."""
    tensors = [_tensor(builder, part, next(arguments)) for part in declared.as_inputs()]
    if not declared.is_sequence and declared.keys is None:
        return tensors[0]
    return None if declared.length is None else tuple(filter(None, tensors))


def _tensor(builder: Builder, declared: Declaration, argument: Argument | None) -> Tensor | None:
    if argument is None and not declared.optional:
        raise InputError(f"the input {declared.name!r} is not optional")
    shape = (0,) if argument is None else argument.shape
    value = builder.input(TensorType(declared.stored, shape), declared.name)
    if argument is not None and argument.value is not None:
        value = builder.constant(argument.value)
    return None if argument is None else Tensor(builder, value)


def leaving(builder: Builder, declared: Declaration, item: Item) -> list[Value | Alternatives]:
    """The graph's outputs that stand for this one of the model's."""
    if item is None and declared.optional:
        return _packed(builder, declared, [], [])
    if item is None or isinstance(item, tuple) != declared.is_sequence:
        kind = "sequence" if declared.is_sequence else "tensor"
        raise UnsupportedError(f"the output {declared.name!r} is not a {kind}")
    items = item if isinstance(item, tuple) else (item,)
    for each in items:
        if each.dtype != declared.stored:
            raise ModelError(
                f"the output {declared.name!r} is declared as {declared.dtype}, "
                f"but computed as {each.dtype}"
            )
    if not declared.is_packed:
        return [each.value if isinstance(each, Tensor) else each for each in items]
    tensors = [ranks.one_rank(each, "an optional output") for each in items]
    layout = [1, *(number for x in tensors for number in (x.rank, *x.shape))]
    return _packed(builder, declared, tensors, layout)


def _packed(
    builder: Builder, declared: Declaration, tensors: list[Tensor], layout: list[Dim]
) -> list[Value | Alternatives]:
    rows = [x.reshape(x.type.size) for x in tensors]
    elements = join(rows, 0).value if rows else builder.constant(np.zeros(0, declared.dtype))
    return [elements, builder.sizes(layout)]
