"""Rewrites a graph of core operators into what the kernel families of one target implement.

Layouts are ordinary nodes here: a halo is a `Pad`, a wider storage type is a `Rebias`, and packing
weights is a few reshapes that fold away when the weights are constant.
"""

from __future__ import annotations

from dataclasses import replace

from ranvier import ops
from ranvier.backends import decompose as portable
from ranvier.backends.llvm.codegen.target import Target
from ranvier.backends.llvm.lowering import affine, blocks, decompose, dynamic, integral, pools
from ranvier.backends.llvm.lowering.arithmetics import choose_arithmetic
from ranvier.backends.llvm.lowering.folding import FoldedConvolution
from ranvier.backends.llvm.lowering.layers import Layer, ProductLayer
from ranvier.backends.llvm.lowering.normed import NormedFloats
from ranvier.backends.llvm.lowering.packing import Packer
from ranvier.backends.llvm.lowering.products import Convolution, MatrixProduct
from ranvier.backends.llvm.lowering.staging import Stager
from ranvier.backends.llvm.lowering.stencils import DepthwiseConvolution, Pool
from ranvier.backends.llvm.lowering.winograd import WinogradConvolution
from ranvier.graph.ir import Graph, Node, Value
from ranvier.graph.op import Op
from ranvier.graph.types import f64
from ranvier.ops.tensor import Tensor
from ranvier.rewrites.engine import apply_rules, rules_of

# A product is done in the first of these ways that suits it.
_PRODUCT_LAYERS: tuple[type[ProductLayer], ...] = (
    WinogradConvolution,
    FoldedConvolution,
    Convolution,
    DepthwiseConvolution,
    MatrixProduct,
)


def lower_for(target: Target, graph: Graph) -> Graph:
    if not target.has_vectors_of([f64]):
        graph = apply_rules(graph, rules_of(integral))
    else:
        graph = pools.separate_pools(graph)
    rules = (
        blocks.block_rule(target),
        *dynamic.dynamic_rules(target),
        *rules_of(affine, portable, decompose),
    )
    return _lower_layers(target, apply_rules(graph, rules))


def _find_layer(target: Target, graph: Graph, anchor: Value) -> Layer | None:
    if pool := anchor.produced_by(ops.Pool2d):
        return Pool(target, pool)
    if product := anchor.produced_by(ops.Product):
        arithmetic = choose_arithmetic(target, graph, product)
        arithmetic = NormedFloats.improve(arithmetic) or arithmetic
        return next(layer for kind in _PRODUCT_LAYERS if (layer := kind.offer(arithmetic)))
    return None


def _lower_layers(target: Target, graph: Graph) -> Graph:
    results = (value for node in graph.nodes for value in node.outputs)
    layers = [layer for value in results if (layer := _find_layer(target, graph, value))]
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
                values[node.output] = layer.lower(stager.input_of(layer), *weights).value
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
