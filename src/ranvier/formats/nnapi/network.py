"""A finished model as data: operands, which may refer to other models, and operations."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from ranvier.formats.nnapi.codes import OperandType, OperationType
from ranvier.graph.errors import Error
from ranvier.graph.lazy import cached_property
from ranvier.graph.origin import Origin
from ranvier.graph.types import (
    Array,
    DType,
    Quantization,
    boolean,
    f16,
    f32,
    i8,
    i16,
    i32,
    u8,
    u16,
    u32,
)

NAME = "NNAPI model"
DTYPES: dict[OperandType, DType] = {
    OperandType.FLOAT32: f32,
    OperandType.INT32: i32,
    OperandType.UINT32: u32,
    OperandType.BOOL: boolean,
    OperandType.FLOAT16: f16,
    OperandType.TENSOR_FLOAT32: f32,
    OperandType.TENSOR_FLOAT16: f16,
    OperandType.TENSOR_INT32: i32,
    OperandType.TENSOR_BOOL8: boolean,
    OperandType.TENSOR_QUANT8_ASYMM: u8,
    OperandType.TENSOR_QUANT8_ASYMM_SIGNED: i8,
    OperandType.TENSOR_QUANT8_SYMM: i8,
    OperandType.TENSOR_QUANT8_SYMM_PER_CHANNEL: i8,
    OperandType.TENSOR_QUANT16_ASYMM: u16,
    OperandType.TENSOR_QUANT16_SYMM: i16,
}
ASYMMETRIC = (
    OperandType.TENSOR_QUANT8_ASYMM,
    OperandType.TENSOR_QUANT8_ASYMM_SIGNED,
    OperandType.TENSOR_QUANT16_ASYMM,
)
SYMMETRIC = (OperandType.TENSOR_QUANT8_SYMM, OperandType.TENSOR_QUANT16_SYMM)


class Lifetime(Enum):
    """Where an operand gets its value. A variable is an input, or an operation's result."""

    VARIABLE = "variable"
    CONSTANT = "a constant"
    OMITTED = "omitted"
    MODEL = "a model"


@dataclass(frozen=True, eq=False)
class Operand:
    """An extent of 0 is unknown, and a tensor without extents has an unknown rank."""

    type: OperandType
    extents: tuple[int, ...]
    scale: float
    zero_point: int
    channels: Quantization | None = None
    lifetime: Lifetime = Lifetime.VARIABLE
    value: Array | None = None
    model: Network | None = None

    @property
    def dtype(self) -> DType:
        return DTYPES[self.type]

    @property
    def is_tensor(self) -> bool:
        return self.type.name.startswith("TENSOR_")

    @property
    def rank(self) -> int | None:
        return None if self.is_tensor and not self.extents else len(self.extents)

    @property
    def quantization(self) -> Quantization | None:
        if self.type in ASYMMETRIC + SYMMETRIC:
            return Quantization.per_tensor(self.scale, self.zero_point)
        return self.channels

    def admits(self, other: Operand) -> bool:
        """Whether one tensor could be both operands."""
        if (self.type, self.quantization) != (other.type, other.quantization):
            return False
        if self.rank is None or other.rank is None:
            return True
        pairs = zip(self.extents, other.extents, strict=False)
        return self.rank == other.rank and all(a == b or 0 in (a, b) for a, b in pairs)

    def __str__(self) -> str:
        extents = ", ".join(str(extent or "?") for extent in self.extents) or "*"
        scaling = f" (scale {self.scale:g}, zero point {self.zero_point})" if self.scale else ""
        return f"{self.type.name}[{extents}]{scaling}" if self.is_tensor else self.type.name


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


def referenced(operand: Operand) -> Network:
    assert operand.model is not None
    return operand.model
