"""Poses and landmarks. Each reader gives, for each item and point, x and y as fractions of the
input, and a score if the model has one."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ranvier.graph.types import Array
from ranvier.tools.media.findings import Point, label_of
from ranvier.tools.media.geometry import Frame
from ranvier.tools.media.masks import as_map

# COCO's points of the body, which every model of 17 points is trained on.
_PAIRED = ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
BODY = ("nose", *(f"{side} {part}" for part in _PAIRED for side in ("left", "right")))
LIMBS = (
    (0, 1), (0, 2), (1, 3), (2, 4), (5, 6), (5, 7), (7, 9), (6, 8), (8, 10), (5, 11), (6, 12),
    (11, 12), (11, 13), (13, 15), (12, 14), (14, 16),
)  # fmt: skip
SIX_PEOPLE = (1, 6, 3 * len(BODY) + 5)
# The values for each point, by the length of the vector, in the usual meshes of a face, a hand,
# an eye and a body.
_MESHES = {1404: 3, 1434: 3, 63: 3, 213: 3, 195: 5, 136: 2, 196: 2, 212: 2}
_FEWEST_POINTS = 5
_LARGEST_FRACTION = 2


def pose(
    outputs: Sequence[Array], frame: Frame, threshold: float, is_certain: bool
) -> Array | None:
    for x in outputs:
        if x.shape == SIX_PEOPLE:
            # MoveNet's six people each have their points, and then a box and its score.
            people = x[0][x[0, :, -1] >= threshold]
            return np.asarray(people[:, :-5].reshape(-1, len(BODY), 3)[..., [1, 0, 2]])
        is_list = x.ndim in (3, 4) and x.shape[-1] == 3 and x.size == 3 * x.shape[-2]
        if is_list and (is_certain or x.shape[-2] >= _FEWEST_POINTS) and _within(x[..., 2], 0, 1):
            points = x.reshape(1, -1, 3)
            if not _within(points[..., :2], -1, _LARGEST_FRACTION):
                return np.asarray(points / (*frame.input, 1))
            # MoveNet gives y first.
            return points[..., [1, 0, 2]] if x.ndim == 4 else points
    return _from_heatmaps(outputs, frame, is_certain)


def landmarks(outputs: Sequence[Array], frame: Frame, is_certain: bool) -> Array | None:
    found = [xy for x in outputs if (xy := _coordinates(x, is_certain)) is not None]
    if not found:
        return None
    # A model may give the same points again in metres.
    xy = max(found, key=lambda xy: float(np.nan_to_num(xy).max()))
    if not _within(xy, -_LARGEST_FRACTION, _LARGEST_FRACTION):
        xy = xy / frame.input
    # Scores and features of the same length lie round zero.
    return xy[None] if is_certain or (_within(xy, -0.5, 1.5) and np.nanmean(xy) > 0.2) else None


def placed(points: Array, labels: Sequence[str], frame: Frame) -> list[Point]:
    names = labels or (BODY if points.shape[1] == len(BODY) else ())
    found = []
    for item, number in np.argwhere(np.isfinite(points).all(axis=2)).tolist():
        across, down, *score = points[item, number].tolist()
        x, y = (round(place, 2) for place in frame.place(across, down))
        found.append(
            Point(number, label_of(names, number), score[0] if score else None, x, y, item)
        )
    return found


def _coordinates(x: Array, is_certain: bool) -> Array | None:
    if x.ndim >= 3 and x.shape[-1] in (2, 3) and x.size == x.shape[-2] * x.shape[-1]:
        values = x.shape[-1] if is_certain or x.shape[-2] >= _FEWEST_POINTS else None
    elif x.ndim and x.size == max(x.shape) > 1:
        dividing = next((n for n in (3, 2) if is_certain and x.size % n == 0), None)
        values = _MESHES.get(x.size, dividing)
    else:
        return None
    return x.reshape(-1, values)[:, :2] if values and x.size else None


def _from_heatmaps(outputs: Sequence[Array], frame: Frame, is_certain: bool) -> Array | None:
    maps = [found for x in outputs if x.ndim == 4 and (found := as_map(x, frame)) is not None]
    # A map as large as the input is more likely a segmenter's.
    bodies = [m for m in maps if m.shape[2] == len(BODY) and 2 * len(m) <= frame.input[1]]
    heat = next(iter(bodies or (maps if is_certain else [])), None)
    if heat is None:
        return None
    height, width, count = heat.shape
    row, column = np.divmod(heat.reshape(-1, count).argmax(axis=0), width)
    each = np.arange(count)
    scores = heat[row, column, each]
    offsets = next((m for m in maps if m.shape == (height, width, 2 * count)), None)
    if offsets is None:
        return np.dstack([(column + 0.5) / width, (row + 0.5) / height, scores])
    # PoseNet's grid reaches from edge to edge, with offsets in pixels, and logits for scores.
    x = column / max(width - 1, 1) + offsets[row, column, each + count] / frame.input[0]
    y = row / max(height - 1, 1) + offsets[row, column, each] / frame.input[1]
    return np.dstack([x, y, (1 + np.tanh(scores / 2)) / 2])


def _within(x: Array, low: float, high: float) -> bool:
    """NaN is left for `placed` to drop."""
    return not np.isnan(x).all() and not ((x < low) | (x > high)).any()
