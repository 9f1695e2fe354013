"""The checks that finishing a model makes."""

from __future__ import annotations

import heapq
from collections.abc import Sequence

from ranvier.formats.nnapi.codes import OperandType, OperationType
from ranvier.formats.nnapi.network import (
    Lifetime,
    Network,
    Operand,
    Operation,
    blaming,
    operand_place,
    referenced,
)
from ranvier.formats.nnapi.operands import check_quantization
from ranvier.graph.errors import InputError, LimitError
from ranvier.graph.limits import MAX_NESTING, MAX_OPERATORS

_FLAG = Operand(OperandType.TENSOR_BOOL8, (1,), 0.0, 0)


def finish(
    operands: Sequence[Operand],
    operations: Sequence[Operation],
    inputs: Sequence[int],
    outputs: Sequence[int],
) -> Network:
    if not operations:
        raise InputError("the model has no operations", remedy="call add_operation before finish")
    if not outputs:
        raise InputError("the model has no outputs", remedy="call identify_inputs_and_outputs")
    nesting, weight = _measure(operands, operations)
    writers: dict[int, list[int]] = {}
    for position, operation in enumerate(operations):
        for index in operation.outputs:
            writers.setdefault(index, []).append(position)
    roles = dict.fromkeys(inputs, "an input") | dict.fromkeys(outputs, "an output")
    for index, operand in enumerate(operands):
        with blaming(operand_place(index)):
            _check_operand(operand, roles.get(index), writers.get(index, []))
    order = _sort(operations, writers)
    network = Network(
        tuple(operands), tuple(operations), tuple(inputs), tuple(outputs), order, nesting, weight
    )
    for position, operation in enumerate(operations):
        if check := _CONTROL_CHECKS.get(operation.type):
            with blaming(network.origin(position)):
                check(network.select(operation.inputs), network.select(operation.outputs))
    return network


def _measure(operands: Sequence[Operand], operations: Sequence[Operation]) -> tuple[int, int]:
    """The nesting and the weight, which must be within the limits."""
    models = {index: operand.model for index, operand in enumerate(operands) if operand.model}
    nesting = max((model.nesting + 1 for model in models.values()), default=0)
    if nesting > MAX_NESTING:
        raise LimitError(f"models refer to each other more than {MAX_NESTING} deep")
    used = (models[index] for each in operations for index in each.inputs if index in models)
    weight = len(operations) + sum(model.weight for model in used)
    if weight > MAX_OPERATORS:
        raise LimitError(f"with the models it refers to, it has over {MAX_OPERATORS:,} operations")
    return nesting, weight


def _check_operand(operand: Operand, role: str | None, writers: list[int]) -> None:
    check_quantization(operand)
    if operand.type is OperandType.TENSOR_QUANT8_SYMM_PER_CHANNEL and operand.channels is None:
        raise InputError(
            "it has no scales for its channels", remedy="call set_operand_channel_quantization"
        )
    if operand.type is OperandType.MODEL and operand.model is None:
        raise InputError("it refers to no model", remedy="call set_operand_value_from_model")
    has_value = operand.lifetime is not Lifetime.VARIABLE
    if has_value and role:
        raise InputError(f"it is both {role} and {operand.lifetime.value}")
    if has_value or role == "an input":
        if writers:
            raise InputError(
                f"it is {role or operand.lifetime.value}, but operation {writers[0]} writes it"
            )
    elif not writers:
        raise InputError(
            "nothing writes it", remedy="give it a value, or make it an input or a result"
        )
    elif len(writers) > 1:
        raise InputError(f"it is written more than once, by operations {writers}")


def _sort(operations: Sequence[Operation], writers: dict[int, list[int]]) -> tuple[int, ...]:
    """An order that can run, and is the order added if that can."""
    readers: list[list[int]] = [[] for _ in operations]
    waiting = []
    for position, operation in enumerate(operations):
        sources = {writers[index][0] for index in operation.inputs if index in writers}
        waiting.append(len(sources))
        for source in sources:
            readers[source].append(position)
    ready, order = [position for position, count in enumerate(waiting) if not count], []
    while ready:
        order.append(heapq.heappop(ready))
        for reader in readers[order[-1]]:
            waiting[reader] -= 1
            if not waiting[reader]:
                heapq.heappush(ready, reader)
    if len(order) < len(operations):
        stuck = [position for position, count in enumerate(waiting) if count]
        raise InputError(f"the operations form a cycle, which holds up those at {stuck[:10]}")
    return tuple(order)


def _check_if(inputs: list[Operand], outputs: list[Operand]) -> None:
    condition, then, otherwise, *arguments = inputs
    _check_flag([condition])
    for name, model in (("then", referenced(then)), ("else", referenced(otherwise))):
        _check_boundary(f"the {name} model's input", model.select(model.inputs), arguments)
        _check_boundary(f"the {name} model's output", model.select(model.outputs), outputs)


def _check_while(inputs: list[Operand], outputs: list[Operand]) -> None:
    condition, body, arguments = referenced(inputs[0]), referenced(inputs[1]), inputs[2:]
    _check_flag(condition.select(condition.outputs))
    _check_boundary("the condition's input", condition.select(condition.inputs), arguments)
    _check_boundary("the body's input", body.select(body.inputs), arguments)
    results = body.select(body.outputs)
    _check_boundary("the body's output", results, arguments[: len(results)])
    _check_boundary("the body's output", results[: len(outputs)], outputs)


def _check_flag(operands: list[Operand]) -> None:
    if [(flag.type, flag.extents) for flag in operands] != [(_FLAG.type, _FLAG.extents)]:
        raise InputError(f"a condition is one {_FLAG}, not {' and '.join(map(str, operands))}")


def _check_boundary(what: str, inner: list[Operand], outer: list[Operand]) -> None:
    if len(inner) != len(outer):
        raise InputError(f"{what}s number {len(inner)}, but the operation has {len(outer)}")
    for position, (inside, outside) in enumerate(zip(inner, outer, strict=True)):
        if not inside.admits(outside):
            raise InputError(f"{what} {position} is {inside}, but the operation has {outside}")


_CONTROL_CHECKS = {OperationType.IF: _check_if, OperationType.WHILE: _check_while}
