"""Lays out output files: the place of every byte follows from headers alone."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np

from ggtools.dtypes import DType
from ggtools.errors import GGToolsError
from ggtools.formats import gguf, safetensors
from ggtools.formats.checkpoint import Metadata
from ggtools.formats.parts import part_path
from ggtools.quant.codec import Guidance
from ggtools.tensors import Tensor

Format = Literal["gguf", "safetensors"]

MAX_PARTS = 65535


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
    metadata: Metadata = field(default_factory=dict)

    @classmethod
    def of_text(cls, path: Path, text: str) -> "Output":
        data = text.encode("utf-8", "replace")
        return cls(path, data, len(data))


def lay_out(path: Path, form: Format, metadata: Metadata, entries: Sequence[Entry]) -> Output:
    layout = gguf.layout if form == "gguf" else safetensors.layout
    header, offsets, size = layout(metadata, {e.name: (e.tensor.shape, e.dtype) for e in entries})
    return Output(path, header, size, entries, offsets, metadata)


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


def with_types(output: Output, types: Mapping[str, DType]) -> Output:
    """The same GGUF file, or part, with some tensors in other types."""
    entries = [replace(e, dtype=types.get(e.name, e.dtype)) for e in output.entries]
    return lay_out(output.path, "gguf", output.metadata, entries)


def oversized(outputs: Sequence[Output], limit: int | None) -> list[str]:
    """A note for each part that could not be kept within `limit`."""
    return [
        f"{output.path.name} exceeds {limit:,} bytes: "
        + (f"tensor {output.entries[0].name} alone does" if output.entries else "its metadata does")
        for output in outputs
        if limit is not None and output.size > limit and output.path.suffix != ".json"
    ]
