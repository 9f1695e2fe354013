"""`ranvier run`"""

from __future__ import annotations

import itertools
import math
import reprlib
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import click

from ranvier.cli import options, terminal
from ranvier.graph.errors import InputError
from ranvier.graph.types import show_shape
from ranvier.tools import notices
from ranvier.tools.files import Stack, expect_array_file
from ranvier.tools.media.answers import Answerer, Summary
from ranvier.tools.media.findings import Detection, Point, Share
from ranvier.tools.media.running import Run, run_steps
from ranvier.tools.media.timeline import Heard, Span, Timeline, clock
from ranvier.tools.subject import Subject
from ranvier.tools.units import several

SAMPLE = Path(__file__).resolve().parents[1] / "sample"
_MOST_ITEMS_SHOWN, _MOST_POINTS_SHOWN = 8, 40
_PICTURES = (".png", ".jpg", ".jpeg")


class Given(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    note: str


class Result(NamedTuple):
    inputs: list[Given]
    outputs: list[Summary]
    task: str
    detections: list[Detection] | None = None
    points: list[Point] | None = None
    shares: list[Share] | None = None
    windows: int | None = None
    timeline: list[Span] | None = None
    heard: list[Heard] | None = None


@click.command()
@click.argument("model", type=options.PATH, required=False)
@options.inputs
@options.labelling
@click.option(
    "--output",
    "-o",
    type=options.PATH,
    metavar="FILE",
    help="Save as .npy or .npz, or draw as .png.",
)
@click.option("--demo", is_flag=True, help="Use the digits classifier that comes with Ranvier.")
@options.preparing
@options.compiling
@options.as_json
def run(
    model: Path | None,
    files: tuple[str, ...],
    labels: Path | None,
    top: int | None,
    output: Path | None,
    demo: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Run a model on pictures, sounds, arrays or rows of numbers.

    Give one file for each input, in order or as NAME=FILE, or one .npz with all of them.
    """
    if demo:
        model, files = SAMPLE / "digits.tflite", (str(model or SAMPLE / "seven.png"), *files)
    if model is None:
        raise click.UsageError("Give a MODEL and its INPUTS, or --demo.")
    subject = options.subject_of(model, files=files, **settings)
    subject.expect_apart(output)
    answerer = subject.answerer(labels, top)
    names = [port.name for port in answerer.ports]
    drawn = output if output and output.suffix.lower() in _PICTURES else None
    saved = None if drawn else output
    if saved:
        expect_array_file(saved, len(names))
    with closing(subject.steps()) as steps, Stack(saved and saved.parent) as stack:
        # A mistake in the inputs shows before the wait for a compile.
        steps_from_first = itertools.chain([next(steps)], steps)
        runs: Iterator[Run] = run_steps(subject.compile(), steps_from_first)
        if saved:
            runs = _stacked(runs, stack)
        # A model whose plan depends on its inputs is compiled by its first run.
        with notices.waiting(lambda: f"Running {subject.model.name}"):
            first = next(runs)
        if first.start is None:
            result = _answer(subject, answerer, first, drawn)
        else:
            result = _listen(subject, answerer, first, runs, drawn)
        if saved:
            stack.save(saved, names)
    terminal.report(result, as_json, _show)


def _stacked(runs: Iterator[Run], stack: Stack) -> Iterator[Run]:
    for one in runs:
        stack.add(one.outputs)
        yield one


def _given(subject: Subject, first: Run) -> list[Given]:
    return [
        Given(port.name, str(port.dtype), feed.array.shape, feed.note)
        for port, feed in zip(subject.ports, first.feeds, strict=True)
    ]


def _answer(subject: Subject, answerer: Answerer, only: Run, drawn: Path | None) -> Result:
    answer = answerer.answer(only.outputs, only.frame)
    if drawn:
        from ranvier.tools.media import drawing

        picture = next((feed.picture for feed in only.feeds if feed.frame), None)
        if picture is None or only.frame is None or answer.task == "raw":
            lack = (
                "the outputs show no mask, points, boxes or classes"
                if picture
                else "no input is a picture or a sound"
            )
            remedy = "give --task, or " if picture else ""
            remedy += "end the name with .npz to save the outputs"
            raise InputError(f"there is nothing to draw: {lack}", where=drawn, remedy=remedy)
        drawing.save(drawn, drawing.draw_answer(picture, answer, only.frame, answerer.least_score))
    outputs = answerer.summaries(only.outputs, answer)
    found = answer.detections, answer.points, answer.shares
    return Result(_given(subject, only), outputs, answer.task, *found)


def _listen(
    subject: Subject, answerer: Answerer, first: Run, others: Iterator[Run], drawn: Path | None
) -> Result:
    timeline = Timeline(answerer, first)
    with notices.waiting(lambda: f"Listening, at {clock(timeline.seconds)}"):
        timeline.extend(itertools.chain([first], others))
    if drawn:
        from ranvier.tools.media import drawing

        drawing.save(drawn, drawing.plot(timeline))
    return Result(
        _given(subject, first),
        timeline.summaries,
        "classify" if timeline.has_classes else "raw",
        windows=timeline.windows,
        timeline=timeline.spans,
        heard=timeline.heard,
    )


def _show(result: Result) -> None:
    for given in result.inputs:
        if given.note:
            terminal.line(f"input {terminal.shortened(given.name)!r}: {given.note}")
    is_long = (result.windows or 0) > 1 or len(result.timeline or ()) > 1
    for output in result.outputs:
        _show_output(output, is_long)
    if result.task == "raw" and any(_is_vector(output.shape) for output in result.outputs):
        terminal.line("If a vector holds the scores of classes, --labels or --top ranks them.")
    if result.detections is not None:
        _show_detections(result.detections)
    if result.points is not None:
        _show_points(result.points)
    if result.shares is not None:
        _show_shares(result.shares)
    if is_long and result.timeline:
        _show_timeline(result.timeline, result.windows or 0, result.task == "classify")
        _show_heard(result.heard or ())


def _is_vector(shape: tuple[int, ...]) -> bool:
    return bool(shape) and math.prod(shape) == shape[-1] > 1


def _show_output(output: Summary, is_long: bool) -> None:
    text = f"output {terminal.shortened(output.name)!r}: {output.dtype}{show_shape(output.shape)}"
    if output.strings:
        text += f" = {reprlib.repr(output.strings)}"
    elif output.least is not None and math.isnan(output.least):
        text += " holds NaN"
    elif output.mean is not None and output.least == output.largest:
        text += f" = {output.mean:.6g}"
    elif output.mean is not None:
        text += f" from {output.least:.4g} to {output.largest:.4g}, mean {output.mean:.4g}"
    terminal.line(text)
    for number, classes in enumerate(output.top[:_MOST_ITEMS_SHOWN]):
        if is_long:
            terminal.line("mean scores:")
        elif len(output.top) > 1:
            terminal.line(f"  item {number} of {len(output.top)}")
        terminal.table(">><", [(f"{c.score:.3f}", f"#{c.number}", c.label) for c in classes])


def _show_detections(detections: Sequence[Detection]) -> None:
    terminal.line(
        "detections (left, top, right, bottom in pixels):" if detections else "no detections"
    )
    rows = [
        (f"{d.score:.3f}", f"#{d.number}", d.label, ", ".join(f"{edge:z.0f}" for edge in d.pixels))
        for d in detections
    ]
    terminal.table(">><<", rows)


def _show_points(points: Sequence[Point]) -> None:
    terminal.line(f"{several(len(points), 'point')} (x, y in pixels):" if points else "no points")
    has_items = any(point.item for point in points)
    rows = [
        (
            (f"item {p.item}  " if has_items else "")
            + ("" if p.score is None else f"{p.score:.3f}"),
            f"#{p.number}",
            p.label,
            f"{p.x:z.1f}, {p.y:z.1f}",
        )
        for p in points[:_MOST_POINTS_SHOWN]
    ]
    terminal.table(">><<", rows)
    if len(points) > len(rows):
        terminal.line(f"  and {len(points) - len(rows):,} more, which --json lists")


def _show_shares(shares: Sequence[Share]) -> None:
    terminal.line("shares of the picture:")
    rows = [(f"{s.share:.1%}", f"#{s.number}", s.label) for s in shares]
    if (rest := 1 - sum(share.share for share in shares)) > 0.0005:
        rows.append((f"{rest:.1%}", "", "(cropped off, or with no class)"))
    terminal.table(">><", rows)


def _show_timeline(spans: Sequence[Span], windows: int, has_classes: bool) -> None:
    figure = "the best score" if has_classes else "the highest mean of a window's first output"
    terminal.line(f"timeline of {several(windows, 'window')}, with {figure}:")
    rows = [
        (
            f"{clock(s.start)} to {clock(s.end)}",
            "NaN" if s.score is None else format(s.score, ".3f" if has_classes else ".4g"),
            "" if s.number is None else f"#{s.number}",
            s.label,
        )
        for s in spans
    ]
    terminal.table(">>><", rows)


def _show_heard(heard: Sequence[Heard]) -> None:
    if heard:
        terminal.line("summary:")
        rows = [
            (f"{h.seconds:,.2f} s", clock(h.first), f"{h.score:.3f}", f"#{h.number}", h.label)
            for h in heard
        ]
        terminal.table(">>>><", rows, ("On top", "From", "Best", "", ""))
