"""A model's metadata and tensors, whichever format and however many files hold them."""

import io
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeAlias, overload

import numpy as np

from ggtools.display import reprs
from ggtools.errors import GGToolsError
from ggtools.files import File
from ggtools.tensors import Tensor
from ggtools.units import bits_per_weight

_LENGTH = struct.Struct("<Q")


def to_bytes(text: str) -> bytes:
    """UTF-8, restoring any invalid bytes that `to_text` let through."""
    try:
        return text.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError:
        raise GGToolsError(f"the text {text[:40]!a} is not valid Unicode") from None


def to_text(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")


class Strings(Sequence[str]):
    """An array of strings kept in GGUF's encoding: a vocabulary is seldom needed as text."""

    def __init__(self, encoded: bytes, length: int) -> None:
        self.encoded = encoded
        self._length = length

    @classmethod
    def of(cls, items: Iterable[str]) -> "Strings":
        # Not bytes.join, which would hold 200 bytes for each of half a million merges.
        encoded = io.BytesIO()
        pack = _LENGTH.pack
        count = 0
        for raw in map(to_bytes, items):
            encoded.write(pack(len(raw)) + raw)
            count += 1
        return cls(encoded.getvalue(), count)

    def __iter__(self) -> Iterator[str]:
        data = self.encoded
        position = 0
        unpack = _LENGTH.unpack_from
        for _ in range(self._length):
            start = position + 8
            position = start + unpack(data, position)[0]
            yield data[start:position].decode("utf-8", "surrogateescape")

    @cached_property
    def _items(self) -> list[str]:
        return list(iter(self))

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        return self._items[index]

    def __len__(self) -> int:
        return self._length


Value: TypeAlias = "str | np.generic | np.ndarray | Strings | list[Value]"
"""A metadata value. NumPy's type is its GGUF type; a list is an array of arrays."""
Metadata: TypeAlias = dict[str, Value]


def plain(value: Value) -> Any:
    """A metadata value in Python's built-in types."""
    if isinstance(value, np.float32):
        return float(str(value))  # The shortest decimal that reads back as this float32.
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value if isinstance(value, str) else list(value)


@dataclass(frozen=True)
class Checkpoint:
    """An opened model. Only headers have been read."""

    name: str
    format: Literal["gguf", "safetensors"]
    metadata: Metadata
    tensors: dict[str, Tensor]
    files: tuple[File, ...] = ()
    notes: tuple[str, ...] = ()

    __repr__ = reprs.checkpoint

    def get(self, key: str, default: Any = None) -> Any:
        """A metadata value in Python's built-in types."""
        return plain(self.metadata[key]) if key in self.metadata else default

    @property
    def parameters(self) -> int:
        return sum(tensor.count for tensor in self.tensors.values())

    @property
    def bits_per_weight(self) -> float:
        return bits_per_weight(sum(each.nbytes for each in self.tensors.values()), self.parameters)
