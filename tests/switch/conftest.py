"""Programs run under `ranvier exec`, with the original runtimes installed and without them."""

import os
import subprocess
import sys
import textwrap

import pytest

from tests.support.environments import RUNTIMES, environment
from tests.support.onnx_text import onnx, parse


@pytest.fixture(scope="session")
def python_without(tmp_path_factory):
    """A Python that has all of this one's packages but the runtimes."""
    return environment(tmp_path_factory.mktemp("without"), sys.path, hidden=RUNTIMES)


@pytest.fixture(params=["installed", "absent"])
def python(request):
    is_installed = request.param == "installed"
    return sys.executable if is_installed else request.getfixturevalue("python_without")


@pytest.fixture
def switched(tmp_path, monkeypatch):
    """Runs a program's text in a folder that has `relu.onnx`."""
    monkeypatch.chdir(tmp_path)
    onnx.save(parse("(float[n] x) => (float[n] y) { y = Relu(x) }"), "relu.onnx")

    def run(text, *arguments, python=sys.executable, exec=("exec",), status=0, **variables):
        (tmp_path / "app.py").write_text(textwrap.dedent(text))
        before = [sys.executable, "-m", "ranvier", *exec] if exec else []
        done = subprocess.run(
            [*before, python, "app.py", *map(str, arguments)],
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == status, done.stderr
        return done

    return run
