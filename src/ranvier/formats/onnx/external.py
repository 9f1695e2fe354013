"""Weights that lie in files beside the model."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from ranvier.formats.onnx.skeleton import OWN_FILE
from ranvier.graph.errors import ModelError
from ranvier.graph.files import File, Span

_LFS_POINTER = b"version https://git-lfs"
_LONGEST_POINTER = 1024
_MOST_DIGITS = 20


def find(model: File | None, entries: Mapping[str, str], most: int) -> Span:
    """Where one tensor lies, which needs no more than `most` bytes."""
    location = entries.get("location", "")
    offset, length = (_number(entries, key) for key in ("offset", "length"))
    if model is None:
        raise ModelError("a standard function cannot have external data")
    try:
        locate = partial(_locate, model.path, location)
        file = model if location == OWN_FILE else model.neighbour(location, locate)
    except (OSError, RuntimeError, ValueError) as error:  # A loop of links is a RuntimeError.
        raise ModelError(f"cannot read the external data file {location!r}: {error}") from None
    if file.size < _LONGEST_POINTER and file.read(0, len(_LFS_POINTER)) == _LFS_POINTER:
        raise ModelError(
            f"the external data file {location!r} is a Git LFS pointer",
            remedy="run `git lfs pull`, or download the file itself",
        )
    if offset + length > file.size:
        raise ModelError(
            f"the external data file {location!r} is truncated: it has {file.size:,} "
            f"bytes, but a tensor takes {length:,} from offset {offset:,}"
        )
    # The file's own raw data must be exactly as long as the tensor, which the caller checks.
    return Span(file, offset, length if file is model else min(length or file.size - offset, most))


def _number(entries: Mapping[str, str], key: str) -> int:
    text = entries.get(key, "0").strip()
    if not text.isdecimal() or len(text) > _MOST_DIGITS:
        raise ModelError(f"the {key} of a tensor's external data is {text[:40]!r}")
    return int(text)


def _locate(model: str | None, location: str) -> str:
    """External data is read only from inside the model's folder."""
    if model is None:
        raise ModelError(
            f"the weights are in the external data file {location!r}, but the model was "
            "given as bytes, so it has no folder",
            remedy="load the model by its path",
        )
    folder = Path(model).absolute().parent
    path = folder / location
    # Hugging Face's cache links a model and its data into one folder of blobs.
    homes = folder.resolve(), Path(model).resolve().parent
    climbs = Path(location).is_absolute() or ".." in Path(location).parts
    if climbs or not any(path.resolve().is_relative_to(home) for home in homes):
        raise ModelError(
            f"the external data file {location!r} is outside the model's folder",
            remedy="save the model with its data beside it",
        )
    if not path.is_file():
        raise ModelError(
            f"the external data file {location!r} is missing",
            remedy=f"put it in {folder}, beside the model",
        )
    return str(path)
