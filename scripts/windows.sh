#!/usr/bin/env bash
# Runs a Windows Python under Wine, with this checkout on its path. It first installs what is
# missing into build/windows, and nothing outside that folder changes.
#
#   scripts/windows.sh                    runs the sample of tests in tests/systems/windows.txt
#   scripts/windows.sh -m ranvier devices runs Python with these arguments
set -euo pipefail
cd "$(dirname "$0")/.."

root=$PWD/build/windows
export WINEPREFIX=$root/prefix WINEDEBUG=-all LC_ALL=C.UTF-8
# No Mono, Gecko or debugger's window, and the C and C++ libraries that come with this Python.
export WINEDLLOVERRIDES='mscoree=;mshtml=;winedbg.exe=;ucrtbase,msvcp140,vcruntime140,vcruntime140_1=n,b'

# Python 3.12 needs a function that Wine 8 lacks.
if [ ! -e "$root/python/python.exe" ]; then
  micromamba create --quiet --yes --prefix "$root/python" --platform win-64 -c conda-forge python=3.11
fi

# The versions that are installed here, so that only the system differs.
requirements=$(python3 -c '
from importlib.metadata import version
names = """ai-edge-litert click filelock flatbuffers jinja2 llvmlite ml-dtypes numpy onnx onnxruntime
pillow platformdirs pytest rich soundfile soxr tokenizers"""
print("colorama", *(f"{name}=={version(name)}" for name in names.split()))')
wheels=$root/python/Lib/site-packages
if [ "$requirements" != "$(cat "$root/made-for" 2>/dev/null)" ]; then
  rm -rf "$wheels"
  # shellcheck disable=SC2086
  python3 -m pip install --quiet --disable-pip-version-check --no-warn-conflicts --no-compile \
    --target "$wheels" --only-binary :all: --python-version 3.11 --platform win_amd64 $requirements
  echo "$requirements" >"$root/made-for"
fi

if [ ! -e "$WINEPREFIX/system.reg" ]; then
  wine winecfg -v win10 </dev/null >/dev/null 2>&1
fi

# Rust's library, and so tokenizers, takes random bytes from a DLL that Wine 8 lacks.
random=$WINEPREFIX/drive_c/windows/system32/bcryptprimitives.dll
if [ ! -e "$random" ]; then
  clang --target=x86_64-windows -c -x c /dev/null -o "$root/empty.obj"
  lld-link /dll /noentry /export:ProcessPrng=advapi32.SystemFunction036 "/out:$random" "$root/empty.obj"
fi

[ $# -gt 0 ] || set -- -m pytest -q -p no:cacheprovider @tests/systems/windows.txt
# Wine gives Python no usable handle for a file that the shell has opened, but does for a pipe.
PYTHONPATH="Z:$PWD/src;Z:$PWD" wine "$root/python/python.exe" "$@" </dev/null 2>&1 | cat
