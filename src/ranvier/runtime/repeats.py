"""Runs again on inputs like those of an earlier call, with nothing round the device's launch.

Choosing a plan and attaching a binding take as long as a layer of a network does. Neither can come
out differently for inputs of the same shapes. A repeat's `run` gives new arrays, or None for inputs
of another form.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from numpy import empty, ndarray

from ranvier.graph.types import Array, DType, u8
from ranvier.native.arrays import ALIGNMENT
from ranvier.native.builtin import copying
from ranvier.native.memory import data_address
from ranvier.runtime.binding import Binding
from ranvier.runtime.failures import blaming
from ranvier.runtime.plans.plan import Step
from ranvier.runtime.plans.variants import Arrays

if TYPE_CHECKING:
    from ranvier.devices.cpu.executable import CpuCall

# NumPy's flags for an array that is C-contiguous and aligned.
_BINDABLE = 0x101
# Below this, stores that straddle cache lines cost less than avoiding them does.
_LEAST_ALIGNED_BYTES = 1 << 14


class CopyingRepeat:
    """For a binding that has just run on its own arrays. A launch that fails gives its status."""

    def __init__(
        self,
        binding: Binding,
        launch: Callable[[], int],
        inputs: Sequence[Array],
        outputs: list[Array],
    ) -> None:
        self.binding, self._launch = binding, launch
        self._inputs, self._outputs = inputs, outputs

    def run(self, given: Sequence[Any]) -> list[Array] | int | None:
        if len(given) != len(self._inputs) or not all(map(copying.into, self._inputs, given)):
            return None
        return self._launch() or [*map(copying.of, self._outputs)]


class DirectRepeat:
    """For the host's call, which has just run a whole plan on the caller's arrays."""

    def __init__(
        self, step: Step, call: CpuCall, inputs: Sequence[Array], outputs: list[Array]
    ) -> None:
        self._step, self._call, self._launch, self._arrays = step, call, call.launch, call.arrays
        self._inputs = [(array.dtype, array.shape) for array in inputs]
        self._outputs = [
            None if number in call.takers else (array.shape, array.dtype, array.nbytes)
            for number, array in enumerate(outputs)
        ]
        self._takers, self._nothing = call.takers, [None] * len(call.arrays)
        self._arrays[:] = self._nothing

    def run(self, given: Sequence[Any], targets: Arrays = ()) -> list[Array] | None:
        if len(given) != len(self._inputs):
            return None
        for array, (dtype, shape) in zip(given, self._inputs):  # noqa: B905 (slower)
            if type(array) is not ndarray or array.shape != shape or array.dtype is not dtype:
                return None
            if array.flags.num & _BINDABLE != _BINDABLE:
                return None
        outputs: list[Any] = []
        for form, target in zip(self._outputs, targets or self._nothing):  # noqa: B905
            outputs.append(_new_output(*form) if form and target is None else target)
        try:
            self._arrays[:] = *given, *outputs
            status = self._launch()
        finally:
            self._arrays[:] = self._nothing
        if status:
            with blaming(self._step.device, True, self._step.origins):
                raise self._call.failure(status)
        for number, take in self._takers.items():
            outputs[number] = take()
        return outputs


Repeat = CopyingRepeat | DirectRepeat


def _new_output(shape: tuple[int, ...], dtype: DType, nbytes: int) -> Array:
    if nbytes < _LEAST_ALIGNED_BYTES:
        return empty(shape, dtype)
    spare = empty(nbytes + ALIGNMENT, u8)
    return ndarray(shape, dtype, spare, -data_address(spare) % ALIGNMENT)
