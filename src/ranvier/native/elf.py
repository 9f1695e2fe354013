"""Reads the little-endian relocatable ELF objects that LLVM writes."""

from __future__ import annotations

import struct
from typing import NamedTuple

_SYMBOLS, _RELOCATIONS, _ZEROS, _ALLOCATED = 2, 4, 8, 2


class Section(NamedTuple):
    data: bytes
    alignment: int


class Symbol(NamedTuple):
    name: str
    # Zero if another object defines it.
    section: int
    offset: int
    is_global: bool


class Relocation(NamedTuple):
    section: int
    offset: int
    kind: int
    symbol: Symbol
    addend: int


class Object(NamedTuple):
    """The sections that a program needs in memory, by their numbers."""

    machine: int
    sections: dict[int, Section]
    symbols: list[Symbol]
    relocations: list[Relocation]


class _Header(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


def read_object(data: bytes) -> Object:
    wide = data[4] == 2
    word = "Q" if wide else "I"
    machine, table, entry_size, count = struct.unpack_from(
        "<18xH4x16xQ10xHH" if wide else "<18xH4x8xI10xHH", data
    )
    layout = f"<II4{word}II2{word}"
    headers = [
        _Header(*struct.unpack_from(layout, data, table + i * entry_size)) for i in range(count)
    ]

    def contents(header: _Header) -> bytes:
        return bytes(header.size) if header.kind == _ZEROS else data[header.offset :][: header.size]

    sections = {
        number: Section(contents(header), max(header.alignment, 1))
        for number, header in enumerate(headers)
        if header.flags & _ALLOCATED
    }
    (symbol_table,) = (header for header in headers if header.kind == _SYMBOLS)
    names, symbols = contents(headers[symbol_table.link]), []
    for fields in struct.iter_unpack("<IBxHQ8x" if wide else "<II4xBxH", contents(symbol_table)):
        name, info, section, offset = fields if wide else (fields[0], *fields[2:], fields[1])
        text = names[name : names.index(0, name)].decode()
        symbols.append(Symbol(text, section, offset, info >> 4 != 0))
    kind_bits = 32 if wide else 8
    relocations = [
        Relocation(header.info, offset, info % (1 << kind_bits), symbols[info >> kind_bits], addend)
        for header in headers
        if header.kind == _RELOCATIONS and header.info in sections
        for offset, info, addend in struct.iter_unpack("<QQq" if wide else "<IIi", contents(header))
    ]
    return Object(machine, sections, symbols, relocations)
