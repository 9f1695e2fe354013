"""A model compiled for a list of devices."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from ranvier.devices import registry
from ranvier.devices.protocol import Device, Options
from ranvier.graph import dims
from ranvier.graph.errors import DeviceError, InputError, StateError
from ranvier.graph.source import Port, Source
from ranvier.graph.types import Array
from ranvier.runtime import memory
from ranvier.runtime.engine import Engine
from ranvier.runtime.execution import Execution
from ranvier.runtime.failures import log_fallback
from ranvier.runtime.guard import out_of_memory
from ranvier.runtime.plans.plan import Placement, Plan
from ranvier.runtime.plans.planner import Planner
from ranvier.runtime.plans.repertoire import Repertoire
from ranvier.runtime.ports import Key, Ports, expect_seconds
from ranvier.runtime.runner import Runner
from ranvier.runtime.threads import default_threads

LOOP_TIMEOUT = 2.0
_LONGEST_LOOP = 1e9
_MOST_THREADS = 1024


class Settings(NamedTuple):
    """What the caller asked for. Another machine may resolve the defaults differently."""

    inputs: tuple[Port, ...]
    devices: Sequence[str | Device] | None = None
    threads: int | None = None
    fallback: bool = True
    profile: bool = False
    loop_timeout: float | None = LOOP_TIMEOUT


class CompiledModel:
    """Made by `Model.compile`. Any number of threads may use it at once."""

    def __init__(self, source: Source, settings: Settings) -> None:
        self._source, self._settings = source, settings
        self.name, self.inputs = source.name, settings.inputs
        self.threads = _thread_count(settings.threads)
        devices = resolve_devices(settings.devices, settings.fallback)
        self.devices = tuple(device.name for device in devices)
        options = Options(self.threads, settings.profile)
        planner = Planner(source, devices, options, settings.fallback)
        self._repertoire = Repertoire(planner, self.inputs)
        self._inputs = Ports(self.inputs, "input", self.name)
        self._outputs = Ports(source.outputs, "output", self.name)
        self._runners: deque[Runner] = deque()

    @property
    def outputs(self) -> tuple[Port, ...]:
        """The model's outputs, with the shapes that follow from `inputs`."""
        plan = self._repertoire.declared()
        if plan is None:
            return self._outputs.all
        shapes = (plan.tensors[slot].type.shape for slot in plan.outputs)
        return tuple(p._replace(shape=s) for p, s in zip(self._outputs.all, shapes, strict=False))

    @property
    def placement(self) -> list[Placement]:
        """Where each operator runs. If planning waits for the first run, so does the answer:
        until then it is the preferred device."""
        plan = self._repertoire.principal()
        if plan is None:
            operators = self._source.operators
            return [Placement(o.position, o.operator, self.devices[0], {}) for o in operators]
        left_out = self._repertoire.left_out
        return [entry._replace(refusals=left_out | entry.refusals) for entry in plan.placement]

    def run(self, *inputs: Any) -> list[Array]:
        """The outputs, as new arrays, for inputs in the model's order or in one mapping.

        Every call starts from the model's initial state. To carry state on, use an execution.
        """
        try:
            runner = self._runners.pop()
        except IndexError:
            engine = Engine(self._repertoire, self._settings.loop_timeout)
            runner = Runner(engine, self._inputs, len(self._outputs.all))
        try:
            return runner.repeat(inputs) or runner.run(inputs)
        except MemoryError as error:
            raise out_of_memory(self.name) from error
        finally:
            self._runners.append(runner)

    def execution(self, loop_timeout: float | None = LOOP_TIMEOUT) -> Execution:
        """A reusable execution, in which no while loop may take over `loop_timeout` seconds."""
        if loop_timeout is not None:
            expect_seconds(loop_timeout, "loop_timeout", self.name)
            loop_timeout = min(max(loop_timeout, 0), _LONGEST_LOOP)
        return Execution(Engine(self._repertoire, loop_timeout), self._inputs, self._outputs)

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
        return memory.zeros(shape, type.dtype, self._repertoire.planner.allocator(plan, slot))

    def _principal_plan(self) -> Plan:
        plan = self._repertoire.principal()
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


def resolve_devices(names: Sequence[str | Device] | None, fallback: bool) -> list[Device]:
    """The named devices, followed by the hosts if they may be fallen back to."""
    if names is None:
        names = [] if fallback else [registry.CPU]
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
        # Nothing gets past the reference device, so a later one would only cost its import.
        if host not in devices and registry.REFERENCE not in devices:
            try:
                devices[host] = registry.find(host)
            except DeviceError as error:
                log_fallback(f"{host} is left out", error)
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
