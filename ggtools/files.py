"""Files that are read by byte range, and the JSON and text inside them."""

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from stat import S_ISREG
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ggtools.errors import GGToolsError, file_errors
from ggtools.jsontext import parse_json

StrPath: TypeAlias = str | os.PathLike[str]

MAX_TEXT_BYTES = 100_000_000
_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class File(ABC):
    """A file as it was when first seen. It holds no handle, so any worker can read it."""

    name: str
    size: int
    parts: tuple["File", ...] = field(default=(), kw_only=True, compare=False, repr=False)
    """All the parts of its split model, where their names are not paths that would find them."""

    def __str__(self) -> str:
        return self.name

    @abstractmethod
    def read(self, offset: int, count: int) -> NDArray[np.uint8]:
        """Exactly `count` bytes."""

    def head(self, count: int) -> bytes:
        """Up to `count` bytes from the start of a file that must be the real thing."""
        data = self.read(0, min(count, self.size)).tobytes()
        if data.startswith(_LFS_POINTER):
            raise GGToolsError(f"{self} is a git-LFS pointer, not the file; run `git lfs pull`")
        return data

    def content(self) -> bytes:
        if self.size > MAX_TEXT_BYTES:
            raise GGToolsError(f"{self} has {self.size:,} bytes; the limit is {MAX_TEXT_BYTES:,}")
        return self.head(self.size)

    def text(self) -> str:
        """The content as UTF-8, less any BOM, with Unix line ends."""
        try:
            return self.content().decode("utf-8-sig").replace("\r\n", "\n")
        except UnicodeDecodeError as error:
            raise GGToolsError(f"{self} is not UTF-8 text (byte {error.start})") from None

    def json(self) -> dict[str, Any]:
        return parse_json(self.content(), self.name)


@dataclass(frozen=True)
class LocalFile(File):
    path: Path
    modified: int

    @classmethod
    def at(cls, path: StrPath) -> "LocalFile":
        with file_errors("read", path):
            status = os.stat(path)
        if not S_ISREG(status.st_mode):
            raise GGToolsError(f"{path} is not a regular file")
        return cls(str(path), status.st_size, Path(path).absolute(), status.st_mtime_ns)

    def read(self, offset: int, count: int) -> NDArray[np.uint8]:
        # Not mmap: mapped pages count as resident, and a shrinking file would kill the process.
        out = np.empty(count, np.uint8)
        with file_errors("read", self), open(self.path, "rb") as stream:
            stream.seek(offset)
            got = stream.readinto(out.data)
            status = os.fstat(stream.fileno())
        if (got, status.st_size, status.st_mtime_ns) != (count, self.size, self.modified):
            raise GGToolsError(f"{self} changed while it was being read")
        return out
