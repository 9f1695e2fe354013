"""Linux, in a container or under a service manager's restrictions too."""

from __future__ import annotations

import ctypes
import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate

from ranvier.native.systems.base import WORD
from ranvier.native.systems.conventions import LINUX
from ranvier.native.systems.posix import RUNNABLE, Posix

_MOST_CACHES = 4
_AT_HWCAP, _AT_HWCAP2 = 16, 26
_ARM_FEATURE_BITS = {"asimd": (_AT_HWCAP, 1), "asimddp": (_AT_HWCAP, 20), "i8mm": (_AT_HWCAP2, 13)}


class Linux(Posix):
    name = "Linux"
    convention = LINUX
    runs_linux_programs = True
    _root = ""

    def map_code(self, code: bytes) -> int:
        try:
            address = super().map_code(code)
        except PermissionError:
            address = self._map_code_from_a_file(code)
        if self.architecture == "aarch64":
            # Arm's instruction cache does not see writes. NumPy has already loaded this library.
            ctypes.CDLL("libgcc_s.so.1")["__clear_cache"](WORD(address), WORD(address + len(code)))
        return address

    def _map_code_from_a_file(self, code: bytes) -> int:
        """Under MemoryDenyWriteExecute, memory that was writable can never be run.

        The file has no name. It is in memory if that is allowed, as folders are often `noexec`.
        """
        with suppress(OSError), open(os.memfd_create("ranvier"), "w+b") as file:
            file.write(code)
            file.flush()
            return self._map(len(code), RUNNABLE, mmap.MAP_PRIVATE, file.fileno())
        import tempfile

        with tempfile.TemporaryFile() as file:
            file.write(code)
            file.flush()
            return self._map(len(code), RUNNABLE, mmap.MAP_PRIVATE, file.fileno())

    def trim_heap(self) -> None:
        if hasattr(self.libc, "malloc_trim"):
            self.libc.malloc_trim(0)

    def skip_exit_handlers(self) -> None:
        if hasattr(self.libc, "on_exit"):
            self.libc.on_exit(self.libc._exit, None)

    def peak_resident_bytes(self) -> int:
        # `getrusage` also counts the process that this one was forked from.
        peak = self._field("proc/self/status", "VmHWM")
        return 1024 * int(peak.split()[0]) if peak else super().peak_resident_bytes()

    def processor_name(self) -> str:
        return self._field("proc/cpuinfo", "model name")

    def processors(self) -> int:
        return len(os.sched_getaffinity(0))

    def quotas(self) -> Iterator[float]:
        """Those of the process's control groups and of their ancestors."""
        for membership in self._text("proc/self/cgroup").splitlines():
            _, controllers, path = membership.split(":", 2)
            if not controllers:
                mount, files = "sys/fs/cgroup", ["cpu.max"]
            elif "cpu" in controllers.split(","):
                mount, files = "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
            else:
                continue
            for folder in accumulate(path.split("/"), os.path.join):
                # No limit is spelt as a missing file, as "max" or as -1.
                with suppress(ValueError):
                    text = " ".join(self._text(f"{mount}/{folder}/{file}") for file in files)
                    quota, period = map(int, text.split())
                    if quota > 0:
                        yield quota / period

    def arm_features(self) -> set[str]:
        # Unlike /proc/cpuinfo, which LLVM reads, this is also right under an emulator.
        read, places = self.libc.getauxval, _ARM_FEATURE_BITS.items()
        return {name for name, (word, bit) in places if read(WORD(word)) >> bit & 1}

    def second_level_cache_bytes(self) -> int | None:
        for index in range(_MOST_CACHES):
            folder = f"sys/devices/system/cpu/cpu0/cache/index{index}"
            with suppress(ValueError):
                if int(self._text(f"{folder}/level")) == 2:
                    return int(self._text(f"{folder}/size").strip().removesuffix("K")) << 10
        return None

    def cache_folder(self) -> str:
        # Importing platformdirs for this would take longer than the rest of a warm start.
        home = os.environ.get("XDG_CACHE_HOME", "")
        return f"{home if os.path.isabs(home) else os.path.expanduser('~/.cache')}/ranvier"

    def _text(self, file: str) -> str:
        with suppress(OSError), open(f"{self._root}/{file}") as stream:
            return stream.read()
        return ""

    def _field(self, file: str, name: str) -> str:
        fields = (line.partition(":") for line in self._text(file).splitlines())
        return next((value.strip() for key, _, value in fields if key.strip() == name), "")
