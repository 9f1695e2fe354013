"""What a model's graph shows about its use."""

from __future__ import annotations

from typing import Literal, NamedTuple

from ranvier.tools.media.preparation import Preparation

# What made an output: scores that sum to one, scores that each stand alone, or a linear layer.
Ending = Literal["softmax", "sigmoid", "linear", ""]


class Study(NamedTuple):
    preparations: list[Preparation]
    endings: list[Ending]
