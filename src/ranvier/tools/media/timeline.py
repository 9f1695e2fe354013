"""What a model heard in a recording, gathered a window at a time."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ranvier.graph.types import Array
from ranvier.tools.media.answers import Answerer, Summary, as_rows, ranked, real_values
from ranvier.tools.media.findings import label_of
from ranvier.tools.media.running import Run

_MOST_COLUMNS = 512
_GROUP_BYTES, _BYTES_A_RUN = 1 << 19, 1 << 10
_MOST_PLAIN_SPANS = 20
# A score with no others to beat counts from here.
_PRESENT = 0.5


class Span(NamedTuple):
    """Seconds in which one class stayed on top, with its best score. Where no class was, the
    number is None. For a model without classes, the score is the highest mean of a window's
    first output."""

    start: float
    end: float
    number: int | None
    label: str
    score: float | None


class Heard(NamedTuple):
    """For how many seconds a class was on top, from when, and its best score."""

    number: int
    label: str
    seconds: float
    first: float
    score: float


class Column(NamedTuple):
    """The best score of each class in these seconds."""

    start: float
    end: float
    scores: Array


class Timeline:
    """Only the spans grow with the recording. The columns widen, so that there are never many."""

    def __init__(self, answerer: Answerer, first: Run) -> None:
        """The first window shows which output has the scores."""
        self.answerer, self.windows, self.seconds = answerer, 0, 0.0
        self.columns: list[Column] = []
        answer = answerer.answer(first.outputs)
        self.has_classes = bool(answer.scores)
        self._position = answer.scores[0].position if answer.scores else 0
        self.labels = answer.scores[0].labels if answer.scores else ()
        self._summaries = answerer.summaries(first.outputs, answer._replace(scores=()))
        self._spans: list[Span] = []
        self._totals, self._weight = np.zeros(1), 0.0
        self._rows, self._rows_a_column = 0, 1

    def extend(self, runs: Iterable[Run]) -> None:
        """Windows are taken in groups, because NumPy's calls cost more than a small model's."""
        group, nbytes = [], 0
        for run in runs:
            group.append(run._replace(feeds=[]))
            nbytes += sum(x.nbytes for x in run.outputs) + _BYTES_A_RUN
            self.seconds = run.end or 0.0
            if nbytes > _GROUP_BYTES:
                self._add(group)
                group, nbytes = [], 0
        if group:
            self._add(group)

    @np.errstate(all="ignore")
    def _add(self, group: Sequence[Run]) -> None:
        self._summarize(group)
        self.windows += len(group)
        for run, rows in zip(group, self._scores(group), strict=True):
            assert run.start is not None and run.end is not None
            # A model that takes any length gives a row for each of its own frames.
            step = (run.end - run.start) / max(len(rows), 1)
            for number, scores in enumerate(rows):
                start = run.start + number * step
                self._add_column(Column(start, start + step, scores))
                if self.has_classes:
                    self._add_span(round(start, 6), round(start + step, 6), scores)

    def _scores(self, group: Sequence[Run]) -> list[Array]:
        """For each window, its rows of scores, or else the mean of the output."""
        port = self.answerer.ports[self._position]
        real = [real_values(run.outputs[self._position], port) for run in group]
        if not self.has_classes:
            return [np.full((1, 1), x.mean() if x.size else np.nan) for x in real]
        rows = list(map(as_rows, real))
        if rows[0].shape[-1] > 1:
            return rows
        if len(self.labels) == 2:
            return [np.hstack([1 - x, x]) for x in rows]
        # One value that leaves 0..1 was never a probability.
        values = np.concatenate(rows)
        self.has_classes = not ((values < 0) | (values > 1)).any()
        return rows

    @property
    def spans(self) -> list[Span]:
        if self.has_classes:
            return self._spans
        count = -(-len(self.columns) // _MOST_PLAIN_SPANS)
        groups = (self.columns[i : i + count] for i in range(0, len(self.columns), count))
        return [
            Span(group[0].start, group[-1].end, None, "", max(float(c.scores[0]) for c in group))
            for group in groups
        ]

    @property
    def heard(self) -> list[Heard]:
        """The longest heard first."""
        found: dict[int, Heard] = {}
        for start, end, number, label, score in self.spans:
            if number is not None and score is not None:
                so_far = found.get(number, Heard(number, label, 0, start, score))
                seconds = round(so_far.seconds + end - start, 6)
                found[number] = so_far._replace(seconds=seconds, score=max(so_far.score, score))
        return sorted(found.values(), key=lambda heard: -heard.seconds)

    @property
    def summaries(self) -> list[Summary]:
        """Of all the windows together. Classes are ranked by their mean score over time."""
        found = list(self._summaries)
        if self.has_classes and self._weight and (self.labels or len(self._totals) > 1):
            top = ranked(self._totals / self._weight, self.labels, self.answerer.top)
            found[self._position] = found[self._position]._replace(top=[top])
        return found

    def _summarize(self, group: Sequence[Run]) -> None:
        weight = len(group) / (self.windows + len(group))
        for position, before in enumerate(self._summaries):
            port = self.answerer.ports[position]
            real = np.concatenate([real_values(r.outputs[position], port).ravel() for r in group])
            if real.size and before.mean is not None:
                self._summaries[position] = before._replace(
                    least=float(real.min(initial=before.least)),
                    mean=float(before.mean * (1 - weight) + real.mean() * weight),
                    largest=float(real.max(initial=before.largest)),
                )

    def _add_span(self, start: float, end: float, scores: Array) -> None:
        best = int(scores.argmax())
        span = Span(start, end, best, label_of(self.labels, best), float(scores[best]))
        if math.isnan(scores[best]):
            span = Span(start, end, None, "", None)
        else:
            self._totals = self._totals + scores * (end - start)
            self._weight += end - start
            if len(scores) == 1 and scores[0] < _PRESENT:
                span = span._replace(number=None, label="")
        last = self._spans[-1] if self._spans else None
        if last and last.number == span.number and (last.score is None) == (span.score is None):
            score = None if last.score is None else max(last.score, float(scores[best]))
            self._spans[-1] = last._replace(end=end, score=score)
            return
        if last:
            # Where windows overlap, the later one has the time that they share.
            self._spans[-1] = last._replace(end=min(last.end, start))
        self._spans.append(span)

    def _add_column(self, column: Column) -> None:
        if self._rows == _MOST_COLUMNS * self._rows_a_column:
            self.columns = list(map(_merged, self.columns[::2], self.columns[1::2]))
            self._rows_a_column *= 2
        if self._rows % self._rows_a_column:
            column = _merged(self.columns.pop(), column)
        self.columns.append(column)
        self._rows += 1


def _merged(first: Column, second: Column) -> Column:
    return Column(first.start, second.end, np.fmax(first.scores, second.scores))


def clock(seconds: float) -> str:
    """As a player shows it: 0:02.93, or 1:00:02.93."""
    minutes, hundredths = divmod(round(seconds * 100), 6000)
    hours = f"{minutes // 60}:{minutes % 60:02}" if minutes >= 60 else str(minutes)
    return f"{hours}:{hundredths / 100:05.2f}"
