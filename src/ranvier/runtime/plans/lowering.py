"""Lowers a variant of a model, giving a batch to models that were exported for one item."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from ranvier import ops
from ranvier.graph import dims
from ranvier.graph.builder import Builder
from ranvier.graph.dims import Dim, Expr
from ranvier.graph.errors import Error, ShapeError, UnsupportedError
from ranvier.graph.facts import Requirement
from ranvier.graph.ir import Graph, Node
from ranvier.graph.op import Op
from ranvier.graph.origin import Origin
from ranvier.graph.source import Argument, NeedsValues, Port, Source
from ranvier.ops.tensor import Tensor
from ranvier.runtime.guard import guarded
from ranvier.runtime.plans.variants import Admission, Arguments, Variant, axis_symbol

_TRIAL_EXTENTS = (1, 64)


def lower(source: Source, variant: Variant) -> Graph:
    with guarded(source.name):
        batched = _batched_inputs(source, variant.arguments)
        if variant.per_item:
            return _per_item(source, variant.arguments, batched)
        graph = source.lower(variant.arguments)
        if not graph.state:
            _refuse_baked_batch(source, variant.arguments, batched, graph)
        return graph


def lower_ports(source: Source, inputs: Sequence[Port]) -> Graph:
    """The graph for inputs of which only the shapes are known."""
    unknown = [port.name for port in inputs if port.shape is None]
    if unknown:
        cause = f"the rank of input {unknown[0]!r} is unknown"
        raise UnsupportedError(cause, where=source.name, remedy="give its shape")
    arguments = tuple(Argument(port.shape or ()) for port in inputs)
    try:
        try:
            return lower(source, Variant(arguments))
        except Error as error:
            try:
                return lower(source, Variant(arguments, per_item=True))
            except Error:
                raise error from error.__cause__
    except NeedsValues as need:
        cause = f"the graph depends on the values of input {inputs[min(need.positions)].name!r}"
        raise UnsupportedError(cause, where=source.name, remedy="run the model") from None


def admission(variant: Variant, *graphs: Graph) -> Admission:
    """What these forms of one graph ask of the inputs. The last form is the one that runs."""
    requirements = {
        requirement.condition: requirement
        for graph in graphs
        for requirement in (
            *graph.solved,
            *graph.checkpoints.get(None, ()),
            *_baked_in_loops(graph),
        )
    }
    shapes = tuple(value.shape for value in graphs[-1].inputs)
    return Admission(variant, shapes, tuple(requirements.values()))


def is_hopeless(source: Source, arguments: Arguments, error: Error) -> bool:
    """Whether this failure to lower would remain once the symbols had values."""
    shapes = [argument.shape for argument in arguments if argument]
    symbols = dims.symbols_of(dim for shape in shapes for dim in shape)
    if not symbols:
        return True
    causes = [_failure(source, arguments, dict.fromkeys(symbols, n)) for n in _TRIAL_EXTENTS]
    # A contradiction is put in other words once its sizes are numbers.
    return all(causes) and (error.cause in causes or type(error) is ShapeError)


def _failure(source: Source, arguments: Arguments, sizes: dict[str, int]) -> str | None:
    trial = (a and a._replace(shape=dims.evaluate(a.shape, sizes) or ()) for a in arguments)
    try:
        with suppress(NeedsValues):
            lower(source, Variant(tuple(trial)))
    except Error as error:
        return error.cause
    return None


def _baked_in_loops(graph: Graph) -> Iterator[Requirement]:
    """Where a loop takes only one item. Known before the run, that can be worked round."""
    for node in graph.nodes:
        for body in node.op.subgraphs if isinstance(node.op, ops.While | ops.Scan) else ():
            for requirement in (*body.requirements, *_baked_in_loops(body)):
                left, relation, right = condition = requirement.condition
                is_one = relation == "==" and 1 in (left, right)
                if is_one and condition.symbols <= graph.free_symbols:
                    yield requirement


def _batched_inputs(source: Source, arguments: Arguments) -> dict[int, Argument]:
    """The inputs whose first axis may count items. A vector is more likely a parameter."""
    return {
        position: argument
        for position, (port, argument) in enumerate(zip(source.inputs, arguments, strict=True))
        if argument and argument.value is None
        if port.shape is not None and len(port.shape) == len(argument.shape) > 1
        if port.shape[0] == 1 or isinstance(port.shape[0], Expr)
    }


def _with_batch(arguments: Arguments, batched: dict[int, Argument], batch: Dim) -> Arguments:
    return tuple(
        Argument((batch, *batched[i].shape[1:])) if i in batched else argument
        for i, argument in enumerate(arguments)
    )


def _declares_batch(source: Source, batched: dict[int, Argument]) -> bool:
    return any(isinstance((source.inputs[i].shape or ())[0], Expr) for i in batched)


def _refuse_baked_batch(
    source: Source, arguments: Arguments, batched: dict[int, Argument], graph: Graph
) -> None:
    """Raise if the file fixed a batch of one, and would mix up or drop the items of this one."""
    batches = {argument.shape[0] for argument in batched.values()}
    if len(batches) != 1 or batches == {1} or _declares_batch(source, batched):
        return
    (batch,) = batches
    if not isinstance(batch, Expr):
        batch = axis_symbol(min(batched), 0)
        try:
            graph = source.lower(_with_batch(arguments, batched, batch))
        except (Error, NeedsValues):
            return
    cause = "the model was exported for a batch of one"
    if graph.inputs[min(batched)].shape[0] == 1:
        raise ShapeError(cause, where=source.name)
    for node in graph.nodes:
        if _loses_batch(node, batch):
            raise ShapeError(cause, where=node.origin)


def _loses_batch(node: Node[Op], batch: Expr) -> bool:
    # Lowerings reshape and slice for their own ends; only the file's own operators count.
    moves = isinstance(node.op, ops.Reshape | ops.Slice)
    if not moves or node.op.name.lower() not in node.origin.operator.lower():
        return False
    before, after = node.inputs[0].shape, node.output.shape
    if not batch.symbols <= dims.symbols_of(before[:1]):
        return False
    only_adds_axes = len(after) > len(before) and after[-len(before) :] == before
    return not only_adds_axes and (not after or not isinstance(after[0], Expr))


def _per_item(source: Source, arguments: Arguments, batched: dict[int, Argument]) -> Graph:
    """A loop over the batch round the graph for one item. Outputs join along their first axis."""
    batches = [argument.shape[0] for argument in batched.values()]
    if not batches or 1 in batches:
        raise UnsupportedError("the inputs do not form a batch", where=source.name)
    item = source.lower(_with_batch(arguments, batched, 1))
    # If the file allows any first extent, only its outputs can show that it meant a batch.
    has_items = all(value.shape[:1] == (1,) for value in item.outputs)
    if item.state or (_declares_batch(source, batched) and not has_items):
        raise UnsupportedError("the model cannot be run item by item", where=source.name)

    builder = Builder()
    inputs = []
    for i, value in enumerate(item.inputs):
        type = value.type.with_extent(0, batched[i].shape[0]) if i in batched else value.type
        inputs.append(builder.input(type, value.name))
    order = sorted(range(len(inputs)), key=lambda i: i not in batched)
    body = Graph(tuple(item.inputs[i] for i in order), item.nodes, item.outputs, item.requirements)
    with builder.at(Origin(source.name, -1, "batch")):
        operands = [Tensor(builder, inputs[i]) for i in order]
        operands[: len(batched)] = (operand.unsqueeze(1) for operand in operands[: len(batched)])
        scan = ops.Scan(body, batches[0], carried=0, sliced=len(batched))
        stacks = operands[0].apply_many(scan, *operands[1:])
        graph = builder.finish([_joined(stack).value for stack in stacks])
    on_entry = item.checkpoints.get(None, ())
    return replace(graph, solved=(*graph.solved, *item.solved, *on_entry))


def _joined(stack: Tensor) -> Tensor:
    if stack.rank == 1:
        return stack
    return stack.reshape(stack.shape[0] * stack.shape[1], *stack.shape[2:])
