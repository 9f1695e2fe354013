"""A product, a softmax and a second product become one `Attention`.

Exporters differ in where they scale, how they mask, which way round they multiply, and how they
reshape and repeat heads. So no spelling is matched. Each index is followed through the reshapes
and transposes instead, and gets its role from the operands that turn out to have it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ranvier import ops
from ranvier.graph import dims
from ranvier.graph.dims import Atom, Dim, Expr
from ranvier.graph.ir import Node, Value
from ranvier.graph.op import Op
from ranvier.graph.types import f16, f32
from ranvier.ops.attending import attend
from ranvier.ops.attention import Operands
from ranvier.ops.tensor import Tensor
from ranvier.rewrites import factors
from ranvier.rewrites.axes import permuted
from ranvier.rewrites.engine import Rewriter, rewrite
from ranvier.rewrites.factors import Factor, Layout, arranged, leaves, new_axis
from ranvier.rewrites.matching import REACH, uniform, with_number

# Moving a scale that is further from 1 than this might make something overflow.
_LARGEST_SCALE = 2.0**16
_LARGEST_GROUP = 8
_MANY_KEYS = 64
_MOVES = ops.Reshape, ops.Transpose


class _Step(NamedTuple):
    """A node, and the position of the operand that the scores or the weights come in by."""

    node: Node[Op]
    position: int = 0


class _Laid(NamedTuple):
    value: Value
    layout: Layout


@dataclass
class _Findings:
    """What has been learnt on the way from the first product to the second."""

    layout: Layout
    known: dict[Atom, Dim]
    op: ops.Attention = field(default_factory=lambda: ops.Attention(1.0))
    keys: Sequence[Factor] = ()
    mask: _Laid | None = None
    biases: list[_Laid] = field(default_factory=list)


@rewrite(ops.MatMul)
def fuse_attention(graph: Rewriter, node: Node[ops.MatMul]) -> Tensor | None:
    for position, weights in enumerate(node.inputs):
        steps = _is_between_activations(node) and _steps_to_weights(graph, weights)
        if steps and (fused := _fuse(graph, [*steps, _Step(node, position)])):
            return fused
    return None


def _is_between_activations(product: Node[ops.MatMul]) -> bool:
    tensors = *product.inputs, product.output
    is_plain = product.op == ops.MatMul(may_flush=product.op.may_flush)
    return is_plain and all(
        x.dtype == f32 and x.type.size != 0 and not x.is_constant for x in tensors
    )


def _steps_to_weights(graph: Rewriter, value: Value) -> list[_Step] | None:
    """From the first product on, through nodes that nothing else reads."""
    later: list[_Step] = []
    while (move := graph.private(value, Op)) and isinstance(move.op, _MOVES) and len(later) < REACH:
        later, value = [_Step(move), *later], move.inputs[0]
    readings = 1
    if (select := graph.private(value, ops.Select)) and _zeroes_nan(graph, select):
        later, value, readings = [_Step(select, 2), *later], select.inputs[2], 3
    softmax = value.produced_by(ops.Softmax)
    if softmax is None or graph.users(value) != readings:
        return None
    earlier = _steps_to_scores(graph, softmax.inputs[0], REACH)
    return earlier and [*earlier, _Step(softmax), *later]


def _zeroes_nan(graph: Rewriter, select: Node[ops.Select]) -> bool:
    condition, zero, x = select.inputs
    test = graph.private(condition, ops.Compare)
    is_nan = test is not None and test.op.relation == "!=" and test.inputs == (x, x)
    return is_nan and uniform(zero) == 0 and x.shape == select.output.shape


def _steps_to_scores(graph: Rewriter, value: Value, reach: int) -> list[_Step] | None:
    if product := graph.private(value, ops.MatMul):
        return [_Step(product)] if _is_between_activations(product) else None
    node = graph.private(value, Op)
    if node is None or not reach or not isinstance(node.op, (ops.Elementwise, *_MOVES)):
        return None
    for position, operand in enumerate(node.inputs):
        if earlier := _steps_to_scores(graph, operand, reach - 1):
            return [*earlier, _Step(node, position)]
    return None


def _fuse(graph: Rewriter, steps: list[_Step]) -> Tensor | None:
    (first, _), *between, (second, position) = steps
    scores: Layout = [new_axis(extent) for extent in first.output.shape]
    # Scores and a mask may broadcast to some number of keys, but the values have just so many.
    keys_found, keys_had = second.inputs[0].shape[-1], second.inputs[1].shape[-2]
    keys_found, keys_had = (keys_had, keys_found) if position else (keys_found, keys_had)
    atom = keys_found.atom if isinstance(keys_found, Expr) else None
    found = _Findings(scores, {atom: keys_had} if atom and atom.function == "broadcast" else {})
    if not all(_follow(graph, step, found) for step in between):
        return None
    depth, width = new_axis(first.inputs[0].shape[-1]), new_axis(second.output.shape[-1 - position])
    *stack, left, right = scores
    sides = [
        _laid(first.inputs[0], [*stack, left, depth]),
        _laid(first.inputs[1], [*stack, depth, right]),
    ]
    keys = leaves(found.keys)
    if set(keys) != set(leaves(right)):
        sides, left, right = sides[::-1], right, left
    *stack, kept, summed = found.layout
    if position:
        kept, summed = summed, kept
    order = -1 if position else 1
    value = _laid(second.inputs[1 - position], [*stack, *[summed, width][::order]])
    result = _laid(second.output, [*stack, *[kept, width][::order]])
    (query, key), sums_keys = sides, set(leaves(right)) == set(keys) == set(leaves(summed))
    if not (query and key and value and result and sums_keys):
        return None
    # The rows may hold the heads of a group as well as the positions, which are the longer.
    rows = sorted(leaves(left), key=lambda f: dims.range_of(f.extent)[1])[-1:]
    # A few rows beside many keys are most likely such a group, and are quicker as heads anyway.
    is_long = dims.range_of(factors.extent_of(keys))[1] >= _MANY_KEYS
    if is_long and dims.range_of(factors.extent_of(rows))[1] <= _LARGEST_GROUP:
        rows = []

    (query, query_scale), (key, key_scale) = _source(graph, query, 1.0), _source(graph, key, 1.0)
    value, _ = _source(graph, value, None)
    batch, shared, group = _heads(scores, [*rows, *keys], leaves(*key.layout, *value.layout))
    if set(leaves(rows)) & set(leaves(*value.layout)):
        return None

    def whole(operand: _Laid, *axes: Sequence[Factor]) -> Tensor:
        x = arranged(graph.tensor(operand.value), operand.layout, axes)
        return x.broadcast_to(*map(factors.extent_of, axes))

    def extra(operand: _Laid) -> Tensor:
        return arranged(graph.tensor(operand.value), operand.layout, [batch, heads, rows, keys])

    heads = [*shared, *group]
    biases = [extra(bias) for bias in found.biases]
    bias = sum(biases[1:], biases[0]) if biases else None
    # The sum of a bias for each head and one for each query would be as large as the scores.
    if bias and all(bias.shape != part.shape for part in biases) and 1 not in bias.shape[1:]:
        return None
    given = Operands(
        whole(query, batch, heads, rows, depth).cast(f32),
        whole(key, batch, shared, keys, depth),
        whole(value, batch, shared, keys, width),
        mask=found.mask and extra(found.mask),
        bias=bias,
    )
    context = attend(replace(found.op, scale=found.op.scale * query_scale * key_scale), given)
    return arranged(context, [batch, rows, heads, width], result.layout)


def _laid(value: Value, layout: Layout) -> _Laid | None:
    own = factors.of_operand(value.shape, layout) if len(value.shape) <= len(layout) else None
    return None if own is None else _Laid(value, own)


def _heads(
    scores: Layout, others: Sequence[Factor], stored: Sequence[Factor]
) -> tuple[list[Factor], list[Factor], list[Factor]]:
    """The batch, the heads that keys and values are `stored` for, and those that share them."""
    rest = [factor for factor in leaves(*scores) if factor not in leaves(others)]
    outermost = leaves(scores[0]) if len(scores) > 2 else []
    # A stack of matrices may have the batch and the heads in one axis.
    batch = outermost if len(scores) > 3 else outermost[: len(outermost) > 1]
    rest = [factor for factor in rest if factor not in batch]
    group = [f for f in rest if f not in stored and isinstance(f.extent, int)]
    return batch, [factor for factor in rest if factor not in group], group


def _follow(graph: Rewriter, step: _Step, found: _Findings) -> bool:
    """Take the step into the findings, if the operator can do it at this point."""
    (node, position), op = step, found.op
    shape = tuple(dims.with_atoms(extent, found.known) for extent in node.output.shape)
    if isinstance(node.op, ops.Transpose):
        found.layout = permuted(found.layout, node.op.permutation)
        return True
    if isinstance(node.op, ops.Reshape):
        found.layout = factors.reshaped(found.layout, shape) or ()
        return bool(found.layout)
    if shape != tuple(map(factors.extent_of, found.layout)):
        return False
    is_masked = bool(found.mask or found.biases)
    match node.op:
        case ops.Softmax():
            found.keys = found.layout[-1]
        case ops.Select() if node.inputs[position].produced_by(ops.Softmax):
            found.op = replace(op, zeroes="undefined")
        case ops.Select() if (
            position and not is_masked and (fill := uniform(node.inputs[3 - position]))
        ):
            condition = graph.tensor(node.inputs[0])
            found.mask = _spread(condition if position == 1 else ~condition, found.layout)
            found.op = replace(op, fill=float(fill))
        case ops.Binary("add"):
            found.biases.append(_spread(graph.tensor(node.inputs[1 - position]), found.layout))
        case ops.Binary("sub") if position == 0:
            found.biases.append(_spread(-graph.tensor(node.inputs[1]), found.layout))
        case ops.Unary("tanh") if not is_masked and not op.cap:
            found.op = replace(op, cap=1.0)
        case ops.Binary() if not is_masked and (scaling := _scaling(node)) and scaling[1] > 0:
            found.op = replace(op, scale=op.scale * scaling[1], cap=op.cap * scaling[1])
        case _:
            return False
    return True


def _spread(x: Tensor, layout: Layout) -> _Laid:
    """An operand of the scores. An extent that may turn out to be 1 is broadcast."""
    layout = layout[len(layout) - x.rank :]
    axes = [[] if extent == 1 else axis for extent, axis in zip(x.shape, layout, strict=True)]
    return _Laid(x.broadcast_to(*map(factors.extent_of, axes)).value, axes)


def _scaling(node: Node[Op]) -> tuple[Value, float] | None:
    """`x` and `s`, if the node is `x * s` or a division to that effect."""
    if not isinstance(node.op, ops.Binary) or node.op.function not in ("mul", "div"):
        return None
    found = with_number(node.output, node.op.function)
    if found is None or not 1 / _LARGEST_SCALE <= abs(found[1]) <= _LARGEST_SCALE:
        return None
    return found[0], found[1] if node.op.function == "mul" else 1 / found[1]


def _source(graph: Rewriter, operand: _Laid, scale: float | None) -> tuple[_Laid, float]:
    """The operand before it was moved, repeated, widened and, given a `scale`, scaled."""
    for _ in range(REACH):
        if (node := operand.value.producer) is None:
            break
        is_own = graph.users(operand.value) == 1 and operand.value.dtype == f32
        if scale is not None and is_own and (scaling := _scaling(node)):
            operand, scale = operand._replace(value=scaling[0]), scale * scaling[1]
        elif node.op == ops.Cast(f32) and node.inputs[0].dtype == f16:
            operand = operand._replace(value=node.inputs[0])
        elif node.inputs and (layout := factors.before(node, operand.layout)) is not None:
            operand = _Laid(node.inputs[0], layout)
        else:
            break
    return operand, scale or 1.0
