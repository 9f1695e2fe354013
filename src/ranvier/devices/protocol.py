"""What a device is to the runtime.

A `Device` judges nodes and prepares a graph as an `Executable`, which threads share. Each
execution gets its own `Workspace`, binds arrays to it, and launches the resulting `Call` any
number of times.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from time import perf_counter_ns
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

from ranvier.graph.errors import DeadlineError, Error

if TYPE_CHECKING:
    from ranvier.graph.ir import Graph, Node
    from ranvier.graph.op import Op
    from ranvier.graph.origin import Origin
    from ranvier.graph.types import Array, DType

Precision = Literal["full", "fast"]


class Refusal(NamedTuple):
    """Why a device cannot run a node."""

    needs: str
    found: str
    remedy: str = ""


class Options(NamedTuple):
    """How to prepare a graph. With `profile`, each call records the time of its kernels.

    A `precision` of "fast" allows float32 products an error up to that of bfloat16.
    """

    threads: int = 1
    profile: bool = False
    precision: Precision = "full"


class Sample(NamedTuple):
    """What one kernel has cost so far. Fusion makes a kernel serve several operators."""

    kernel: str
    origins: tuple[Origin, ...]
    executions: int
    # Seconds on the CPU; an emulated device counts something else, and names it.
    cost: float
    unit: str = "seconds"
    multiply_accumulates: int = 0
    bytes_moved: int = 0


class Control(ctypes.Structure):
    """Memory that running code watches. Any thread may set `stop`, which gives a DeadlineError.

    `deadline_ns` is a time of `time.perf_counter_ns`, or zero. A device need not watch it: the
    runtime sets `stop` when it passes, unless every executable `is_direct`.
    `threads`, unless it is zero, may be fewer than the executable was prepared for.
    """

    _fields_ = (
        ("stop", ctypes.c_int64),
        ("loop_timeout_ns", ctypes.c_int64),
        ("deadline_ns", ctypes.c_int64),
        ("threads", ctypes.c_int64),
    )

    def is_due(self) -> bool:
        """Whether the run should stop."""
        return bool(self.stop or 0 < self.deadline_ns <= perf_counter_ns())


class Call(Protocol):
    """An executable with its arrays bound. It keeps them alive."""

    @property
    def launch(self) -> Callable[[], int]:
        """Runs once. It raises or returns a status: zero for success, or one for `failure`.

        It is an attribute so that it can be the native function itself, with no Python between.
        """

    def failure(self, status: int) -> BaseException | Error:
        """The exception for a status other than zero."""

    def results(self) -> list[Array]:
        """After a launch, every output: the array bound to it, or else one of the device's own,
        valid until the workspace is launched again. The symbols that the graph binds from data
        are added to the `sizes` given to `bind`."""


class Workspace(Protocol):
    """The scratch memory of one execution. Its calls run one at a time."""

    def bind(
        self, inputs: Sequence[Array], outputs: Sequence[Array | None], sizes: dict[str, int]
    ) -> Call:
        """Arrays are C-contiguous, of the graph's types, and no output overlaps another array.

        `sizes` has the graph's free symbols. An output is None if and only if its shape depends
        on symbols that the graph binds itself.
        """

    def samples(self) -> list[Sample]:
        """The profile so far, if one was asked for."""


class Executable(Protocol):
    """A prepared graph. If it pickles, the cache stores it, and maps its large arrays back in."""

    def workspace(self, control: Control) -> Workspace: ...


class Device(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def version(self) -> str:
        """Whatever decides the code that `prepare` makes, such as the processor's features."""

    def unavailable(self) -> str | None:
        """Why the device cannot be used here, and what to install; None if it can."""

    def assess(self, node: Node[Op]) -> Refusal | float:
        """Why the device cannot run the node, or an estimate of the seconds that it would take."""

    def transfer_seconds(self, nbytes: int) -> float:
        """An estimate of the time to move a tensor between the host and the device."""

    def prepare(self, graph: Graph, options: Options) -> Executable: ...


class TimedCall(Protocol):
    """What a call may add, if the device has a clock of its own."""

    def hardware_seconds(self) -> float | None:
        """How long the last launch spent on the hardware itself."""


class Allocator(Protocol):
    """What a device may add, to keep tensors from one execution to the next."""

    def allocate(self, nbytes: int) -> Array:
        """Bytes, 64-byte aligned, that the host can address and `bind` takes with no transfer."""


class Resident(Protocol):
    """A tensor in a device's memory, which the host cannot address."""

    @property
    def device(self) -> str: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    def read(self) -> Array: ...

    def write(self, contents: Array) -> None: ...


class Keeper(Protocol):
    """What a device may add, to keep state that only it uses in memory of its own.

    `bind` is then given these in place of arrays, and `results` gives them back.
    """

    def keep(self, shape: tuple[int, ...], dtype: DType) -> Resident: ...


class DirectExecutable(Protocol):
    """What an executable may add, to be launched with nothing round it."""

    @property
    def is_direct(self) -> bool:
        """Its calls never raise, always write the bound arrays, and watch `deadline_ns`."""

    @property
    def in_place(self) -> Sequence[tuple[int, int]]:
        """The positions of an input and of an output that may be bound to the same memory."""


class MovableCall(Protocol):
    """What a call may add, so that other arrays of the same shapes need no new `bind`."""

    def replace(self, position: int, array: Array | None) -> None:
        """Positions count on from the inputs into the outputs. None only lets go of the array."""


def is_host(device: Device) -> bool:
    """Whether it is Ranvier's own code on the caller's processor, so that its faults are ours."""
    return _states(device, "is_host")


def is_last_resort(device: Device) -> bool:
    """Whether it refuses nothing, but is so slow that it gets only what all others refuse."""
    return _states(device, "is_last_resort")


def _states(device: Device, fact: str) -> bool:
    """A plug-in that borrows one of our classes does not inherit its standing."""
    return bool(getattr(device, "__dict__", {}).get(fact, vars(type(device)).get(fact)))


def stopped() -> DeadlineError:
    """What a device raises when it finds `Control.stop` set."""
    return DeadlineError("the run was stopped")
