"""Cuts the large tensors out of an ONNX file before protobuf sees it.

Protobuf would copy every weight, and then copy it again for each reader. So this walks the wire
format, and turns each large `raw_data` into external data that points back into the file.
"""

from __future__ import annotations

from ranvier.graph.deferred import LEAST_DEFERRED_BYTES

# The location of external data that lies in the model's own file.
OWN_FILE = "\0"

# For each kind of message, the fields that may hold tensors, and their kinds.
_INNER = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {},
}
_RAW_DATA, _EXTERNAL_DATA, _DATA_LOCATION = 9, 13, 14
# An attribute with floats, integers or strings has no tensor, and may have millions of fields.
_LISTS = 7, 8, 9
_VARINT, _BYTES = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
# Protobuf's own limit.
_MOST_DEPTH = 100


class _Malformed(Exception):
    pass


def skeleton(data: memoryview) -> bytes:
    """The model less its large tensors. Whatever makes no sense is left for protobuf to refuse."""
    return _message(data, 0, len(data), "model", 0)


def _message(data: memoryview, start: int, end: int, kind: str, depth: int) -> bytes:
    pieces: list[bytes | memoryview] = []
    position = copied = start
    # It goes last, where it overrides a `data_location` that the tensor states after its data.
    reference = b""
    try:
        while position < end and depth < _MOST_DEPTH:
            field_start = position
            number, contents, position = _next_field(data, position, end)
            if kind == "attribute" and number in _LISTS:
                break
            if position - contents < LEAST_DEFERRED_BYTES:
                continue
            if (kind, number) == ("tensor", _RAW_DATA):
                replacement, reference = b"", _reference(contents, position - contents)
            elif inner := _INNER[kind].get(number):
                replacement = _field(number, _message(data, contents, position, inner, depth + 1))
            else:
                continue
            pieces += data[copied:field_start], replacement
            copied = position
    except _Malformed:
        pass
    return b"".join([*pieces, data[copied:end], reference])


def _next_field(data: memoryview, position: int, end: int) -> tuple[int, int, int]:
    """A field's number, and where its contents start and end."""
    tag, position = _read_varint(data, position, end)
    if tag & 7 == _VARINT:
        return tag >> 3, position, _read_varint(data, position, end)[1]
    if tag & 7 == _BYTES:
        length, position = _read_varint(data, position, end)
    else:
        length = _FIXED_SIZES.get(tag & 7, end)
    if position + length > end:
        raise _Malformed
    return tag >> 3, position, position + length


def _read_varint(data: memoryview, position: int, end: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[position : min(position + 10, end)].tolist()):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, position + count + 1
    raise _Malformed


def _reference(offset: int, length: int) -> bytes:
    entries = {"location": OWN_FILE, "offset": str(offset), "length": str(length)}
    pairs = (_field(1, key.encode()) + _field(2, text.encode()) for key, text in entries.items())
    is_external = _varint(_DATA_LOCATION << 3 | _VARINT) + _varint(1)
    return b"".join(_field(_EXTERNAL_DATA, pair) for pair in pairs) + is_external


def _field(number: int, contents: bytes) -> bytes:
    return _varint(number << 3 | _BYTES) + _varint(len(contents)) + contents


def _varint(value: int) -> bytes:
    groups = [value >> shift & 0x7F for shift in range(0, max(value.bit_length(), 1), 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])
