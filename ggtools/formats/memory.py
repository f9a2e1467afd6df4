"""A model folder that is on no disk. Its weights' file is put together as it is read."""

import bisect
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NoReturn, Protocol

import numpy as np
from numpy.typing import NDArray

from ggtools.dtypes import DTYPES, DType
from ggtools.errors import GGToolsError
from ggtools.files import File
from ggtools.formats import safetensors
from ggtools.formats.folder import Folder
from ggtools.tensors import Shape


class Items(Protocol):
    """A tensor, whatever holds it."""

    shape: Shape
    dtype: DType

    def read(self, start: int, stop: int) -> NDArray[np.uint8]:
        """The bytes of items `start` to `stop`, in row-major order. They may be the holder's."""


class _Bytes:
    dtype = DTYPES["U8"]

    def __init__(self, data: bytes) -> None:
        self.shape: Shape = (len(data),)
        self._data = np.frombuffer(data, np.uint8)

    def read(self, start: int, stop: int) -> NDArray[np.uint8]:
        return self._data[start:stop]


@dataclass(frozen=True)
class _MemoryFile(File):
    pieces: list[Items] = field(compare=False, repr=False)
    bounds: list[int] = field(compare=False, repr=False)
    """Where each piece starts, and then where the last one ends."""

    def read(self, offset: int, count: int) -> NDArray[np.uint8]:
        out = np.empty(count, np.uint8)  # A copy, so that no reader can change the model.
        done = 0
        while done < count:
            index = bisect.bisect_right(self.bounds, offset + done) - 1
            piece = self.pieces[index]
            size = piece.dtype.size
            first, skipped = divmod(offset + done - self.bounds[index], size)
            length = min(count - done, self.bounds[index + 1] - offset - done)
            data = piece.read(first, first + -(-(skipped + length) // size))
            out[done : done + length] = data[skipped : skipped + length]
            done += length
        return out

    def __reduce__(self) -> NoReturn:
        raise GGToolsError(
            "a model in memory cannot be read by other processes; leave out the executor, or "
            "save the model and convert its folder"
        )


def _file(name: str, content: bytes | Mapping[str, Items]) -> File:
    if isinstance(content, bytes):
        return _MemoryFile(name, len(content), [_Bytes(content)], [0, len(content)])
    kinds = {key: (tensor.shape, tensor.dtype) for key, tensor in content.items()}
    header, offsets, size = safetensors.layout({"format": "pt"}, kinds)
    return _MemoryFile(name, size, [_Bytes(header), *content.values()], [0, *offsets, size])


class MemoryFolder(Folder):
    """It passes for a path, so that it goes wherever a source's name does, as far as `locate`."""

    def __init__(
        self, name: str, title: str, contents: Mapping[str, bytes | Mapping[str, Items]]
    ) -> None:
        """`contents` has each file's bytes, or the tensors of a safetensors file."""
        super().__init__(f"<{name} in memory>", title, list(contents))
        self._files = {key: _file(f"{self}/{key}", content) for key, content in contents.items()}

    def __fspath__(self) -> str:
        return self.name

    def _open(self, name: str) -> File:
        return self._files[name]
