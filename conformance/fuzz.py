"""Damages TFLite, TOSA, MLIR and ONNX files, then loads, compiles and runs them on the CPU.

    python conformance/fuzz.py [--first N] [--count N] [--generated FOLDER] [--keep FOLDER]

It prints each finding with its number: an exception that is not a `ranvier.Error`, an
`InternalError`, integers that differ from the reference device's, a crash, or a file that
takes too long. `--first N --count 1` repeats one. It needs the packages that the tests need.
"""

import argparse
import faulthandler
import multiprocessing
import os
import resource
import signal
import sys
import traceback
from collections import Counter
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parents[1])

from tests.fuzz.mutants import FORMATS, Mutants  # noqa: E402
from tests.fuzz.trial import STAGES, attempt  # noqa: E402

PROCESSOR_SECONDS = 4
WALL_SECONDS = 300
MEMORY_BYTES = 3 << 30
processes = multiprocessing.get_context("fork")


class Sweep:
    """A worker goes through the numbers. When one kills it, another starts after that one."""

    def __init__(self, mutants, keep):
        self.mutants, self.keep = mutants, keep
        self.number, self.findings = processes.RawValue("q"), processes.RawValue("q")
        self.counts = {name: processes.RawArray("q", len(STAGES)) for name in FORMATS}

    def run(self, first, end):
        while first < end:
            worker = processes.Process(target=self._work, args=(range(first, end),))
            worker.start()
            worker.join()
            if worker.exitcode:
                is_slow = -worker.exitcode in (signal.SIGPROF, signal.SIGALRM)
                self._report("too slow" if is_slow else f"crashed with status {worker.exitcode}")
            first = self.number.value + 1

    def _work(self, numbers):
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faulthandler.enable()
        faulthandler.register(signal.SIGPROF, chain=True)
        seen, repeats = set(), Counter()
        for self.number.value in numbers:
            signal.setitimer(signal.ITIMER_PROF, PROCESSOR_SECONDS)
            signal.alarm(WALL_SECONDS)
            name, data = self.mutants[self.number.value]

            def reach(stage, counts=self.counts[name]):
                counts[STAGES.index(stage)] += 1

            try:
                attempt(data, seen, reach)
            except Exception as error:
                place = traceback.extract_tb(error.__traceback__)[-1][:2]
                repeats[place] += 1
                self._report(traceback.format_exc(-5) if repeats[place] == 1 else repr(error)[:99])

    def _report(self, problem):
        self.findings.value += 1
        name, data = self.mutants[self.number.value]
        print(f"{name} mutant {self.number.value}: {problem}", flush=True)
        if self.keep:
            self.keep.mkdir(parents=True, exist_ok=True)
            (self.keep / f"{self.number.value}.{name.lower()}").write_bytes(data)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=100_000)
    parser.add_argument("--generated", type=Path, help="also start from Arm's cases, kept here")
    parser.add_argument("--keep", type=Path, help="save the file of each finding here")
    settings = parser.parse_args()
    os.environ["RANVIER_CACHE_MB"] = "0"

    sweep = Sweep(Mutants(settings.generated), settings.keep)
    sweep.run(settings.first, settings.first + settings.count)
    totals = list(map(sum, zip(*sweep.counts.values(), strict=True)))
    for title, cells in {"": STAGES, **sweep.counts, "all": totals}.items():
        print(f"{title:8}" + "".join(f"{cell:>10}" for cell in cells))
    print(f"findings: {sweep.findings.value}")
    return bool(sweep.findings.value)


if __name__ == "__main__":
    sys.exit(main())
