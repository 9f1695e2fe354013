"""Where C calls arrive: checks their numbers, finds their objects, and turns errors into codes."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable
from struct import Struct
from typing import Any

from ranvier.graph.errors import Error, InputError, InternalError, ResultCode
from ranvier.graph.interruptions import is_interruption
from ranvier.nnapi.library.declarations import Function, Parameter
from ranvier.nnapi.library.pointers import LIVE, MEMORY, read_list
from ranvier.nnapi.library.table import FUNCTIONS, HANDLES


def entry(name: str) -> Callable[..., int]:
    """What the glue calls for this function. It raises nothing but an interruption."""
    function = FUNCTIONS[name]
    parameters, action = function.parameters, function.action
    required = [i for i, p in enumerate(parameters) if p.is_pointer and not p.is_optional]
    places = {p.name: i for i, p in enumerate(parameters)}
    counted = [(i, places[p.length]) for i, p in enumerate(parameters) if p.length]
    result = parameters[-1] if parameters and parameters[-1].is_result else None
    taken = parameters[:-1] if result else parameters
    handles = [
        (i, HANDLES[p.base]) for i, p in enumerate(taken) if p.base in HANDLES and not p.length
    ]
    read_the_rest = _reader(taken)
    store = Struct(result.element_code).pack_into if result else None
    gives_handle = result is not None and result.base in HANDLES

    def call(*given: Any) -> int:
        try:
            for position in required:
                if not given[position]:
                    raise _null(parameters[position])
            for position, length in counted:
                if given[length] and not given[position]:
                    raise _null(parameters[position])
            arguments = list(given)
            for position, kind in handles:
                found = arguments[position] = LIVE.get(given[position])
                if type(found) is not kind:
                    raise _stale(kind)
            if store:
                del arguments[-1]
            answer = action(*(read_the_rest(arguments) if read_the_rest else arguments))
            if store:
                store(MEMORY, given[-1], answer.publish() if gives_handle else answer)
                return 0
            return answer or 0
        except Exception as error:
            if store and gives_handle and given[-1]:
                store(MEMORY, given[-1], 0)
            if is_interruption(error):
                raise
            return _reported(function, error)

    return call


def _reader(parameters: list[Parameter]) -> Callable[[list[Any]], list[Any]] | None:
    """What reads the strings and lists among the arguments, if there are any."""
    lists = [p for p in parameters if p.length and p.base != "void"]
    strings = [p for p in parameters if p.base == "char"]

    def read(arguments: list[Any]) -> list[Any]:
        named = {p.name: argument for p, argument in zip(parameters, arguments, strict=True)}
        for each in strings:
            named[each.name] = ctypes.string_at(named[each.name])
        for each in lists:
            items = read_list(each.element_code, named[each.name], named.pop(str(each.length)))
            named[each.name] = _objects(each, items) if each.base in HANDLES else items
        return list(named.values())

    return read if lists or strings else None


def _objects(parameter: Parameter, numbers: tuple[int, ...]) -> list[Any]:
    if 0 in numbers:
        raise _null(parameter)
    found, kind = [LIVE.get(number) for number in numbers], HANDLES[parameter.base]
    if any(type(each) is not kind for each in found):
        raise _stale(kind)
    return found


def _null(parameter: Parameter) -> InputError:
    return InputError(f"a pointer is null: {parameter.name}", code=ResultCode.UNEXPECTED_NULL)


def _stale(kind: type) -> InputError:
    return InputError(f"the pointer is not to a {kind.__name__}, or that has been freed")


def _reported(function: Function, error: Exception) -> ResultCode:
    if isinstance(error, MemoryError):
        return ResultCode.OUT_OF_MEMORY
    if not isinstance(error, Error):
        error = InternalError(f"{type(error).__name__}: {error}")
    # Programs try calls that they expect to fail, so only our own faults are shown unasked.
    is_wanted = os.environ.get("RANVIER_NNAPI_LOG") and function.returns != "void"
    if is_wanted or isinstance(error, InternalError):
        print(f"{function.name}: {error.code.name}: {error}", file=sys.stderr, flush=True)
    return error.code
