"""Runs a bound plan to the end, falling back to the host when a device fails.

| What failed | What happens |
| --- | --- |
| the data, a shape, a deadline | the error: no device would do better |
| anything in a plan that is all on the host | the error |
| an accelerator's step, among others | that step runs on the host; if that fails too, as below |
| the only step, or a host's step | the whole model runs on the host, and that result is final |
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ranvier.devices.protocol import Control, Sample, stopped
from ranvier.devices.registry import CPU, HOSTS
from ranvier.graph.errors import Error
from ranvier.graph.types import Array
from ranvier.runtime.binding import Binding, Scratch
from ranvier.runtime.failures import Fallback, is_device_fault, log_fallback
from ranvier.runtime.plans.plan import Plan
from ranvier.runtime.plans.repertoire import Repertoire
from ranvier.runtime.state import State


class StepTiming(NamedTuple):
    """Seconds on the hardware, if the device can tell, and in its driver, which includes those."""

    device: str
    hardware: float | None
    driver: float


class Timing(NamedTuple):
    """The sums over a run's steps. Attempts that failed are not counted."""

    hardware: float | None
    driver: float
    steps: tuple[StepTiming, ...]


class Engine:
    """What one execution keeps whatever arrays are bound: working memory, state and a stop flag."""

    def __init__(self, repertoire: Repertoire, loop_timeout: float | None) -> None:
        self.repertoire, self.state = repertoire, State()
        self.control = Control(0, round((loop_timeout or 0) * 1e9))
        self.fallbacks: list[Fallback] = []
        self._scratches: WeakKeyDictionary[Plan, Scratch] = WeakKeyDictionary()
        # The stand-ins for the steps that failed in the last run.
        self._rescues: dict[int, Binding] = {}

    def bind(
        self,
        plan: Plan,
        sizes: Mapping[str, int],
        inputs: Sequence[Array],
        outputs: Sequence[Array | None],
    ) -> Binding:
        if plan not in self._scratches:
            self._scratches[plan] = Scratch(self.control)
        return Binding(plan, self._scratches[plan], sizes, inputs, outputs)

    def run(self, binding: Binding) -> Binding:
        """The binding that holds the results: this one, unless the whole model ran again."""
        if self.fallbacks:
            self.fallbacks, self._rescues = [], {}
        accelerators = binding.plan.accelerators
        if not accelerators or not self.repertoire.planner.fallback:
            return self._run_steps(binding)
        try:
            finished = self._run_with_fallback(binding)
        finally:
            failures = {fallback.device: fallback.error for fallback in self.fallbacks}
            for device in accelerators & failures.keys():
                self.repertoire.report(device, failures[device])
        for device in accelerators - failures.keys() if finished is binding else ():
            self.repertoire.report(device, None)
        return finished

    def timing(self, binding: Binding) -> Timing:
        """Of the last run, given the binding that it returned."""
        steps: list[StepTiming] = []
        for number in range(len(binding.plan.steps)):
            rescue = self._rescues.get(number)
            ran = [(rescue, n) for n in range(len(rescue.plan.steps))] if rescue else []
            steps += (_step_timing(*step) for step in ran or [(binding, number)])
        known = [step.hardware for step in steps if step.hardware is not None]
        hardware = sum(known) if len(known) == len(steps) else None
        return Timing(hardware, sum(step.driver for step in steps), tuple(steps))

    def samples(self) -> list[tuple[str, Sample]]:
        return [
            (plan.steps[number].device, sample)
            for plan, scratch in self._scratches.items()
            for number, workspace in sorted(scratch.workspaces.items())
            for sample in workspace.samples()
        ]

    def _run_steps(self, binding: Binding) -> Binding:
        for number in range(len(binding.plan.steps)):
            if self.control.stop:
                raise stopped()
            binding.run_step(number)
        return binding

    def _run_with_fallback(self, binding: Binding) -> Binding:
        steps = binding.plan.steps
        for number, step in enumerate(steps):
            if self.control.stop:
                raise stopped()
            try:
                binding.run_step(number)
            except Error as error:
                if not is_device_fault(error, step.device):
                    raise
                if len(steps) == 1 or step.device in HOSTS:
                    return self._rerun_model(binding, Fallback("full", step.device, number, error))
                try:
                    self._rerun_step(binding, Fallback("partial", step.device, number, error))
                except Error as again:
                    if not is_device_fault(again, CPU):
                        raise
                    return self._rerun_model(binding, Fallback("full", CPU, number, again))
        return binding

    def _rerun_step(self, binding: Binding, fallback: Fallback) -> None:
        number = fallback.step
        self._record(fallback, f"step {number} runs again on the CPU")
        inputs, outputs, sizes = binding.operands(number)
        plan = self.repertoire.rescue(binding.plan, number)
        rescue = self._run_steps(self.bind(plan, sizes, inputs, outputs))
        binding.accept(number, rescue.results, outputs, rescue.sizes)
        self._rescues[number] = rescue

    def _rerun_model(self, binding: Binding, fallback: Fallback) -> Binding:
        self._record(fallback, "the whole model runs again on the CPU")
        self._rescues = {}
        plan = self.repertoire.rescue(binding.plan, None)
        return self._run_steps(self.bind(plan, *binding.arguments))

    def _record(self, fallback: Fallback, action: str) -> None:
        self.fallbacks.append(fallback)
        log_fallback(action, _without_frames(fallback.error))


def _step_timing(binding: Binding, number: int) -> StepTiming:
    device, driver = binding.plan.steps[number].device, binding.driver_seconds[number]
    hardware = driver if device in HOSTS else binding.hardware_seconds[number]
    return StepTiming(device, None if hardware is None else min(hardware, driver), driver)


def _without_frames(error: Error) -> Error:
    """A kept traceback would keep the caller's arrays alive through its frames."""
    if error.__cause__:
        error.__cause__.__traceback__ = None
    return error.with_traceback(None)
