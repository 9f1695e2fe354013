"""TOSA modules, as flatbuffers and as MLIR text."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from pathlib import Path

from ranvier.formats.tosa.elements import can_run
from ranvier.formats.tosa.module import CONTROL_FLOW, VARIABLES, Module
from ranvier.formats.tosa.operators import RULES
from ranvier.formats.tosa.source import TosaSource
from ranvier.graph.dims import Shape
from ranvier.graph.errors import Error, InputError, UnsupportedError
from ranvier.graph.source import Source

__all__ = ["OPERATORS", "emit_file", "emit_mlir", "not_tosa", "open_source"]


def _first_types(kind: str) -> tuple[str, ...]:
    signature = RULES[kind].traits
    rows = signature.types + signature.draft_types
    return tuple(dict.fromkeys(row[0] for row in rows if row and all(map(can_run, row))))


# For each operator that runs, the element types of its first operand; none if it takes only shapes.
OPERATORS: dict[str, tuple[str, ...]] = {
    **{
        kind.upper(): types
        for kind, rule in RULES.items()
        if kind.isidentifier() and ((types := _first_types(kind)) or rule.traits.types)
    },
    **{kind.upper(): () for kind in CONTROL_FLOW + VARIABLES},
}


def open_source(data: bytes, name: str, path: Path | None, signature: str | None = None) -> Source:
    """The function of this name, or else `main`, or else the first public one."""
    try:
        module = _read(data, name)
        function = _choose(module, signature)
        number = list(module.functions).index(function)
        fingerprint = f"{hashlib.sha256(data).hexdigest()}-{number}"
        return TosaSource(module, function, name, fingerprint)
    except Error as error:
        error.where = error.where or name
        raise


def emit_mlir(source: Source, shapes: Mapping[str, Shape] | None = None) -> str:
    """The module as MLIR text, with its types refined for inputs of these shapes."""
    from ranvier.formats.tosa.editor import refined_text
    from ranvier.formats.tosa.printer import printed

    if not isinstance(source, TosaSource):
        raise not_tosa()
    if source.module.text is None:
        return printed(source, shapes or {})
    return refined_text(source.module, source.name, {source.function: shapes or {}})


def emit_file(data: bytes, name: str) -> str:
    """The same for the declared inputs. Text need not have a function that could be opened."""
    from ranvier.formats.tosa.editor import refined_text

    if _is_flatbuffer(data):
        return emit_mlir(open_source(data, name, None))
    return refined_text(_read(data, name), name, {})


def not_tosa() -> UnsupportedError:
    cause = "only a TOSA model can be written as MLIR"
    return UnsupportedError(cause, remedy="give a .tosa or .mlir file")


def _is_flatbuffer(data: bytes) -> bool:
    return data[4:8] == b"TOSA" and b"\0" in bytes(data[:4])


def _read(data: bytes, name: str) -> Module:
    if _is_flatbuffer(data):
        from ranvier.formats.tosa.binary import read_binary

        return read_binary(data, name)
    from ranvier.formats.tosa.mlir.reader import read_text

    return read_text(data, name)


def _choose(module: Module, signature: str | None) -> str:
    functions = module.functions
    if not functions:
        raise UnsupportedError(
            "the file has no function", remedy="put the operators in a func.func"
        )
    if signature is None:
        return min(functions, key=lambda name: (name != "main", not functions[name].is_public))
    if signature not in functions:
        listed = ", ".join(map(repr, functions))
        raise InputError(f"there is no function {signature!r}", remedy=f"name one of {listed}")
    return signature
