"""`InferenceSession`."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, Self, TypeVar

from ranvier.graph.errors import Error
from ranvier.graph.forks import unforked
from ranvier.graph.lazy import cached_property
from ranvier.ort.binding import IOBinding
from ranvier.ort.edges import NodeArg
from ranvier.ort.engine import Engine, Feed, ModelMetadata, Names, RanvierEngine
from ranvier.ort.errors import (
    SessionRuntimeError,
    SessionTypeError,
    SessionValueError,
    is_recast,
    kind_for,
    recast,
)
from ranvier.ort.hardware import (
    CPU,
    GPU,
    OrtEpAssignedSubgraph,
    OrtEpDevice,
    OrtMemoryInfo,
    Provider,
    choose_providers,
    host_memory,
)
from ranvier.ort.options import RunOptions, SessionOptions, session_options
from ranvier.ort.values import OrtValue, OrtValueVector
from ranvier.runtime.threads import default_threads

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

T = TypeVar("T")


class InferenceSession:
    """A compiled ONNX model. Any number of threads may run it at once.

    `devices` is Ranvier's own: the names that `Model.compile` takes.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        devices: Sequence[str] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            cause = f"a model cannot be loaded from a {type(path_or_bytes).__name__}"
            raise SessionTypeError(cause, remedy="give a path, or the file's bytes")
        given = path_or_bytes if isinstance(path_or_bytes, bytes) else os.fsdecode(path_or_bytes)
        # Packages read these, private though they are.
        self._model_path = given if isinstance(given, str) else None
        self._model_bytes = given if isinstance(given, bytes) else None
        self._sess_options = self._sess_options_initial = session_options(sess_options)
        self._fallback_providers, self._devices = [CPU], devices
        self._enable_fallback = bool(int(kwargs.get("enable_fallback", 1)))
        self._open(choose_providers(providers))

    def run(
        self, output_names: Names, input_feed: Feed, run_options: RunOptions | None = None
    ) -> list[Any]:
        """The named outputs, or all of them in the model's order."""
        try:
            return self._engine.run(output_names, input_feed, run_options)
        except Error as error:
            return self._recover(error, lambda e: e.run(output_names, input_feed, run_options))

    def run_async(
        self,
        output_names: Names,
        input_feed: Feed,
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Run on another thread, which then calls `callback(outputs, user_data, error)`."""
        feed = dict(input_feed)
        required = (x.name for x in self.get_inputs() if not x.type.startswith("optional"))
        if missing := [name for name in required if name not in feed]:
            cause = f"Required inputs ({missing}) are missing from input feed ({list(feed)})."
            raise SessionValueError(cause)

        def work() -> None:
            try:
                outputs, failure = InferenceSession.run(self, output_names, feed, run_options), ""
            except Exception as error:
                outputs, failure = [], str(error)
            try:
                callback(outputs, user_data, failure)
            except Exception as error:
                sys.excepthook(type(error), error, error.__traceback__)

        _background(os.getpid()).submit(work)

    def run_with_ort_values(
        self,
        output_names: Names,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        outputs = InferenceSession.run(self, output_names, input_dict_ort_values, run_options)
        return list(map(OrtValue, outputs))

    def run_with_ortvaluevector(
        self,
        run_options: RunOptions | None,
        feed_names: Sequence[str],
        feeds: Sequence[OrtValue],
        fetch_names: Sequence[str],
        fetches: OrtValueVector,
        fetch_devices: Sequence[object],
    ) -> None:
        feed = dict(zip(feed_names, feeds, strict=True))
        fetches[:] = self.run_with_ort_values(fetch_names, feed, run_options)

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        if iobinding._session is not self:
            raise SessionValueError("IOBinding must be used with the session that created it.")
        try:
            try:
                iobinding._run(self._engine, run_options)
            except Error as error:
                self._recover(error, lambda engine: iobinding._run(engine, run_options))
        except Error as error:
            raise recast(error, SessionRuntimeError) from error

    def create_ortvalue_from_shape_and_type(
        self,
        shape: Sequence[int],
        element_type: Any,
        device_type: str,
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        return OrtValue.ortvalue_from_shape_and_type(shape, element_type, device_type)

    def get_inputs(self) -> list[NodeArg]:
        return self._engine.get_inputs()

    def get_outputs(self) -> list[NodeArg]:
        return self._engine.get_outputs()

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The first run that gives some of them compiles the model again, with those as inputs."""
        return self._engine.get_overridable_initializers()

    def get_modelmeta(self) -> ModelMetadata:
        return self._engine.get_modelmeta()

    def get_profiling_start_time_ns(self) -> int:
        return self._engine.get_profiling_start_time_ns()

    def end_profiling(self) -> str:
        """Write the profile, if there is one, and give the file's name."""
        return self._engine.end_profiling()

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return self._providers

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return self._provider_options

    def set_providers(
        self,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        if (chosen := choose_providers(providers)) != self._providers:
            self._open(chosen)

    def get_provider_graph_assignment_info(self) -> list[OrtEpAssignedSubgraph]:
        return self._engine.get_provider_graph_assignment_info()

    def get_input_memory_infos(self) -> list[OrtMemoryInfo]:
        return [host_memory() for _ in self.get_inputs()]

    def get_output_memory_infos(self) -> list[OrtMemoryInfo]:
        return [host_memory() for _ in self.get_outputs()]

    def get_input_epdevices(self) -> list[OrtEpDevice]:
        return [OrtEpDevice() for _ in self.get_inputs()]

    def enable_fallback(self) -> None:
        """This is only recorded: a GPU that fails always falls back."""
        self._enable_fallback = True

    def disable_fallback(self) -> None:
        self._enable_fallback = False

    def get_tuning_results(self) -> list[object]:
        return []

    def set_tuning_results(
        self, results: Sequence[object], *, error_on_invalid: bool = False
    ) -> None:
        """As on ONNX Runtime's CPU provider, this has no effect."""
        if results and error_on_invalid:
            raise SessionRuntimeError(f"{CPU} takes no tuning results", remedy="go on without them")

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        """As on ONNX Runtime's CPU provider, this has no effect."""
        if not options:
            raise SessionRuntimeError("no options were given")

    def release_captured_graph(self, graph_annotation_id: int = 0) -> None:
        """As on ONNX Runtime's CPU provider, this has no effect."""

    _inputs_meta = property(get_inputs)
    _outputs_meta = property(get_outputs)
    _overridable_initializers = property(get_overridable_initializers)
    _model_meta = property(get_modelmeta)

    @property
    def _sess(self) -> Self:
        """ONNX Runtime's native session, whose `run` some programs call."""
        return self

    @cached_property
    def _feed_names(self) -> frozenset[str]:
        return frozenset(x.name for x in self.get_inputs() + self.get_overridable_initializers())

    def _open(self, providers: list[str]) -> None:
        given = self._model_bytes or b"" if self._model_path is None else self._model_path
        devices = ["gpu"] if self._devices is None and GPU in providers else self._devices
        try:
            self._engine = self._open_engine(given, devices)
        except Error as error:
            if is_recast(error):
                raise
            raise recast(error, kind_for(error)) from error
        self._providers = providers
        self._provider_options: dict[str, dict[str, str]] = {name: {} for name in providers}

    def _open_engine(self, given: str | bytes, devices: Sequence[str] | None) -> Engine:
        return RanvierEngine(given, self._sess_options, devices)

    def _recover(self, error: Error, again: Callable[[Engine], T]) -> T:
        """A run has failed. A subclass may do it `again` on another engine."""
        if is_recast(error):
            raise error
        raise recast(error, kind_for(error)) from error


@cache
def _background(process: int) -> ThreadPoolExecutor:
    """A forked child has none of its parent's threads, and so gets its own."""
    with unforked:
        from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(max(default_threads(), 2), "ranvier")
