"""AArch64's relocations.

A constant's address takes two instructions: one finds its 4 KiB page from the current one, and the
next adds its place in that page. So an image runs at any multiple of 4 KiB, and with any page size.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from functools import partial

MACHINE = 183

_PAGE_BITS = 12


def _insert(image: bytearray, place: int, operand: int, position: int, bits: int) -> None:
    (word,) = struct.unpack_from("<I", image, place)
    struct.pack_into("<I", image, place, word | operand % (1 << bits) << position)


def _branch(image: bytearray, place: int, destination: int) -> None:
    _insert(image, place, destination - place >> 2, position=0, bits=26)


def _page(image: bytearray, place: int, destination: int) -> None:
    pages = (destination >> _PAGE_BITS) - (place >> _PAGE_BITS)
    _insert(image, place, pages, position=29, bits=2)
    _insert(image, place, pages >> 2, position=5, bits=19)


def _within_page(unit: int, image: bytearray, place: int, destination: int) -> None:
    _insert(image, place, destination % (1 << _PAGE_BITS) // unit, position=10, bits=_PAGE_BITS)


def _relative_word(image: bytearray, place: int, destination: int) -> None:
    struct.pack_into("<i", image, place, destination - place)


PATCHES: dict[int, Callable[[bytearray, int, int], None]] = {
    261: _relative_word,  # R_AARCH64_PREL32
    275: _page,  # R_AARCH64_ADR_PREL_PG_HI21
    277: partial(_within_page, 1),  # R_AARCH64_ADD_ABS_LO12_NC
    278: partial(_within_page, 1),  # R_AARCH64_LDST8_ABS_LO12_NC
    282: _branch,  # R_AARCH64_JUMP26
    283: _branch,  # R_AARCH64_CALL26
    284: partial(_within_page, 2),  # R_AARCH64_LDST16_ABS_LO12_NC
    285: partial(_within_page, 4),  # R_AARCH64_LDST32_ABS_LO12_NC
    286: partial(_within_page, 8),  # R_AARCH64_LDST64_ABS_LO12_NC
    299: partial(_within_page, 16),  # R_AARCH64_LDST128_ABS_LO12_NC
}
