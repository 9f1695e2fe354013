"""Prints a flatbuffer's module as MLIR text, with the types that inference has refined.

Operators are written in the generic syntax, which every release of MLIR reads.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ranvier.formats.tosa.elements import can_run, dtype_of, pack, without_repeats
from ranvier.formats.tosa.module import Block, Elided, Name, Operation, Type
from ranvier.formats.tosa.source import TosaSource
from ranvier.formats.tosa.survey import Survey
from ranvier.graph import dims
from ranvier.graph.dims import Shape
from ranvier.graph.errors import UnsupportedError, printable
from ranvier.graph.types import Array, is_float, show_shape

_ENUMERATIONS = {
    "mode": "resize_mode",
    "nan_mode": "nan_mode",
    "rounding_mode": "rounding_mode",
    "block_size": "block_size",
}
_MOST_LISTED = 16
_BARE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_$.]*")


def printed(source: TosaSource, shapes: Mapping[str, Shape]) -> str:
    lines = ["module {"]
    for variable in source.module.variables.values():
        initial = variable.contents
        if not can_run(variable.type.element):
            raise _unprintable(variable.type)
        stated = "" if initial is None else f" = dense<{_elements(initial, variable.type.element)}>"
        lines.append(f"  tosa.variable @{_bare(variable.text)}{stated} : {variable.type}")
    lines += _Printer(source.survey(shapes)).function(source.function, source.entry.body)
    return "\n".join([*lines, "}", ""])


class _Printer:
    def __init__(self, survey: Survey) -> None:
        self._survey, self._entry = survey, survey.entry
        self._names: dict[Name, str] = {}
        self._count = 0
        self._lines: list[str] = []

    def function(self, title: str, body: Block) -> list[str]:
        for requirement in self._survey.result.solved + self._survey.result.requirements:
            self._lines.append("  " + _comment(f"needs {requirement.condition}"))
        self._names = {name: f"%arg{i}" for i, name in enumerate(body.parameters)}
        parameters = (
            f"{self._names[name]}: {self._type(name)} {{tosa.tensor_name = {_quoted(port)}}}"
            for name, port in zip(body.parameters, self._entry.inputs, strict=True)
        )
        results = (
            f"{self._type(name)} {{tosa.tensor_name = {_quoted(port.text)}}}"
            for name, port in zip(body.results, self._entry.outputs, strict=True)
        )
        head = f"func.func @{_bare(title)}({', '.join(parameters)}) -> ({', '.join(results)}) {{"
        self._lines.append(f"  {head}{self._symbolic(body.parameters)}")
        self._block(body, "func.return", "    ")
        return [*self._lines, "  }"]

    def _type(self, name: Name) -> Type:
        shape = self._survey.extents_of(name)
        return name.type if shape is None else name.type._replace(shape=shape)

    def _types(self, names: Iterable[Name]) -> str:
        return f"({', '.join(str(self._type(name)) for name in names)})"

    def _symbolic(self, names: Sequence[Name]) -> str:
        """A comment with the expressions that the types can only show as `?`."""
        shapes = [self._survey.shape_of(name) for name in names]
        if all(dims.static_shape(shape or ()) is not None for shape in shapes):
            return ""
        return "  " + _comment(", ".join(map(show_shape, shapes)))

    def _define(self, names: Sequence[Name]) -> str:
        for name in names:
            self._names[name] = f"%{self._count}"
            self._count += 1
        return ", ".join(self._names[name] for name in names)

    def _block(self, block: Block, terminator: str, indent: str) -> None:
        for operation in block.operations:
            self._operation(operation, indent)
        operands = self._operands(block.results, indent)
        self._lines.append(f'{indent}"{terminator}"{operands} : {self._types(block.results)} -> ()')

    def _operands(self, names: Sequence[Name], indent: str) -> str:
        for name in names:
            if name.contents is not None and name not in self._names:
                kind = "const_shape" if name.type.element == "shape" else "const"
                self._lines.append(
                    f'{indent}{self._define([name])} = "tosa.{kind}"() '
                    f"<{{values = {_constant(name.contents, name.type)}}}> : () -> {name.type}"
                )
        return f"({', '.join(self._names[name] for name in names)})"

    def _operation(self, operation: Operation, indent: str) -> None:
        line = _quoted(f"tosa.{operation.kind}") + self._operands(operation.operands, indent)
        if operation.results:
            line = f"{self._define(operation.results)} = {line}"
        for i, region in enumerate(operation.regions):
            self._lines.append(indent + (f"{line} ({{" if i == 0 else "}, {"))
            listed = (f"{self._define([x])}: {self._type(x)}" for x in region.parameters)
            self._lines.append(f"{indent}^bb0({', '.join(listed)}):")
            self._block(region, "tosa.yield", indent + "  ")
            line = "})"
        stated = dict(operation.attributes)
        if operation.kind == "cast" and stated.get("input_unsigned") is False:
            del stated["input_unsigned"]  # Only the 1.1 draft has it.
        attributes = ", ".join(
            f"{_bare(name)} = {_attribute(operation, name, value)}"
            for name, value in stated.items()
        )
        line += f" {{{attributes}}}" if attributes else ""
        signature = f"{self._types(operation.operands)} -> {self._types(operation.results)}"
        self._lines.append(f"{indent}{line} : {signature}{self._symbolic(operation.results)}")


def _attribute(operation: Operation, name: str, value: Any) -> str:
    if isinstance(value, Elided):
        raise _unprintable(value.type)
    if isinstance(value, np.ndarray):
        return _constant(value, operation.results[0].type)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str):
        if name in _ENUMERATIONS:
            return f"#tosa.{_ENUMERATIONS[name]}<{value}>"
        return value if name == "acc_type" else _quoted(value)
    if isinstance(value, list):
        element = "i32" if name == "perms" else "i64"
        return f"array<{element}{':' * bool(value)} {', '.join(map(str, value))}>"
    if name in ("min_val", "max_val"):
        element = operation.results[0].type.element
        return f"{_number(np.array(value).astype(dtype_of(element)))} : {element}"
    return f"{value} : i32"


def _unprintable(type: Type) -> UnsupportedError:
    cause = f"the contents of a {type} cannot be printed"
    return UnsupportedError(cause, remedy="convert the file to text with tosa-translate first")


def _comment(text: str) -> str:
    return "// " + printable(text).replace("\n", "\\n")


def _quoted(text: str) -> str:
    plain = (
        chr(b) if 0x20 <= b < 0x7F and b not in b'"\\' else f"\\{b:02X}" for b in text.encode()
    )
    return f'"{"".join(plain)}"'


def _bare(name: str) -> str:
    return name if _BARE_NAME.fullmatch(name) else _quoted(name)


def _number(value: Array) -> str:
    if not is_float(value.dtype):
        return str(value.item()).lower()
    if not np.isfinite(float(value)):
        return "0x" + value.tobytes()[::-1].hex().upper()
    exact = np.float64(value) if value.itemsize > 4 else np.float32(value)
    return np.format_float_scientific(exact, trim="0")


def _elements(values: Array, element: str) -> str:
    def nested(part: Array) -> str:
        if not part.ndim:
            return _number(part)
        return f"[{', '.join(nested(part[i, ...]) for i in range(len(part)))}]"

    if not values.size:
        return ""
    values = without_repeats(values)
    # Releases of MLIR differ in how they pack booleans.
    if values.size <= _MOST_LISTED or element == "i1":
        return nested(values)
    return f'"0x{pack(values, element).hex().upper()}"'


def _constant(values: Array, type: Type) -> str:
    element = "index" if type.element == "shape" else type.element
    return f"dense<{_elements(values, element)}> : {Type(element, values.shape)}"
