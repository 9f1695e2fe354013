"""macOS. No Mac has run this, so docs/platforms.md gives the source of each line."""

from __future__ import annotations

import ctypes
import gc

from ranvier.native.systems.base import WORD
from ranvier.native.systems.conventions import MACOS
from ranvier.native.systems.posix import ANONYMOUS, RUNNABLE, WRITABLE, Posix

_MAP_JIT = 0x800
_OPTIONAL = {"asimddp": "hw.optional.arm.FEAT_DotProd", "i8mm": "hw.optional.arm.FEAT_I8MM"}


class MacOS(Posix):
    name = "macOS"
    convention = MACOS

    def map_code(self, code: bytes) -> int:
        address = self._map(len(code), WRITABLE | RUNNABLE, ANONYMOUS | _MAP_JIT)
        # While it may write, this thread can run no generated code, as a finalizer would.
        collects = gc.isenabled()
        try:
            gc.disable()
            self.libc.pthread_jit_write_protect_np(0)
            ctypes.memmove(address, code, len(code))
        finally:
            self.libc.pthread_jit_write_protect_np(1)
            if collects:
                gc.enable()
        self.libc.sys_icache_invalidate(WORD(address), WORD(len(code)))
        return address

    def peak_resident_bytes(self) -> int:
        # Here alone, `getrusage` counts in bytes.
        return super().peak_resident_bytes() // 1024

    def processor_name(self) -> str:
        return self._setting("machdep.cpu.brand_string").rstrip(b"\0").decode()

    def processors(self) -> int:
        """The performance cores, which are level 0."""
        return self._number("hw.perflevel0.logicalcpu") or super().processors()

    def arm_features(self) -> set[str]:
        return {"asimd", *(name for name, setting in _OPTIONAL.items() if self._number(setting))}

    def second_level_cache_bytes(self) -> int | None:
        sharers = self._number("hw.perflevel0.cpusperl2")
        return self._number("hw.perflevel0.l2cachesize") // sharers if sharers else None

    def _number(self, name: str) -> int:
        return int.from_bytes(self._setting(name), "little")

    def _setting(self, name: str) -> bytes:
        """Empty if this version of the system does not have it."""
        value, size = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
        failed = self.libc.sysctlbyname(name.encode(), value, ctypes.byref(size), None, WORD(0))
        return b"" if failed else value.raw[: size.value]
