"""TOSA programs, as flatbuffers and as MLIR text."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from pathlib import Path

from ranvier.formats.tosa.operators import OPERATORS as _LOWERED
from ranvier.formats.tosa.program import CONTROL_FLOW, VARIABLES, Program
from ranvier.formats.tosa.source import TosaSource
from ranvier.graph.dims import Shape
from ranvier.graph.errors import Error, InputError, ModelError, UnsupportedError
from ranvier.graph.source import Source

__all__ = ["OPERATORS", "emit_mlir", "open_source"]

# For each operator, the element types of its first operand; none if it takes any, or only shapes.
OPERATORS: dict[str, tuple[str, ...]] = {
    **{
        kind.upper(): tuple(dict.fromkeys(row[0] for row in operator.types if row))
        for kind, operator in _LOWERED.items()
        if kind.isidentifier()
    },
    **{kind.upper(): () for kind in CONTROL_FLOW + VARIABLES},
}


def open_source(data: bytes, name: str, path: Path | None, signature: str | None = None) -> Source:
    """The function of this name, or else `main`, or else the first public one."""
    try:
        program = _read(data, name)
        function = _choose(program, signature)
        number = list(program.functions).index(function)
        fingerprint = f"{hashlib.sha256(data).hexdigest()}-{number}"
        return TosaSource(program, function, name, fingerprint)
    except Error as error:
        error.where = error.where or name
        raise


def emit_mlir(source: Source, shapes: Mapping[str, Shape] | None = None) -> str:
    """The program as MLIR text, with its types refined for inputs of these shapes."""
    from ranvier.formats.tosa.writer import write_text

    if not isinstance(source, TosaSource):
        raise UnsupportedError(
            "only a TOSA model can be written as MLIR",
            where=source.name,
            remedy="give a .tosa or .mlir file",
        )
    return write_text(source, shapes or {})


def _read(data: bytes, name: str) -> Program:
    if data[4:8] == b"TOSA" and b"\0" in bytes(data[:4]):
        from ranvier.formats.tosa.binary import read_binary

        return read_binary(data, name)
    from ranvier.formats.tosa.text import read_text

    return read_text(data, name)


def _choose(program: Program, signature: str | None) -> str:
    functions = program.functions
    if not functions:
        raise ModelError("the file has no function", remedy="put the operators in a func.func")
    if signature is None:
        return min(functions, key=lambda name: (name != "main", not functions[name].is_public))
    if signature not in functions:
        listed = ", ".join(map(repr, functions))
        raise InputError(f"there is no function {signature!r}", remedy=f"name one of {listed}")
    return signature
