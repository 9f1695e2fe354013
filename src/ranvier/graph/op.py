"""The base of core operators, and the two that turn sizes into tensors and back."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from ranvier.graph import dims
from ranvier.graph.dims import Dim, Expr, Shape
from ranvier.graph.errors import DataError
from ranvier.graph.facts import Facts
from ranvier.graph.types import Array, DType, TensorType, is_integer

if TYPE_CHECKING:
    from ranvier.graph.ir import Graph

SIZE_OUT_OF_RANGE = "a size or position read from a tensor is out of range"
# What one turn of a Python loop costs, in the steps that NumPy takes for one element.
PYTHON_STEP = 2000


@dataclass
class Context:
    """What a reference run knows beyond its arrays."""

    sizes: dict[str, int] = field(default_factory=dict)
    loop_timeout: float | None = None
    # Called before each node. It raises to stop the run.
    poll: Callable[[], None] = lambda: None


@dataclass(frozen=True)
class Op:
    """A core operator. Its fields are its attributes, and may hold symbolic dimensions.

    A subclass defines `infer(facts, *types)`, its shape rule, and `reference(*arrays)`, its
    meaning in the plainest NumPy. Either returns a tuple if there are several results.
    """

    infer: ClassVar[Callable[..., TensorType | tuple[TensorType, ...]]]
    reference: ClassVar[Callable[..., Any]]
    # A pure operator may be folded, merged with its twin, or dropped when its results are unused.
    is_pure: ClassVar[bool] = True

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def binds(self) -> tuple[Expr, ...]:
        """The symbols that get their values from data when this operator runs."""
        return ()

    @property
    def subgraphs(self) -> tuple[Graph, ...]:
        return ()

    def with_subgraphs(self, *subgraphs: Graph) -> Self:
        return self

    @property
    def symbols(self) -> frozenset[str]:
        """The symbols that the attributes and subgraphs read."""
        found = dims.symbols_of(_expressions(tuple(vars(self).values())))
        found = found.union(*(graph.free_symbols for graph in self.subgraphs))
        return found - dims.symbols_of(self.binds)

    def substitute(self, sizes: Mapping[str, Dim]) -> Self:
        """The operator with these symbols replaced in its attributes and subgraphs."""
        known = {name: sizes[name] for name in self.symbols if name in sizes} if sizes else {}
        if not known:
            return self
        op = replace(self, **{k: _substituted(v, known) for k, v in vars(self).items()})
        return op.with_subgraphs(*(graph.substitute(known) for graph in self.subgraphs))

    def symbolic(self, *contents: Array) -> Array | None:
        """The result for operands that are object arrays of dimensions, if it can be told."""
        return None

    def multiply_accumulates(self, *operands: TensorType, result: TensorType) -> Dim:
        return 0

    def reference_work(self, *operands_and_results: TensorType) -> Dim:
        """The steps that `reference` takes, where they may be far more than the elements."""
        return 0

    def run(self, context: Context, *arrays: Array) -> tuple[Array, ...]:
        """Compute the results. Operators that bind symbols or hold graphs override this."""
        results = self.substitute(context.sizes).reference(*arrays)
        return tuple(map(np.asarray, results if isinstance(results, tuple) else (results,)))


@dataclass(frozen=True)
class Sizes(Op):
    """A small integer tensor whose elements are dimensions."""

    contents: Shape
    shape: tuple[int, ...]
    dtype: DType

    def infer(self, facts: Facts) -> TensorType:
        return TensorType(self.dtype, self.shape)

    def reference(self) -> Array:
        return np.array(self.contents, np.int64).astype(self.dtype).reshape(self.shape)


@dataclass(frozen=True)
class ReadSizes(Op):
    """Bind a symbol to each element of a small integer tensor. It has no results."""

    targets: tuple[Expr, ...]

    @property
    def binds(self) -> tuple[Expr, ...]:
        return self.targets

    def infer(self, facts: Facts, x: TensorType) -> tuple[()]:
        facts.require(is_integer(x.dtype), because=f"sizes must be integers, not {x.dtype}")
        facts.equal(x.size, len(self.targets), because="the number of sizes is fixed")
        return ()

    def run(self, context: Context, *arrays: Array) -> tuple[Array, ...]:
        for target, value in zip(self.targets, arrays[0].ravel().tolist(), strict=True):
            if not target.range[0] <= value <= target.range[1]:
                raise DataError(f"{SIZE_OUT_OF_RANGE}: {value}")
            context.sizes[str(target)] = value
        return ()


def _expressions(attribute: object) -> Iterator[Expr]:
    if isinstance(attribute, Expr):
        yield attribute
    elif isinstance(attribute, tuple):
        for item in attribute:
            yield from _expressions(item)


def _substituted(attribute: Any, sizes: Mapping[str, Dim]) -> Any:
    if isinstance(attribute, Expr):
        return dims.substitute(attribute, sizes)
    if isinstance(attribute, tuple):
        items = [_substituted(item, sizes) for item in attribute]
        return getattr(attribute, "_make", tuple)(items)
    return attribute
