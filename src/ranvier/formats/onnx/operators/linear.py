"""Matrix products, Einstein sums and determinants."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from ranvier import ops
from ranvier.formats.onnx.blocked import packed_product
from ranvier.formats.onnx.operator import OnnxOperator, at_least, lowers
from ranvier.formats.onnx.scaled import centred, factors, rescaled
from ranvier.formats.recipes.control import scan
from ranvier.formats.recipes.elementary import widened
from ranvier.formats.recipes.indexing import positions
from ranvier.graph import dims
from ranvier.graph.builder import Builder
from ranvier.graph.errors import ModelError, ShapeError
from ranvier.graph.types import Array, f64, i32, is_integer
from ranvier.ops.tensor import Tensor

# An axis of an Einstein sum: a letter, or a place counted from the end of the ellipsis.
Label = str | int


def multiply(a: Tensor, b: Tensor, product: ops.MatMul | None = None) -> Tensor:
    """`numpy.matmul`, as wide sums."""
    product = product or ops.MatMul(wide=a.dtype.kind in "iu" and a.dtype.itemsize == 8)
    sums = (a.unsqueeze(0) if a.rank == 1 else a).apply(
        product, b.unsqueeze(1) if b.rank == 1 else b
    )
    return sums.squeeze(*([-2] if a.rank == 1 else []), *([-1] if b.rank == 1 else []))


def multiply_integers(
    a: Tensor, b: Tensor, a_zero: Tensor | Array | None, b_zero: Tensor | Array | None
) -> Tensor:
    """The int32 product of 8-bit matrices less their zero points, which broadcast against them."""
    if b.rank == 1:
        return multiply_integers(a, b.unsqueeze(1), a_zero, b_zero).squeeze(-1)
    if a.rank == 1:
        return multiply_integers(a.unsqueeze(0), b, a_zero, b_zero).squeeze(-2)
    b, weight_zero = centred(b, b_zero)
    if isinstance(a_zero, Tensor) and not a_zero.is_constant and b.is_constant:
        # Taking the zero point out of the sums keeps the operands at 8 bits.
        sums = multiply(a, b, ops.MatMul(weight_zero_point=weight_zero))
        totals = (b.cast(i32) - weight_zero).reduce("add", [-2], keep=b.rank > 2)
        return sums - a_zero.cast(i32) * totals
    a, input_zero = centred(a, a_zero)
    return multiply(a, b, ops.MatMul(input_zero_point=input_zero, weight_zero_point=weight_zero))


@lowers("MatMul", ranks=[at_least(1), at_least(1)])
def matrix_product(op: OnnxOperator) -> Tensor:
    if op[1].rank >= 2 and (pair := factors(op, -1, op[1].shape[-2])):
        a, b = pair
        sums = multiply_integers(a.integers, b.integers, a.zero_point, b.zero_point)
        return rescaled(op, sums, a.scale.reshape(()) * b.scale, None, -1, op[1].shape[-2])
    return (packed_product(op, op[0], 0) or multiply(op[0], op[1])).cast(op[0].dtype)


@lowers("Gemm", ranks=[at_least(1), 2])
def general_product(op: OnnxOperator) -> Tensor:
    def oriented(matrix: Tensor, flag: str) -> Tensor:
        return matrix.move_axis(-1, -2) if op.flag(flag) and matrix.rank > 1 else matrix

    op[1].type.expect_rank(2)
    alpha, beta, bias = op.real("alpha", 1), op.real("beta", 1), op.optional(2)
    columns = 0 if op.flag("transB") else 1
    if beta == 1 and (pair := factors(op, columns, op[1].shape[1 - columns])):
        a, b = pair
        left, right = oriented(a.integers, "transA"), oriented(b.integers, "transB")
        sums = multiply_integers(left, right, a.zero_point, b.zero_point.ravel())
        scale = (alpha * a.scale.reshape(1)).reshape(()) * b.scale
        return rescaled(op, sums, scale, bias, -1, right.shape[0])
    left = oriented(op[0], "transA")
    result = packed_product(op, left, 1 - columns) or multiply(left, oriented(op[1], "transB"))
    if is_integer(result.dtype) and not (alpha.is_integer() and beta.is_integer()):
        result = result.cast(f64)
    result = result if alpha == 1 else result * alpha
    if bias is not None and beta != 0:
        bias = bias.cast(result.dtype)
        result = result + (bias if beta == 1 else bias * beta)
    return result.cast(op[0].dtype)


@lowers("Einsum")
def einstein_sum(op: OnnxOperator) -> Tensor:
    terms, wanted = _parse(op.attribute("equation", str), [x.rank for x in op])
    operands = [_diagonal(widened(x), term) for x, term in zip(op, terms, strict=True)]
    result, labels = operands[0]
    last_uses = {label: i for i, (_, term) in enumerate(operands) for label in term}
    for i, (operand, term) in enumerate(operands[1:], 1):
        needed = {*wanted, *(label for label, last in last_uses.items() if last > i)}
        left = _sum_out(result, labels, {*needed, *term})
        right = _sum_out(operand, term, {*needed, *labels})
        result, labels = _contract(*left, *right, needed)
    result, labels = _sum_out(result, labels, set(wanted))
    return result.transpose(*map(labels.index, wanted)).cast(op[0].dtype)


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[list[Label]], list[Label]]:
    """The labels of each operand's axes, and of the result's."""

    def labels(term: str, rank: int) -> list[Label]:
        before, ellipsis, after = term.partition("...")
        spare = rank - len(before) - len(after)
        if not re.fullmatch("[A-Za-z]*", before + after) or spare < 0 or (spare and not ellipsis):
            raise ModelError(f"{term!r} in {equation!r} does not describe {rank} axes")
        return [*before, *range(-spare, 0), *after]

    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if inputs.count(",") + 1 != len(ranks):
        raise ModelError(f"{equation!r} does not describe {len(ranks)} operands")
    terms = [labels(term, rank) for term, rank in zip(inputs.split(","), ranks, strict=True)]
    counts = Counter(label for term in terms for label in term)
    if not arrow:
        output = "..." + "".join(sorted(c for c in counts if isinstance(c, str) and counts[c] == 1))
    unnamed = sum(isinstance(label, int) for label in counts) if "..." in output else 0
    wanted = labels(output, len(output.replace("...", "")) + unnamed)
    if len(set(wanted)) < len(wanted) or not counts.keys() >= set(wanted):
        raise ModelError(f"the result of {equation!r} must have distinct labels from its operands")
    return terms, wanted


def _diagonal(x: Tensor, labels: list[Label]) -> tuple[Tensor, list[Label]]:
    """The tensor with each label on one axis only."""
    for axis in reversed(range(len(labels))):
        if (first := labels.index(labels[axis])) != axis:
            x.builder.facts.equal(x.shape[first], x.shape[axis], because="a label is repeated")
            kept = x.where(positions(x, first).compare("==", positions(x, axis)), 0)
            x, labels = kept.reduce("add", [axis], keep=False), labels[:axis] + labels[axis + 1 :]
    return x, labels


def _sum_out(x: Tensor, labels: list[Label], kept: set[Label]) -> tuple[Tensor, list[Label]]:
    axes = [axis for axis, label in enumerate(labels) if label not in kept]
    return x.reduce("add", axes, keep=False), [label for label in labels if label in kept]


def _contract(
    a: Tensor, left: list[Label], b: Tensor, right: list[Label], needed: set[Label]
) -> tuple[Tensor, list[Label]]:
    batch = [label for label in left if label in right and label in needed]
    summed = [label for label in left if label in right and label not in needed]
    rows = [label for label in left if label not in right]
    columns = [label for label in right if label not in left]
    a = a.transpose(*map(left.index, batch + rows + summed))
    b = b.transpose(*map(right.index, batch + summed + columns))
    shared, a_end, b_end = len(batch), len(batch) + len(rows), len(batch) + len(summed)
    depth = a.builder.facts.broadcast(a.shape[a_end:], b.shape[shared:b_end])
    height, width = a.shape[shared:a_end], b.shape[b_end:]
    a = a.broadcast_to(*a.shape[:a_end], *depth)
    b = b.broadcast_to(*b.shape[:shared], *depth, *width)
    product = multiply(
        a.reshape(*a.shape[:shared], dims.product(height), dims.product(depth)),
        b.reshape(*b.shape[:shared], dims.product(depth), dims.product(width)),
    ).cast(a.dtype)
    return product.reshape(*product.shape[:shared], *height, *width), batch + rows + columns


@lowers("Det")
def determinant(op: OnnxOperator) -> Tensor:
    x = widened(op[0])
    if x.rank < 2:
        raise ShapeError(f"{x.type} has no determinant")
    size = op.builder.facts.equal(*x.shape[-2:], because="the matrices must be square")
    matrices = x.reshape(dims.product(x.shape[:-2]), size, size)
    ones = x.like(1).broadcast_to(matrices.shape[0], 1)
    _, result = scan(_eliminate, size, [matrices, ones], [x.iota(size)])
    return result.reshape(*x.shape[:-2]).cast(op[0].dtype)


def _eliminate(builder: Builder, operands: list[Tensor]) -> list[Tensor]:
    """One step of Gaussian elimination with partial pivoting."""
    matrices, product, step = operands
    rows = step.iota(matrices.shape[1])
    sizes = matrices.gather(step, 2).unary("abs").where(rows.compare(">=", step), -1)
    best = sizes.apply(ops.ArgReduce("max", 1))
    order = best.where(rows.compare("==", step), step.where(rows.compare("==", best), rows))
    matrices = matrices.gather(order, 1, 1)
    column = matrices.gather(step, 2)
    pivot = column.gather(step, 1).unsqueeze(1)
    ratios = (column / pivot).where(rows.compare(">", step) & pivot.compare("!=", 0), 0)
    reduced = matrices - ratios.unsqueeze(2) * matrices.gather(step, 1).unsqueeze(1)
    return [reduced, product * pivot.where(best.compare("==", step), -pivot)]
