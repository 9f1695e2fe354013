"""The header and the C glue, generated from the library's table of functions."""

from __future__ import annotations

import os
import re
import sys
from enum import IntEnum
from pathlib import Path
from string import Template

import ranvier
from ranvier.formats.nnapi.codes import FuseCode, OperandType, OperationType, PaddingCode
from ranvier.graph.errors import ResultCode
from ranvier.nnapi.library import codes
from ranvier.nnapi.library.declarations import PREFIX, Function, Parameter
from ranvier.nnapi.library.table import FUNCTIONS, HANDLES

# Each enumeration's name in C, and what stands before the names of its members.
_ENUMERATIONS: list[tuple[str, type[IntEnum], str]] = [
    ("OperandCode", OperandType, ""),
    ("OperationCode", OperationType, ""),
    ("FuseCode", FuseCode, "FUSED_"),
    ("PaddingCode", PaddingCode, "PADDING_"),
    ("ResultCode", ResultCode, ""),
    ("PreferenceCode", codes.PreferenceCode, "PREFER_"),
    ("PriorityCode", codes.PriorityCode, "PRIORITY_"),
    ("DeviceTypeCode", codes.DeviceTypeCode, "DEVICE_"),
    ("DurationCode", codes.DurationCode, ""),
    ("FeatureLevelCode", codes.FeatureLevelCode, "FEATURE_"),
]
_OUR_TYPES = re.compile(rf"\b(?=({'|'.join(HANDLES)}|OperandType|SymmPerChannelQuantParams)\b)")
# How `Py_BuildValue` is given each kind of argument: its code, and the type that it reads.
_SIGNED, _UNSIGNED, _REAL = ("L", "(long long)"), ("K", "(unsigned long long)"), ("d", "(double)")
_ADDRESS = "K", "(unsigned long long)(uintptr_t)"

# A program that is Python already may be of another environment, which then borrows from ours.
_IMPORT = """\
import importlib.util, sys
is_installed = getattr(importlib.util.find_spec("ranvier"), "origin", None)
if not is_installed and sys.implementation.cache_tag == {tag!a}:
    sys.path += [folder for folder in {folders!a} if folder not in sys.path]
try:
    from ranvier.nnapi.library.entries import entry
    entries = tuple(map(entry, {names!a}))
except Exception as error:
    print("libneuralnetworks.so: Ranvier cannot be loaded:", error, file=sys.stderr)
    print("  remedy: run `ranvier nnapi-library` again, with this Python", file=sys.stderr)
"""
# Importing `signal` takes Ctrl-C over, and a C program must keep its own.
_LEAVE_SIGNALS = """\
import signal
if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
"""


def header() -> str:
    enumerations = (
        "typedef enum {\n"
        + "".join(
            f"  ANEURALNETWORKS_{before}{n} = {int(v)},\n" for n, v in kind.__members__.items()
        )
        + f"}} {name};\n"
        for name, kind, before in _ENUMERATIONS
    )
    return _template("header.h.in").substitute(
        enumerations="\n".join(enumerations),
        most_copied=codes.MAX_SIZE_OF_IMMEDIATELY_COPIED_VALUES,
        token_bytes=codes.BYTE_SIZE_OF_CACHE_TOKEN,
        handles="\n".join(f"typedef struct {PREFIX}{name} {PREFIX}{name};" for name in HANDLES),
        functions="\n".join(f"{_prototype(function)};" for function in FUNCTIONS.values()),
    )


def glue(libpython: Path | None) -> str:
    # The first of `sys.path` is the running script's folder, or the current one.
    folders = [str(Path(ranvier.__file__).parents[1]), *filter(os.path.isabs, sys.path[1:])]
    program = _IMPORT.format(tag=sys.implementation.cache_tag, folders=folders, names=[*FUNCTIONS])
    return _template("glue.c.in").substitute(
        libpython=_literal(os.fsencode(libpython or "libpython")),
        python=", ".join(str(ord(letter)) for letter in sys.executable + "\0"),
        leave_signals=_literal(_LEAVE_SIGNALS.encode()),
        program=_literal(program.encode()),
        functions="\n".join(map(_definition, range(len(FUNCTIONS)), FUNCTIONS.values())),
    )


def _prototype(function: Function) -> str:
    def declared(parameter: Parameter) -> str:
        star = "*" if parameter.is_result or parameter.length else ""
        return f"{_OUR_TYPES.sub(PREFIX, parameter.type)}{star}{parameter.name}"

    parameters = ", ".join(map(declared, function.parameters)) or "void"
    return f"{function.returns} {function.name}({parameters})"


def _definition(number: int, function: Function) -> str:
    ways = [(*_way(parameter), parameter.name) for parameter in function.parameters]
    form = "".join(code for code, _, _ in ways)
    arguments = "".join(f", {cast}{name}" for _, cast, name in ways)
    start = "" if function.returns == "void" else f"return ({function.returns})"
    return f'{_prototype(function)} {{\n  {start}forward({number}, "({form})"{arguments});\n}}\n'


def _way(parameter: Parameter) -> tuple[str, str]:
    if parameter.is_pointer:
        return _ADDRESS
    if parameter.base == "float":
        return _REAL
    return _SIGNED if parameter.base.startswith("int") else _UNSIGNED


def _literal(text: bytes) -> str:
    """Paths may hold anything, so all but the plainest characters are escaped."""
    escaped = re.sub(rb"[^\w ./,:=()-]", lambda found: b"\\%03o" % found[0][0], text)
    return f'"{escaped.decode()}"'


def _template(name: str) -> Template:
    return Template(Path(__file__).with_name(name).read_text("ascii"))
