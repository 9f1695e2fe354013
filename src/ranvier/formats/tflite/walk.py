"""Lowers the operators of one subgraph in order."""

from __future__ import annotations

from collections.abc import Sequence

from ranvier.formats.tflite.frame import Complex, Frame, Held
from ranvier.formats.tflite.operator import RULES, TfliteOperator
from ranvier.formats.tflite.reader import OMITTED, OperatorInfo
from ranvier.graph.errors import LimitError, ModelError
from ranvier.graph.limits import MAX_OPERATORS
from ranvier.ops.tensor import Tensor


def lower_subgraph(
    frame: Frame, arguments: Sequence[Held], outputs: Sequence[int] | None = None
) -> list[Held]:
    """The subgraph's results, or the values that these tensors end with."""
    if len(arguments) != len(frame.graph.inputs):
        raise ModelError(
            f"subgraph {frame.index} takes {len(frame.graph.inputs)} inputs, not {len(arguments)}"
        )
    # Calls have been counted already, but a loop's body is lowered several times.
    frame.translation.operators_lowered += 1 + len(frame.graph.operators)
    if frame.translation.operators_lowered > 4 * MAX_OPERATORS:
        raise LimitError(f"the model's calls expand to over {4 * MAX_OPERATORS:,} operators")
    for index, argument in zip(frame.graph.inputs, arguments, strict=True):
        frame.write(index, argument)
    origins = frame.translation.file.origins(frame.index, frame.is_main)
    # What is lowered in line into the main graph counts as the operator that called for it.
    is_inlined = not frame.is_main and frame.builder is frame.translation.builder
    for operator, origin in zip(frame.graph.operators, origins, strict=True):
        with frame.builder.at(frame.builder.facts.origin if is_inlined else origin):
            _lower(frame, operator)
    return [frame.read(index) for index in (frame.graph.outputs if outputs is None else outputs)]


def _lower(frame: Frame, operator: OperatorInfo) -> None:
    operands = [None if index == OMITTED else frame.read(index) for index in operator.inputs]

    def lower(operands: Sequence[Held | None]) -> Sequence[Held]:
        results = RULES.lower(TfliteOperator(frame, operator, operands))
        return [results] if isinstance(results, Held) else results

    if RULES[operator.name].traits.partwise and any(
        isinstance(operand, Complex) for operand in operands
    ):
        real = lower([x.real if isinstance(x, Complex) else x for x in operands])
        imaginary = lower([x.imaginary if isinstance(x, Complex) else x for x in operands])
        results: Sequence[Held] = list(map(Complex, _tensors(real), _tensors(imaginary)))
    else:
        results = lower(operands)
    if len(results) != len(operator.outputs):
        raise ModelError(f"it has {len(operator.outputs)} outputs, but gives {len(results)}")
    for index, result in zip(operator.outputs, results, strict=True):
        frame.write(index, result)


def _tensors(values: Sequence[Held]) -> list[Tensor]:
    return [value for value in values if isinstance(value, Tensor)]
