"""ONNX Runtime's functions, which ask about the whole process or set something for it."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any, NoReturn

from ranvier.ort.errors import Fail
from ranvier.ort.hardware import CPU, OrtEpDevice

# The release of ONNX Runtime whose behaviour this package mirrors.
VERSION = "1.32.0"
_PROVIDERS = (
    "Tensorrt", "CUDA", "MIGraphX", "OpenVINO", "Dnnl", "VitisAI", "QNN", "Nnapi", "VSINPU", "Js",
    "CoreML", "Dml", "Rknpu", "WebNN", "WebGpu", "Xnnpack", "CANN", "Azure", "CPU",
)  # fmt: skip


@dataclass
class _Defaults:
    """For the sessions that are made from now on."""

    seed: int | None = None
    # Of those that do without `use_per_session_threads`.
    threads: int = 0


DEFAULTS = _Defaults()


def set_seed(seed: int) -> None:
    """Where random operators without a `seed` of their own start."""
    DEFAULTS.seed = operator.index(seed)


def set_global_thread_pool_sizes(
    intra_op_num_threads: int = 0, inter_op_num_threads: int = 0
) -> None:
    DEFAULTS.threads = operator.index(intra_op_num_threads)


def get_available_providers() -> list[str]:
    return [CPU]


def get_all_providers() -> list[str]:
    """The names that a program may ask for, whether or not they are available."""
    return [f"{name}ExecutionProvider" for name in _PROVIDERS]


def get_ep_devices() -> list[OrtEpDevice]:
    return [OrtEpDevice()]


def get_device() -> str:
    return "CPU"


def get_version_string() -> str:
    return VERSION


def get_build_info() -> str:
    return f"ORT Build Info: Ranvier, in place of ONNX Runtime {VERSION}"


def print_debug_info() -> None:
    print(get_build_info())


def has_collective_ops() -> bool:
    return False


def register_execution_provider_library(registration_name: str, library_path: str) -> NoReturn:
    raise Fail(
        f"the provider {registration_name!r} works only inside ONNX Runtime",
        remedy="go on without it",
    )


def unregister_execution_provider_library(registration_name: str) -> NoReturn:
    raise Fail(f"the provider {registration_name!r} was not registered")


def _no_effect(*arguments: Any, **keywords: Any) -> None:
    """Ranvier has no telemetry, plans its own memory, needs no CUDA, and logs through `logging`."""


disable_telemetry_events = enable_telemetry_events = preload_dlls = _no_effect
create_and_register_allocator = create_and_register_allocator_v2 = _no_effect
set_default_logger_severity = set_default_logger_verbosity = _no_effect
set_default_logger_callback = _no_effect
