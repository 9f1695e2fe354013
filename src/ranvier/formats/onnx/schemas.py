"""What the standard says of its operators: their signatures, and the functions that define some."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from ranvier.formats.onnx.document import Body, Function, Operator
from ranvier.formats.onnx.reader import Reader, type_name
from ranvier.graph.deferred import Deferred
from ranvier.graph.errors import ModelError, ShapeError, UnsupportedError
from ranvier.graph.types import DType, TensorType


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


class _Signature(NamedTuple):
    """One version of an operator. The last of `inputs` stands for any further ones."""

    input_counts: range
    most_outputs: int
    inputs: list[_Input]
    # Each attribute's type, as a code of `AttributeProto`.
    attributes: dict[str, int]
    defaults: dict[str, Any]


class _Input(NamedTuple):
    """Inputs with the same `variable` must have the same type."""

    is_required: bool
    dtypes: frozenset[DType]
    variable: str | None


_ATTRIBUTE = onnx.AttributeProto
_KINDS: dict[int, Any] = {
    _ATTRIBUTE.FLOAT: float, _ATTRIBUTE.INT: int, _ATTRIBUTE.STRING: str, _ATTRIBUTE.GRAPH: Body,
    _ATTRIBUTE.TENSOR: np.ndarray | Deferred, _ATTRIBUTE.SPARSE_TENSOR: np.ndarray,
}  # fmt: skip
_LISTS: dict[int, type] = {_ATTRIBUTE.FLOATS: float, _ATTRIBUTE.INTS: int, _ATTRIBUTE.STRINGS: str}


def check(operator: Operator, version: int, types: Sequence[TensorType | None]) -> list[str]:
    """Refuse an operator that breaks its signature. Returns the attributes that say nothing."""
    signature = _signature(operator.domain, operator.type, version)
    # Tools keep notes of their own under names like these.
    idle = [name for name in operator.attributes if name.startswith("__")]
    if signature is None:
        return idle
    _check_inputs(signature, operator.inputs, types)
    if len(operator.outputs) > signature.most_outputs:
        raise ModelError(
            f"it has {len(operator.outputs)} outputs, but gives {signature.most_outputs}"
        )
    for name, value in operator.attributes.items():
        if name in signature.attributes and not _is_of_kind(value, signature.attributes[name]):
            raise ModelError(f"the attribute {name!r} has the wrong type")
        if name in signature.defaults and value == signature.defaults[name]:
            idle.append(name)
    return idle


def _check_inputs(
    signature: _Signature, names: Sequence[str], types: Sequence[TensorType | None]
) -> None:
    # Exporters end the list with empty names, even for inputs that this version does not have.
    count = max((position + 1 for position, name in enumerate(names) if name), default=0)
    if count not in signature.input_counts:
        raise ModelError(f"the operator has the wrong number of inputs: {count}")
    bound: dict[str, DType] = {}
    for position, (name, type) in enumerate(zip(names[:count], types, strict=False)):
        formal = signature.inputs[min(position, len(signature.inputs) - 1)]
        if formal.is_required and not name:
            raise ModelError(f"input {position} is missing")
        if type is None:
            continue
        if type.dtype not in formal.dtypes:
            raise ShapeError(f"input {position} cannot be {type}", remedy=ModelError.default_remedy)
        if formal.variable and bound.setdefault(formal.variable, type.dtype) != type.dtype:
            cause = f"input {position} must be {bound[formal.variable]} too, but is {type}"
            raise ShapeError(cause, remedy=ModelError.default_remedy)


def _is_of_kind(value: Any, kind: int) -> bool:
    if kind in _LISTS:
        return isinstance(value, list) and set(map(type, value)) <= {_LISTS[kind]}
    return isinstance(value, _KINDS.get(kind, object))


@functools.lru_cache(maxsize=1024)
def _signature(domain: str, type: str, version: int) -> _Signature | None:
    """None where the installed package has no such operator, or may have only an older one."""
    if not 0 < version <= onnx.defs.onnx_opset_version() or not onnx.defs.has(
        type, version, domain
    ):
        return None
    schema: Any = onnx.defs.get_schema(type, version, domain)
    inputs = [
        _Input(
            formal.option != formal.option.Optional and formal.min_arity > 0,
            frozenset(_dtypes()[name] for name in formal.types if name in _dtypes()),
            formal.type_str if formal.is_homogeneous else None,
        )
        for formal in schema.inputs
    ]
    kinds = {name: int(attribute.type) for name, attribute in schema.attributes.items()}
    fewest = max((i + 1 for i, formal in enumerate(inputs) if formal.is_required), default=0)
    counts = range(fewest, schema.max_input + 1)
    return _Signature(counts, schema.max_output, inputs, kinds, _defaults(schema))


@functools.cache
def _dtypes() -> dict[str, DType]:
    """By the names that schemas use. An optional that holds a tensor is just that tensor here."""
    codes = onnx.helper.get_all_tensor_dtypes()
    dtypes = [np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code)) for code in codes]
    forms = "tensor({})", "optional(tensor({}))"
    return {form.format(type_name(dtype)): dtype for dtype in dtypes for form in forms}


def _defaults(schema: Any) -> dict[str, Any]:
    stated = (attribute.default_value for attribute in schema.attributes.values())
    return Reader().attributes(default for default in stated if default.name)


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
    if None in types[: schema.min_input]:
        raise ModelError("an input that must be a tensor is not one")
    if unknown := sorted(operator.attributes.keys() - schema.attributes.keys()):
        raise UnsupportedError(f"{operator.name} has no attribute {unknown[0]!r} at this opset")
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
    function = Reader().function(onnx.FunctionProto.FromString(serialized))
    return Function(function.body, {**opsets, **function.opsets}, _defaults(schema))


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
        node.attribute.append(attribute)
    return node


def _type(type: TensorType | None) -> onnx.TypeProto:
    if type is None:
        return onnx.TypeProto()
    shape = [dim if isinstance(dim, int) else str(dim) for dim in type.shape]
    code = onnx.helper.np_dtype_to_tensor_dtype(type.dtype)
    return onnx.helper.make_tensor_type_proto(code, shape)
