"""If and Scan. A subgraph reads outer tensors by name; the core's takes them as operands."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from ranvier import ops
from ranvier.formats.onnx import sizes
from ranvier.formats.onnx.document import Body
from ranvier.formats.onnx.operator import Item, OnnxOperator, lowers
from ranvier.formats.recipes import control, ranks
from ranvier.graph.builder import Builder
from ranvier.graph.errors import ModelError, UnsupportedError
from ranvier.graph.types import u64
from ranvier.ops.tensor import Tensor

# Any large odd number keeps the random streams of nested loops apart.
_EPOCH_MULTIPLIER = 0x9E3779B97F4A7C15
_MAKERS_OF_CONTAINERS = frozenset([
    "Optional", "SequenceConstruct", "SequenceEmpty", "SequenceErase", "SequenceInsert",
    "SequenceMap", "SplitToSequence",
])  # fmt: skip


class Closure:
    """The outer tensors that an operator's subgraphs read."""

    def __init__(self, op: OnnxOperator, *attributes: str) -> None:
        self.op = op
        names = (name for each in attributes for name in op.attribute(each, Body).captures)
        self.items = {name: op.scope.find(name) for name in names}
        self.tensors: list[Tensor] = []
        for item in [*self.items.values(), op.scope.epoch]:
            self.tensors += (
                item if isinstance(item, tuple) else only_tensors([item] if item else [])
            )

    def run(
        self,
        attribute: str,
        builder: Builder,
        operands: Sequence[Tensor],
        inputs: Sequence[Item] = (),
        step: Tensor | None = None,
    ) -> list[Item]:
        """A subgraph's outputs. `operands` end with what stands for `self.tensors` there."""
        inner = iter(operands[len(operands) - len(self.tensors) :])
        names = dict(self.items)
        for name, item in names.items():
            if item is not None:
                names[name] = _take(inner, len(item)) if isinstance(item, tuple) else next(inner)
        epoch = next(inner, None)
        if epoch and step:
            epoch = (epoch + 1) * _EPOCH_MULTIPLIER + step.cast(u64)
        owner = self.op.builder.facts.origin
        place = f"the {attribute} of operator {owner.position}"
        place += f" of {owner.subgraph}" if owner.subgraph else ""
        # What is inlined belongs to the operator itself, so that reports can account for it.
        subgraph = None if builder is self.op.builder else place
        scope = self.op.scope.nested(builder, names, epoch=epoch)
        body = self.op.attribute(attribute, Body)
        scope.run(body, inputs, subgraph)
        return [scope.find(name) for name in body.outputs]


def _take(tensors: Iterator[Tensor], count: int) -> tuple[Tensor, ...]:
    return tuple(itertools.islice(tensors, count))


def only_ranked(items: Sequence[Item]) -> list[ranks.Ranked]:
    found = [item for item in items if isinstance(item, ranks.Ranked)]
    if len(found) != len(items):
        raise UnsupportedError(
            "a sequence or an empty optional passes through control flow that depends on data",
            remedy="export the model with plain tensors there",
        )
    return found


def only_tensors(items: Sequence[Item]) -> list[Tensor]:
    return [ranks.one_rank(item, "a result of a loop's body") for item in only_ranked(items)]


@lowers("If")
def branch(op: OnnxOperator) -> list[Item]:
    closure, condition = Closure(op, "then_branch", "else_branch"), op[0].reshape()
    if _is_guessed_not_to_squeeze(op):
        condition = op.constant(False)
    elif is_model_input(op[0]) and _gives_more_than_tensors(op.attribute("then_branch", Body)):
        condition = op.constant(op.static(0, "the condition")).reshape()
    if condition.constant is not None:
        taken = "then_branch" if condition.constant else "else_branch"
        return closure.run(taken, op.builder, closure.tensors)

    def block(attribute: str) -> ranks.RankedBlock:
        return lambda builder, operands: only_ranked(closure.run(attribute, builder, operands))

    blocks = block("then_branch"), block("else_branch")
    return list(ranks.branch(condition, *blocks, closure.tensors))


def is_model_input(x: Tensor) -> bool:
    """Then the model can be compiled for each of its values."""
    return x.builder.sources(x.value) == [x.value]


def _gives_more_than_tensors(body: Body) -> bool:
    makers = (each.type for each in body.operators if set(each.outputs) & set(body.outputs))
    return not _MAKERS_OF_CONTAINERS.isdisjoint(makers)


def _is_guessed_not_to_squeeze(op: OnnxOperator) -> bool:
    """PyTorch's `squeeze(dim)` asks whether an extent is 1, and has results of two ranks."""
    node = op[0].value.produced_by(ops.Compare)
    squeezes = any(each.name == "Squeeze" for each in op.attribute("then_branch", Body).operators)
    if node is None or node.op.relation != "==" or not squeezes:
        return False
    match [sizes.known(Tensor(op.builder, value)) for value in node.inputs]:
        case [[extent], [1]]:
            return ranks.guess_is_not_one(op.builder, extent)
    return False


@lowers("Scan")
def scan(op: OnnxOperator) -> list[Tensor]:
    closure = Closure(op, "body")
    if op.opset >= 9:
        return _scan(op, closure, list(op), closure.tensors)
    if op.optional(0):
        raise UnsupportedError(
            "Scan with sequence lengths is not supported", remedy="export at opset 9 or later"
        )
    # Opset 8 scans each item of a batch.
    batched = only_tensors(op.operands[1:] or [op[1]])

    def one_item(builder: Builder, operands: list[Tensor]) -> list[Tensor]:
        return _scan(op, closure, operands[: len(batched)], operands[len(batched) :])

    return control.scan(one_item, batched[0].type.expect_axis(0), [], batched, closure.tensors)


def _one_each(op: OnnxOperator, name: str, count: int) -> list[int]:
    values = op.several(name, int, [0] * count)
    if len(values) != count:
        raise ModelError(f"the attribute {name!r} must have {count} items, not {len(values)}")
    return values


def _scan(
    op: OnnxOperator, closure: Closure, inputs: list[Tensor], fixed: list[Tensor]
) -> list[Tensor]:
    count = op.integer("num_scan_inputs")
    if not 0 < count <= len(inputs):
        raise ModelError(f"it cannot scan {count} of its {len(inputs)} inputs")
    carried = inputs[: len(inputs) - count]
    axes = _one_each(op, "scan_input_axes", count)
    directions = "scan_input_directions" if op.opset >= 9 else "directions"
    flips = _one_each(op, directions, count)
    sliced = [
        (x.flip(axis) if flip else x).move_axis(axis, 0)
        for x, axis, flip in zip(inputs[len(carried) :], axes, flips, strict=True)
    ]

    def body(builder: Builder, operands: list[Tensor]) -> list[Tensor]:
        own, number = operands[: len(inputs)], operands[len(inputs)]
        return only_tensors(closure.run("body", builder, operands, own, number))

    steps = sliced[0].shape[0]
    results = control.scan(body, steps, carried, [*sliced, sliced[0].iota(steps)], fixed)
    stacks = results[len(carried) :]
    axes = _one_each(op, "scan_output_axes", len(stacks))
    flips = _one_each(op, "scan_output_directions", len(stacks))
    return results[: len(carried)] + [
        (x.flip(0) if flip else x).move_axis(0, axis)
        for x, axis, flip in zip(stacks, axes, flips, strict=True)
    ]
