"""Clusters that have no workers, or lose them to an input."""

from pathlib import Path

import numpy as np

from tests.cli.test_batch import pictures, records
from tests.support import needs
from tests.support.commands import DIGITS, failure, report

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 60}
BATCH = "batch", DIGITS, "in", "--output", "out", "--device", "reference"
DIES_OF_ONE_INPUT = """
import os
from ranvier.tools.batch import work
work.seal_of = lambda item, own=work.seal_of: os._exit(1) if item.name == "10.png" else own(item)
"""


def test_a_cluster_with_no_workers_says_so_and_gives_up():
    distributed = needs.module("distributed", "dask[distributed]")
    pictures("in/a.png")
    with distributed.LocalCluster(n_workers=0, **LOOPBACK) as cluster:
        message = failure(*BATCH, "--scheduler", cluster.scheduler_address, "--wait", 1.5)
    assert "Waiting up to 1.5 s" in message and "dask worker" in message


def test_an_input_that_kills_its_worker_fails_alone(monkeypatch):
    distributed = needs.module("distributed", "dask[distributed]")
    pictures(*(f"in/{number:02}.png" for number in range(20)))
    # A local cluster retires a worker that is slow to come back, as on a busy machine.
    deployment = needs.module("dask", "dask[distributed]").config.config["distributed"]["deploy"]
    monkeypatch.setitem(deployment, "lost-worker-timeout", "10 minutes")
    Path("dies.py").write_text(DIES_OF_ONE_INPUT)
    with distributed.LocalCluster(
        n_workers=1,
        threads_per_worker=1,
        preload=[str(Path("dies.py").resolve())],
        **LOOPBACK,
    ) as cluster:
        arguments = *BATCH, "--scheduler", cluster.scheduler_address
        assert report(*arguments, status=1)["inputs"] == 20
        assert [r["input"] for r in records() if "error" in r] == ["10.png"]
        assert report(*arguments, status=1)["ran"] == 0
    assert report(*BATCH)["ran"] == 1
    np.testing.assert_array_equal(*(np.load(f"out/arrays/{n}.png.npy") for n in (10, 11)))
