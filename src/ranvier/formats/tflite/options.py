"""The options that a file sets on an operator, whether or not we know what they mean."""

from __future__ import annotations

import struct
from functools import cache
from typing import Any

from ranvier.formats.tflite import schema
from ranvier.formats.tflite.reader import OperatorInfo, read_fields
from ranvier.graph.errors import ModelError

_LAYOUTS = {tag: name for name, (tag, _) in schema.OPTIONS.items()}


@cache
def defaults_of(layout: str) -> dict[str, Any]:
    if layout in schema.STRUCTURES:
        return dict.fromkeys(schema.STRUCTURES[layout].split(), 0)
    return read_fields(None, layout) if layout else {}


def given_options(info: OperatorInfo, layout: str) -> dict[str, Any]:
    """Those that differ from their defaults. One that `layout` lacks gets a name that it lacks."""
    if info.is_custom:
        return _structure(info.custom_options, layout) if layout else _map(info.custom_options)
    if info.options is None:
        return {}
    written = _LAYOUTS.get(info.options_tag, "")
    defaults, fields = defaults_of(written), info.read_options(written) if written else {}
    prefix = "" if written == layout else f"{written}Options."
    given = {prefix + name: value for name, value in fields.items() if value != defaults[name]}
    unknown = [slot for slot in info.options.slots() if slot >= len(fields)]
    return given | {f"field {slot} of its table": "unknown" for slot in unknown}


def _structure(data: memoryview, layout: str) -> dict[str, int]:
    """Older writers stop before the later fields."""
    names = dict(enumerate(defaults_of(layout)))
    if len(data) % 4 or not data:
        raise ModelError(f"its custom options must be 32-bit integers, but are {len(data)} bytes")
    words = enumerate(struct.unpack(f"<{len(data) // 4}i", data))
    return {names.get(place, f"word {place}"): word for place, word in words if word}


def _map(data: memoryview) -> dict[str, Any]:
    from ranvier.formats.tflite.flexbuffer import read_map

    # TensorFlow copies its own notes on a node, whose names start so, among the options.
    return {name: value for name, value in read_map(data).items() if not name.startswith("_")}
