"""Lays out output files, and cuts the work of filling them into independent tasks."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from ggtools.dtypes import DTYPES, DType
from ggtools.errors import GGToolsError
from ggtools.formats import gguf, safetensors
from ggtools.formats.checkpoint import Metadata
from ggtools.formats.parts import part_path
from ggtools.quant.codec import Guidance, Rows, encode, naming
from ggtools.tensors import CHUNK_WEIGHTS, Stored, Tensor

Format = Literal["gguf", "safetensors"]

MAX_PARTS = 65535
_COPY_BYTES = 1 << 20


@dataclass(frozen=True, eq=False)
class Entry:
    """A tensor to write, and how."""

    name: str
    tensor: Tensor
    dtype: DType
    guidance: Sequence[Guidance] = ()
    """None, one for the whole tensor, or one for each expert."""
    verbatim: bool = False
    """Copy the bytes unseen. Otherwise even an unchanged type is checked for NaN and Inf."""
    supplied: bool = False
    """Its bytes come from elsewhere, so it gets no tasks."""

    @classmethod
    def copy(cls, name: str, tensor: Tensor) -> "Entry":
        return cls(name, tensor, tensor.dtype, verbatim=True)

    @property
    def nbytes(self) -> int:
        return self.dtype.nbytes(self.tensor.count)


@dataclass(frozen=True, eq=False)
class Output:
    path: Path
    header: bytes
    size: int
    entries: Sequence[Entry] = ()
    offsets: Sequence[int] = ()

    @classmethod
    def of_text(cls, path: Path, text: str) -> "Output":
        data = text.encode("utf-8", "replace")
        return cls(path, data, len(data))


def lay_out(path: Path, form: Format, metadata: Metadata, entries: Sequence[Entry]) -> Output:
    layout = gguf.layout if form == "gguf" else safetensors.layout
    header, offsets, size = layout(metadata, {e.name: (e.tensor.shape, e.dtype) for e in entries})
    return Output(path, header, size, entries, offsets)


def _grouped(
    entries: Sequence[Entry],
    limit: int,
    size_of: Callable[[int, Sequence[Entry]], int],
    first_may_be_empty: bool,
) -> list[Sequence[Entry]]:
    """Fill each part in turn. `size_of` gives a numbered part's bytes, with its header."""
    groups: list[Sequence[Entry]] = []
    rest = list(entries)
    while rest or not groups:
        if len(groups) == MAX_PARTS:
            raise GGToolsError(f"parts of {limit:,} bytes would number more than {MAX_PARTS:,}")
        total = count = 0
        while count < len(rest) and (total := total + rest[count].nbytes) <= limit:
            count += 1
        while count and size_of(len(groups), rest[:count]) > limit:
            count -= 1
        # GGUF's first part may hold just the metadata; any other takes at least one tensor.
        if groups or not first_may_be_empty:
            count = max(count, 1)
        groups.append(rest[:count])
        del rest[:count]
    return groups


def lay_out_parts(
    path: Path, form: Format, metadata: Metadata, entries: Sequence[Entry], limit: int | None
) -> list[Output]:
    """One file, or with a `limit` as many numbered parts as keep each within it.

    Safetensors parts come with their index, which is the first output.
    """
    if limit is None:
        return [lay_out(path, form, metadata, entries)]

    def part(index: int, count: int, chosen: Sequence[Entry]) -> Output:
        keys = metadata
        if form == "gguf":
            kept = {k: v for k, v in metadata.items() if index == 0 or k == "general.alignment"}
            numbers = np.uint16(index), np.uint16(count), np.int32(len(entries))
            keys = kept | dict(zip(gguf.SPLIT_KEYS, numbers, strict=True))
        return lay_out(part_path(path, f".{form}", index, count), form, keys, chosen)

    def size_of(index: int, chosen: Sequence[Entry]) -> int:
        return part(index, 1, chosen).size

    groups = _grouped(entries, limit, size_of, first_may_be_empty=form == "gguf")
    parts = [part(index, len(groups), group) for index, group in enumerate(groups)]
    if form == "gguf":
        return parts
    name = f"{path.name.removesuffix('.safetensors')}.safetensors.index.json"
    return [shard_index(path.with_name(name), parts), *parts]


def shard_index(path: Path, shards: Sequence[Output]) -> Output:
    index = {
        "metadata": {"total_size": sum(e.nbytes for shard in shards for e in shard.entries)},
        "weight_map": {e.name: shard.path.name for shard in shards for e in shard.entries},
    }
    return Output.of_text(path, json.dumps(index, indent=2) + "\n")


@dataclass(frozen=True, eq=False)
class Target:
    """One encoding of a task's rows, and each (output, offset) that receives it."""

    dtype: DType
    guidance: Guidance | None
    verbatim: bool
    places: list[tuple[int, int]] = field(default_factory=list)


@dataclass(frozen=True)
class Task:
    """Reads some rows once and encodes them for every output. It can be sent to another host."""

    name: str
    rows: Tensor
    targets: Sequence[Target]

    def run(self) -> list[Rows]:
        data = self.rows.read(0, self.rows.rows)
        dtype = self.rows.dtype
        with naming(self.name):
            return [
                data if target.verbatim else encode(data, dtype, target.dtype, target.guidance)
                for target in self.targets
            ]


def _copy_tasks(entry: Entry, tensor: Stored, output: int, offset: int) -> Iterator[Task]:
    """Stored bytes are cut without regard to rows, which may be of any length."""
    for start in range(0, tensor.nbytes, _COPY_BYTES):
        count = min(_COPY_BYTES, tensor.nbytes - start)
        piece = Stored(tensor.file, tensor.offset + start, (count,), DTYPES["U8"])
        yield Task(entry.name, piece, [Target(piece.dtype, None, True, [(output, offset + start)])])


def _row_tasks(uses: Sequence[tuple[Entry, int, int]], weights: int) -> Iterator[Task]:
    name = uses[0][0].name
    tensor = uses[0][0].tensor
    # Experts with their own guidance are never mixed in one task.
    experts = max(len(entry.guidance) for entry, _, _ in uses) or 1
    height = tensor.rows // experts
    for expert in range(experts):
        matrix = tensor.window(expert * height, (height, tensor.columns))
        for start, stop in matrix.chunks(weights):
            first = expert * height + start
            targets: dict[tuple[DType, int], Target] = {}
            for entry, output, offset in uses:
                guidance = entry.guidance[expert % len(entry.guidance)] if entry.guidance else None
                target = Target(entry.dtype, guidance, entry.verbatim)
                target = targets.setdefault((entry.dtype, id(guidance)), target)
                target.places.append((output, offset + entry.dtype.nbytes(first * tensor.columns)))
            rows = tensor.window(first, (stop - start, tensor.columns))
            yield Task(name, rows, list(targets.values()))


def _uses(outputs: Sequence[Output]) -> Mapping[Tensor, list[tuple[Entry, int, int]]]:
    uses: dict[Tensor, list[tuple[Entry, int, int]]] = {}
    for index, output in enumerate(outputs):
        for entry, offset in zip(output.entries, output.offsets, strict=True):
            if not entry.supplied:
                uses.setdefault(entry.tensor, []).append((entry, index, offset))
    return uses


def tasks(outputs: Sequence[Output], weights: int = CHUNK_WEIGHTS) -> Iterator[Task]:
    """Everything but the headers. The bytes do not depend on `weights`, a task's size."""
    for tensor, uses in _uses(outputs).items():
        if isinstance(tensor, Stored) and len(uses) == 1 and uses[0][0].verbatim:
            yield from _copy_tasks(uses[0][0], tensor, *uses[0][1:])
        else:
            yield from _row_tasks(uses, weights)


def oversized(outputs: Sequence[Output], limit: int | None) -> list[str]:
    """A note for each part that could not be kept within `limit`."""
    return [
        f"{output.path.name} exceeds {limit:,} bytes: "
        + (f"tensor {output.entries[0].name} alone does" if output.entries else "its metadata does")
        for output in outputs
        if limit is not None and output.size > limit and output.path.suffix != ".json"
    ]
