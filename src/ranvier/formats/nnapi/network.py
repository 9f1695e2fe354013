"""A finished model, and the checks that finishing makes."""

from __future__ import annotations

import hashlib
import heapq
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from ranvier.formats.nnapi.codes import OperandType, OperationType
from ranvier.formats.nnapi.operands import Lifetime, Operand, check_quantization
from ranvier.graph.errors import Error, InputError, LimitError
from ranvier.graph.lazy import cached_property
from ranvier.graph.limits import MAX_NESTING, MAX_OPERATORS
from ranvier.graph.origin import Origin

NAME = "NNAPI model"
_FLAG = Operand(OperandType.TENSOR_BOOL8, (1,), 0.0, 0)


class Operation(NamedTuple):
    type: OperationType
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Network:
    """Operations are in the order added; `order` has their positions in one that can run."""

    operands: tuple[Operand, ...]
    operations: tuple[Operation, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    order: tuple[int, ...]
    nesting: int
    # The number of operations, with those of a referenced model counted once for each use.
    weight: int

    def select(self, indices: Sequence[int]) -> list[Operand]:
        return [self.operands[index] for index in indices]

    def origin(self, position: int, subgraph: str = "") -> Origin:
        return Origin(NAME, position, self.operations[position].type.name, subgraph=subgraph)

    @cached_property
    def constants(self) -> dict[int, Operand]:
        """Those that an operation reads."""
        read = {index: self.operands[index] for each in self.operations for index in each.inputs}
        return {index: operand for index, operand in read.items() if operand.value is not None}

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr((self.operations, self.inputs, self.outputs)).encode())
        for operand in self.operands:
            model = operand.model and operand.model.fingerprint
            facts = operand.type, operand.extents, operand.scale, operand.zero_point
            digest.update(repr((*facts, operand.channels, operand.lifetime, model)).encode())
            if operand.value is not None:
                digest.update(operand.value.tobytes())
        return digest.hexdigest()


@contextmanager
def blaming(where: object) -> Iterator[None]:
    """Say where the errors raised inside the block are."""
    try:
        yield
    except Error as error:
        error.where = error.where or str(where)
        raise


def operand_place(index: int) -> str:
    return f"{NAME}, operand {index}"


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


def referenced(operand: Operand) -> Network:
    assert operand.model is not None
    return operand.model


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
