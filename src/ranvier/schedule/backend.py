"""What the scheduler asks of a back end."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

from ranvier.graph.ir import Node, Value
from ranvier.graph.op import Op
from ranvier.graph.origin import Origin
from ranvier.graph.types import TensorType
from ranvier.schedule.fusion import Fusion, Group, Rules
from ranvier.schedule.statements import Address, Task
from ranvier.schedule.views import View


class Operands(NamedTuple):
    """Where a graph's values are. `locate` gives the address of one that is stored."""

    fusion: Fusion
    locate: Callable[[Value], Address]
    # Gives working memory of a type, for one task.
    reserve: Callable[[TensorType], Address]

    def start(self, view: View) -> Address:
        """The address of a view's first element."""
        assert view.base is not None
        return self.locate(view.base).plus(view.offset * view.base.dtype.itemsize)


class Tasks(Protocol):
    """Chooses the kernel for one task."""

    def group(self, group: Group, destination: View) -> Task: ...

    def copy(self, source: View, destination: View, origin: Origin) -> Task: ...

    def lone(self, node: Node[Op]) -> Task:
        """A node whose operands and results are all dense."""


class Backend(NamedTuple):
    rules: Rules
    tasks: Callable[[Operands], Tasks]
    # How many threads share a pipeline. Zero if the back end runs none.
    pipeline_threads: int = 0
    # Whether it keeps large constants in a store of its own, apart from the step's.
    has_store: bool = False
    # One core's second-level cache, which a pipeline should fit.
    cache_bytes: int = 0
