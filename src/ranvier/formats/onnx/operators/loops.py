"""Loop, in three ways: as a Scan if it only counts, as a While, or unrolled."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from ranvier.formats.onnx import sizes
from ranvier.formats.onnx.document import Body
from ranvier.formats.onnx.operator import Item, OnnxOperator, lowers
from ranvier.formats.onnx.operators.control import Closure, only_tensors
from ranvier.formats.onnx.reader import element_type
from ranvier.formats.recipes import control
from ranvier.formats.recipes.movement import stack
from ranvier.graph import dims
from ranvier.graph.builder import Builder
from ranvier.graph.deferred import array_of
from ranvier.graph.dims import Dim, Shape
from ranvier.graph.errors import Error, LimitError, ModelError
from ranvier.graph.limits import MAX_OPERATORS, MAX_SEQUENCE
from ranvier.graph.types import TensorType, f32, i64
from ranvier.ops.tensor import Tensor


@lowers("Loop")
def loop(op: OnnxOperator) -> Sequence[Item]:
    state = _Loop(op)
    if not all(isinstance(item, Tensor) for item in op.operands[2:]):
        return state.unrolled()
    carried = only_tensors(op.operands[2:])
    if len(state.body.outputs) == 1 + len(carried):
        return state.repeated(carried, [])
    # Trying again for each pass through an outer loop would take time exponential in the nesting.
    kinds = tuple((x.dtype, x.rank) for x in carried + state.closure.tensors)
    site, stacked = (state.body, op.builder.facts.origin, kinds), op.scope.stacked
    if site not in stacked:
        try:
            return state.counted(carried)
        except _NotCounted as found:
            stacked[site] = found.items
        except Error as error:
            if not control.can_wait(error):
                raise
            stacked[site] = state.declared_items()
    return state.repeated(carried, stacked[site])


class _NotCounted(Exception):
    """The loop may stop early, or changes shapes. These are the types of the items it stacks."""

    def __init__(self, items: list[TensorType]) -> None:
        self.items = items


def _is_true(flag: Tensor) -> bool:
    return flag.constant is not None and bool(flag.constant.all())


def _never_stops_early(body: Body, outer: Mapping[str, Item]) -> bool:
    """Whether the body returns the condition that it was given, or a constant that is true."""
    name = body.outputs[0]
    for position in reversed(body.schedule):
        operator = body.operators[position]
        if name not in operator.outputs:
            continue
        if operator.name not in ("Identity", "Cast"):
            return operator.name == "Constant" and bool(
                np.all(array_of(operator.attributes.get("value", 0)))
            )
        name = operator.inputs[0]
    if name in body.constants:
        return bool(array_of(body.constants[name]).all())
    flag = outer.get(name)
    return name == body.inputs[1] or (isinstance(flag, Tensor) and _is_true(flag))


class _Loop:
    def __init__(self, op: OnnxOperator) -> None:
        self.op, self.closure = op, Closure(op, "body")
        self.body = op.attribute("body", Body)
        self.limit = op[0].reshape() if op.optional(0) else None
        self.going = op[1].reshape() if op.optional(1) else op.constant(True)
        if len(self.body.outputs) < max(op.operand_count - 1, 1):
            raise ModelError("a loop's body must give its condition and all that it carries")
        if len(self.body.inputs) != max(op.operand_count, 2):
            raise ModelError("a loop's body must take its count, its condition and all it carries")

    def declared_items(self) -> list[TensorType]:
        """The types of what is stacked, for a body that may never run."""
        declared = self.body.declared[len(self.body.inputs) - 1 :]
        return [TensorType(element_type(code) if code else f32, shape) for code, shape in declared]

    def known(self, shape: Shape) -> list[Dim]:
        """Those of the extents that are known outside the loop."""
        outer = [*self.closure.tensors, *(x for x in self.op.operands if isinstance(x, Tensor))]
        symbols = dims.symbols_of(dim for x in outer for dim in (*x.value.shape, *x.shape))
        return [dim for dim in shape if dims.symbols_of([dim]) <= symbols]

    def step(
        self, number: Tensor, carried: Sequence[Item], operands: Sequence[Tensor]
    ) -> tuple[Tensor, list[Item], list[Tensor]]:
        """One pass: whether to go on, what is carried, and the items to stack."""
        scalars = zip([number, number.like(True, self.going.dtype)], self.body.inputs, strict=False)
        # ONNX Runtime gives these two the rank that the body declares.
        own = [x.reshape(1) if name in self.body.vectors else x for x, name in scalars]
        inputs = [*own, *carried]
        flag, *results = self.closure.run("body", number.builder, operands, inputs, number)
        going, *items = only_tensors([flag, *results[len(carried) :]])
        return going.reshape(), results[: len(carried)], items

    def counted(self, carried: list[Tensor]) -> list[Tensor]:
        limit = self.limit if _is_true(self.going) else None

        def body(builder: Builder, operands: list[Tensor]) -> list[Tensor]:
            number, *before = operands[: 1 + len(carried)]
            going, results, items = self.step(number, before, operands)
            after = only_tensors(results)
            steady = [x.type for x in after] == [x.type for x in before]
            steady &= all(len(self.known(item.shape)) == item.rank for item in items)
            if not (limit and steady and _is_true(going)):
                raise _NotCounted([item.type for item in items])
            return [number + 1, *after, *items]

        steps = sizes.read_one(limit.clamp(0)) if limit else 0
        start = [self.op.constant(0, i64), *carried]
        return control.scan(body, steps, start, [], self.closure.tensors)[1:]

    def repeated(self, carried: list[Tensor], items: list[TensorType]) -> list[Tensor]:
        """Each stack is kept flat, beside the shape of its items, which only the body may know."""
        op, count = self.op, len(carried)
        item_shapes = [item.shape for item in items]

        def condition(builder: Builder, operands: list[Tensor]) -> list[Tensor]:
            number, limit, going = operands[:3]
            return [going & number.compare("<", limit) if self.limit else going]

        def body(builder: Builder, operands: list[Tensor]) -> list[Tensor]:
            number, limit, _, *rest = operands
            going, results, made = self.step(number, rest[:count], operands)
            after = only_tensors(results)
            item_shapes[:] = [item.shape for item in made]
            after += (sizes.tensor(builder, shape) for shape in item_shapes)
            return [number + 1, limit, going, *after, *rest[len(after) :], *made]

        zero = op.constant(0, i64)
        operands = [zero, self.limit or zero, self.going, *carried]
        operands += (op.constant([0] * item.rank, i64) for item in items)
        operands += self.closure.tensors
        steps, _, _, *rest = control.loop(condition, body, operands, [x.dtype for x in items])
        results, shapes, piles = rest[:count], rest[count:], rest[len(operands) - 3 :]
        for pile, shape, inner in zip(piles, shapes, item_shapes, strict=False):
            known = self.known(inner)
            read = inner if len(known) == len(inner) else sizes.read(shape, 0)
            extents = (a if a in known else b for a, b in zip(inner, read, strict=True))
            results.append(pile.reshape(sizes.read_one(steps), *extents))
        return results

    def unrolled(self) -> list[Item]:
        """For a loop that carries a sequence, whose length must be known at every step."""
        op, carried = self.op, list(self.op.operands[2:])
        limit = op.static_integer(0, "a trip count") if self.limit else MAX_SEQUENCE + 1
        is_counted = _never_stops_early(self.body, self.closure.items)
        going, rows = self.going, []
        for index in range(limit):
            if not op.builder.static(going.value, "the condition of a loop over a sequence"):
                break
            # The steps that are sure to come, this one included.
            left = limit - index if is_counted else 1
            if index + left > MAX_SEQUENCE:
                raise LimitError(f"a loop over a sequence has more than {MAX_SEQUENCE:,} steps")
            with op.scope.recurring(left, MAX_OPERATORS):
                number = op.constant(index, i64)
                going, carried, items = self.step(number, carried, self.closure.tensors)
            rows.append(items)
        if not rows:
            types = self.declared_items()
            return [*carried, *(op.constant([], x.dtype).reshape(0, *x.shape) for x in types)]
        return [*carried, *(stack(column, 0) for column in zip(*rows, strict=True))]
