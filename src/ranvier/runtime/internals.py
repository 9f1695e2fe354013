"""What the drop-ins may ask of an `Execution`, and its users may not."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ranvier.graph.types import Array
from ranvier.runtime.execution import Execution
from ranvier.runtime.plans.selection import Choice
from ranvier.runtime.state import State


def repeater(execution: Execution) -> Callable[[], Sequence[Array]]:
    """`compute` for a caller that asks for no timing, which then gives the outputs."""
    idle = execution._idle

    def repeat() -> Sequence[Array]:
        try:
            del idle[0]
        except IndexError:
            execution._claim("start a run")
        try:
            launch = execution._launch
            if launch is None:
                execution._begin(None)
                execution._compute(None)
            elif status := launch():
                execution._compute(None, status)
            return execution._results  # type: ignore[return-value]
        except BaseException:
            execution._results = execution._launch = None
            raise
        finally:
            idle.append(None)

    return repeat


def prepare(execution: Execution) -> tuple[Sequence[Array | None], bool]:
    """Do all that comes before a run. Gives the arrays that it will write, with None where a shape
    depends on data, and whether runs may write to others."""
    binding = execution._bind()
    binding.declare_state()
    return binding.outputs, binding.choice.reads_values or None in binding.choice.output_shapes


def abandon(execution: Execution) -> None:
    """From any thread, stop the run in progress, or about to begin, and every later one."""
    execution._is_abandoned = True
    execution._stop()


def choice_for(execution: Execution, arrays: Sequence[Array | None]) -> Choice:
    """The plan that these inputs would run on, and the shapes that it would give."""
    return execution._plans.choose(arrays)


def use_state(execution: Execution, state: State) -> None:
    execution._use_state(state)
