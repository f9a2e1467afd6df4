"""Puts encoded rows in their places in files that exist."""

import os
import threading
from collections.abc import Sequence
from pathlib import Path

from ggtools.dtypes import DType
from ggtools.errors import file_errors
from ggtools.parallel import Progress
from ggtools.pipeline.plan import Output
from ggtools.pipeline.tasks import Task
from ggtools.quant.codec import Rows

_MOVE_BYTES = 4 << 20


class Writer:
    """Only this process writes: several hosts cannot safely share one file."""

    def __init__(self, outputs: Sequence[Output], paths: Sequence[Path], report: Progress | None):
        self.outputs = outputs
        self._paths = [os.fspath(path) for path in paths]
        self._report = report
        self._total = sum(e.nbytes for output in outputs for e in output.entries if not e.supplied)
        self._done = 0
        self._lock = threading.Lock()
        self._supplied: dict[tuple[str, DType], list[tuple[int, int]]] = {}
        for index, output in enumerate(outputs):
            for entry, offset in zip(output.entries, output.offsets, strict=True):
                if entry.supplied:
                    self._supplied.setdefault((entry.name, entry.dtype), []).append((index, offset))

    def _put(self, output: int, offset: int, data: bytes | memoryview) -> None:
        name = self.outputs[output].path
        with file_errors("write", name), open(self._paths[output], "r+b") as stream:
            stream.seek(offset)
            stream.write(data)

    def store(self, task: Task, results: Sequence[Rows]) -> None:
        for target, data in zip(task.targets, results, strict=True):
            for output, offset in target.places:
                self._put(output, offset + task.first_row * data.shape[1], data.data)
            if self._report:
                with self._lock:
                    self._done += data.nbytes * len(target.places)
                    self._report("writing", self._done, self._total)

    def supply(self, name: str, dtype: DType, first_row: int, data: Rows) -> None:
        """Write rows of every supplied entry of this name and type."""
        for output, offset in self._supplied.get((name, dtype), ()):
            self._put(output, offset + first_row * data.shape[1], data.data)

    def close(self, outputs: Sequence[Output]) -> None:
        """`outputs` are those that were planned, or the same with some tensors made smaller."""
        for index, (planned, final) in enumerate(zip(self.outputs, outputs, strict=True)):
            if final is not planned:
                with file_errors("write", final.path):
                    _close_gaps(self._paths[index], planned, final)
            self._put(index, 0, final.header)


def _close_gaps(path: str, planned: Output, final: Output) -> None:
    ends = [*final.offsets[1:], final.size][: len(final.entries)]
    with open(path, "r+b") as stream:
        for entry, old, new, end in zip(
            final.entries, planned.offsets, final.offsets, ends, strict=True
        ):
            for start in range(0, entry.nbytes if new < old else 0, _MOVE_BYTES):
                stream.seek(old + start)
                data = stream.read(min(_MOVE_BYTES, entry.nbytes - start))
                stream.seek(new + start)
                stream.write(data)
            stream.seek(new + entry.nbytes)
            stream.write(bytes(end - new - entry.nbytes))
        stream.truncate(final.size)
