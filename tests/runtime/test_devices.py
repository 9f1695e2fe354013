"""Discovery, the plug-in of docs/devices.md, and the default number of threads."""

import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import ranvier
from ranvier.devices import registry
from ranvier.native.systems import system
from ranvier.runtime.threads import default_threads
from tests.support.sketches import doubler

PAGE = Path(__file__).parents[2] / "docs" / "devices.md"


def block(language):
    return re.search(rf"```{language}\n(.*?)```", PAGE.read_text(), re.S)[1]


def install(site, name, entry_points, source):
    """Lay a distribution out as pip does."""
    information = site / f"{name}-1.0.dist-info"
    information.mkdir()
    (information / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    lines = [f"{device} = {target}" for device, target in entry_points.items()]
    (information / "entry_points.txt").write_text("\n".join(["[ranvier.devices]", *lines]))
    (site / f"{name}.py").write_text(source)


def test_the_documented_plug_in_installs_and_runs(tmp_path):
    project = tomllib.loads(block("toml"))["project"]
    install(tmp_path, project["name"], project["entry-points"]["ranvier.devices"], block("python"))
    check = """
import json
from ranvier.devices.registry import survey
from ranvier.model import internals
print(json.dumps([internals.plan(compiled).cached, execution.fallbacks, survey()[-1]]))
"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "RANVIER_CACHE": str(tmp_path / "c")}
    command = [sys.executable, "-c", block("py") + check]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    *printed, last = done.stdout.splitlines()
    assert printed == block("text").splitlines()
    assert json.loads(last) == [False, [], ["abacus", "1", "abacus", None]]


def test_a_plug_in_that_is_unavailable_or_broken_says_why(tmp_path, monkeypatch):
    source = """
class Absent:
    name, version = "absent", "1"

    def unavailable(self):
        return "no board is attached; plug one in"

class Bare:
    name = "bare"

    def unavailable(self):
        return None
"""
    targets = {"absent": "boards:Absent", "broken": "boards:Nothing", "misnamed": "boards:Absent"}
    install(tmp_path, "boards", targets | {"cpu": "boards:Absent", "bare": "boards:Bare"}, source)
    monkeypatch.syspath_prepend(tmp_path)
    found = {device.name: device for device in registry.survey()}
    assert list(found)[:4] == ["cpu", "gpu", "hexagon", "reference"]
    assert (found["cpu"].provider, found["cpu"].unavailable) == ("ranvier", None)
    assert found["absent"][2:] == ("boards", "no board is attached; plug one in")
    assert "AttributeError" in found["broken"].unavailable
    assert found["bare"].unavailable == "it has no version"
    assert "calls itself 'absent'" in found["misnamed"].unavailable

    with pytest.raises(ranvier.DeviceError, match="plug one in") as caught:
        doubler().compile(["absent", "cpu"])
    assert caught.value.code == ranvier.ResultCode.UNAVAILABLE_DEVICE
    assert doubler().compile().devices == ("cpu", "reference")


V1 = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        (None, {}, 8),
        ("0::/", {"cpu.max": "max 100000\n"}, 8),
        ("0::/", {"cpu.max": "250000 100000\n"}, 2),
        ("0::/", {"cpu.max": "10000 100000\n"}, 1),
        ("0::/", {"cpu.max": "6400000 100000\n"}, 8),
        ("0::/pod/box", {"pod/cpu.max": "300000 100000", "pod/box/cpu.max": "500000 100000"}, 3),
        ("4:cpu,cpuacct:/docker/1\n3:memory:/x", V1 | {"cpu/cpu.cfs_quota_us": "400000\n"}, 4),
        ("4:cpu,cpuacct:/", V1 | {"cpu/cpu.cfs_quota_us": "-1\n"}, 8),
    ],
)
def test_default_threads_respect_affinity_and_quotas(
    tmp_path, monkeypatch, membership, files, expected
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
    monkeypatch.setattr(system, "_root", tmp_path)
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (contents | {"proc/self/cgroup": membership}).items() if membership else ():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert default_threads() == expected
