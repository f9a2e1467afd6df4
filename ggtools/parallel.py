"""Threads. Kernels, BLAS and file I/O all release the GIL, so threads fill every core."""

import contextlib
import contextvars
import functools
import itertools
import math
import os
import threading
from collections.abc import Callable, Iterable
from pathlib import Path, PurePosixPath
from typing import TypeAlias, TypeVar

from ggtools.errors import GGToolsError

T = TypeVar("T")

Progress: TypeAlias = Callable[[str, int, int], None]
"""Called with the name of a stage, how much of it is done, and its total."""

MAX_THREADS = 1024


def _group_quota(group: Path) -> float:
    """The cores' worth of time that one control group allows. Version 2 has cpu.max."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # No limit is "max", or -1.
            quota, period = b" ".join((group / name).read_bytes() for name in names).split()
            if int(quota) > 0:
                return int(quota) / int(period)
    return math.inf


@functools.cache
def cpu_quota(root: Path = Path("/")) -> float:
    """The cores' worth of time that Linux allows this process, as under `docker run --cpus`."""
    quotas = [math.inf]
    with contextlib.suppress(OSError, ValueError):
        for line in os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
            # Any parent may set the limit, and a container sees its own group as the top.
            group = PurePosixPath(path.lstrip("/"))
            quotas += [_group_quota(mount / each) for each in (group, *group.parents)]
    return min(quotas)


def thread_count(asked: int | None = None) -> int:
    """The number asked for, or else every core that this process may use."""
    if asked is None:
        allowed = getattr(os, "sched_getaffinity", None)
        cores = len(allowed(0)) if allowed else os.cpu_count() or 1
        return math.ceil(min(cores, cpu_quota(), MAX_THREADS))
    if not 1 <= asked <= MAX_THREADS:
        raise GGToolsError(f"threads must be from 1 to {MAX_THREADS}, not {asked}")
    return asked


def for_each(function: Callable[[T], object], items: Iterable[T], threads: int) -> None:
    """Call `function` on each item. Items are drawn only as needed, and a failure stops all."""
    source = iter(items)
    lock = threading.Lock()
    failures: list[BaseException] = []

    def work() -> None:
        try:
            while not failures:
                with lock:
                    drawn = list(itertools.islice(source, 1))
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
