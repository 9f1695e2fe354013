"""What a model's outputs say: classes, boxes, points or a mask, and a summary of the numbers."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ranvier.graph.errors import InputError
from ranvier.graph.source import Port
from ranvier.graph.types import Array, show_shape
from ranvier.tools.media import boxes, masks, points
from ranvier.tools.media.findings import Class as Class
from ranvier.tools.media.findings import Detection as Detection
from ranvier.tools.media.findings import Finding, Point, Share, label_of
from ranvier.tools.media.geometry import Frame, layout_of
from ranvier.tools.media.labels import BACKGROUND, Labels
from ranvier.tools.media.streaming import waveform_shape
from ranvier.tools.media.study import Ending
from ranvier.tools.quantized import is_quantized, to_real

# The least scores that YOLO's and TFLite's own examples show.
THRESHOLD, _POST_PROCESSED_THRESHOLD = 0.25, 0.5
_NAMES_SCORES = re.compile(r"logit|score|prob|softmax|class|predict", re.I)
_IMAGENET_CLASSES = (1000, 1001)
# Embeddings have round widths, and lists of classes hardly ever do.
_EMBEDDING_STEP = 32
_FEWEST_UNNAMED_CLASSES = 5
_SHORTEST_WINDOW = 160


class Summary(NamedTuple):
    """An output, in real values. `top` has a list for each item of a batch of scores."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    least: float | None
    mean: float | None
    largest: float | None
    top: list[list[Class]]
    # The elements of an output of strings.
    strings: Sequence[str] = ()


class Scores(NamedTuple):
    """The output at `position`, with a row for each item and a column for each class."""

    position: int
    rows: Array
    labels: Sequence[str]


class Answer(NamedTuple):
    """`mask` has the class of each cell of the input."""

    task: str
    scores: Sequence[Scores] = ()
    detections: list[Detection] | None = None
    points: list[Point] | None = None
    shares: list[Share] | None = None
    mask: Array | None = None


class Answerer(NamedTuple):
    """Reads the outputs of one model.

    `given` are the user's labels. `own_labels` and `endings` have an entry for each output.
    `task` is the user's, and `own_task` the metadata's. `top` counts the classes of a ranking.
    If the user gave it, it counts boxes too, and asks for a ranking.
    """

    inputs: Sequence[Port]
    ports: Sequence[Port]
    given: Labels
    own_labels: Sequence[Labels]
    endings: Sequence[Ending]
    top: int = 5
    task: str | None = None
    threshold: float | None = None
    is_top_given: bool = False
    own_task: str | None = None
    keypoints: tuple[int, ...] = ()

    @property
    def labels(self) -> tuple[str, ...]:
        return self.given.names

    @property
    def least_score(self) -> float:
        return THRESHOLD if self.threshold is None else self.threshold

    def answer(self, outputs: Sequence[Array], frame: Frame | None = None) -> Answer:
        real = list(map(real_values, outputs, self.ports))
        readers = {
            "detect": self._detections,
            "pose": self._pose,
            "segment": self._mask,
            "landmarks": self._landmarks,
            "classify": self._classes,
        }
        task = self.task or self.own_task
        with np.errstate(all="ignore"):
            for name, read in readers.items():
                if task in (None, name) and (found := read(real, frame, task == name)):
                    return found
        if self.task not in (None, "raw"):
            raise InputError(
                f"the outputs ({_shapes(outputs)}) are not those of a model that can {self.task}",
                where="--task",
                remedy="choose another task, or leave it out",
            )
        if self.labels:
            raise self._unusable(f"the outputs ({_shapes(outputs)}) have no classes to name")
        return Answer("raw")

    def best(self, outputs: Sequence[Array], frame: Frame | None = None) -> Sequence[Finding]:
        """The boxes, points and shares, or the top classes of the first item."""
        answer = self.answer(outputs, frame)
        if answer.scores:
            first = answer.scores[0]
            return ranked(first.rows[0], first.labels, self.top)
        return [*(answer.detections or ()), *(answer.points or ()), *(answer.shares or ())]

    def summaries(self, outputs: Sequence[Array], answer: Answer) -> list[Summary]:
        tops = {
            scores.position: [ranked(row, scores.labels, self.top) for row in scores.rows]
            for scores in answer.scores
            if scores.labels or scores.rows.shape[1] > 1
        }
        return [
            Summary(port.name, str(x.dtype), x.shape, *_statistics(x, port), tops.get(position, []))
            if not port.vocabulary
            else Summary(port.name, "string", x.shape, None, None, None, [], x.ravel().tolist())
            for position, (port, x) in enumerate(zip(self.ports, outputs, strict=True))
        ]

    def _detections(self, real: list[Array], frame: Frame | None, sure: bool) -> Answer | None:
        listed = self.given if self.labels else max(self.own_labels, key=lambda own: len(own.names))
        found = boxes.post_processed(real)
        names: Sequence[str] = listed.names
        least = self.least_score
        if found and self.threshold is None:
            least = 0 if self.is_top_given else _POST_PROCESSED_THRESHOLD
        if found and names and names[0].lower() in BACKGROUND:
            # The background has no number here, although some lists of labels start with it.
            names = names[1:]
        is_activated = not sure and bool({"softmax", "sigmoid"} & set(self.endings))
        if not found and (frame or sure) and not is_activated:
            found = boxes.yolo(
                real,
                frame or Frame.whole(1, 1),
                self.least_score,
                classes=len(names),
                keypoints=self.keypoints,
                is_certain=sure,
            )
        if not found:
            return None
        if found.classes:
            names = self._names(found.classes, listed)
        elif self.labels and (highest := found.numbers.max(initial=0)) >= len(names):
            raise self._unusable(f"the model found class {highest}")
        found = found.above(least).taken(np.s_[: self.top if self.is_top_given else None])
        joints = (
            points.placed(found.points, (), frame) if frame and found.points is not None else None
        )
        return Answer("detect", detections=boxes.placed(found, names, frame), points=joints)

    def _pose(self, real: list[Array], frame: Frame | None, sure: bool) -> Answer | None:
        if frame is None or (not sure and "softmax" in self.endings):
            return None
        return self._points("pose", points.pose(real, frame, self.least_score, sure), frame)

    def _landmarks(self, real: list[Array], frame: Frame | None, sure: bool) -> Answer | None:
        if frame is None:
            return None
        others = [x for i, x in enumerate(real) if sure or not self._says_scores(i, x)]
        return self._points("landmarks", points.landmarks(others, frame, sure), frame)

    def _points(self, task: str, found: Array | None, frame: Frame) -> Answer | None:
        if found is None:
            return None
        names = self._names(found.shape[1], *self.own_labels, noun="points")
        return Answer(task, points=points.placed(found, names, frame))

    def _mask(self, real: list[Array], frame: Frame | None, sure: bool) -> Answer | None:
        if frame is None:
            return None
        # A classifier may also give the maps that it works from.
        if not sure and any(x.size > 1 and self._holds_scores(i, x) for i, x in enumerate(real)):
            return None
        for x, port, own, ending in zip(
            real, self.ports, self.own_labels, self.endings, strict=True
        ):
            if (scores := masks.as_map(x, frame)) is None:
                continue
            listed, channels = self.given if self.labels else own, scores.shape[2]
            is_whole = _is_whole(port)
            is_named = bool(listed.fitted(channels) or (channels == 1 and listed.fitted(2)))
            is_numbers = is_whole and (port.dtype.itemsize > 1 or bool(listed.names))
            if (
                sure
                or is_named
                or masks.looks_like_classes(scores, frame, is_whole=is_numbers, ending=ending)
            ):
                classes = masks.classes_of(scores, is_whole=is_whole)
                if channels > 1:
                    names = self._names(channels, own)
                elif not is_whole:
                    names = self._names_of_one_score(own) or ("foreground",)
                    names = names if len(names) == 2 else (BACKGROUND[0], *names)
                elif self.labels and classes.max() >= len(self.labels):
                    raise self._unusable(f"the model found class {classes.max()}")
                else:
                    names = listed.names
                return Answer("segment", shares=masks.shares(classes, names, frame), mask=classes)
        return None

    def _classes(self, real: list[Array], frame: Frame | None, sure: bool) -> Answer | None:
        vectors = {i: x for i, x in enumerate(map(as_rows, real)) if x.size}
        several = [i for i, rows in vectors.items() if rows.shape[1] > 1]
        chosen = [i for i in several if self._holds_scores(i, real[i])]
        if not chosen and (single := self._single_score(vectors, sure)):
            return Answer("classify", [single])
        if sure or (self.is_top_given and not chosen):
            chosen = several
        widths = {i: rows.shape[1] for i, rows in vectors.items()}
        given = {i: self.given.fitted(widths[i]) for i in chosen}
        if self.labels and vectors and not any(given.values()):
            raise self._unusable(f"the model has {max(widths.values())} classes")
        found = [
            Scores(i, vectors[i], given[i] or self.own_labels[i].fitted(widths[i])) for i in chosen
        ]
        found.sort(key=lambda scores: (not given[scores.position], not scores.labels))
        return Answer("classify", found) if found else None

    def _single_score(self, vectors: Mapping[int, Array], sure: bool) -> Scores | None:
        """One probability, as from a detector of speech, or a classifier of two classes."""
        for position, rows in vectors.items():
            port, own = self.ports[position], self.own_labels[position]
            if rows.shape[1] > 1 or _is_whole(port) or ((rows < 0) | (rows > 1)).any():
                continue
            is_named = len(self.labels or own.names) in (1, 2)
            if sure or is_named or self.endings[position] == "sigmoid" or self._listens():
                names = self._names_of_one_score(own)
                both = np.hstack([1 - rows, rows])
                return Scores(position, both if len(names) == 2 else rows, names)
        return None

    def _listens(self) -> bool:
        shapes = filter(None, map(waveform_shape, self.inputs))
        return any(-1 in shape or max(shape) >= _SHORTEST_WINDOW for shape in shapes)

    def _holds_scores(self, position: int, x: Array) -> bool:
        return self._says_scores(position, x) or self._is_head(position, x)

    def _is_head(self, position: int, x: Array) -> bool:
        """Whether this is the last layer of a classifier of pictures or sounds, with no softmax."""
        classes = as_rows(x).shape[-1]
        if self.endings[position] != "linear" or len(self.ports) > 1:
            return False
        sees = any(len(entry.shape or ()) == 4 and layout_of(entry.shape) for entry in self.inputs)
        is_unround = classes >= _FEWEST_UNNAMED_CLASSES and classes % _EMBEDDING_STEP != 0
        return is_unround and (sees or self._listens()) and not self._is_like_an_input(x)

    def _is_like_an_input(self, x: Array) -> bool:
        """Then it is that input again, a mask for it, or state."""
        return any(entry.shape and entry.shape[1:] == x.shape[1:] != () for entry in self.inputs)

    def _says_scores(self, position: int, x: Array) -> bool:
        rows, port, ending = as_rows(x), self.ports[position], self.endings[position]
        if not rows.size or (classes := rows.shape[-1]) < 2:
            return False
        is_whole = _is_whole(port)
        if port.dtype.kind in "bc" or (is_whole and port.dtype.itemsize > 2):
            return False
        if (
            ending == "softmax"
            or self.given.fitted(classes)
            or self.own_labels[position].fitted(classes)
        ):
            return True
        # A format with no scales stores a probability as a part of its type's range.
        shares = (rows - np.iinfo(port.dtype).min) / 256**port.dtype.itemsize if is_whole else rows
        if shares.min() >= 0 and np.allclose(shares.sum(axis=-1), 1, atol=0.02):
            return True
        is_called_so = bool(_NAMES_SCORES.search(port.name))
        is_likely = ending == "sigmoid" or is_called_so or classes in _IMAGENET_CLASSES
        return is_likely and not self._is_like_an_input(x)

    def _names(self, count: int, *own: Labels, noun: str = "classes") -> Sequence[str]:
        if self.labels and not self.given.fitted(count):
            raise self._unusable(f"the model has {count} {noun}")
        return next(filter(None, (labels.fitted(count) for labels in (self.given, *own))), ())

    def _names_of_one_score(self, own: Labels) -> Sequence[str]:
        """Its class alone, or first what it is not."""
        listed = self.given if self.labels else own
        return listed.names if len(listed.names) == 2 else self._names(1, own)

    def _unusable(self, conflict: str) -> InputError:
        count = f"there are {len(self.labels)} labels"
        if self.given.numbered and not all(self.labels):
            count = f"the labels are numbered up to {len(self.labels) - 1}"
        return InputError(
            f"{count}, but {conflict}",
            where="--labels",
            remedy="give the file that came with the model, with one label for each class, or none",
        )


def ranked(scores: Array, labels: Sequence[str], count: int) -> list[Class]:
    """The best classes. With a NaN among them, nothing shows which those are."""
    if np.isnan(scores).any():
        return []
    # Only those that can be among the best are sorted. Equal scores keep the order of the classes.
    ranks, last = -scores, min(count, len(scores)) - 1
    candidates = np.flatnonzero(ranks <= np.partition(ranks, last)[last])
    best = candidates[np.argsort(ranks[candidates], kind="stable")[:count]].tolist()
    return [Class(number, label_of(labels, number), float(scores[number])) for number in best]


def _statistics(x: Array, port: Port) -> tuple[float | None, float | None, float | None]:
    """The least, the mean and the largest real value."""
    if not x.size:
        return None, None, None
    real = real_values(x, port)
    with np.errstate(all="ignore"):
        return float(real.min()), float(real.mean()), float(real.max())


def real_values(x: Array, port: Port) -> Array:
    x = port.vocabulary.encode(x) if port.vocabulary else x
    return np.abs(x) if x.dtype.kind == "c" else to_real(x, port).astype(np.float64, copy=False)


def _is_whole(port: Port) -> bool:
    return port.dtype.kind in "biu" and not is_quantized(port)


def as_rows(x: Array) -> Array:
    """A vector for each item, or nothing if the output is not that."""
    if x.ndim == 4 and x.shape[2:] == (1, 1):
        x = x[:, :, 0, 0]
    is_vectors = x.size and math.prod(x.shape[1:-1]) == 1
    return x.reshape(-1, x.shape[-1] if x.ndim else 1) if is_vectors else np.zeros(0)


def _shapes(outputs: Sequence[Array]) -> str:
    return ", ".join(show_shape(x.shape) for x in outputs)
