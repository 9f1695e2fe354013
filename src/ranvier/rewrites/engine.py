"""Applies named rules to a graph until none fires.

A pass visits the nodes in order, so a rule sees operands that are already simplified. The nodes
that a rule makes are visited next. Nodes that nothing touched are shared with the old graph.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

from ranvier.graph import dims
from ranvier.graph.builder import Builder
from ranvier.graph.deferred import Deferred
from ranvier.graph.errors import DataError, Error, InternalError, LimitError
from ranvier.graph.ir import Graph, Node, Value, WantedOp
from ranvier.graph.op import Op, Sizes
from ranvier.graph.origin import Origin
from ranvier.graph.types import Array, TensorType
from ranvier.ops.tensor import Tensor

# A later pass catches what the first could not: a value that lost its other users meanwhile.
_MOST_PASSES = 6
# Rules that undid each other would otherwise never stop.
_MOST_STEPS_PER_NODE = 32
LARGEST_MERGED_CONSTANT_BYTES = 1 << 16

Replacement: TypeAlias = "Tensor | Value | tuple[Value, ...] | None"
RuleFunction: TypeAlias = "Callable[[Rewriter, Node[Any]], Replacement]"


class Rewriter(Builder):
    """What a rule builds its replacement with. Whatever a declining rule built is discarded."""

    def __init__(self, graph: Graph, readings: Counter[Value]) -> None:
        super().__init__()
        self._graph, self._readings = graph, readings

    def readers(self, value: Value) -> Sequence[Node[Op]]:
        """The nodes that read the value when this pass began: none, if the value is newer."""
        return self._graph.users.get(value, ())

    def users(self, value: Value) -> int:
        """How many times the value is read, as an operand or as an output of the graph."""
        return self._readings[value]

    def private(self, value: Value, kind: type[WantedOp]) -> Node[WantedOp] | None:
        """The value's producer, if it is of this kind and nothing else reads the value."""
        return value.produced_by(kind) if self._readings[value] == 1 else None

    def tensor(self, value: Value) -> Tensor:
        return Tensor(self, value)


class Rule(NamedTuple):
    name: str
    kinds: tuple[type[Op], ...]
    function: RuleFunction
    only: tuple[str, ...] = ()


def rewrite(*kinds: type[Op], only: tuple[str, ...] = ()) -> Callable[[RuleFunction], Rule]:
    """Make a rule for these operators of a function that returns a node's replacement, or None.

    `only` narrows `Unary` and `Binary` to these of their functions.
    """
    return lambda function: Rule(function.__name__, kinds, function, only)


def rules_of(*modules: ModuleType) -> tuple[Rule, ...]:
    """The rules that these modules define, in the order in which they are tried."""
    return tuple(x for module in modules for x in vars(module).values() if isinstance(x, Rule))


class Step(NamedTuple):
    """A rule that fired, and on which of the user's operators."""

    rule: str
    origin: Origin


@dataclass
class Trace:
    """The rules that have fired. None fires after `limit`, so bisecting it finds a bad rewrite."""

    limit: int | None = None
    steps: list[Step] = field(default_factory=list)

    @property
    def is_full(self) -> bool:
        return self.limit is not None and len(self.steps) >= self.limit


def apply_rules(graph: Graph, rules: Iterable[Rule], trace: Trace | None = None) -> Graph:
    """An equivalent graph, with constants folded, twins merged and dead code dropped as well."""
    return _settle(graph, _RuleBook((fold_constants, *rules)), trace or Trace())


@rewrite(Op)
def fold_constants(graph: Rewriter, node: Node[Op]) -> tuple[Value, ...] | None:
    """The builder computes whatever has come to depend on constants and sizes alone."""
    for value in node.inputs:
        if not value.is_constant and not value.produced_by(Sizes):
            return None
    if not _is_expression(node.op) or node.op.subgraphs:
        return None
    results = graph.add_many(node.op, *node.inputs)
    return None if graph.nodes and graph.nodes[-1].op is node.op else results


class _RuleBook:
    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = rules
        self._chosen: dict[tuple[type[Op], str | None], list[Rule]] = {}

    def rules_for(self, op: Op) -> list[Rule]:
        function = getattr(op, "function", None)
        key = type(op), function
        if key not in self._chosen:
            rules = (rule for rule in self._rules if isinstance(op, rule.kinds))
            self._chosen[key] = [rule for rule in rules if not rule.only or function in rule.only]
        return self._chosen[key]


def _settle(graph: Graph, book: _RuleBook, trace: Trace) -> Graph:
    # A branch that cannot run at these sizes has types that make no sense to a rule.
    conditions = (requirement.condition for requirement in graph.requirements)
    if any(not c.symbols and c.given({}) is False for c in conditions):
        return graph
    graph = graph.without_dead_code()
    for number in range(_MOST_PASSES):
        sweep = _Pass(graph, book, trace, descend=number == 0)
        graph = sweep.run()
        if not sweep.changed:
            break
    return graph.without_dead_code()


class _Pass:
    def __init__(self, graph: Graph, book: _RuleBook, trace: Trace, *, descend: bool) -> None:
        self.graph, self.book, self.trace, self.descend = graph, book, trace, descend
        self.readings = Counter(value for node in graph.nodes for value in node.inputs)
        self.readings.update(graph.outputs)
        self.rewriter = Rewriter(graph, self.readings)
        self.pending = list(reversed(graph.nodes))
        # The nodes visited and still needed, in order, under a key that twins share.
        self.kept: dict[Hashable, Node[Op]] = {}
        self.replacements: dict[Value, Value] = {}
        self.constants: dict[Hashable, Value] = {}
        self.distinct: set[Value] = set()
        self.steps_left = _MOST_STEPS_PER_NODE * len(graph.nodes)
        self.changed = False

    def run(self) -> Graph:
        while self.pending:
            node = self._rewired(self.pending.pop())
            if self._is_dead(node):
                self._release(node)
            elif twin := self.kept.get(key := _key(node)):
                self._replace(node, twin.outputs)
            elif not self._try_rules(node):
                self.kept[key] = node
        outputs = tuple(map(self._current, self.graph.outputs))
        return replace(self.graph, nodes=tuple(self.kept.values()), outputs=outputs)

    def _current(self, value: Value) -> Value:
        while value in self.replacements:
            value = self.replacements[value]
        if value.data is None or value in self.distinct:
            return value
        first = self.constants.setdefault(constant_key(value.data), value)
        self.distinct.add(first)
        if first is not value:
            self._redirect(value, first)
        return first

    def _redirect(self, old: Value, new: Value) -> None:
        self.replacements[old] = new
        self.readings[new] += self.readings.pop(old, 0)

    def _rewired(self, node: Node[Op]) -> Node[Op]:
        """The node on the current operands. Their types are the same, so its own are too."""
        op, inputs = node.op, tuple(map(self._current, node.inputs))
        if self.descend and op.subgraphs:
            op = op.with_subgraphs(*(_settle(g, self.book, self.trace) for g in op.subgraphs))
        if op is node.op and inputs == node.inputs:
            return node
        outputs = tuple(Value(value.type, value.name) for value in node.outputs)
        for old, new in zip(node.outputs, outputs, strict=True):
            self._redirect(old, new)
        return Node(op, inputs, outputs, node.origin)

    def _try_rules(self, node: Node[Op]) -> bool:
        if self.trace.is_full or not self.steps_left:
            return False
        self.rewriter.facts.origin = node.origin
        made = self.rewriter.nodes
        for rule in self.book.rules_for(node.op):
            made.clear()
            results = self._ask(rule, node)
            if results is not None:
                self.trace.steps.append(Step(rule.name, node.origin))
                self.steps_left -= 1
                self.readings.update(value for new in made for value in new.inputs)
                self.pending += reversed(made)
                self._replace(node, results)
                return True
        return False

    def _ask(self, rule: Rule, node: Node[Op]) -> tuple[Value, ...] | None:
        try:
            answer = rule.function(self.rewriter, node)
            if answer is None:
                return None
            answer = answer.value if isinstance(answer, Tensor) else answer
            results = (answer,) if isinstance(answer, Value) else answer
            pairs = zip(node.outputs, results, strict=True)
            return results if all(_same_type(old.type, new.type) for old, new in pairs) else None
        except (DataError, LimitError):
            # The node stays, and fails in the usual way if it ever runs.
            return None
        except Error as error:
            cause = f"the rewrite {rule.name} failed: {error.cause}"
            raise InternalError(cause, where=node.origin) from error

    def _replace(self, node: Node[Op], results: Sequence[Value]) -> None:
        self.changed = True
        for old, new in zip(node.outputs, results, strict=True):
            self._redirect(old, new)
        self._release(node)

    def _release(self, node: Node[Op]) -> None:
        """Forget the node's readings, and those of the nodes that only it needed."""
        values = list(node.inputs)
        while values:
            value = values.pop()
            self.readings[value] -= 1
            producer = value.producer
            if producer and self._is_dead(producer) and self.kept.pop(_key(producer), None):
                values += producer.inputs

    def _is_dead(self, node: Node[Op]) -> bool:
        for value in node.outputs:
            if self.readings[value]:
                return False
        return _is_expression(node.op)


def constant_key(data: Array | Deferred) -> Hashable:
    """Equal for equal recipes, small arrays of equal contents, and like views of live memory."""
    if isinstance(data, Deferred):
        return data.key
    is_small = data.nbytes <= LARGEST_MERGED_CONSTANT_BYTES
    return data.dtype, data.shape, data.tobytes() if is_small else (data.ctypes.data, data.strides)


def _is_expression(op: Op) -> bool:
    """Whether the operator does nothing but give results."""
    return op.is_pure and not op.binds


def _key(node: Node[Op]) -> Hashable:
    return (node.op, node.inputs) if _is_expression(node.op) else node


def _same_type(old: TensorType, new: TensorType) -> bool:
    """False where only the sizes at run time could tell. A certain difference is a fault."""
    if old == new:
        return True
    extents = map(dims.equals, old.shape, new.shape)
    if (old.dtype, old.rank) != (new.dtype, new.rank) or any(same is False for same in extents):
        raise InternalError(f"it turned {old} into {new}")
    return False
