"""NNAPI's model builder. The model that it finishes is an ordinary `ranvier.Model`."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from enum import IntEnum
from typing import Any, TypeVar

from ranvier.formats.nnapi import finishing, operands
from ranvier.formats.nnapi.codes import OperandType, OperationType
from ranvier.formats.nnapi.network import NAME, Lifetime, Operand, Operation, blaming, operand_place
from ranvier.formats.nnapi.operator import signature_of
from ranvier.formats.nnapi.source import NnapiSource
from ranvier.graph.errors import InputError, LimitError, ResultCode, StateError
from ranvier.graph.limits import MAX_OPERATORS
from ranvier.graph.origin import Origin
from ranvier.graph.types import Array, boolean, u8
from ranvier.model import Model, internals
from ranvier.runtime import memory

_Code = TypeVar("_Code", bound=IntEnum)


class ModelBuilder:
    """Collects operands and operations, each numbered in the order added.

    A call that is refused raises a `ranvier.Error` whose `code` is NNAPI's, and changes nothing.
    After `finish`, even one that failed, every call is refused.
    """

    def __init__(self) -> None:
        self._operands: list[Operand] = []
        self._operations: list[Operation] = []
        self._inputs: tuple[int, ...] = ()
        self._outputs: tuple[int, ...] = ()
        self._finished = self._is_relaxed = False

    def add_operand(
        self,
        type: OperandType | int,
        dimensions: Iterable[int] | None = (),
        scale: float = 0.0,
        zero_point: int = 0,
    ) -> int:
        """The new operand's index. An extent of 0 is unknown, and so is a tensor's rank if it
        has no dimensions."""
        index = len(self._operands)
        with self._changing(operand_place(index)):
            extents = () if dimensions is None else _integers(dimensions, "the dimensions")
            zero_point = _integer(zero_point, "a zero point")
            operand = operands.declare(_code(OperandType, type), extents, scale, zero_point)
        self._operands.append(operand)
        return index

    def set_operand_value(self, index: int, value: Any) -> None:
        """Make the operand a constant, copied from numbers or memory, or omit it with None."""
        with self._changing(operand_place(index)):
            operand = self._operand(index)
            if memory.is_pool(value):
                # An error's traceback would keep a view, and the pool could then not be closed.
                operands.expect_bytes(operand, _bytes_of(value).size)
                value = _bytes_of(value).view(u8 if operand.dtype == boolean else operand.dtype)
            self._operands[index] = operands.with_value(operand, value)

    def set_operand_value_from_model(self, index: int, model: Model) -> None:
        """Make a MODEL operand refer to a finished model: a branch, a condition or a body."""
        with self._changing(operand_place(index)):
            if isinstance(model, ModelBuilder):
                raise StateError("a builder is not a model", remedy="pass what its finish returns")
            _present(model, "a model")
            source = internals.source(model) if isinstance(model, Model) else None
            if not isinstance(source, NnapiSource):
                raise InputError("only a model from a ModelBuilder can be referred to")
            operand = self._operand(index)
            if operand.type is not OperandType.MODEL:
                raise InputError(f"only a MODEL can refer to a model, but this is {operand}")
            self._operands[index] = replace(operand, lifetime=Lifetime.MODEL, model=source.network)

    def set_operand_channel_quantization(self, index: int, channel_dim: int, scales: Any) -> None:
        """Give a TENSOR_QUANT8_SYMM_PER_CHANNEL operand one scale per place along a dimension."""
        with self._changing(operand_place(index)):
            axis = _integer(channel_dim, "the channel dimension")
            scales = _present(scales, "the scales")
            self._operands[index] = operands.with_channels(self._operand(index), axis, scales)

    def relax_float32_to_float16(self, allow: bool) -> None:
        """Allow float32 to be computed as float16. The default precision is then "fast"."""
        self._expect_building()
        self._is_relaxed = bool(allow)

    def add_operation(
        self, type: OperationType | int, inputs: Iterable[int], outputs: Iterable[int]
    ) -> None:
        """Operations may be added in any order."""
        position = len(self._operations)
        with self._changing(NAME):
            code = _code(OperationType, type)
        with blaming(Origin(NAME, position, code.name)):
            if position >= MAX_OPERATORS:
                raise LimitError(f"a model may have at most {MAX_OPERATORS:,} operations")
            taken, given = _integers(inputs, "the inputs"), _integers(outputs, "the outputs")
            signature_of(code).match([*map(self._operand, taken)], [*map(self._operand, given)])
        self._operations.append(Operation(code, taken, given))

    def identify_inputs_and_outputs(self, inputs: Iterable[int], outputs: Iterable[int]) -> None:
        """The operands that an execution binds, in its order."""
        with self._changing(NAME):
            taken, given = _integers(inputs, "the inputs"), _integers(outputs, "the outputs")
            for index, count in Counter(taken + given).items():
                lifetime = self._operand(index).lifetime
                if count > 1:
                    raise InputError(f"operand {index} is listed more than once")
                if lifetime is not Lifetime.VARIABLE:
                    raise InputError(f"operand {index} is {lifetime.value} already")
        self._inputs, self._outputs = taken, given

    def finish(self) -> Model:
        with self._changing(NAME):
            self._finished = True
            whole = finishing.finish(self._operands, self._operations, self._inputs, self._outputs)
        return Model(NnapiSource(whole, self._is_relaxed))

    def _expect_building(self) -> None:
        if self._finished:
            raise StateError(
                "finish has been called on this builder", where=NAME, remedy="start a new one"
            )

    @contextmanager
    def _changing(self, where: str) -> Iterator[None]:
        self._expect_building()
        with blaming(where):
            yield

    def _operand(self, index: int) -> Operand:
        count = len(self._operands)
        if not 0 <= _integer(index, "an operand's index") < count:
            raise InputError(f"there is no operand {index}: {count} have been added")
        return self._operands[index]


def _bytes_of(pool: Any) -> Array:
    is_strided = isinstance(pool, memoryview) and not pool.c_contiguous
    return memory.region(bytes(pool) if is_strided else pool)


def _present(argument: Any, what: str) -> Any:
    if argument is None:
        raise InputError(f"{what} cannot be None", code=ResultCode.UNEXPECTED_NULL)
    return argument


def _integer(number: Any, what: str) -> int:
    try:
        return operator.index(_present(number, what))
    except TypeError:
        raise InputError(f"{what} must be an integer, not {number!r}") from None


def _integers(numbers: Any, what: str) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, _present(numbers, what)))
    except TypeError:
        raise InputError(f"{what} must be a list of integers, not {numbers!r}") from None


def _code(kind: type[_Code], code: Any) -> _Code:
    number = _integer(code, f"an {kind.__name__}")
    try:
        return kind(number)
    except ValueError:
        raise InputError(
            f"{number} is not an {kind.__name__}; OEM and extension codes are not supported",
            remedy=f"use a member of nnapi.{kind.__name__}",
        ) from None
