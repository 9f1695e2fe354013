"""TFLite models."""

from __future__ import annotations

from ranvier.formats.tflite.reader import ModelFile
from ranvier.formats.tflite.source import TfliteSource
from ranvier.graph.files import File

__all__ = ["TfliteSource", "open_source"]


def open_source(file: File | bytes, name: str, signature: str | None = None) -> TfliteSource:
    """The main graph of the model, or the graph of one of its signatures."""
    source = TfliteSource(ModelFile(file if isinstance(file, File) else File(file), name))
    return source if signature is None else source.for_signature(signature)
