"""Turns a subgraph of a TFLite file into a graph of core operators."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ranvier.formats.tflite.frame import Complex, Frame, Held, Program, Resource, held
from ranvier.formats.tflite.reader import ModelFile, TensorInfo
from ranvier.formats.tflite.registry import check_supported
from ranvier.graph.builder import Builder
from ranvier.graph.errors import InputError, UnsupportedError
from ranvier.graph.ir import Graph, Value
from ranvier.graph.origin import Origin
from ranvier.graph.source import Argument
from ranvier.graph.types import TensorType
from ranvier.ops.tensor import Tensor


def lower_graph(
    file: ModelFile, index: int, arguments: Sequence[Argument | None], outputs: Sequence[int]
) -> Graph:
    """The graph that computes these tensors of a subgraph."""
    check_supported(file, index)
    builder, subgraph = Builder(), file.subgraph(index)
    with builder.at(Origin(file.name, -1, "")), np.errstate(all="ignore"):
        if len(arguments) != len(subgraph.inputs):
            raise InputError(f"the model takes {len(subgraph.inputs)} inputs, not {len(arguments)}")
        inputs = [
            _input(builder, subgraph.tensors[tensor], argument)
            for tensor, argument in zip(subgraph.inputs, arguments, strict=True)
        ]
        program = Program(file, builder)
        frame = Frame(program, index, builder, {})
        results = [_output(result) for result in frame.run(inputs, outputs)]
        results += (frame.variables[state.name].value for state in program.state)
        return builder.finish(results, program.state)


def _input(builder: Builder, tensor: TensorInfo, argument: Argument | None) -> Held:
    if argument is None:
        raise InputError(f"input {tensor.name!r} is not optional", remedy="give it a value")
    value = builder.input(TensorType(tensor.dtype, argument.shape), tensor.name)
    if argument.value is not None:
        value = builder.constant(argument.value, tensor.dtype)
    return held(Tensor(builder, value))


def _output(result: Held) -> Value:
    if isinstance(result, Resource):
        raise UnsupportedError(
            f"the handle of variable {result.name!r} cannot be an output",
            remedy="give the variable's value instead",
        )
    return (result.joined() if isinstance(result, Complex) else result).value
