"""Tells the layers whose errors matter from those that only hold rounding noise.

The mean of centred values should be zero. Two right answers are then 4e-8 and -1e-8, which differ
by more than their own size. Such an error is harmless if two things hold: it is small beside the
tensors that it came from, and no operator that reads it is the worse for it.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from ranvier.tools.operators import Operator


def harmless(
    operators: Sequence[Operator],
    inputs: Sequence[float],
    magnitudes: Mapping[int, float],
    errors: Mapping[int, float],
    rounding: float,
) -> set[int]:
    """The positions of the operators whose errors are harmless.

    `inputs` and `magnitudes` have the largest values of the inputs and of each operator's results.
    `errors` has the largest error of each operator that is past the tolerance. `rounding` is the
    relative error that rounding may explain.
    """
    scales, noise = dict(magnitudes), set()
    readers: dict[int, list[int]] = defaultdict(list)
    for operator in operators:
        operands = [scales.get(p, 0.0) for p in operator.after]
        scale = max([*operands, *(inputs[i] for i in operator.inputs)], default=0.0)
        own = errors.get(operator.position, magnitudes.get(operator.position, math.inf))
        if own <= rounding * scale:
            # What is computed from noise is judged on the scale of what the noise came from.
            scales[operator.position] = scale
            noise.add(operator.position)
        for position in operator.after:
            readers[position].append(operator.position)
    found: set[int] = set()
    for position in sorted(noise & errors.keys(), reverse=True):
        diverging = (errors[r] for r in readers[position] if r in errors and r not in found)
        # A reader whose error dwarfs this one has a fault of its own.
        if readers[position] and all(errors[position] <= rounding * error for error in diverging):
            found.add(position)
    return found
