"""Lowers the operations of a model in order."""

from __future__ import annotations

from collections.abc import Sequence

from ranvier.formats.nnapi.network import Network, Operand, blaming, operand_place
from ranvier.formats.nnapi.operator import OPERATIONS, NnapiOperator, omitted, signature_of
from ranvier.formats.nnapi.signature import Kind, rank_rule
from ranvier.graph import dims
from ranvier.graph.builder import Builder
from ranvier.graph.errors import ResultCode, ShapeError
from ranvier.ops.tensor import Tensor


def lower_network(
    network: Network, builder: Builder, arguments: Sequence[Tensor | None], subgraph: str = ""
) -> list[Tensor]:
    """The model's outputs, where an argument of None is omitted."""
    tensors: dict[int, Tensor] = {}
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
        operands, outputs = network.select(operation.inputs), network.select(operation.outputs)
        slots = signature_of(operation.type).match(operands, outputs)
        held = [network.operands[index].model or tensors.get(index) for index in operation.inputs]
        with builder.at(network.origin(position, subgraph)):
            for slot, given in zip(slots, held, strict=True):
                _check_input(*slot, given)
            names = [name for name, _ in slots]
            op = NnapiOperator(operation.type, builder, names, held, operands, outputs)
            made = OPERATIONS.lower(op)
            results = [made] if isinstance(made, Tensor) else made
            # A lowering may give optional outputs that the operation leaves off.
            for index, operand, result in zip(operation.outputs, outputs, results, strict=False):
                tensors[index] = _as_declared(operand, result, index)
    return [tensors[index] for index in network.outputs]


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
