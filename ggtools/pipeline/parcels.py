"""Tasks packed for another process, which may have other code and its own copy of the source."""

import functools
import hashlib
import io
import itertools
import os
import pickle
import socket
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

import ggtools
from ggtools.errors import GGToolsError, file_errors
from ggtools.files import LocalFile
from ggtools.pipeline.tasks import Task
from ggtools.quant.codec import Rows
from ggtools.tensors import Transposed
from ggtools.transposing import release_matrices

ADVICE = "install the same ggtools on every worker"

Reading: TypeAlias = tuple[LocalFile, int, int, int]
"""What a worker read from a copy: the original file, an offset, a count, and their CRC-32."""


@dataclass(frozen=True)
class Reply:
    results: list[list[Rows]]
    readings: Sequence[Reading] = ()

    def check(self) -> None:
        """A fine-tune has its base's size and header, so only every byte can tell them apart."""
        for file, offset, count, checksum in self.readings:
            if zlib.crc32(file.read(offset, count).data) != checksum:
                raise _other_file(file)


def _other_file(file: LocalFile) -> GGToolsError:
    return GGToolsError(f"a worker's {file.path} is not the same file as this machine's")


@functools.cache
def _code_digest() -> str:
    """Checkouts of different commits share a version number, so the source is compared."""
    files = Path(ggtools.__file__).parent.rglob("*.py")
    texts = sorted(file.read_bytes().replace(b"\r\n", b"\n") for file in files)
    return hashlib.sha256(b"".join(texts)).hexdigest()


def _status_changed(file: LocalFile) -> int:
    """A copy may keep the original's time of modification, but never this time."""
    with file_errors("read", file):
        return os.stat(file.path).st_ctime_ns


@dataclass(frozen=True)
class _Copy(LocalFile):
    original: LocalFile
    readings: list[Reading]

    def read(self, offset: int, count: int) -> NDArray[np.uint8]:
        data = super().read(offset, count)
        self.readings.append((self.original, offset, count, zlib.crc32(data.data)))
        return data


class _Packer(pickle.Pickler):
    """Sets local files aside, and notes the height of the matrices that must be read whole."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self.stream = io.BytesIO()
        self.height = 0
        self.files: dict[LocalFile, int] = {}
        super().__init__(self.stream)
        self.dump(tasks)

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, Transposed):
            self.height = max(self.height, value.shape[-2])
        if isinstance(value, LocalFile):
            return self.files.setdefault(value, len(self.files))
        return None


class _Unpacker(pickle.Unpickler):
    """Puts this machine's files in place of the sender's."""

    def __init__(self, data: bytes, files: Sequence[tuple[LocalFile, int]]) -> None:
        super().__init__(io.BytesIO(data))
        self.readings: list[Reading] = []
        self.files = [self._own(file, changed) for file, changed in files]

    def _own(self, file: LocalFile, changed: int) -> LocalFile:
        try:
            own = LocalFile.at(file.path)
        except GGToolsError as error:
            raise GGToolsError(f"the worker on {socket.gethostname()} {error}") from None
        if own.size != file.size:
            raise _other_file(file)
        if (own.modified, _status_changed(own)) == (file.modified, changed):
            return file
        return _Copy(own.name, own.size, own.path, own.modified, file, self.readings)

    def persistent_load(self, index: int) -> LocalFile:
        return self.files[index]


def _work(digest: str, contents: bytes) -> Reply:
    """Runs on a worker. Keep its name and arguments, so that any version can refuse."""
    if digest != _code_digest():
        raise GGToolsError(
            f"the worker on {socket.gethostname()} has another version of ggtools; {ADVICE}"
        )
    unpacker = _Unpacker(*pickle.loads(contents))
    try:
        return Reply([task.run() for task in unpacker.load()], unpacker.readings)
    finally:
        release_matrices()  # The next parcel brings its own tensors.


class _Work:
    """Unpickling this does the work.

    So a worker is sent only `pickle.loads` and bytes. One without ggtools then fails the task,
    where Dask would hang on a function that it cannot import.
    """

    def __init__(self, packer: _Packer) -> None:
        files = [(file, _status_changed(file)) for file in packer.files]
        self.contents = pickle.dumps((packer.stream.getvalue(), files))

    def __reduce__(self) -> tuple[Any, ...]:
        return _work, (_code_digest(), self.contents)


def _parcels_of_tensor(work: Iterator[Task]) -> Iterator[tuple[list[Task], bytes]]:
    """Any row of a transposed matrix takes all of it to make, so its tasks travel together."""
    for first in work:
        tasks = [first]
        rows = first.rows.rows
        packer = _Packer(tasks)
        while rows < packer.height and (task := next(work, None)):
            tasks.append(task)
            rows += task.rows.rows
        yield tasks, pickle.dumps(_Work(_Packer(tasks) if len(tasks) > 1 else packer))


def parcels(work: Iterable[Task]) -> Iterator[tuple[list[Task], bytes]]:
    """Tasks, and bytes of which `pickle.loads` makes their `Reply`."""
    for _, of_tensor in itertools.groupby(work, lambda task: task.name):
        yield from _parcels_of_tensor(of_tensor)
