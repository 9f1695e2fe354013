"""A process that turns modules into objects for a `Crew`. It imports little beside LLVM.

All helpers go down one numbered list of files in a private folder, and claim a module by creating
a file beside it.
"""

from __future__ import annotations

import itertools
import os
import pickle
import shutil
import threading
import time
from contextlib import suppress
from pathlib import Path

POLL_SECONDS = 0.001


def module_path(folder: Path, number: int) -> Path:
    return folder / f"{number}.module"


def object_path(folder: Path, number: int) -> Path:
    return folder / f"{number}.object"


def publish(path: Path, data: bytes) -> None:
    """The file appears whole."""
    partial = path.with_suffix(".partial")
    partial.write_bytes(data)
    partial.replace(path)


def serve(folder: Path) -> None:
    from ranvier.backends.llvm.codegen.compiler import compile_for

    threading.Thread(target=_follow_parent, args=(folder,), daemon=True).start()
    for number in itertools.count():
        path = module_path(folder, number)
        while not path.exists():
            time.sleep(POLL_SECONDS)
        with suppress(FileExistsError):
            path.with_suffix(".claimed").touch(exist_ok=False)
            machine, module = pickle.loads(path.read_bytes())
            publish(object_path(folder, number), compile_for(machine, [module]))


def _follow_parent(folder: Path) -> None:
    """The input ends if the parent dies without dismissing its helpers."""
    os.read(0, 1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)
