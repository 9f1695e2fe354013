"""`ranvier run`"""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

import click

from ranvier.cli import options, terminal
from ranvier.graph.types import show_shape
from ranvier.tools.files import save_arrays
from ranvier.tools.media.answers import Detection, Summary

SAMPLE = Path(__file__).resolve().parents[1] / "sample"
_MOST_ITEMS_SHOWN = 8


class Given(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    note: str


class Result(NamedTuple):
    inputs: list[Given]
    outputs: list[Summary]
    detections: list[Detection] | None


@click.command()
@click.argument("model", type=options.PATH, required=False)
@options.inputs
@options.labelling
@click.option("--output", "-o", type=options.PATH, metavar="FILE", help="Save as .npy or .npz.")
@click.option("--demo", is_flag=True, help="Use the digits classifier that comes with Ranvier.")
@options.preparing
@options.compiling
@options.as_json
def run(
    model: Path | None,
    files: tuple[str, ...],
    labels: Path | None,
    top: int,
    output: Path | None,
    demo: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Run a model on pictures, sounds or arrays.

    Give one file for each input, in order or as NAME=FILE, or one .npz with all of them.
    """
    if demo:
        model, files = SAMPLE / "digits.tflite", (str(model or SAMPLE / "seven.png"), *files)
    if model is None:
        raise click.UsageError("Give a MODEL and its INPUTS, or --demo.")
    subject = options.subject_of(model, files=files, **settings)
    subject.expect_apart(output)
    answerer, feeds = subject.answerer(labels, top), subject.feeds()
    outputs = subject.compile().run(*(feed.array for feed in feeds))
    if output:
        save_arrays(output, [port.name for port in subject.model.outputs], outputs)
    given = [
        Given(port.name, str(port.dtype), feed.array.shape, feed.note)
        for port, feed in zip(subject.ports, feeds, strict=True)
    ]
    terminal.report(Result(given, *answerer.answer(outputs)), as_json, _show)


def _show(result: Result) -> None:
    for given in result.inputs:
        if given.note:
            terminal.line(f"input {terminal.shortened(given.name)!r}: {given.note}")
    for output in result.outputs:
        name = terminal.shortened(output.name)
        text = f"output {name!r}: {output.dtype}{show_shape(output.shape)}"
        if output.mean is not None and output.least == output.largest:
            text += f" = {output.mean:.6g}"
        elif output.mean is not None:
            text += f" from {output.least:.4g} to {output.largest:.4g}, mean {output.mean:.4g}"
        terminal.line(text)
        for number, classes in enumerate(output.top[:_MOST_ITEMS_SHOWN]):
            if len(output.top) > 1:
                terminal.line(f"  item {number} of {len(output.top)}")
            terminal.table(">><", [(f"{c.score:.3f}", f"#{c.number}", c.label) for c in classes])
    if result.detections:
        terminal.line("detections (top, left, bottom, right):")
        rows = [
            (f"{d.score:.3f}", f"#{d.number}", d.label, ", ".join(f"{edge:z.2f}" for edge in d.box))
            for d in result.detections
        ]
        terminal.table(">><<", rows)
    elif result.detections is not None:
        terminal.line("no detections")
