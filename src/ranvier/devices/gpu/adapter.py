"""One WebGPU adapter, with the pipelines and weights that all of its executables share."""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakSet, WeakValueDictionary

import numpy as np
import wgpu
from wgpu.backends.wgpu_native._ffi import ffi, lib

from ranvier.graph.deferred import Deferred, array_of
from ranvier.graph.errors import DeviceError, ResultCode
from ranvier.graph.forks import after_fork
from ranvier.graph.types import Array, u8
from ranvier.native.systems import system

CHOICE_VARIABLE = "RANVIER_GPU"
_KINDS = "DiscreteGPU", "IntegratedGPU", "VirtualGPU", "Unknown", "CPU"
# Through OpenGL, a software driver may not say that it is one.
_SOFTWARE_NAMES = "llvmpipe", "softpipe", "swiftshader", "basic render driver"
# Shaders count bytes in an i32.
_MOST_BINDING_BYTES = (1 << 31) - 256
# Shaders load up to this many bytes at once.
_GRAIN = 16
_USAGE = wgpu.BufferUsage
STORAGE = _USAGE.STORAGE | _USAGE.COPY_SRC | _USAGE.COPY_DST
UNIFORM = _USAGE.UNIFORM | _USAGE.COPY_DST
READBACK = _USAGE.MAP_READ | _USAGE.COPY_DST
TIMES = _USAGE.QUERY_RESOLVE | _USAGE.COPY_SRC

_handles: WeakSet[Any] = WeakSet()


def _abandon_handles() -> None:
    """A child has none of the driver's threads, so even releasing a handle could hang it."""
    for handle in _handles:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(handle))
    # Mesa's own exit handler joins those threads, and crashes.
    system.skip_exit_handlers()


after_fork(_abandon_handles)


@dataclass
class Traffic:
    """All that has gone to and from an adapter, and the seconds that the host waited for it."""

    dispatches: int = 0
    submissions: int = 0
    uploaded_bytes: int = 0
    downloaded_bytes: int = 0
    shaders: int = 0
    waited_seconds: float = 0.0


class Pipeline(NamedTuple):
    handle: Any
    layout: Any


class Adapter:
    """The best one, or the best whose description has `choice` in it.

    It asks for no optional feature but timestamps, so the shaders are the same everywhere.
    """

    def __init__(self, choice: str | None = None) -> None:
        choice = os.environ.get(CHOICE_VARIABLE, "") if choice is None else choice
        handle = _choose(choice)
        self.description, self.is_software = _describe(handle.info), _is_software(handle.info)
        self.has_timestamps = "timestamp-query" in handle.features
        self.traffic = Traffic()
        self._process, self._lock = os.getpid(), threading.RLock()
        with self.using():
            features = ["timestamp-query"] if self.has_timestamps else []
            self.device = self.own(self.own(handle).request_device_sync(required_features=features))
        self.queue, limits = self.own(self.device.queue), self.device.limits
        largest = limits["max-storage-buffer-binding-size"], limits["max-buffer-size"]
        self.binding_bytes: int = min(*largest, _MOST_BINDING_BYTES) // _GRAIN * _GRAIN
        self.most_groups: int = limits["max-compute-workgroups-per-dimension"]
        self.uniform_alignment: int = limits["min-uniform-buffer-offset-alignment"]
        self._layouts: dict[tuple[bool, ...], tuple[Any, Any]] = {}
        self._pipelines: WeakValueDictionary[str, Any] = WeakValueDictionary()
        self._weights: WeakValueDictionary[str, Any] = WeakValueDictionary()

    def expect_usable(self) -> None:
        if os.getpid() != self._process:
            raise DeviceError(
                "the GPU was opened before this process was forked",
                remedy="start processes with 'spawn', or first use the GPU after the fork",
                code=ResultCode.UNAVAILABLE_DEVICE,
            )

    @contextmanager
    def using(self) -> Iterator[None]:
        """One thread at a time, and whatever the driver raises becomes a `DeviceError`."""
        self.expect_usable()
        with self._lock, driver_errors():
            yield

    def own(self, handle: Any) -> Any:
        """Every handle that outlives a call must pass through here, for the sake of forks."""
        _handles.add(handle)
        return handle

    def buffer(self, nbytes: int, usage: int = STORAGE) -> Any:
        if usage == STORAGE and nbytes > self.binding_bytes:
            cause = f"a tensor has {nbytes:,} bytes, but a binding holds {self.binding_bytes:,}"
            raise DeviceError(cause, code=ResultCode.RESOURCE_EXHAUSTED_PERSISTENT)
        size = max(-(-nbytes // _GRAIN), 1) * _GRAIN
        return self.own(self.device.create_buffer(size=size, usage=usage))

    def write(self, buffer: Any, contents: Array) -> None:
        data = np.ascontiguousarray(contents).reshape(-1).view(u8)
        whole = data.size // 4 * 4
        if whole:
            self.queue.write_buffer(buffer, 0, data[:whole])
        if whole < data.size:
            self.queue.write_buffer(buffer, whole, data[whole:].tobytes().ljust(4, b"\0"))
        self.traffic.uploaded_bytes += data.size

    def upload(self, contents: Array) -> Any:
        buffer = self.buffer(contents.nbytes)
        self.write(buffer, contents)
        return buffer

    def weight(self, key: str, data: Array | Deferred) -> Any:
        """Uploaded once for all the plans that have it."""
        if (buffer := self._weights.get(key)) is None:
            buffer = self._weights[key] = self.upload(array_of(data))
            # The driver keeps a second copy until a submission.
            self.queue.submit([])
        return buffer

    def pipeline(self, source: str, writes: tuple[bool, ...]) -> Pipeline:
        if writes not in self._layouts:
            self._layouts[writes] = self._lay_out(writes)
        bindings, layout = self._layouts[writes]
        if (handle := self._pipelines.get(source)) is None:
            stage = {"module": self.device.create_shader_module(code=source), "entry_point": "main"}
            handle = self.own(self.device.create_compute_pipeline(layout=layout, compute=stage))
            self._pipelines[source] = handle
            self.traffic.shaders += 1
        return Pipeline(handle, bindings)

    def bind_group(self, layout: Any, uniforms: dict[str, Any], buffers: Sequence[Any]) -> Any:
        resources = [uniforms, *({"buffer": b, "offset": 0, "size": b.size} for b in buffers)]
        entries = [{"binding": n, "resource": resource} for n, resource in enumerate(resources)]
        return self.own(self.device.create_bind_group(layout=layout, entries=entries))

    def seconds_per_tick(self) -> float:
        # The Python package has no method for this.
        return float(lib.wgpuQueueGetTimestampPeriod(self.queue._internal)) * 1e-9

    def _lay_out(self, writes: tuple[bool, ...]) -> tuple[Any, Any]:
        kinds = ["uniform", *("storage" if w else "read-only-storage" for w in writes)]
        entries = [
            {"binding": number, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
            for number, kind in enumerate(kinds)
        ]
        bindings = self.own(self.device.create_bind_group_layout(entries=entries))
        return bindings, self.own(self.device.create_pipeline_layout(bind_group_layouts=[bindings]))


def encode(compute_pass: Any, commands: Iterable[tuple[Any, Any, int, int, object]]) -> None:
    """Fills and ends the pass. Each command has a pipeline, a bind group and a grid.

    The package's own methods would take most of a run's host time, in looking for errors that
    only the end of the encoding can report.
    """
    raw = compute_pass._internal
    for pipeline, bind_group, columns, rows, _ in commands:
        lib.wgpuComputePassEncoderSetPipeline(raw, pipeline._internal)
        lib.wgpuComputePassEncoderSetBindGroup(raw, 0, bind_group._internal, 0, ffi.NULL)
        lib.wgpuComputePassEncoderDispatchWorkgroups(raw, columns, rows, 1)
    compute_pass.end()


@contextmanager
def driver_errors() -> Iterator[None]:
    try:
        yield
    except (wgpu.GPUError, wgpu.GPUPipelineError, RuntimeError) as error:
        raise DeviceError(f"the driver failed: {' '.join(str(error).split())}") from error


def _choose(choice: str) -> Any:
    # Mesa complains on the terminal if this is unset, though it looks only for a display there.
    is_unset = "XDG_RUNTIME_DIR" not in os.environ
    os.environ.setdefault("XDG_RUNTIME_DIR", os.devnull)
    try:
        found = wgpu.gpu.enumerate_adapters_sync()
    finally:
        if is_unset:
            del os.environ["XDG_RUNTIME_DIR"]
    if not found:
        raise DeviceError("there is no adapter: install your GPU's Vulkan driver")
    matching = [handle for handle in found if choice.lower() in _describe(handle.info).lower()]
    if not matching:
        listed = "; ".join(_describe(handle.info) for handle in found)
        raise DeviceError(f"{CHOICE_VARIABLE} is {choice!r}, but the adapters are: {listed}")
    return min(matching, key=lambda handle: _preference(handle.info))


def _preference(info: Any) -> tuple[bool, bool, int]:
    kind = info["adapter_type"] if info["adapter_type"] in _KINDS else "Unknown"
    return _is_software(info), "GL" in info["backend_type"], _KINDS.index(kind)


def _is_software(info: Any) -> bool:
    name = info["device"].lower()
    return info["adapter_type"] == "CPU" or any(known in name for known in _SOFTWARE_NAMES)


def _describe(info: Any) -> str:
    kind = ", software" if _is_software(info) else ""
    return f"{info['device']} through {info['backend_type']}{kind}"
