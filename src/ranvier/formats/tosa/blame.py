"""A contradiction has two sides. The operator that notices it is one, and this finds the other."""

from __future__ import annotations

from collections.abc import Sequence

from ranvier.formats.tosa.module import Operation
from ranvier.graph import dims
from ranvier.graph.errors import ShapeError
from ranvier.graph.ir import Value
from ranvier.ops.tensor import Tensor

_MOST_NAMED = 3


def with_causes(error: ShapeError, operation: Operation, operands: Sequence[Tensor]) -> ShapeError:
    """The error, naming also the operators that made the operands or fixed their sizes."""
    if not operands or error.where not in ("", str(operation.origin)) or ", while " in error.cause:
        return error
    facts = operands[0].builder.facts
    fixed = _symbols_behind([operand.value for operand in operands]) & facts.solved.keys()
    notes = [
        str(requirement)
        for condition, requirement in facts.requirements.items()
        if condition.relation == "=="
        and condition.symbols & fixed
        and requirement.origin != operation.origin
    ][-_MOST_NAMED:]
    made = [
        f"{name.text!r} comes from {producer.origin}"
        for name, operand in zip(operation.operands, operands, strict=True)
        if (producer := operand.value.producer)
    ]
    error.cause += "".join(f"; {note}" for note in notes + made[:_MOST_NAMED])
    return error


def _symbols_behind(values: list[Value]) -> frozenset[str]:
    seen = set(values)
    for value in values:
        inputs = value.producer.inputs if value.producer else ()
        values += (earlier for earlier in dict.fromkeys(inputs) if earlier not in seen)
        seen.update(inputs)
    return dims.symbols_of(dim for value in values for dim in value.shape)
