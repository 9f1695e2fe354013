"""Finds the plan for a variant of a model: in memory, in the cache, or by compiling it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial
from typing import TYPE_CHECKING, cast
from weakref import WeakValueDictionary

from ranvier.devices.protocol import Allocator, Device, Options, Refusal
from ranvier.graph.source import Source
from ranvier.graph.types import Array
from ranvier.native import cache
from ranvier.runtime import memory
from ranvier.runtime.failures import attributed, log_fallback
from ranvier.runtime.guard import guarded
from ranvier.runtime.plans.plan import Plan
from ranvier.runtime.plans.variants import Variant

if TYPE_CHECKING:
    from ranvier.graph.ir import Graph


class Planner:
    """Plans one model for one list of devices.

    Lowering, rewriting and partitioning are imported where they are used: a warm start needs none.
    """

    def __init__(
        self, source: Source, devices: Sequence[Device], options: Options, fallback: bool
    ) -> None:
        self.source, self.devices = source, tuple(devices)
        self.options, self.fallback = options, fallback
        self._plans: WeakValueDictionary[str, Plan] = WeakValueDictionary()

    def among(self, names: Collection[str]) -> Planner:
        """A planner for only these of the devices."""
        devices = [device for device in self.devices if device.name in names]
        return Planner(self.source, devices, self.options, self.fallback)

    def recall(self, variant: Variant) -> Plan | frozenset[int] | None:
        """The plan if there is one; or the inputs whose values lowering was found to need."""
        key = self._key(variant)
        found = self._plans.get(key) or cache.load(key, "plan")
        if isinstance(found, Plan):
            return self._keep(key, found)
        return found if isinstance(found, frozenset) else None

    def postpone(self, variant: Variant, needed: frozenset[int]) -> None:
        """Record that the variant is too general to lower, so that a warm start need not try."""
        cache.store(self._key(variant), "plan", self.source.name, needed)

    def compile(self, variant: Variant, lowered: Graph) -> Plan:
        from ranvier.rewrites import simplify
        from ranvier.runtime.plans.lowering import admission
        from ranvier.runtime.plans.preparation import make_plan

        excluded: dict[str, Refusal] = {}
        with guarded(self.source.name):
            graph = simplify(lowered)
            plan = make_plan(
                graph,
                admission(variant, lowered, graph),
                self.source.operators,
                self.devices,
                self.options,
                excluded,
                self.fallback,
            )
        key = self._key(variant)
        # A device that failed to prepare may do better next time.
        if not excluded:
            cache.store(key, "plan", self.source.name, plan)
        return self._keep(key, plan)

    def stand_in(self, plan: Plan, step: int | None) -> Plan:
        """A plan on these devices for one step of another plan, or for None all of it."""
        variant = plan.admission.variant
        if step is None and isinstance(found := self.recall(variant), Plan):
            return found

        from ranvier.runtime.plans.lowering import lower
        from ranvier.runtime.plans.preparation import make_plan

        if step is None:
            return self.compile(variant, lower(self.source, variant))
        graph = plan.step_graphs[step]
        return make_plan(graph, plan.admission, (), self.devices, self.options, {}, self.fallback)

    def allocator(self, plan: Plan, slot: int) -> memory.Allocate:
        """Allocates for a tensor of the plan: on the device that uses it, if that one can."""
        users = plan.users[slot]
        device = next((d for d in self.devices if d.name in users and hasattr(d, "allocate")), None)

        def allocate(nbytes: int) -> Array:
            if device is not None:
                try:
                    return cast("Allocator", device).allocate(nbytes)
                except Exception as error:
                    log_fallback("host memory is used instead", attributed(error, device.name, ()))
            return memory.aligned_bytes(nbytes)

        return allocate

    def _keep(self, key: str, plan: Plan) -> Plan:
        plan.lower = partial(_simplified, self.source, plan.admission.variant)
        self._plans[key] = plan
        return plan

    def _key(self, variant: Variant) -> str:
        devices = [(device.name, device.version) for device in self.devices]
        model = self.source.fingerprint, self.source.name
        return cache.key(model, variant.key, devices, self.options, self.fallback)


def _simplified(source: Source, variant: Variant) -> Graph:
    from ranvier.rewrites import simplify
    from ranvier.runtime.plans.lowering import lower

    with guarded(source.name):
        return simplify(lower(source, variant))
