"""TOSA flatbuffers as plain objects that can be changed, and written without any check."""

from dataclasses import dataclass, field
from functools import cache

import flatbuffers
import numpy as np

from ranvier.formats.flatbuffer import Buffer
from ranvier.formats.tosa import schema
from ranvier.formats.tosa.schema import (
    BlockField,
    OperatorField,
    RegionField,
    RootField,
    ShapeField,
    TensorField,
)
from ranvier.graph.types import boolean, i32, u32


@dataclass(eq=False)
class Tensor:
    """An unranked one has no shape. One of the element "shape" is a vector of sizes."""

    name: str
    shape: list | None
    element: str = "f32"
    data: bytes = b""
    variable: str | None = None


@dataclass(eq=False)
class Operator:
    """Attributes are by the schema's names. Enumerations are numbers."""

    kind: str
    inputs: list
    outputs: list
    attributes: dict = field(default_factory=dict)


@dataclass(eq=False)
class Block:
    name: str
    tensors: list
    operators: list
    inputs: list
    outputs: list


def read(data):
    """The blocks of a file."""
    return [
        Block(
            block.text(BlockField.NAME),
            [
                *map(_tensor, block.tables(BlockField.TENSORS)),
                *map(_shape, block.tables(BlockField.SHAPES)),
            ],
            list(map(_operator, block.tables(BlockField.OPERATORS))),
            block.texts(BlockField.INPUTS),
            block.texts(BlockField.OUTPUTS),
        )
        for region in Buffer(data, "model").root().tables(RootField.REGIONS)
        for block in region.tables(RegionField.BLOCKS)
    ]


def _tensor(table):
    name, is_unranked = table.text(TensorField.NAME), table.scalar(TensorField.IS_UNRANKED, boolean)
    is_variable = table.scalar(TensorField.IS_VARIABLE, boolean)
    return Tensor(
        name,
        None if is_unranked else list(table.numbers(TensorField.SHAPE, i32)),
        schema.ELEMENTS[table.scalar(TensorField.TYPE, u32)],
        bytes(table.bytes(TensorField.DATA)),
        table.text(TensorField.VARIABLE_NAME) if is_variable else None,
    )


def _shape(table):
    rank, data = table.scalar(ShapeField.RANK, u32), bytes(table.bytes(ShapeField.DATA))
    return Tensor(table.text(ShapeField.NAME), [rank], "shape", data)


def _operator(table):
    kind = schema.OPERATORS[table.scalar(OperatorField.CODE, u32)]
    options, names = table.table(OperatorField.ATTRIBUTES), schema.ATTRIBUTES.get(kind, ())
    attributes = {name: _attribute(options, slot, name) for slot, name in enumerate(names)}
    operands = table.texts(OperatorField.INPUTS), table.texts(OperatorField.OUTPUTS)
    return Operator(kind, *operands, attributes)


def _attribute(table, slot, name):
    if name in schema.LISTS:
        return list(table.numbers(slot, i32))
    if name in schema.FLAGS:
        return bool(table.scalar(slot, boolean))
    if name in schema.ENUMERATIONS or name == "axis":
        return table.scalar(slot, i32)
    return bytes(table.bytes(slot)) if name.endswith("_val") else table.text(slot)


def write(blocks):
    """The file. An operator that is listed many times is stored once."""
    builder = flatbuffers.Builder()

    def stored(value):
        """The offset of a string, bytes, a table given as a tuple of fields, or a list."""
        if isinstance(value, str):
            return builder.CreateString(value)
        if isinstance(value, bytes):
            return builder.CreateByteVector(value)
        if isinstance(value, Operator):
            return operator(value)
        if isinstance(value, tuple):
            return table(value)
        if all(isinstance(item, int) for item in value):
            return builder.CreateNumpyVector(np.array(value).astype(i32))
        offsets = list(map(stored, value))
        builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()

    def table(fields):
        """Numbers take four bytes. A flag or a tag reads as the lowest of them."""
        offsets = [value is None or isinstance(value, int) or stored(value) for value in fields]
        builder.StartObject(len(fields))
        for slot, (value, offset) in enumerate(zip(fields, offsets, strict=True)):
            if isinstance(value, int):
                builder.PrependUint32Slot(slot, value % 2**32, None)
            elif value is not None:
                builder.PrependUOffsetTRelativeSlot(slot, offset, None)
        return builder.EndObject()

    @cache
    def operator(op):
        code = schema.OPERATORS.index(op.kind)
        options = tuple(map(op.attributes.get, schema.ATTRIBUTES.get(op.kind, ())))
        return table((code, code, options, op.inputs, op.outputs))

    version, regions = (1, 0, 0, False), [(block.name, [_fields(block)]) for block in blocks]
    builder.Finish(table((version, regions)), b"TOSA")
    return bytes(builder.Output())


def _fields(block):
    tensors, shapes = [], []
    for x in block.tensors:
        if x.element == "shape":
            shapes.append((x.name, x.shape[0], x.data))
        else:
            code, flags = (
                schema.ELEMENTS.index(x.element),
                (x.variable is not None, x.shape is None),
            )
            tensors.append((x.name, x.shape, code, x.data, *flags, x.variable))
    return block.name, block.operators, tensors, block.inputs, block.outputs, shapes
