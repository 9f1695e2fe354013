"""Turns a subgraph of a TFLite file into a graph of core operators."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ranvier.formats.calls import check_calls
from ranvier.formats.recipes import ranks
from ranvier.formats.tflite.frame import Complex, Frame, Held, Resource, Translation, held
from ranvier.formats.tflite.reader import ModelFile, TensorInfo
from ranvier.formats.tflite.registry import callees, check_supported
from ranvier.formats.tflite.walk import lower_subgraph
from ranvier.graph.builder import Builder
from ranvier.graph.errors import InputError, UnsupportedError
from ranvier.graph.evaluate import evaluate
from ranvier.graph.ir import Graph, Value
from ranvier.graph.op import Context
from ranvier.graph.origin import Origin
from ranvier.graph.source import Argument, NeedsValues
from ranvier.graph.state import State
from ranvier.graph.types import Array, TensorType
from ranvier.ops.tensor import Tensor

# Initializers run while the model is compiled, where no execution's timeout applies.
_INITIALIZER_LOOP_SECONDS = 2.0


def lower_graph(
    file: ModelFile, index: int, arguments: Sequence[Argument | None], outputs: Sequence[int]
) -> Graph:
    """The graph that computes these tensors of a subgraph."""
    initializers = _initializers(file, index)
    _check(file, index, initializers)
    initial: dict[str, Array] = {}
    for initializer in initializers:
        graph = _lower(file, initializer, (), (), initial)
        context = Context(loop_timeout=_INITIALIZER_LOOP_SECONDS)
        values = evaluate(graph, [state.initial for state in graph.state], context)
        initial.update(zip((state.name for state in graph.state), values, strict=True))
    return _lower(file, index, arguments, outputs, initial)


def _check(file: ModelFile, main: int, initializers: Sequence[int]) -> None:
    def contents(index: int) -> tuple[int, list[int]]:
        operators = file.subgraph(index).operators
        called = [callee for operator in operators for callee in callees(operator)]
        return len(operators), [*called, *initializers] if index == main else called

    check_supported(file, main, initializers)
    check_calls(main, contents)


def _initializers(file: ModelFile, main: int) -> list[int]:
    """The subgraphs that CALL_ONCE runs. Signatures share variables, so any of them counts."""
    others = (graph for index, graph in enumerate(file.subgraphs) if index != main)
    found = [
        operator.read_options("CallOnce")["init_subgraph_index"]
        for graph in (*others, file.subgraph(main))
        for operator in graph.operators
        if operator.name == "CALL_ONCE"
    ]
    return list(dict.fromkeys(found))


def _lower(
    file: ModelFile,
    index: int,
    arguments: Sequence[Argument | None],
    outputs: Sequence[int],
    initial: dict[str, Array],
) -> Graph:
    subgraph, needed_early = file.subgraph(index), dict[str, State]()
    if len(arguments) != len(subgraph.inputs):
        raise InputError(
            f"subgraph {index} takes {len(subgraph.inputs)} inputs, not {len(arguments)}",
            where=file.name,
        )
    while True:
        translation = Translation(file, initial)
        builder = translation.builder
        with builder.at(Origin(file.name, -1, "")), np.errstate(all="ignore"):
            inputs = [
                _input(builder, subgraph.tensors[tensor], argument)
                for tensor, argument in zip(subgraph.inputs, arguments, strict=True)
            ]
            frame = Frame(translation, index, builder, {}, is_main=True)
            for state in needed_early.values():
                frame.variable(state.name, state.initial, is_random=state.is_random)
            results = _run(frame, inputs, outputs)
            if not translation.missed:
                results += (
                    _final(frame.variables[state.name], state) for state in translation.state
                )
                return ranks.finish(builder, results, translation.state)
        needed_early |= translation.missed


def _run(
    frame: Frame, inputs: Sequence[Held], outputs: Sequence[int]
) -> list[Value | ranks.Alternatives]:
    try:
        return [_output(result) for result in lower_subgraph(frame, inputs, outputs)]
    except NeedsValues as needed:
        if max(needed.positions) < len(inputs):
            raise
        raise UnsupportedError(
            "an axis or a like attribute comes from a variable, but must be known before",
            remedy="export the model with a constant there",
        ) from None


def _final(value: Tensor, state: State) -> Value:
    value.type.expect_dtype(state.initial.dtype)
    value.builder.facts.same_shape(
        state.initial.shape,
        value.shape,
        because=f"variable {state.name!r} must end each run with the shape that it starts with",
    )
    return value.value


def _input(builder: Builder, tensor: TensorInfo, argument: Argument | None) -> Held:
    if argument is None:
        raise InputError(f"input {tensor.name!r} is not optional", remedy="give it a value")
    value = builder.input(TensorType(tensor.dtype, argument.shape), tensor.name)
    if argument.value is not None:
        value = builder.constant(argument.value, tensor.dtype)
    return held(Tensor(builder, value))


def _output(result: Held) -> Value | ranks.Alternatives:
    if isinstance(result, ranks.Alternatives):
        return result
    if isinstance(result, Resource):
        raise UnsupportedError(
            f"the handle of variable {result.name!r} cannot be an output",
            remedy="give the variable's value instead",
        )
    return (result.joined() if isinstance(result, Complex) else result).value
