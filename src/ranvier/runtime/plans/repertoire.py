"""The plans of one compiled model: picks one for given inputs, and adds one when none fits."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from ranvier.devices.protocol import Refusal
from ranvier.devices.registry import HOSTS
from ranvier.graph import dims
from ranvier.graph.errors import Error, ExpressionError, InputError, ShapeError
from ranvier.graph.source import Argument, NeedsValues, Port
from ranvier.graph.types import show_shape
from ranvier.runtime.failures import log_fallback
from ranvier.runtime.locks import ForkSafeLock
from ranvier.runtime.plans import variants
from ranvier.runtime.plans.plan import Plan
from ranvier.runtime.plans.planner import Planner
from ranvier.runtime.plans.variants import Arguments, Arrays, Axis, Variant

_MOST_PLANS = 64
_MOST_CHOICES = 1024
_FAILURES_TOLERATED = 3


class Choice(NamedTuple):
    """A plan at concrete sizes. An output's shape is None if it depends on data."""

    plan: Plan
    sizes: dict[str, int]
    shapes: tuple[tuple[int, ...] | None, ...]
    # Of the inputs and of the outputs whose shapes are known.
    nbytes: int


class Repertoire:
    """Threads share it. Known inputs take no lock; new ones compile one at a time."""

    def __init__(self, planner: Planner, ports: Sequence[Port]) -> None:
        self.planner, self.ports, self.name = planner, tuple(ports), planner.source.name
        self.left_out: dict[str, Refusal] = {}
        self._hosts = planner.among(HOSTS)
        self._lock = ForkSafeLock()
        # Older plans are the more specific, and so the faster.
        self._plans: list[Plan] = []
        self._latest: Plan | None = None
        self._choices: dict[Hashable, Choice] = {}
        self._valued: frozenset[int] = frozenset()
        self._resized: set[Axis] = set()
        self._failures: dict[str, int] = {}
        self._declared = self._plan_declared()

    def declared(self) -> Plan | None:
        """The plan for the declared inputs, unless they say too little to make one."""
        with self._lock:
            if self._declared and self._declared.retired:
                self._declared = self._plan_declared()
            return self._declared

    def principal(self) -> Plan | None:
        """That plan, or else the latest; None before there is any."""
        return self.declared() or self._latest

    def signature(self, arrays: Arrays) -> Hashable:
        """Equal for inputs that get the same choice."""
        shapes = tuple([None if array is None else array.shape for array in arrays])
        if not self._valued:
            return shapes
        return shapes, *((i, variants.contents(arrays[i])) for i in self._valued)

    def choose(self, arrays: Arrays) -> Choice:
        choice = self._choices.get(self.signature(arrays))
        if choice is None:
            with self._lock:
                choice = self._choose(arrays)
                if len(self._choices) >= _MOST_CHOICES:
                    self._choices.clear()
                self._choices[self.signature(arrays)] = choice
        return choice

    def rescue(self, plan: Plan, step: int | None) -> Plan:
        """The plan, made once, that runs this step on the host, or for None the whole model."""
        with self._lock:
            if step not in plan.rescues:
                plan.rescues[step] = self._hosts.stand_in(plan, step)
            return plan.rescues[step]

    def report(self, device: str, error: Error | None) -> None:
        """Note how a run went on a device. One that fails run after run is left out."""
        if error is None:
            self._failures.pop(device, None)
            return
        with self._lock:
            self._failures[device] = self._failures.get(device, 0) + 1
            if self._failures[device] >= _FAILURES_TOLERATED and device not in self.left_out:
                self._leave_out(device, error)

    def _leave_out(self, device: str, error: Error) -> None:
        log_fallback(f"{device} keeps failing, and is left out from now on", error)
        self.left_out[device] = Refusal(
            needs="to run without failing",
            found=f"{_FAILURES_TOLERATED} failed runs in a row, the last with: {error.cause}",
            remedy="compile the model again to give it another try",
        )
        self.planner = self.planner.among({d.name for d in self.planner.devices} - {device})
        plans, self._plans = self._plans, []
        for plan in plans:
            plan.retired = any(step.device == device for step in plan.steps)
            if not plan.retired:
                self._plans.append(plan)
            elif None in plan.rescues and self.planner.devices == self._hosts.devices:
                self.planner = self._hosts
                self._plans.append(plan.rescues[None])
        self._latest = next(reversed(self._plans), None)
        self._choices.clear()

    def _plan_declared(self) -> Plan | None:
        """Compile now, unless that must wait for a rank, an extent or a value."""
        shapes = [port.shape for port in self.ports if port.shape is not None]
        if len(shapes) < len(self.ports):
            return None
        arguments = tuple(map(Argument, shapes))
        try:
            plan = _plan(self.planner, _ways(arguments), None)
        except NeedsValues as need:
            self._valued |= need.positions
            return None
        except _Unlowerable as failure:
            from ranvier.runtime.plans.lowering import is_hopeless

            if is_hopeless(self.planner.source, arguments, failure.error):
                error = _blamed(failure.error, arguments, self.planner.source.inputs)
                raise error from error.__cause__
            self.planner.postpone(Variant(arguments), frozenset())
            return None
        self._plans.insert(0, plan)
        return plan

    def _choose(self, arrays: Arrays) -> Choice:
        plan = next((plan for plan in self._plans if _admits(plan, arrays)), None)
        if plan is None:
            plan = self._plan_new(arrays)
            self._plans.append(plan)
        self._latest = plan
        if len(self._plans) > _MOST_PLANS:
            self._plans.remove(next(old for old in self._plans if old is not self._declared))
            self._choices.clear()
        sizes = plan.admission.sizes(arrays)
        outputs = [plan.tensors[slot] for slot in plan.outputs]
        shapes = tuple(output.shape_at(sizes) for output in outputs)
        nbytes = sum(array.nbytes for array in arrays if array is not None)
        for output, shape in zip(outputs, shapes, strict=True):
            nbytes += 0 if shape is None else math.prod(shape) * output.type.dtype.itemsize
        return Choice(plan, sizes, shapes, nbytes)

    def _plan_new(self, arrays: Arrays) -> Plan:
        resized = self._resized.union(variants.resized_axes(self.ports, arrays))
        while True:
            general = variants.generalised(self.ports, arrays, resized, self._valued)
            exact = variants.concrete(arrays, self._valued)
            with_ones = Variant(variants.with_ones_fixed(general, arrays))
            ways = {way.key: way for way in (*_ways(general), with_ones, *_ways(exact))}
            try:
                plan = _plan(self.planner, list(ways.values()), arrays)
            except NeedsValues as need:
                if need.positions <= self._valued:
                    names = ", ".join(repr(self.ports[i].name) for i in sorted(need.positions))
                    raise InputError(
                        f"the model needs the values of {names}",
                        where=self.name,
                        remedy="do not omit these inputs",
                    ) from None
                self._valued |= need.positions
            except _Unlowerable as failure:
                error = _blamed(failure.error, exact, self.ports)
                raise error from error.__cause__
            else:
                self._resized = resized
                return plan


class _Unlowerable(Exception):
    def __init__(self, error: Error) -> None:
        self.error = error


def _blamed(error: Error, arguments: Arguments, ports: Sequence[Port]) -> Error:
    """Make an operator's complaint about shapes name the inputs that led to it."""
    changed = [
        (port, show_shape(argument.shape))
        for port, argument in zip(ports, arguments, strict=True)
        if argument and argument.shape != port.shape
    ]
    if not isinstance(error, ShapeError) or not changed:
        return error
    fixed = [(p, shape) for p, shape in changed if p.shape and dims.static_shape(p.shape)]
    given = " and ".join(f"input {port.name!r} is {shape}" for port, shape in changed)
    wanted = " and ".join(f"{p.name!r} the shape {show_shape(p.shape)}" for p, _ in fixed)
    return ShapeError(
        f"{error.cause} ({given})",
        where=error.where,
        remedy=f"give {wanted}, or export the model at this size" if fixed else error.remedy,
    )


def _ways(arguments: Arguments) -> list[Variant]:
    return [Variant(arguments), Variant(arguments, per_item=True)]


def _admits(plan: Plan, arrays: Arrays | None) -> bool:
    try:
        if arrays is not None:
            plan.admission.sizes(arrays)
    except ShapeError:
        return False
    return True


def _plan(planner: Planner, ways: Sequence[Variant], arrays: Arrays | None) -> Plan:
    """A plan for the first way that takes the arrays, though any compiled already will do."""
    for way in ways:
        found = planner.recall(way)
        if isinstance(found, Plan) and _admits(found, arrays):
            return found
        if isinstance(found, frozenset) and (found or arrays is None):
            raise NeedsValues(found)

    from ranvier.runtime.plans.lowering import admission, lower

    # A broken requirement says what would do; failing that, real extents explain most.
    violations: list[Error] = []
    errors: list[Error] = []
    for way in ways:
        lowered = None
        try:
            lowered = lower(planner.source, way)
            if arrays is not None:
                admission(way, lowered).sizes(arrays)
        except NeedsValues as need:
            planner.postpone(way, need.positions)
            raise
        except Error as error:
            if not way.per_item:
                (errors if lowered is None else violations).append(error)
        else:
            try:
                return planner.compile(way, lowered)
            except ExpressionError as error:
                errors.append(error)
    raise _Unlowerable(violations[0] if violations else errors[-1])
