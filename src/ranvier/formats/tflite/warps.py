"""MediaPipe's custom operators that crop a part of an image by its landmarks, and map back.

A transform is a 4×4 matrix that takes (x, y, 0, 1) in the crop to the same place in the image.
Only its first two rows are ever applied. Each item of a batch has its own.
"""

from __future__ import annotations

import numpy as np

from ranvier.formats.tflite.operator import FLOAT, TfliteOperator, custom
from ranvier.graph.errors import ModelError
from ranvier.graph.types import f32, i32
from ranvier.ops.tensor import Tensor


@custom("Landmarks2TransformMatrix", types=FLOAT, version=2)
def transform_from_landmarks(op: TfliteOperator) -> Tensor:
    """The crop is the box round some landmarks, once turned so that two of them lie level."""
    landmarks = op.input(0)
    batch, _, _ = landmarks.type.expect_rank(3)
    points, subset = landmarks.reshape(batch, -1, 3), op.several("subset_idxs", int)
    if not subset or min(subset) < 0:
        raise ModelError("its option subset_idxs must list some landmarks")

    def pick(*numbers: int) -> tuple[Tensor, Tensor]:
        op.require(points.shape[1] > max(numbers), because=f"it needs landmark {max(numbers)}")
        picked = points.gather(np.array(numbers), 1)
        return picked.slice(2, 0, 1), picked.slice(2, 1, 1)

    left_x, left_y = pick(op.count("left_rotation_idx", least=0))
    right_x, right_y = pick(op.count("right_rotation_idx", least=0))
    slope = (right_y - left_y).binary("atan2", right_x - left_x)
    angle = op.number("target_rotation_radians") - slope
    cos, sin = angle.unary("cos"), angle.unary("sin")

    x, y = pick(*subset)
    middle_x, step_x = _span(op, cos * x - sin * y, "scale_x", "output_width")
    middle_y, step_y = _span(op, sin * x + cos * y, "scale_y", "output_height")
    half_width, half_height = op.count("output_width") / 2, op.count("output_height") / 2

    def row(along: Tensor, across: Tensor) -> Tensor:
        """One row of the rotation back, after the crop is centred and scaled."""
        per_x, per_y = along * step_x, across * step_y
        centre = along * middle_x + across * middle_y
        origin = centre - (per_x * half_width + per_y * half_height)
        return per_x.concat([per_y, per_x.like(0).broadcast_to(*per_x.shape), origin], 2)

    unchanged = landmarks.like(np.eye(4)[2:]).broadcast_to(batch, 2, 4)
    return row(cos, sin).concat([row(-sin, cos), unchanged], 1)


def _span(op: TfliteOperator, places: Tensor, scale: str, pixels: str) -> tuple[Tensor, Tensor]:
    """The middle of the places, and how far apart the crop's pixels are."""
    if not op.number(scale) > 0:
        raise ModelError(f"its option {scale} must be positive")
    low, high = places.reduce("min", [1]), places.reduce("max", [1])
    return (low + high) / 2, (high - low) * op.number(scale) / op.count(pixels)


def _coefficients(op: TfliteOperator) -> list[list[Tensor]]:
    """For x and for y, what multiplies x, what multiplies y and what is added: (batch, 1, 1)."""
    entries = op.input(1).reshape(op.input(0).type.expect_axis(0), 16, 1)
    return [[entries.slice(1, row + column, 1) for column in (0, 1, 3)] for row in (0, 4)]


@custom("TransformLandmarks", types=FLOAT, version=2)
def transform_landmarks(op: TfliteOperator) -> Tensor:
    """A landmark's depth, if it has one, stays as it is."""
    landmarks = op.input(0)
    _, _, count = landmarks.type.expect_rank(3)
    op.require(count >= 2, count <= 3, because="a landmark has two or three coordinates")
    x, y = landmarks.slice(2, 0, 1), landmarks.slice(2, 1, 1)
    new_x, new_y = (a * x + b * y + shift for a, b, shift in _coefficients(op))
    return new_x.concat([new_y, landmarks.slice(2, 2, count - 2)], 2)


@custom("TransformTensorBilinear", types=FLOAT, version=2)
def transform_image(op: TfliteOperator) -> Tensor:
    """The transform applies to the centres of pixels. Beyond the outermost centres is zero."""
    image = op.input(0)
    _, height, width, _ = image.type.expect_rank(4)
    rows = image.iota(op.count("output_height"), f32).unsqueeze(1)
    columns = image.iota(op.count("output_width"), f32)
    x, y = (
        a * columns + b * rows + (shift + (a * 0.5 + b * 0.5 - 0.5))
        for a, b, shift in _coefficients(op)
    )
    is_inside = _is_within(x, x.like(width - 1)) & _is_within(y, y.like(height - 1))
    return _sample(image, x, y).where(is_inside.unsqueeze(3), 0)


@custom("Resampler", types=FLOAT)
def resample(op: TfliteOperator) -> Tensor:
    """The second operand has the place (x, y) that each pixel is taken from."""
    image, places = op.input(0), op.input(1)
    shape = (*image.type.expect_rank(4)[:3], 2)
    op.builder.facts.same_shape(places.shape, shape, because="each pixel needs a place")
    return _sample(image, *(places.slice(3, part, 1).squeeze(3) for part in range(2)))


def _is_within(places: Tensor, last: Tensor) -> Tensor:
    return places.compare(">=", 0) & places.compare("<=", last)


def _sample(image: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Interpolate at places of shape (batch, rows, columns), with zeros all round the image."""
    batch, height, width, channels = image.shape
    pixels = image.reshape(batch, height * width, channels)
    left, top = x.unary("floor"), y.unary("floor")

    def corner(column: Tensor, row: Tensor, weight: Tensor) -> Tensor:
        is_inside = _is_within(column, x.like(width - 1)) & _is_within(row, y.like(height - 1))
        numbers = (row.cast(i32) * width + column.cast(i32)).where(is_inside, 0)
        weighted = pixels.gather(numbers, 1, batch_dims=1) * weight.unsqueeze(3)
        return weighted.where(is_inside.unsqueeze(3), 0)

    right, down = x - left, y - top
    upper = corner(left, top, (1 - right) * (1 - down)) + corner(left + 1, top, right * (1 - down))
    lower = corner(left, top + 1, (1 - right) * down) + corner(left + 1, top + 1, right * down)
    return upper + lower
