"""Schedules a lowered graph: gives each stored value a buffer and each group a task."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from ranvier import ops
from ranvier.graph import dims
from ranvier.graph.dims import Dim, Expr, Shape
from ranvier.graph.errors import DataError
from ranvier.graph.ir import Graph, Node, Value
from ranvier.graph.limits import MAX_TENSOR_BYTES
from ranvier.graph.op import SIZE_OUT_OF_RANGE, Op
from ranvier.graph.origin import NO_ORIGIN, Origin
from ranvier.graph.types import TensorType, u8
from ranvier.ops.indexing import INDEX_OUT_OF_RANGE
from ranvier.schedule import statements
from ranvier.schedule.aliasing import find_aliases, may_add_nothing
from ranvier.schedule.arena import Layout, lay_out
from ranvier.schedule.backend import Backend, Operands, Tasks
from ranvier.schedule.fusion import ASSEMBLIES, Fusion
from ranvier.schedule.pipelining import Cores, form_pipelines
from ranvier.schedule.statements import (
    Address,
    Assign,
    Block,
    Buffer,
    Move,
    Require,
    Reserve,
    Storage,
    Task,
)
from ranvier.schedule.views import VIEW_OPS, View


class Schedule(NamedTuple):
    block: Block
    # A caller's buffer, or a growing one where the size depends on data.
    outputs: list[Buffer]
    layout: Layout
    # The positions of an input and an output that the caller may bind to one array.
    in_place: tuple[tuple[int, int], ...]


def schedule(backend: Backend, graph: Graph) -> Schedule:
    tensors = itertools.count()
    inputs = [Buffer(Storage.CALLER, place=next(tensors)) for _ in graph.inputs]
    outputs = [Buffer(Storage.CALLER, place=next(tensors)) for _ in graph.outputs]
    for buffer, value in zip(outputs, graph.outputs, strict=True):
        if not dims.symbols_of(value.shape) <= graph.free_symbols:
            buffer.storage = Storage.GROWING
    scheduler = _Scheduler(_Shared(backend, {}, set(), itertools.count()), graph)
    block = scheduler.run([*map(Address, inputs)], [*map(Address, outputs)])
    if backend.pipeline_threads:
        form_pipelines(block, Cores(backend.pipeline_threads, backend.cache_bytes))
    return Schedule(block, outputs, lay_out(block, outputs, backend.has_store), scheduler.in_place)


class _Shared(NamedTuple):
    """What the schedulers of a graph and of its subgraphs have in common."""

    backend: Backend
    constants: dict[Value, Address]
    reserved: set[Buffer]
    counters: itertools.count[int]


class _Scheduler:
    def __init__(self, shared: _Shared, graph: Graph) -> None:
        self._shared, self._graph = shared, graph
        self._fusion = Fusion(graph, shared.backend.rules)
        self._successors, self.in_place = find_aliases(self._fusion)
        self._homes: dict[Value, Address] = {}
        self._block: Block = []

    def run(self, inputs: Sequence[Address], outputs: Sequence[Address]) -> Block:
        """The statements that compute the outputs, densely, at these addresses."""
        graph = self._graph
        self._homes.update(zip(graph.inputs, inputs, strict=True))
        wanted = zip(graph.outputs, outputs, strict=True)
        left_over = [(value, place) for value, place in wanted if not self._claim(value, place)]
        self._check(None)
        for node in graph.nodes:
            self._node(node)
            self._check(node)
        for value, address in left_over:
            copy = Value(value.type)
            self._homes[copy] = address
            origin = value.producer.origin if value.producer else NO_ORIGIN
            self._copy(self._fusion.view(value), self._writable(View.whole(copy)), origin)
        return self._block

    def _claim(self, output: Value, address: Address) -> bool:
        """Have the output's kernel write it where it is wanted, if it can."""
        base = self._fusion.stored(output)
        if base is None or base in self._homes:
            return False
        self._homes[base] = address
        return True

    def _check(self, after: Node[Op] | None) -> None:
        self._block += (Require(r.condition, r) for r in self._graph.checkpoints.get(after, ()))

    def _node(self, node: Node[Op]) -> None:
        op, fusion = node.op, self._fusion
        if isinstance(op, ops.Gather | ops.Scatter):
            self._require_an_element(node, op.axis if isinstance(op, ops.Gather) else 0)
        if isinstance(op, ops.Bitcast):
            self._homes[node.output] = self._dense(node.inputs[0])
        elif isinstance(op, VIEW_OPS):
            if node.output in fusion.copies:
                destination = self._writable(View.whole(node.output))
                self._copy(fusion.copies[node.output], destination, node.origin)
        elif fusion.is_grouped(op):
            if not fusion.is_fused(node):
                destination = self._writable(fusion.destination(node.output))
                self._add(self._tasks().group(fusion.groups[node.output], destination))
        elif isinstance(op, ops.UpdateSlice):
            self._update(node)
        elif may_add_nothing(fusion, node):
            self._lengthen(node)
        elif isinstance(op, ASSEMBLIES):
            self._assemble(node)
        elif isinstance(op, ops.If):
            self._branch(node, op)
        elif isinstance(op, ops.While):
            self._repeat(node, op)
        elif isinstance(op, ops.Scan):
            self._scan(node, op)
        elif isinstance(op, ops.Sizes):
            result = self._result(node.output)
            self._block.append(statements.WriteSizes(op.contents, result, op.dtype))
        elif isinstance(op, ops.ReadSizes):
            x, error = node.inputs[0], DataError(SIZE_OUT_OF_RANGE, where=node.origin)
            self._block.append(statements.ReadSizes(op.targets, self._dense(x), x.dtype, error))
        elif isinstance(op, ops.Check):
            error = DataError(op.message, where=node.origin)
            self._block.append(Require(self._dense(node.inputs[0]), error))
        else:
            self._lone(node)

    def _require_an_element(self, node: Node[Op], axis: int) -> None:
        """Kernels replace a bad index by zero, which an empty axis does not have either."""
        extent, count = node.inputs[0].shape[axis], node.inputs[1].type.size
        safe = dims.equals(count * (1 - dims.minimum(extent, 1)), 0)
        if safe is not True:
            self._block.append(Require(safe, DataError(INDEX_OUT_OF_RANGE, where=node.origin)))

    def _lone(self, node: Node[Op]) -> None:
        results = [self._result(value) for value in node.outputs]
        if isinstance(node.op, ops.Scatter):
            old = self._dense(node.inputs[0])
            self._move(old, results[0], node.output.type, node.origin, overwrites=True)
        task = self._tasks().lone(node)
        task.overwrites = isinstance(node.op, ops.Scatter)
        self._add(task)

    def _update(self, node: Node[Op]) -> None:
        (x, whole), (part, block) = self._fusion.parts(node)
        self._writable(whole)
        self._copy(self._fusion.view(x), whole, node.origin, overwrites=True)
        self._copy(self._fusion.view(part), block, node.origin, overwrites=True)

    def _lengthen(self, node: Node[Op]) -> None:
        """If there is nothing to add, the result may be the operand's own memory."""
        x, result, outer = node.inputs[0], self._result(node.output), self._block
        longer, same = list[statements.Statement](), list[statements.Statement]()
        self._block = longer
        self._assemble(node)
        self._block = same
        self._move(self._dense(x), result, x.type, node.origin, overwrites=True)
        grows = node.output.type.size > x.type.size
        if isinstance(grows, dims.Condition):
            longer = [statements.Branch(grows, longer, same)]
        self._block = outer + longer

    def _assemble(self, node: Node[Op]) -> None:
        fusion = self._fusion
        self._writable(fusion.destination(node.output))
        for part, place in fusion.parts(node):
            if not fusion.is_placed(part):
                self._copy(fusion.view(part), place, node.origin)
        if isinstance(node.op, ops.Pad):
            self._fill_borders(node, node.op.widths)

    def _fill_borders(self, node: Node[Op], widths: Sequence[tuple[Dim, Dim]]) -> None:
        shape, dtype = node.output.shape, node.output.dtype
        fill, start = self._dense(node.inputs[1]), self._locate(node.output)
        for axis, (before, after) in enumerate(widths):
            outer, inner = dims.product(shape[:axis]), dims.product(shape[axis + 1 :])
            pitch = shape[axis] * inner
            for first, width in ((0, before), (shape[axis] - after, after)):
                place = start.plus(first * inner * dtype.itemsize)
                if outer * width * inner != 0:
                    border = Move(dtype, fill, place, width * inner, node.origin, outer, pitch)
                    self._block.append(border._replace(fills=True))

    def _branch(self, node: Node[Op], op: ops.If) -> None:
        flag, outer = self._dense(node.inputs[0]), self._block
        results, blocks = [self._locate(value) for value in node.outputs], []
        # Each branch reserves the results at its own sizes.
        unreserved = {r.buffer for r in results} - self._shared.reserved
        for branch in op.subgraphs:
            self._shared.reserved.difference_update(unreserved)
            self._block = []
            pairs = zip(node.inputs[1:], branch.inputs, strict=True)
            operands = [self._operand(node, *pair, branch) for pair in pairs]
            block = self._block + self._subgraph(branch, operands, results)
            blocks.append([*block, _assignment(op.varying, node.outputs, branch.outputs)])
        self._block = outer
        self._block.append(statements.Branch(flag, *blocks))

    def _operand(self, node: Node[Op], value: Value, inner: Value, branch: Graph) -> Address:
        """A view is made dense only if a branch that reads it is taken."""
        view = self._fusion.view(value)
        if view.is_dense:
            return self._start(view)
        if not branch.users.get(inner) and inner not in branch.outputs:
            return Address(None)
        copy = self._writable(View.whole(Value(value.type)))
        self._copy(view, copy, node.origin)
        return self._start(copy)

    def _repeat(self, node: Node[Op], op: ops.While) -> None:
        count, piles = op.carried, node.outputs[op.carried :]
        operands = self._carry_in(node, count)
        self._block.append(_assignment(op.varying, node.outputs[:count], node.inputs[:count]))
        flag = statements.temporary(op.condition.outputs[0].type)
        condition = self._subgraph(op.condition, operands, [flag])
        parts = [statements.temporary(value.type) for value in op.body.outputs[count:]]
        body = self._iteration(node, op.body, operands, count, parts)
        for pile, part, made in zip(piles, parts, op.body.outputs[count:], strict=True):
            body += self._append(pile, part, made.type, node.origin)
        body.append(_assignment(op.varying, node.outputs[:count], op.body.outputs[:count]))
        self._block.append(statements.Repeat(condition, flag, body, node.origin))

    def _append(self, pile: Value, part: Address, type: TensorType, origin: Origin) -> Block:
        """Start an empty pile, and return what adds a part. Doubling its room keeps that linear."""
        (length,), used, spare = pile.shape, pile.type.nbytes, statements.temporary(pile.type)
        room = dims.symbol(f"room#{next(self._shared.counters)}", 0, MAX_TENSOR_BYTES)
        assert isinstance(length, Expr)
        self._block.append(Assign({length: 0, room: 0}))
        home, needed = self._result(pile), length + type.size
        most = MAX_TENSOR_BYTES // type.dtype.itemsize
        larger = dims.maximum(dims.minimum(2 * needed, most), needed)
        assert home.buffer
        assert spare.buffer
        grow: Block = [
            Reserve(spare.buffer, pile.type),
            Move(u8, home, spare, used, origin),
            Reserve(home.buffer, type.with_shape(larger)),
            Move(u8, spare, home, used, origin),
            Assign({room: larger}),
        ]
        return [
            statements.Branch(dims.Condition(needed, ">=", room + 1), grow, []),
            Move(u8, part, home.plus(used), type.nbytes, origin),
            Assign({length: needed}),
        ]

    def _scan(self, node: Node[Op], op: ops.Scan) -> None:
        counter = dims.symbol(f"step#{next(self._shared.counters)}")
        step = op.steps - 1 - counter if op.backwards else counter
        operands = self._carry_in(node, op.carried)
        for i in range(op.carried, op.carried + op.sliced):
            operands[i] = operands[i].plus(step * op.body.inputs[i].type.nbytes)
        items = zip(node.outputs[op.carried :], op.body.outputs[op.carried :], strict=True)
        stacks = []
        for stack, item in items:
            home = self._result(stack)
            # Earlier steps' items must outlast the temporaries of later steps.
            if home.buffer and home.buffer.storage is Storage.ARENA:
                self._block.append(Reserve(home.buffer, stack.type))
            stacks.append(home.plus(step * item.type.nbytes))
        body = self._iteration(node, op.body, operands, op.carried, stacks)
        self._block.append(statements.Count(counter, op.steps, body))

    def _carry_in(self, node: Node[Op], count: int) -> list[Address]:
        """The addresses of a loop's operands. The first `count` are carried in its results."""
        operands = [self._dense(value) for value in node.inputs]
        for i in range(count):
            home = self._locate(node.outputs[i])
            self._reserve(home, node.inputs[i].type)
            self._move(operands[i], home, node.inputs[i].type, node.origin)
            operands[i] = home
        return operands

    def _iteration(
        self,
        node: Node[Op],
        body: Graph,
        operands: list[Address],
        count: int,
        stacks: list[Address],
    ) -> Block:
        scheduler, fresh = _Scheduler(self._shared, body), []
        for i, value in enumerate(body.outputs[:count]):
            stays = (i, i) in scheduler.in_place and value.shape == body.inputs[i].shape
            # The body may read a carried tensor after it has made the next, so that goes aside.
            fresh.append(operands[i] if stays else statements.temporary(value.type))
        block = scheduler.run(operands, fresh + stacks)
        for new, home, value, old in zip(fresh, operands, body.outputs, body.inputs, strict=False):
            if home.buffer and home.buffer.storage is Storage.GROWING and value.shape != old.shape:
                block.append(Reserve(home.buffer, value.type))
            if new != home:
                block.append(Move(u8, new, home, value.type.nbytes, node.origin))
        return block

    def _subgraph(
        self, graph: Graph, inputs: Sequence[Address], outputs: Sequence[Address]
    ) -> Block:
        return _Scheduler(self._shared, graph).run(inputs, outputs)

    def _copy(
        self, source: View, destination: View, origin: Origin, *, overwrites: bool = False
    ) -> None:
        assert destination.base is not None
        if source.is_dense and destination.is_dense:
            type = destination.base.type.with_shape(*destination.shape)
            read, written = self._start(source), self._start(destination)
            self._move(read, written, type, origin, overwrites=overwrites)
        else:
            task = self._tasks().copy(source, destination, origin)
            task.overwrites = overwrites
            self._add(task)

    def _move(
        self,
        source: Address,
        destination: Address,
        type: TensorType,
        origin: Origin,
        *,
        overwrites: bool = False,
    ) -> None:
        if source != destination and type.nbytes != 0:
            move = Move(u8, source, destination, type.nbytes, origin, overwrites=overwrites)
            self._block.append(move)

    def _add(self, task: Task) -> None:
        if task.size != 0:
            self._block.append(task)

    def _tasks(self) -> Tasks:
        return self._shared.backend.tasks(self._operands())

    def _operands(self) -> Operands:
        return Operands(self._fusion, self._locate, lambda type: self._result(Value(type)))

    def _start(self, view: View) -> Address:
        return self._operands().start(view)

    def _locate(self, value: Value) -> Address:
        if value.data is not None:
            buffer = Buffer(Storage.CONSTANT, value.data.nbytes, data=value.data)
            return self._shared.constants.setdefault(value, Address(buffer))
        while value in self._successors:
            value = self._successors[value]
        if value not in self._homes:
            self._homes[value] = statements.temporary(value.type)
        return self._homes[value]

    def _dense(self, value: Value) -> Address:
        return self._start(self._fusion.view(value))

    def _result(self, value: Value) -> Address:
        return self._start(self._writable(View.whole(value)))

    def _writable(self, view: View) -> View:
        assert view.base is not None
        self._reserve(self._locate(view.base), view.base.type)
        return view

    def _reserve(self, address: Address, type: TensorType) -> None:
        buffer = address.buffer
        if buffer and buffer.storage is Storage.GROWING and buffer not in self._shared.reserved:
            self._shared.reserved.add(buffer)
            self._block.append(Reserve(buffer, type))


def _assignment(varying: Shape, results: Sequence[Value], values: Sequence[Value]) -> Assign:
    """Give the varying symbols in the results' shapes the extents that the values have."""
    sizes: dict[Expr, Dim] = {}
    for result, value in zip(results, values, strict=True):
        for dim, extent in zip(result.shape, value.shape, strict=True):
            if isinstance(dim, Expr) and dim in varying:
                sizes[dim] = extent
    return Assign(sizes)
