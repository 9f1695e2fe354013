"""Operators that the standard defines as functions of other operators."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from ranvier.formats.onnx.document import Function, Operator
from ranvier.formats.onnx.reader import Reader
from ranvier.graph.errors import ModelError, UnsupportedError
from ranvier.graph.types import TensorType


def standard_operators() -> list[str]:
    """Every operator that the installed `onnx` package knows, named as `Operator.name` is."""
    schemas = onnx.defs.get_all_schemas()
    return sorted({f"{schema.domain}.{schema.name}".lstrip(".") for schema in schemas})


# Their functions depend on a subgraph, or on the length of a sequence.
_NOT_EXPANDED = ("FlexAttention", "SequenceMap")


def has_definition(name: str) -> bool:
    domain, _, type = name.rpartition(".")
    if not onnx.defs.has(type, domain) or type in _NOT_EXPANDED:
        return False
    schema: Any = onnx.defs.get_schema(type, domain)
    return bool(schema.has_function or schema.has_context_dependent_function)


def definition(
    operator: Operator, opsets: Mapping[str, int], types: Sequence[TensorType | None]
) -> Function:
    """The standard's function for this operator, which may depend on its operands' types."""
    version = opsets.get(operator.domain, 0)
    if not operator.domain and version > onnx.defs.onnx_opset_version():
        raise UnsupportedError(
            f"onnx {onnx.__version__} does not know {operator.name} at opset {version}",
            remedy="upgrade the onnx package",
        )
    if not onnx.defs.has(operator.type, version, operator.domain):
        raise ModelError(f"there is no {operator.name} at opset {version}")
    # The package's type stubs leave out all that concerns functions.
    schema: Any = onnx.defs.get_schema(operator.type, version, operator.domain)
    if not schema.min_input <= len(types) <= schema.max_input or None in types[: schema.min_input]:
        raise ModelError(f"the operator has the wrong number of inputs: {len(types)}")
    if schema.has_context_dependent_function:
        serialized = schema.get_context_dependent_function_with_opset_version(
            _nearest(schema.context_dependent_function_opset_versions, version),
            _node(operator, schema).SerializeToString(),
            [_type(type).SerializeToString() for type in types],
        )
    elif schema.has_function:
        nearest = _nearest(schema.function_opset_versions, version)
        serialized = schema.get_function_with_opset_version(nearest)
    else:
        serialized = b""
    if not serialized:
        raise UnsupportedError(f"{operator.name} is not supported with these operands")
    reader = Reader()
    function = reader.function(onnx.FunctionProto.FromString(serialized))
    defaults = (a.default_value for a in schema.attributes.values() if a.default_value.name)
    return Function(function.body, {**opsets, **function.opsets}, reader.attributes(defaults))


def _nearest(versions: Sequence[int], wanted: int) -> int:
    return max((version for version in versions if version <= wanted), default=min(versions))


def _node(operator: Operator, schema: Any) -> onnx.NodeProto:
    node = onnx.helper.make_node(operator.type, operator.inputs, operator.outputs)
    for name, value in operator.attributes.items():
        kind: Any = int(schema.attributes[name].type)
        if isinstance(value, list) and not value:
            attribute = onnx.AttributeProto(name=name, type=kind)
        else:
            attribute = onnx.helper.make_attribute(name, value)
        if attribute.type != kind:
            raise ModelError(f"the attribute {name!r} has the wrong type")
        node.attribute.append(attribute)
    return node


def _type(type: TensorType | None) -> onnx.TypeProto:
    if type is None:
        return onnx.TypeProto()
    shape = [dim if isinstance(dim, int) else str(dim) for dim in type.shape]
    code = onnx.helper.np_dtype_to_tensor_dtype(type.dtype)
    return onnx.helper.make_tensor_type_proto(code, shape)
