"""Rewrites a graph of core operators into what the shader families implement."""

from __future__ import annotations

from dataclasses import replace

from ranvier import ops
from ranvier.backends import decompose
from ranvier.backends.wgsl import splitting
from ranvier.backends.wgsl.arithmetic import Exact
from ranvier.backends.wgsl.families import attention
from ranvier.backends.wgsl.machine_ops import Gemm, Layout, as_signed, takes_bytes
from ranvier.backends.wgsl.memory import QUAD
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.ir import Graph, Node, Value
from ranvier.graph.op import Op
from ranvier.graph.types import i32, is_float, is_integer
from ranvier.ops.attending import spell_out
from ranvier.ops.blocks import LEAST_PEAK, PEAK_STEPS
from ranvier.ops.movement import Movement
from ranvier.ops.tensor import Tensor
from ranvier.rewrites.engine import Rewriter, apply_rules, rewrite, rules_of

_ROUNDINGS = "ceil", "floor", "round_even", "round_away"
# Division is always exact.
_LOOSE_STEPS = "add", "sub", "mul", "sqrt"


def lower(graph: Graph, binding_bytes: int) -> Graph:
    own = _fit_attention, _narrow_rows, _lay_out_product
    rules = *rules_of(decompose), *splitting.rules(binding_bytes), *own
    return _mark_exact_steps(apply_rules(graph, rules))


@rewrite(ops.Attention)
def _fit_attention(graph: Rewriter, node: Node[ops.Attention]) -> Tensor | None:
    operands = [graph.tensor(value) for value in node.inputs]
    return None if attention.takes(node) else spell_out(node.op, node.op.named(operands)).context


@rewrite(ops.BlockMatMul)
def _narrow_rows(graph: Rewriter, node: Node[ops.BlockMatMul]) -> Tensor | None:
    """The input is rounded to its steps first, and then multiplied as floats."""
    op, (x, *weights) = node.op, map(graph.tensor, node.inputs)
    if not op.narrows:
        return None
    *outer, depth = x.shape
    blocks = dims.ceil_divide(depth, op.block)
    padded = x.pad([*[(0, 0)] * len(outer), (0, blocks * op.block - depth)])
    runs = padded.reshape(*outer, blocks, op.block)
    peaks = runs.unary("abs").reduce("max", [-1]).binary("max", LEAST_PEAK)
    rounded = (runs * (PEAK_STEPS / peaks)).unary("round_even") * (peaks / PEAK_STEPS)
    rows = rounded.reshape(*padded.shape).slice(-1, 0, depth)
    return rows.apply(replace(op, narrows=False), *weights)


@rewrite(ops.Conv2d, ops.MatMul)
def _lay_out_product(graph: Rewriter, node: Node[ops.Conv2d | ops.MatMul]) -> Tensor:
    op, (x, weights) = node.op, map(graph.tensor, node.inputs)
    size: tuple[Dim, Dim] = 1, 1
    if isinstance(op, ops.Conv2d):
        outputs, height, width, channels = weights.shape
        size, is_turned = (height, width), True
        columns = weights.reshape(op.groups, outputs // op.groups, height * width * channels)
    else:
        turn = weights.value.produced_by(ops.Transpose)
        is_turned = turn is not None and turn.op.permutation[-2] == weights.rank - 1
        columns = weights.move_axis(-1, -2)
    layout: Layout = (
        "packed" if weights.is_constant else "depth_last" if is_turned else "columns_last"
    )
    stored = _packed(columns) if layout == "packed" else columns if is_turned else weights
    sums = x.apply(Gemm(op, node.output.type, layout, columns.shape[-1], size), stored)
    zero_point = as_signed(op.input_zero_point, x.dtype)
    if not takes_bytes(op, x.dtype, weights.dtype) or zero_point == 0:
        return sums
    totals = columns.cast(i32).reduce("add", [-1], keep=False)
    totals = totals - totals.like(columns.shape[-1]) * op.weight_zero_point
    totals = totals.reshape(sums.shape[-1]) if isinstance(op, ops.Conv2d) else totals.unsqueeze(-2)
    return sums - totals * zero_point


def _packed(columns: Tensor) -> Tensor:
    *outer, depth = columns.shape
    quads = dims.ceil_divide(depth, QUAD)
    padded = columns.pad([*[(0, 0)] * len(outer), (0, quads * QUAD - depth)])
    return padded.reshape(*outer, quads, QUAD).move_axis(-2, -3)


def _mark_exact_steps(graph: Graph, are_outputs_deciding: bool = False) -> Graph:
    """Float steps that lead to a rounding, back as far as a sum whose order is free anyway."""
    deciding = {value for value in graph.outputs if are_outputs_deciding and is_float(value.dtype)}
    marked: dict[Node[Op], Op] = {}
    for node in reversed(graph.nodes):
        op, is_deciding = node.op, not deciding.isdisjoint(node.outputs)
        if _rounds(node) or (is_deciding and _passes_bits_on(op)):
            deciding.update(value for value in node.inputs if is_float(value.dtype))
        if is_deciding and isinstance(op, ops.Unary | ops.Binary) and op.function in _LOOSE_STEPS:
            marked[node] = Exact(op)
        elif op.subgraphs:
            marked[node] = op.with_subgraphs(
                *(_mark_exact_steps(g, is_deciding) for g in op.subgraphs)
            )
    values: dict[Value, Value] = {}
    nodes = []
    for node in graph.nodes:
        inputs = tuple(values.get(value, value) for value in node.inputs)
        values.update((value, Value(value.type, value.name)) for value in node.outputs)
        results = tuple(values[value] for value in node.outputs)
        nodes.append(Node(marked.get(node, node.op), inputs, results, node.origin))
    outputs = tuple(values.get(value, value) for value in graph.outputs)
    return replace(graph, nodes=tuple(nodes), outputs=outputs)


def _rounds(node: Node[Op]) -> bool:
    if node.op.subgraphs:
        return any(_rounds(inner) for graph in node.op.subgraphs for inner in graph.nodes)
    if isinstance(node.op, ops.Cast):
        return is_float(node.inputs[0].dtype) and is_integer(node.op.dtype)
    return isinstance(node.op, ops.Unary) and node.op.function in _ROUNDINGS


def _passes_bits_on(op: Op) -> bool:
    picks = isinstance(op, ops.Reduce | ops.Pool2d) and op.combine in ("max", "min")
    return picks or isinstance(op, ops.Elementwise | Movement | ops.Gather | ops.If)
