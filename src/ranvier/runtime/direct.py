"""Runs again on the caller's own arrays, with nothing between the caller and the device's call.

Choosing a plan and attaching a binding take some thirty microseconds, which is as long as a layer
of a network does. Neither can come out differently while the inputs' shapes stay the same.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

from numpy import empty, ndarray

from ranvier.graph.types import Array, u8
from ranvier.native.arrays import ALIGNMENT
from ranvier.native.memory import data_address
from ranvier.runtime.binding import Binding

if TYPE_CHECKING:
    from ranvier.devices.cpu.executable import CpuCall

# NumPy's flags for an array that is C-contiguous and aligned.
_BINDABLE = 0x101
# Below this, stores that straddle cache lines cost less than avoiding them does.
_LEAST_ALIGNED_BYTES = 1 << 14


class DirectCall:
    """For a binding that has just run on the caller's arrays, and will be detached from them."""

    def __init__(self, binding: Binding, call: CpuCall, inputs: Sequence[Array]) -> None:
        step = binding.plan.steps[0]
        self._launch, self._replace = call.launch, call.replace
        self._inputs = [
            (array.dtype, array.shape, step.positions.get(slot, ()))
            for slot, array in enumerate(inputs)
        ]
        made = zip(
            binding.plan.outputs, binding.outputs, binding.choice.output_shapes, strict=False
        )
        self._outputs = [
            (step.positions[slot][0], shape, array.dtype, array.nbytes)
            for slot, array, shape in made
        ]
        self._takers = [
            (number, call.takers[position - len(step.inputs)])
            for number, (position, shape, _, _) in enumerate(self._outputs)
            if shape is None
        ]
        self._positions = [position for *_, positions in self._inputs for position in positions]
        self._positions += [position for position, *_ in self._outputs]

    @classmethod
    def of(cls, binding: Binding, inputs: Sequence[Array | None]) -> DirectCall | None:
        call = binding.only_call()
        if call is None or binding.staged or any(x is None for x in inputs):
            return None
        return cls(binding, call, cast("Sequence[Array]", inputs))

    def run(self, given: Sequence[Any]) -> list[Array] | int:
        """New arrays, or the status of a launch that failed, or zero for inputs of another form."""
        if len(given) != len(self._inputs):
            return 0
        replace = self._replace
        try:
            for array, (dtype, shape, positions) in zip(given, self._inputs):  # noqa: B905 (slower)
                if type(array) is not ndarray or array.shape != shape or array.dtype is not dtype:
                    return 0
                if array.flags.num & _BINDABLE != _BINDABLE:
                    return 0
                for position in positions:
                    replace(position, array)
            outputs: list[Any] = []
            for position, extents, dtype, nbytes in self._outputs:
                if extents is None:
                    output = None
                elif nbytes < _LEAST_ALIGNED_BYTES:
                    replace(position, output := empty(extents, dtype))
                else:
                    spare = empty(nbytes + ALIGNMENT, u8)
                    output = ndarray(extents, dtype, spare, -data_address(spare) % ALIGNMENT)
                    replace(position, output)
                outputs.append(output)
            if status := self._launch():
                return status
            for number, take in self._takers:
                outputs[number] = take()
            return outputs
        finally:
            for position in self._positions:
                replace(position, None)
