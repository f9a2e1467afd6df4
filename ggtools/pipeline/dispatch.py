"""Keeps any executor busy with a plan's tasks."""

import concurrent.futures as futures
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from ggtools.errors import GGToolsError
from ggtools.pipeline.cluster import POLL_SECONDS, thread_counter
from ggtools.pipeline.parcels import ADVICE, Reply, parcels
from ggtools.pipeline.tasks import Task
from ggtools.quant.codec import Rows

_FEWEST_IN_FLIGHT = 32
_MOST_BYTES_IN_FLIGHT = 2 << 30  # Results wait here whenever the disk is the slower.

_Pending: TypeAlias = futures.Future[Reply]


def _run_here(task: Task) -> Reply:
    return Reply([task.run()])


def _submissions(
    executor: futures.Executor, work: Iterable[Task]
) -> Iterator[tuple[_Pending, list[Task]]]:
    if isinstance(executor, futures.ThreadPoolExecutor):
        return ((executor.submit(_run_here, task), [task]) for task in work)
    return ((executor.submit(pickle.loads, data), tasks) for tasks, data in parcels(work))


def _result_bytes(tasks: Sequence[Task]) -> int:
    return sum(target.dtype.nbytes(task.rows.count) for task in tasks for target in task.targets)


def _was_dropped(future: _Pending) -> bool:
    """If a worker dies just after it has replied, Dask takes the reply for an error's three parts.

    See `_cascade_future` in distributed/cfexecutor.py.
    """
    error = None if future.cancelled() else future.exception()
    return isinstance(error, TypeError) and f"non-iterable {Reply.__name__}" in str(error)


@contextmanager
def _worker_errors() -> Iterator[None]:
    try:
        yield
    except (GGToolsError, MemoryError):
        raise
    except futures.CancelledError as error:
        raise GGToolsError("the workers' tasks were cancelled; has the scheduler gone?") from error
    except Exception as error:  # Each executor has its own errors for a lost worker.
        if isinstance(error, ImportError) and "ggtools" in str(error):
            problem = f"a worker lacks ggtools, or has another version ({error}); {ADVICE}"
        else:
            problem = f"the workers failed: {str(error) or type(error).__name__}"
        raise GGToolsError(problem) from error


class _Flight:
    """The tasks that an executor has been given, and whose results are not yet stored."""

    def __init__(self, executor: futures.Executor, work: Iterable[Task]) -> None:
        self.executor = executor
        self.submissions = _submissions(executor, work)
        self.pending: dict[_Pending, list[Task]] = {}
        self.nbytes = 0

    def top_up(self, depth: int) -> None:
        while len(self.pending) < depth and self.nbytes < _MOST_BYTES_IN_FLIGHT:
            with _worker_errors():
                submitted = next(self.submissions, None)
            if submitted is None:
                return
            future, tasks = submitted
            self.pending[future] = tasks
            self.nbytes += _result_bytes(tasks)

    def arrivals(self) -> Iterator[tuple[Task, list[Rows]]]:
        """The results that are ready, after a short wait for the first."""
        for future in futures.wait(self.pending, POLL_SECONDS, futures.FIRST_COMPLETED).done:
            tasks = self.pending.pop(future)
            self.nbytes -= _result_bytes(tasks)
            if _was_dropped(future):
                again = _submissions(self.executor, tasks)
                self.submissions = itertools.chain(again, self.submissions)
                continue
            with _worker_errors():
                reply = future.result()
            reply.check()
            yield from zip(tasks, reply.results, strict=True)


class Dispatcher:
    """One for a whole conversion, so that it notices when a cluster's workers have gone."""

    def __init__(self, executor: futures.Executor, threads: int) -> None:
        """`threads` stands in for an executor's unknown size."""
        self._executor = executor
        self._count_threads = thread_counter(executor, threads)

    def run(self, work: Iterable[Task], store: Callable[[Task, Sequence[Rows]], None]) -> None:
        """Run the tasks, and store each result."""
        flight = _Flight(self._executor, work)
        try:
            while True:
                with _worker_errors():
                    depth = 2 * self._count_threads()  # So that no thread waits for its next task.
                flight.top_up(max(depth, _FEWEST_IN_FLIGHT))
                if not flight.pending:
                    return
                for task, results in flight.arrivals():
                    store(task, results)
        finally:
            for future in flight.pending:
                future.cancel()
