"""Compiles a model ahead of time, into an object file and a C header.

The compiler is imported only where it is used, because `ranvier --help` imports this package.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ranvier.graph.dims import static_shape
from ranvier.graph.errors import InputError, UnsupportedError
from ranvier.graph.ir import Graph, Value
from ranvier.graph.source import Port
from ranvier.graph.types import show_shape
from ranvier.model import Model, internals
from ranvier.runtime.guard import guarded
from ranvier.runtime.ports import Ports, Shapes
from ranvier.tools.export.machines import Machine
from ranvier.tools.files import replacing

if TYPE_CHECKING:
    from ranvier.tools.export.library import Library

_MOST_GROWTH, _ALLOWANCE_BYTES = 3, 32 << 10


class Export(NamedTuple):
    object: Path
    header: Path
    function: str
    target: str
    processor: str
    object_bytes: int
    arena_bytes: int


def export(model: Model, shapes: Shapes, machine: Machine, folder: Path, name: str) -> Export:
    """`name` is a C identifier. It names both files, and starts every name in them."""
    from ranvier.tools.export.header import header_text

    with guarded(model.name):
        graph, library = _small_library(model, shapes, machine, f"{name}_run")
    inputs, outputs = _ports(model.inputs, graph.inputs), _ports(model.outputs, graph.outputs)
    header = header_text(name, machine, library, inputs, outputs)
    paths = folder / f"{name}.o", folder / f"{name}.h"
    _write_pair(paths, (library.code, header.encode()))
    return Export(
        *paths,
        function=library.function,
        target=machine.architecture,
        processor=machine.processor,
        object_bytes=len(library.code),
        arena_bytes=library.arena_bytes,
    )


def identifier(text: str) -> str:
    name = re.sub("[^A-Za-z0-9]+", "_", text).strip("_")
    return name if name[:1].isalpha() else f"model_{name}".rstrip("_")


def fixed_graph(model: Model, shapes: Shapes | None = None) -> Graph:
    """The simplified graph, for inputs of fixed shapes. A batch that is left open is one."""
    from ranvier.rewrites import simplify
    from ranvier.tools.export.unrolling import unrolled

    ports = Ports(model.inputs, "input", model.name).reshaped(shapes)
    fixed = {position: _fixed_shape(port) for position, port in enumerate(ports)}
    graph = simplify(internals.lower(model, fixed))
    flat = unrolled(graph)
    return graph if flat is graph else simplify(flat)


def _small_library(
    model: Model, shapes: Shapes, machine: Machine, function: str
) -> tuple[Graph, Library]:
    """Speed is given up a step at a time, until the object is in proportion to the model's files.

    A model that has no files has no such bound.
    """
    from ranvier.formats.recipes.quantization import without_wide_tables
    from ranvier.tools.export.library import build_library

    for expands_weights, lowering in (
        (True, nullcontext),
        (False, nullcontext),
        (False, without_wide_tables),
    ):
        with lowering():
            graph = fixed_graph(model, shapes)
        library = build_library(machine, graph, function, expands_weights=expands_weights)
        stored = internals.stored_bytes(model)
        if stored is None or len(library.code) <= _MOST_GROWTH * stored + _ALLOWANCE_BYTES:
            break
    return graph, library


def _fixed_shape(port: Port) -> tuple[int, ...]:
    # The only axis of a vector is more likely a length than a batch.
    if port.shape is None or static_shape(port.shape[1:] or port.shape) is None:
        raise UnsupportedError(
            f"input {port.name!r} has the shape {show_shape(port.shape)}, which is not fixed",
            remedy="give its sizes with --shape",
        )
    return tuple(dim if isinstance(dim, int) else 1 for dim in port.shape)


def _ports(declared: Sequence[Port], values: Sequence[Value]) -> list[Port]:
    """The graph's values go on with the state, which has no ports."""
    return [port._replace(shape=v.shape) for port, v in zip(declared, values, strict=False)]


def _write_pair(paths: tuple[Path, Path], contents: tuple[bytes, bytes]) -> None:
    """Neither file is replaced until both are written, since each is wrong with another's mate."""
    folder, remedy = paths[0].parent, "choose another --output"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        taken = [path for path in paths if path.is_dir()]
    except OSError as error:
        cause = f"the folder cannot be used: {error.strerror}"
        raise InputError(cause, where=folder, remedy=remedy) from None
    if taken:
        raise InputError("a folder has the file's name", where=taken[0], remedy=remedy)
    with replacing(paths[0]) as first:
        first.write(contents[0])
        first.flush()
        with replacing(paths[1]) as second:
            second.write(contents[1])
