"""Reads a program from MLIR text."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ranvier.formats.tosa.literals import FunctionType
from ranvier.formats.tosa.parser import Parser
from ranvier.formats.tosa.program import (
    Function,
    Name,
    Operation,
    Program,
    Type,
    check_operator_count,
)
from ranvier.formats.tosa.scanner import COMMENT, STRING
from ranvier.graph.errors import ModelError
from ranvier.graph.limits import MAX_OPERATORS, MAX_RANK

# The attributes in which converters keep the name of an input or an output.
_NAMING = ("tosa.tensor_name", "ml_program.identifier", "iree.identifier", "onnx.name")
# The closing quote is optional, so that a string without one is passed over only once.
_ANY_STRING = re.compile(STRING.pattern + "?")
_WITHOUT_SIGNATURE = (
    "return", "tosa.yield", "tosa.cond_if", "tosa.variable", "tensor.cast", "arith.constant",
    "func.func",
)  # fmt: skip
# A signature, or the name of an operator that has none. Starting with a literal makes it fast.
_OPERATOR_MARKS = (
    r":\s*+\(",
    *(rf"{name}(?<![\w%@#!^$-]{name})" for name in map(re.escape, _WITHOUT_SIGNATURE)),
)


def read_text(data: bytes, name: str) -> Program:
    text = str(data, "utf-8-sig", "replace")
    check_operator_count(_operators_at_least(text))
    parser = Parser(text, name)
    functions: dict[str, Function] = {}
    variables: dict[str, Name] = {}
    for operation in _declarations(parser.file()):
        symbol = operation.attributes.get("sym_name", operation.attributes.get("name"))
        if not isinstance(symbol, str):
            raise ModelError("a function or a variable must have a name", where=operation.origin)
        if symbol in (variables if operation.kind == "variable" else functions):
            raise ModelError(f"@{symbol} is defined twice", where=operation.origin)
        if operation.kind == "variable":
            variables[symbol] = _variable(symbol, operation)
        elif not _is_external(operation):
            functions[symbol] = _function(operation)
    return Program(functions, variables, is_text=True, aliases=tuple(parser.alias_definitions))


def _operators_at_least(text: str) -> int:
    """Parsing up to the limit takes seconds. Counting the marks that operators leave does not."""
    # Nearly every operator has a colon or a brace, so most texts need no closer look.
    if sum(map(text.count, ":{}")) <= MAX_OPERATORS:
        return 0
    code, count = COMMENT.sub("", _ANY_STRING.sub('""', text)), 0
    for mark in _OPERATOR_MARKS:
        count += len(re.findall(mark, code))
        if count > MAX_OPERATORS:
            break
    return count


def _declarations(operations: Sequence[Operation]) -> Iterator[Operation]:
    """The functions and the variables, wherever they stand."""
    for operation in operations:
        if operation.kind in ("func", "variable"):
            yield operation
        for region in operation.regions:
            yield from _declarations(region.operations)


def _is_external(function: Operation) -> bool:
    """In the generic syntax such a function has an empty region, although its type is not empty."""
    if not function.regions:
        return True
    body, type = function.regions[0], function.attributes.get("function_type")
    is_empty = not (body.parameters or body.operations or body.results)
    return is_empty and isinstance(type, FunctionType) and any(type)


def _function(operation: Operation) -> Function:
    body, attributes = operation.regions[0], operation.attributes
    type = attributes.get("function_type", attributes.get("type"))
    if not isinstance(type, FunctionType) or len(type.results) != len(body.results):
        raise ModelError(
            f"the function returns {len(body.results)} values, which is not what its type says",
            where=operation.origin,
        )
    if body.captured:
        raise ModelError(f"%{body.captured[0].text} is not defined here", where=operation.origin)
    entry, visibility = attributes.get("tf.entry_function"), attributes.get("sym_visibility")
    listed = entry if isinstance(entry, dict) else {}
    inputs = [parameter.text for parameter in body.parameters]
    outputs = [f"output{i}" for i in range(len(body.results))]
    return Function(
        body,
        _port_names(inputs, listed.get("inputs"), attributes.get("arg_attrs")),
        _port_names(outputs, listed.get("outputs"), attributes.get("res_attrs")),
        tuple(type.results),
        is_public=not isinstance(visibility, str) or visibility == "public",
    )


def _port_names(defaults: list[str], listed: Any, annotations: Any) -> tuple[str, ...]:
    names = listed.split(",") if isinstance(listed, str) and listed else defaults
    names = list(names if len(names) == len(defaults) else defaults)
    for i, annotation in enumerate(annotations if isinstance(annotations, list) else ()):
        if isinstance(annotation, dict) and i < len(names):
            given = (annotation.get(key) for key in _NAMING)
            names[i] = next((name for name in given if isinstance(name, str)), names[i])
    return tuple(names if len(set(names)) == len(names) else defaults)


def _variable(symbol: str, operation: Operation) -> Name:
    type, shape = operation.attributes.get("type"), operation.attributes.get("var_shape")
    type = Type(type, None) if isinstance(type, str) else type
    if not isinstance(type, Type):
        raise ModelError("a variable must have a type", where=operation.origin)
    if isinstance(shape, np.ndarray) and shape.ndim == 1 and shape.dtype.kind == "i":
        # One extent too many is enough for lowering to refuse the rank.
        extents = shape[: MAX_RANK + 1].tolist()
        type = type._replace(shape=tuple(n if n >= 0 else None for n in extents))
    initial = operation.attributes.get("initial_value")
    if initial is not None and not isinstance(initial, np.ndarray):
        raise ModelError("the variable's initial value is not in the file", where=operation.origin)
    return Name(symbol, type, initial)
