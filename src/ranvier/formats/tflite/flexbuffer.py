"""The options of custom operators, which are flexbuffer maps."""

from __future__ import annotations

import struct

from flatbuffers import flexbuffers

from ranvier.graph.errors import ModelError

_MOST_OPTIONS = 256


def read_map(data: memoryview) -> dict[str, float]:
    """The numbers and booleans in the map. No operator needs more, and containers may be cyclic."""
    if not data:
        return {}
    try:
        entries = flexbuffers.GetRoot(bytes(data)).AsMap
        keys, values = entries.Keys, entries.Values
        pairs = ((keys[i].AsKey, values[i]) for i in range(min(len(entries), _MOST_OPTIONS)))
        return {key: value.Value for key, value in pairs if value.IsNumeric or value.IsBool}
    # The library checks nothing, so damage comes out of it as whatever it trips over.
    except (AssertionError, LookupError, OverflowError, TypeError, ValueError, struct.error):
        raise ModelError("its custom options are damaged") from None
