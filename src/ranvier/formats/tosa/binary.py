"""Reads a module from a TOSA flatbuffer."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from typing import Any

import numpy as np

from ranvier.formats.calls import check_calls
from ranvier.formats.flatbuffer import Buffer, Table
from ranvier.formats.tosa.elements import BLOCK_SCALED, BLOCK_SIZE, can_run, dtype_of, unpack
from ranvier.formats.tosa.module import (
    ACCESSES,
    CONTROL_FLOW,
    VERSIONS,
    Block,
    Elided,
    Function,
    Module,
    Name,
    Operation,
    Type,
    check_operator_count,
    unknown_version,
)
from ranvier.formats.tosa.schema import (
    ATTRIBUTES,
    ELEMENTS,
    ENUMERATIONS,
    FEATURES_SLOT,
    FLAGS,
    KNOWN_FEATURES,
    LISTS,
    OPERATORS,
    BlockField,
    OperatorField,
    RegionField,
    RootField,
    ShapeField,
    TensorField,
)
from ranvier.graph.errors import Error, LimitError, ModelError, UnsupportedError
from ranvier.graph.limits import MAX_RANK
from ranvier.graph.origin import Origin
from ranvier.graph.types import Array, boolean, i32, u8, u32, u64

_MAIN = "main"
# The limit of TOSA's level 8K, and of Arm's reference model at any level.
_MOST_AXES = 6
_MOST_SIZES = 4 * MAX_RANK


def read_binary(data: bytes, name: str) -> Module:
    return _Reader(Buffer(data, name)).module()


class _Reader:
    def __init__(self, buffer: Buffer) -> None:
        self._buffer = buffer
        self._variables: dict[str, Name] = {}
        self._tables: dict[str, Table] = {}

    def module(self) -> Module:
        root = self._buffer.root()
        version = _version(root)
        blocks = [
            (region.text(RegionField.NAME), block)
            for region in root.tables(RootField.REGIONS)
            for block in region.tables(RegionField.BLOCKS)
        ]
        if not blocks:
            raise ModelError("the file has no graph")
        # Operators refer to a subgraph by the name of its region, or in some files of its block.
        self._tables = {block.text(BlockField.NAME): block for _, block in reversed(blocks)}
        self._tables.update(reversed(blocks))
        main = self._tables.get(_MAIN, blocks[0][1])
        check_operator_count(sum(len(b.array(BlockField.OPERATORS, u32)) for _, b in blocks))
        check_calls(main, self._subgraphs)
        body = self._block(main, "")
        outputs = tuple(Name(x.text, x.type) for x in body.results)
        function = Function(body, tuple(x.text for x in body.parameters), outputs)
        return Module({_MAIN: function}, self._variables, is_draft=version > VERSIONS[0])

    def _subgraphs(self, block: Table) -> tuple[int, list[Table]]:
        """The number of operators, and each subgraph that they name. Those are read once a use."""
        entries = block.tables(BlockField.OPERATORS)
        owners = (entry for entry in entries if _kind(entry) in CONTROL_FLOW)
        options = filter(None, (owner.table(OperatorField.ATTRIBUTES) for owner in owners))
        titles = (table.text(slot) for table in options for slot in (0, 1))
        return len(entries), [self._tables[title] for title in titles if title in self._tables]

    def _block(self, table: Table, title: str) -> Block:
        names = self._names(table)

        def find(texts: Sequence[str]) -> tuple[Name, ...]:
            for text in texts:
                if text not in names:
                    raise ModelError(f"the tensor {text!r} is used but not declared")
            return tuple(names[text] for text in texts)

        parameters = find(table.texts(BlockField.INPUTS))
        if len(set(parameters)) < len(parameters) or any(map(self._is_variable, parameters)):
            raise ModelError("a graph's inputs must differ from each other and from its variables")
        for parameter in parameters:
            parameter.contents = None
        operations = []
        for position, entry in enumerate(table.tables(BlockField.OPERATORS)):
            kind, outputs = _kind(entry), entry.texts(OperatorField.OUTPUTS)
            origin = Origin(self._buffer.name, position, kind.upper(), "".join(outputs[:1]), title)
            try:
                operands = find(entry.texts(OperatorField.INPUTS))
                operation = Operation(kind, origin, operands, find(outputs))
                self._complete(operation, entry)
            except Error as error:
                error.where = error.where or str(origin)
                raise
            operations += self._with_variables(operation)
        results = find(table.texts(BlockField.OUTPUTS))
        results = self._read_variables(results, Origin(self._buffer.name, -1, ""), operations)
        block = Block(parameters, _in_order(operations), results)
        if block.captured:
            raise ModelError(f"no operator makes the tensor {block.captured[0].text!r}")
        return block

    def _names(self, block: Table) -> dict[str, Name]:
        names = {}
        for tensor in block.tables(BlockField.TENSORS):
            name = self._tensor(tensor)
            key = name.text
            if tensor.scalar(TensorField.IS_VARIABLE, boolean):
                name.text = tensor.text(TensorField.VARIABLE_NAME) or key
                name = self._variables.setdefault(name.text, name)
            names[key] = name
        for shape in block.tables(BlockField.SHAPES):
            rank, raw = shape.scalar(ShapeField.RANK, u32), shape.array(ShapeField.DATA, u8)
            if rank > _MOST_SIZES:
                raise LimitError(f"a shape has {rank} elements; the limit is {_MOST_SIZES}")
            contents = unpack(raw, "shape", (rank,)) if len(raw) else None
            text = shape.text(ShapeField.NAME)
            names[text] = Name(text, Type("shape", (rank,)), contents)
        return names

    def _tensor(self, table: Table) -> Name:
        text, extents = table.text(TensorField.NAME), table.numbers(TensorField.SHAPE, i32)
        if len(extents) > _MOST_AXES:
            raise LimitError(f"{text!r} has {len(extents)} dimensions; TOSA allows {_MOST_AXES}")
        if min(extents, default=0) < -1:
            raise ModelError(f"{text!r} has the shape {list(extents)}")
        _expect_fields(table, len(TensorField), f"the tensor {text!r}")
        element, spelling = _element(table)
        is_unranked = table.scalar(TensorField.IS_UNRANKED, boolean)
        shape = None if is_unranked else tuple(n if n >= 0 else None for n in extents)
        type = Type(element, shape, spelling=spelling)
        if element == "shape":
            raise ModelError(f"the shape {text!r} is listed among the tensors")
        raw = table.array(TensorField.DATA, u8)
        # A file of over 2 GB keeps its constants after the flatbuffer.
        if (offset := table.scalar(TensorField.OFFSET, u64)) > 1:
            raw = np.frombuffer(self._buffer.span(offset, table.scalar(TensorField.SIZE, u64)), u8)
        if not len(raw) or not can_run(element):
            return Name(text, type)
        if type.fixed_shape is None:
            raise ModelError(f"the constant {text!r} must have a fixed shape, not {type}")
        return Name(text, type, self._contents(raw, element, type.fixed_shape))

    def _contents(self, raw: Array, element: str, shape: tuple[int, ...]) -> Array:
        if element in ("i1", "i4", "i48"):
            self._buffer.charge(len(raw))
        if element == "i4":
            raw = np.stack([raw & 0xF, raw >> 4], axis=-1).ravel()
        return unpack(raw, element, shape)

    def _complete(self, operation: Operation, entry: Table) -> None:
        """Give the operation its attributes, its subgraphs or its constant."""
        table, fields = entry.table(OperatorField.ATTRIBUTES), ATTRIBUTES.get(operation.kind)
        _expect_fields(entry, len(OperatorField), "the operator")
        if table is not None and operation.kind in OPERATORS:
            _expect_fields(table, len(fields or ()), "the operator's attributes")
        if fields:
            tag = entry.scalar(OperatorField.ATTRIBUTES_TAG, u8)
            if table is None or tag != entry.scalar(OperatorField.CODE, u32):
                raise ModelError("the operator does not have its own kind of attributes")
            for slot, field in enumerate(fields):
                if field.endswith("_graph"):
                    operation.regions += (self._subgraph(table.text(slot)),)
                elif (value := _attribute(table, slot, field, operation)) is not None:
                    operation.attributes[field] = value
        is_constant = operation.kind in ("const", "const_shape")
        for result in operation.results:
            if is_constant and not can_run(result.type.element):
                operation.attributes["values"] = Elided(result.text, result.type)
            elif is_constant and result.type.shape == (0,):
                operation.attributes["values"] = np.zeros(0, dtype_of(result.type.element))
            elif is_constant and result.contents is not None:
                operation.attributes["values"] = result.contents
            if not self._is_variable(result):
                result.contents = None

    def _subgraph(self, title: str) -> Block:
        if title not in self._tables:
            raise ModelError(f"the file has no subgraph {title!r}")
        return self._block(self._tables[title], title)

    def _is_variable(self, name: Name) -> bool:
        return self._variables.get(name.text) is name

    def _stand_ins(self, names: Sequence[Name]) -> tuple[Name, ...]:
        """The names, with a new value in the place of each variable."""
        return tuple(Name(x.text, x.type) if self._is_variable(x) else x for x in names)

    def _read_variables(
        self, names: Sequence[Name], origin: Origin, operations: list[Operation]
    ) -> tuple[Name, ...]:
        values = self._stand_ins(names)
        for name, value in zip(names, values, strict=True):
            if value is not name:
                read = Operation("variable_read", origin, (), (value,), {"name": name.text})
                operations.append(read)
        return values

    def _with_variables(self, operation: Operation) -> list[Operation]:
        """In a flatbuffer any operator may read or write a variable, by naming its tensor."""
        if operation.kind == "variable":
            return []
        if operation.kind in ACCESSES:
            operation.kind = "identity"
        if not self._variables:
            return [operation]
        operations: list[Operation] = []
        operation.operands = self._read_variables(operation.operands, operation.origin, operations)
        operations.append(operation)
        targets, operation.results = operation.results, self._stand_ins(operation.results)
        for target, value in zip(targets, operation.results, strict=True):
            if value is not target:
                attributes = {"name": target.text}
                write = Operation("variable_write", operation.origin, (value,), (), attributes)
                operations.append(write)
        return operations


def _version(root: Table) -> tuple[int, int]:
    table, needs = root.table(RootField.VERSION), root.table(RootField.COMPATIBILITY)
    if table is None:
        raise ModelError("the file does not say which version of TOSA it is")
    major, minor = (table.scalar(slot, i32, -1) for slot in range(2))
    if major == 0:
        raise UnsupportedError(
            f"this is TOSA {major}.{minor}, but only flatbuffers of TOSA 1 can be read",
            remedy="export the model for TOSA 1.0, or as MLIR text",
        )
    if (major, minor) not in VERSIONS:
        raise unknown_version(f"{major}.{minor}")
    if needs is not None and (unknown := needs.scalar(FEATURES_SLOT, u64) & ~KNOWN_FEATURES):
        raise unknown_version(f"{major}.{minor} with the features {unknown:#x}")
    return major, minor


def _expect_fields(table: Table, count: int, what: str) -> None:
    """A field from a later schema may change what the table means."""
    if later := [slot for slot in table.slots() if slot >= count]:
        raise UnsupportedError(
            f"field {later[0]} of {what} is set, but is not in the schema that Ranvier knows",
            remedy="export the model for TOSA 1.0, or try a newer Ranvier",
        )


def _element(tensor: Table) -> tuple[str, str]:
    """The element type, and how MLIR spells it if that is not its name."""
    element = _named(ELEMENTS, tensor.scalar(TensorField.TYPE, u32))
    if element not in ELEMENTS[1:]:
        raise UnsupportedError(
            f"TOSA has no element type {element}", remedy="export the model for TOSA 1.0"
        )
    spelling = "!tosa.mxint8" if element == "mxint8" else ""
    block, scale = (
        tensor.scalar(f, u32) for f in (TensorField.BLOCK_SHAPE, TensorField.SCALE_TYPE)
    )
    if not block and not scale:
        return element, spelling
    if block != BLOCK_SIZE:
        raise UnsupportedError(f"TOSA has no blocks of {block} values")
    parts = f"BLOCK_SHAPE_{block}:{_named(ELEMENTS, scale)}:{spelling or element}"
    return BLOCK_SCALED, f"!tosa.block_scaled<{parts}>"


def _kind(operator: Table) -> str:
    code = operator.scalar(OperatorField.CODE, u32)
    return OPERATORS[code] if code < len(OPERATORS) else f"operator {code}"


def _named(names: Sequence[str], code: int) -> str:
    return names[code] if code < len(names) else f"number {code}"


def _attribute(table: Table, slot: int, field: str, operation: Operation) -> Any:
    if field in ENUMERATIONS:
        code = table.scalar(slot, u32)
        return _named(ENUMERATIONS[field], code) if code else None
    if field in LISTS:
        return list(table.numbers(slot, i32))
    if field in FLAGS:
        return bool(table.scalar(slot, boolean))
    if field in ("min_val", "max_val") and operation.results:
        element = operation.results[0].type.element
        return unpack(table.array(slot, u8), element, ()).item()
    return table.scalar(slot, i32) if field == "axis" else table.text(slot)


def _in_order(operations: Sequence[Operation]) -> tuple[Operation, ...]:
    """The file's order, except that no operator comes before those that make its operands."""
    makers = {result: i for i, operation in enumerate(operations) for result in operation.results}
    if len(makers) != sum(len(operation.results) for operation in operations):
        raise ModelError("two operators write the same tensor")
    readers: list[list[int]] = [[] for _ in operations]
    waiting = [0] * len(operations)
    for i, operation in enumerate(operations):
        for maker in (makers[operand] for operand in operation.operands if operand in makers):
            readers[maker].append(i)
            waiting[i] += 1
    ready, ordered = [i for i, count in enumerate(waiting) if not count], []
    while ready:
        i = heapq.heappop(ready)
        ordered.append(operations[i])
        for reader in readers[i]:
            waiting[reader] -= 1
            if not waiting[reader]:
                heapq.heappush(ready, reader)
    if len(ordered) < len(operations):
        raise ModelError("the operators form a cycle")
    return tuple(ordered)
