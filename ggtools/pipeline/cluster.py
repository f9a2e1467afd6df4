"""A Dask cluster as an executor."""

import logging
import math
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from typing import Any

from ggtools.errors import GGToolsError

POLL_SECONDS = 1.0
WORKER_WAIT_SECONDS = 60.0
_CONNECT_SECONDS = 10

_log = logging.getLogger(__name__)


class _Census:
    """Counts a cluster's threads as workers come and go. Dask itself would wait for ever."""

    def __init__(self, client: Any, expects_workers: bool) -> None:
        self.client = client
        self.expects_workers = expects_workers
        self.address = client.scheduler.address
        self.count = 0
        self.counted_at = -math.inf
        self.empty_since: float | None = None

    def __call__(self) -> int:
        if (now := time.monotonic()) - self.counted_at < POLL_SECONDS:
            return self.count
        try:
            self.count = sum(self.client.nthreads().values())
            self.counted_at = now
        except Exception as error:  # A client that has lost its scheduler fails in several ways.
            raise GGToolsError(f"lost the Dask scheduler at {self.address}") from error
        if self.count:
            self.expects_workers = True
            self.empty_since = None
        elif self.empty_since is None:
            self.empty_since = now
            _log.warning("the Dask cluster at %s has no workers; waiting for one", self.address)
        elif self.expects_workers and now - self.empty_since > WORKER_WAIT_SECONDS:
            raise GGToolsError(
                f"the Dask cluster at {self.address} has had no workers "
                f"for {WORKER_WAIT_SECONDS:g} seconds"
            )
        return self.count


def thread_counter(executor: Executor, otherwise: int) -> Callable[[], int]:
    """A function that says how many tasks an executor can run at once.

    Executors have no public way to tell, so this reads the attributes of Dask's and Python's.
    """
    dask = sys.modules.get("distributed.cfexecutor")
    if dask and isinstance(executor, dask.ClientExecutor):
        # An adaptive cluster has no workers until it has tasks, and may queue long for them.
        return _Census(executor._client, expects_workers=False)
    return lambda: getattr(executor, "_max_workers", None) or otherwise


@contextmanager
def _without_tracebacks() -> Iterator[None]:
    """Dask logs several when its scheduler goes. We report that in a line."""

    def plain(record: logging.LogRecord) -> bool:
        return not record.exc_info

    handlers = list(logging.getLogger("distributed").handlers)
    for handler in handlers:
        handler.addFilter(plain)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(plain)


@contextmanager
def connect(address: str) -> Iterator[Executor]:
    try:
        import distributed
    except ImportError:
        raise GGToolsError(
            '--scheduler needs Dask: in the checkout, run pip install ".[cluster]"'
        ) from None
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise GGToolsError(f"cannot reach a Dask scheduler at {address}: {error}") from None
    with _without_tracebacks(), client:
        count_threads = _Census(client, expects_workers=True)
        while not count_threads():
            time.sleep(POLL_SECONDS)
        yield client.get_executor(pure=False)
