"""Segmentation: a class for each place in the picture."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ranvier.graph.types import Array
from ranvier.tools.media.findings import Share, label_of
from ranvier.tools.media.geometry import Frame

NO_CLASS = -1
_MOST_CLASSES = 1 << 16
_MOST_UNNAMED_CLASSES = 200
_COARSEST_STRIDE = 8


def as_map(x: Array, frame: Frame) -> Array | None:
    """The output as (height, width, channels), if it has the proportions of the input."""
    if x.ndim == 4 and len(x) == 1:
        readings = [x[0], x[0].transpose(1, 2, 0)]
    elif x.ndim == 3:
        readings = [x[0, ..., None]] if len(x) == 1 else [x, x.transpose(1, 2, 0)]
    else:
        readings = [x[..., None]] if x.ndim == 2 else []
    width, height = frame.input

    def skew(reading: Array) -> float:
        return float(abs(reading.shape[1] - reading.shape[0] * width / height))

    # Each side may have been rounded.
    fitting = [
        r for r in readings if min(r.shape[:2]) > 1 and r.size and skew(r) <= 1 + width / height
    ]
    return min(fitting, key=skew, default=None)


def looks_like_classes(scores: Array, frame: Frame, *, is_whole: bool, ending: str) -> bool:
    """Pictures, depths and features have a map's shape too."""
    height, _, channels = scores.shape
    if ending in ("softmax", "sigmoid") and channels != 3:
        return True
    if channels == 1:
        return is_whole
    if scores.min() >= 0 and np.allclose(scores.sum(axis=2), 1, atol=0.05):
        return True
    is_fine = height * _COARSEST_STRIDE >= frame.input[1]
    is_round = channels % 16 == 0 and height < frame.input[1]
    is_features = is_round or channels > _MOST_UNNAMED_CLASSES
    return is_fine and channels not in (3, 4) and not is_features


def classes_of(scores: Array, *, is_whole: bool) -> Array:
    """From class numbers, the scores of one class against the background, or those of each."""
    if scores.shape[2] > 1:
        classes = scores.argmax(axis=2)
    elif is_whole:
        classes = np.where(scores[..., 0] < _MOST_CLASSES, scores[..., 0], NO_CLASS)
    else:
        is_logits = (scores < 0).any() or (scores > 1).any()
        classes = scores[..., 0] > (0 if is_logits else 0.5)
    known = ~np.isnan(scores).any(axis=2) & (classes >= 0)
    return np.where(known, classes, NO_CLASS).astype(np.int32)


def shares(classes: Array, labels: Sequence[str], frame: Frame) -> list[Share]:
    """The largest first. A letterbox's border has no share, and nor has what a crop left out."""
    left, top, right, bottom = frame.region
    width, height = frame.picture
    across = np.diff(np.linspace(left, right, classes.shape[1] + 1).clip(0, width)) / width
    down = np.diff(np.linspace(top, bottom, classes.shape[0] + 1).clip(0, height)) / height
    areas = np.bincount(classes.ravel() + 1, np.outer(down, across).ravel())[1:].round(9)
    order = np.argsort(-areas, kind="stable")[: np.count_nonzero(areas)].tolist()
    return [Share(number, label_of(labels, number), float(areas[number])) for number in order]


def on_picture(classes: Array, frame: Frame) -> Array:
    """The class of each of the picture's pixels."""
    left, top, right, bottom = frame.region

    def cells(pixels: int, start: float, end: float, count: int) -> Array:
        places = np.floor((np.arange(pixels) + 0.5 - start) / (end - start) * count)
        return np.asarray(places.clip(-1, count).astype(int) + 1)

    rows = cells(frame.picture[1], top, bottom, classes.shape[0])
    columns = cells(frame.picture[0], left, right, classes.shape[1])
    return np.asarray(np.pad(classes, 1, constant_values=NO_CLASS)[rows][:, columns])
