"""Model files: tells the formats apart, and opens each with its own reader."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from ranvier.graph.errors import ModelError
from ranvier.graph.forks import unforked

if TYPE_CHECKING:
    from ranvier.graph.files import File
    from ranvier.graph.source import Source

_FORMATS = "give a TFLite, TOSA, TOSA MLIR or ONNX model"
_OTHER_FILES = {
    b"PK\x03\x04": "a ZIP archive, such as a Keras, PyTorch, MediaPipe .task or .npz file",
    b"\x89HDF": "an HDF5 file, such as a Keras model",
    b"\x1f\x8b": "a gzip archive",
    b"\x89PNG": "a PNG picture",
    b"\xff\xd8\xff": "a JPEG picture",
    b"\x93NUMPY": "a NumPy array",
    b"RIFF": "a sound or a picture",
    b"%PDF": "a PDF document",
    b"GGUF": "a GGUF file",
    b"\x7fELF": "a program",
    b"ML\xefR": "MLIR bytecode",
}
# The tags of an ONNX model's top-level fields, with any of which the file may start.
_ONNX_TAGS = b"\x08\x12\x1a\x22\x28\x32\x3a\x42\x72"
_MLIR_WORDS = (
    b"tosa.",
    b"func.func",
    b"module {",
    b"module @",
    b"module attributes",
    b"builtin.module",
)
_MOST_SNIFFED = 1 << 20


def format_of(data: bytes, name: str) -> str:
    """The package that reads this file. Its contents decide; the name only explains a failure."""
    if data[4:8] in (b"TFL3", b"TOSA"):
        return "tflite" if data[4:8] == b"TFL3" else "tosa"
    if not data:
        raise ModelError("the file is empty", where=name)
    for magic, kind in _OTHER_FILES.items():
        if data.startswith(magic):
            remedy = f"{_FORMATS}: unpack or convert this file first"
            raise ModelError(f"this is not a model file but {kind}", where=name, remedy=remedy)
    if len(data) < 8:
        raise ModelError(f"the file is truncated: it has only {len(data)} bytes", where=name)
    head = data[:1024].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if head.startswith(b"version https://git-lfs"):
        raise ModelError(
            "this is a Git LFS pointer, saved in place of the model",
            where=name,
            remedy="run `git lfs pull`, or download the file itself",
        )
    if head.startswith((b"<!doctype html", b"<html")):
        raise ModelError(
            "this is a web page, saved in place of the model",
            where=name,
            remedy="download the raw file, not the page that shows it",
        )
    is_text = all(byte >= 0x20 or byte in b"\t\n\r" for byte in data[:1024])
    if is_text and any(word in data for word in _MLIR_WORDS):
        return "tosa"
    if not is_text and data[0] in _ONNX_TAGS and not name.endswith((".tflite", ".tosa")):
        return "onnx"
    if data[0] == _ONNX_TAGS[0] and data[2] in _ONNX_TAGS:
        return "onnx"
    found = "text" if is_text else f"it starts with the bytes {data[:8].hex(' ')}"
    raise ModelError(f"this is not a model file ({found})", where=name, remedy=_FORMATS)


def format_of_file(file: File, name: str) -> str:
    return format_of(bytes(file.read(0, _MOST_SNIFFED)), name)


def open_source(file: File, name: str, signature: str | None = None) -> Source:
    """The model's main entry point, or the signature or function of this name."""
    kind = format_of_file(file, name)
    with unforked:
        reader = import_module(f"ranvier.formats.{kind}")
    if kind == "tosa":
        source: Source = reader.open_source(
            bytes(file.read(0, file.size)), name, file.path, signature
        )
    elif kind == "tflite":
        source = reader.open_source(file, name, signature)
    elif signature is None:
        source = reader.open_source(file, name)
    else:
        raise ModelError("an ONNX model has no signatures", where=name, remedy="do not name one")
    return source
