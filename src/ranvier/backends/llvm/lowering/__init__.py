"""Rewrites a graph of core operators into what the kernel families of one target implement.

Layouts are ordinary nodes here: a halo is a `Pad`, a wider storage type is a `Rebias`, and packing
weights is a few reshapes that fold away when the weights are constant.
"""

from __future__ import annotations

from dataclasses import replace

from ranvier import ops
from ranvier.backends.llvm.codegen.target import Target
from ranvier.backends.llvm.lowering import affine, decompose, integral
from ranvier.backends.llvm.lowering.layers import Layer, find_layer
from ranvier.backends.llvm.lowering.packing import Packer
from ranvier.backends.llvm.lowering.products import lower_product
from ranvier.backends.llvm.lowering.staging import Stager
from ranvier.backends.llvm.lowering.stencils import lower_stencil
from ranvier.graph.ir import Graph, Node, Value
from ranvier.graph.op import Op
from ranvier.graph.types import f64
from ranvier.ops.tensor import Tensor
from ranvier.rewrites.engine import apply_rules, rules_of


def lower_for(target: Target, graph: Graph) -> Graph:
    if not target.has_vectors_of([f64]):
        graph = apply_rules(graph, rules_of(integral))
    return _lower_layers(target, apply_rules(graph, rules_of(affine, decompose)))


def _lower_layers(target: Target, graph: Graph) -> Graph:
    layers = [
        find_layer(target, graph, node)
        for node in graph.nodes
        if isinstance(node.op, ops.Product | ops.Pool2d)
    ]
    # A layer is built where its last node stood.
    ends: dict[Node[Op], Layer] = {layer.nodes[-1]: layer for layer in layers}
    absorbed = {node for layer in layers for node in layer.nodes}
    builder = Packer()
    values: dict[Value, Value] = {}
    stager = Stager(builder, graph, layers, values)
    for node in graph.nodes:
        if node in ends:
            layer = ends[node]
            anchor = layer.nodes[0]
            builder.is_sharing = any(len(graph.users[value]) > 1 for value in anchor.inputs[1:])
            with builder.at(anchor.origin):
                weights = [Tensor(builder, values.get(value, value)) for value in anchor.inputs[1:]]
                is_product = isinstance(anchor.op, ops.Conv2d | ops.MatMul)
                lower = lower_product if is_product else lower_stencil
                values[node.output] = lower(target, layer, stager.input_of(layer), *weights).value
        elif node not in absorbed:
            op = node.op.with_subgraphs(*(_lower_layers(target, g) for g in node.op.subgraphs))
            outputs = tuple(Value(value.type, value.name) for value in node.outputs)
            inputs = tuple(values.get(value, value) for value in node.inputs)
            builder.nodes.append(Node(op, inputs, outputs, node.origin))
            values.update(zip(node.outputs, outputs, strict=True))
        else:
            continue
        for value in node.outputs:
            stager.produced(value)
    outputs = tuple(values.get(value, value) for value in graph.outputs)
    return replace(graph, nodes=tuple(builder.nodes), outputs=outputs).without_dead_code()
