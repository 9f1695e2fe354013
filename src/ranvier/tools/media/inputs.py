"""Reads a model's inputs from the user's files."""

from __future__ import annotations

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from ranvier.graph.errors import Error, InputError
from ranvier.graph.source import Port
from ranvier.graph.types import Array, is_float, is_integer, show_shape
from ranvier.tools.media.hints import Hints
from ranvier.tools.quantized import is_quantized, to_stored
from ranvier.tools.units import several

_NPY, _NPZ = b"\x93NUM", b"PK\x03\x04"
_MP3 = (b"ID3", b"\xff\xfb", b"\xff\xfa", b"\xff\xf3", b"\xff\xf2", b"\xff\xe3")
_SOUNDS = (b"fLaC", b"OggS", b"RF64", b"FORM", b"caff", b".snd", b"NIST_1A", *_MP3)


class Feed(NamedTuple):
    """One input, and a note of what was assumed in making it."""

    array: Array
    note: str = ""


class Reader(NamedTuple):
    """Makes the inputs of one model. It has one `Hints` for each port."""

    ports: Sequence[Port]
    hints: Sequence[Hints]

    def from_arguments(self, arguments: Sequence[str]) -> list[Feed]:
        """Each argument is FILE or NAME=FILE. Those with no name go to the inputs in order."""
        names = [port.name for port in self.ports]
        paths: dict[int, Path] = {}
        unnamed = []
        for argument in arguments:
            name, _, file = argument.partition("=")
            if file and name in names:
                paths[names.index(name)] = Path(file)
            else:
                unnamed.append(Path(argument))
        if len(arguments) == 1 and not paths:
            with reading(unnamed[0]) as opened:
                return self.from_file(opened)
        free = [position for position in range(len(names)) if position not in paths]
        if len(free) != len(unnamed):
            raise self._wrong_count(len(arguments))
        paths.update(zip(free, unnamed, strict=True))
        feeds = []
        for position in range(len(names)):
            with reading(paths[position]) as opened:
                feeds += Reader([self.ports[position]], [self.hints[position]]).from_file(opened)
        return feeds

    def from_file(self, file: IO[bytes]) -> list[Feed]:
        """All of the inputs from one file, whose contents tell its kind."""
        header = file.read(12)
        file.seek(0)
        if header.startswith(_NPZ):
            with damage_to_arrays(), np.load(file) as archive:
                arrays = self._select(archive)
            return self.from_arrays(arrays)
        if len(self.ports) != 1:
            raise self._wrong_count(1)
        port, hints = self.ports[0], self.hints[0]
        if not header:
            raise InputError("the file is empty", remedy="save or download it again")
        if header.startswith(_NPY):
            with damage_to_arrays():
                array = np.load(file)
            return self.from_arrays([array])
        if header.startswith(_SOUNDS) or header[8:] == b"WAVE":
            from ranvier.tools.media import sounds

            return [Feed(*sounds.fit(file, port, hints.rate, hints.normalization))]
        from ranvier.tools.media import pictures

        return [Feed(*pictures.fit(pictures.decode(file), port, hints.normalization))]

    def from_arrays(self, arrays: Sequence[Array]) -> list[Feed]:
        if len(arrays) != len(self.ports):
            raise self._wrong_count(len(arrays))
        return list(map(_fit_array, arrays, self.ports, self.hints))

    def _select(self, archive: Mapping[str, Array]) -> list[Array]:
        names = [port.name for port in self.ports]
        in_order = [f"arr_{position}" for position in range(len(names))]
        only = [list(archive), ["input"]] if len(names) == 1 else []
        for keys in (names, in_order, *only):
            if len(keys) == len(names) and set(keys) <= set(archive):
                return [np.asarray(archive[key]) for key in keys]
        raise InputError(
            f"the file has the arrays {list(archive)}, but the model's inputs are {names}",
            remedy="save the arrays under the inputs' names, or in order with no names",
        )

    def _wrong_count(self, count: int) -> InputError:
        wanted = ", ".join(f"{p.name!r} {p.dtype}{show_shape(p.shape)}" for p in self.ports)
        return InputError(
            f"the model takes {several(len(self.ports), 'input')} ({wanted}), but got {count}",
            remedy="give one file for each input, or one .npz with all of them",
        )


@contextmanager
def damage_to_arrays(where: object = "") -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:  # NumPy, zipfile, zlib and the header's parser all have their own.
        raise InputError(
            f"the array cannot be read: {error}",
            where=where,
            remedy="save numbers with numpy.save or savez",
        ) from None


@contextmanager
def reading(path: Path) -> Iterator[IO[bytes]]:
    """Only what a decoder asks for is read, so a film among the pictures costs no memory."""
    try:
        with path.open("rb") as file:
            yield file if file.seekable() else io.BytesIO(file.read())
    except OSError as error:
        raise InputError(str(error.strerror), where=path, remedy="check the path") from None
    except Error as error:
        error.where = str(path)
        raise


def _fit_array(array: Array, port: Port, hints: Hints) -> Feed:
    missing_axes = 0 if port.shape is None else len(port.shape) - array.ndim
    if array.dtype == np.uint8 and missing_axes > 0 and (feed := _as_picture(array, port, hints)):
        return feed
    if missing_axes == 1:
        array = array[None]
    if array.dtype == port.dtype:
        return Feed(array)
    if hints.quantize and is_float(array.dtype) and is_quantized(port):
        return Feed(to_stored(array, port), f"{array.dtype} quantized to {port.dtype}")
    # NumPy makes 64-bit numbers unless told otherwise, and another machine may swap the bytes.
    is_swapped = array.dtype.newbyteorder() == port.dtype
    is_default_integer = is_integer(array.dtype) and array.itemsize >= 4 and is_integer(port.dtype)
    if is_swapped or (is_float(array.dtype) and is_float(port.dtype)) or is_default_integer:
        with np.errstate(over="ignore"):
            converted = array.astype(port.dtype)
        if not is_default_integer or np.array_equal(converted, array):
            return Feed(converted, f"{array.dtype} converted to {port.dtype}")
    remedy = f"save the array as {port.dtype}"
    if is_quantized(port) and is_float(array.dtype):
        remedy += ", or pass --quantize if it holds real values"
    raise InputError(f"input {port.name!r} takes {port.dtype}, not {array.dtype}", remedy=remedy)


def _as_picture(pixels: Array, port: Port, hints: Hints) -> Feed | None:
    from PIL import Image

    from ranvier.tools.media import pictures

    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    is_picture = pixels.size and (pixels.ndim == 2 or pixels.shape[2:] in ((3,), (4,)))
    if not is_picture or pictures.layout_of(port) is None:
        return None
    return Feed(*pictures.fit(Image.fromarray(pixels), port, hints.normalization))
