"""If, Loop and Scan. A subgraph reads outer tensors by name; the core's takes them as operands."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ranvier import ops
from ranvier.formats.lowering import control
from ranvier.formats.onnx import sizes
from ranvier.formats.onnx.call import Call, Item, lowers
from ranvier.formats.onnx.document import Body
from ranvier.graph import dims
from ranvier.graph.builder import Builder
from ranvier.graph.dims import Dim, Shape
from ranvier.graph.errors import LimitError, ShapeError, UnsupportedError
from ranvier.graph.limits import MAX_SEQUENCE
from ranvier.graph.types import TensorType, i64, u64
from ranvier.ops.tensor import Tensor

# Any large odd number keeps the random streams of nested loops apart.
_EPOCH_MULTIPLIER = 0x9E3779B97F4A7C15


class _Closure:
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
        return scope.run(self.call.attribute(attribute, Body), inputs, subgraph)


def _take(tensors: Iterator[Tensor], count: int) -> tuple[Tensor, ...]:
    return tuple(itertools.islice(tensors, count))


def _tensors(items: Sequence[Item]) -> list[Tensor]:
    tensors = [item for item in items if isinstance(item, Tensor)]
    if len(tensors) != len(items):
        raise UnsupportedError(
            "a sequence or an empty optional passes through control flow that depends on data",
            remedy="export the model with plain tensors there",
        )
    return tensors


@lowers("If")
def branch(call: Call) -> list[Item]:
    closure, condition = _Closure(call, "then_branch", "else_branch"), call[0].reshape()
    if _asks_for_an_extent_of_one(call[0]):
        condition = call.constant(False)
    if condition.constant is not None:
        taken = "then_branch" if condition.constant else "else_branch"
        return closure.run(taken, call.builder, closure.tensors)

    def block(attribute: str) -> control.Block:
        return lambda builder, operands: _tensors(closure.run(attribute, builder, operands))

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


@lowers("Loop")
def loop(call: Call) -> Sequence[Item]:
    limit, going = call.optional(0), call.optional(1) or call.constant(True)
    state = _Loop(call, _Closure(call, "body"), limit.reshape() if limit else None, going.reshape())
    if not all(isinstance(item, Tensor) for item in call.operands[2:]):
        return state.unrolled()
    carried = _tensors(call.operands[2:])
    if len(call.attribute("body", Body).outputs) == 1 + len(carried):
        return state.repeated(carried, [])
    flag, after, items = state.probe(carried)
    steady = [x.type for x in after] == [x.type for x in carried]
    steady &= all(dim in state.known(item.shape) for item in items for dim in item.shape)
    if state.limit and steady and _is_true(going) and _is_true(flag):
        return state.counted(carried, sizes.read_one(state.limit.clamp(0)))
    return state.repeated(carried, [item.type for item in items])


def _is_true(flag: Item) -> bool:
    return isinstance(flag, Tensor) and flag.constant is not None and bool(flag.constant.all())


@dataclass
class _Loop:
    """The three ways to lower a Loop: as a Scan, as a While, or unrolled."""

    call: Call
    closure: _Closure
    limit: Tensor | None
    going: Tensor
    item_shapes: list[Shape] = field(default_factory=list)

    def known(self, shape: Shape) -> list[Dim]:
        """Those of the extents that are known outside the loop."""
        outer = [*self.closure.tensors, *(x for x in self.call.operands if isinstance(x, Tensor))]
        symbols = dims.symbols_of(dim for x in outer for dim in (*x.value.shape, *x.shape))
        return [dim for dim in shape if dims.symbols_of([dim]) <= symbols]

    def step(
        self, number: Tensor, carried: Sequence[Tensor], operands: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """One pass: whether to go on, the carried tensors, and the items to stack."""
        inputs = [number, number.like(True, self.going.dtype), *carried]
        flag, *results = _tensors(
            self.closure.run("body", number.builder, operands, inputs, number)
        )
        return flag.reshape(), results[: len(carried)], results[len(carried) :]

    def probe(self, carried: Sequence[Tensor]) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """A pass in a graph that is thrown away, to learn its types."""
        trial = self.call.builder.child()
        types = [TensorType(i64, ()), *(x.type for x in carried)]
        number, *inner = (Tensor(trial, trial.input(type)) for type in types)
        captured = [Tensor(trial, trial.capture(x.value)) for x in self.closure.tensors]
        return self.step(number, inner, captured)

    def counted(self, carried: list[Tensor], steps: Dim) -> list[Tensor]:
        def body(builder: Builder, operands: list[Tensor]) -> list[Tensor]:
            _, after, items = self.step(operands[len(carried)], operands[: len(carried)], operands)
            return after + items

        numbers = self.going.iota(steps, i64)
        return control.scan(body, steps, carried, [numbers], self.closure.tensors)

    def repeated(self, carried: list[Tensor], items: list[TensorType]) -> list[Tensor]:
        """Each stack is kept flat, beside the shape of its items, which only the body may know."""
        call, count = self.call, len(carried)

        def condition(builder: Builder, operands: list[Tensor]) -> list[Tensor]:
            number, limit, going = operands[:3]
            return [going & number.compare("<", limit) if self.limit else going]

        def body(builder: Builder, operands: list[Tensor]) -> list[Tensor]:
            number, limit, _, *rest = operands
            going, after, made = self.step(number, rest[:count], operands)
            self.item_shapes = [item.shape for item in made]
            piles = zip(rest[count:], made, strict=False)
            after += (pile.concat([item.reshape(item.type.size)], 0) for pile, item in piles)
            after += (sizes.tensor(builder, shape) for shape in self.item_shapes)
            return [number + 1, limit, going, *after, *rest[len(after) :]]

        zero = call.constant(0, i64)
        operands = [zero, self.limit or zero, self.going, *carried]
        operands += (call.constant([], item.dtype) for item in items)
        operands += (call.constant([0] * item.rank, i64) for item in items)
        steps, _, _, *rest = control.loop(condition, body, operands + self.closure.tensors)
        results, piles, shapes = rest[:count], rest[count:], rest[count + len(items) :]
        for i, inner in enumerate(self.item_shapes or [item.shape for item in items]):
            known = self.known(inner)
            read = inner if len(known) == len(inner) else sizes.read(shapes[i], 0)
            extents = (a if a in known else b for a, b in zip(inner, read, strict=True))
            results.append(piles[i].reshape(sizes.read_one(steps), *extents))
        return results

    def unrolled(self) -> list[Item]:
        """For a loop that carries a sequence, whose length must be known at every step."""
        call, carried = self.call, list(self.call.operands[2:])
        limit = call.static(0, "a trip count").item() if self.limit else MAX_SEQUENCE + 1
        going, rows = self.going, []
        for index in range(limit):
            if not call.builder.static(
                going.value, "the condition of a loop over a sequence"
            ).all():
                break
            if index == MAX_SEQUENCE:
                raise LimitError(f"a loop over a sequence has more than {MAX_SEQUENCE:,} steps")
            number = call.constant(index, i64)
            inputs = [number, going, *carried]
            flag, *results = self.closure.run(
                "body", call.builder, self.closure.tensors, inputs, number
            )
            (going,), carried = _tensors([flag]), results[: len(carried)]
            rows.append([item.unsqueeze(0) for item in _tensors(results[len(carried) :])])
        return [*carried, *(first.concat(rest, 0) for first, *rest in zip(*rows, strict=True))]


@lowers("Scan")
def scan(call: Call) -> list[Tensor]:
    closure = _Closure(call, "body")
    if call.opset >= 9:
        return _scan(call, closure, list(call), closure.tensors)
    if call.optional(0):
        raise UnsupportedError(
            "Scan with sequence lengths is not supported", remedy="export at opset 9 or later"
        )
    # Opset 8 scans each item of a batch.
    batched = _tensors(call.operands[1:])

    def one_item(builder: Builder, operands: list[Tensor]) -> list[Tensor]:
        return _scan(call, closure, operands[: len(batched)], operands[len(batched) :])

    return control.scan(one_item, batched[0].shape[0], [], batched, closure.tensors)


def _scan(call: Call, closure: _Closure, inputs: list[Tensor], fixed: list[Tensor]) -> list[Tensor]:
    count = call.integer("num_scan_inputs")
    carried = inputs[: len(inputs) - count]
    axes = call.several("scan_input_axes", int, [0] * count)
    flips = call.several(
        "scan_input_directions" if call.opset >= 9 else "directions", int, [0] * count
    )
    sliced = [
        (x.flip(axis) if flip else x).move_axis(axis, 0)
        for x, axis, flip in zip(inputs[len(carried) :], axes, flips, strict=True)
    ]

    def body(builder: Builder, operands: list[Tensor]) -> list[Tensor]:
        own, number = operands[: len(inputs)], operands[len(inputs)]
        return _tensors(closure.run("body", builder, operands, own, number))

    steps = sliced[0].shape[0]
    results = control.scan(body, steps, carried, [*sliced, sliced[0].iota(steps)], fixed)
    stacks = results[len(carried) :]
    axes = call.several("scan_output_axes", int, [0] * len(stacks))
    flips = call.several("scan_output_directions", int, [0] * len(stacks))
    return results[: len(carried)] + [
        (x.flip(0) if flip else x).move_axis(0, axis)
        for x, axis, flip in zip(stacks, axes, flips, strict=True)
    ]
