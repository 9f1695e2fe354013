"""An execution used as a function: the caller's arrays go in, and new arrays come out.

Small inputs are copied into arrays that stay bound, and large ones are read where they lie. Nothing
of the caller's is kept. One thread uses the execution, and in this way only. This is part of
`Execution`, kept out of the class because whatever that shows stays supported.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import zip_longest
from typing import Any

from numpy import ndarray

from ranvier.graph.types import Array
from ranvier.runtime import memory
from ranvier.runtime.binding import MOST_COPIED, Binding
from ranvier.runtime.execution import Execution
from ranvier.runtime.plans.selection import Choice
from ranvier.runtime.plans.variants import Arrays
from ranvier.runtime.repeats import CopyingRepeat, DirectRepeat, Repeat

_MOST_COPIED_IF_DIRECT = 1 << 15
_MOST_REPEATS = 256


def call(execution: Execution, values: Sequence[Any]) -> list[Array]:
    """The outputs for one value of any kind for each input."""
    if (outputs := repeat(execution, values)) is not None:
        return outputs
    arrays = execution._inputs.arrays(values)
    if (outputs := repeat(execution, arrays)) is not None:
        return outputs
    return _call_on(execution, execution._switch(execution._plans.choose(arrays)), arrays)


def call_into(execution: Execution, choice: Choice, arrays: Arrays, targets: Arrays) -> list[Array]:
    """`call`, which may write outputs to their targets. Each of those is bindable, is like its
    output, and overlaps nothing but an input that the plan's one step updates in place."""
    known = execution._repeats.get(choice.input_shapes)
    if isinstance(known, DirectRepeat) and (outputs := known.run(arrays, targets)):
        return outputs
    return _call_on(execution, execution._switch(choice), arrays, targets=targets)


def repeat(execution: Execution, values: Sequence[Any]) -> list[Array] | None:
    """`call`, if the values are arrays like those of an earlier one."""
    known = execution._latest_repeat
    outcome = known.run(values) if known else None
    if outcome is None:
        shapes = tuple([x.shape if type(x) is ndarray else None for x in values])
        if known := execution._repeats.get(shapes):
            execution._latest_repeat, outcome = known, known.run(values)
    if type(outcome) is int and isinstance(known, CopyingRepeat):
        execution._binding = known.binding
        return _call_on(execution, known.binding, values, outcome)
    return outcome  # type: ignore[return-value]


def _call_on(
    execution: Execution,
    binding: Binding,
    arrays: Sequence[Any],
    status: int | None = None,
    targets: Arrays = (),
) -> list[Array]:
    """A `status` is that of a repeat on these arrays, which failed."""
    # A repeat shares the binding's call, so it exists only while the binding is detached.
    shapes, execution._latest_repeat = binding.choice.input_shapes, None
    execution._repeats.pop(shapes, None)
    if is_copied := _is_better_copied(binding):
        given, arrays, targets = arrays, [binding.own(i, x.shape) for i, x in enumerate(arrays)], ()
        for own, array in zip(arrays, given, strict=True):
            own[...] = array
    buffers = [None if y is None else memory.region(y) for y in targets]
    try:
        execution._arrays = dict(enumerate(arrays))
        binding.attach(arrays, buffers or execution._buffers)
        execution._is_attached = True
        execution._compute(None, status)
        launch, outputs = execution._launch, binding.outputs
        host = binding.host_call() if launch and not binding.staged and None not in shapes else None
    finally:
        execution._arrays, execution._is_attached = {}, False
        execution._launch = execution._results = None
        binding.detach(gives_outputs_away=not is_copied)
    if is_copied:
        if launch:
            _remember(execution, shapes, CopyingRepeat(binding, launch, arrays, outputs))
        return [output.copy() for output in outputs]
    if host:
        _remember(execution, shapes, DirectRepeat(binding.plan.steps[0], host, arrays, outputs))
    return [y if target is None else target for y, target in zip_longest(outputs, targets)]


def _remember(execution: Execution, shapes: Hashable, known: Repeat) -> None:
    execution._repeats[shapes] = execution._latest_repeat = known
    if len(execution._repeats) > _MOST_REPEATS:
        del execution._repeats[next(iter(execution._repeats))]


def _is_better_copied(binding: Binding) -> bool:
    choice, plan = binding.choice, binding.plan
    is_direct = len(plan.steps) == 1 and not plan.state and not plan.accelerators
    if None in choice.input_shapes or (is_direct and None in choice.output_shapes):
        return False
    return choice.nbytes <= (_MOST_COPIED_IF_DIRECT if is_direct else MOST_COPIED)
