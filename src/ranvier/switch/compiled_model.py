"""LiteRT's `CompiledModel` as a switched program finds it, handing back what Ranvier refuses."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from operator import methodcaller
from typing import Any

import numpy as np

from ranvier import litert
from ranvier.graph.errors import Error
from ranvier.litert.tensor_buffer import TensorBuffer, array_in
from ranvier.switch import originals
from ranvier.switch.ledger import Account
from ranvier.switch.moving import Movable, or_on_original

_PACKAGE = "ai_edge_litert"
_run_by_index = litert.CompiledModel.run_by_index


def contents(module: str) -> dict[str, Any]:
    """The names of the module that stands for this one of LiteRT's."""
    ours = import_module(litert.__name__ + module.removeprefix(_PACKAGE))
    found = dict(inspect.getmembers(ours, _is_class_of_litert))
    if "CompiledModel" not in found:
        return found
    # The original's options serve both runtimes, so they are used wherever it has them.
    for name in ("environment", "options"):
        offered = vars(import_module(f"{_PACKAGE}.{name}"))
        found |= {each: offered[each] for each in found.keys() & offered.keys()}
    return found | {"CompiledModel": type("CompiledModel", (CompiledModel,), {"_module": module})}


def _is_class_of_litert(value: object) -> bool:
    return isinstance(value, type) and value.__module__.startswith(litert.__name__)


class CompiledModel(Movable, litert.CompiledModel):
    def __init__(self, model: object, options: Any, environment: Any) -> None:
        self._account, self._arguments = Account(model, self._module), (model, options, environment)
        self._resizes: dict[object, Callable[[Any], object]] = {}
        self.environment = environment
        try:
            super().__init__(model, options, environment)
        except Error as error:
            self._hand_back(error, lambda original: None)
        else:
            self._account.runs_on_ranvier()

    create_input_buffers = or_on_original(litert.CompiledModel.create_input_buffers)
    create_output_buffers = or_on_original(litert.CompiledModel.create_output_buffers)
    create_input_buffer_by_name = or_on_original(litert.CompiledModel.create_input_buffer_by_name)
    create_output_buffer_by_name = or_on_original(litert.CompiledModel.create_output_buffer_by_name)
    get_output_tensor_details = or_on_original(litert.CompiledModel.get_output_tensor_details)
    get_output_buffer_requirements = or_on_original(
        litert.CompiledModel.get_output_buffer_requirements
    )

    def resize_input_tensor(
        self, input_index: int, dims: Sequence[int], signature_index: int = 0, strict: bool = True
    ) -> None:
        arguments = input_index, list(dims), signature_index, strict
        self._resize((signature_index, input_index), "resize_input_tensor", arguments)

    def resize_input_tensor_by_name(
        self, signature_key: str, input_name: str, dims: Sequence[int], strict: bool = True
    ) -> None:
        arguments = signature_key, input_name, list(dims), strict
        self._resize((signature_key, input_name), "resize_input_tensor_by_name", arguments)

    def run_by_index(
        self,
        signature_index: int,
        input_buffers: Sequence[TensorBuffer],
        output_buffers: Sequence[TensorBuffer],
    ) -> None:
        try:
            _run_by_index(self, signature_index, input_buffers, output_buffers)
        except Error as error:
            arguments = signature_index, input_buffers, output_buffers
            self._hand_back(error, methodcaller("run_by_index", *arguments))
        self._has_run = True

    def _resize(self, tensor: object, method: str, arguments: tuple[Any, ...]) -> None:
        or_on_original(getattr(litert.CompiledModel, method))(self, *arguments)
        self._resizes.pop(tensor, None)
        self._resizes[tensor] = methodcaller(method, *arguments)

    def _open_original(self) -> _OriginalModel:
        module, (model, options, environment) = originals.load(self._module), self._arguments
        settings = (
            {} if isinstance(environment, litert.Environment) else {"environment": environment}
        )
        if isinstance(options, litert.Options):
            settings["hardware_accel"] = module.HardwareAccelerator(options.hardware_accelerators)
        else:
            settings["options"] = options
        kind = module.CompiledModel
        original = (kind.from_file if isinstance(model, str) else kind.from_buffer)(
            model, **settings
        )
        for resize in self._resizes.values():
            resize(original)
        return _OriginalModel(original)


class _OriginalModel:
    """The program's buffers stay Ranvier's, so each run copies them to the original's and back."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def create_input_buffers(self, signature_index: int) -> list[TensorBuffer]:
        return list(map(_like, self._model.create_input_buffers(signature_index)))

    def create_output_buffers(self, signature_index: int) -> list[TensorBuffer]:
        return list(map(_like, self._model.create_output_buffers(signature_index)))

    def create_input_buffer_by_name(self, signature_key: str, input_name: str) -> TensorBuffer:
        return _like(self._model.create_input_buffer_by_name(signature_key, input_name))

    def create_output_buffer_by_name(self, signature_key: str, output_name: str) -> TensorBuffer:
        return _like(self._model.create_output_buffer_by_name(signature_key, output_name))

    def run_by_index(
        self,
        signature_index: int,
        input_buffers: Sequence[TensorBuffer],
        output_buffers: Sequence[TensorBuffer],
    ) -> None:
        inputs = self._model.create_input_buffers(signature_index)
        outputs = self._model.create_output_buffers(signature_index)
        for theirs, ours in zip(inputs, input_buffers, strict=True):
            theirs.write(array_in(ours))
        self._model.run_by_index(signature_index, inputs, outputs)
        for theirs, ours in zip(outputs, output_buffers, strict=True):
            details = theirs.get_tensor_details()
            ours.write(theirs.read(int(np.prod(details["shape"])), np.dtype(details["dtype"])))

    def run_by_name(
        self,
        signature_key: str,
        input_map: Mapping[str, TensorBuffer],
        output_map: Mapping[str, TensorBuffer],
    ) -> None:
        index = self._model.get_signature_index(signature_key)
        names = self._model.get_signature_by_index(index)
        inputs = [input_map[name] for name in names["inputs"]]
        self.run_by_index(index, inputs, [output_map[name] for name in names["outputs"]])


def _like(theirs: Any) -> TensorBuffer:
    details = theirs.get_tensor_details()
    return TensorBuffer(np.zeros(details["shape"], details["dtype"]))
