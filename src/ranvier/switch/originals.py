"""The modules that Ranvier's hide, loaded under other names when they are wanted.

They import one another by their usual names, so each gets an `__import__` that gives originals.
Their neighbours that Ranvier does not replace are shared, and so are loaded only once.
"""

from __future__ import annotations

import builtins
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ranvier.graph.forks import unforked
from ranvier.switch.startup.sitecustomize import PACKAGES, is_ours

_PREFIX = "ranvier_original_"


def find(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    """What an import would find without Ranvier."""
    for finder in sys.meta_path:
        asks = hasattr(finder, "find_spec") and not is_ours(finder)
        if asks and (spec := finder.find_spec(name, path)):
            # A folder with no code is what uninstalling leaves behind.
            return spec if spec.origin or "." in name else None
    return None


def exists(name: str) -> bool:
    """Whether the module of this name hides an original."""
    return _hidden_by(import_module(name)) is not None


def working(name: str) -> ModuleType | None:
    """The original, unless there is none, or it is broken, as `tflite_runtime` is by NumPy 2."""
    with suppress(ImportError):
        return load(name) if exists(name) else None
    return None


def load(name: str) -> ModuleType:
    """The original of a module that hides one."""
    from importlib.util import module_from_spec, spec_from_file_location

    hidden, private = _hidden_by(import_module(name)), _PREFIX + name
    assert hidden is not None
    with unforked:
        if private in sys.modules:
            return sys.modules[private]
        folders = hidden.submodule_search_locations
        spec = spec_from_file_location(private, hidden.origin, submodule_search_locations=folders)
        assert spec is not None and spec.loader is not None
        sys.modules[private] = module = module_from_spec(spec)
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[private]
            raise
        return module


def _hidden_by(module: ModuleType) -> ModuleSpec | None:
    state = getattr(module.__spec__, "loader_state", None)
    return state if isinstance(state, ModuleSpec) else None


def _unreplaced(name: str) -> ModuleType:
    return load(name) if exists(name) else import_module(name)


def _import(
    name: str,
    globals: Mapping[str, Any] | None = None,
    locals: Mapping[str, Any] | None = None,
    fromlist: Sequence[str] | None = (),
    level: int = 0,
) -> ModuleType:
    if level and globals:
        from importlib.util import resolve_name

        name = resolve_name("." * level + name, globals["__package__"].removeprefix(_PREFIX))
    package = name.partition(".")[0]
    if package not in PACKAGES:
        return builtins.__import__(name, globals, locals, fromlist)
    module = _unreplaced(name)
    if not fromlist:
        return _unreplaced(package)
    if not hasattr(module, "__path__"):
        return module
    # A package's attribute may be a module of Ranvier's, so the importer gets a copy to read.
    view = ModuleType(name)
    vars(view).update(vars(module), __name__=_PREFIX + name)
    for item in fromlist:
        if item != "*" and isinstance(vars(view).get(item, view), ModuleType):
            with suppress(ModuleNotFoundError):
                vars(view)[item] = _unreplaced(f"{name}.{item}")
    return view
