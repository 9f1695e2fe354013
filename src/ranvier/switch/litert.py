"""LiteRT as a switched program finds it: `ranvier.litert`, handing back what it refuses."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache, wraps
from operator import methodcaller
from typing import Any, ClassVar, TypeVar

from ranvier import litert
from ranvier.graph.errors import Error
from ranvier.graph.types import Array
from ranvier.switch import originals
from ranvier.switch.ledger import Account, is_refusal, may_be_refusal

T = TypeVar("T")
_invoke = litert.Interpreter.invoke


def contents(module: str) -> dict[str, Any]:
    """The names of the module that stands for this one of a LiteRT package's."""

    def load_delegate(library: str, options: Any = None) -> Any:
        """A model that needs the delegate is refused, and then runs on the original with it."""
        source: Any = originals.working(module) or litert
        return source.load_delegate(library, options)

    return {
        "Interpreter": type("Interpreter", (Interpreter,), {"_module": module}),
        "OpResolverType": litert.OpResolverType,
        "SignatureRunner": litert.SignatureRunner,
        "load_delegate": load_delegate,
    }


def _or_on_original(method: Callable[..., T]) -> Callable[..., T]:
    @wraps(method)
    def attempt(self: Interpreter, *arguments: Any, **keywords: Any) -> T:
        try:
            return method(self, *arguments, **keywords)
        except Error as error:
            again: Callable[[Any], T] = methodcaller(method.__name__, *arguments, **keywords)
            return self._hand_back(error, again)

    return attempt


class Interpreter(litert.Interpreter):
    """A model that Ranvier refuses runs on the original interpreter, if that is installed."""

    _module: ClassVar[str]
    _original: Any = None
    _has_run = False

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

    allocate_tensors = _or_on_original(litert.Interpreter.allocate_tensors)
    get_input_details = _or_on_original(litert.Interpreter.get_input_details)
    get_output_details = _or_on_original(litert.Interpreter.get_output_details)
    get_tensor_details = _or_on_original(litert.Interpreter.get_tensor_details)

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

    def _hand_back(self, error: Error, again: Callable[[Any], T]) -> T:
        cause = error.__cause__ or error
        if not (is_refusal(cause) or (may_be_refusal(cause) and not self._has_run)):
            raise error
        is_certain = is_refusal(cause)
        return self._account.hand_back(error, is_certain, self._open_original, self._adopt, again)

    def _open_original(self) -> Any:
        module, arguments = originals.load(self._module), dict(self._arguments)
        if resolver := arguments.get("experimental_op_resolver_type"):
            arguments["experimental_op_resolver_type"] = module.OpResolverType[resolver.name]
        original = module.Interpreter(**arguments)
        for index, size in self._sizes.items():
            original.resize_tensor_input(index, size)
        return original

    def _invoke_original(self, original: Any) -> None:
        original.allocate_tensors()
        for index, (array, *_) in self._inputs.items():
            original.set_tensor(index, array)
        original.invoke()

    def _adopt(self, original: Any) -> None:
        # A change of class costs the models that stay on Ranvier nothing at each call.
        kind: type = type(self)
        self._original, self.__class__ = original, _handed_back(kind)


_SIGNATURE = inspect.signature(litert.Interpreter.__init__)


@cache
def _handed_back(kind: type) -> type[Interpreter]:
    """The class with every method of Ranvier's forwarded. A program's own overrides stay."""

    def forwarded(name: str) -> Callable[..., Any]:
        return lambda self, *more, **keywords: getattr(self._original, name)(*more, **keywords)

    ours = inspect.getmembers(litert.Interpreter, inspect.isfunction)
    names = [name for name, _ in ours if not name.startswith("_")] + ["_get_ops_details"]
    methods = {name: forwarded(name) for name in names}
    methods["__getattr__"] = lambda self, name: getattr(self._original, name)
    return type(kind.__name__, (kind, type("HandedBack", (Interpreter,), methods)), {})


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
