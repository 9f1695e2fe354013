"""Times whole processes."""

import statistics
import subprocess
import sys
import time


def median_runs(programs, rounds):
    """For each program, the median seconds from start to exit, and what it printed last.

    `programs` gives Python's arguments, by name, for the number of a round. They take turns, after
    a round that is not counted and fills the caches.
    """
    samples, printed = {}, {}
    for number in range(rounds + 1):
        for name, arguments in programs(number).items():
            command = [sys.executable, *map(str, arguments)]
            started = time.perf_counter()
            done = subprocess.run(command, capture_output=True, text=True)
            samples.setdefault(name, []).append(time.perf_counter() - started)
            if done.returncode:
                raise SystemExit(f"{name} failed:\n{done.stderr}")
            printed[name] = done.stdout
    return {name: statistics.median(found[1:]) for name, found in samples.items()}, printed
