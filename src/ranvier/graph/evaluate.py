"""Runs a graph by its operators' NumPy references."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ranvier.graph import dims
from ranvier.graph.deferred import array_of
from ranvier.graph.errors import Error
from ranvier.graph.ir import Graph, Node, Value
from ranvier.graph.limits import check_tensor_size
from ranvier.graph.op import Context, Op
from ranvier.graph.types import Array


def evaluate(
    graph: Graph,
    inputs: Sequence[Array],
    context: Context,
    after_each: Callable[[Node[Op]], None] | None = None,
) -> list[Array]:
    """The graph's outputs, which may be views of its inputs or constants.

    `context.sizes` must hold the graph's free symbols, and gains those that its nodes bind.
    """
    arrays = dict(zip(graph.inputs, inputs, strict=True))
    readings = {value: len(users) for value, users in graph.users.items()}
    kept = set(graph.outputs)

    def read(value: Value) -> Array:
        return arrays[value] if value.data is None else array_of(value.data)

    def check(after: Node[Op] | None) -> None:
        for requirement in graph.checkpoints.get(after, ()):
            requirement.check(context.sizes)

    check(None)
    for node in graph.nodes:
        try:
            context.poll()
            if not node.op.binds:
                for value in node.outputs:
                    shape = dims.evaluate(value.shape, context.sizes) or ()
                    check_tensor_size(shape, value.dtype.itemsize)
            with np.errstate(all="ignore"):
                results = node.op.run(context, *map(read, node.inputs))
        except Error as error:
            error.where = error.where or str(node.origin)
            raise
        arrays.update(zip(node.outputs, results, strict=True))
        check(node)
        if after_each:
            after_each(node)
        for value in node.inputs:
            readings[value] -= 1
            if not readings[value] and value not in kept:
                arrays.pop(value, None)
    return [read(value) for value in graph.outputs]
