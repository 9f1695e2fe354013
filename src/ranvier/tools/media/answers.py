"""What a model's outputs say: top classes, detections, or a summary of the numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ranvier.graph.errors import InputError
from ranvier.graph.source import Port
from ranvier.graph.types import Array
from ranvier.tools.quantized import to_real

_IMAGENET_CLASSES = 1000
_BACKGROUND = ("background", "???", "dummy")


class Class(NamedTuple):
    number: int
    label: str
    score: float


class Detection(NamedTuple):
    """`box` is (top, left, bottom, right), as fractions of the picture."""

    number: int
    label: str
    score: float
    box: list[float]


class Summary(NamedTuple):
    """An output, in real values. `top` has a list for each item of a batch of scores."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    least: float | None
    mean: float | None
    largest: float | None
    top: list[list[Class]]


class Answer(NamedTuple):
    outputs: list[Summary]
    detections: list[Detection] | None


class Answerer(NamedTuple):
    """Reads the outputs of one model. `labels` are the user's, and `own_labels` the model's own
    for each output."""

    ports: Sequence[Port]
    labels: Sequence[str]
    own_labels: Sequence[Sequence[str]]
    top: int

    def answer(self, outputs: Sequence[Array]) -> Answer:
        detections = self._detections(outputs)
        tops = self._tops(outputs) if detections is None else [[] for _ in outputs]
        return Answer(list(map(_summary, self.ports, outputs, tops)), detections)

    def best(self, outputs: Sequence[Array]) -> Sequence[Class | Detection]:
        """The detections, or the top classes of the first output that has labels, or scores."""
        if (detections := self._detections(outputs)) is not None:
            return detections
        firsts = [x[:1] if x.ndim > 1 else x for x in outputs]
        rankings = [top[0] for top in self._tops(firsts) if top]
        return max(rankings, key=lambda ranking: any(c.label for c in ranking), default=())

    def _detections(self, outputs: Sequence[Array]) -> list[Detection] | None:
        if len(outputs) != 4 or min(x.size for x in outputs) != 1:
            return None
        labels = self.labels or max(self.own_labels, key=len)
        found = _detections(list(map(_real, outputs, self.ports)), labels)
        return found and found[: self.top]

    def _tops(self, outputs: Sequence[Array]) -> list[list[list[Class]]]:
        classes = [x.shape[-1] if _holds_scores(x) else 0 for x in outputs]
        if self.labels and any(classes) and not any(_fitted(self.labels, n) for n in classes if n):
            raise InputError(
                f"there are {len(self.labels)} labels, but the model has {max(classes)} classes",
                where="--labels",
                remedy="give the file that came with the model: one label a line, and nothing else",
            )
        tops = []
        for x, port, own, n in zip(outputs, self.ports, self.own_labels, classes, strict=True):
            labels = _fitted(self.labels, n) or _fitted(own, n)
            rows = _real(x, port).reshape(-1, n) if n else ()
            tops.append([_top(scores, labels, self.top) for scores in rows])
        return tops


def _summary(port: Port, x: Array, top: list[list[Class]]) -> Summary:
    if not x.size:
        return Summary(port.name, str(x.dtype), x.shape, None, None, None, top)
    real = _real(x, port)
    with np.errstate(all="ignore"):
        least, mean, largest = float(real.min()), float(real.mean()), float(real.max())
    return Summary(port.name, str(x.dtype), x.shape, least, mean, largest, top)


def _real(x: Array, port: Port) -> Array:
    return np.abs(x) if x.dtype.kind == "c" else to_real(x, port).astype(np.float64, copy=False)


def _holds_scores(x: Array) -> bool:
    return x.ndim >= 1 and x.shape[-1] >= 2 and math.prod(x.shape[1:-1]) == 1


def _fitted(labels: Sequence[str], classes: int) -> Sequence[str]:
    """One label for each class, or none. Lists and models differ over a background class."""
    if len(labels) > classes:
        labels = [label for label in labels if label]
    if len(labels) == _IMAGENET_CLASSES == classes - 1:
        return (_BACKGROUND[0], *labels)
    if len(labels) == classes + 1 and labels[0].lower() in _BACKGROUND:
        return labels[1:]
    return labels if len(labels) == classes else ()


def _label(labels: Sequence[str], number: int) -> str:
    return labels[number] if 0 <= number < len(labels) else ""


def _top(scores: Array, labels: Sequence[str], count: int) -> list[Class]:
    # Only those that can be among the best are sorted. Equal scores keep the order of the classes.
    ranks, last = -scores, min(count, len(scores)) - 1
    candidates = np.flatnonzero(~(ranks > np.partition(ranks, last)[last]))
    best = candidates[np.argsort(ranks[candidates], kind="stable")[:count]].tolist()
    return [Class(number, _label(labels, number), float(scores[number])) for number in best]


def _detections(outputs: Sequence[Array], labels: Sequence[str]) -> list[Detection] | None:
    """For the four outputs of TFLite's detection post-processing, in any order."""
    count, first, second, boxes = sorted(outputs, key=np.ndim)
    if count.shape != (1,) or not boxes.shape == (*first.shape, 4) == (*second.shape, 4):
        return None
    classes, scores = (first, second) if _are_numbers(first) else (second, first)
    if classes.shape[:-1] != (1,) or not _are_numbers(classes) or not _are_numbers(count):
        return None
    # The background has no number here, although some lists of labels start with it.
    named = labels[1:] if labels and labels[0].lower() in _BACKGROUND else labels
    rows = zip(classes[0].tolist(), scores[0].tolist(), boxes[0].tolist(), strict=True)
    found = [Detection(int(n), _label(named, int(n)), score, box) for n, score, box in rows]
    return found[: int(count[0])]


def _are_numbers(x: Array) -> bool:
    return bool((np.isfinite(x) & (x >= 0) & (x == np.round(x))).all())
