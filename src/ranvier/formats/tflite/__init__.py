"""TFLite models."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ranvier.formats.tflite.reader import ModelFile
from ranvier.formats.tflite.source import TfliteSource

__all__ = ["TfliteSource", "open_source"]


def open_source(
    data: Any, name: str, path: Path | None = None, signature: str | None = None
) -> TfliteSource:
    """The main graph of the model in these bytes, or the graph of one of its signatures."""
    source = TfliteSource(ModelFile(data, name))
    return source if signature is None else source.for_signature(signature)
