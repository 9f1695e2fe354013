"""Figures as people read them."""

from __future__ import annotations

from collections.abc import Callable

from ranvier.graph.dims import Dim
from ranvier.graph.types import Quantization

# From here on, three digits would round to a thousand.
_LARGEST = 999.5
_LONGEST_FORMULA = 28


def seconds(value: float) -> str:
    return _scaled(value * 1e9, ("ns", "µs", "ms", "s"))


def size(nbytes: float) -> str:
    return _scaled(nbytes, ("B", "kB", "MB", "GB"))


def count(number: float) -> str:
    return _scaled(number, ("", "k", "M", "G", "T")).strip()


def _scaled(value: float, units: tuple[str, ...]) -> str:
    for unit in units[:-1]:
        if abs(value) < _LARGEST:
            return f"{value:.3g} {unit}"
        value /= 1000
    return f"{value:.3g} {units[-1]}" if abs(value) < _LARGEST else f"{value:,.0f} {units[-1]}"


def several(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def cost(value: float, unit: str) -> str:
    return seconds(value) if unit == "seconds" else f"{count(value)} {unit}"


def scaled(amount: Dim, show: Callable[[float], str]) -> str:
    """An amount that may depend on symbols, such as `7.49 M × batch`."""
    if isinstance(amount, int):
        return show(amount)
    (symbols, factor), *others = amount.terms.items()
    text = str(amount) if others else " × ".join([show(factor), *map(str, symbols)])
    return text if len(text) <= _LONGEST_FORMULA else "varies"


def quantization(parameters: Quantization | None) -> str:
    if parameters is None:
        return ""
    if len(parameters.scales) > 1:
        return f"{len(parameters.scales)} scales along axis {parameters.axis}"
    return f"scale {parameters.scale:.6g}, zero point {parameters.zero_point}"
