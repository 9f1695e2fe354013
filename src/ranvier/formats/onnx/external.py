"""Weights that lie in files beside the model."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

from ranvier.graph.errors import LimitError, ModelError
from ranvier.graph.limits import MAX_FILE_BYTES

_LFS_POINTER = b"version https://git-lfs"


class ExternalData:
    """Reads external tensors, only from inside the model's folder, and lists their files."""

    def __init__(self, model: Path | None) -> None:
        self.model = model
        self.files: dict[Path, None] = {}
        self._bytes_read = 0

    def read(self, entries: Mapping[str, str], most: int) -> bytes:
        """The bytes of one tensor, which needs no more than `most`."""
        location = entries.get("location", "")
        numbers = [entries.get(key, "0") for key in ("offset", "length")]
        if "\0" in location or not all(re.fullmatch(r"-?[0-9]{1,19}", text) for text in numbers):
            raise ModelError(f"a tensor's place in the external data file {location!r} is damaged")
        offset, length = map(int, numbers)
        try:
            path = self._locate(location)
            with path.open("rb") as file:
                if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                    raise ModelError(
                        f"the external data file {path.name!r} is a Git LFS pointer",
                        remedy="run `git lfs pull`, or download the file itself",
                    )
                size = path.stat().st_size
                if min(offset, length) < 0 or offset + length > size:
                    raise ModelError(
                        f"the external data file {path.name!r} is truncated: it has {size:,} "
                        f"bytes, but a tensor takes {length:,} from offset {offset:,}"
                    )
                file.seek(offset)
                data = file.read(min(length or size, most))
        except (OSError, RuntimeError) as error:  # A loop of links is a RuntimeError.
            raise ModelError(f"cannot read the external data file {location!r}: {error}") from None
        self.files[path] = None
        self._bytes_read += len(data)
        if self._bytes_read > MAX_FILE_BYTES:
            raise LimitError(f"the external data is past the limit of {MAX_FILE_BYTES:,} bytes")
        return data

    def _locate(self, location: str) -> Path:
        if self.model is None:
            raise ModelError(
                f"the weights are in the external data file {location!r}, but the model was "
                "given as bytes, so it has no folder",
                remedy="load the model by its path",
            )
        folder = self.model.absolute().parent
        path = folder / location
        # Hugging Face's cache links a model and its data into one folder of blobs.
        homes = folder.resolve(), self.model.resolve().parent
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
        return path
