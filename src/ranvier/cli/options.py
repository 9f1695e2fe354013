"""Arguments and options that several commands share, and the `Subject` that they describe."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click

from ranvier.runtime.precision import PRECISIONS
from ranvier.tools.media.findings import TASKS
from ranvier.tools.media.preparation import FITS, Normalization, Preparation
from ranvier.tools.subject import Subject

Function = TypeVar("Function", bound=Callable[..., Any])
Extent = int | str | None

PATH = click.Path(path_type=Path, readable=False)
POSITIVE = click.IntRange(min=1)
_LONGEST_HOP = 3600


def _together(*decorators: Callable[[Any], Any]) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def _numbers(text: str) -> tuple[float, ...]:
    numbers = tuple(map(float, text.split(",")))
    if not all(map(math.isfinite, numbers)):
        raise ValueError(f"{text} is not finite")
    return numbers


def _divisors(text: str) -> tuple[float, ...]:
    if 0 in (numbers := _numbers(text)):
        raise ValueError("it cannot be zero")
    return numbers


def amount(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise ValueError(f"{text} is not a finite number from 0 up")
    return float(text)


def _duration(text: str) -> float:
    seconds = float(text[:-2]) / 1000 if text.endswith("ms") else float(text.removesuffix("s"))
    if not 0 < seconds <= _LONGEST_HOP:
        raise ValueError(f"{text} is not a time from just over 0 to {_LONGEST_HOP} seconds")
    return seconds


def _shape(text: str) -> tuple[str, tuple[Extent, ...]]:
    name, _, listed = text.rpartition("=")
    extents: list[Extent] = []
    for extent in filter(None, re.split(r"[\s,]+|(?<=\d)[x×](?=\d)", listed.strip(" []()"))):
        if extent in ("?", "-1", "None"):
            extents.append(None)
        elif extent.isdecimal() or extent.isidentifier():
            extents.append(int(extent) if extent.isdecimal() else extent)
        else:
            raise ValueError(f"{extent!r} is not a size or a name; write input=batch,224,224,3")
    return name, tuple(extents)


def names(given: Sequence[str]) -> list[str]:
    """From an option that may be repeated, or list several names with commas."""
    return list(dict.fromkeys(n.strip() for text in given for n in text.split(",") if n.strip()))


model = click.argument("model", type=PATH)
inputs = click.argument("files", metavar="[INPUTS]...", nargs=-1)
as_json = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
html = click.option("--html", type=PATH, metavar="FILE", help="Write the graph as a web page.")
seconds = click.option(
    "--seconds", type=amount, default="1", metavar="S", help="How long to measure. [default: 1]"
)
loading = _together(
    click.option("--signature", metavar="NAME", help="The model's entry point, if it has several."),
    click.option(
        "--shape",
        "shapes",
        type=_shape,
        multiple=True,
        metavar="INPUT=SHAPE",
        help="An input's shape, in sizes or names: image=batch,224,224,3.",
    ),
)
precision = click.option(
    "--precision",
    type=click.Choice(PRECISIONS),
    help="fast does float products in 16 bits. [default: RANVIER_PRECISION, or full]",
)
placing = _together(
    click.option(
        "--device", "devices", multiple=True, metavar="NAMES", help="Devices, the preferred first."
    ),
    click.option("--threads", type=POSITIVE, metavar="N", help="Threads for one run."),
    precision,
)
compiling = _together(
    loading,
    placing,
    click.option("--no-fallback", is_flag=True, help="Fail rather than use any other device."),
)
preparing = _together(
    click.option("--mean", type=_numbers, metavar="M[,M,M]", help="Subtract from pixels (0..255)."),
    click.option("--std", type=_divisors, metavar="S[,S,S]", help="Then divide by this."),
    click.option("--fit", type=click.Choice(FITS), help="How a picture gets the input's size."),
    click.option("--bgr/--rgb", default=None, help="The order of colours that the model takes."),
    click.option(
        "--rate",
        type=click.IntRange(1, 1_000_000),
        metavar="HZ",
        help="The sample rate that the model takes.",
    ),
    click.option(
        "--hop", type=_duration, metavar="S", help="Seconds between windows. [default: a window]"
    ),
    click.option("--quantize", is_flag=True, help="Quantize float arrays for quantized inputs."),
)
labelling = _together(
    click.option("--labels", type=PATH, metavar="FILE", help="Class names: text, CSV or JSON."),
    click.option(
        "--top", type=POSITIVE, metavar="N", help="Show so many. [default: 5 classes, all boxes]"
    ),
    click.option("--task", type=click.Choice(TASKS), help="How to read the outputs."),
    click.option(
        "--threshold",
        type=amount,
        metavar="SCORE",
        help="The least score of a box. [default: 0.5, or 0.25 for a YOLO]",
    ),
)


def subject_of(
    model: Path,
    *,
    files: Sequence[str] = (),
    signature: str | None = None,
    shapes: Sequence[tuple[str, tuple[Extent, ...]]] = (),
    devices: Sequence[str] = (),
    threads: int | None = None,
    precision: str | None = None,
    no_fallback: bool = False,
    mean: tuple[float, ...] | None = None,
    std: tuple[float, ...] | None = None,
    rate: int | None = None,
    quantize: bool = False,
    fit: str | None = None,
    bgr: bool | None = None,
    hop: float | None = None,
    task: str | None = None,
    threshold: float | None = None,
) -> Subject:
    given = Normalization(mean or (0.0,), std or (1.0,)) if mean or std else None
    return Subject(
        path=model,
        signature=signature,
        devices=names(devices) or None,
        threads=threads,
        precision=precision,
        fallback=not no_fallback,
        shapes=shapes,
        files=files,
        flags=Preparation(
            pixels=given, bgr=bgr, fit=fit, samples=given, rate=rate, hop=hop, quantize=quantize
        ),
        task=task,
        threshold=threshold,
    )
