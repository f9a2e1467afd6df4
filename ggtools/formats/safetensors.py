"""Reads and writes safetensors headers. The reference package hides offsets and cannot stream.

    header length u64 | header | each tensor's data, with no gaps

The header is JSON: each tensor's dtype, shape and data_offsets, counted from the header's end.
"""

import json
import math
import struct
from collections.abc import Mapping
from typing import TypeGuard

from ggtools.dtypes import SAFETENSORS_DTYPES, DType
from ggtools.errors import GGToolsError
from ggtools.files import MAX_TEXT_BYTES, File
from ggtools.formats.checkpoint import Checkpoint, Metadata
from ggtools.jsontext import parse_json
from ggtools.tensors import Shape, Stored

MAX_RANK = 32
_METADATA = "__metadata__"


def _sizes(value: object, most: int) -> TypeGuard[list[int]]:
    return (
        isinstance(value, list)
        and len(value) <= most
        and all(type(item) is int and 0 <= item < 1 << 63 for item in value)
    )


def read_file(file: File) -> Checkpoint:
    def error(problem: str) -> GGToolsError:
        return GGToolsError(f"{file} is not a valid safetensors file: {problem}")

    start = file.head(64)
    if len(start) < 8:
        raise error(f"it has {file.size} bytes, and the header's length alone takes 8")
    (length,) = struct.unpack_from("<Q", start)
    if length > MAX_TEXT_BYTES:
        raise error(f"its header length is {length:,}; the limit is {MAX_TEXT_BYTES:,}")
    if 8 + length > file.size:
        raise error(f"its header needs {8 + length:,} bytes but the file has {file.size:,}")
    header = parse_json(file.read(8, length).tobytes(), f"the header of {file}")
    metadata = header.pop(_METADATA, None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise error(f"{_METADATA} must map strings to strings")

    tensors = {}
    for name, entry in header.items():
        entry = entry if isinstance(entry, dict) else {}
        shape = entry.get("shape")
        span = entry.get("data_offsets")
        if not (_sizes(shape, MAX_RANK) and _sizes(span, 2) and len(span) == 2):
            raise error(f"tensor {name} has a malformed shape or data_offsets")
        dtype = SAFETENSORS_DTYPES.get(str(entry.get("dtype")))
        if dtype is None:
            raise error(f"tensor {name} has the unknown dtype {entry.get('dtype')}")
        tensor = tensors[name] = Stored(file, 8 + length + span[0], tuple(shape), dtype)
        if span[1] - span[0] != tensor.nbytes or tensor.count % dtype.block:
            raise error(f"tensor {name} has {span[1] - span[0]} bytes for {dtype} {shape}")

    tensors = dict(sorted(tensors.items(), key=lambda item: (item[1].offset, item[1].nbytes)))
    end = 8 + length
    for name, tensor in tensors.items():
        if tensor.offset != end:
            raise error(f"tensor {name} overlaps another or follows a gap")
        end += tensor.nbytes
    if end != file.size:
        cause = "truncated" if end > file.size else "too long"
        raise error(f"it is {cause}: expected {end:,} bytes, found {file.size:,}")
    return Checkpoint(file.name, "safetensors", dict(metadata), dict(tensors), (file,))


def layout(
    metadata: Metadata, tensors: Mapping[str, tuple[Shape, DType]]
) -> tuple[bytes, list[int], int]:
    """A file's header, the position of each tensor, and its size."""
    entries: dict[str, object] = {_METADATA: metadata} if metadata else {}
    offsets = []
    end = 0
    for name, (shape, dtype) in tensors.items():
        offsets.append(end)
        end += dtype.nbytes(math.prod(shape))
        entries[name] = {"dtype": dtype.name, "shape": shape, "data_offsets": [offsets[-1], end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = struct.pack("<Q", len(text)) + text
    return header, [len(header) + offset for offset in offsets], len(header) + end
