"""IF and WHILE, whose blocks are other models."""

from __future__ import annotations

from collections.abc import Sequence

from ranvier.formats.nnapi.call import Call, lower_network
from ranvier.formats.nnapi.codes import OperandType
from ranvier.formats.nnapi.codes import OperationType as Op
from ranvier.formats.nnapi.operands import DTYPES
from ranvier.formats.nnapi.signature import MASK, TENSORS, one_of, operation
from ranvier.formats.recipes import control
from ranvier.graph.builder import Builder
from ranvier.ops.tensor import Tensor

_MODEL = one_of(OperandType.MODEL)
_ARGUMENT = one_of(*DTYPES).optional()
_RESULTS = {"output": one_of(*DTYPES).repeated()}


def _block(call: Call, name: str) -> control.Block:
    """A referenced model as a function of those arguments that are not omitted."""
    origin = call.builder.facts.origin
    subgraph = f"the {name} model of operator {origin.position}"
    subgraph += f" of {origin.subgraph}" if origin.subgraph else ""

    def block(builder: Builder, tensors: list[Tensor]) -> list[Tensor]:
        given = iter(tensors)
        arguments = [None if x is None else next(given) for x in call.every("argument")]
        return lower_network(call.model(name), builder, arguments, subgraph)

    return block


def _present(call: Call) -> list[Tensor]:
    return [x for x in call.every("argument") if x is not None]


@operation(
    Op.IF,
    TENSORS,
    {"condition": MASK, "then": _MODEL, "else": _MODEL, "argument": _ARGUMENT.repeated(0)},
    _RESULTS,
)
def branch(call: Call) -> Sequence[Tensor]:
    then, otherwise = _block(call, "then"), _block(call, "else")
    return control.branch(call.stored("condition"), then, otherwise, _present(call))


@operation(
    Op.WHILE,
    TENSORS,
    {"condition": _MODEL, "body": _MODEL, "argument": _ARGUMENT.repeated()},
    _RESULTS,
)
def loop(call: Call) -> Sequence[Tensor]:
    """The body gives the first arguments their next values, and the first of those are results."""
    carried, advance = len(call.model("body").outputs), _block(call, "body")
    is_complete = all(x is not None for x in call.every("argument")[:carried])
    call.require(is_complete, "an operand that the loop carries cannot be omitted")

    def body(builder: Builder, tensors: list[Tensor]) -> list[Tensor]:
        return [*advance(builder, tensors), *tensors[carried:]]

    return control.loop(_block(call, "condition"), body, _present(call))
