"""Threads. Kernels, BLAS and file I/O all release the GIL, so threads fill every core."""

import contextvars
import os
import threading
from collections.abc import Callable, Iterable
from typing import TypeAlias, TypeVar

from ggtools.errors import GGToolsError

T = TypeVar("T")

Progress: TypeAlias = Callable[[str, int, int], None]
"""Called with the name of a stage, how much of it is done, and its total."""

MAX_THREADS = 1024


def thread_count(asked: int | None = None) -> int:
    """The number asked for, or else every core that this process may use."""
    if asked is None:
        allowed = getattr(os, "sched_getaffinity", None)
        return len(allowed(0)) if allowed else os.cpu_count() or 1
    if not 1 <= asked <= MAX_THREADS:
        raise GGToolsError(f"threads must be from 1 to {MAX_THREADS}, not {asked}")
    return asked


def for_each(function: Callable[[T], object], items: Iterable[T], threads: int) -> None:
    """Call `function` on each item. Items are drawn only as needed, and a failure stops all."""
    source, lock = iter(items), threading.Lock()
    failures: list[BaseException] = []

    def work() -> None:
        try:
            while not failures:
                with lock:
                    drawn = [item for _, item in zip(range(1), source, strict=False)]
                if not drawn:
                    return
                function(drawn[0])
        except BaseException as failure:
            failures.append(failure)

    # The context carries NumPy's error state.
    helpers = [
        threading.Thread(target=contextvars.copy_context().run, args=[work])
        for _ in range(threads - 1)
    ]
    for helper in helpers:
        helper.start()
    work()
    for helper in helpers:
        helper.join()
    if failures:
        raise failures[0]
