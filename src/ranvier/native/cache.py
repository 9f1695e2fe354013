"""The compile cache: a private, bounded directory of entries. No trouble here fails a compile.

An entry appears by an atomic rename, so writers need no lock. `entry_files` has its format.
"""

from __future__ import annotations

import copyreg
import functools
import io
import marshal
import os
import pickle
import re
import time
from _blake2 import blake2b
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from ranvier.graph.errors import printable
from ranvier.graph.interruptions import is_interruption, tolerating
from ranvier.graph.types import Array, DType, u8
from ranvier.native import entry_files, versions
from ranvier.native.systems import system

if TYPE_CHECKING:
    from pathlib import Path

_DEFAULT_MEGABYTES = 32 << 10
_OUR_FILES = re.compile(r"[0-9a-f]{40}\.[a-z]+(\.[0-9a-f]{16}\.partial)?")
_KINDS = ("plan", "summary", "model", "kernel", "weights", "digest", "study", "check")
_BLOCK = 4096
_ABANDONED_SECONDS = 600
# For each directory, what this process may write before it has to look at the total again.
_allowance: dict[str, int] = {}
# By the names of their files: the entries that something alive in this process needs.
_held: WeakValueDictionary[str, Any] = WeakValueDictionary()
_located: ContextVar[Path | None] = ContextVar("cache", default=None)


class Entry(NamedTuple):
    """A file in the cache. `used` is when it was last read or written, as from `time.time`."""

    path: Path
    model: str
    kind: str
    nbytes: int
    used: float


@contextmanager
def located(folder: Path) -> Iterator[None]:
    """For this thread and this block, the cache is that folder."""
    token = _located.set(folder)
    try:
        yield
    finally:
        _located.reset(token)


def directory() -> str:
    """Paths are strings here, since importing `pathlib` would add a tenth to a warm start."""
    if folder := _located.get():
        return str(folder)
    if chosen := os.environ.get("RANVIER_CACHE"):
        return os.path.expanduser(chosen)
    return system.cache_folder()


def size_limit() -> int:
    """The most bytes that the cache keeps. Zero turns it off."""
    chosen = os.environ.get("RANVIER_CACHE_MB", "")
    return (int(chosen) if chosen.isdecimal() else _DEFAULT_MEGABYTES) << 20


def digest(data: bytes) -> str:
    return blake2b(data, digest_size=20).hexdigest()


def key(*parts: object) -> str:
    """A name for what this version of the code makes from these parts."""
    return digest(ascii((code_version(), versions.of_the_runtime(), parts)).encode())


@functools.cache
def code_version() -> str:
    """A digest of the package's source, remembered so that a warm start need not read that."""
    stamp = versions.stamp_of_our_code()
    name = digest(marshal.dumps(stamp, 2))
    known = load(name, "digest")
    if isinstance(known, str):
        return known
    store(name, "digest", "ranvier", found := versions.digest_of_our_code(stamp))
    return found


def notes(kind: str) -> tuple[list[dict[str, str]], int]:
    """The notes of all entries of a kind, whatever versions wrote them, and how many entries could
    not be read."""
    found, unread = [], 0
    for name, _ in _files():
        if name.endswith(f".{kind}"):
            parts = _read(name.partition(".")[0], kind, is_wanted=False)
            unread += parts is None
            found += [marshal.loads(parts[0])] if parts and parts[0] else []
    return found, unread


def hold(key: str, kind: str, holder: object) -> None:
    """Keep this process from evicting the entry for as long as the holder lives."""
    _held[f"{key}.{kind}"] = holder


def has(key: str, kind: str) -> bool:
    return os.path.isfile(_path(f"{key}.{kind}"))


def load(key: str, kind: str) -> object:
    """What was stored under the key, with read-only arrays; None if it is missing or damaged."""
    with tolerating(Exception):
        if parts := _read(key, kind):
            return pickle.loads(parts[1], buffers=parts[2:])
    return None


def load_bytes(key: str, kind: str) -> Array | None:
    parts = _read(key, kind)
    return np.frombuffer(parts[0], u8) if parts else None


def store(
    key: str,
    kind: str,
    model: str,
    value: object,
    reducers: Mapping[type, Callable[[Any], Any]] | None = None,
    note: dict[str, str] | None = None,
) -> None:
    """Keep the value, if it pickles and there is room. `note` describes it to `notes`."""
    if not size_limit():
        return
    pickled = io.BytesIO()
    arrays: list[pickle.PickleBuffer] = []
    pickler = pickle.Pickler(pickled, protocol=5, buffer_callback=arrays.append)
    pickler.dispatch_table = {
        **copyreg.dispatch_table,
        np.ndarray: _reduce_array,
        **{type(np.dtype(code)): _reduce_dtype for code in "?bBhHiIlLefd"},
        **(reducers or {}),
    }
    # A plug-in's executable need not pickle.
    with tolerating(Exception):
        pickler.dump(value)
        noted = memoryview(marshal.dumps(note, 2) if note else b"")
        _write(key, kind, model, [noted, pickled.getbuffer(), *(array.raw() for array in arrays)])


def store_bytes(key: str, kind: str, model: str, data: Array) -> None:
    _write(key, kind, model, [data.data])


def make_room(needed: int, model: str) -> bool:
    """Evict what has been unused for longest, and what killed writers left behind.

    If that would not give room enough, it evicts nothing.
    """
    folder, limit, needed = directory(), size_limit(), max(needed, _BLOCK)
    if not limit:
        return False
    # Listing the directory for every small entry would take time quadratic in their number.
    _allowance[folder] = min(_allowance.get(folder, 0), limit // 64) - needed
    if _allowance[folder] >= 0:
        return True
    files = sorted(_files(), key=lambda file: file[1].st_atime)
    sizes = {name: max(status.st_size, _BLOCK) for name, status in files}
    if needed + sum(size for name, size in sizes.items() if name in _held) > limit:
        _complain(f"{model} does not fit in its {limit >> 20:,} MiB: raise RANVIER_CACHE_MB")
        return False
    room = limit - needed - sum(sizes.values())
    for name, status in files:
        abandoned = name.endswith(".partial") and time.time() - status.st_mtime > _ABANDONED_SECONDS
        if (room < limit // 64 or abandoned) and name not in _held and _remove(name):
            room += sizes[name]
    _allowance[folder] = room
    return True


def entries() -> list[Entry]:
    """What the cache holds, the most recently used first."""
    from pathlib import Path

    found = []
    for name, status in _files():
        with suppress(OSError):
            path, model = Path(_path(name)), entry_files.label_of(_path(name))
            # Reading its label is no use of it.
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
            found.append(Entry(path, model, path.suffix[1:], status.st_size, status.st_atime))
    return sorted(found, key=lambda entry: -entry.used)


def clear() -> int:
    """Remove every entry, but nothing else in the directory. Returns the bytes freed."""
    return sum(status.st_size for name, status in _files() if _remove(name))


def _reduce_dtype(dtype: DType) -> Any:
    """NumPy's own pickle makes a copy, and the quick paths of a run compare types by identity."""
    return np.dtype, (dtype.str,)


def _reduce_array(array: Array) -> Any:
    """What an array repeats is stored once, so that state which starts as zeros takes no room."""
    distinct = array[..., *(slice(None) if stride else slice(1) for stride in array.strides)]
    if distinct.size < array.size:
        return np.broadcast_to, (distinct.copy(), array.shape)
    return array.__reduce_ex__(5)


def _read(key: str, kind: str, is_wanted: bool = True) -> list[memoryview] | None:
    if size_limit():
        with tolerating(OSError):
            return entry_files.read(_path(f"{key}.{kind}"), key, is_wanted)
    return None


def _write(key: str, kind: str, model: str, parts: Sequence[memoryview]) -> None:
    partial = f"{key}.{kind}.{os.urandom(8).hex()}.partial"
    try:
        if make_room(entry_files.size_of(parts), model):
            os.makedirs(directory(), mode=0o700, exist_ok=True)
            entry_files.write(_path(partial), key, model, parts)
            os.replace(_path(partial), _path(f"{key}.{kind}"))
    except OSError as error:
        if is_interruption(error):
            raise
        # A folder that was compiled ahead is often read-only, and the lesser kinds save little.
        # Nor can Windows replace an entry that another process has just written and mapped.
        if kind in ("plan", "weights") and not has(key, kind):
            _complain(f"{error.strerror}: set RANVIER_CACHE to a folder that can be written")
    finally:
        _remove(partial)


_complained: set[str] = set()


def _complain(reason: str) -> None:
    if directory() not in _complained:
        import logging

        _complained.add(directory())
        message = f"the cache in {directory()} cannot be used, so every start compiles. {reason}"
        logging.getLogger("ranvier").warning(printable(message))


def _path(name: str) -> str:
    return os.path.join(directory(), name)


def _files() -> Iterator[tuple[str, os.stat_result]]:
    with suppress(OSError):
        for name in filter(_OUR_FILES.fullmatch, os.listdir(directory())):
            with suppress(OSError):
                if name.split(".")[1] in _KINDS:
                    yield name, os.lstat(_path(name))


def _remove(name: str) -> bool:
    with suppress(OSError):
        os.unlink(_path(name))
        return True
    return False
