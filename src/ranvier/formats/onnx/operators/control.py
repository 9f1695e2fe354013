"""If and Scan. A subgraph reads outer tensors by name; the core's takes them as operands."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence

from ranvier import ops
from ranvier.formats.onnx import sizes
from ranvier.formats.onnx.call import Call, Item, lowers
from ranvier.formats.onnx.document import Body
from ranvier.formats.recipes import control
from ranvier.graph.builder import Builder
from ranvier.graph.errors import ShapeError, UnsupportedError
from ranvier.graph.types import u64
from ranvier.ops.tensor import Tensor

# Any large odd number keeps the random streams of nested loops apart.
_EPOCH_MULTIPLIER = 0x9E3779B97F4A7C15


class Closure:
    """The outer tensors that an operator's subgraphs read."""

    def __init__(self, call: Call, *attributes: str) -> None:
        self.call = call
        names = (name for each in attributes for name in call.attribute(each, Body).captures)
        self.items = {name: call.scope.find(name) for name in names}
        self.tensors: list[Tensor] = []
        for item in [*self.items.values(), call.scope.epoch]:
            self.tensors += [item] if isinstance(item, Tensor) else item or ()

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
                names[name] = next(inner) if isinstance(item, Tensor) else _take(inner, len(item))
        epoch = next(inner, None)
        if epoch and step:
            epoch = (epoch + 1) * _EPOCH_MULTIPLIER + step.cast(u64)
        owner = self.call.builder.facts.origin
        place = f"the {attribute} of operator {owner.position}"
        place += f" of {owner.subgraph}" if owner.subgraph else ""
        # What is inlined belongs to the operator itself, so that reports can account for it.
        subgraph = None if builder is self.call.builder else place
        scope = self.call.scope.nested(builder, names, epoch=epoch)
        body = self.call.attribute(attribute, Body)
        scope.run(body, inputs, subgraph)
        return [scope.find(name) for name in body.outputs]


def _take(tensors: Iterator[Tensor], count: int) -> tuple[Tensor, ...]:
    return tuple(itertools.islice(tensors, count))


def only_tensors(items: Sequence[Item]) -> list[Tensor]:
    tensors = [item for item in items if isinstance(item, Tensor)]
    if len(tensors) != len(items):
        raise UnsupportedError(
            "a sequence or an empty optional passes through control flow that depends on data",
            remedy="export the model with plain tensors there",
        )
    return tensors


@lowers("If")
def branch(call: Call) -> list[Item]:
    closure, condition = Closure(call, "then_branch", "else_branch"), call[0].reshape()
    if _asks_for_an_extent_of_one(call[0]):
        condition = call.constant(False)
    if condition.constant is not None:
        taken = "then_branch" if condition.constant else "else_branch"
        return closure.run(taken, call.builder, closure.tensors)

    def block(attribute: str) -> control.Block:
        return lambda builder, operands: only_tensors(closure.run(attribute, builder, operands))

    blocks = block("then_branch"), block("else_branch")
    try:
        return list(control.branch(condition, *blocks, closure.tensors))
    except ShapeError:
        # The branch that does not fit these shapes may be the one that never runs with them.
        with contextlib.suppress(UnsupportedError):
            call.builder.static(condition.value)
        raise


def _asks_for_an_extent_of_one(condition: Tensor) -> bool:
    """PyTorch's `squeeze` branches on that, with results of two ranks. It is assumed not to be."""
    node = condition.value.produced_by(ops.Compare)
    if node is None or node.op.relation != "==":
        return False
    match [sizes.known(Tensor(condition.builder, value)) for value in node.inputs]:
        case [[extent], [1]]:
            return sizes.assume(condition.builder, extent >= 2)
    return False


@lowers("Scan")
def scan(call: Call) -> list[Tensor]:
    closure = Closure(call, "body")
    if call.opset >= 9:
        return _scan(call, closure, list(call), closure.tensors)
    if call.optional(0):
        raise UnsupportedError(
            "Scan with sequence lengths is not supported", remedy="export at opset 9 or later"
        )
    # Opset 8 scans each item of a batch.
    batched = only_tensors(call.operands[1:])

    def one_item(builder: Builder, operands: list[Tensor]) -> list[Tensor]:
        return _scan(call, closure, operands[: len(batched)], operands[len(batched) :])

    return control.scan(one_item, batched[0].shape[0], [], batched, closure.tensors)


def _scan(call: Call, closure: Closure, inputs: list[Tensor], fixed: list[Tensor]) -> list[Tensor]:
    count = call.integer("num_scan_inputs")
    carried = inputs[: len(inputs) - count]
    axes = call.several("scan_input_axes", int, [0] * count)
    directions = "scan_input_directions" if call.opset >= 9 else "directions"
    flips = call.several(directions, int, [0] * count)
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
    axes = call.several("scan_output_axes", int, [0] * len(stacks))
    flips = call.several("scan_output_directions", int, [0] * len(stacks))
    return results[: len(carried)] + [
        (x.flip(0) if flip else x).move_axis(0, axis)
        for x, axis, flip in zip(stacks, axes, flips, strict=True)
    ]
