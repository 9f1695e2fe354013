"""Non-maximum suppression."""

from __future__ import annotations

import math

from ranvier import ops
from ranvier.formats.onnx import sizes
from ranvier.formats.onnx.operator import OnnxOperator, lowers
from ranvier.formats.recipes import indexing
from ranvier.formats.recipes.control import scan
from ranvier.graph import dims
from ranvier.graph.builder import Builder
from ranvier.graph.types import i64
from ranvier.ops.tensor import Tensor


@lowers("NonMaxSuppression", ranks=[3, 3])
def suppress(op: OnnxOperator) -> Tensor:
    boxes, scores = op[0], op[1]
    batch, _, count = scores.type.expect_rank(3)
    first, second = boxes.slice(2, 0, 2), boxes.slice(2, 2, 2)
    if op.flag("center_point_box"):
        low, high = first - second / 2, first + second / 2
    else:
        low, high = first.binary("min", second), first.binary("max", second)
    wanted = op.optional(2) or op.constant(0)
    limit = dims.minimum(sizes.read_one(wanted.clamp(0), saturate=True), count)
    overlap = (op.optional(3) or scores.like(0)).reshape()
    if least := op.optional(4):
        scores = scores.where(scores.compare(">", least.reshape()), -math.inf)

    def one_image(builder: Builder, operands: list[Tensor]) -> list[Tensor]:
        return [operands[0].apply(ops.Suppress(limit), *operands[1:])]

    (kept,) = scan(one_image, batch, [], [low.concat([high], 2), scores], [overlap])
    places = indexing.nonzero(kept.compare(">=", 0))
    chosen = indexing.gather_nd(kept, places).cast(i64).unsqueeze(1)
    return places.slice(1, 0, 2).concat([chosen], 1)
