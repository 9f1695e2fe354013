"""Workers on a Dask cluster, which may have none yet, and may lose them."""

from __future__ import annotations

import logging
import pickle
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from ranvier.graph.errors import DeviceError, Error
from ranvier.tools.batch.items import Item
from ranvier.tools.batch.work import Outcome, Task, Workers, failed, seal_of

_CONNECT_SECONDS = 10
_POLL_SECONDS = 1
# A worker that has died is usually back within this time.
_RESTART_SECONDS = 5
# One death makes a chunk suspect. An input alone gets a second chance.
_DEATHS_TOGETHER, _DEATHS_ALONE = 1, 2
_KILLS = "it killed each worker that took it, probably for want of memory"


@contextmanager
def cluster(
    task: Task, address: str, patience: float, say: Callable[[str], None]
) -> Iterator[Workers]:
    """`patience` is how many seconds the cluster may be without workers."""
    try:
        import distributed
    except ImportError:
        raise DeviceError(
            "a cluster needs Dask",
            remedy="pip install 'dask[distributed]', here and on the workers",
        ) from None
    # Dask logs a traceback for each failure, which it also raises.
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise DeviceError(
            f"the scheduler cannot be reached: {error}",
            where=address,
            remedy="give the address that `dask scheduler` printed",
        ) from None
    with client, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        remote = _Cluster(client, pickle.dumps(task), address, patience, say)
        yield Workers(remote.submit, remote.size)


class _Cluster:
    def __init__(
        self, client: Any, task: bytes, address: str, patience: float, say: Callable[[str], None]
    ) -> None:
        self._client, self._task, self._address = client, task, address
        self._patience, self._say = patience, say
        self._shared: Any = None
        # With the number of workers that each may kill.
        self._under_way: dict[Any, int] = {}
        self._withdrawn: set[str] = set()
        self._has_worked = False

    def size(self) -> int:
        with self._explaining():
            return sum(self._client.nthreads().values())

    def submit(self, items: Sequence[Item]) -> Callable[[], list[Outcome]]:
        with self._explaining():
            return partial(self._outcomes, self._start(items, _DEATHS_TOGETHER), items)

    def _start(self, items: Sequence[Item], deaths: int) -> Any:
        pickled = pickle.dumps([item.portable() for item in items])
        future = self._client.submit(_run_pickled, self._model(), pickled, pure=False)
        self._under_way[future] = deaths
        return future

    def _model(self) -> Any:
        # Scattered data would be lost with its worker. The result of a task is made again.
        if self._shared is None or self._shared.status == "error":
            self._shared = self._client.submit(pickle.loads, self._task, pure=False)
        return self._shared

    def _outcomes(self, future: Any, items: Sequence[Item]) -> list[Outcome]:
        with self._explaining():
            if (outcomes := self._unless_deadly(future)) is not None:
                return outcomes
            # All that a dead worker held is suspect. The chunk runs alone, then its inputs do.
            for other in self._under_way:
                self._awaited(other)
            self._awaited(self._model())
            outcomes = self._unless_deadly(self._start(items, _DEATHS_TOGETHER))
            return outcomes or list(map(self._alone, items))

    def _alone(self, item: Item) -> Outcome:
        self._awaited(self._model())
        if outcomes := self._unless_deadly(self._start([item], _DEATHS_ALONE)):
            return outcomes[0]
        return failed(item.name, seal_of(item), _KILLS, self._address)

    def _unless_deadly(self, future: Any) -> list[Outcome] | None:
        from distributed import KilledWorker

        self._awaited(future)
        deaths = self._under_way.pop(future)
        if future.key in self._withdrawn:
            return None
        try:
            return list(future.result())
        except KilledWorker as error:
            if error.task != future.key and deaths == _DEATHS_ALONE:
                raise  # It is the model that kills them.
            return None

    def _withdraw_suspects(self) -> None:
        """Dask itself would let each kill four workers, and some clusters do not survive that."""
        running = {future.key: future for future in self._under_way if not future.done()}

        def deaths(keys: list[str], dask_scheduler: Any) -> dict[str, int]:
            tasks = dask_scheduler.tasks
            return {key: tasks[key].suspicious for key in keys if key in tasks}

        for key, count in self._client.run_on_scheduler(deaths, list(running)).items():
            if count >= self._under_way[running[key]]:
                self._withdrawn.add(key)
                running[key].cancel()

    def _awaited(self, future: Any) -> Any:
        """The future, once it is done. An adaptive cluster starts workers only for waiting work."""
        staffed, quiet = time.monotonic(), _RESTART_SECONDS if self._has_worked else 0
        has_said = False
        while not future.done():
            with suppress(TimeoutError):
                future.exception(_POLL_SECONDS)
            if not future.done():
                self._withdraw_suspects()
            if future.done() or self.size():
                staffed = time.monotonic()
            elif time.monotonic() - staffed > self._patience:
                raise DeviceError(
                    f"the cluster has had no workers for {self._patience:g} s",
                    where=self._address,
                    remedy=f"start some with `dask worker {self._address}`, or raise --wait",
                )
            elif not has_said and time.monotonic() - staffed > quiet:
                self._say(
                    f"The cluster has no workers. Waiting up to {self._patience:g} s for one."
                )
                has_said = True
        self._has_worked = True
        return future

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except Error:
            raise
        except Exception as error:
            raise DeviceError(
                f"the cluster failed: {error!r}",
                where=self._address,
                remedy="check that it is up and has this version of Ranvier, then run again",
            ) from error


def _run_pickled(task: Task, items: bytes) -> list[Outcome]:
    """The items travel as bytes, or Dask would take their names for the keys of its tasks."""
    return [outcome.portable() for outcome in task.run(pickle.loads(items))]
