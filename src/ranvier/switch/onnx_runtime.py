"""`onnxruntime` as a switched program finds it: `ranvier.ort`, handing back what it refuses."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import fields
from enum import Enum
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any, TypeVar

from ranvier import ort
from ranvier.graph.errors import Error, UnsupportedError
from ranvier.ort.engine import Engine, Feed, Names
from ranvier.ort.errors import BY_NAME, Fail, ModelLoadCanceled, NoSuchFile, is_recast
from ranvier.ort.hardware import CPU
from ranvier.ort.options import Watch, settings_of
from ranvier.ort.process import DEFAULTS
from ranvier.ort.values import contents_of
from ranvier.switch import originals
from ranvier.switch.ledger import Account, is_refusal, may_be_refusal

T = TypeVar("T")
_PACKAGE = "onnxruntime"


def contents(name: str) -> dict[str, Any]:
    """The names of the module that stands for this one of ONNX Runtime's."""
    ours = import_module(ort.__name__ + name.removeprefix(_PACKAGE))
    found = {each: getattr(ours, each) for each in ours.__all__}
    for each, value in found.items():
        if isinstance(value, ModuleType):
            found[each] = import_module(f"{name}.{each}")
        elif value is ort.InferenceSession:
            found[each] = InferenceSession
    return found


class InferenceSession(ort.InferenceSession):
    """A model that Ranvier refuses runs on ONNX Runtime, if that is installed."""

    def _open_engine(self, given: str | bytes, devices: Sequence[str] | None) -> Engine:
        self._account = Account(given, _PACKAGE)
        try:
            if self._sess_options.optimized_model_filepath and originals.exists(_PACKAGE):
                raise UnsupportedError("the session is to save ONNX Runtime's optimized graph")
            engine = super()._open_engine(given, devices)
        except (NoSuchFile, ModelLoadCanceled):
            raise
        except Error as error:
            return self._hand_back(error, True, lambda original: original)
        self._account.runs_on_ranvier()
        return engine

    def _recover(self, error: Error, again: Callable[[Engine], T]) -> T:
        is_doubtful = may_be_refusal(error) and not self._engine.has_run
        try:
            if not is_recast(error) and (is_refusal(error) or is_doubtful):
                return self._hand_back(error, is_refusal(error), again)
        except Error as final:
            error = final
        return super()._recover(error, again)

    def _hand_back(self, error: Error, is_certain: bool, again: Callable[[Engine], T]) -> T:
        def open_original() -> Engine:
            return OriginalEngine(self._model_path or self._model_bytes, self._sess_options)

        adopt = partial(setattr, self, "_engine")
        return self._account.hand_back(error, is_certain, open_original, adopt, again)


class OriginalEngine:
    """ONNX Runtime's session. Values, options and errors stay Ranvier's on the program's side."""

    has_run = True

    def __init__(self, model: str | bytes | None, options: ort.SessionOptions) -> None:
        self._runtime: Any = originals.load(_PACKAGE)
        # The session only borrows these.
        self._values: list[object] = []
        if DEFAULTS.seed is not None:
            self._runtime.set_seed(DEFAULTS.seed)
        with _as_our_errors():
            settings = self._session_options(options)
            self._session = self._runtime.InferenceSession(model, settings, providers=[CPU])

    def run(self, names: Names, feed: Feed, options: Any) -> list[Any]:
        given = {name: contents_of(value) for name, value in feed.items()}
        theirs = None if options is None else self._run_options(options)
        stop = partial(setattr, theirs, "terminate", True)
        with nullcontext() if options is None else Watch(options, stop), _as_our_errors():
            return list(self._session.run(names, given, theirs))

    def bound_to(self, targets: Mapping[str, Any], feed: Feed) -> Callable[[Any], list[Any]]:
        return lambda options: self.run(list(targets), feed, options)

    def get_inputs(self) -> list[ort.NodeArg]:
        return _described(self._session.get_inputs())

    def get_outputs(self) -> list[ort.NodeArg]:
        return _described(self._session.get_outputs())

    def get_overridable_initializers(self) -> list[ort.NodeArg]:
        return _described(self._session.get_overridable_initializers())

    def get_modelmeta(self) -> ort.ModelMetadata:
        theirs = self._session.get_modelmeta()
        return ort.ModelMetadata(*(getattr(theirs, f.name) for f in fields(ort.ModelMetadata)))

    def get_provider_graph_assignment_info(self) -> list[ort.OrtEpAssignedSubgraph]:
        with _as_our_errors():
            return list(self._session.get_provider_graph_assignment_info())

    def get_profiling_start_time_ns(self) -> int:
        return int(self._session.get_profiling_start_time_ns())

    def end_profiling(self) -> str:
        return str(self._session.end_profiling())

    def _session_options(self, ours: ort.SessionOptions) -> Any:
        theirs = _with_settings(self._runtime.SessionOptions(), ours)
        # The threads that the program set aside for all sessions are not ONNX Runtime's.
        with suppress(AttributeError):
            theirs.intra_op_num_threads, theirs.use_per_session_threads = ours._threads or 0, True
        for key, text in ours._entries.items():
            theirs.add_session_config_entry(key, text)
        for name, extent in ours._dimensions.items():
            theirs.add_free_dimension_override_by_name(name, extent)
        for meaning, extent in ours._denotations.items():
            theirs.add_free_dimension_override_by_denotation(meaning, extent)
        for name, array in ours._initializers.items():
            theirs.add_initializer(name, self._value(array))
        for name, array in ours._external_initializers.items():
            theirs.add_external_initializers([name], [self._value(array)])
        for name, data in ours._files.items():
            theirs.add_external_initializers_from_files_in_memory([name], [data], [len(data)])
        for library in ours._libraries:
            theirs.register_custom_ops_library(library)
        return theirs

    def _run_options(self, ours: Any) -> Any:
        theirs = self._runtime.RunOptions()
        if isinstance(ours, ort.RunOptions):
            _with_settings(theirs, ours)
            for key, text in ours._entries.items():
                theirs.add_run_config_entry(key, text)
            for adapter in ours._adapters:
                theirs.add_active_adapter(adapter)
        return theirs

    def _value(self, array: object) -> object:
        self._values.append(self._runtime.OrtValue.ortvalue_from_numpy(array))
        return self._values[-1]


def _with_settings(theirs: Any, ours: ort.SessionOptions | ort.RunOptions) -> Any:
    """An older release lacks some of them."""
    for name, value in settings_of(ours).items():
        with suppress(AttributeError):
            kind = type(getattr(theirs, name))
            setattr(theirs, name, getattr(kind, value.name) if isinstance(value, Enum) else value)
    return theirs


def _described(arguments: Sequence[Any]) -> list[ort.NodeArg]:
    return [ort.NodeArg(each.name, each.type, each.shape) for each in arguments]


@contextmanager
def _as_our_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise BY_NAME.get(type(error).__name__, Fail)(str(error)) from error
