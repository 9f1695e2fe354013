"""An ONNX model as the runtime sees it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ranvier.formats.onnx.document import STRING, Declaration, Document
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.errors import Error, ModelError
from ranvier.graph.files import File
from ranvier.graph.forks import unforked
from ranvier.graph.ir import Graph
from ranvier.graph.origin import Origin
from ranvier.graph.source import Argument, Port

# Exporters write these for any unknown extent, so two of them need not be equal.
_PLACEHOLDERS = ("?", "*", "-1", "N/A", "None", "none", "unk", "dynamic")


def open_source(file: File, name: str) -> OnnxSource:
    try:
        with unforked:
            from ranvier.formats.onnx.reader import read_document

        document = read_document(file)
        if len(document.outputs) < len(document.graph.outputs):
            document = _with_output_types(name, document)
        return OnnxSource(name, document, file.fingerprint())
    except Error as error:
        error.where = error.where or name
        raise


def _with_output_types(name: str, document: Document) -> Document:
    """The usual way to look inside a model is to add outputs by their names alone."""
    with unforked:
        from ranvier.formats.onnx.taps import every_tensor

    known = every_tensor(name, document, _input_ports(document))
    known |= {declared.name: declared for declared in document.outputs}
    if missing := [output for output in document.graph.outputs if output not in known]:
        raise ModelError(f"the output {missing[0]!r} has no type, and is not a tensor")
    return document._replace(outputs=tuple(known[output] for output in document.graph.outputs))


class OnnxSource:
    def __init__(self, name: str, document: Document, fingerprint: str) -> None:
        self.name, self.document, self.fingerprint = name, document, fingerprint
        self.is_on_disk = False
        self.external_files = document.external_files
        self.inputs = _input_ports(document)
        self.outputs = tuple(_port(x) for each in document.outputs for x in each.as_outputs())
        self.operators = tuple(
            Origin(name, position, operator.type, operator.label)
            for position, operator in enumerate(document.graph.operators)
        )

    @property
    def metadata(self) -> dict[str, Any]:
        """What `ranvier.ort` reports, as plain data that a warm start can keep."""
        return {
            "properties": self.document.properties,
            "inputs": list(map(_described, self.document.inputs)),
            "outputs": list(map(_described, self.document.outputs)),
            "overridable": list(map(_described, self.document.overridable)),
        }

    def fed(self, lengths: Mapping[str, int | None], initializers: Collection[str]) -> OnnxSource:
        """The model for sequences of these lengths, with these initializers as further inputs."""
        fingerprint = f"{self.fingerprint} fed {sorted(lengths.items())} {sorted(initializers)}"
        return OnnxSource(self.name, self.document.fed(lengths, initializers), fingerprint)

    def lower(self, arguments: Sequence[Argument | None]) -> Graph:
        with unforked:
            from ranvier.formats.onnx.translate import translate

        return translate(self.name, self.document, arguments)

    def tapped(self) -> tuple[OnnxSource, tuple[int, ...]]:
        """The model with every operator's results as outputs, and the operator that makes each."""
        with unforked:
            from ranvier.formats.onnx.taps import every_tensor

        tensors = every_tensor(self.name, self.document, self.inputs)
        makers = {
            output: position
            for position, operator in enumerate(self.document.graph.operators)
            for output in operator.outputs
            if output in tensors
        }
        document = self.document._replace(outputs=tuple(tensors[output] for output in makers))
        source = OnnxSource(self.name, document, f"tapped {self.fingerprint}")
        return source, tuple(makers.values())


def _input_ports(document: Document) -> tuple[Port, ...]:
    return tuple(_port(x) for each in document.inputs for x in each.as_inputs())


def _port(declared: Declaration) -> Port:
    def dimension(axis: int, extent: int | str | None) -> Dim:
        if isinstance(extent, int):
            return extent
        # The builder's own symbols have a "#" in their names.
        is_named = extent and extent not in _PLACEHOLDERS and "#" not in extent
        return dims.symbol(str(extent) if is_named else f"{declared.name}[{axis}]")

    vocabulary = declared.vocabulary if declared.dtype == STRING else None
    port = Port(declared.name, declared.stored, None, vocabulary=vocabulary)
    if declared.shape is None:
        return port
    shape = tuple(dimension(axis, extent) for axis, extent in enumerate(declared.shape))
    return port._replace(shape=shape)


def _described(declared: Declaration) -> dict[str, Any]:
    with unforked:
        from ranvier.formats.onnx.reader import type_name

    type, form = f"tensor({type_name(declared.dtype)})", "tensor"
    if declared.keys is not None:
        type, form = f"map({type_name(declared.keys)},{type})", "maps" if declared.labels else "map"
    elif declared.is_sequence or declared.vocabulary:
        form = "sequence" if declared.is_sequence else "strings"
    type = f"seq({type})" if declared.is_sequence or declared.labels else type
    return {
        "name": declared.name,
        "type": f"optional({type})" if declared.optional else type,
        "shape": list(declared.shape or ()) if declared.keys is None else [],
        "denotations": declared.denotations,
        "dtype": declared.dtype,
        "form": form,
        "keys": declared.keys,
        "labels": declared.labels,
        "vocabulary": declared.vocabulary,
        "optional": declared.optional,
    }
