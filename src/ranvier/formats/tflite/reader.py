"""Reads a TFLite file into plain records, and checks every index between them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ranvier.formats.flatbuffer import Buffer, Table
from ranvier.formats.tflite import schema
from ranvier.graph import types
from ranvier.graph.deferred import LEAST_DEFERRED_BYTES
from ranvier.graph.errors import LimitError, ModelError, UnsupportedError
from ranvier.graph.files import File, Span
from ranvier.graph.limits import MAX_OPERATORS, MAX_RANK
from ranvier.graph.origin import Origin
from ranvier.graph.types import Array, DType, Quantization, boolean, f32, i8, i32, i64, u8, u32, u64

Item = TypeVar("Item")
OMITTED = -1
# Types that the file packs several to a byte, and the type that holds one of them in a graph.
PACKED_TYPES = {"int4": (4, i8), "uint4": (4, u8), "int2": (2, i8)}
OPAQUE_TYPES = ("string", "resource", "variant")
_BLOCKWISE, _BLOCKWISE_FIELDS = 2, 4
_OTHER_DETAILS = {1: "custom", 3: "multi-axis"}
_INDEX_TYPES = {1: i32, 2: types.u16, 3: u8}
_VECTOR_SLOTS = {
    tag: [
        slot
        for slot, field in enumerate(fields.split())
        if field.endswith(("[]", ":text", ":bytes"))
    ]
    for tag, fields in schema.OPTIONS.values()
}


class Level(NamedTuple):
    """One dimension of a sparse tensor: dense, or compressed into segments of indices."""

    is_dense: bool
    size: int
    segments: Array
    indices: Array


class Sparsity(NamedTuple):
    traversal_order: tuple[int, ...]
    block_map: tuple[int, ...]
    levels: tuple[Level, ...]


class Blocks(NamedTuple):
    """Quantization by blocks of `shape` or, if that is empty, by runs of `size` along the rows.

    `scales` and `zero_points` are indices of tensors.
    """

    scales: int
    zero_points: int
    size: int
    shape: tuple[int, ...]

    def __repr__(self) -> str:
        return f"blocks of {list(self.shape) or self.size}"


class TensorInfo(NamedTuple):
    """A tensor as declared. `shape_signature` has -1 where an extent may change."""

    name: str
    type: str
    shape: tuple[int, ...]
    shape_signature: tuple[int, ...]
    has_rank: bool
    quantization: Quantization | None
    quantized_dimension: int
    # What replaces `quantization`: blocks, or the name of a kind that no operator takes.
    details: Blocks | str | None
    sparsity: Sparsity | None
    is_variable: bool
    data: Span

    @property
    def blocks(self) -> Blocks | None:
        return self.details if isinstance(self.details, Blocks) else None

    @property
    def dtype(self) -> DType:
        if self.type in PACKED_TYPES:
            return PACKED_TYPES[self.type][1]
        if self.type in OPAQUE_TYPES:
            raise UnsupportedError(
                f"tensor {self.name!r} has the type {self.type}, but only numbers are supported",
                remedy="export the numeric part of the model alone",
            )
        if self.type.startswith(("bfloat", "float8")):
            import ml_dtypes

            return np.dtype(getattr(ml_dtypes, self.type))
        return np.dtype(self.type)

    @property
    def integer_quantization(self) -> Quantization | None:
        """The quantization, unless it is a leftover on a float or a placeholder without a scale."""
        if self.quantization is None or "int" not in self.type:
            return None
        return None if self.quantization.scales == (0,) else self.quantization


class OperatorInfo(NamedTuple):
    """An operator. A custom one goes by its own name."""

    name: str
    is_custom: bool
    version: int
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    intermediates: tuple[int, ...]
    options_tag: int
    options: Table | None
    custom_options: memoryview

    def read_options(self, layout: str) -> dict[str, Any]:
        """The options, as the table of this name in `schema.OPTIONS`; defaults if it is another."""
        is_given = self.options_tag == schema.OPTIONS[layout][0]
        # Lowering reads options any number of times, so each reading has its own allowance.
        return read_fields(self.options.afresh() if self.options and is_given else None, layout)


class Subgraph(NamedTuple):
    name: str
    tensors: tuple[TensorInfo, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    operators: tuple[OperatorInfo, ...]


class Signature(NamedTuple):
    """An entry point: a subgraph, and the tensor behind each name of an input or output."""

    subgraph: int
    inputs: dict[str, int]
    outputs: dict[str, int]


class ModelFile:
    """A whole file. `metadata` maps the name of each entry to where its bytes are."""

    def __init__(self, file: File, name: str) -> None:
        self.name, self.contents = name, file
        with file.skimmed() as data:
            self._buffers = _find_buffers(Buffer(data, name), file)
        # The tables are decoded as they are needed, by when the file may have changed.
        large = (span for span in self._buffers if span.length >= LEAST_DEFERRED_BYTES)
        self._buffer = Buffer(file.without(large), name)
        root = self._buffer.root()
        if (version := root.scalar(0, u32)) != schema.VERSION:
            raise ModelError(
                f"the schema's version is {version}, not {schema.VERSION}",
                where=name,
                remedy="export the model again with a current converter",
            )
        subgraphs = root.tables(2)
        if sum(len(table.array(3, u32)) for table in subgraphs) > MAX_OPERATORS:
            raise LimitError(f"the model has over {MAX_OPERATORS:,} operators", where=name)
        self._codes = [_read_code(table) for table in root.tables(1)]
        self.subgraphs = tuple(map(self._read_subgraph, subgraphs))
        if not self.subgraphs:
            raise ModelError("the model has no graph", where=name)
        self.metadata = {
            entry.text(0): self._pick(self._buffers, entry.scalar(1, u32), "buffer")
            for entry in root.tables(6)
        }
        self.signatures = {table.text(2): self._read_signature(table) for table in root.tables(7)}

    def __reduce__(self) -> tuple[Any, ...]:
        return ModelFile, (self.contents, self.name)

    def subgraph(self, index: int) -> Subgraph:
        return self._pick(self.subgraphs, index, "subgraph")

    def origins(self, index: int, is_main: bool) -> tuple[Origin, ...]:
        """A subgraph's operators, each labelled with the name of its first result."""
        graph = self.subgraph(index)
        inside = "" if is_main else f"subgraph {index}"
        labels = (graph.tensors[o.outputs[0]].name if o.outputs else "" for o in graph.operators)
        return tuple(
            Origin(self.name, position, operator.name, label, inside)
            for position, (operator, label) in enumerate(zip(graph.operators, labels, strict=True))
        )

    def _pick(self, items: Sequence[Item], index: int, what: str) -> Item:
        if not 0 <= index < len(items):
            raise self._buffer.damaged(f"it refers to {what} {index}, but has {len(items)}")
        return items[index]

    def _read_subgraph(self, table: Table) -> Subgraph:
        tensors = tuple(map(self._read_tensor, table.tables(0)))
        inputs, outputs = table.numbers(1, i32), table.numbers(2, i32)
        operators = tuple(map(self._read_operator, table.tables(3)))
        used = {*inputs, *outputs}
        for operator in operators:
            used.update(operator.outputs, operator.intermediates)
            used.update(index for index in operator.inputs if index != OMITTED)
        for index in (min(used), max(used)) if used else ():
            self._pick(tensors, index, "tensor")
        return Subgraph(table.text(4), tensors, inputs, outputs, operators)

    def _read_tensor(self, table: Table) -> TensorInfo:
        name, shape, signature = table.text(3), table.numbers(0, i32), table.numbers(7, i32)
        if len(shape) > MAX_RANK:
            raise LimitError(
                f"tensor {name!r} has {len(shape)} dimensions; the limit is {MAX_RANK}",
                where=self.name,
            )
        if min(shape, default=0) < 0:
            raise self._buffer.damaged(f"tensor {name!r} has the shape {list(shape)}")
        if table.scalar(10, u32):
            raise UnsupportedError(
                f"the contents of tensor {name!r} are in another file",
                where=self.name,
                remedy="export the model with its weights inside it",
            )
        buffer, parameters, sparsity = table.scalar(2, u32), table.table(4), table.table(6)
        return TensorInfo(
            name=name,
            type=self._pick(schema.TENSOR_TYPES, table.scalar(1, u8), "element type"),
            shape=shape,
            shape_signature=signature if len(signature) == len(shape) else shape,
            has_rank=bool(table.scalar(8, boolean)),
            quantization=self._read_quantization(parameters, name, shape) if parameters else None,
            quantized_dimension=parameters.scalar(6, i32) if parameters else 0,
            details=_read_details(parameters) if parameters else None,
            sparsity=_read_sparsity(sparsity) if sparsity else None,
            is_variable=bool(table.scalar(5, boolean)),
            data=self._pick(self._buffers, buffer, "buffer")
            if buffer
            else Span(self.contents, 0, 0),
        )

    def _read_quantization(
        self, table: Table, name: str, shape: tuple[int, ...]
    ) -> Quantization | None:
        scales, zero_points = table.numbers(2, f32), table.numbers(3, i64)
        if not scales:
            return None
        if len(zero_points) == 1:
            zero_points *= len(scales)
        if len(zero_points) != len(scales):
            raise self._buffer.damaged(
                f"tensor {name!r} has {len(scales)} scales but {len(zero_points)} zero points"
            )
        if len(scales) == 1:
            return Quantization(scales, zero_points)
        # Old converters gave a bias the axis of its weights.
        axis = 0 if len(shape) == 1 else table.scalar(6, i32)
        if not 0 <= axis < len(shape) or shape[axis] != len(scales):
            raise self._buffer.damaged(
                f"tensor {name!r} of shape {list(shape)} has {len(scales)} scales on axis {axis}"
            )
        return Quantization(scales, zero_points, axis)

    def _read_operator(self, table: Table) -> OperatorInfo:
        name, is_custom, version = self._pick(self._codes, table.scalar(0, u32), "operator code")
        tag, options = table.scalar(3, u8), table.table(4)
        if second_tag := table.scalar(11, u8):
            tag, options = schema.SECOND_UNION + second_tag, table.table(12)
        custom_options = _bytes(table, inline=5, outside=9)
        # Options are decoded later, once for each operator, however many share them.
        vectors = [options.bytes(slot) for slot in _VECTOR_SLOTS.get(tag, ())] if options else []
        self._buffer.charge(sum(map(len, (custom_options, *vectors))))
        return OperatorInfo(
            name=name,
            is_custom=is_custom,
            version=version,
            inputs=table.numbers(1, i32),
            outputs=table.numbers(2, i32),
            intermediates=table.numbers(8, i32),
            options_tag=tag,
            options=options,
            custom_options=custom_options,
        )

    def _read_signature(self, table: Table) -> Signature:
        index = table.scalar(4, u32)
        inputs, outputs = (
            {entry.text(0): entry.scalar(1, u32) for entry in table.tables(slot)} for slot in (0, 1)
        )
        tensors = self.subgraph(index).tensors
        for tensor in (*inputs.values(), *outputs.values()):
            self._pick(tensors, tensor, "tensor")
        return Signature(index, inputs, outputs)


def _find_buffers(whole: Buffer, file: File) -> list[Span]:
    if whole.identifier != schema.IDENTIFIER:
        raise ModelError("the file is not a TFLite model", where=whole.name)
    return [Span(file, *_place(table, inline=0, outside=1)) for table in whole.root().tables(4)]


def _place(table: Table, inline: int, outside: int) -> tuple[int, int]:
    """The start and length of bytes in a vector or, in a large model, past the flatbuffer."""
    # The converter writes an offset of 1 for a buffer that it left empty.
    if (offset := table.scalar(outside, u64)) > 1:
        return offset, len(table.buffer.span(offset, table.scalar(outside + 1, u64)))
    return table.start(inline), len(table.bytes(inline))


def _bytes(table: Table, inline: int, outside: int) -> memoryview:
    return table.buffer.span(*_place(table, inline, outside))


def _read_code(table: Table) -> tuple[str, bool, int]:
    code = max(table.scalar(0, i8), table.scalar(3, i32))
    name = schema.BUILTINS[code] if 0 <= code < len(schema.BUILTINS) else f"builtin {code}"
    is_custom = name == "CUSTOM"
    return table.text(1) if is_custom else name, is_custom, table.scalar(2, i32, default=1)


def _read_details(parameters: Table) -> Blocks | str | None:
    kind, table = parameters.scalar(4, u8), parameters.table(5)
    if not kind or table is None:
        return None
    if kind != _BLOCKWISE or max(table.slots(), default=0) >= _BLOCKWISE_FIELDS:
        return _OTHER_DETAILS.get(kind, "unknown")
    scales, zero_points, size = (table.scalar(slot, i32) for slot in range(3))
    return Blocks(scales, zero_points, size, table.numbers(3, i32))


def _read_sparsity(table: Table) -> Sparsity:
    def indices(level: Table, slot: int) -> Array:
        dtype, holder = _INDEX_TYPES.get(level.scalar(slot, u8)), level.table(slot + 1)
        return np.zeros(0, i32) if dtype is None or holder is None else holder.array(0, dtype)

    levels = tuple(
        Level(level.scalar(0, i8) == 0, level.scalar(1, i32), indices(level, 2), indices(level, 4))
        for level in table.tables(2)
    )
    return Sparsity(table.numbers(0, i32), table.numbers(1, i32), levels)


def read_fields(table: Table | None, layout: str) -> dict[str, Any]:
    fields = (field.split(":") for field in schema.OPTIONS[layout][1].split())
    return {name: _read_field(table, slot, kind) for slot, (name, kind) in enumerate(fields)}


def _read_field(table: Table | None, slot: int, kind: str) -> Any:
    if kind == "text":
        return table.text(slot) if table else ""
    if kind == "bytes":
        return table.bytes(slot) if table else b""
    kind, _, default = kind.partition("=")
    dtype = boolean if kind == "bool" else getattr(types, kind.removesuffix("[]"))
    if kind.endswith("[]"):
        return table.numbers(slot, dtype) if table else ()
    return table.scalar(slot, dtype, int(default or 0)) if table else int(default or 0)
