"""Runs a plan's tasks, on this machine's threads or on any executor, and writes the bytes."""

import concurrent.futures as futures
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ggtools.dtypes import DType
from ggtools.errors import file_errors
from ggtools.parallel import Progress, for_each, thread_count
from ggtools.pipeline.plan import Output, Task, tasks
from ggtools.pipeline.staging import staged
from ggtools.quant.codec import Rows, Sink
from ggtools.tensors import CHUNK_WEIGHTS

_REMOTE_TASK_WEIGHTS = 8 * CHUNK_WEIGHTS  # A request or a message costs more than a local read.


@dataclass(frozen=True)
class Workers:
    """Who does the work, and who hears of it."""

    threads: int | None = None
    executor: futures.Executor | None = None
    progress: Progress | None = None
    remote_source: bool = False


class _Writer:
    """Only this process writes: several hosts cannot safely share one file."""

    def __init__(self, outputs: Sequence[Output], paths: Sequence[Path], report: Progress | None):
        self.outputs = outputs
        self.paths = paths
        self.report = report
        self.total = sum(e.nbytes for output in outputs for e in output.entries if not e.supplied)
        self.supplied: dict[tuple[str, DType], list[tuple[int, int]]] = {}
        for index, output in enumerate(outputs):
            for entry, offset in zip(output.entries, output.offsets, strict=True):
                if entry.supplied:
                    self.supplied.setdefault((entry.name, entry.dtype), []).append((index, offset))
        self.done = 0
        self.lock = threading.Lock()

    def put(self, output: int, offset: int, data: bytes | memoryview) -> None:
        name = self.outputs[output].path
        with file_errors("write", name), open(self.paths[output], "r+b") as stream:
            stream.seek(offset)
            stream.write(data)

    def store(self, task: Task, results: Sequence[Rows]) -> None:
        for target, data in zip(task.targets, results, strict=True):
            for output, offset in target.places:
                self.put(output, offset, data.data)
            if self.report:
                with self.lock:
                    self.done += data.nbytes * len(target.places)
                    self.report("writing", self.done, self.total)

    def supply(self, name: str, dtype: DType, first_row: int, data: Rows) -> None:
        """Write rows of every supplied entry of this name and type."""
        for output, offset in self.supplied.get((name, dtype), ()):
            self.put(output, offset + first_row * data.shape[1], data.data)


def fill(
    outputs: Sequence[Output],
    paths: Sequence[Path],
    workers: Workers,
    supplier: Callable[[Sink], None] | None = None,
) -> None:
    """Write the outputs into existing files. Headers go last: an unfinished file has none."""
    writer = _Writer(outputs, paths, workers.progress)
    threads = thread_count(workers.threads)
    remote = workers.executor or workers.remote_source
    work = tasks(outputs, _REMOTE_TASK_WEIGHTS if remote else CHUNK_WEIGHTS)
    if workers.executor:
        from ggtools.pipeline.dispatch import run_on  # Local work never needs it.

        run_on(workers.executor, work, writer.store, threads)
    else:
        for_each(lambda task: writer.store(task, task.run()), work, threads)
    if supplier:
        supplier(writer.supply)
    for index, output in enumerate(outputs):
        writer.put(index, 0, output.header)


def write(outputs: Sequence[Output], inputs: Iterable[Path], force: bool, workers: Workers) -> None:
    """Write the outputs whole, or not at all."""
    with staged(outputs, inputs, force) as paths:
        fill(outputs, paths, workers)
