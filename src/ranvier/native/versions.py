"""The versions of everything that shapes generated code, found without importing any of it."""

from __future__ import annotations

import os
import sys
from _blake2 import blake2b
from contextlib import suppress
from functools import cache

import numpy as np

from ranvier.native.systems import system

_PACKAGES = ("llvmlite-", "ml_dtypes-", "onnx-", "onnx_weekly-")


_PACKAGE = os.path.dirname(os.path.dirname(__file__))


def stamp_of_our_code() -> list[tuple[str, int, int]]:
    """Changes whenever the package's source does, by the test that Python uses for bytecode."""
    files, folders = [], [_PACKAGE]
    for folder in folders:
        for entry in os.scandir(folder):
            if entry.name.endswith(".py"):
                status = entry.stat()
                files.append((entry.path, status.st_size, status.st_mtime_ns))
            elif entry.name != "__pycache__" and entry.is_dir():
                folders.append(entry.path)
    return sorted(files)


def digest_of_our_code(stamp: list[tuple[str, int, int]]) -> str:
    """The same for every copy of the source, wherever and whenever it was installed."""
    hasher = blake2b(digest_size=20)
    for path, _, _ in stamp:
        with open(path, "rb") as file:
            hasher.update(os.fsencode(path[len(_PACKAGE) :]) + file.read())
    return hasher.hexdigest()


def of_the_runtime() -> dict[str, str]:
    python = "{}.{}".format(*sys.version_info)
    return {"system": system.name, "Python": python, "NumPy": np.__version__}


def of_the_rest() -> dict[str, str]:
    return of_the_runtime() | _installed()


def of_packages() -> bytes:
    return " ".join(f"{name}-{version}" for name, version in _installed().items()).encode()


def agree_with(packages: bytes) -> bool:
    """Whether these are the versions here. One that is not installed cannot make a difference."""
    recorded = (entry.partition("-") for entry in packages.decode(errors="replace").split())
    return all(_installed().get(name, version) == version for name, _, version in recorded)


@cache
def _installed() -> dict[str, str]:
    """As `importlib.metadata` would find them, which takes 30 ms to import."""
    found: dict[str, str] = {}
    for folder in sys.path:
        with suppress(OSError):
            for entry in os.listdir(folder or "."):
                if entry.startswith(_PACKAGES) and entry.endswith((".dist-info", ".egg-info")):
                    name, version = entry.rpartition(".")[0].split("-")[:2]
                    found.setdefault(name, version)
    return found
