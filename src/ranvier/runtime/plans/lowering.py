"""Gets a variant's graph from a model, and judges a failure to."""

from __future__ import annotations

from collections.abc import Sequence

from ranvier.graph import dims
from ranvier.graph.errors import (
    Error,
    ExpressionError,
    InternalError,
    ShapeError,
    UndecidedError,
    UnsupportedError,
)
from ranvier.graph.ir import Graph
from ranvier.graph.source import Argument, NeedsValues, Port, Source
from ranvier.rewrites import simplify
from ranvier.runtime.guard import guarded
from ranvier.runtime.plans import batches
from ranvier.runtime.plans.variants import Admission, Arguments, Variant


def lower(source: Source, variant: Variant) -> Graph:
    with guarded(source.name):
        if variant.per_item:
            return batches.item_by_item(source, variant.arguments)
        graph = source.lower(variant.arguments)
        batches.expect_items_apart(source, variant.arguments, graph)
        return graph


def simplified(source: Source, variant: Variant) -> Graph:
    """The graph that the variant's plan was made from."""
    with guarded(source.name):
        return simplify(lower(source, variant))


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
            *batches.baked_in_loops(graph),
        )
    }
    shapes = tuple(value.shape for value in graphs[-1].inputs)
    return Admission(variant, shapes, tuple(requirements.values()))


def may_depend_on_sizes(source: Source, arguments: Arguments, error: Error) -> bool:
    """Whether this failure to lower might go once the symbols had values."""
    symbols = dims.symbols_of(dim for argument in arguments if argument for dim in argument.shape)
    if not symbols or isinstance(error, UndecidedError | ExpressionError):
        return bool(symbols)
    # A symbolic graph assumes that an extent is not 1 where that would change its structure.
    ones = dict.fromkeys(symbols, 1)
    trial = tuple(a and a._replace(shape=dims.evaluate(a.shape, ones) or ()) for a in arguments)
    try:
        lower(source, Variant(trial))
    except Error as again:
        return isinstance(error, ShapeError | InternalError) and again.where != error.where
    except NeedsValues:
        pass
    return True
