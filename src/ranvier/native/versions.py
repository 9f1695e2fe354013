"""The versions of everything that shapes generated code, found without importing any of it."""

from __future__ import annotations

import os
import sys
from _blake2 import blake2b
from contextlib import suppress
from functools import cache

import numpy as np

_PACKAGES = ("llvmlite-", "ml_dtypes-", "onnx-", "onnx_weekly-")


@cache
def of_our_code() -> str:
    """Changes whenever the package's source does, by the test that Python uses for bytecode."""
    package = os.path.dirname(os.path.dirname(__file__))
    files = []
    for folder, subfolders, names in os.walk(package):
        subfolders[:] = (name for name in subfolders if name != "__pycache__")
        for name in names:
            with suppress(OSError):
                status = os.stat(os.path.join(folder, name))
                files.append((folder[len(package) :], name, status.st_size, status.st_mtime_ns))
    return blake2b(ascii((sorted(files), sys.version, np.__version__)).encode()).hexdigest()[:40]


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
