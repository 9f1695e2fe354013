"""The package works away from the checkout. Nothing is downloaded: its dependencies are here."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import needs
from tests.support.commands import ROOT

PIP = [sys.executable, "-m", "pip", "-q", "--disable-pip-version-check"]
OFFLINE = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]


def call(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def wheel(folder):
    call(*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, ROOT)
    (built,) = folder.glob("*.whl")
    return built


def repository(folder):
    """A repository of what git would take from the working tree, so ignored files are missed."""
    git = [needs.program("git", "git"), "-C", folder]
    shutil.copytree(ROOT / "src", folder / "src")
    for name in (".gitignore", "LICENSE", "README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, folder)
    call(*git, "init", "-q")
    call(*git, "add", ".")
    call(*git, "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-qm", "Test")
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("make", [wheel, repository])
def test_an_installed_package_runs(make, tmp_path):
    needs.module("hatchling", "hatchling")
    site = tmp_path / "site"
    call(*PIP, "install", *OFFLINE, "--no-compile", "--target", site, make(tmp_path / "source"))
    away = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}
    where = call(sys.executable, "-c", "import ranvier; print(ranvier.__file__)", **away)
    assert where.startswith(str(site))
    assert (site / "ranvier" / "py.typed").exists()
    command, model = site / "bin" / "ranvier", site / "ranvier" / "sample" / "digits.tflite"
    assert "#7  seven" in call(command, "run", "--demo", **away).splitlines()[2]
    assert "cpu" in call(command, "explain", model, "--html", "page.html", **away)
