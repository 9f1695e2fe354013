"""Turns a picture into a model's input."""

from __future__ import annotations

import functools

import numpy as np
from PIL import Image

from ranvier.graph.errors import InputError
from ranvier.graph.limits import check_tensor_size
from ranvier.graph.source import Port
from ranvier.graph.types import Array, integer_range, is_integer, show_shape
from ranvier.tools.media.geometry import Frame, Layout, layout_of
from ranvier.tools.media.preparation import Normalization, Preparation, unknown_pixels
from ranvier.tools.media.rasters import decode as decode
from ranvier.tools.quantized import to_stored
from ranvier.tools.units import several

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
# The grey that YOLO's letterboxes are trained with.
_BORDER = 114
_VERBS = {"crop": "cropped to", "letterbox": "letterboxed to"}


def fit(picture: Image.Image, port: Port, how: Preparation) -> tuple[Array, str, Frame]:
    """The input for this picture, a note of what was done to it, and where it lies."""
    layout = layout_of(port.shape)
    if layout is None:
        raise InputError(
            f"input {port.name!r} has the shape {show_shape(port.shape)}, which holds no picture",
            remedy="give it an array of that shape in a .npy file",
        )
    if how.pixels is None:
        raise unknown_pixels(port.name, layout.channels)
    width, height = size = _size(picture.size, layout, how)
    check_tensor_size((height, width, layout.channels), port.dtype.itemsize, "an input")
    mode = _MODES[layout.channels]
    converted = _in_mode(picture, mode)
    if mode == "RGBA":
        # Resized together, the others would be multiplied by the fourth as if it were opacity.
        bands = [_fitted(band, size, how) for band in converted.split()]
        pixels, region = np.dstack([band for band, _ in bands]), bands[0][1]
    else:
        pixels, region = _fitted(converted, size, how)
    pixels = pixels.reshape(1, height, width, layout.channels)
    if how.bgr and mode != "L":
        pixels, mode = pixels[..., [2, 1, 0, 3][: layout.channels]], f"BGR{mode[3:]}"
    values = _looked_up(pixels, _table(port, layout.channels, how.pixels))
    arranged = np.ascontiguousarray(np.einsum(f"nhwc->{layout.axes}", values), port.dtype)
    note = (
        f"{picture.width}×{picture.height} picture {_VERBS.get(how.fit or '', 'as')} "
        f"{width}×{height} {'grey' if mode == 'L' else mode}; {how.pixels.describe('pixel')}"
    )
    return arranged, note, Frame(picture.size, size, region)


def on_white(picture: Image.Image) -> Image.Image:
    if not picture.has_transparency_data:
        return picture
    return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))


def _in_mode(picture: Image.Image, mode: str) -> Image.Image:
    if mode != "RGBA":
        picture = on_white(picture)
    elif picture.mode != mode and (picture.info.get("channels") or len(picture.getbands())) > 3:
        raise InputError(
            "the picture's fourth channel is not opacity, and would be lost",
            remedy="give the four channels as a uint8 array in a .npy file",
        )
    return picture if picture.mode == mode else picture.convert(mode)


def _size(own: tuple[int, int], layout: Layout, how: Preparation) -> tuple[int, int]:
    width, height = own
    if how.size:
        height, width = how.size
    elif how.edges:
        scale = min(how.edges[0] / min(own), how.edges[1] / max(own))
        width, height = _scaled(own, scale)
    return (
        layout.width if isinstance(layout.width, int) else width,
        layout.height if isinstance(layout.height, int) else height,
    )


def _scaled(size: tuple[int, int], scale: float) -> tuple[int, int]:
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)


def _fitted(
    picture: Image.Image, size: tuple[int, int], how: Preparation
) -> tuple[Array, tuple[float, float, float, float]]:
    """The pixels at this size, and the region of the picture that they show."""
    resample = Image.Resampling.BICUBIC if how.bicubic else Image.Resampling.BILINEAR
    (width, height), (own_width, own_height) = size, picture.size
    if how.fit == "letterbox":
        inner = _scaled(picture.size, min(width / own_width, height / own_height))
        x, y = (width - inner[0]) // 2, (height - inner[1]) // 2
        boxed = Image.new(picture.mode, size, (_BORDER,) * len(picture.getbands()))
        boxed.paste(picture.resize(inner, resample), (x, y))
        across, down = own_width / inner[0], own_height / inner[1]
        return np.asarray(boxed), (
            -x * across,
            -y * down,
            (width - x) * across,
            (height - y) * down,
        )
    left = top = 0.0
    if how.fit == "crop":
        step = min(own_width / width, own_height / height) * (how.crop or 1)
        left, top = max(own_width - width * step, 0) / 2, max(own_height - height * step, 0) / 2
    region = left, top, own_width - left, own_height - top
    return np.asarray(picture.resize(size, resample, region)), region


def _looked_up(pixels: Array, table: Array | None) -> Array:
    if table is None:
        return pixels
    if len(table) == 1:
        return np.asarray(table[0].take(pixels))
    return np.stack([row.take(pixels[..., c]) for c, row in enumerate(table)], axis=-1)


@functools.lru_cache(maxsize=16)
def _table(port: Port, channels: int, chosen: Normalization) -> Array | None:
    """What each channel stores for each pixel value, or None where that is the pixel itself."""
    if not {len(chosen.mean), len(chosen.std)} <= {1, channels}:
        raise InputError(
            f"the mean and std do not fit an input of {several(channels, 'channel')}",
            remedy="give each one value, as in --mean 127.5, or one for each channel",
        )
    pixels = np.arange(256)
    real = (pixels - np.array(chosen.mean)[:, None]) / np.array(chosen.std)[:, None]
    table = to_stored(real, port)
    # A mean of 127.5 falls between two steps. Rounding those ties would merge pixel values.
    if is_integer(port.dtype) and port.dtype.itemsize == 1 and port.quantization is not None:
        spanning = pixels + integer_range(port.dtype)[0]
        steps = real / port.quantization.scale + port.quantization.zero_point
        if np.abs(steps - spanning).max() < 1:
            table = spanning[None].astype(port.dtype)
    return None if (table == pixels).all() else table
