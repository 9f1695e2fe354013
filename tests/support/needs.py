"""What some tests need from outside: missing, it skips them for a newcomer and fails them in CI."""

import importlib
import importlib.util
import os
import shutil
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[3] / "shared"


def missing(reason):
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason, allow_module_level=True)


def shared(*parts):
    """A path in the test data that lies beside the checkout."""
    path = SHARED.joinpath(*parts)
    if not path.exists():
        missing(f"needs the test data in ../shared/{'/'.join(parts)}")
    return path


def program(name, package):
    path = shutil.which(name)
    if path is None:
        missing(f"needs {name}, from the system package {package}")
    return path


def module(name, package):
    if importlib.util.find_spec(name.partition(".")[0]) is None:
        missing(f"needs the Python package {package}")
    return importlib.import_module(name)
