"""Calls to Windows, and its way of saying who may write a file."""

from __future__ import annotations

import ctypes
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from ranvier.native.systems.base import WORD

assert sys.platform == "win32"

# It has `WaitOnAddress`, which kernel32 lacks.
_SYNCHRONIZATION = "api-ms-win-core-synch-l1-2-0"
_LIBRARIES = [
    ctypes.WinDLL(name, use_last_error=True) for name in ("kernel32", "advapi32", _SYNCHRONIZATION)
]
THIS_PROCESS = -1
_FILE_OBJECT, _OWNER, _ACCESS_LIST, _TOKEN_QUERY, _TOKEN_USER = 1, 1, 4, 8, 1
# LocalSystem, the administrators, and the two names for whoever owns the file.
_ALWAYS_TRUSTED = {"S-1-5-18", "S-1-5-32-544", "S-1-3-0", "S-1-3-4"}
# To write or append, to change the access list or the owner, and the generic "all" and "write".
_WRITING = 0x2 | 0x4 | 0x40000 | 0x80000 | 0x10000000 | 0x40000000
_ALLOWS, _DENIES = 0, 1


@cache
def function(name: str) -> ctypes._NamedFuncPointer:
    found = next(library for library in _LIBRARIES if hasattr(library, name))[name]
    found.restype = WORD
    return found


def call(name: str, *arguments: object) -> int:
    """The whole word that it returns. Integers are passed as words too."""
    result: int = function(name)(*(WORD(a) if isinstance(a, int) else a for a in arguments))
    return result


def succeed(name: str, *arguments: object) -> None:
    """For a function that gives a BOOL, which fills only half of the word."""
    if not call(name, *arguments) & 0xFFFFFFFF:
        raise last_error()


def last_error() -> OSError:
    return ctypes.WinError(ctypes.get_last_error())


@contextmanager
def private_security(*, is_readable: bool = False) -> Iterator[int]:
    """A security descriptor that inherits nothing, as a folder may let every user write."""
    rights = f"D:P(A;;FA;;;{_user()})(A;;FA;;;SY)(A;;FA;;;BA)" + "(A;;FR;;;WD)" * is_readable
    with _allocation() as security:
        name = "ConvertStringSecurityDescriptorToSecurityDescriptorW"
        succeed(name, rights, 1, ctypes.byref(security), None)
        yield security.value


def set_access(path: str, security: object) -> None:
    succeed("SetFileSecurityW", path, _ACCESS_LIST, security)


def access_of(path: str) -> object:
    # An access list has at most 64 KiB.
    security, size = ctypes.create_string_buffer(1 << 17), WORD()
    succeed("GetFileSecurityW", path, _ACCESS_LIST, security, len(security), ctypes.byref(size))
    return security


def is_trusted(handle: int) -> bool:
    owner, entries, trusted = WORD(), WORD(), {_user(), *_ALWAYS_TRUSTED}
    with _allocation() as security:
        results = ctypes.byref(owner), None, ctypes.byref(entries), None, ctypes.byref(security)
        error = call("GetSecurityInfo", handle, _FILE_OBJECT, _OWNER | _ACCESS_LIST, *results)
        # Without a list, as on FAT, everyone may do everything.
        if error & 0xFFFFFFFF or not owner.value or not entries.value:
            return False
        return {_spelled(owner.value), *_writers(entries.value)} <= trusted


def _writers(access_list: int) -> Iterator[str]:
    (count,), entry = struct.unpack("<4xH", ctypes.string_at(access_list, 6)), access_list + 8
    for _ in range(count):
        kind, size, rights = struct.unpack("<BxHI", ctypes.string_at(entry, 8))
        if kind != _DENIES and rights & _WRITING:
            yield _spelled(entry + 8) if kind == _ALLOWS else "whoever meets a condition"
        entry += size


@cache
def _user() -> str:
    token, user, size = WORD(), (WORD * 32)(), WORD()
    succeed("OpenProcessToken", THIS_PROCESS, _TOKEN_QUERY, ctypes.byref(token))
    try:
        room = ctypes.sizeof(user)
        succeed("GetTokenInformation", token, _TOKEN_USER, user, room, ctypes.byref(size))
    finally:
        call("CloseHandle", token)
    return _spelled(user[0])


def _spelled(identifier: int) -> str:
    with _allocation() as text:
        succeed("ConvertSidToStringSidW", identifier, ctypes.byref(text))
        return ctypes.wstring_at(text.value)


@contextmanager
def _allocation() -> Iterator[WORD]:
    """A place for the address of memory that Windows allocates and the caller frees."""
    address = WORD()
    try:
        yield address
    finally:
        call("LocalFree", address)
