"""The plans of one compiled model: finds the one for given inputs, or has it made.

Lowering, rewriting and partitioning are imported where they are used: a warm start needs none.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

from ranvier.devices.protocol import Device, Refusal, is_host
from ranvier.graph import dims
from ranvier.graph.errors import Error, ExpressionError, InputError, InternalError, ShapeError
from ranvier.graph.forks import unforked
from ranvier.graph.source import Argument, NeedsValues, Port, Source
from ranvier.graph.types import show_shape
from ranvier.native import weights
from ranvier.runtime.failures import log_fallback
from ranvier.runtime.guard import guarded
from ranvier.runtime.locks import ForkSafeLock
from ranvier.runtime.plans.plan import Plan
from ranvier.runtime.plans.shelf import Policy, Shelf
from ranvier.runtime.plans.variants import (
    Admission,
    Arguments,
    Arrays,
    DeclaredInputs,
    Variant,
    contents,
    patterns,
)

if TYPE_CHECKING:
    from ranvier.graph.ir import Graph

_MOST_OUTCOMES = 64
_MOST_CHOICES = 1024
_FAILURES_TOLERATED = 3


class Choice(NamedTuple):
    """A plan at concrete sizes. An output's shape is None if it depends on data."""

    plan: Plan
    input_shapes: tuple[tuple[int, ...] | None, ...]
    sizes: dict[str, int]
    output_shapes: tuple[tuple[int, ...] | None, ...]
    # Of the inputs and of the outputs whose shapes are known.
    nbytes: int
    # Whether other values of the inputs might need another plan.
    reads_values: bool


class WaitsForValues(NamedTuple):
    """The variant cannot be lowered without the contents of the inputs at these positions."""

    positions: frozenset[int]


class Fails(NamedTuple):
    """The variant cannot be lowered, though another may serve the same inputs."""

    error: Error


class WaitsForSizes(NamedTuple):
    """No plan serves all of the declared inputs, but one may serve those of a run."""


# What is known of a variant. An admission alone: it lowers, but no inputs have fitted it yet.
Outcome: TypeAlias = "Plan | Admission | WaitsForValues | WaitsForSizes | Fails"


class Plans:
    """Threads share it. Known inputs take no lock; new ones compile one at a time."""

    def __init__(
        self, source: Source, ports: Sequence[Port], devices: Sequence[Device], policy: Policy
    ) -> None:
        self.source, self.name, self.ports, self.policy = source, source.name, tuple(ports), policy
        self.devices, self.hosts = tuple(devices), tuple(filter(is_host, devices))
        self.left_out: dict[str, Refusal] = {}
        self._shelf, self._lock = Shelf(source, policy), ForkSafeLock()
        # The least recently wanted comes first.
        self._outcomes: dict[Hashable, Outcome] = {}
        self._choices: dict[Hashable, Choice | WaitsForValues] = {}
        self._latest: Plan | None = None
        self._failures: dict[str, int] = {}
        self._pieces: WeakKeyDictionary[Plan, list[Graph | Plan]] = WeakKeyDictionary()
        self._declared: Plan | None = None
        self._declared_inputs: tuple[Plan, DeclaredInputs] | None = None
        self._declared = self._plan_declared()

    def declared(self) -> Plan | None:
        """The plan for the declared inputs, unless they say too little to make one."""
        with self._lock:
            if self._declared and self.is_retired(self._declared):
                self._declared = self._plan_declared()
            return self._declared

    def principal(self) -> Plan | None:
        """That plan, or else the latest; None before there is any."""
        return self.declared() or self._latest

    def is_retired(self, plan: Plan) -> bool:
        return not plan.accelerators.isdisjoint(self.left_out)

    def choose(self, arrays: Arrays) -> Choice:
        """The plan for these inputs, which is the same whatever was asked for before."""
        shapes = tuple([None if array is None else array.shape for array in arrays])
        key: Hashable = shapes
        valued: frozenset[int] = frozenset()
        while True:
            found = self._choices.get(key)
            if found is None:
                with self._lock:
                    found = self._choose(arrays, shapes, valued)
                    if len(self._choices) >= _MOST_CHOICES:
                        self._choices.clear()
                    self._choices[key] = found
            if isinstance(found, Choice):
                return found
            if found.positions <= valued:
                names = ", ".join(repr(self.ports[i].name) for i in sorted(found.positions))
                cause = f"the model needs the values of {names}"
                raise InputError(cause, where=self.name, remedy="do not omit these inputs")
            valued |= found.positions
            key = shapes, *((i, contents(arrays[i])) for i in sorted(valued))

    def on_hosts(self, plan: Plan) -> Plan:
        """The plan, made once, that runs the same variant without accelerators."""
        with self._lock:
            found = self._outcome(plan.admission.variant, self.hosts, None)
        if isinstance(found, Fails):
            raise found.error
        assert isinstance(found, Plan)
        return found

    def step_on_hosts(self, plan: Plan, step: int) -> Plan:
        """The plan, made once, that runs one step of another without accelerators."""
        with unforked:
            from ranvier.runtime.plans.preparation import make_plan, step_graphs

        with self._lock:
            if plan not in self._pieces:
                self._pieces[plan] = [*step_graphs(self.source, plan)]
            piece = self._pieces[plan][step]
            if not isinstance(piece, Plan):
                self._shelf.announce_compile(plan.admission.variant, self.hosts)
                options, fallback = self.policy.options, self.policy.fallback
                piece = make_plan(piece, plan.admission, (), self.hosts, options, fallback)[0]
                self._pieces[plan][step] = piece
            return piece

    def report(self, device: str, error: Error | None) -> None:
        """Note how a run went on a device. One that fails run after run is left out."""
        if error is None:
            self._failures.pop(device, None)
            return
        with self._lock:
            self._failures[device] = self._failures.get(device, 0) + 1
            if self._failures[device] < _FAILURES_TOLERATED or device in self.left_out:
                return
            log_fallback(f"{device} keeps failing, and is left out from now on", error)
            self.left_out[device] = Refusal(
                needs="to run without failing",
                found=f"{_FAILURES_TOLERATED} failed runs in a row, the last with: {error.cause}",
                remedy="compile the model again to give it another try",
            )
            self.devices = tuple(d for d in self.devices if d.name != device)
            self._latest = None
            self._choices.clear()

    def _plan_declared(self) -> Plan | None:
        """Compile now, unless that must wait for a rank, an extent or a value."""
        if any(port.shape is None for port in self.ports):
            return None
        arguments = tuple(Argument(port.shape or ()) for port in self.ports)
        verdict = "declared", Variant(arguments).key
        if isinstance(self._recall(verdict, self.devices), WaitsForSizes):
            return None
        found, _ = self._first_that_serves([(arguments, {})], None)
        if not isinstance(found, Fails):
            return found if isinstance(found, Plan) else None

        with unforked:
            from ranvier.runtime.plans.lowering import may_depend_on_sizes

        if not may_depend_on_sizes(self.source, arguments, found.error):
            raise _blamed(found.error, [a.shape for a in arguments], self.source.inputs)
        self._keep(verdict, self.devices, WaitsForSizes())
        return None

    def _choose(
        self, arrays: Arrays, shapes: tuple[tuple[int, ...] | None, ...], valued: frozenset[int]
    ) -> Choice | WaitsForValues:
        found, sizes = self._declared_for(shapes) or self._first_that_serves(
            patterns(self.ports, arrays, valued), arrays
        )
        if isinstance(found, Fails):
            raise _blamed(found.error, shapes, self.ports)
        if isinstance(found, WaitsForValues):
            return found
        self._latest = found
        output_shapes, nbytes = found.outputs_at(sizes)
        nbytes += sum([array.nbytes for array in arrays if array is not None])
        return Choice(found, shapes, sizes, output_shapes, nbytes, bool(valued))

    def _declared_for(
        self, shapes: tuple[tuple[int, ...] | None, ...]
    ) -> tuple[Plan, dict[str, int]] | None:
        """The plan for the declared inputs, where it is the first that would serve."""
        plan = self._declared
        if plan is None or plan.admission.variant.per_item or plan.accelerators:
            return None
        if self._declared_inputs is None or self._declared_inputs[0] is not plan:
            self._declared_inputs = plan, DeclaredInputs(self.ports, plan.admission)
        sizes = self._declared_inputs[1].sizes(shapes)
        return None if sizes is None else (plan, sizes)

    def _first_that_serves(
        self, ways: Iterable[tuple[Arguments, dict[str, int]]], arrays: Arrays | None
    ) -> tuple[Plan | WaitsForValues | Fails, dict[str, int]]:
        # A broken requirement says what would do; failing that, real extents explain most.
        violations: list[Error] = []
        failures: dict[Hashable, Fails] = {}
        explanation = None
        for variant, sizes in self._variants(ways):
            if (key := variant.key) in failures:
                continue
            inputs = None if arrays is None else (arrays, sizes)
            try:
                found = self._outcome(variant, self.devices, inputs)
            except _NotAdmitted as refusal:
                violations += [] if variant.per_item else [refusal.error]
                continue
            if not isinstance(found, Fails):
                # Only now is it known that those failures were the variants' own.
                for failed, failure in failures.items():
                    self._keep(failed, self.devices, failure)
                return found, sizes
            failures[key] = found
            explanation = explanation if variant.per_item else found.error
        error = violations[0] if violations else explanation
        assert error is not None
        return Fails(error), {}

    def _variants(
        self, ways: Iterable[tuple[Arguments, dict[str, int]]]
    ) -> Iterator[tuple[Variant, dict[str, int]]]:
        for arguments, sizes in ways:
            yield Variant(arguments), sizes
            if self.policy.batches:
                yield Variant(arguments, per_item=True), sizes

    def _outcome(
        self,
        variant: Variant,
        devices: Sequence[Device],
        inputs: tuple[Arrays, dict[str, int]] | None,
    ) -> Plan | WaitsForValues | Fails:
        """The variant's plan, which is compiled only for inputs that it admits."""
        key = variant.key
        known = self._recall(key, devices)
        if isinstance(known, Plan | Admission):
            _admit(known if isinstance(known, Admission) else known.admission, inputs)
        if isinstance(known, Plan | WaitsForValues | Fails):
            return known

        with unforked:
            from ranvier.runtime.plans import lowering, preparation

        try:
            lowered = lowering.lower(self.source, variant)
        except NeedsValues as need:
            self._keep(key, devices, waits := WaitsForValues(need.positions))
            return waits
        except Error as error:
            return Fails(error)
        try:
            _admit(admission := lowering.admission(variant, lowered), inputs)
        except _NotAdmitted:
            self._keep(key, devices, admission)
            raise
        self._shelf.announce_compile(variant, devices)
        options, fallback = self.policy.options, self.policy.fallback
        try:
            plan, is_settled = preparation.compile_variant(
                self.source, variant, lowered, devices, options, fallback
            )
        except ExpressionError as error:
            return Fails(error)
        with guarded(self.name):
            are_stored = weights.settle(plan.weights, self.name, self.policy.on_disk)
        self._keep(key, devices, plan, stores=is_settled and are_stored)
        _admit(plan.admission, inputs)
        return plan

    def _recall(self, key: Hashable, devices: Sequence[Device]) -> Outcome | None:
        names = tuple(device.name for device in devices)
        found: object = self._outcomes.pop((key, names), None)
        if found is None:
            found = self._shelf.load(key, devices)
        if not isinstance(found, Plan | Admission | WaitsForValues | WaitsForSizes | Fails):
            return None
        self._keep(key, devices, found, stores=False)
        return found

    def _keep(
        self, key: Hashable, devices: Sequence[Device], outcome: Outcome, stores: bool = True
    ) -> None:
        place = key, tuple(device.name for device in devices)
        if self._outcomes.get(place) is outcome:
            return
        if isinstance(outcome, Fails):
            if stores and isinstance(outcome.error, InternalError):
                log_fallback("a less general plan is used", outcome.error)
            # Its frames would keep a half-built graph alive.
            outcome.error.__traceback__ = outcome.error.__cause__ = outcome.error.__context__ = None
        self._outcomes[place] = outcome
        if len(self._outcomes) > _MOST_OUTCOMES:
            evictable = (old for old, kept in self._outcomes.items() if kept is not self._declared)
            del self._outcomes[next(evictable)]
            self._choices.clear()
        if stores:
            variant = outcome.admission.variant if isinstance(outcome, Plan) else None
            self._shelf.store(key, devices, outcome, variant)


class _NotAdmitted(Exception):
    def __init__(self, error: ShapeError) -> None:
        self.error = error


def _admit(admission: Admission, inputs: tuple[Arrays, dict[str, int]] | None) -> None:
    try:
        if inputs is not None:
            admission.check(*inputs)
    except ShapeError as error:
        raise _NotAdmitted(error) from None


def _blamed(error: Error, shapes: Sequence[dims.Shape | None], ports: Sequence[Port]) -> Error:
    """Make an operator's complaint about shapes name the inputs that led to it."""
    changed = [
        (port, show_shape(shape))
        for port, shape in zip(ports, shapes, strict=True)
        if shape is not None and shape != port.shape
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
