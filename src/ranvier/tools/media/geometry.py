"""How an input holds a picture, and which part of the picture it shows."""

from __future__ import annotations

from typing import NamedTuple

from ranvier.graph.dims import Dim, Shape


class Layout(NamedTuple):
    """`axes` names the input's axes: n for the batch, then h, w and c."""

    axes: str
    height: Dim
    width: Dim
    channels: int


class Frame(NamedTuple):
    """Sizes are (width, height). `region` is what the input shows, as (left, top, right, bottom)
    in the upright picture's pixels. It lies inside for a crop, and sticks out for a letterbox."""

    picture: tuple[int, int]
    input: tuple[int, int]
    region: tuple[float, float, float, float]

    @classmethod
    def whole(cls, width: int, height: int) -> Frame:
        return cls((width, height), (width, height), (0, 0, width, height))

    def place(self, x: float, y: float) -> tuple[float, float]:
        """From fractions of the input to the picture's pixels."""
        left, top, right, bottom = self.region
        return left + x * (right - left), top + y * (bottom - top)


def layout_of(shape: Shape | None) -> Layout | None:
    """How an input of this shape holds a picture, or None if it cannot."""
    for axes in ("nhwc", "nchw", "hwc", "nhw", "chw", "hw"):
        if shape is not None and len(shape) == len(axes):
            extents = dict(zip(axes, shape, strict=True))
            channels, batch = extents.get("c", 1), extents.get("n", 1)
            is_flat = 1 in (extents["h"], extents["w"])
            single = batch == 1 or not isinstance(batch, int) or len(axes) == 4
            if isinstance(channels, int) and channels in (1, 3, 4) and single and not is_flat:
                return Layout(axes, extents["h"], extents["w"], channels)
    return None
