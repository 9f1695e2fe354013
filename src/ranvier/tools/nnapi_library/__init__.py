"""Writes `libneuralnetworks.so` and its header, tied to this Python."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import NamedTuple

from ranvier.graph.errors import Error, UnsupportedError
from ranvier.native.systems import system
from ranvier.tools.files import replacing

LIBRARY, HEADER = "libneuralnetworks.so", "NeuralNetworks.h"
_FLAGS = "-shared", "-fPIC", "-O2", "-pthread", f"-Wl,-soname,{LIBRARY}", "-Wl,-z,nodelete"


class Written(NamedTuple):
    library: Path
    header: Path
    python: str
    # Without it, the library serves only programs that are Python already.
    libpython: Path | None


def write_library(folder: Path) -> Written:
    from ranvier.tools.nnapi_library import text

    if not system.runs_linux_programs:
        raise UnsupportedError("NNAPI's library is made only on Linux", where=LIBRARY)
    libpython, header = _libpython(), text.header()
    library = _compiled(header, text.glue(libpython))
    (folder / "android").mkdir(parents=True, exist_ok=True)
    for name, contents in {
        LIBRARY: library,
        HEADER: header.encode(),
        # Where Android's programs look for it.
        f"android/{HEADER}": f'#include "../{HEADER}"\n'.encode(),
    }.items():
        with replacing(folder / name) as file:
            file.write(contents)
    return Written(folder / LIBRARY, folder / HEADER, sys.executable, libpython)


def _libpython() -> Path | None:
    folder, version = map(sysconfig.get_config_var, ("LIBDIR", "LDVERSION"))
    places = folder, f"{folder}/{sysconfig.get_config_var('MULTIARCH')}", f"{sys.base_prefix}/lib"
    paths = (Path(place, f"libpython{version}.so.1.0") for place in places)
    return next((path for path in paths if path.exists()), None)


def _compiled(header: str, glue: str) -> bytes:
    chosen = shlex.split(os.environ.get("CC", ""))
    candidates = [chosen] if chosen else [["cc"], ["gcc"], ["clang"]]
    compiler = next((command for command in candidates if shutil.which(command[0])), None)
    if compiler is None:
        raise UnsupportedError(
            f"there is no C compiler: {', '.join(c[0] for c in candidates)} could not be found",
            where=LIBRARY,
            remedy="install one (apt install gcc), or name it in CC",
        )
    with tempfile.TemporaryDirectory() as scratch:
        source, library = Path(scratch, "glue.c"), Path(scratch, LIBRARY)
        Path(scratch, HEADER).write_text(header, "ascii")
        source.write_text(glue, "ascii")
        command = [*compiler, *_FLAGS, str(source), "-o", str(library), "-ldl"]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode or not library.exists():
            raise Error(
                f"{compiler[0]} failed: {done.stderr.strip()}",
                where=LIBRARY,
                remedy="install the C library's headers (apt install libc6-dev), or set CC",
            )
        return library.read_bytes()
