"""`SessionOptions` and `RunOptions`. ONNX Runtime's own objects are taken for them too."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import Enum
from typing import Any, ClassVar

from ranvier.graph.types import Array
from ranvier.ort.enums import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    OrtExecutionProviderDevicePolicy,
)
from ranvier.ort.errors import (
    Fail,
    InvalidArgument,
    SessionRuntimeError,
    SessionTypeError,
    SessionValueError,
)
from ranvier.ort.hardware import CPU, OrtEpDevice
from ranvier.ort.process import DEFAULTS
from ranvier.ort.values import OrtValue

_POLL_SECONDS = 0.005


class _Settings:
    """Like a native object, it refuses a misspelt name and a value of the wrong type."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dataclass_fields__ and not name.startswith("_"):
            value = _like(self.__dataclass_fields__[name].default, name, value)
        elif "__dataclass_fields__" in vars(type(self)) and not (
            name.startswith("_") or hasattr(self, name)
        ):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        super().__setattr__(name, value)


def _like(default: Any, name: str, value: Any) -> Any:
    kind = type(default)
    if issubclass(kind, Enum):
        # Going by the name also admits ONNX Runtime's own enumerations.
        if getattr(value, "name", None) in kind.__members__:
            return kind[value.name]
    elif kind is bool or (hasattr(value, "__index__") if kind is int else isinstance(value, kind)):
        return kind(value)
    raise SessionTypeError(f"{name} cannot be {value!r}", remedy=f"give a {kind.__name__}")


def settings_of(options: SessionOptions | RunOptions) -> dict[str, Any]:
    """The attributes that a program may set."""
    return {f.name: getattr(options, f.name) for f in fields(options) if f.name[0] != "_"}


@dataclass(eq=False)
class SessionOptions(_Settings):
    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    use_deterministic_compute: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    optimized_model_filepath: str = ""
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    profile_file_prefix: str = "onnxruntime_profile_"
    use_per_session_threads: bool = True
    _entries: dict[str, str] = field(default_factory=dict, repr=False)
    _dimensions: dict[str, int] = field(default_factory=dict, repr=False)
    _denotations: dict[str, int] = field(default_factory=dict, repr=False)
    _initializers: dict[str, Array] = field(default_factory=dict, repr=False)
    _external_initializers: dict[str, Array] = field(default_factory=dict, repr=False)
    _files: dict[str, memoryview] = field(default_factory=dict, repr=False)
    _libraries: list[str] = field(default_factory=list, repr=False)
    _has_providers: bool = field(default=False, repr=False)
    _is_cancelled: bool = field(default=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = _like("", key, value)

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key, "SessionOptions")

    def add_free_dimension_override_by_name(self, name: str, extent: int) -> None:
        self._dimensions[name] = _like(0, name, extent)

    def add_free_dimension_override_by_denotation(self, denotation: str, extent: int) -> None:
        self._denotations[denotation.upper()] = _like(0, denotation, extent)

    def add_initializer(self, name: str, value: OrtValue) -> None:
        """Use this tensor in place of the model's initializer of that name."""
        if name in self._initializers:
            raise SessionRuntimeError(f"the initializer {name!r} has been added already")
        self._initializers[name] = value.numpy()

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        """Use these tensors in place of those that the model keeps in other files."""
        _expect_same_lengths(names, values)
        self._external_initializers |= {n: v.numpy() for n, v in zip(names, values, strict=True)}

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        """Use these bytes in place of the model's external data files of those names."""
        _expect_same_lengths(names, buffers, lengths)
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self._files[name] = memoryview(buffer).cast("B")[:length]

    def register_custom_ops_library(self, library_name: str) -> None:
        """The library is not opened, so a model that uses its operators is refused."""
        if not os.path.isfile(library_name):
            raise Fail("there is no such library", where=library_name, remedy="check the path")
        self._libraries.append(os.fspath(library_name))

    def add_provider(self, provider_name: str, provider_options: Mapping[str, str]) -> None:
        if provider_name != CPU:
            raise SessionRuntimeError(f"the provider {provider_name!r} is not available")
        self._has_providers = True

    def add_provider_for_devices(
        self, ep_devices: Sequence[OrtEpDevice], ep_options: Mapping[str, str]
    ) -> None:
        if not ep_devices:
            raise InvalidArgument("no device was given", remedy="give one from get_ep_devices()")
        for device in ep_devices:
            self.add_provider(device.ep_name, ep_options)

    def set_provider_selection_policy(self, policy: OrtExecutionProviderDevicePolicy) -> None:
        _like(OrtExecutionProviderDevicePolicy.DEFAULT, "the policy", policy)
        self._has_providers = True

    def set_provider_selection_policy_delegate(self, delegate: Callable[..., Any]) -> None:
        """With one device there is nothing to choose, so the delegate is not called."""
        self._has_providers = True

    def has_providers(self) -> bool:
        return self._has_providers

    def set_load_cancellation_flag(self, value: bool) -> None:
        """A session that is being made looks at this before and after it compiles."""
        self._is_cancelled = value

    def set_ep_context_data_read_func(self, read_func: Callable[..., Any], *limits: int) -> None:
        """Ranvier runs no model that another provider has compiled, so it is never called."""

    def clear_ep_context_data_read_func(self) -> None:
        """See `set_ep_context_data_read_func`."""

    @property
    def _threads(self) -> int | None:
        wanted = self.intra_op_num_threads if self.use_per_session_threads else DEFAULTS.threads
        return max(wanted, 0) or None


def session_options(given: Any) -> SessionOptions:
    """Of ONNX Runtime's own object, only the attributes can be read."""
    if isinstance(given, SessionOptions):
        return given
    options = SessionOptions()
    if given is None:
        return options
    if not hasattr(given, "intra_op_num_threads"):
        raise SessionTypeError(
            f"sess_options is a {type(given).__name__}",
            remedy="give SessionOptions or None, and providers by their keyword",
        )
    for name, default in settings_of(options).items():
        setattr(options, name, getattr(given, name, default))
    return options


@dataclass(eq=False)
class RunOptions(_Settings):
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False
    _entries: dict[str, str] = field(default_factory=dict, repr=False)
    _adapters: list[object] = field(default_factory=list, repr=False)
    _is_terminated: bool = field(default=False, repr=False)
    _watches: set[Watch] = field(default_factory=set, repr=False)

    @property
    def terminate(self) -> bool:
        """While it is true, the runs that have these options fail, those in progress included."""
        return self._is_terminated

    @terminate.setter
    def terminate(self, value: bool) -> None:
        self._is_terminated = bool(value)
        for watch in list(self._watches) if value else ():
            watch.fire()

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = _like("", key, value)

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key, "RunOptions")

    def add_active_adapter(self, adapter: object) -> None:
        """Only ONNX Runtime can read its adapters, so a run that has one is refused."""
        self._adapters.append(adapter)


class Watch:
    """Calls `stop` if the options are terminated during the block, and never after it."""

    has_fired = False
    _ended: threading.Event | None = None

    def __init__(self, options: Any, stop: Callable[[], None]) -> None:
        self._options, self._stop = options, stop
        # Whoever takes the token first, to fire or to end, decides. A signal handler may be one.
        self._token = [None]

    def __enter__(self) -> None:
        options = self._options
        if isinstance(options, RunOptions):
            options._watches.add(self)
        elif hasattr(options, "terminate"):
            self._ended = threading.Event()
            threading.Thread(target=self._poll, args=[self._ended], name="ranvier").start()
        else:
            cause = f"run_options is a {type(options).__name__}"
            raise SessionTypeError(cause, remedy="give RunOptions or None")
        if options.terminate:
            self.__exit__()
            raise terminated()

    def __exit__(self, *details: object) -> None:
        self.has_fired = not self._take()
        if self._ended:
            self._ended.set()
        else:
            self._options._watches.discard(self)

    def fire(self) -> None:
        if self._take():
            self._stop()

    def _take(self) -> bool:
        try:
            self._token.pop()
        except IndexError:
            return False
        return True

    def _poll(self, ended: threading.Event) -> None:
        """ONNX Runtime's own object tells nobody when it is set."""
        while not ended.wait(_POLL_SECONDS):
            if self._options.terminate:
                self.fire()


def terminated() -> Fail:
    return Fail(
        "Exiting due to terminate flag being set to true.",
        remedy="set `terminate` to False to run with these options again",
    )


def _entry(entries: Mapping[str, str], key: str, owner: str) -> str:
    if key not in entries:
        raise SessionRuntimeError(f"there is no entry {key!r}", where=owner)
    return entries[key]


def _expect_same_lengths(*lists: Sequence[object]) -> None:
    if len(set(map(len, lists))) > 1:
        raise SessionValueError("the lists are of different lengths", where="SessionOptions")
