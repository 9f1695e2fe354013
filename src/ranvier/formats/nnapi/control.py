"""IF and WHILE, whose blocks are other models."""

from __future__ import annotations

from collections.abc import Sequence

from ranvier.formats.nnapi.codes import OperandType
from ranvier.formats.nnapi.codes import OperationType as Op
from ranvier.formats.nnapi.network import DTYPES
from ranvier.formats.nnapi.operator import NnapiOperator, operation
from ranvier.formats.nnapi.signature import MASK, TENSORS, one_of
from ranvier.formats.nnapi.walk import lower_network
from ranvier.formats.recipes import control, ranks
from ranvier.graph.builder import Builder
from ranvier.ops.tensor import Tensor

_MODEL = one_of(OperandType.MODEL)
_ARGUMENT = one_of(*DTYPES).optional()
_RESULTS = {"output": one_of(*DTYPES).repeated()}


def _block(op: NnapiOperator, name: str) -> ranks.RankedBlock:
    """A referenced model as a function of those arguments that are not omitted."""
    origin, model = op.builder.facts.origin, op.model(name)
    subgraph = f"the {name} model of operator {origin.position}"
    subgraph += f" of {origin.subgraph}" if origin.subgraph else ""

    def block(builder: Builder, tensors: list[Tensor]) -> list[ranks.Ranked]:
        given = iter(tensors)
        arguments = [None if x is None else next(given) for x in op.every("argument")]
        return lower_network(model, builder, arguments, subgraph)

    return block


def _loop_block(op: NnapiOperator, name: str) -> control.Block:
    block = _block(op, name)
    return lambda *inner: [ranks.one_rank(x, "a loop's operand") for x in block(*inner)]


def _present(op: NnapiOperator) -> list[Tensor]:
    return [x for x in op.every("argument") if x is not None]


@operation(
    Op.IF,
    TENSORS,
    {"condition": MASK, "then": _MODEL, "else": _MODEL, "argument": _ARGUMENT.repeated(0)},
    _RESULTS,
)
def branch(op: NnapiOperator) -> Sequence[ranks.Ranked]:
    then, otherwise = _block(op, "then"), _block(op, "else")
    return ranks.branch(op.input("condition"), then, otherwise, _present(op))


@operation(
    Op.WHILE,
    TENSORS,
    {"condition": _MODEL, "body": _MODEL, "argument": _ARGUMENT.repeated()},
    _RESULTS,
)
def loop(op: NnapiOperator) -> Sequence[Tensor]:
    """The body gives the first arguments their next values, and the first of those are results."""
    carried, advance = len(op.model("body").outputs), _loop_block(op, "body")
    is_complete = all(x is not None for x in op.every("argument")[:carried])
    op.require(is_complete, because="an operand that the loop carries cannot be omitted")

    def body(builder: Builder, tensors: list[Tensor]) -> list[Tensor]:
        return [*advance(builder, tensors), *tensors[carried:]]

    return control.loop(_loop_block(op, "condition"), body, _present(op))
