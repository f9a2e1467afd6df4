"""A Dask cluster as an executor."""

from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager

from ggtools.errors import GGToolsError

_CONNECT_SECONDS = 10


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
    with client:
        try:
            client.wait_for_workers(1, timeout=6 * _CONNECT_SECONDS)
            yield client.get_executor(pure=False)
        except (OSError, distributed.KilledWorker, distributed.CancelledError) as error:
            raise GGToolsError(f"the Dask cluster at {address} failed: {error}") from None
