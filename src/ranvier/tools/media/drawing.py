"""Draws an answer on its picture, or plots a timeline."""

from __future__ import annotations

import colorsys
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ranvier.graph.errors import printable
from ranvier.graph.types import Array
from ranvier.tools.files import replacing
from ranvier.tools.media import masks, points
from ranvier.tools.media.answers import Answer, ranked
from ranvier.tools.media.findings import Detection, Point, Share, label_of
from ranvier.tools.media.geometry import Frame
from ranvier.tools.media.labels import BACKGROUND
from ranvier.tools.media.pictures import on_white
from ranvier.tools.media.timeline import Timeline, clock

Colour = tuple[int, int, int]

_WHITE, _INK, _RULE = (255, 255, 255), (30, 30, 30), (222, 222, 222)
_MOST_CAPTIONS, _MOST_LANES, _LONGEST_CAPTION = 6, 8, 30
_LEAST_CAPTIONED_SHARE = 0.005
_PLOT_WIDTH, _LANE, _MARGIN, _NAMES_WIDTH = 760, 48, 16, 220
_TICKS = (0.01, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600)


def save(path: Path, picture: Image.Image) -> None:
    with replacing(path) as file:
        picture.save(file, "PNG" if path.suffix.lower() == ".png" else "JPEG", quality=92)


def draw_answer(
    picture: Image.Image, answer: Answer, frame: Frame, threshold: float
) -> Image.Image:
    """The picture at its own size. A point that scores under the threshold is drawn hollow."""
    canvas = _Canvas(on_white(picture).convert("RGB"))
    if answer.mask is not None:
        canvas.mask(masks.on_picture(answer.mask, frame), answer.shares or ())
    for detection in reversed(answer.detections or ()):
        canvas.box(detection)
    for item, found in itertools.groupby(answer.points or (), lambda point: point.item):
        canvas.points(list(found), _colour(item + 1), threshold)
    for scores in answer.scores[:1]:
        top = ranked(scores.rows[0], scores.labels, 3)
        canvas.legend([(f"{_name(c.number, c.label)}: {c.score:.2f}", _WHITE) for c in top])
    return canvas.picture


class _Canvas:
    def __init__(self, picture: Image.Image) -> None:
        self.picture, self.pen = picture, ImageDraw.Draw(picture)
        self.stroke = max(round(max(picture.size) / 250), 2)
        self.text_height = max(max(picture.size) // 40, 11)
        self.font = ImageFont.load_default(self.text_height)

    def mask(self, classes: Array, shares: Sequence[Share]) -> None:
        # The first entry is for the pixels that have no class.
        tints = np.zeros((classes.max() + 2, 4), np.uint8)
        shown = [s for s in shares if (s.label.lower() not in BACKGROUND if s.label else s.number)]
        for share in shown:
            if share.number <= classes.max():
                tints[share.number + 1] = (*_colour(share.number), 140)
        layer = Image.fromarray(tints[classes + 1])
        self.picture.paste(layer, mask=layer)
        large = [s for s in shown if s.share >= _LEAST_CAPTIONED_SHARE]
        self.legend(
            [(f"{_name(s.number, s.label)}: {s.share:.0%}", _colour(s.number)) for s in large]
        )

    def box(self, detection: Detection) -> None:
        left, top, right, bottom = detection.pixels
        colour = _colour(detection.number)
        corners = min(left, right), min(top, bottom), max(left, right), max(top, bottom)
        self.pen.rectangle(corners, outline=colour, width=self.stroke)
        text = f"{_name(detection.number, detection.label)}: {detection.score:.2f}"
        self.caption(text, left, max(top - self.text_height * 1.3, 0), colour)

    def points(self, found: Sequence[Point], colour: Colour, threshold: float) -> None:
        sure = {p.number: (p.x, p.y) for p in found if p.score is None or p.score >= threshold}
        if all(point.label in points.BODY for point in found):
            for first, second in points.LIMBS:
                if first in sure and second in sure:
                    self.pen.line([sure[first], sure[second]], colour, self.stroke)
        radius = self.stroke * (1.5 if len(found) < 100 else 0.4)
        width, height = self.picture.size
        for point in found:
            if -radius < point.x < width + radius and -radius < point.y < height + radius:
                ring = point.x - radius, point.y - radius, point.x + radius, point.y + radius
                fill = colour if point.number in sure else None
                self.pen.ellipse(ring, fill, _WHITE if fill and radius > self.stroke else colour)

    def legend(self, entries: Sequence[tuple[str, Colour]]) -> None:
        # On a thumbnail the words would hide the answer.
        room = int(self.picture.height / 4 / (self.text_height * 1.3))
        for line, (text, colour) in enumerate(entries[: min(room, _MOST_CAPTIONS)]):
            self.caption(text, 0, line * self.text_height * 1.3, colour)

    def caption(self, text: str, x: float, y: float, colour: Colour) -> None:
        width = self.pen.textlength(text, self.font) + 6
        x = max(min(x, self.picture.width - width), 0)
        self.pen.rectangle((x, y, x + width, y + self.text_height * 1.3), colour)
        self.pen.text((x + 3, y), text, _INK, self.font)


def plot(timeline: Timeline) -> Image.Image:
    """A lane for each of the classes that were heard the most, with its score over time."""
    scores = np.nan_to_num(np.stack([c.scores for c in timeline.columns]), posinf=0, neginf=0)
    strongest = np.argsort(-scores.max(axis=0), kind="stable")[:5].tolist()
    lanes = list(dict.fromkeys([*(h.number for h in timeline.heard), *strongest]))[:_MOST_LANES]
    low, high = min(scores[:, lanes].min(), 0), scores[:, lanes].max()
    high = max(high, 1) if timeline.has_classes or high == low else high
    left, bottom = _NAMES_WIDTH, _MARGIN + _LANE * len(lanes)
    picture = Image.new("RGB", (left + _PLOT_WIDTH + 2 * _MARGIN, bottom + 3 * _MARGIN), _WHITE)
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(13)

    def across(seconds: float) -> float:
        return left + seconds / timeline.seconds * _PLOT_WIDTH

    tick = next((t for t in _TICKS if timeline.seconds / t <= 10), timeline.seconds / 10)
    for seconds in np.arange(0, timeline.seconds * 1.0001, tick).tolist():
        pen.line([(across(seconds), _MARGIN), (across(seconds), bottom + 4)], _RULE)
        text = clock(seconds).removesuffix(".00" if tick >= 1 else "")
        pen.text((across(seconds), bottom + 8), text, _INK, font, anchor="mt")
    ends = [*(column.start for column in timeline.columns[1:]), timeline.seconds]
    for lane, number in enumerate(lanes):
        base = _MARGIN + _LANE * (lane + 1)
        name = _name(number, label_of(timeline.labels, number)) if timeline.has_classes else "mean"
        pen.text((left - 10, base - _LANE / 2 + 4), name, _INK, font, anchor="rm")
        for column, end, score in zip(timeline.columns, ends, scores[:, number], strict=True):
            top = base - (score - low) / (high - low) * (_LANE - 8)
            bar = across(column.start), top, across(max(min(end, column.end), column.start)), base
            pen.rectangle(bar, _colour(lane, brightness=0.8))
        pen.line([(left, base), (left + _PLOT_WIDTH, base)], _INK)
    pen.text(
        (left - 40, bottom + 8), f"each lane: {low:.3g} to {high:.3g}", _INK, font, anchor="rt"
    )
    return picture


def _colour(number: int, brightness: float = 1.0) -> Colour:
    """Steps of the golden ratio keep neighbouring numbers far apart in hue."""
    red, green, blue = colorsys.hsv_to_rgb((0.55 + number * 0.618034) % 1, 0.7, brightness)
    return round(red * 255), round(green * 255), round(blue * 255)


def _name(number: int, label: str) -> str:
    name = printable(label).replace("\n", " ") or f"#{number}"
    return name if len(name) <= _LONGEST_CAPTION else f"{name[: _LONGEST_CAPTION - 3]}..."
