"""Windows that slide over images, which in TOSA must end exactly at the padded edge."""

from __future__ import annotations

from collections.abc import Sequence

from ranvier.formats.recipes.volume import Slide
from ranvier.formats.tosa.operators.table import Site
from ranvier.graph import dims
from ranvier.graph.dims import Dim, Expr
from ranvier.ops.tensor import Tensor

AXES = ("depth", "height", "width")


def require_multiple(site: Site, extent: Dim, step: Dim, *, because: str) -> None:
    """The condition names a remainder, so that two about one size are easy to compare."""
    offset = extent.offset if isinstance(extent, Expr) and isinstance(step, int) else 0
    if step != 1:
        site.require(dims.equals((extent - offset) % step, -offset % step), because=because)


def slides(site: Site, x: Tensor, size: Sequence[Dim], *, is_dilated: bool) -> list[Slide]:
    count = len(size)
    padding = site.integers("pad", 2 * count, least=0)
    strides = site.integers("stride", count, least=1)
    dilations = site.integers("dilation", count, least=1) if is_dilated else (1,) * count
    found = list(map(Slide, strides, dilations, padding[::2], padding[1::2]))
    for axis, slide in enumerate(found):
        if slide.stride > 1 and not site.rules.is_legacy:
            padded = slide.before + x.shape[axis + 1] + slide.after
            reach = (size[axis] - 1) * slide.dilation + 1
            because = (
                f"a window of {reach} with stride {slide.stride} must end at the edge of the "
                f"padded {AXES[axis - count]} of {padded}"
            )
            require_multiple(site, padded - reach, slide.stride, because=because)
    return found
