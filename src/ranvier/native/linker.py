"""Joins objects into one image that runs at any page-aligned address with nothing to patch."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ranvier.native import aarch64, hexagon
from ranvier.native.elf import read_object


class LinkError(Exception):
    """Generated code needs something that the image does not have."""


class Linked(NamedTuple):
    code: bytes
    # Where each function starts.
    offsets: dict[str, int]


# Patches the image at a place so that it refers to a destination.
Patch = Callable[[bytearray, int, int], None]


def _x86_relative(image: bytearray, place: int, destination: int) -> None:
    struct.pack_into("<i", image, place, destination - place)


# By ELF machine, then by kind of relocation.
_PATCHES: dict[int, dict[int, Patch]] = {
    62: {2: _x86_relative, 4: _x86_relative},
    aarch64.MACHINE: aarch64.PATCHES,
    hexagon.MACHINE: hexagon.PATCHES,
}


def link(objects: Iterable[bytes]) -> Linked:
    image, offsets, placed = bytearray(), {}, []
    for unit in map(read_object, objects):
        starts = {}
        for number, section in unit.sections.items():
            image += bytes(-len(image) % max(section.alignment, 64))
            starts[number] = len(image)
            image += section.data
        for symbol in unit.symbols:
            if symbol.is_global and symbol.section:
                offsets[symbol.name] = starts[symbol.section] + symbol.offset
        placed.append((unit, starts))
    for unit, starts in placed:
        for section_number, offset, kind, symbol, addend in unit.relocations:
            if not symbol.section and symbol.name not in offsets:
                raise LinkError(f"generated code calls {symbol.name}, which nothing defines")
            if kind not in _PATCHES[unit.machine]:
                raise LinkError(f"generated code has a relocation of unknown kind {kind}")
            found = (
                starts[symbol.section] + symbol.offset if symbol.section else offsets[symbol.name]
            )
            _PATCHES[unit.machine][kind](image, starts[section_number] + offset, found + addend)
    return Linked(bytes(image), offsets)
