"""Decodes a picture to 8 bits a channel, or says why that would be a guess."""

from __future__ import annotations

import warnings
from contextlib import suppress
from typing import IO

import numpy as np
from PIL import Image, ImageOps, ImageSequence, UnidentifiedImageError

from ranvier.graph.errors import Error, InputError
from ranvier.graph.types import Array

# Pillow's other formats include PostScript, for which it starts Ghostscript.
_COMMON = ("PNG", "JPEG", "BMP", "GIF", "PPM")
_RARER = ("TIFF", "WEBP", "AVIF", "JPEG2000", "QOI", "ICO", "PCX", "SGI", "DDS", "PSD", "TGA")
# TIFF's tags.
_KIND_OF_PAGE, _BITS, _PHOTOMETRIC, _CHANNELS, _LARGEST = 254, 258, 262, 277, 281
_THUMBNAIL = 1
_TWELVE_BITS = 4095
_RESCALE = "save it with 8 bits a channel, or give the input's values in a .npy file"


def decode(file: IO[bytes]) -> Image.Image:
    """The picture upright. `info["channels"]` counts those in the file, where a TIFF says."""
    try:
        with warnings.catch_warnings(action="ignore"):
            picture = _open(file)
            _expect_one_page(picture)
            tags = dict(getattr(picture, "tag_v2", {}))
            is_wide = picture.format in ("PNG", "TIFF") and ";16" in str(getattr(picture, "tile"))  # noqa: B009
            picture.load()
            # Pillow turns the picture and then rewrites its other tags, which cameras often spoil.
            with suppress(Exception):
                ImageOps.exif_transpose(picture, in_place=True)
    except Error:
        raise
    except UnidentifiedImageError:
        raise InputError(
            "the file is not an array, a picture or a sound in a format that Ranvier reads",
            remedy="save it as .npy, .npz, CSV, PNG, JPEG, WAV, FLAC or MP3",
        ) from None
    except Exception as error:  # Pillow's decoders raise many types on damaged files.
        raise InputError(
            f"the picture cannot be decoded: {error}", remedy="save or download it again"
        ) from None
    if picture.mode.startswith("I") or picture.mode == "F":
        return _from_deep_grey(picture, tags)
    if is_wide:
        # Pillow has kept the high byte of each colour.
        _expect_all_bits_used(int(np.asarray(picture)[..., :3].max()) << 8)
    picture.info["channels"] = tags.get(_CHANNELS)
    # Pillow has no way from this mode to grey.
    return picture.convert("RGB") if picture.mode == "LAB" else picture


def _open(file: IO[bytes]) -> Image.Image:
    with suppress(UnidentifiedImageError):
        return Image.open(file, formats=_COMMON)
    Image.init()
    return Image.open(file, formats=[name for name in _RARER if name in Image.OPEN])


def _expect_one_page(picture: Image.Image) -> None:
    # The further frames of a camera's JPEG are previews, and those of a PSD are its layers.
    if picture.format in ("MPO", "PSD") or not getattr(picture, "is_animated", False):
        return
    if picture.format == "TIFF":
        kinds = (page.getexif().get(_KIND_OF_PAGE, 0) for page in ImageSequence.Iterator(picture))
        if all(kind & _THUMBNAIL for number, kind in enumerate(kinds) if number):
            picture.seek(0)
            return
    parts = "pages" if picture.format == "TIFF" else "frames"
    raise InputError(
        f"the {picture.format} file has several {parts}, and the model takes one picture",
        remedy=f"save the {parts} as files of their own",
    )


def _from_deep_grey(picture: Image.Image, tags: dict[int, object]) -> Image.Image:
    """Pillow's own conversion clips deep pixels, where they have to be scaled."""
    deep = np.asarray(picture)
    light = np.clip(deep.astype(np.float32) / _white(picture, deep, tags), 0, 1)
    if tags.get(_PHOTOMETRIC) == 0:
        light = 1 - light
    grey = Image.fromarray(np.round(light * 255).astype(np.uint8))
    if (clear := picture.info.get("transparency")) is not None:
        grey.putalpha(Image.fromarray(np.where(deep == clear, 0, 255).astype(np.uint8)))
    return grey


def _white(picture: Image.Image, deep: Array, tags: dict[int, object]) -> float:
    least, largest = float(deep.min()), float(deep.max())
    if picture.mode == "F":
        # Filtering overshoots a little. Only bright or whole values show a scale of 255.
        if least > -0.05 and largest < 1.05:
            return 1
        if least > -12 and largest < 267 and (largest > 32 or (deep == deep.round()).all()):
            return 255
    elif picture.mode == "I" and picture.format == "TIFF":
        if least >= 0 and largest <= 255:
            return 255
    elif tags.get(_BITS) == (12,):
        return _TWELVE_BITS
    else:
        match tags.get(_LARGEST):
            case (int(stated),) if 0 < largest <= stated:
                return stated
        _expect_all_bits_used(largest)
        return 65535
    kind = "32-bit floats" if picture.mode == "F" else "signed or 32-bit integers"
    raise InputError(
        f"the picture has {kind} from {least:g} to {largest:g}, and does not say which is white",
        remedy=_RESCALE,
    )


def _expect_all_bits_used(largest: float) -> None:
    if 0 < largest <= _TWELVE_BITS:
        raise InputError(
            "the 16-bit picture uses 12 bits or fewer, and does not say which value is white",
            remedy=_RESCALE,
        )
