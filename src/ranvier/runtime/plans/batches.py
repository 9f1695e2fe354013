"""Gives a batch to a model that was exported for one item."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ranvier import ops
from ranvier.graph import dims
from ranvier.graph.builder import Builder
from ranvier.graph.dims import Dim, Expr
from ranvier.graph.errors import ShapeError, UndecidedError, UnsupportedError
from ranvier.graph.facts import Requirement
from ranvier.graph.ir import Graph, Node, Value
from ranvier.graph.op import Op
from ranvier.graph.origin import Origin
from ranvier.graph.source import Argument, Source, conventions_of
from ranvier.ops.tensor import Tensor
from ranvier.rewrites.batch import keeps_items_apart
from ranvier.runtime.plans.variants import Arguments, axis_symbol


def expect_items_apart(source: Source, arguments: Arguments, graph: Graph) -> None:
    """Raise if the file fixed a batch of one, and nothing proves that these items never meet."""
    batched = _batched_inputs(source, arguments)
    if not batched or graph.state or _declares_batch(source, batched):
        return
    batch = graph.inputs[min(batched)].shape[0]
    if conventions_of(source).reduces_batches and any(_reduces(n, batch) for n in graph.nodes):
        return
    if not isinstance(batch, Expr) and batch != 1:
        batch = axis_symbol(min(batched), 0)
        try:
            graph = source.lower(_with_batch(arguments, batched, batch))
        except (ShapeError, UnsupportedError):
            batch = 1
    if not isinstance(batch, Expr) or not keeps_items_apart(graph, batch, batched):
        raise UndecidedError("the model was exported for a batch of one", where=source.name)


def item_by_item(source: Source, arguments: Arguments) -> Graph:
    """A loop over the batch round the graph for one item. Outputs join along their first axis."""
    batched = _batched_inputs(source, arguments)
    if not batched:
        raise UnsupportedError("the inputs do not form a batch", where=source.name)
    batch = batched[min(batched)].shape[0]
    # Inputs of one item are shared by all, but only where the model would take them so.
    is_shared = len(batched) < len(_inputs_with_items(source, arguments))
    if is_shared and source.lower(arguments).inputs[min(batched)].shape[0] != batch:
        raise UnsupportedError("the inputs do not form a batch", where=source.name)
    item = source.lower(_with_batch(arguments, batched, 1))
    # If the file allows any first extent, only its outputs can show that it meant a batch.
    has_items = all(value.shape[:1] == (1,) for value in item.outputs)
    if item.state or item.ranks or (_declares_batch(source, batched) and not has_items):
        raise UnsupportedError("the model cannot be run item by item", where=source.name)

    builder = Builder()
    inputs = [
        builder.input(value.type.with_extent(0, batch) if i in batched else value.type, value.name)
        for i, value in enumerate(item.inputs)
    ]
    order = sorted(range(len(inputs)), key=lambda i: i not in batched)
    body = Graph(tuple(item.inputs[i] for i in order), item.nodes, item.outputs, item.requirements)
    with builder.at(Origin(source.name, -1, "batch")):
        operands = [Tensor(builder, inputs[i]) for i in order]
        operands[: len(batched)] = (operand.unsqueeze(1) for operand in operands[: len(batched)])
        scan = ops.Scan(body, batch, carried=0, sliced=len(batched))
        stacks = operands[0].apply_many(scan, *operands[1:])
        graph = builder.finish([_joined(stack).value for stack in stacks])
    on_entry = item.checkpoints.get(None, ())
    return replace(graph, solved=(*graph.solved, *item.solved, *on_entry))


def baked_in_loops(graph: Graph) -> Iterator[Requirement]:
    """Where a loop takes only one item. Known before the run, that can be worked round."""
    for node in graph.nodes:
        for body in node.op.subgraphs if isinstance(node.op, ops.While | ops.Scan) else ():
            for requirement in (*body.requirements, *baked_in_loops(body)):
                left, relation, right = condition = requirement.condition
                is_one = relation == "==" and 1 in (left, right)
                if is_one and condition.symbols <= graph.free_symbols:
                    yield requirement


def _inputs_with_items(source: Source, arguments: Arguments) -> dict[int, Argument]:
    """The inputs whose first axis may count items. A vector is more likely a parameter."""
    return {
        position: argument
        for position, (port, argument) in enumerate(zip(source.inputs, arguments, strict=True))
        if argument and argument.value is None
        if port.shape is not None and len(port.shape) == len(argument.shape) > 1
        if port.shape[0] == 1 or isinstance(port.shape[0], Expr)
    }


def _batched_inputs(source: Source, arguments: Arguments) -> dict[int, Argument]:
    """Those that are given more than one item. None are, if they disagree on how many."""
    found = {i: a for i, a in _inputs_with_items(source, arguments).items() if a.shape[0] != 1}
    return found if len({argument.shape[0] for argument in found.values()}) == 1 else {}


def _with_batch(arguments: Arguments, batched: dict[int, Argument], batch: Dim) -> Arguments:
    return tuple(
        Argument((batch, *batched[i].shape[1:])) if i in batched else argument
        for i, argument in enumerate(arguments)
    )


def _declares_batch(source: Source, batched: dict[int, Argument]) -> bool:
    return any(isinstance((source.inputs[i].shape or ())[0], Expr) for i in batched)


def _reduces(node: Node[Op], batch: Dim) -> bool:
    """Whether an operator of the file reduces over its own operand's first axis, the batch."""
    match node.op:
        case ops.Reduce(axes=axes) if 0 in axes:
            x = node.inputs[0]
        case ops.ArgReduce(axis=0):
            x = node.inputs[0]
        case _:
            return False
    counts_items = batch != 1 and batch * dims.floor_divide(x.shape[0], batch or 1) == x.shape[0]
    return counts_items and _is_operand(x, node.origin)


def _is_operand(x: Value, operator: Origin) -> bool:
    """Whether this has the layout that the operator was given, and not one of its lowering's."""
    while x.producer is not None and x.producer.origin == operator:
        alike = [value for value in x.producer.inputs if value.shape == x.shape]
        if not isinstance(x.producer.op, ops.Elementwise) or not alike:
            return False
        x = alike[0]
    return True


def _joined(stack: Tensor) -> Tensor:
    if stack.rank == 1:
        return stack
    return stack.reshape(stack.shape[0] * stack.shape[1], *stack.shape[2:])
