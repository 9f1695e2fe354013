"""Figures as people read them."""

from __future__ import annotations

# From here on, three digits would round to a thousand.
_LARGEST = 999.5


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
