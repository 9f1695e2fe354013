"""The life of the DSP: started when first needed, shared by threads, restarted after a failure."""

from __future__ import annotations

import atexit
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ranvier.devices.hexagon.transport import VERSION, Pool, Transport
from ranvier.devices.protocol import Control, stopped
from ranvier.graph.errors import DeviceError
from ranvier.graph.forks import after_fork

_WAIT_SECONDS = 0.02

Connect = Callable[[], Transport]


class Session:
    """One life of the DSP. Each pool belongs to an owner, and goes when that is collected."""

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self._pools: dict[weakref.ref[object], list[Pool]] = {}
        # The collector may run anywhere, so it only leaves a note.
        self._gone: list[weakref.ref[object]] = []

    def pools(self, owner: object, make: Callable[[Transport], list[Pool]]) -> list[Pool]:
        """The owner's pools, which are made if it has none in this life."""
        if weakref.ref(owner) not in self._pools:
            self._pools[weakref.ref(owner, self._gone.append)] = make(self.transport)
        return self._pools[weakref.ref(owner)]

    def tidy(self) -> None:
        while self._gone:
            for pool in self._pools.pop(self._gone.pop()):
                self.transport.release(pool)


class Dsp:
    def __init__(self, connect: Connect) -> None:
        self._connect, self._lock = connect, threading.Lock()
        self.session: Session | None = None
        self._last_log = ""
        atexit.register(self.shut_down)
        after_fork(self._disown)

    @contextmanager
    def held(self, control: Control) -> Iterator[Session]:
        """Sole use of a running DSP. An exception leaves its state unknown, so it is stopped."""
        while not self._lock.acquire(timeout=_WAIT_SECONDS):
            if control.stop:
                raise stopped()
        try:
            self.session = self.session or self._start()
            self.session.tidy()
            yield self.session
        except BaseException:
            self.shut_down()
            raise
        finally:
            self._lock.release()

    def log(self) -> str:
        """Of the DSP that is running, or else of the last one."""
        return self.session.transport.log() if self.session else self._last_log

    def shut_down(self) -> None:
        session, self.session = self.session, None
        if session:
            self._last_log = session.transport.log()
            session.transport.close()

    def _start(self) -> Session:
        try:
            return self._greet()
        except DeviceError:
            # As Android's driver does, restart once on a wrong answer.
            self.shut_down()
            return self._greet()

    def _greet(self) -> Session:
        self.session = Session(self._connect())
        if (version := self.session.transport.version()) != VERSION:
            raise DeviceError(f"the DSP speaks version {version} of the protocol, not {VERSION}")
        return self.session

    def _disown(self) -> None:
        self._lock = threading.Lock()
        self.shut_down()


_dsps: dict[Connect, Dsp] = {}


def dsp_behind(connect: Connect) -> Dsp:
    """The process's one DSP on this transport."""
    return _dsps.get(connect) or _dsps.setdefault(connect, Dsp(connect))
