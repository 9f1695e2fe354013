"""Boxes and scores like a detector's, whose suppression costs what a real one does."""

import numpy as np

_OBJECTS = 30


def boxes(count, side=640):
    """Corners that crowd round a few objects."""
    random = np.random.default_rng(0)
    centres, sizes = (
        random.uniform(0.2, 0.8, (_OBJECTS, 2)),
        random.uniform(0.03, 0.3, (_OBJECTS, 2)),
    )
    owners = random.integers(_OBJECTS, size=count)
    reach = sizes[owners] * random.uniform(0.3, 0.7, (count, 2))
    middle = centres[owners] + random.normal(0, 0.1, (count, 2)) * sizes[owners]
    return (np.hstack([middle - reach, middle + reach]).clip(0, 1) * side).astype(np.float32)


def scores(*shape):
    """About one in a hundred is above a quarter."""
    return (np.random.default_rng(1).random(shape) ** 6 * 0.2655).astype(np.float32)
