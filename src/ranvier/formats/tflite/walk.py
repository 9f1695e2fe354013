"""Lowers the operators of one subgraph in order."""

from __future__ import annotations

from collections.abc import Sequence

from ranvier.formats.recipes import ranks
from ranvier.formats.recipes.ranks import Alternatives, Ranked
from ranvier.formats.tflite.frame import Complex, Frame, Held, Resource
from ranvier.formats.tflite.operator import RULES, TfliteOperator
from ranvier.formats.tflite.reader import OMITTED, OperatorInfo
from ranvier.graph.errors import LimitError, ModelError, UnsupportedError
from ranvier.graph.limits import MAX_OPERATORS
from ranvier.ops.tensor import Tensor

_Operands = Sequence[Held | None]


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

    is_unsettled = any(isinstance(operand, Alternatives) for operand in operands)
    results = (_results_by_case if is_unsettled else _results)(frame, operator, operands)
    if len(results) != len(operator.outputs):
        raise ModelError(f"it has {len(operator.outputs)} outputs, but gives {len(results)}")
    for index, result in zip(operator.outputs, results, strict=True):
        frame.write(index, result)


def _results(frame: Frame, operator: OperatorInfo, operands: _Operands) -> Sequence[Held]:
    def lower(operands: _Operands) -> Sequence[Held]:
        results = RULES.lower(TfliteOperator(frame, operator, operands))
        return [results] if isinstance(results, Held) else results

    has_parts = any(isinstance(operand, Complex) for operand in operands)
    if not (has_parts and RULES[operator.name].traits.partwise):
        return lower(operands)
    real = lower([x.real if isinstance(x, Complex) else x for x in operands])
    imaginary = lower([x.imaginary if isinstance(x, Complex) else x for x in operands])
    return list(map(Complex, map(_part, real), map(_part, imaginary)))


def _results_by_case(frame: Frame, operator: OperatorInfo, operands: _Operands) -> Sequence[Held]:
    """Lower the operator once for each rank that its operands may have."""
    changed: list[str] = []

    def lower(case: ranks.Case) -> list[Ranked]:
        before = {name: case.take(value) for name, value in frame.variables.items()}
        inner = Frame(frame.translation, frame.index, case, dict(before))
        taken = [
            x if x is None or isinstance(x, Resource) else case.take(_real(x)) for x in operands
        ]
        results = list(map(_real, _results(inner, operator, taken)))
        changed[:] = (name for name in before if inner.variables[name] is not before[name])
        return results + [inner.variables[name] for name in changed]

    results = ranks.in_each_case((x for x in operands if isinstance(x, Alternatives)), lower)
    for name in reversed(changed):
        frame.variables[name] = ranks.one_rank(results.pop(), f"variable {name!r}")
    return results


def _real(value: Held) -> Ranked:
    if not isinstance(value, Ranked):
        raise UnsupportedError(
            "only real tensors can meet one whose rank depends on data",
            remedy="name the axes that are squeezed",
        )
    return value


def _part(value: Held) -> Tensor:
    return ranks.one_rank(_real(value), "a complex tensor")
