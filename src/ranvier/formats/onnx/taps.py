"""Finds every tensor that the main graph computes, for tools that look inside a model."""

from __future__ import annotations

from collections.abc import Sequence

from ranvier.formats.onnx.document import Declaration, Document
from ranvier.formats.onnx.translate import run_main_graph
from ranvier.graph.builder import Builder
from ranvier.graph.errors import UnsupportedError
from ranvier.graph.source import Argument, NeedsValues, Port
from ranvier.ops.tensor import Tensor


def every_result(
    name: str, document: Document, inputs: Sequence[Port]
) -> tuple[tuple[Declaration, ...], tuple[int, ...]]:
    """The tensors, and the position of the operator that makes each.

    A file need not state their types, so this lowers the model to learn them.
    """
    if any(port.shape is None for port in inputs):
        raise UnsupportedError("the rank of an input is unknown", where=name)
    try:
        arguments = [Argument(port.shape or ()) for port in inputs]
        scope = run_main_graph(name, document, arguments, Builder())
    except NeedsValues:
        raise UnsupportedError("the graph depends on the values of inputs", where=name) from None
    found, positions = [], []
    for position, operator in enumerate(document.graph.operators):
        for output in operator.outputs:
            if isinstance(item := scope.find(output), Tensor):
                found.append(Declaration(output, item.dtype, None, "", optional=False))
                positions.append(position)
    return tuple(found), tuple(positions)
