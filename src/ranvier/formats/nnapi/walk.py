"""Lowers the operations of a model in order."""

from __future__ import annotations

from collections.abc import Sequence

from ranvier.formats.nnapi.network import Network, Operand, Operation, blaming, operand_place
from ranvier.formats.nnapi.operator import OPERATIONS, NnapiOperator, omitted, signature_of
from ranvier.formats.nnapi.signature import Kind, rank_rule
from ranvier.formats.recipes import ranks
from ranvier.formats.recipes.ranks import Alternatives, Ranked
from ranvier.graph import dims
from ranvier.graph.builder import Builder
from ranvier.graph.errors import ResultCode, ShapeError
from ranvier.ops.tensor import Tensor


def lower_network(
    network: Network, builder: Builder, arguments: Sequence[Tensor | None], subgraph: str = ""
) -> list[Ranked]:
    """The model's outputs, where an argument of None is omitted."""
    tensors: dict[int, Ranked] = {}
    for index, operand in network.constants.items():
        value = builder.constant(operand.value, name=operand_name(index))
        tensors[index] = Tensor(builder, value, operand.quantization)
    for index, argument in zip(network.inputs, arguments, strict=True):
        if argument is not None:
            with blaming(operand_place(index)):
                _check_declared_shape(network.operands[index], argument)
            tensors[index] = argument

    for position in network.order:
        operation = network.operations[position]
        with builder.at(network.origin(position, subgraph)):
            given = [tensors.get(index) for index in operation.inputs]
            results = _lower(network, operation, builder, given)
            for index, result in zip(operation.outputs, results, strict=True):
                tensors[index] = _conformed(network.operands[index], result, index)
    return [tensors[index] for index in network.outputs]


def _lower(
    network: Network, operation: Operation, builder: Builder, given: Sequence[Ranked | None]
) -> Sequence[Ranked]:
    if unsettled := [x for x in given if isinstance(x, Alternatives)]:
        return ranks.in_each_case(
            unsettled,
            lambda case: _lower(network, operation, case, [x and case.take(x) for x in given]),
        )
    operands, outputs = network.select(operation.inputs), network.select(operation.outputs)
    slots = signature_of(operation.type).match(operands, outputs)
    held = [x if isinstance(x, Tensor) else o.model for o, x in zip(operands, given, strict=True)]
    for slot, each in zip(slots, held, strict=True):
        _check_input(*slot, each)
    names = [name for name, _ in slots]
    made = OPERATIONS.lower(NnapiOperator(operation.type, builder, names, held, operands, outputs))
    # A lowering may give optional outputs that the operation leaves off.
    return [made] if isinstance(made, Ranked) else made[: len(outputs)]


def _conformed(operand: Operand, result: Ranked, index: int) -> Ranked:
    if isinstance(result, Tensor):
        return _as_declared(operand, result, index)
    return ranks.in_each_case([result], lambda c: [_as_declared(operand, c.take(result), index)])[0]


def operand_name(index: int) -> str:
    return f"operand_{index}"


def _check_input(name: str, kind: Kind, given: Tensor | Network | None) -> None:
    if given is None and not kind.may_be_omitted:
        raise omitted(name)
    if isinstance(given, Tensor) and given.rank not in kind.ranks:
        raise ShapeError(f"{name} {rank_rule(kind)}, but is {given.type}")


def _check_declared_shape(operand: Operand, tensor: Tensor) -> None:
    if operand.rank is None:
        return
    facts = tensor.builder.facts
    because = f"an operand that is declared {operand} cannot be {tensor.type}"
    facts.require(tensor.rank == operand.rank, because=because)
    for declared, extent in zip(operand.extents, tensor.shape, strict=True):
        if declared:
            facts.require(dims.equals(extent, declared), because=because)


def _as_declared(operand: Operand, result: Tensor, index: int) -> Tensor:
    if operand.is_tensor and result.rank == 0:
        result = result.reshape(1)
    try:
        _check_declared_shape(operand, result)
        if result.quantization and operand.quantization != result.quantization:
            raise ShapeError(
                f"the result keeps the scale {result.quantization.scale:g} and the zero point"
                f" {result.quantization.zero_point}, but is declared {operand}",
                remedy=f"give operand {index} the same",
            )
    except ShapeError as error:
        error.code = ResultCode.OP_FAILED
        raise
    if operand.extents:
        pairs = zip(operand.extents, result.shape, strict=True)
        result = result.reshape(*(declared or extent for declared, extent in pairs))
    result = result.cast(operand.dtype).quantized_as(operand.quantization)
    result.value.name = result.value.name or operand_name(index)
    return result
