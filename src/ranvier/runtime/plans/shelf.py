"""A model's plans in the cache, and why one that is wanted is not there.

A plan is kept for the processor, the threads and the file's name that it was made for. One that is
compiled ahead goes by less, so that it serves other machines: an instruction set, and a number of
threads of which any fewer may be used.
"""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterator, Sequence
from itertools import chain, product
from typing import Any, NamedTuple

from ranvier.devices.protocol import Device, Options
from ranvier.graph.errors import InputError, StateError, printable
from ranvier.graph.forks import unforked
from ranvier.graph.source import Argument, Source
from ranvier.graph.types import show_shape
from ranvier.native import cache, versions, weights
from ranvier.runtime.plans.variants import Variant

THREADS_AHEAD = (1, 4, 16, 64)
_KIND = "plan"


class Policy(NamedTuple):
    """How a model may be planned."""

    options: Options
    fallback: bool
    # Whether a batch that the graph does not take is run item by item.
    batches: bool
    # Whether plans, which hold weights, may be written to the cache.
    on_disk: bool
    # Whether they are written for other machines.
    ahead: bool = False


class Shelf:
    def __init__(self, source: Source, policy: Policy) -> None:
        self._source, self._policy = source, policy

    def load(self, what: Hashable, devices: Sequence[Device]) -> object:
        own = self._own_key(what, devices)
        for key in chain([own], () if self._policy.ahead else self._keys_ahead(what, devices)):
            if (found := cache.load(key, _KIND)) is not None:
                cache.hold(key, _KIND, self)
                return found
        return None

    def store(
        self, what: Hashable, devices: Sequence[Device], outcome: object, variant: Variant | None
    ) -> None:
        """`variant` is given for a plan, which a later miss may then be compared with."""
        if self._policy.on_disk:
            key, name = self._own_key(what, devices), self._source.name
            note = self._describe(variant, devices) if variant else None
            reducers: dict[type, Any] = {weights.Weight: weights.by_reference}
            cache.hold(key, _KIND, self)
            cache.store(key, _KIND, name, outcome, reducers, note)

    def announce_compile(self, variant: Variant, devices: Sequence[Device]) -> None:
        """Log why the cache has no such plan, or raise that if compiling is forbidden."""
        with unforked:
            import logging

        logger, name = logging.getLogger("ranvier"), self._source.name
        if not self._policy.ahead and _is_compiling_forbidden():
            raise StateError(
                f"it must be compiled, but RANVIER_COMPILE is never: {self._why(variant, devices)}",
                where=name,
                remedy="add it to that folder with `ranvier compile`",
            )
        if logger.isEnabledFor(logging.INFO):
            logger.info(printable(f"compiling {name}: {self._why(variant, devices)}"))

    def _own_key(self, what: Hashable, devices: Sequence[Device]) -> str:
        if self._policy.ahead:
            return next(self._keys_ahead(what, devices))
        machine = [(device.name, device.version) for device in devices]
        model = self._source.fingerprint, self._source.name
        return cache.key(model, what, machine, self._policy.options, self._policy.fallback)

    def _keys_ahead(self, what: Hashable, devices: Sequence[Device]) -> Iterator[str]:
        """The best first. Each is worked out only when the one before it has missed."""
        options = self._policy.options._replace(threads=self._threads_ahead())
        for machine in product(*map(_portable_versions, devices)):
            yield cache.key(self._source.fingerprint, what, machine, options, self._policy.fallback)

    def _threads_ahead(self) -> int:
        enough = (count for count in THREADS_AHEAD if count >= self._policy.options.threads)
        return next(enough, THREADS_AHEAD[-1])

    def _describe(self, variant: Variant, devices: Sequence[Device]) -> dict[str, str]:
        options, ahead = self._policy.options, self._policy.ahead
        inputs = ", ".join(map(_shown, variant.arguments))
        machine = (_portable_versions(d)[0] if ahead else (d.name, d.version) for d in devices)
        return {
            "name": self._source.name,
            "model contents": cache.digest(self._source.fingerprint.encode())[:12],
            "Ranvier build": cache.code_version()[:12],
            **versions.of_the_rest(),
            "inputs": f"{inputs}, item by item" if variant.per_item else inputs,
            "devices": ", ".join(map(" ".join, machine)),
            "threads": "any" if ahead else str(options.threads),
            "precision": options.precision,
            "profiling": str(options.profile),
            "fallback": str(self._policy.fallback),
        }

    def _why(self, variant: Variant, devices: Sequence[Device]) -> str:
        """What the nearest plan in the cache differs in."""
        if not cache.size_limit():
            return "RANVIER_CACHE_MB turns the cache off"
        wanted, folder = self._describe(variant, devices), cache.directory()
        runnable = {
            ", ".join(map(" ".join, machine))
            for machine in product(*map(_portable_versions, devices))
        }

        def differences(note: dict[str, str]) -> list[str]:
            expected = dict(wanted)
            if note["threads"] == "any":
                del expected["name"], expected["threads"]
                if note["devices"] in runnable:
                    del expected["devices"]
            return [
                f"{field} {note[field]}, not {value}"
                for field, value in expected.items()
                if note.get(field, value) != value
            ]

        notes, unread = cache.notes(_KIND)
        ours = [n for n in notes if any(n[f] == wanted[f] for f in ("name", "model contents"))]
        if ours:
            nearest = min(map(differences, ours), key=len)
            fault = f"is for {'; '.join(nearest)}" if nearest else "has lost its weights"
            return f"the plan in {folder} {fault}"
        if unread:
            return f"the plans in {folder} are damaged, or another user could write them"
        return f"{folder} has no plan for this model"


def _shown(argument: Argument | None) -> str:
    if argument is None:
        return "omitted"
    return show_shape(argument.shape) + ("" if argument.value is None else " of given values")


def _portable_versions(device: Device) -> list[tuple[str, str]]:
    """What code for this device may have been made for, the best first."""
    return [(device.name, version) for version in getattr(device, "runs", [device.version])]


def _is_compiling_forbidden() -> bool:
    chosen = os.environ.get("RANVIER_COMPILE", "").strip().lower()
    if chosen not in ("", "never"):
        raise InputError(f"RANVIER_COMPILE is {chosen!r}", remedy="set it to never, or unset it")
    return chosen == "never"
