"""An execution used as a function: the caller's arrays go in, and new arrays come out.

Small inputs are copied into arrays that stay bound, and large ones are read where they lie. This
is part of `Execution`, kept out of the class because whatever that shows stays supported.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from numpy import ndarray

from ranvier.graph.types import Array
from ranvier.native.builtin import copying
from ranvier.runtime.binding import MOST_COPIED, Binding
from ranvier.runtime.direct import DirectCall
from ranvier.runtime.execution import Execution

_MOST_COPIED_IF_DIRECT = 1 << 15


def _call_with_anything(execution: Execution, given: Sequence[Any]) -> list[Array]:
    if len(given) == 1 and isinstance(given[0], Mapping):
        given = execution._inputs.in_order(given[0])
        if execution._launch is not None and given and type(given[0]) is ndarray:
            return call(execution, given)
    return _call_anew(execution, execution._inputs.each_as_array(given))


def call(
    execution: Execution,
    given: Sequence[Any],
    otherwise: Callable[[Execution, Sequence[Any]], list[Array]] = _call_with_anything,
) -> list[Array]:
    """New arrays for these inputs, keeping nothing of the caller's. One thread uses the execution,
    and in this way only.

    Unless the inputs are arrays like those of the last call, `otherwise` does the work.
    """
    if execution._direct and (outcome := execution._direct.run(given)):
        return outcome if isinstance(outcome, list) else _call_anew(execution, [*given], outcome)
    copies, launch = execution._copies, execution._launch
    if launch and len(given) == len(copies) and all(map(copying.into, copies, given)):
        if status := launch():
            execution._launch = None
            execution._compute(None, status)
        return [*map(copying.of, execution._results)]  # type: ignore[arg-type]
    return otherwise(execution, given)


def _call_anew(
    execution: Execution, arrays: list[Array | None], status: int | None = None
) -> list[Array]:
    """A `status` is that of a direct call on these arrays, which failed."""
    execution._launch, execution._copies = None, []
    binding = execution._switch(execution._plans.choose(arrays))
    execution._direct, is_small = None, _is_better_copied(binding)
    copies = [binding.own(i, a.shape) for i, a in enumerate(arrays) if is_small and a is not None]
    for copy, array in zip(copies, arrays, strict=False):
        copy[...] = array
    execution._arrays = dict(enumerate(copies or arrays))
    try:
        binding.attach(copies or arrays, execution._buffers)
        execution._is_attached = True
        execution._compute(None, status)
        execution._copies = copies
        execution._direct = None if is_small else DirectCall.of(binding, arrays)
        return [output.copy() for output in binding.outputs] if is_small else binding.outputs
    finally:
        if not is_small:
            execution._launch = execution._results = None
            execution._arrays, execution._is_attached = {}, False
            binding.detach(gives_outputs_away=True)


def _is_better_copied(binding: Binding) -> bool:
    choice, plan = binding.choice, binding.plan
    is_direct = len(plan.steps) == 1 and not plan.state and not plan.accelerators
    if None in choice.input_shapes or (is_direct and None in choice.output_shapes):
        return False
    return choice.nbytes <= (_MOST_COPIED_IF_DIRECT if is_direct else MOST_COPIED)
