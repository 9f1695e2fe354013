"""LiteRT's `Interpreter` as a switched program finds it, handing back what Ranvier refuses."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from operator import methodcaller
from typing import Any, TypeVar

from ranvier import litert
from ranvier.graph.errors import Error
from ranvier.graph.types import Array
from ranvier.litert.interpreter import GpuDelegate
from ranvier.switch import originals
from ranvier.switch.ledger import Account
from ranvier.switch.moving import Movable, or_on_original

T = TypeVar("T")
_invoke = litert.Interpreter.invoke


def contents(module: str) -> dict[str, Any]:
    """The names of the module that stands for this one of a LiteRT package's."""

    def load_delegate(library: str, options: Any = None) -> Any:
        """A model that needs the delegate is refused, and then runs on the original with it."""
        if GpuDelegate.stands_for(library):
            return GpuDelegate()
        source: Any = originals.working(module) or litert
        return source.load_delegate(library, options)

    return {
        "Interpreter": type("Interpreter", (Interpreter,), {"_module": module}),
        "OpResolverType": litert.OpResolverType,
        "SignatureRunner": litert.SignatureRunner,
        "load_delegate": load_delegate,
    }


class Interpreter(Movable, litert.Interpreter):
    """A model that Ranvier refuses runs on the original interpreter, if that is installed."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        given = _SIGNATURE.bind(self, *arguments, **keywords).arguments
        self._arguments = {name: value for name, value in given.items() if name != "self"}
        self._account = Account(given.get("model_path") or given.get("model_content"), self._module)
        self._sizes: dict[int, Any] = {}
        try:
            super().__init__(*arguments, **keywords)
        except Error as error:
            self._hand_back(error, lambda original: None)
        else:
            self._account.runs_on_ranvier()

    allocate_tensors = or_on_original(litert.Interpreter.allocate_tensors)
    get_input_details = or_on_original(litert.Interpreter.get_input_details)
    get_output_details = or_on_original(litert.Interpreter.get_output_details)
    get_tensor_details = or_on_original(litert.Interpreter.get_tensor_details)

    def resize_tensor_input(self, input_index: int, tensor_size: Any, strict: bool = False) -> None:
        super().resize_tensor_input(input_index, tensor_size, strict)
        self._sizes[input_index] = list(tensor_size)

    def invoke(self) -> None:
        try:
            _invoke(self)
        except Error as error:
            self._hand_back(error, self._invoke_original)
        self._has_run = True

    def tensor(self, tensor_index: int) -> Callable[[], Array]:
        """A program keeps the function, which must follow the model if that is handed back."""
        ours = super().tensor(tensor_index)
        return lambda: (self._original.tensor(tensor_index) if self._original else ours)()

    def get_signature_runner(self, signature_key: str | None = None) -> Any:
        return SignatureRunner(self, super().get_signature_runner(signature_key), signature_key)

    def _open_original(self) -> Any:
        module, arguments = originals.load(self._module), dict(self._arguments)
        if resolver := arguments.get("experimental_op_resolver_type"):
            arguments["experimental_op_resolver_type"] = module.OpResolverType[resolver.name]
        if delegates := arguments.get("experimental_delegates"):
            theirs = [each for each in delegates if not isinstance(each, GpuDelegate)]
            arguments["experimental_delegates"] = theirs
        original = module.Interpreter(**arguments)
        for index, size in self._sizes.items():
            original.resize_tensor_input(index, size)
        return original

    def _invoke_original(self, original: Any) -> None:
        original.allocate_tensors()
        for index, (array, *_) in self._inputs.items():
            original.set_tensor(index, array)
        original.invoke()


_SIGNATURE = inspect.signature(litert.Interpreter.__init__)


class SignatureRunner(litert.SignatureRunner):
    """Follows its interpreter to the original."""

    def __init__(self, interpreter: Interpreter, ours: litert.SignatureRunner, key: str | None):
        self._interpreter, self._ours, self._key = interpreter, ours, key

    def __call__(self, /, **inputs: Any) -> dict[str, Any]:
        outputs: dict[str, Any] = self._on_either(methodcaller("__call__", **inputs))
        self._interpreter._has_run = True
        return outputs

    def get_input_details(self) -> Any:
        return self._on_either(methodcaller("get_input_details"))

    def get_output_details(self) -> Any:
        return self._on_either(methodcaller("get_output_details"))

    def _on_either(self, action: Callable[[Any], T]) -> T:
        def on_original(original: Any) -> T:
            return action(original.get_signature_runner(self._key))

        if self._interpreter._original:
            return on_original(self._interpreter._original)
        try:
            return action(self._ours)
        except Error as error:
            return self._interpreter._hand_back(error, on_original)
