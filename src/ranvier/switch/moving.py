"""How an object of LiteRT's API moves to the original, while the program keeps hold of it."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache, wraps
from operator import methodcaller
from typing import Any, ClassVar, TypeVar

from ranvier.graph.errors import Error
from ranvier.switch.ledger import Account, is_refusal, may_be_refusal

T = TypeVar("T")


class Movable:
    """A subclass names this first, and then the class of Ranvier's that it extends."""

    # The replaced module that the program took the class from.
    _module: ClassVar[str]
    _account: Account
    _original: Any = None
    _has_run = False

    def _open_original(self) -> Any:
        """What has the same methods, in the state that the program has put this object in."""
        raise NotImplementedError

    def _hand_back(self, error: Error, again: Callable[[Any], T]) -> T:
        cause = error.__cause__ or error
        is_certain = is_refusal(cause)
        if not is_certain and (self._has_run or not may_be_refusal(cause)):
            raise error
        return self._account.hand_back(error, is_certain, self._open_original, self._adopt, again)

    def _adopt(self, original: Any) -> None:
        # A change of class costs the models that stay on Ranvier nothing at each call.
        kind: type = type(self)
        self._original, self.__class__ = original, _moved(kind)


def or_on_original(method: Callable[..., T]) -> Callable[..., T]:
    """For a method in which Ranvier may refuse the model."""

    @wraps(method)
    def attempt(self: Movable, *arguments: Any, **keywords: Any) -> T:
        try:
            return method(self, *arguments, **keywords)
        except Error as error:
            again: Callable[[Any], T] = methodcaller(method.__name__, *arguments, **keywords)
            return self._hand_back(error, again)

    return attempt


@cache
def _moved(kind: type) -> type:
    """The class with every method of Ranvier's forwarded. A program's own overrides stay."""

    def forwarded(name: str) -> Callable[..., Any]:
        return lambda self, *more, **keywords: getattr(self._original, name)(*more, **keywords)

    switched = next(each for each in kind.__mro__ if Movable in each.__bases__)
    ours = inspect.getmembers(switched, inspect.isfunction)
    names = [name for name, _ in ours if not name.startswith("_") or name == "_get_ops_details"]
    methods = {name: forwarded(name) for name in names}
    methods["__getattr__"] = lambda self, name: getattr(self._original, name)
    return type(kind.__name__, (kind, type("Moved", (switched,), methods)), {})
