"""Finds the type of every tensor in the main graph, which a file need not state."""

from __future__ import annotations

from collections.abc import Sequence

from ranvier.formats.onnx.document import Declaration, Document
from ranvier.formats.onnx.translate import run_main_graph
from ranvier.formats.recipes.ranks import Ranked
from ranvier.graph.errors import UnsupportedError
from ranvier.graph.source import Argument, NeedsValues, Port


def every_tensor(name: str, document: Document, inputs: Sequence[Port]) -> dict[str, Declaration]:
    """The tensors by name. This lowers the model."""
    if any(port.shape is None for port in inputs):
        raise UnsupportedError("the rank of an input is unknown", where=name)
    try:
        arguments = [Argument(port.shape or ()) for port in inputs]
        scope = run_main_graph(name, document, arguments)
    except NeedsValues:
        raise UnsupportedError("the graph depends on the values of inputs", where=name) from None
    numeric = {
        label: Declaration(label, item.dtype, None)
        for label, item in scope.names.items()
        if label and isinstance(item, Ranked)
    }
    return numeric | {each.name: each for each in document.strings if each.name in numeric}
