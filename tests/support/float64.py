"""A model worked out in float64: the judge where a peer's own rounding is near the tolerance."""

from dataclasses import replace

import numpy as np

from ranvier import ops
from ranvier.devices.reference import ReferenceDevice
from ranvier.graph.ir import Node, Value
from ranvier.graph.origin import NO_ORIGIN
from ranvier.graph.types import f32, f64


class Float64Device(ReferenceDevice):
    """The reference, with float32 only at the edges of a graph that has no control flow."""

    name = "float64"

    def prepare(self, graph, options):
        return super().prepare(_widened(graph), options)


def _widened(graph):
    copies, nodes = {}, []

    def wide(value):
        if value not in copies:
            dtype = f64 if value.dtype == f32 else value.dtype
            constant = np.asarray(value.constant, dtype) if value.is_constant else None
            copies[value] = Value(value.type.with_dtype(dtype), value.name, constant)
        return copies[value]

    inputs, outputs = (tuple(Value(v.type) for v in port) for port in (graph.inputs, graph.outputs))
    for new, old in zip(inputs, graph.inputs, strict=True):
        nodes.append(Node(ops.Cast(wide(old).dtype), (new,), (wide(old),), NO_ORIGIN))
    for node in graph.nodes:
        assert not node.op.subgraphs
        op = replace(node.op, dtype=f64) if vars(node.op).get("dtype", "i4") == f32 else node.op
        operands, results = (tuple(map(wide, values)) for values in (node.inputs, node.outputs))
        nodes.append(Node(op, operands, results, node.origin))
    for new, old in zip(outputs, graph.outputs, strict=True):
        nodes.append(Node(ops.Cast(old.dtype), (wide(old),), (new,), NO_ORIGIN))
    return replace(graph, inputs=inputs, nodes=tuple(nodes), outputs=outputs)
