"""The transport to `qemu-hexagon`: a child process, a socket for requests, and shared memory.

Pools are ranges of one anonymous file, which the system frees when both sides are gone.
"""

from __future__ import annotations

import itertools
import mmap
import os
import resource
import shutil
import signal
import socket
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ranvier.devices.hexagon.messages import ANSWER, FAILED, REQUEST, SEAL, Command
from ranvier.devices.hexagon.transport import Pool, Transport
from ranvier.graph.errors import DeviceError, ResultCode
from ranvier.graph.types import Array, u8
from ranvier.native.hexagon import PAGE_BYTES

# How long a request that runs no graph may take.
PATIENCE_SECONDS = 5.0
_WATCH_SECONDS = 0.02
_LOGGED_REQUESTS = 64
_LOGGED_BYTES = 4096


def find_emulator() -> str | None:
    return shutil.which("qemu-hexagon") or shutil.which("qemu-hexagon-static")


class _Pool(NamedTuple):
    memory: Array
    address: int


@dataclass(frozen=True)
class Launcher:
    """Starts emulators. It is cached with a step, so a warm start need not compile a server."""

    server: bytes

    def __call__(self) -> Transport:
        return Emulator(self.server)


class Emulator:
    def __init__(self, server: bytes) -> None:
        self._owner, self._serials = os.getpid(), itertools.count(1)
        self._history: deque[str] = deque(maxlen=_LOGGED_REQUESTS)
        # The pages of the file that each pool has, and its mapping, by its address on the DSP.
        self._pools: dict[int, tuple[range, mmap.mmap]] = {}
        with ExitStack() as kept, ExitStack() as passed:
            self._memory, self._errors = (_anonymous_file(kept, name) for name in ("pools", "log"))
            program = _anonymous_file(passed, "server")
            os.write(program, server)
            os.fchmod(program, 0o700)
            self._socket, theirs = socket.socketpair()
            kept.enter_context(self._socket).settimeout(_WATCH_SECONDS)
            self.process = _start(program, passed.enter_context(theirs), self._memory, self._errors)
            self._files = kept.pop_all()

    def version(self) -> int:
        return self._ask(Command.VERSION)

    def allocate(self, nbytes: int) -> Pool:
        return self._map(Command.MAP_DATA, nbytes, b"")

    def load(self, code: bytes) -> Pool:
        return self._map(Command.MAP_CODE, len(code), code)

    def release(self, pool: Pool) -> None:
        pages, mapping = self._pools.pop(pool.address)
        if self._ask(Command.UNMAP, pool.address, len(pages)):
            raise DeviceError("the DSP could not unmap a pool")
        mapping.madvise(mmap.MADV_REMOVE)

    def execute(self, function: int, frame: int, watch: Callable[[], None]) -> int:
        return self._ask(Command.EXECUTE, function, frame, watch=watch)

    def log(self) -> str:
        said = os.pread(self._errors, _LOGGED_BYTES, 0).decode(errors="replace")
        return "\n".join([*self._history, *said.splitlines()])

    def close(self) -> None:
        # A forked child lets go of its copies, and leaves its parent's DSP alone.
        if os.getpid() == self._owner:
            # The emulator may be a script with children of its own.
            if self.process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            for _, mapping in self._pools.values():
                mapping.madvise(mmap.MADV_REMOVE)
        self._pools.clear()
        self._files.close()

    def _map(self, command: Command, nbytes: int, contents: bytes) -> Pool:
        pages = self._free_pages(max(-(-nbytes // PAGE_BYTES), 1))
        start, size = pages.start * PAGE_BYTES, len(pages) * PAGE_BYTES
        os.ftruncate(self._memory, max(os.fstat(self._memory).st_size, start + size))
        mapping = mmap.mmap(self._memory, size, offset=start)
        mapping.write(contents)
        address = self._ask(command, pages.start, len(pages), self._memory)
        if address == FAILED:
            cause = f"the DSP has no room for {nbytes:,} more bytes"
            raise DeviceError(cause, remedy="use a smaller input", code=ResultCode.OUT_OF_MEMORY)
        self._pools[address] = pages, mapping
        return _Pool(np.frombuffer(mapping, u8, nbytes), address)

    def _free_pages(self, count: int) -> range:
        start = 0
        for taken in sorted((pages for pages, _ in self._pools.values()), key=lambda p: p.start):
            if taken.start - start >= count:
                break
            start = taken.stop
        return range(start, start + count)

    def _ask(
        self, command: Command, *arguments: int, watch: Callable[[], None] | None = None
    ) -> int:
        serial = next(self._serials) % (1 << 32)
        self._history.append(" ".join([f"{serial}: {command.name}", *map(hex, arguments)]))
        request = REQUEST.pack(serial, command, *(*arguments, 0, 0, 0)[:3])
        try:
            self._socket.sendall(request, socket.MSG_NOSIGNAL)
            answer = self._receive(watch or _impatience())
        except (OSError, EOFError):
            raise self._death() from None
        echo, result, seal = ANSWER.unpack(answer)
        if echo != serial or seal != serial ^ result ^ SEAL:
            raise DeviceError(f"the DSP answered {command.name} with nonsense ({answer.hex()})")
        self._history[-1] += f" -> {result:#x}"
        return int(result)

    def _receive(self, watch: Callable[[], None]) -> bytes:
        answer = b""
        while len(answer) < ANSWER.size:
            try:
                part = self._socket.recv(ANSWER.size - len(answer))
            except TimeoutError:
                watch()
                continue
            if not part:
                raise EOFError
            answer += part
        return answer

    def _death(self) -> DeviceError:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        cause = f"the DSP's process ended with status {self.process.returncode}"
        return DeviceError(cause, code=ResultCode.DEAD_OBJECT)


def _impatience() -> Callable[[], None]:
    deadline = time.monotonic() + PATIENCE_SECONDS

    def watch() -> None:
        if time.monotonic() > deadline:
            raise DeviceError(f"the DSP did not answer within {PATIENCE_SECONDS:g} s")

    return watch


def _anonymous_file(stack: ExitStack, name: str) -> int:
    descriptor = os.memfd_create(f"ranvier-hexagon-{name}")
    stack.callback(os.close, descriptor)
    return descriptor


def _start(
    program: int, requests: socket.socket, memory: int, errors: int
) -> subprocess.Popen[bytes]:
    """The server dies with the thread that starts it, so it gets one that waits for it to end."""
    started: Future[subprocess.Popen[bytes]] = Future()

    def keep() -> None:
        try:
            # In a session of its own, the terminal's Ctrl-C does not reach it.
            process = subprocess.Popen(
                [find_emulator() or "qemu-hexagon", f"/proc/self/fd/{program}"],
                stdin=requests.fileno(),
                stdout=requests.fileno(),
                stderr=errors,
                pass_fds=[program, memory],
                start_new_session=True,
            )
        except OSError as error:
            started.set_exception(DeviceError(f"the emulator did not start: {error}"))
            return
        with suppress(OSError):
            resource.prlimit(process.pid, resource.RLIMIT_CORE, (0, 0))
        started.set_result(process)
        process.wait()

    threading.Thread(target=keep, name="ranvier-hexagon", daemon=True).start()
    return started.result()
