"""A model worked out in float64: the judge where a peer's own rounding is near the tolerance."""

from dataclasses import replace

import numpy as np

from ranvier import ops
from ranvier.devices.reference import ReferenceDevice
from ranvier.graph.ir import Node, Value
from ranvier.graph.origin import NO_ORIGIN
from ranvier.graph.types import f32, f64


class Float64Device(ReferenceDevice):
    """The reference, with float32 only at the graph's edges."""

    name = "float64"

    def prepare(self, graph, options):
        return super().prepare(_between_casts(graph, _widened(graph)), options)


def _widened(graph):
    copies = {}

    def wide(value):
        if value not in copies:
            dtype = f64 if value.dtype == f32 else value.dtype
            constant = np.asarray(value.constant, dtype) if value.is_constant else None
            copies[value] = Value(value.type.with_dtype(dtype), value.name, constant)
        return copies[value]

    def all_wide(values):
        return tuple(map(wide, values))

    nodes = []
    for node in graph.nodes:
        op = node.op.with_subgraphs(*map(_widened, node.op.subgraphs))
        op = replace(op, dtype=f64) if vars(op).get("dtype", "i4") == f32 else op
        nodes.append(Node(op, all_wide(node.inputs), all_wide(node.outputs), node.origin))
    inputs, outputs = all_wide(graph.inputs), all_wide(graph.outputs)
    return replace(graph, inputs=inputs, nodes=tuple(nodes), outputs=outputs)


def _between_casts(narrow, wide):
    def casts(sources, results):
        pairs = zip(sources, results, strict=True)
        return [Node(ops.Cast(new.dtype), (old,), (new,), NO_ORIGIN) for old, new in pairs]

    inputs = tuple(Value(value.type) for value in narrow.inputs)
    outputs = tuple(Value(value.type) for value in narrow.outputs)
    nodes = *casts(inputs, wide.inputs), *wide.nodes, *casts(wide.outputs, outputs)
    return replace(wide, inputs=inputs, nodes=nodes, outputs=outputs)
