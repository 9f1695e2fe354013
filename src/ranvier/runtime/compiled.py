"""A model compiled for a list of devices."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, NamedTuple, cast

from numpy import ndarray

from ranvier.devices import registry
from ranvier.devices.protocol import Device, Options, is_last_resort
from ranvier.graph import dims
from ranvier.graph.errors import InputError, StateError
from ranvier.graph.source import Port, Source, conventions_of
from ranvier.graph.types import Array
from ranvier.runtime import residence
from ranvier.runtime.calls import call
from ranvier.runtime.execution import Execution
from ranvier.runtime.guard import out_of_memory
from ranvier.runtime.plans.plan import Placement, Plan
from ranvier.runtime.plans.selection import Plans
from ranvier.runtime.plans.shelf import Policy
from ranvier.runtime.ports import Key, Ports, expect_seconds
from ranvier.runtime.precision import resolve_precision
from ranvier.runtime.strings import StringExecution
from ranvier.runtime.threads import default_threads

_MOST_THREADS = 1024


class Default(Enum):
    OF_THE_FORMAT = "that of the model's format"


class Settings(NamedTuple):
    """What the caller asked for. Another machine may resolve the defaults differently."""

    inputs: tuple[Port, ...]
    devices: Sequence[str | Device] | None = None
    threads: int | None = None
    fallback: bool = True
    profile: bool = False
    # Whether a batch that the graph does not take is run item by item.
    batches: bool = True
    precision: str | None = None
    # Whether the plans are written to the cache for other machines.
    ahead: bool = False


class CompiledModel:
    """Made by `Model.compile`. Any number of threads may use it at once."""

    def __init__(self, source: Source, settings: Settings) -> None:
        is_relaxed = conventions_of(source).is_relaxed
        self.precision = resolve_precision(settings.precision, is_relaxed=is_relaxed)
        # Results depend on the precision, so the receiver of a pickle does not choose it again.
        self._source, self._settings = source, settings._replace(precision=self.precision)
        self.name, self.inputs = source.name, settings.inputs
        self.threads = _thread_count(settings.threads)
        devices = _resolve_devices(settings.devices, settings.fallback)
        self.devices = tuple(device.name for device in devices)
        # Weights that came from memory, as decrypted ones do, must not reach the disk.
        on_disk = getattr(source, "is_on_disk", False)
        options = Options(self.threads, settings.profile, self.precision)
        policy = Policy(options, settings.fallback, settings.batches, on_disk, settings.ahead)
        self._plans = Plans(source, self.inputs, devices, policy)
        self._inputs = Ports(self.inputs, "input", self.name)
        self._outputs = Ports(source.outputs, "output", self.name)
        self._loop_timeout = conventions_of(source).loop_timeout
        has_strings = any(port.vocabulary for port in (*self.inputs, *source.outputs))
        self._kind = StringExecution if has_strings else Execution
        self._call: Callable[..., list[Array]] = StringExecution.call if has_strings else call
        # Those that `run` is not using.
        self._executions: deque[Execution] = deque()

    @property
    def outputs(self) -> tuple[Port, ...]:
        """The model's outputs, with the shapes that follow from `inputs`."""
        plan = self._plans.declared()
        if plan is None:
            return self._outputs.all
        unranked = {position for position, _ in plan.ranks}
        return tuple(
            port._replace(shape=None if i in unranked else plan.tensors[plan.outputs[i]].type.shape)
            for i, port in enumerate(self._outputs.all)
        )

    @property
    def placement(self) -> list[Placement]:
        """Where each operator runs. If planning waits for the first run, so does the answer:
        until then it is the preferred device."""
        plan = self._plans.principal()
        if plan is None:
            operators, device = self._source.operators, self._plans.devices[0].name
            return [Placement(o.position, o.operator, device, {}) for o in operators]
        left_out = self._plans.left_out
        return [entry._replace(refusals=left_out | entry.refusals) for entry in plan.placement]

    def run(self, *inputs: Any) -> list[Array]:
        """The outputs, as new arrays, for inputs in the model's order or in one mapping.

        Every call starts from the model's initial state. To carry state on, use an execution.
        """
        may_be_named = len(inputs) == 1 and type(inputs[0]) is not ndarray
        values = self._inputs.in_order(inputs) if may_be_named else inputs
        try:
            execution = self._executions.pop()
        except IndexError:
            edges = self._inputs, self._outputs
            execution = self._kind(self._plans, *edges, self._loop_timeout, keeps_state=False)
        try:
            return self._call(execution, values)
        except MemoryError as error:
            raise out_of_memory(self.name, error) from error
        finally:
            self._executions.append(execution)

    def execution(self, loop_timeout: float | Default | None = Default.OF_THE_FORMAT) -> Execution:
        """A reusable execution, in which no while loop may take over `loop_timeout` seconds.

        None or 0 is no limit, which is the default except for a model from `ranvier.nnapi`.
        """
        if isinstance(loop_timeout, Default):
            loop_timeout = self._loop_timeout
        elif loop_timeout is not None:
            expect_seconds(loop_timeout, "loop_timeout", self.name)
            if loop_timeout < 0:
                cause, remedy = f"loop_timeout is {loop_timeout}", "give seconds, or None"
                raise InputError(cause, where=self.name, remedy=remedy)
        return self._kind(self._plans, self._inputs, self._outputs, loop_timeout)

    def allocate(self, *, input: Key | None = None, output: Key | None = None) -> Array:
        """Zeros for this input or output, in the memory of the device that uses it.

        Bound to one execution's output and another's input, the tensor stays on the device.
        """
        plan = self._principal_plan()
        if input is not None and output is None:
            slot = plan.inputs[self._inputs.position(input)]
        elif output is not None and input is None:
            slot = plan.outputs[self._outputs.position(output)]
        else:
            raise InputError(
                "a tensor needs one role", where=self.name, remedy="give `input` or `output`"
            )
        type = plan.tensors[slot].type
        shape = dims.static_shape(type.shape)
        if shape is None:
            raise InputError(
                f"the size of {type} is not known", where=self.name, remedy="compile with `shapes`"
            )
        home = residence.home_of(plan, self._plans.devices, slot)
        array = residence.addressable(shape, type.dtype, home)
        array[...] = 0
        return array

    def _principal_plan(self) -> Plan:
        plan = self._plans.principal()
        if plan is None:
            raise StateError(
                "the model cannot be planned until its inputs' shapes or values are known",
                where=self.name,
                remedy="give fixed shapes, or run it first",
            )
        return plan

    def __reduce__(self) -> tuple[Any, ...]:
        # Code is made for one processor, so the receiver compiles for its own, or finds it cached.
        return CompiledModel, (self._source, self._settings)

    def __repr__(self) -> str:
        return f"<{self.name!r} compiled for {', '.join(self.devices)}>"


def _resolve_devices(names: Sequence[str | Device] | None, fallback: bool) -> list[Device]:
    """The named devices, followed by the hosts if they may be fallen back to."""
    if names is None:
        names = [registry.HOSTS[0]]
    elif isinstance(names, str):
        names = [names]
    elif not isinstance(names, list | tuple) or not names:
        raise InputError(
            f"devices is {names!r}", where="compile", remedy="give a list of names, such as ['cpu']"
        )
    devices: dict[str, Device] = {}
    for name in names:
        is_name = isinstance(name, str) or not hasattr(name, "prepare")
        device = registry.find(str(name)) if is_name else cast("Device", name)
        if device.name in devices:
            raise InputError(
                f"device {device.name!r} is named twice", where="compile", remedy="name it once"
            )
        devices[device.name] = device
    for host in registry.HOSTS if fallback else ():
        # Nothing gets past the last resort, so a later device would only cost its import.
        if host not in devices and not any(map(is_last_resort, devices.values())):
            devices[host] = registry.find(host)
    return list(devices.values())


def _thread_count(threads: Any) -> int:
    if threads is None:
        return default_threads()
    if not hasattr(threads, "__index__") or not 1 <= threads <= _MOST_THREADS:
        raise InputError(
            f"threads is {threads!r}",
            where="compile",
            remedy=f"give a whole number from 1 to {_MOST_THREADS}, or None for the default",
        )
    return int(threads)
