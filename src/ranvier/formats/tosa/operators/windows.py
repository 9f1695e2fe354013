"""Windows that slide over images, which in TOSA must end exactly at the padded edge."""

from __future__ import annotations

from collections.abc import Sequence

from ranvier.formats.recipes.volume import Slide
from ranvier.formats.tosa.operators.table import TosaOperator
from ranvier.graph import dims
from ranvier.graph.dims import Dim, Expr, Shape
from ranvier.ops.tensor import Tensor

AXES = ("depth", "height", "width")


def require_multiple(op: TosaOperator, extent: Dim, step: Dim, *, because: str) -> None:
    """The condition names a remainder, so that two about one size are easy to compare."""
    offset = extent.offset if isinstance(extent, Expr) and isinstance(step, int) else 0
    if step != 1:
        op.require(dims.equals((extent - offset) % step, -offset % step), because=because)


def slides(op: TosaOperator, x: Tensor, size: Sequence[Dim], *, is_dilated: bool) -> list[Slide]:
    count = len(size)
    padding = op.integers("pad", 2 * count, least=0)
    strides = op.integers("stride", count, least=1)
    dilations = op.integers("dilation", count, least=1) if is_dilated else (1,) * count
    found = list(map(Slide, strides, dilations, padding[::2], padding[1::2]))
    for axis, slide in enumerate(found):
        if slide.stride > 1 and not op.rules.is_legacy:
            padded = slide.before + x.shape[axis + 1] + slide.after
            reach = (size[axis] - 1) * slide.dilation + 1
            _require_exact_fit(op, padded, reach, slide.stride, AXES[axis - count])
    return found


def positions(
    op: TosaOperator, x: Tensor, size: Shape, padding: Shape, strides: Shape, dilations: Shape
) -> list[Dim]:
    """The height and width of the result, for a window that operands describe."""
    op.require(*(width >= 0 for width in padding), because="padding cannot be negative")
    steps = (*size, *strides, *dilations)
    op.require(*(step >= 1 for step in steps), because="a window and its steps must be positive")
    extents = []
    for axis, (stride, dilation) in enumerate(zip(strides, dilations, strict=True)):
        padded = padding[2 * axis] + x.shape[axis + 1] + padding[2 * axis + 1]
        reach = (size[axis] - 1) * dilation + 1
        op.require(padded >= reach, because="the window must fit inside the image")
        _require_exact_fit(op, padded, reach, stride, AXES[axis + 1])
        extents.append((padded - reach) // stride + 1)
    return extents


def _require_exact_fit(op: TosaOperator, padded: Dim, reach: Dim, stride: Dim, name: str) -> None:
    because = (
        f"a window of {reach} with stride {stride} must end at the edge of the "
        f"padded {name} of {padded}"
    )
    require_multiple(op, padded - reach, stride, because=because)
