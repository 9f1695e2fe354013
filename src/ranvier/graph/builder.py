"""Builds graphs: checks each node's types, and folds what is known already."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from ranvier.graph import dims
from ranvier.graph.deferred import LEAST_DEFERRED_BYTES, Deferred, array_of, key_of
from ranvier.graph.dims import Condition, Dim, Expr, Shape
from ranvier.graph.errors import Error, LimitError, ShapeError, UndecidedError, UnsupportedError
from ranvier.graph.facts import Facts
from ranvier.graph.ir import Graph, Node, Value
from ranvier.graph.limits import MAX_EXTENT, MAX_NESTING, MAX_NODES, MAX_RANK, MAX_TENSOR_BYTES
from ranvier.graph.op import Context, Op, ReadSizes, Sizes
from ranvier.graph.origin import Origin
from ranvier.graph.source import NeedsValues
from ranvier.graph.state import State
from ranvier.graph.types import Array, DType, TensorType, boolean, i64, is_integer

# Folding a broadcast or a fill past this size would cost more memory than it saves time.
_LARGEST_EXPANSION = 1 << 18
# Larger results may outgrow their operands by this much in all, so doublings cannot fill memory.
_MOST_GROWTH = 1 << 24
_LARGEST_FOLDED_WORK = 1 << 26
# Operands that recipes share are worked out for each, which could take exponential time.
_MOST_DEFERRED_STEPS = 64
# Integer tensors up to this size carry symbolic contents.
_MOST_SYMBOLIC_ELEMENTS = 64


class Builder:
    """Makes one graph. `child` makes the builder of a branch or a loop's body."""

    def __init__(self, parent: Builder | None = None) -> None:
        self.parent = parent
        self.root: Builder = parent.root if parent else self
        self.facts = Facts()
        self._has_guessed = False
        self.inputs: list[Value] = []
        self.nodes: list[Node[Op]] = []
        self.depth: int = parent.depth + 1 if parent else 0
        self._symbol_numbers: Iterator[int] = itertools.count()
        self._node_numbers: Iterator[int] = itertools.count()
        self.growth_left: float = _MOST_GROWTH
        self._read_sizes: dict[Value, Shape] = {}
        # For an input of a subgraph, the outer value that it always equals.
        self._outer: dict[Value, Value] = {}
        if parent:
            self._symbol_numbers, self._node_numbers = parent._symbol_numbers, parent._node_numbers
            self.facts.origin = parent.facts.origin
        if self.depth > MAX_NESTING:
            raise LimitError(f"control flow nests more than {MAX_NESTING} deep")

    def child(self) -> Builder:
        return Builder(self)

    @contextmanager
    def at(self, origin: Origin) -> Iterator[None]:
        """Attribute the nodes added, and the errors raised, inside the block to this operator."""
        outer, self.facts.origin = self.facts.origin, origin
        try:
            yield
        except Error as error:
            error.where = error.where or str(origin)
            if type(error) is ShapeError and self.root._has_guessed:
                raise UndecidedError(error.cause, where=error.where, remedy=error.remedy) from None
            raise
        finally:
            self.facts.origin = outer

    def input(self, type: TensorType, name: str = "") -> Value:
        value = Value(self._checked(type), name)
        self.inputs.append(value)
        if self.parent is None:
            self.facts.solvable |= dims.symbols_of(type.shape)
        return value

    def capture(self, outer: Value) -> Value:
        """An input of a subgraph that always equals `outer`, or its contents if they are known.

        The caller passes `outer` as the matching operand either way.
        """
        assert self.parent is not None
        value = self.input(self.parent.resolve(outer.type), outer.name)
        self._outer[value] = outer
        if outer.is_constant:
            return outer
        sizes = outer.produced_by(Sizes)
        return self.add(sizes.op) if sizes else value

    def constant(self, data: object, dtype: DType | None = None, name: str = "") -> Value:
        array = data if isinstance(data, Deferred) else np.asarray(data, dtype)
        return Value(TensorType(array.dtype, array.shape), name, array)

    def fresh(self, low: int = 0, high: int = MAX_EXTENT) -> Expr:
        """A new symbol for a size that depends on data."""
        return dims.symbol(f"size#{next(self._symbol_numbers)}", low, high)

    def assume(self, condition: bool | Condition) -> bool:
        """Whether the condition holds, or may be required because the inputs' shapes decide it.

        Inputs that break it get a plan of their own.
        """
        facts = self.root.facts
        if isinstance(condition, Condition):
            condition = condition.given(facts.solved) if facts.solved else condition
        if not isinstance(condition, Condition):
            return condition
        if condition.symbols <= facts.solvable:
            facts.require(condition, because="a size or a position must be in range")
        return condition.symbols <= facts.solvable

    def guess(self, condition: bool | Condition) -> bool:
        """`assume` what decides a rank. If shapes do not fit later, the guess may be to blame."""
        holds = self.assume(condition)
        self.root._has_guessed |= holds and isinstance(condition, Condition)
        return holds

    def sizes(
        self, contents: Sequence[Dim], dtype: DType = i64, shape: Shape | None = None
    ) -> Value:
        """A tensor that holds these dimensions: a vector, unless `shape` says otherwise."""
        extents = dims.static_shape((len(contents),) if shape is None else shape)
        assert extents is not None
        return self.add(Sizes(tuple(contents), extents, dtype))

    def read_sizes(self, value: Value, low: int = -MAX_EXTENT - 1) -> Shape:
        """The elements of a small integer tensor as dimensions, read at run time if need be."""
        count = self.facts.resolve(value.type.size)
        if not is_integer(value.dtype) or dims.range_of(count)[0] > 4 * MAX_RANK:
            raise ShapeError(f"expected a few integers, but found {value.type}")
        if isinstance(count, Expr):
            raise UndecidedError(f"a list of sizes must have a known length, but is {value.type}")
        contents = _contents(value)
        if contents is not None:
            return tuple(map(self.facts.resolve, contents.ravel().tolist()))
        if value not in self._read_sizes:
            targets = tuple(self.fresh(low) for _ in range(count))
            self.add_many(ReadSizes(targets), value)
            self._read_sizes[value] = targets
        return self._read_sizes[value]

    def static(self, value: Value, what: str = "an attribute") -> Array:
        """The contents of a value that decides the graph's structure, such as an axis.

        If they come from the model's inputs, this asks the runtime to specialise on those.
        """
        if value.constant is not None:
            return value.constant
        if sources := self.sources(value):
            raise NeedsValues(frozenset(map(self.root.inputs.index, sources)))
        cause = f"{what} is computed while the model runs, but must be known before"
        if any(node.op.symbols & self.root.facts.solvable for node in self._behind([value])[1]):
            raise UndecidedError(cause)
        raise UnsupportedError(cause, remedy="export the model with a constant there")

    def sources(self, value: Value) -> list[Value]:
        """The model inputs that the value is computed from; none if anything else is."""
        inputs, others = self._behind([value])
        return [] if others or any(x not in self.root.inputs for x in inputs) else inputs

    def add(self, op: Op, *inputs: Value) -> Value:
        (output,) = self.add_many(op, *inputs)
        return output

    def add_many(self, op: Op, *inputs: Value) -> tuple[Value, ...]:
        if next(self._node_numbers) > MAX_NODES:
            raise LimitError(f"the model lowers to more than {MAX_NODES:,} core operators")
        op = op.substitute(self.facts.solved)
        inferred = op.infer(self.facts, *(self.resolve(value.type) for value in inputs))
        types = (inferred,) if isinstance(inferred, TensorType) else inferred
        outputs = tuple(Value(self._checked(self.resolve(type))) for type in types)
        node = Node(op, inputs, outputs, self.facts.origin)
        folded = self._fold(node) if op.is_pure and not op.binds and not op.subgraphs else None
        if folded is not None:
            return folded
        self.nodes.append(node)
        return outputs

    def resolve(self, type: TensorType) -> TensorType:
        """The type with all that is known by now about its symbols."""
        return type.with_shape(*map(self.facts.resolve, type.shape)) if self.facts.solved else type

    def finish(self, outputs: Sequence[Value], state: Sequence[State] = ()) -> Graph:
        requirements = tuple(self.facts.requirements.values())
        declared = tuple(value.shape for value in self.inputs)
        graph = Graph(
            tuple(self.inputs), tuple(self.nodes), tuple(outputs), requirements, tuple(state)
        ).without_dead_code()
        if self.facts.solved:
            graph = graph.substitute(self.facts.solved)
            # These say why an input's symbol is no longer free, when a caller gets it wrong.
            solving = [r for r in requirements if r.condition.given(self.facts.solved) is True]
            return replace(graph, declared=declared, solved=tuple(solving))
        return replace(graph, declared=declared)

    def _checked(self, type: TensorType) -> TensorType:
        if type.rank > MAX_RANK:
            raise LimitError(f"a tensor has {type.rank} dimensions; the limit is {MAX_RANK}")
        # NumPy's integers would wrap round, and do not count as fixed extents.
        if any(isinstance(dim, np.integer) for dim in type.shape):
            type = type.with_shape(*(d if isinstance(d, Expr) else int(d) for d in type.shape))
        least, longest = type.dtype.itemsize, 0
        for dim in type.shape:
            low = dim.range[0] if isinstance(dim, Expr) else dim
            if low < 0 and (condition := dim >= 0) not in self.facts.requirements:
                self.facts.require(condition, because=f"an extent of {dim} cannot be negative")
            least, longest = least * max(low, 1), max(longest, low)
        if least > MAX_TENSOR_BYTES:
            raise LimitError(
                f"a tensor of type {type} is past the limit of {MAX_TENSOR_BYTES:,} bytes"
            )
        if longest > MAX_EXTENT:
            raise LimitError(f"an extent of {type} is past the limit of {MAX_EXTENT:,}")
        return type

    def _fold(self, node: Node[Op]) -> tuple[Value, ...] | None:
        operands = [value.data for value in node.inputs if value.data is not None]
        if len(operands) == len(node.inputs) and not node.op.symbols:
            work = node.op.reference_work(*(value.type for value in (*node.inputs, *node.outputs)))
            if dims.range_of(work)[1] <= _LARGEST_FOLDED_WORK and self._make_room(node):
                return tuple(map(self.constant, _folded(node, operands)))
        elif any(value.produced_by(Sizes) for value in node.inputs) and len(node.outputs) == 1:
            return self._fold_sizes(node)
        return None

    def _make_room(self, node: Node[Op]) -> bool:
        """Whether the node's results are worth keeping as constants."""
        made = sum(dims.range_of(value.type.size)[1] for value in node.outputs)
        if made <= _LARGEST_EXPANSION:
            return True
        given = sum(dims.range_of(value.type.size)[1] for value in set(node.inputs))
        if made > min(4 * given, given + self.growth_left):
            return False
        self.growth_left -= max(made - given, 0)
        return True

    def _fold_sizes(self, node: Node[Op]) -> tuple[Value] | None:
        """Carry symbolic contents through the node, so that shape arithmetic needs no kernel."""
        contents = [c for value in node.inputs if (c := _contents(value)) is not None]
        result = node.output.type
        if len(contents) < len(node.inputs) or node.op.symbols or not _holds_sizes(result):
            return None
        known = node.op.symbolic(*contents)
        if known is None:
            return None
        elements = [d if isinstance(d, Expr) else int(d) for d in np.ravel(known).tolist()]
        return (self.sizes(elements, result.dtype, result.shape),)

    def _behind(self, values: Sequence[Value]) -> tuple[list[Value], list[Node[Op]]]:
        """What the values are computed from: inputs, and nodes that read sizes or hold graphs."""
        inputs, others, seen, pending = [], [], set(values), list(values)
        while pending:
            value = pending.pop()
            if node := value.producer:
                if not node.inputs or node.op.subgraphs:
                    others.append(node)
                pending += (v for v in node.inputs if v not in seen)
                seen.update(node.inputs)
            elif not value.is_constant:
                inputs.append(value)
        if self.parent is None:
            return inputs, others
        outer = self.parent._behind([self._outer[v] for v in inputs if v in self._outer])
        return [v for v in inputs if v not in self._outer] + outer[0], others + outer[1]


def _folded(node: Node[Op], operands: Sequence[Array | Deferred]) -> Sequence[Array | Deferred]:
    """The node's results. A large one of deferred operands is deferred too."""
    op, deferred = node.op, [operand for operand in operands if isinstance(operand, Deferred)]

    def compute() -> tuple[Array, ...]:
        with np.errstate(all="ignore"):
            return op.run(Context(), *map(array_of, operands))

    if not deferred:
        return compute()
    steps, type = 1 + sum(operand.steps for operand in deferred), node.outputs[0].type
    shape, is_large = dims.static_shape(type.shape), type.nbytes >= LEAST_DEFERRED_BYTES
    if shape is None or not is_large or len(node.outputs) > 1 or steps > _MOST_DEFERRED_STEPS:
        # A view would keep all of its operand in memory.
        return [result.copy() for result in compute()]
    recipe = op, *map(key_of, operands)
    return [Deferred(recipe, type.dtype, shape, lambda: compute()[0], steps)]


def _holds_sizes(type: TensorType) -> bool:
    small = type.is_static and dims.range_of(type.size)[1] <= _MOST_SYMBOLIC_ELEMENTS
    return small and (is_integer(type.dtype) or type.dtype == boolean)


def _contents(value: Value) -> Array | None:
    """A small integer tensor as an object array of dimensions, if it is known that well."""
    if sizes := value.produced_by(Sizes):
        contents = np.empty(len(sizes.op.contents), object)
        contents[:] = sizes.op.contents
        return contents.reshape(sizes.op.shape)
    if _holds_sizes(value.type) and value.constant is not None:
        return value.constant.astype(object)
    return None
