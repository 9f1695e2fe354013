"""Turns protobuf messages into a `Document`. Only this module and `schemas` import `onnx`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ranvier.formats.onnx import external
from ranvier.formats.onnx.document import (
    NEWEST_OPSET,
    OLDEST_OPSET,
    STRING,
    Body,
    Declaration,
    Document,
    Function,
    Operator,
    Reference,
)
from ranvier.formats.onnx.skeleton import skeleton
from ranvier.formats.onnx.strings import without_strings
from ranvier.graph.deferred import Deferred, array_of
from ranvier.graph.errors import LimitError, ModelError, UnsupportedError
from ranvier.graph.files import File
from ranvier.graph.limits import MAX_OPERATORS, MAX_RANK, check_tensor_size
from ranvier.graph.types import Array, DType

try:
    import onnx
    from google.protobuf.message import DecodeError
except ImportError as error:
    raise UnsupportedError(
        f"reading an ONNX model needs the onnx package ({error})",
        remedy="pip install onnx",
    ) from None

# The types that a file packs several to a byte.
_BITS = {
    "int2": 2,
    "uint2": 2,
    "int4": 4,
    "uint4": 4,
    "float4e2m1": 4,
    "float6e2m3": 6,
    "float6e3m2": 6,
}


def read_document(file: File) -> Document:
    with file.skimmed() as whole:
        data = skeleton(whole)
    try:
        model = onnx.ModelProto.FromString(data)
    except DecodeError:
        raise ModelError("the file is damaged or truncated: it does not parse as ONNX") from None
    opsets = _opsets(model.opset_import)
    if not model.HasField("graph") or not opsets:
        missing = "list of opsets" if model.HasField("graph") else "graph"
        raise ModelError(f"the file is damaged or truncated: it has no {missing}")
    _check_opset(opsets, model.graph.node)
    reader = Reader(file)
    graph = reader.body(model.graph)
    functions = {_function_name(f.domain, f.name, f.overload): f for f in model.functions}
    for function in functions.values():
        _check_opset(_opsets(function.opset_import), function.node)
    listed = (v for v in model.graph.input if _text(v.name) in graph.constants and _is_typed(v))
    document = Document(
        graph,
        tuple(_declaration(v) for v in model.graph.input if _text(v.name) not in graph.constants),
        tuple(_declaration(v, is_output=True) for v in model.graph.output if _is_typed(v)),
        opsets,
        {name: reader.function(function) for name, function in functions.items()},
        _properties(model),
        tuple(Path(other.path) for other in file.neighbours.values() if other.path),
        # Until version 4, every initializer had to be listed as an input.
        tuple(map(_declaration, listed)) if model.ir_version >= 4 else (),
    )
    return without_strings(document)


def _check_opset(opsets: Mapping[str, int], nodes: Iterable[onnx.NodeProto]) -> None:
    version = opsets.get("", NEWEST_OPSET)
    if version > NEWEST_OPSET or (version < OLDEST_OPSET and _has_changed(nodes, version)):
        raise UnsupportedError(
            f"the model uses opset {version}, outside {OLDEST_OPSET} to {NEWEST_OPSET}",
            remedy="export it at another opset, or convert it with onnx.version_converter",
        )


def _has_changed(nodes: Iterable[onnx.NodeProto], version: int) -> bool:
    """Whether any operator meant something else before the oldest opset that is supported."""
    return any(
        not onnx.defs.has(_text(node.op_type), OLDEST_OPSET, "")
        or onnx.defs.get_schema(node.op_type, OLDEST_OPSET).since_version > version
        or any(attribute.HasField("g") for attribute in node.attribute)
        for node in nodes
    )


def element_type(code: int) -> DType:
    """The NumPy type for one of ONNX's codes."""
    if code not in onnx.helper.get_all_tensor_dtypes():
        raise UnsupportedError(
            f"the element type {code} is unknown to onnx {onnx.__version__}",
            remedy="upgrade the onnx package, or export the model again",
        )
    dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
    if dtype.kind in "Oc":
        raise UnsupportedError(
            f"tensors of type {_name_of_code(code)} are not supported",
            remedy="do that part of the work outside the model",
        )
    return dtype


class Reader:
    def __init__(self, file: File | None = None) -> None:
        self._file = file
        self._operator_count = 0

    def body(self, graph: onnx.GraphProto) -> Body:
        constants = {_text(tensor.name): self._tensor(tensor) for tensor in graph.initializer}
        constants |= {_text(s.values.name): self._sparse(s) for s in graph.sparse_initializer}
        inputs = tuple(_text(value.name) for value in graph.input if value.name not in constants)
        outputs = tuple(_text(value.name) for value in graph.output)
        vectors = (_text(v.name) for v in graph.input if len(v.type.tensor_type.shape.dim) == 1)
        types = (value.type.tensor_type for value in graph.output)
        declared = tuple(
            (t.elem_type, tuple(max(d.dim_value, 0) for d in t.shape.dim)) for t in types
        )
        operators = self._operators(graph.node)
        return Body(inputs, outputs, constants, operators, frozenset(vectors), declared)

    def function(self, function: onnx.FunctionProto) -> Function:
        inputs, outputs = tuple(map(_text, function.input)), tuple(map(_text, function.output))
        body = Body(inputs, outputs, {}, self._operators(function.node))
        defaults = self.attributes(function.attribute_proto)
        return Function(body, _opsets(function.opset_import), defaults)

    def attributes(
        self, attributes: Iterable[onnx.AttributeProto], may_defer: bool = False
    ) -> dict[str, Any]:
        found = {_text(attribute.name): self._attribute(attribute) for attribute in attributes}
        return found if may_defer else {name: array_of(value) for name, value in found.items()}

    def _operators(self, nodes: Sequence[onnx.NodeProto]) -> tuple[Operator, ...]:
        self._operator_count += len(nodes)
        if self._operator_count > MAX_OPERATORS:
            raise LimitError(f"the model has more than {MAX_OPERATORS:,} operators")
        operators = []
        for node in nodes:
            operator = Operator(
                _domain(node.domain),
                _function_name("", node.op_type, node.overload),
                _text(node.name),
                tuple(map(_text, node.input)),
                tuple(map(_text, node.output)),
                self.attributes(node.attribute, may_defer=node.op_type == "Constant"),
            )
            operators.append(operator)
        return tuple(operators)

    def _attribute(self, attribute: onnx.AttributeProto) -> Any:
        if attribute.ref_attr_name:
            return Reference(_text(attribute.ref_attr_name))
        match attribute.type:
            case attribute.UNDEFINED:
                raise ModelError(f"the attribute {_text(attribute.name)!r} has no type")
            case attribute.TENSOR:
                return self._tensor(attribute.t)
            case attribute.SPARSE_TENSOR:
                return self._sparse(attribute.sparse_tensor)
            case attribute.GRAPH:
                return self.body(attribute.g)
            case attribute.STRING:
                return attribute.s.decode(errors="replace")
            case attribute.STRINGS:
                return [text.decode(errors="replace") for text in attribute.strings]
        return onnx.helper.get_attribute_value(attribute)

    def _tensor(self, tensor: onnx.TensorProto) -> Array | Deferred:
        if tensor.data_type == tensor.STRING:
            return _strings(tensor)
        dtype, shape = element_type(tensor.data_type), tuple(tensor.dims)
        most = _checked_size(shape, dtype)
        if tensor.data_location != tensor.EXTERNAL:
            return _decoded(tensor)
        entries = {entry.key: _text(entry.value) for entry in tensor.external_data}
        span = external.find(self._file, entries, most)
        bits = _BITS.get(type_name(dtype), 8 * dtype.itemsize)
        if span.length < (math.prod(shape) * bits + 7) // 8 or span.length > most:
            raise _misfit(tensor)
        if bits >= 8:
            return span.tensor(dtype, shape)
        return span.decoded("packed", dtype, shape, partial(_unpacked, shape, tensor.data_type))

    def _sparse(self, tensor: onnx.SparseTensorProto) -> Array:
        values, indices = (array_of(self._tensor(part)) for part in (tensor.values, tensor.indices))
        _checked_size(tensor.dims, values.dtype)
        dense = np.zeros(tuple(tensor.dims), values.dtype)
        # The indices are positions in the flattened tensor, or a row of coordinates for each value.
        target = dense.reshape(-1) if indices.ndim == 1 else dense
        rows = indices[:, None] if indices.ndim == 1 else indices
        fits = rows.dtype.kind == "i" and values.ndim == 1 and target.ndim > 0
        fits = fits and rows.shape == (len(values), target.ndim)
        if not fits or ((rows < 0) | (rows >= target.shape)).any():
            raise ModelError(f"the sparse tensor {_text(tensor.values.name)!r} has wrong indices")
        target[tuple(rows.T)] = values
        return dense


def _decoded(tensor: onnx.TensorProto) -> Array:
    try:
        return onnx.numpy_helper.to_array(tensor)
    except ValueError:
        raise _misfit(tensor) from None


def _strings(tensor: onnx.TensorProto) -> Array:
    if _checked_size(tensor.dims, STRING) != len(tensor.string_data) * STRING.itemsize:
        raise _misfit(tensor)
    strings = [string.decode(errors="replace") for string in tensor.string_data]
    return np.array(strings, STRING).reshape(tuple(tensor.dims))


def _unpacked(shape: tuple[int, ...], code: int, data: memoryview) -> Array:
    return _decoded(onnx.TensorProto(dims=shape, data_type=code, raw_data=bytes(data)))


def _misfit(tensor: onnx.TensorProto) -> ModelError:
    name, shape = _text(tensor.name), list(tensor.dims)
    return ModelError(f"the tensor {name!r} is damaged: its data does not fit its shape {shape}")


def _checked_size(shape: Iterable[int], dtype: DType) -> int:
    extents = list(shape)
    if len(extents) > MAX_RANK or min(extents, default=0) < 0:
        raise ModelError(f"a tensor has the impossible shape {extents[: MAX_RANK + 1]}")
    check_tensor_size(extents, dtype.itemsize)
    return math.prod(extents) * dtype.itemsize


def _is_typed(value: onnx.ValueInfoProto) -> bool:
    return value.type.WhichOneof("value") is not None


def _plain_type(code: int) -> DType:
    return STRING if code == onnx.TensorProto.STRING else element_type(code)


def _declaration(value: onnx.ValueInfoProto, is_output: bool = False) -> Declaration:
    optional = value.type.HasField("optional_type")
    type = value.type.optional_type.elem_type if optional else value.type
    if is_sequence := type.HasField("sequence_type"):
        type = type.sequence_type.elem_type
    kind = type.WhichOneof("value")
    if kind is None:
        raise ModelError(f"the input {value.name!r} has no type")
    if kind == "map_type" and not optional and not is_sequence:
        keys, values = type.map_type.key_type, type.map_type.value_type.tensor_type.elem_type
        return Declaration(_text(value.name), _plain_type(values), None, keys=_plain_type(keys))
    if kind == "map_type" and is_output:
        # ZipMap, which alone can make it, knows the rest.
        return Declaration(_text(value.name), STRING, None, keys=STRING)
    if kind != "tensor_type":
        raise UnsupportedError(
            f"{value.name!r} has the type {kind.removesuffix('_type')}, but the inputs and "
            "outputs of a model must be tensors, sequences of them, or maps",
            remedy="export the model with plain tensors",
        )
    tensor = type.tensor_type
    dtype = (element_type if optional or is_sequence else _plain_type)(tensor.elem_type)
    has_shape = tensor.HasField("shape") and not is_sequence
    shape = tuple(map(_extent, tensor.shape.dim)) if has_shape else None
    meanings = tuple(_text(dim.denotation) for dim in tensor.shape.dim)
    return Declaration(_text(value.name), dtype, shape, optional, is_sequence, denotations=meanings)


def _extent(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return int(dim.dim_value)
    return _text(dim.dim_param) or None


def _properties(model: onnx.ModelProto) -> dict[str, Any]:
    return {
        "producer_name": _text(model.producer_name),
        "graph_name": _text(model.graph.name),
        "graph_description": _text(model.graph.doc_string),
        "domain": _text(model.domain),
        "description": _text(model.doc_string),
        "version": model.model_version if model.HasField("model_version") else (1 << 63) - 1,
        "custom_metadata_map": {_text(e.key): _text(e.value) for e in model.metadata_props},
    }


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in imports}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else _text(name)


def _function_name(domain: str, name: str, overload: str) -> str:
    prefix = f"{_domain(domain)}." if _domain(domain) else ""
    return prefix + _text(name) + (f":{overload}" if overload else "")


def type_name(dtype: DType) -> str:
    """What ONNX calls the element type."""
    return _name_of_code(onnx.helper.np_dtype_to_tensor_dtype(dtype))


def _name_of_code(code: int) -> str:
    return str(onnx.TensorProto.DataType.Name(code)).lower()


def _text(name: str | bytes) -> str:
    """Protobuf hands over a string field as bytes where it is not UTF-8."""
    return name if isinstance(name, str) else name.decode(errors="backslashreplace")
