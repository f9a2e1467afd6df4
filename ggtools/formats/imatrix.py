"""llama.cpp's importance matrices: the mean squared input to each column of each weight.

Both forms, GGUF and the older one, are written by its tools/imatrix/imatrix.cpp.
"""

import struct
from dataclasses import dataclass

import numpy as np

from ggtools.dtypes import F32
from ggtools.errors import GGToolsError
from ggtools.files import File
from ggtools.formats import gguf
from ggtools.formats.checkpoint import Metadata, Strings, to_text
from ggtools.quant.codec import Floats
from ggtools.tensors import InMemory, Tensor

_SUMS = ".in_sum2"
_COUNTS = ".counts"
_LONGEST_NAME = 4096


@dataclass
class Importance:
    """One weight's summed squared inputs, a row for each expert, and how many were summed."""

    sums: Floats
    counts: Floats

    @classmethod
    def blank(cls, experts: int, columns: int) -> "Importance":
        return cls(np.zeros((experts, columns), np.float32), np.zeros(experts, np.float32))

    def means(self) -> Floats:
        """An expert that saw no input gets equal importance everywhere."""
        counts = self.counts.reshape(-1, 1)
        sums = self.sums.reshape(len(counts), -1)
        return np.where(counts >= 1, sums / np.maximum(counts, 1), 1).astype(np.float32)


def _read_gguf(file: File) -> dict[str, Importance]:
    tensors = gguf.read_file(file).tensors
    entries = {}
    for name in (name.removesuffix(_SUMS) for name in tensors if name.endswith(_SUMS)):
        sums = tensors[name + _SUMS]
        counts = tensors.get(name + _COUNTS)
        if not counts or sums.count % counts.count or {sums.dtype, counts.dtype} != {F32}:
            raise GGToolsError(f"{file}: {name} lacks matching F32 sums and counts")
        entries[name] = Importance(sums.values(), counts.values())
    return entries


def _read_legacy(file: File) -> dict[str, Importance]:
    """The older format: a count, then each weight's name, number of calls and sums."""
    file.head(64)
    position = 0

    def take(count: int) -> bytes:
        nonlocal position
        if not 0 <= count <= file.size - position:
            raise GGToolsError(f"{file} is not an importance matrix, or is truncated")
        position += count
        return file.read(position - count, count).tobytes()

    def integer(most: int = 1 << 31) -> int:
        (value,) = struct.unpack("<i", take(4))
        if value > most:
            raise GGToolsError(
                f"{file} is not an importance matrix: a count is {value:,}; the limit is {most:,}"
            )
        return int(value)

    entries = {}
    for _ in range(integer(gguf.MAX_TENSORS)):
        name = to_text(take(integer(_LONGEST_NAME)))
        calls = integer()
        sums = np.frombuffer(take(4 * integer()), np.float32)
        entries[name] = Importance(sums, np.array([max(calls, 1)], np.float32))
    return entries


def read(file: File) -> dict[str, Importance]:
    entries = _read_gguf(file) if file.head(4) == gguf.MAGIC else _read_legacy(file)
    if not entries:
        raise GGToolsError(f"{file} is not an importance matrix: it has no entries")
    for name, entry in entries.items():
        usable = all((np.isfinite(a) & (a >= 0)).all() for a in (entry.sums, entry.counts))
        if not usable or not entry.sums.size:
            raise GGToolsError(f"{file}: the entry for {name} is empty, negative or not finite")
    return entries


def origin(file: File) -> tuple[str, int]:
    """The first dataset and the number of chunks, where the GGUF form states them."""
    if file.head(4) != gguf.MAGIC:
        return "", 0
    metadata = gguf.read_file(file).metadata
    datasets = metadata.get("imatrix.datasets")
    chunks = metadata.get("imatrix.chunk_count")
    return (
        datasets[0] if isinstance(datasets, Strings) and datasets else "",
        int(chunks) if isinstance(chunks, np.uint32) else 0,
    )


def contents(
    entries: dict[str, Importance], dataset: str, chunks: int, chunk_size: int
) -> tuple[Metadata, dict[str, Tensor]]:
    """The metadata and tensors of an importance matrix in GGUF form."""
    metadata: Metadata = {
        "general.type": "imatrix",
        "imatrix.datasets": Strings.of([dataset]),
        "imatrix.chunk_count": np.uint32(chunks),
        "imatrix.chunk_size": np.uint32(chunk_size),
    }
    tensors: dict[str, Tensor] = {}
    for name, entry in entries.items():
        tensors[name + _SUMS] = InMemory.of(entry.sums)
        tensors[name + _COUNTS] = InMemory.of(entry.counts.reshape(-1, 1))
    return metadata, tensors
