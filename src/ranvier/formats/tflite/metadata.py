"""What a model says about its own use: labels, normalization and sample rate.

The description is a flatbuffer of its own, and names files in a zip archive after the model.
"""

from __future__ import annotations

import io
import lzma
import zipfile
import zlib
from typing import NamedTuple

from ranvier.formats.flatbuffer import Buffer, Table
from ranvier.formats.tflite.reader import ModelFile
from ranvier.graph.errors import LimitError, ModelError
from ranvier.graph.types import f32, i8, u8, u32

_NORMALIZATION = 1
_AUDIO = 4
# Labels of the positions along a tensor's axis, and labels of its values.
_LABEL_FILES = (2, 3)
_MOST_LABEL_BYTES = 1 << 26
_ARCHIVE_ERRORS = (
    zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError, ValueError,
)  # fmt: skip


class Metadata(NamedTuple):
    """By the position of an output or an input. Normalization is (means, deviations)."""

    labels: dict[int, list[str]]
    normalization: dict[int, tuple[tuple[float, ...], tuple[float, ...]]]
    sample_rates: dict[int, int]


def read_metadata(file: ModelFile) -> Metadata:
    """Without a description, a `labels.txt` in the archive belongs to the first output."""
    span = file.metadata.get("TFLITE_METADATA")
    data = span and span.read()
    graphs = Buffer(data, f"the metadata of {file.name}").root().tables(3) if data else []
    inputs, outputs = (graphs[0].tables(2), graphs[0].tables(3)) if graphs else ([], [])
    found = Metadata({}, {}, {})
    for position, tensor in enumerate(inputs):
        for unit in tensor.tables(4):
            if options := _member(unit, _NORMALIZATION):
                found.normalization[position] = options.numbers(0, f32), options.numbers(1, f32)
        audio = _member(tensor.table(3), _AUDIO)
        if audio and audio.scalar(0, u32):
            found.sample_rates[position] = audio.scalar(0, u32)
    names = {} if graphs else {0: "labels.txt"}
    for position, tensor in enumerate(outputs):
        # The first file is in the model's own language; any others are translations.
        for entry in reversed(tensor.tables(6)):
            if entry.scalar(2, i8) in _LABEL_FILES:
                names[position] = entry.text(0)
    texts = _archived(file, set(names.values()))
    for position, name in names.items():
        if name in texts:
            found.labels[position] = texts[name]
    return found


def _member(table: Table | None, tag: int) -> Table | None:
    """The table in a union that is the first field, if it has this tag."""
    return table.table(1) if table and table.scalar(0, u8) == tag else None


def _archived(file: ModelFile, names: set[str]) -> dict[str, list[str]]:
    """The lines of those of these files that the archive has."""
    if not names:
        return {}
    stream = io.BytesIO(file.contents.read(0, file.contents.size))
    try:
        if not zipfile.is_zipfile(stream):
            return {}
        with zipfile.ZipFile(stream) as archive:
            entries = [entry for entry in archive.infolist() if entry.filename in names]
            if sum(entry.file_size for entry in entries) > _MOST_LABEL_BYTES:
                raise LimitError(
                    f"its labels are over {_MOST_LABEL_BYTES:,} bytes", where=file.name
                )
            texts = {e.filename: archive.read(e).decode("utf-8-sig", "replace") for e in entries}
    except _ARCHIVE_ERRORS as error:
        raise ModelError(
            f"the archive of its labels is damaged: {error}", where=file.name
        ) from None
    return {name: text.rstrip().splitlines() for name, text in texts.items()}
