"""The functions in the `.wgsl` files beside this one. A shader gets those that it calls."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import cache
from importlib.resources import files
from typing import NamedTuple

_DEFINITION = re.compile(r"^fn (\w+)\((.*?)\) -> (\S+) \{$.*?^\}$", re.MULTILINE | re.DOTALL)


class Function(NamedTuple):
    parameters: tuple[str, ...]
    result: str
    source: str


@cache
def functions() -> dict[str, Function]:
    folder = files("ranvier.backends.wgsl")
    text = "".join((folder / f"{name}.wgsl").read_text("utf-8") for name in ("integers", "floats"))
    return {
        found[1]: Function(tuple(re.findall(r": ([^,]+)", found[2])), found[3], found[0])
        for found in _DEFINITION.finditer(text)
    }


@cache
def _with_callees(name: str) -> frozenset[str]:
    called = set(re.findall(r"(\w+)\(", functions()[name].source)) & functions().keys() - {name}
    return frozenset([name]).union(*map(_with_callees, called))


def definitions(names: Iterable[str]) -> list[str]:
    """The source of these functions, and of all that they call."""
    needed = frozenset[str]().union(*map(_with_callees, names))
    return [function.source for name, function in functions().items() if name in needed]


@cache
def has_loop(name: str) -> bool:
    return any("for (" in source for source in definitions([name]))
