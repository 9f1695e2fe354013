"""What is known about a model's inputs and outputs beyond their types."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from ranvier.graph.errors import InputError


class Normalization(NamedTuple):
    """`real = (value - mean) / std`, for all channels or for each. `basis` says who chose it."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    basis: str = "as given"

    def describe(self, value: str) -> str:
        mean, std = (",".join(f"{n:g}" for n in numbers) for numbers in (self.mean, self.std))
        advice = "; see --mean and --std" if self.basis == "assumed" else ""
        return f"({value} - {mean}) / {std} ({self.basis}{advice})"


class Hints(NamedTuple):
    """`quantize` lets an array of real numbers stand for a quantized input."""

    normalization: Normalization | None = None
    rate: int | None = None
    quantize: bool = False


def read_labels(path: Path) -> tuple[str, ...]:
    try:
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise InputError(str(error.strerror), where=path, remedy="check the path") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError("the labels are not UTF-8 text", where=path, remedy="save them as UTF-8")
    if not text.strip():
        raise InputError("the file has no labels", where=path, remedy="write one label a line")
    return parse_labels(text)


def parse_labels(text: str) -> tuple[str, ...]:
    """One label a line. Lines may be numbered from 0, as in `3 cat`, and may then skip numbers."""
    lines = [line.strip() for line in text.strip().split("\n")]
    matches = [re.fullmatch(r"(\d{1,6})[\s:,]+(.+)", line) for line in lines if line]
    numbered = {int(match[1]): match[2] for match in matches if match}
    if len(numbered) == len(matches) and 0 in numbered:
        return tuple(numbered.get(number, "") for number in range(max(numbered) + 1))
    return tuple(lines)
