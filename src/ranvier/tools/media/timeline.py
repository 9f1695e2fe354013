"""What a model heard in a recording, gathered a window at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ranvier.graph.types import Array
from ranvier.tools.media.answers import Answer, Answerer, Summary, ranked, statistics
from ranvier.tools.media.findings import label_of
from ranvier.tools.media.running import Run

_MOST_COLUMNS = 512
_MOST_PLAIN_SPANS = 20
# A score with no others to beat counts from here.
_PRESENT = 0.5


class Span(NamedTuple):
    """Seconds in which one class stayed on top, with its best score. Where no class was, the
    number is None. For a model without classes, the score is the mean of its first output."""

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

    def __init__(self, answerer: Answerer) -> None:
        self.answerer, self.windows, self.seconds = answerer, 0, 0.0
        self.columns: list[Column] = []
        self.labels: Sequence[str] = ()
        self.has_classes = False
        self._spans: list[Span] = []
        self._summaries: list[Summary] = []
        self._position, self._totals, self._weight = 0, np.zeros(1), 0.0
        self._rows, self._rows_a_column = 0, 1

    def add(self, run: Run) -> None:
        assert run.start is not None and run.end is not None
        answer = self.answerer.answer(run.outputs)
        self._summarize(run.outputs, answer)
        if not self.windows:
            self.has_classes = bool(answer.scores)
            if answer.scores:
                self._position, _, self.labels = answer.scores[0]
        self.windows, self.seconds = self.windows + 1, run.end
        rows = next((s.rows for s in answer.scores if s.position == self._position), None)
        if rows is None and self.has_classes and len(self.columns[0].scores) > 1:
            rows = _rows_of(run, self._position, self.answerer)
        if rows is None or not self.has_classes:
            # One value that left 0..1 was never a probability.
            self.has_classes = False
            mean = statistics(run.outputs[self._position], self.answerer.ports[self._position])[1]
            rows = np.array([[np.nan if mean is None else mean]])
        # A model that takes any length gives a row for each of its own frames.
        step = (run.end - run.start) / len(rows)
        for number, scores in enumerate(rows):
            start = run.start + number * step
            self._add_column(Column(start, start + step, scores))
            if self.has_classes:
                self._add_span(round(start, 6), round(start + step, 6), scores)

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
        if self.has_classes and self._weight:
            top = ranked(self._totals / self._weight, self.labels, self.answerer.top)
            found[self._position] = found[self._position]._replace(top=[top])
        return found

    def _summarize(self, outputs: Sequence[Array], answer: Answer) -> None:
        latest = self.answerer.summaries(outputs, answer._replace(scores=()))
        for position, before in enumerate(self._summaries):
            now = latest[position]
            if before.mean is not None and now.mean is not None:
                ends = np.array([before.least, before.largest, now.least, now.largest])
                mean = (before.mean * self.windows + now.mean) / (self.windows + 1)
                least, largest = float(ends.min()), float(ends.max())
                latest[position] = now._replace(least=least, mean=mean, largest=largest)
        self._summaries = latest

    def _add_span(self, start: float, end: float, scores: Array) -> None:
        best = int(scores.argmax())
        span = Span(start, end, best, label_of(self.labels, best), float(scores[best]))
        if np.isnan(scores[best]):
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


def _rows_of(run: Run, position: int, answerer: Answerer) -> Array:
    """What was scores in the first window is scores in all, whatever its values."""
    answer = answerer._replace(task="classify").answer(run.outputs)
    return next(scores.rows for scores in answer.scores if scores.position == position)


def _merged(first: Column, second: Column) -> Column:
    return Column(first.start, second.end, np.fmax(first.scores, second.scores))


def clock(seconds: float) -> str:
    """As a player shows it: 0:02.93, or 1:00:02.93."""
    minutes, hundredths = divmod(round(seconds * 100), 6000)
    hours = f"{minutes // 60}:{minutes % 60:02}" if minutes >= 60 else str(minutes)
    return f"{hours}:{hundredths / 100:05.2f}"
