"""Turns a picture into a model's input."""

from __future__ import annotations

import functools
import warnings
from contextlib import suppress
from typing import IO, NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ranvier.graph.dims import Dim
from ranvier.graph.errors import InputError
from ranvier.graph.source import Port
from ranvier.graph.types import Array, integer_range, is_integer, show_shape
from ranvier.tools.media.hints import Normalization
from ranvier.tools.quantized import is_quantized, to_real, to_stored
from ranvier.tools.units import several

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_AS_THEY_ARE = Normalization((0.0,), (1.0,), "assumed")
_AROUND_ZERO = Normalization((127.5,), (127.5,), "assumed")
# A quantized input that holds real values this large was calibrated on plain pixels.
_PLAIN_PIXEL = 100


class Layout(NamedTuple):
    """`axes` names the input's axes: n for the batch, then h, w and c."""

    axes: str
    height: Dim
    width: Dim
    channels: int


def layout_of(port: Port) -> Layout | None:
    """How the input holds a picture, or None if it cannot."""
    for axes in ("nhwc", "nchw", "hwc", "nhw", "chw", "hw"):
        if port.shape is not None and len(port.shape) == len(axes):
            extents = dict(zip(axes, port.shape, strict=True))
            channels, batch = extents.get("c", 1), extents.get("n", 1)
            is_flat = 1 in (extents["h"], extents["w"])
            single = batch == 1 or not isinstance(batch, int) or len(axes) == 4
            if isinstance(channels, int) and channels in _MODES and single and not is_flat:
                return Layout(axes, extents["h"], extents["w"], channels)
    return None


def decode(file: IO[bytes]) -> Image.Image:
    """The picture upright, with 8 bits a channel."""
    try:
        with warnings.catch_warnings(action="ignore"):
            picture: Image.Image = Image.open(file)
            picture.load()
            # Pillow turns the picture and then rewrites its other tags, which cameras often spoil.
            with suppress(Exception):
                ImageOps.exif_transpose(picture, in_place=True)
    except UnidentifiedImageError:
        raise InputError(
            "the file is not an array, a picture or a sound in a format that Ranvier reads",
            remedy="save it as .npy, .npz, PNG, JPEG, WAV, FLAC or MP3",
        ) from None
    except Exception as error:  # Pillow's decoders raise many types on damaged files.
        raise InputError(
            f"the picture cannot be decoded: {error}", remedy="save or download it again"
        ) from None
    # Pillow's own conversion clips deep pixels, where they have to be scaled.
    if picture.mode.startswith("I") or picture.mode == "F":
        deep = np.nan_to_num(np.asarray(picture, np.float32))
        white = 65535 if picture.mode != "F" else 1 if deep.max() <= 1 else 255
        return Image.fromarray(np.clip(np.round(deep * (255 / white)), 0, 255).astype(np.uint8))
    # Pillow has no way from this mode to grey.
    return picture.convert("RGB") if picture.mode == "LAB" else picture


def fit(picture: Image.Image, port: Port, given: Normalization | None) -> tuple[Array, str]:
    """The input for this picture, and a note of what was done to it."""
    layout = layout_of(port)
    if layout is None:
        raise InputError(
            f"input {port.name!r} has the shape {show_shape(port.shape)}, which holds no picture",
            remedy="give it an array of that shape in a .npy file",
        )
    mode = _MODES[layout.channels]
    if picture.has_transparency_data and mode != "RGBA":
        paper = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(paper, picture.convert("RGBA"))
    width = layout.width if isinstance(layout.width, int) else picture.width
    height = layout.height if isinstance(layout.height, int) else picture.height
    converted = picture if picture.mode == mode else picture.convert(mode)
    resized = converted.resize((width, height), Image.Resampling.BILINEAR)
    pixels = np.asarray(resized).reshape(1, height, width, layout.channels)
    table, scaling = _table(port, layout.channels, given)
    if table is None:
        values = pixels
    elif len(table) == 1:
        values = table[0].take(pixels)
    else:
        values = np.stack([row.take(pixels[..., c]) for c, row in enumerate(table)], axis=-1)
    arranged = np.einsum(f"nhwc->{layout.axes}", values)
    colours = "grey" if mode == "L" else mode
    note = f"{picture.width}×{picture.height} picture as {width}×{height} {colours}; {scaling}"
    return np.ascontiguousarray(arranged, port.dtype), note


@functools.lru_cache(maxsize=16)
def _table(port: Port, channels: int, given: Normalization | None) -> tuple[Array | None, str]:
    """What each channel stores for each pixel value, or None where that is the pixel itself."""
    pixels = np.arange(256)
    is_byte = is_integer(port.dtype) and port.dtype.itemsize == 1
    spanning = pixels + integer_range(port.dtype)[0] if is_byte else pixels
    if is_byte and given is None:
        table = spanning[None].astype(port.dtype)
        note = f"pixels span the {port.dtype} range (assumed; see --mean and --std)"
    else:
        chosen = given or _guess(port)
        if not {len(chosen.mean), len(chosen.std)} <= {1, channels}:
            raise InputError(
                f"the mean and std do not fit an input of {several(channels, 'channel')}",
                remedy="give each one value, as in --mean 127.5, or one for each channel",
            )
        real = (pixels - np.array(chosen.mean)[:, None]) / np.array(chosen.std)[:, None]
        table, note = to_stored(real, port), chosen.describe("pixel")
        # A mean of 127.5 falls between two steps. Rounding those ties would merge pixel values.
        if is_byte and port.quantization is not None:
            steps = real / port.quantization.scale + port.quantization.zero_point
            if np.abs(steps - spanning).max() < 1:
                table = spanning[None].astype(port.dtype)
    return None if (table == pixels).all() else table, note


def _guess(port: Port) -> Normalization:
    if is_quantized(port):
        largest = to_real(np.array(integer_range(port.dtype)[1]), port)
        return _AS_THEY_ARE if largest > _PLAIN_PIXEL else _AROUND_ZERO
    return _AS_THEY_ARE if is_integer(port.dtype) else _AROUND_ZERO
