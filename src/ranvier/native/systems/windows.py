"""Windows 10 and later."""

from __future__ import annotations

import ctypes
import mmap
import msvcrt
import os
import struct
import sys
import winreg
from contextlib import suppress
from pathlib import Path

from ranvier.native.systems import win32
from ranvier.native.systems.base import WORD, Stamp, System
from ranvier.native.systems.conventions import WINDOWS

assert sys.platform == "win32"

_COMMIT_AND_RESERVE, _RELEASE = 0x3000, 0x8000
_READ_ONLY, _READ_WRITE, _EXECUTE_READ, _MAP_READ = 0x2, 0x4, 0x20, 0x4
_READING, _WRITING, _READING_ATTRIBUTES = 0x80000000, 0x40000000, 0x80
_SHARE_ALL, _CREATE_NEW, _OPEN_EXISTING, _FOLDERS_TOO = 7, 1, 3, 0x02000000
# File times count tenths of a microsecond from 1601.
_UNIX_EPOCH = 116_444_736 * 10**9
_PROCESSOR_KEY = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
# Of a SYSTEM_LOGICAL_PROCESSOR_INFORMATION: what it describes, and a cache's level and size.
_RELATION, _CACHE = struct.Struct("<8xI4xB3xI8x"), 2


class Windows(System):
    name = "Windows"
    convention = WINDOWS
    mappings_lock_files = True

    def __init__(self) -> None:
        # Python's own, which may be emulated.
        is_x86 = "(AMD64)" in sys.version
        self.architecture = "x86_64" if is_x86 else "aarch64" if "ARM64" in sys.version else "x86"
        self.libc = ctypes.CDLL("ucrtbase")
        frequency = ctypes.c_int64()
        win32.succeed("QueryPerformanceFrequency", ctypes.byref(frequency))
        self.ticks_per_second = frequency.value

    def function_address(self, name: str) -> int:
        return ctypes.cast(win32.function(name), ctypes.c_void_p).value or 0

    def pages(self, size: int) -> mmap.mmap:
        return mmap.mmap(-1, size)

    def map_code(self, code: bytes) -> int:
        address = win32.call("VirtualAlloc", 0, len(code), _COMMIT_AND_RESERVE, _READ_WRITE)
        if not address:
            raise win32.last_error()
        ctypes.memmove(address, code, len(code))
        win32.succeed("VirtualProtect", address, len(code), _EXECUTE_READ, ctypes.byref(WORD()))
        win32.succeed("FlushInstructionCache", win32.THIS_PROCESS, address, len(code))
        return address

    def unmap_code(self, address: int, size: int) -> None:
        win32.call("VirtualFree", address, 0, _RELEASE)

    def map_file(self, descriptor: int, size: int) -> int:
        section = win32.call("CreateFileMappingW", _handle(descriptor), 0, _READ_ONLY, 0, 0, 0)
        if not section:
            raise win32.last_error()
        try:
            if address := win32.call("MapViewOfFile", section, _MAP_READ, 0, 0, size):
                return address
            raise win32.last_error()
        finally:
            win32.call("CloseHandle", section)

    def unmap_file(self, address: int, size: int) -> None:
        win32.call("UnmapViewOfFile", address)

    def put_back(self, address: int, size: int) -> None:
        # Unlocking pages that are not locked takes them out of the working set.
        win32.call("VirtualUnlock", address, size)

    def peak_resident_bytes(self) -> int:
        counters = (WORD * 9)()
        win32.succeed(
            "K32GetProcessMemoryInfo", win32.THIS_PROCESS, counters, ctypes.sizeof(counters)
        )
        return int(counters[1])

    def release(self) -> str:
        return str(sys.getwindowsversion()[:3])

    def processor_name(self) -> str:
        with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, _PROCESSOR_KEY) as key:
            return str(winreg.QueryValueEx(key, "ProcessorNameString")[0]).strip()
        return ""

    def processors(self) -> int:
        own, every = ctypes.c_size_t(), ctypes.c_size_t()
        win32.call(
            "GetProcessAffinityMask", win32.THIS_PROCESS, ctypes.byref(own), ctypes.byref(every)
        )
        # The mask is empty for a process that spans several groups of 64.
        return own.value.bit_count() or super().processors()

    def second_level_cache_bytes(self) -> int | None:
        table, size = ctypes.create_string_buffer(1 << 16), ctypes.c_uint32(1 << 16)
        with suppress(OSError):
            win32.succeed("GetLogicalProcessorInformation", table, ctypes.byref(size))
            for kind, level, nbytes in _RELATION.iter_unpack(table.raw[: size.value]):
                if (kind, level) == (_CACHE, 2):
                    return int(nbytes)
        return None

    def open_to_read(self, path: str | Path) -> int:
        return _open(path, _READING, _OPEN_EXISTING)

    def create_private(self, path: str | Path) -> int:
        with win32.private_security() as security:
            attributes = (WORD * 3)(3 * ctypes.sizeof(WORD), security, False)
            return _open(path, _WRITING, _CREATE_NEW, attributes)

    def publish(self, path: Path) -> None:
        with win32.private_security(is_readable=True) as security:
            win32.set_access(str(path), security)

    def copy_permissions(self, source: Path, destination: Path) -> None:
        with suppress(OSError):
            win32.set_access(str(destination), win32.access_of(str(source)))

    def is_trusted(self, descriptor: int, status: os.stat_result) -> bool:
        return win32.is_trusted(_handle(descriptor))

    def stamp(self, file: int | str | Path) -> Stamp:
        if not isinstance(file, int):
            descriptor = _open(file, _READING_ATTRIBUTES, _OPEN_EXISTING)
            try:
                return self.stamp(descriptor)
            finally:
                os.close(descriptor)
        # `st_ctime` is the time of creation here. The time of change is a FILE_BASIC_INFO's fourth.
        s, times = os.fstat(file), (ctypes.c_int64 * 5)()
        win32.call("GetFileInformationByHandleEx", _handle(file), 0, times, ctypes.sizeof(times))
        changed = 100 * (times[3] - _UNIX_EPOCH) if times[3] else s.st_mtime_ns
        return Stamp(s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, changed)


def _handle(descriptor: int) -> int:
    return msvcrt.get_osfhandle(descriptor)


def _open(path: str | Path, access: int, how: int, attributes: object = None) -> int:
    name = os.fspath(path)
    handle = win32.call("CreateFileW", name, access, _SHARE_ALL, attributes, how, _FOLDERS_TOO, 0)
    if handle == -1:
        raise win32.last_error()
    return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)
