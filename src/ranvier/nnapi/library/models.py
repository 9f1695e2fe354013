"""A model, which is a `ModelBuilder` until it is finished."""

from __future__ import annotations

from struct import unpack_from
from typing import TYPE_CHECKING, NoReturn, cast

import ranvier.model
from ranvier.formats.nnapi.source import NnapiSource
from ranvier.graph.errors import InputError, LimitError, StateError
from ranvier.model import internals
from ranvier.nnapi.builder import ModelBuilder
from ranvier.nnapi.library import devices, pointers
from ranvier.nnapi.library.codes import MAX_SIZE_OF_IMMEDIATELY_COPIED_VALUES
from ranvier.nnapi.library.pointers import MEMORY, Handle

if TYPE_CHECKING:
    from ranvier.nnapi.library.memories import Memory

_MOST_EXTENSIONS = (1 << 15) - 1
_EXTENSIONS: list[bytes] = []


class Model(Handle):
    def __init__(self) -> None:
        self._builder: ModelBuilder | None = ModelBuilder()
        self._finished: ranvier.model.Model | None = None
        # A program may fill these in at any time until it finishes the model.
        self._read_at_finish: dict[int, tuple[memoryview, Memory | None]] = {}

    @property
    def builder(self) -> ModelBuilder:
        self._expect_building()
        return cast("ModelBuilder", self._builder)

    @property
    def finished(self) -> ranvier.model.Model:
        if self._finished is None:
            raise StateError("the model is not finished, or is invalid")
        return self._finished

    @property
    def source(self) -> NnapiSource:
        return cast("NnapiSource", internals.source(self.finished))

    def add_operand(self, type: int) -> None:
        self.builder.add_operand(*pointers.read_operand_type(type))

    def set_value(self, index: int, buffer: int, length: int, memory: Memory | None = None) -> None:
        value = MEMORY[buffer : buffer + length]
        self.builder.set_operand_value(index, value if buffer else None)
        self._read_at_finish.pop(index, None)
        if memory or length > MAX_SIZE_OF_IMMEDIATELY_COPIED_VALUES:
            self._read_at_finish[index] = value, memory

    def set_value_from_memory(self, index: int, memory: Memory, offset: int, length: int) -> None:
        self._expect_building()
        self.set_value(index, memory.region(offset, length), length, memory)

    def set_value_from_model(self, index: int, model: Model) -> None:
        self.builder.set_operand_value_from_model(index, model.finished)

    def set_channel_quantization(self, index: int, parameters: int) -> None:
        axis, count, address = unpack_from("IIP", MEMORY, parameters)
        scales = pointers.read_list("f", address, count)
        self.builder.set_operand_channel_quantization(index, axis, scales)

    def add_operation(self, type: int, inputs: tuple[int, ...], outputs: tuple[int, ...]) -> None:
        self.builder.add_operation(type, inputs, outputs)

    def identify(self, inputs: tuple[int, ...], outputs: tuple[int, ...]) -> None:
        self.builder.identify_inputs_and_outputs(inputs, outputs)

    def relax(self, allow: bool) -> None:
        self.builder.relax_float32_to_float16(allow)

    def finish(self) -> None:
        builder, self._builder = self.builder, None
        while self._read_at_finish:
            index, (value, _) = self._read_at_finish.popitem()
            builder.set_operand_value(index, value)
        self._finished = builder.finish()

    def supported_operations(self, named: list[devices.Device], answers: int) -> None:
        source = self.source
        pointers.write("?", answers, *devices.supported_operations(source, devices.chosen(named)))

    def extension_code(self, name: bytes, local_code: int) -> int:
        """Any name gets codes, as in NNAPI. No device has extensions, so using one is refused."""
        if name not in _EXTENSIONS:
            if len(_EXTENSIONS) >= _MOST_EXTENSIONS:
                raise LimitError(f"there may be at most {_MOST_EXTENSIONS:,} extensions")
            _EXTENSIONS.append(name)
        return _EXTENSIONS.index(name) + 1 << 16 | local_code

    def set_extension_data(self, index: int, data: int, length: int) -> NoReturn:
        self._expect_building()
        raise InputError(f"operand {index} is not of an extension's type")

    def _expect_building(self) -> None:
        if self._builder is None:
            raise StateError("finish has been called on this model")
