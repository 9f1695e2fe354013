"""What the device needs of a DSP. The emulator provides it; a board's driver could instead."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from ranvier.graph.types import Array

# Changes whenever the frame or the requests do.
VERSION = 1


class Pool(Protocol):
    """Zeroed memory that both processors see, aligned to a page."""

    @property
    def memory(self) -> Array:
        """The bytes, as the host sees them."""

    @property
    def address(self) -> int:
        """Where the DSP sees them."""


class Transport(Protocol):
    """One life of a DSP, used by one thread at a time. Any failure is a `DeviceError`."""

    def version(self) -> int:
        """Ask the DSP which version of the protocol it speaks."""

    def allocate(self, nbytes: int) -> Pool:
        """A pool for data."""

    def load(self, code: bytes) -> Pool:
        """A pool that holds this code, ready to run."""

    def release(self, pool: Pool) -> None: ...

    def execute(self, function: int, frame: int, watch: Callable[[], None]) -> int:
        """Run `function(frame)`, and give its status. Caches are flushed before and after.

        The DSP puts its clock in the frame. While the host waits it calls `watch` now and then,
        which raises to give up; the transport is then only fit to be closed.
        """

    def log(self) -> str:
        """The latest requests and answers, and whatever else the DSP has said."""

    def close(self) -> None:
        """Stop the DSP, whatever its state, and free every pool."""
