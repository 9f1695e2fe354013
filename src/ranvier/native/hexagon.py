"""Hexagon's relocations, and a static executable for it.

An instruction's operand is scattered over its word, in the bits that a mask names. An operand of
32 bits is split: a preceding extender word has the upper 26, and the instruction the lower 6.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from functools import partial

MACHINE = 164
PAGE_BYTES = 1 << 16

_V66, _EXECUTABLE, _LOAD = 0x66, 2, 1
_READ_EXECUTE, _READ_WRITE = 5, 6
_CALL, _EXTENDER, _ADD_PC, _WHOLE_WORD = 0x01FF3FFE, 0x0FFF3FFF, 0x00001F80, 0xFFFFFFFF


def _relative(mask: int, shift: int, image: bytearray, place: int, destination: int) -> None:
    (word,), operand = struct.unpack_from("<I", image, place), destination - place >> shift
    for position, bit in enumerate(bit for bit in range(32) if mask >> bit & 1):
        word |= (operand >> position & 1) << bit
    struct.pack_into("<I", image, place, word)


PATCHES: dict[int, Callable[[bytearray, int, int], None]] = {
    1: partial(_relative, _CALL, 2),  # R_HEX_B22_PCREL
    16: partial(_relative, _EXTENDER, 6),  # R_HEX_B32_PCREL_X
    31: partial(_relative, _WHOLE_WORD, 0),  # R_HEX_32_PCREL
    65: partial(_relative, _ADD_PC, 0),  # R_HEX_6_PCREL_X
}


def executable(code: bytes, entry: int, code_address: int, data_address: int) -> bytes:
    """An ELF file that loads the code, and a page of zeros to write to, at these page addresses."""
    header_bytes, segment_bytes = 52, 32
    header = struct.pack(
        "<4s3B9xHHIIIIIHHH6x",
        *(b"\x7fELF", 1, 1, 1),  # 32 bits, little-endian, the first version
        *(_EXECUTABLE, MACHINE, 1, code_address + entry),
        *(header_bytes, 0, _V66),  # where the segments are listed, no sections, the processor
        *(header_bytes, segment_bytes, 2),
    )
    segments = [
        (PAGE_BYTES, code_address, len(code), len(code), _READ_EXECUTE),
        (0, data_address, 0, PAGE_BYTES, _READ_WRITE),
    ]
    for offset, address, stored, size, access in segments:
        header += struct.pack(
            "<8I", _LOAD, offset, address, address, stored, size, access, PAGE_BYTES
        )
    return header.ljust(PAGE_BYTES, b"\0") + code
