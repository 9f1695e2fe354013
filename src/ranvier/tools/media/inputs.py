"""Reads a model's inputs from the user's files."""

from __future__ import annotations

import io
import itertools
import re
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from ranvier.graph.errors import Error, InputError
from ranvier.graph.source import Port
from ranvier.graph.types import Array, integer_range, is_float, is_integer, show_shape
from ranvier.tools.files import archive_keys
from ranvier.tools.media import streaming, tables
from ranvier.tools.media.geometry import Frame, layout_of
from ranvier.tools.media.preparation import Preparation, UnpreparedError
from ranvier.tools.quantized import is_quantized, to_stored
from ranvier.tools.units import several

if TYPE_CHECKING:
    from PIL import Image

_NPY, _NPZ = b"\x93NUM", b"PK\x03\x04"
_MP3 = (b"ID3", b"\xff\xfb", b"\xff\xfa", b"\xff\xf3", b"\xff\xf2", b"\xff\xe3")
_SOUNDS = (b"fLaC", b"OggS", b"RF64", b"FORM", b"caff", b".snd", b"NIST_1A", *_MP3)
_UTF16 = (b"\xff\xfe", b"\xfe\xff")
# Control characters, or the start of a picture or a sound whose header is text.
_NOT_TEXT = re.compile(rb"[\x00-\x08\x0e-\x19]|\AP[1-7fF]\s+[#\d]|\ANIST_1A")

# One file for the whole model, an array for each input, or files by their inputs' positions.
Source: TypeAlias = "IO[bytes] | Sequence[Array] | Mapping[int, Path]"


class Feed(NamedTuple):
    """One input, and a note of how it was made."""

    array: Array
    note: str = ""
    frame: Frame | None = None
    picture: Image.Image | None = None


class Step(NamedTuple):
    """The inputs of one run. For a window of a recording, the times are its seconds, and
    `carried` maps each input that is state to the output that has its next value."""

    feeds: list[Feed]
    start: float | None = None
    end: float | None = None
    carried: Mapping[int, int] = {}


class Reader(NamedTuple):
    """Makes the inputs of one model. It has a preparation for each port."""

    ports: Sequence[Port]
    preparations: Sequence[Preparation]
    outputs: Sequence[Port] = ()

    def steps(self, source: Source) -> Generator[Step]:
        """A step for each window of a recording, and just one for anything else."""
        if isinstance(source, Mapping):
            parts = {i: self._from_path(path, i) for i, path in source.items()}
        elif isinstance(source, Sequence):
            yield Step(self.from_arrays(source))
            return
        elif (kind := _kind(source)) == "archive":
            with damage_to_arrays(), np.load(source) as archive:
                arrays = self._select(archive)
            yield Step(self.from_arrays(arrays))
            return
        elif len(self.ports) == 1 or (self.ports and kind == "sound"):
            position = streaming.sound_input(self.ports, range(len(self.ports)), self.outputs)
            parts = {position: self._from_file(source, position)}
        else:
            raise self._wrong_count(1)
        yield from self._joined(parts)

    def from_arguments(self, arguments: Sequence[str]) -> Generator[Step]:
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
                yield from self.steps(opened)
            return
        free = [position for position in range(len(names)) if position not in paths]
        if len(unnamed) == 1 < len(free):
            free = [streaming.sound_input(self.ports, free, self.outputs)]
        if unnamed and len(free) != len(unnamed):
            raise self._wrong_count(len(arguments))
        yield from self.steps(paths | dict(zip(free, unnamed, strict=False)))

    def from_file(self, file: IO[bytes]) -> list[Feed]:
        """The inputs of the first step."""
        return next(self.steps(file)).feeds

    def from_arrays(self, arrays: Sequence[Array]) -> list[Feed]:
        if len(arrays) != len(self.ports):
            raise self._wrong_count(len(arrays))
        return list(map(_from_array, arrays, self.ports, self.preparations))

    def _from_path(self, path: Path, position: int) -> Iterator[Step]:
        with reading(path) as file:
            yield from self._from_file(file, position)

    def _from_file(self, file: IO[bytes], position: int) -> Iterator[Step]:
        """The steps of one input alone."""
        port, how = self.ports[position], self.preparations[position]
        match _kind(file):
            case "archive":
                yield from Reader([port], [how]).steps(file)
            case "array":
                with damage_to_arrays():
                    array = np.load(file)
                yield Step([_from_array(array, port, how)])
            case "text":
                yield Step([_from_table(tables.read_numbers(file), port, how)])
            case "sound":
                from ranvier.tools.media import sounds

                for window in sounds.windows(file, port, how):
                    yield Step([Feed(window.array, window.note)], window.start, window.end)
            case _:
                from ranvier.tools.media import pictures

                picture = pictures.decode(file)
                yield Step([Feed(*pictures.fit(picture, port, how), picture)])

    def _joined(self, parts: Mapping[int, Iterator[Step]]) -> Iterator[Step]:
        """Recordings go on side by side, and any other input is the same for every window."""
        firsts = {position: next(part) for position, part in parts.items()}
        feeds = {position: step.feeds[0] for position, step in firsts.items()}
        sounds = [position for position, step in firsts.items() if step.start is not None]
        carried = self._fill_in(feeds, sounds) if sounds else {}
        if len(feeds) != len(self.ports):
            raise self._wrong_count(len(parts))
        if not sounds:
            yield Step([feeds[position] for position in sorted(feeds)])
            return
        recordings = (itertools.chain([firsts[i]], parts[i]) for i in sounds)
        for windows in itertools.zip_longest(*recordings):
            if None in windows:
                raise InputError("the recordings differ in length", remedy="cut them to one length")
            feeds.update(zip(sounds, (window.feeds[0] for window in windows), strict=True))
            ordered = [feeds[position] for position in sorted(feeds)]
            yield Step(ordered, windows[0].start, windows[0].end, carried)

    def _fill_in(self, feeds: dict[int, Feed], sounds: Sequence[int]) -> dict[int, int]:
        """Adds the sample rate and the first state of a streaming model. Gives what is carried."""
        sound, how = self.ports[sounds[0]], self.preparations[sounds[0]]
        states = []
        for position, port in enumerate(self.ports):
            if position not in feeds and streaming.takes_rate(port) and how.rate:
                rate = np.full([1] * len(port.shape or ()), how.rate, port.dtype)
                feeds[position] = Feed(rate, f"the sample rate, {how.rate}")
            elif position not in feeds or (
                position not in sounds and streaming.is_called_state(port)
            ):
                states.append(position)
        carried = streaming.partners(self.ports, states, self.outputs)
        if carried and not how.hop and -1 in (streaming.waveform_shape(sound) or ()):
            raise UnpreparedError(
                f"the model streams, but nothing says how much sound input {sound.name!r} takes",
                remedy="give the seconds of a window, as in --hop 0.032, or its size with --shape",
            )
        for position, output in carried.items():
            port = self.ports[position]
            zeros = np.zeros([dim if isinstance(dim, int) else 1 for dim in port.shape or ()])
            first = feeds[position].array if position in feeds else to_stored(zeros, port)
            feeds[position] = Feed(
                first, f"state, carried from output {self.outputs[output].name!r}"
            )
        return carried

    def _select(self, archive: Mapping[str, Array]) -> list[Array]:
        names = [port.name for port in self.ports]
        in_order = [f"arr_{position}" for position in range(len(names))]
        only = [list(archive), ["input"]] if len(names) == 1 else []
        for keys in (names, archive_keys(names), in_order, *only):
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
        error.where = error.where or str(path)
        raise


def _kind(file: IO[bytes]) -> str:
    header = file.read(512)
    file.seek(0)
    if not header:
        raise InputError("the file is empty", remedy="save or download it again")
    if header.startswith((_NPY, _NPZ)):
        return "array" if header.startswith(_NPY) else "archive"
    if header.startswith(_UTF16) or not _NOT_TEXT.search(header):
        return "text"
    return "sound" if header.startswith(_SOUNDS) or header[8:12] == b"WAVE" else "picture"


def _from_table(table: Array, port: Port, how: Preparation) -> Feed:
    """Text has no types, so only its values can tell real numbers from stored ones."""
    array = tables.shaped(table, port)
    note = f"{several(len(table), 'row')} of {several(table.shape[1], 'number')}"
    if not is_integer(port.dtype):
        return Feed(array.astype(port.dtype), note)
    low, high = integer_range(port.dtype)
    could_be_stored = bool(((array == array.round()) & (array >= low) & (array <= high)).all())
    if is_quantized(port):
        stored = to_stored(array, port)
        if could_be_stored and not how.quantize and not np.array_equal(stored, array):
            raise UnpreparedError(
                f"the numbers are whole, so they may be real values or what {port.name!r} stores",
                remedy=f"add --quantize for real values, or save stored ones as {port.dtype} .npy",
            )
        return Feed(stored, f"{note}, quantized to {port.dtype}")
    if not could_be_stored:
        cause = f"input {port.name!r} takes {port.dtype}, which cannot hold these numbers"
        raise InputError(cause, remedy=f"give whole numbers from {low} to {high}")
    return Feed(array.astype(port.dtype), note)


def _from_array(array: Array, port: Port, how: Preparation) -> Feed:
    feed = _fit_array(array, port, how)
    layout = layout_of(feed.array.shape) if feed.array.ndim == 4 and not feed.frame else None
    if layout and isinstance(layout.width, int) and isinstance(layout.height, int):
        return feed._replace(frame=Frame.whole(layout.width, layout.height))
    return feed


def _fit_array(array: Array, port: Port, how: Preparation) -> Feed:
    missing_axes = 0 if port.shape is None else len(port.shape) - array.ndim
    if array.dtype == np.uint8 and missing_axes > 0 and (feed := _as_picture(array, port, how)):
        return feed
    if missing_axes == 1:
        array = array[None]
    if array.dtype == port.dtype:
        return Feed(array)
    if how.quantize and is_float(array.dtype) and is_quantized(port):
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


def _as_picture(pixels: Array, port: Port, how: Preparation) -> Feed | None:
    from PIL import Image

    from ranvier.tools.media import pictures

    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    is_picture = pixels.size and (pixels.ndim == 2 or pixels.shape[2:] in ((3,), (4,)))
    if not is_picture or layout_of(port.shape) is None:
        return None
    picture = Image.fromarray(pixels)
    return Feed(*pictures.fit(picture, port, how), picture)
