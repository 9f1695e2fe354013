"""How many threads this process can keep busy."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath


def default_threads(root: Path = Path("/")) -> int:
    """The processors that the process may run on, or fewer if a container rations their time."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # Threads spin while they wait, so a fraction of a processor does not earn one.
    return max(1, math.floor(min([allowed or 1, *_quotas(root)])))


def _quotas(root: Path) -> Iterator[float]:
    """The limits of the process's control groups and of their ancestors, in processors."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if not controllers:
            mount, files = "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        group = PurePosixPath(path.lstrip("/"))
        for folder in (group, *group.parents):
            # No limit is spelt as a missing file, as "max" or as -1.
            with suppress(OSError, ValueError):
                text = " ".join((root / mount / folder / file).read_text() for file in files)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield quota / period
