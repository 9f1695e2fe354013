"""Whole calls from Python, Ranvier against its peers."""

from functools import partial
from typing import NamedTuple

import ranvier
from ranvier.tools.difference import FAST_TOLERANCE, worst
from ranvier.tools.measuring import peers
from ranvier.tools.measuring.startup import empty_cache, start
from ranvier.tools.measuring.timing import interleave
from ranvier.tools.subject import Subject


class Contest(NamedTuple):
    """How the runtimes are set. By default OpenVINO rounds to bfloat16, where it can."""

    title: str
    precision: str
    peers_keep_defaults: bool


EQUAL = Contest("all in float32", "full", False)
DEFAULTS = Contest("all by default", "full", True)
FAST = Contest("`fast`, peers by default", "fast", True)


def measure(case, against, contests, settings):
    """A row for each contest and thread count, all timed in the same turns."""
    try:
        with empty_cache():
            return _Race(case, against).rows(contests, settings)
    except ranvier.Error as error:
        return [{"model": case.name, "error": str(error)}]


class _Entry(NamedTuple):
    run: object
    error: object
    on_reference: tuple = ()


class _Race:
    """The runtimes on one model. One that is set alike in two contests is timed once."""

    def __init__(self, case, against):
        self.case, self.against, self.entries = case, against, {}
        self.model = ranvier.load(case.path)
        self.job = peers.Job(case.path, case.inputs, [port.name for port in self.model.outputs])
        self.expected = case.oracle(self.job)

    def rows(self, contests, settings):
        cold = start(Subject(self.case.path, threads=settings.threads[0]), self.case.inputs)
        heats = [self._heat(each, threads) for each in contests for threads in settings.threads]
        runs = {key: entry.run for key, entry in self.entries.items()}
        latencies, on_fewest = interleave(runs, settings.seconds), {}
        for row, keys in heats:
            ours = latencies[keys["ranvier"]].median
            row["runtimes"] = {
                name: latencies[key]._asdict()
                | {"ratio": latencies[key].median / ours, "error": str(self.entries[key].error)}
                for name, key in keys.items()
            }
            row["over_fewest_threads"] = on_fewest.setdefault(row["contest"], ours) / ours
            # The first run is included, so that nothing left for it goes uncounted.
            row["cold_compile_seconds"] = cold.compile_seconds + cold.first_run_seconds
        return [row for row, _ in heats]

    def _heat(self, contest, threads):
        """A row without its times, and the key of each runtime's entry."""
        keys, refused = {"ranvier": self._enter_ranvier(threads, contest.precision)}, {}
        for peer in self.against:
            may_round = contest.peers_keep_defaults and peer in peers.ROUND_BY_DEFAULT
            try:
                keys[peer] = self._enter_peer(peer, threads, may_round)
            except ranvier.Error as refusal:
                refused[peer] = refusal.cause
        ours = self.entries[keys["ranvier"]]
        tolerance = FAST_TOLERANCE if contest.precision == "fast" else self.case.tolerance
        row = {"model": self.case.name, "contest": contest.title, "threads": threads}
        row |= {"correct": ours.error.within(tolerance), "on_reference": ours.on_reference}
        return row | {"refused": refused}, keys

    def _enter_ranvier(self, threads, precision):
        if (key := f"ranvier/{threads}/{precision}") not in self.entries:
            compiled = self.model.compile(threads=threads, precision=precision)
            run = partial(compiled.run, *self.case.inputs)
            slow = sorted({p.name for p in compiled.placement if p.device == "reference"})
            self.entries[key] = _Entry(run, worst(run(), self.expected), tuple(slow))
        return key

    def _enter_peer(self, peer, threads, may_round):
        if (key := f"{peer}/{threads}/{may_round}") not in self.entries:
            job = self.job._replace(threads=threads, keeps_defaults=may_round)
            run, outputs = peers.start(peer, job)
            self.entries[key] = _Entry(run, worst(outputs, self.expected))
        return key
