"""The options of custom operators, which are flexbuffer maps."""

from __future__ import annotations

import struct
from typing import Any

from flatbuffers import flexbuffers

from ranvier.graph.errors import LimitError, ModelError

_MOST_OPTIONS = 256
_LONGEST_LIST = 4096


def read_map(data: memoryview | bytes) -> dict[str, Any]:
    """Numbers, texts and lists of numbers. No operator needs more, and containers may be cyclic."""
    if not data:
        return {}
    try:
        entries = flexbuffers.GetRoot(bytes(data)).AsMap
        if len(entries) > _MOST_OPTIONS:
            raise LimitError(f"it has over {_MOST_OPTIONS} custom options")
        keys, values = entries.Keys, entries.Values
        return {keys[i].AsKey: _plain(values[i]) for i in range(len(entries))}
    # The library checks nothing, so damage comes out of it as whatever it trips over.
    except (AssertionError, LookupError, OverflowError, TypeError, ValueError, struct.error):
        raise ModelError("its custom options are damaged") from None


def _plain(value: Any) -> Any:
    """What is too long or too deep to be read stands as an ellipsis."""
    if value.IsNumeric or value.IsBool or value.IsString:
        return value.Value
    if value.IsTypedVector or (value.IsVector and not value.IsMap):
        items = value.AsTypedVector if value.IsTypedVector else value.AsVector
        if len(items) <= _LONGEST_LIST and all(items[i].IsNumeric for i in range(len(items))):
            return [items[i].Value for i in range(len(items))]
    return ...
