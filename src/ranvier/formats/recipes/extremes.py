"""The range of a tensor, for quantizing it as the model runs."""

from __future__ import annotations

import numpy as np

from ranvier.graph import dims
from ranvier.ops.tensor import Tensor

_LEAST_PART = 512


def range_with_zero(x: Tensor, first_axis: int) -> tuple[Tensor, Tensor]:
    """The least and the greatest of 0 and the floats along all axes from this one, which are kept.

    Both come from one reduction of each part of the tensor, which threads share and read once.
    """
    cut = x.rank
    while cut > first_axis and dims.typical(dims.product(x.shape[cut:])) < _LEAST_PART:
        cut -= 1
    signs = np.array([-1, 1]).reshape(2, *[1] * (x.rank - cut))
    ends = (x.unsqueeze(cut) * signs).reduce("max", range(cut + 1, x.rank + 1))
    ends = ends.reduce("max", range(first_axis, cut)).clamp(low=0)
    return -ends.slice(cut, 0, 1).squeeze(cut), ends.slice(cut, 1, 1).squeeze(cut)
