"""Runs a plan to its end, falling back to the host when a device fails.

| What failed | What happens |
| --- | --- |
| the data, a shape, the caller's deadline | the error: no device would do better |
| anything in a plan that is all on the host | the error |
| an accelerator's step, among others | that step runs on the host; if that fails too, as below |
| the only step, or a host's step | the whole model runs on the host, and that result is final |
"""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter_ns

import numpy as np

from ranvier.devices.protocol import stopped
from ranvier.graph.errors import DeadlineError, Error
from ranvier.runtime.failures import Fallback, is_device_fault, log_fallback
from ranvier.runtime.plans.selection import Plans
from ranvier.runtime.steps import Steps, StepTiming, Workspaces


class Attempt:
    """One run. It records what failed, and the times of the steps that did not."""

    def __init__(self, plans: Plans, workspaces: Workspaces) -> None:
        self._plans, self._workspaces, self._control = plans, workspaces, workspaces.control
        self.fallbacks: list[Fallback] = []
        self.timings: list[StepTiming] = []

    def run(self, steps: Steps, on_host: Callable[[], Steps], status: int | None) -> Steps:
        """What holds the results. `on_host` gives `steps` again, with all their memory the host's.

        With a `status`, the only step has been launched already, and gave that.
        """
        accelerators = steps.plan.accelerators
        if not accelerators or not self._plans.policy.fallback:
            return self._run_all(steps, status)
        try:
            finished = self._run_with_fallback(steps, status)
        finally:
            failures = {fallback.device: fallback.error for fallback in self.fallbacks}
            for device in accelerators & failures.keys():
                self._plans.report(device, failures[device])
        if not finished:
            self.timings.clear()
            steps = on_host()
            plan = self._plans.on_hosts(steps.plan)
            return self._run_all(Steps(plan, self._workspaces, steps.entry_sizes, steps.edges))
        for device in accelerators - failures.keys():
            self._plans.report(device, None)
        return steps

    def _run_all(self, steps: Steps, status: int | None = None) -> Steps:
        for number in range(len(steps.plan.steps)):
            self._run_step(steps, number, status)
        return steps

    def _run_step(self, steps: Steps, number: int, status: int | None) -> None:
        if not status and self._control.is_due():
            raise stopped()
        self.timings.append(steps.run(number, status))

    def _run_with_fallback(self, steps: Steps, status: int | None) -> bool:
        """False if the whole model must run again."""
        for number, step in enumerate(steps.plan.steps):
            started = perf_counter_ns()
            try:
                self._run_step(steps, number, status)
            except Error as error:
                if not self._is_worth_retrying(error, step.is_host, started):
                    raise
                is_addressable = all(isinstance(x, np.ndarray | None) for x in steps.edges)
                if len(steps.plan.steps) == 1 or step.is_host or not is_addressable:
                    self._record(Fallback("full", step.device, number, error))
                    return False
                self._record(Fallback("partial", step.device, number, error))
                if not self._rerun_step(steps, number):
                    return False
        return True

    def _is_worth_retrying(self, error: Error, is_host: bool, started: int) -> bool:
        if not isinstance(error, DeadlineError) or is_host:
            return is_device_fault(error, is_host)
        # A device may have a deadline of its own, while the caller's have time left.
        loop_may_be_over = 0 < self._control.loop_timeout_ns <= perf_counter_ns() - started
        return not loop_may_be_over and not self._control.is_due()

    def _rerun_step(self, steps: Steps, number: int) -> bool:
        inputs, outputs, sizes = steps.operands(number)
        host = self._plans.hosts[0].name if self._plans.hosts else steps.plan.steps[number].device
        try:
            plan = self._plans.step_on_hosts(steps.plan, number)
            rescue = self._run_all(Steps(plan, self._workspaces, sizes, inputs + outputs))
            steps.accept(number, rescue.results, outputs, rescue.sizes)
        except Error as error:
            if not is_device_fault(error, is_host=True):
                raise
            self._record(Fallback("full", host, number, error))
            return False
        return True

    def _record(self, fallback: Fallback) -> None:
        # A kept traceback would keep the caller's arrays alive through its frames.
        if fallback.error.__cause__:
            fallback.error.__cause__.__traceback__ = None
        fallback.error.__traceback__ = None
        self.fallbacks.append(fallback)
        what = f"step {fallback.step}" if fallback.kind == "partial" else "the whole model"
        log_fallback(f"{what} runs again on the CPU", fallback.error)
