"""What a model found, as plain data. Places are in the upright picture's own pixels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

TASKS = ("classify", "detect", "segment", "pose", "landmarks", "raw")


class Class(NamedTuple):
    number: int
    label: str
    score: float


class Detection(NamedTuple):
    """`box` is (top, left, bottom, right), as fractions of the picture. `pixels` is
    (left, top, right, bottom), and ends at the picture's edges."""

    number: int
    label: str
    score: float
    box: list[float]
    pixels: list[float]


class Point(NamedTuple):
    """`item` tells apart the people in one picture."""

    number: int
    label: str
    score: float | None
    x: float
    y: float
    item: int = 0


class Share(NamedTuple):
    """The part of the picture that a class covers."""

    number: int
    label: str
    share: float


Finding: TypeAlias = Class | Detection | Point | Share


def label_of(labels: Sequence[str], number: int) -> str:
    return labels[number] if 0 <= number < len(labels) else ""
