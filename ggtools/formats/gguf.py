"""Reads and writes GGUF headers. docs/formats.md describes the format and our limits.

    "GGUF" | version u32 | tensor count u64 | key count u64
    each key:     name | type u32 | value
    each tensor:  name | rank u32 | dimensions u64, innermost first | type u32 | offset u64
    padding | each tensor's data, padded

A string is its length, u64, and its bytes. An array is its items' type, u32, their count, u64, and
the items. Offsets count from the start of the data. llama.cpp's reader is ggml/src/gguf.cpp.
"""

import math
import struct
from collections.abc import Callable, Mapping

import numpy as np

from ggtools.dtypes import GGUF_DTYPES, DType
from ggtools.errors import GGToolsError
from ggtools.files import File
from ggtools.formats.checkpoint import Checkpoint, Metadata, Strings, Value, to_bytes, to_text
from ggtools.formats.parts import Parts
from ggtools.tensors import Shape, Stored, Tensor

MAGIC = b"GGUF"
MAX_HEADER_BYTES = 128 << 20
MAX_KEYS = 1 << 16
MAX_TENSORS = 1 << 17
MAX_STRINGS = 1 << 22
MAX_NESTED_ARRAYS = 1 << 16
MAX_DEPTH = 8
MAX_RANK = 4
MAX_ALIGNMENT = 1 << 20
SPLIT_KEYS = ("split.no", "split.count", "split.tensors.count")

# The codes of value types: gguf_type in llama.cpp's ggml/include/gguf.h.
_STRING = 8
_ARRAY = 9
_NUMBERS: dict[int, np.dtype] = {
    0: np.dtype("u1"),
    1: np.dtype("i1"),
    2: np.dtype("<u2"),
    3: np.dtype("<i2"),
    4: np.dtype("<u4"),
    5: np.dtype("<i4"),
    6: np.dtype("<f4"),
    7: np.dtype("?"),
    10: np.dtype("<u8"),
    11: np.dtype("<i8"),
    12: np.dtype("<f8"),
}
_CODES = {dtype: code for code, dtype in _NUMBERS.items()}
NUMBER_TYPES = frozenset(_CODES)
_U32 = struct.Struct("<I")
_U64 = struct.Struct("<Q")


class _Parser:
    """Walks a header, fetching more of the file only as it is needed."""

    def __init__(self, file: File) -> None:
        self.file = file
        self.position = 0
        self.data = bytearray(file.head(1 << 16))
        self.field = "the header"
        self.strings_left = MAX_STRINGS
        self.arrays_left = MAX_NESTED_ARRAYS

    def error(self, problem: str) -> GGToolsError:
        return GGToolsError(f"{self.file} is not a valid GGUF file: {self.field} {problem}")

    def reach(self, end: int) -> None:
        if end <= len(self.data):
            return
        if end > self.file.size:
            raise self.error(f"needs {end:,} bytes but the file has {self.file.size:,}")
        if end > MAX_HEADER_BYTES:
            raise self.error(f"passes the limit of {MAX_HEADER_BYTES:,} bytes of header")
        have = len(self.data)
        wanted = min(max(end, 2 * have), self.file.size, MAX_HEADER_BYTES)
        self.data += self.file.read(have, wanted - have).data

    def take(self, count: int) -> bytes:
        start = self.position
        self.position = self.position + count
        self.reach(self.position)
        return bytes(memoryview(self.data)[start : self.position])

    def integer(self, form: struct.Struct, most: float = math.inf) -> int:
        value: int = form.unpack(self.take(form.size))[0]
        if value > most:
            raise self.error(f"is {value:,}; the limit is {most:,}")
        return value

    def string(self) -> str:
        return to_text(self.take(self.integer(_U64)))

    def strings(self, count: int) -> Strings:
        """Skips over the strings: this loop is most of the time that opening a file takes."""
        self.strings_left -= count
        if self.strings_left < 0:
            raise self.error(f"has {count:,} strings; the limit for a file is {MAX_STRINGS:,}")
        position = self.position
        data = self.data
        unpack = _U64.unpack_from
        for _ in range(count):
            try:
                position += 8 + unpack(data, position)[0]
            except (struct.error, OverflowError):
                self.reach(position + 8)
                position += 8 + unpack(data, position)[0]
        return Strings(self.take(position - self.position), count)

    def numbers(self, code: int, count: int) -> np.ndarray:
        if code not in _NUMBERS:
            raise self.error(f"has the unknown value type {code}")
        return np.frombuffer(self.take(count * _NUMBERS[code].itemsize), _NUMBERS[code])

    def value(self, code: int, depth: int = 0) -> Value:
        if code == _STRING:
            return self.string()
        if code != _ARRAY:
            number: np.generic = self.numbers(code, 1)[0]
            return number
        item_code = self.integer(_U32)
        count = self.integer(_U64)
        if item_code == _STRING:
            return self.strings(count)
        if item_code != _ARRAY:
            return self.numbers(item_code, count)
        self.arrays_left -= count
        if depth + 1 == MAX_DEPTH or self.arrays_left < 0:
            raise self.error(f"nests past {MAX_DEPTH} levels or {MAX_NESTED_ARRAYS:,} arrays")
        return [self.value(_ARRAY, depth + 1) for _ in range(count)]

    def name(self, kind: str, index: int, seen: Mapping[str, object]) -> str:
        self.field = f"the name of {kind} {index}"
        name = self.string()
        if not name:
            raise self.error("is empty")
        self.field = f"{kind} {name[:100]}"
        if name in seen:
            raise self.error("appears twice")
        return name

    def tensor(self) -> tuple[int, Shape, DType]:
        rank = self.integer(_U32)
        if rank > MAX_RANK:
            raise self.error(f"has {rank} dimensions; the limit is {MAX_RANK}")
        *dimensions, type_id, offset = struct.unpack(f"<{rank}QIQ", self.take(8 * rank + 12))
        if type_id not in GGUF_DTYPES:
            raise self.error(f"has the unknown type {type_id}")
        dtype = GGUF_DTYPES[type_id]
        if 0 in dimensions:
            raise self.error("has a zero dimension")
        if (dimensions[0] if rank else 1) % dtype.block:
            raise self.error(f"has rows that {dtype}'s blocks of {dtype.block} do not divide")
        return offset, tuple(reversed(dimensions)), dtype


def alignment(metadata: Metadata) -> int:
    value = metadata.get("general.alignment", np.uint32(32))
    if not isinstance(value, np.uint32) or value > MAX_ALIGNMENT or int(value).bit_count() != 1:
        raise GGToolsError(f"general.alignment must be a UINT32 power of two up to {MAX_ALIGNMENT}")
    return int(value)


def padded(nbytes: int, unit: int) -> int:
    return nbytes + -nbytes % unit


def stored_size(count: int, dtype: DType, unit: int) -> int:
    """The bytes that a tensor of `count` weights adds to a file whose alignment is `unit`."""
    return padded(dtype.nbytes(count), unit)


def read_file(file: File) -> Checkpoint:
    """One file, even if it is part of a split model."""
    parser = _Parser(file)
    parser.field = "the magic"
    if parser.take(4) != MAGIC:
        raise parser.error("is not 'GGUF'")
    parser.field = "the version"
    if (version := parser.integer(_U32)) not in (2, 3):
        raise parser.error(f"is {version}; only little-endian versions 2 and 3 can be read")
    parser.field = "the tensor count"
    tensor_count = parser.integer(_U64, MAX_TENSORS)
    parser.field = "the key count"
    key_count = parser.integer(_U64, MAX_KEYS)

    metadata: Metadata = {}
    for index in range(key_count):
        key = parser.name("key", index, metadata)
        metadata[key] = parser.value(parser.integer(_U32))
        if key in SPLIT_KEYS and not isinstance(metadata[key], np.integer):
            raise parser.error("is not an integer")
    records: dict[str, tuple[int, Shape, DType]] = {}
    for index in range(tensor_count):
        name = parser.name("tensor", index, records)
        records[name] = parser.tensor()

    try:
        unit = alignment(metadata)
    except GGToolsError as error:
        raise GGToolsError(f"{file} is not a valid GGUF file: {error}") from None
    start = end = padded(parser.position, unit)
    stored = {
        name: Stored(file, start + offset, shape, dtype)
        for name, (offset, shape, dtype) in records.items()
    }
    for name, tensor in sorted(stored.items(), key=lambda item: item[1].offset):
        parser.field = f"tensor {name[:100]}"
        if tensor.offset % unit or tensor.offset < end:
            raise parser.error("has an offset that is unaligned or overlaps another tensor")
        end = tensor.offset + tensor.nbytes
        if end > file.size:
            raise parser.error(f"ends at byte {end:,} but the file has {file.size:,} (truncated?)")
    return Checkpoint(file.name, "gguf", metadata, dict(stored), (file,))


def read(file: File, sibling: Callable[[str], File]) -> Checkpoint:
    """A whole model. `sibling` opens the other parts of a split one by name."""
    opened = read_file(file)
    count = opened.get("split.count", 1)
    if count in (0, 1):
        parts = [opened]
    elif (named := Parts.of(file.name)) and named.count == count:
        names = map(named.name, range(named.count))
        parts = [opened if name == file.name else read_file(sibling(name)) for name in names]
    else:
        raise GGToolsError(f"{file} is one of {count} parts, but is not named -NNNNN-of-NNNNN.gguf")

    tensors: dict[str, Tensor] = {}
    for index, part in enumerate(parts):
        if part.get("split.no", index) != index or part.tensors.keys() & tensors.keys():
            raise GGToolsError(f"{part.name} is not part {index + 1} of the same model")
        tensors |= part.tensors
    if (promised := parts[0].get("split.tensors.count", len(tensors))) != len(tensors):
        raise GGToolsError(f"the parts of {file} hold {len(tensors)} tensors, not {promised}")
    metadata = {key: value for key, value in parts[0].metadata.items() if key not in SPLIT_KEYS}
    return Checkpoint(file.name, "gguf", metadata, tensors, tuple(p.files[0] for p in parts))


def _string(text: str) -> bytes:
    data = to_bytes(text)
    return _U64.pack(len(data)) + data


def encode_value(value: Value) -> bytes:
    """A value's type code and bytes."""
    if isinstance(value, str):
        return _U32.pack(_STRING) + _string(value)
    if isinstance(value, np.generic):
        return _U32.pack(_CODES[value.dtype]) + value.tobytes()
    if isinstance(value, Strings):
        code = _STRING
        body = value.encoded
    elif isinstance(value, np.ndarray):
        code = _CODES[value.dtype]
        body = value.tobytes()
    else:
        code = _ARRAY
        body = b"".join(encode_value(item)[_U32.size :] for item in value)
    return struct.pack("<IIQ", _ARRAY, code, len(value)) + body


def layout(
    metadata: Metadata, tensors: Mapping[str, tuple[Shape, DType]]
) -> tuple[bytes, list[int], int]:
    """A file's header, the position of each tensor, and its size."""
    unit = alignment(metadata)
    parts = [MAGIC, struct.pack("<IQQ", 3, len(tensors), len(metadata))]
    for key, value in metadata.items():
        parts += [_string(key), encode_value(value)]
    offsets = []
    end = 0
    for name, (shape, dtype) in tensors.items():
        record = struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], dtype.gguf_id, end)
        parts += [_string(name), record]
        offsets.append(end)
        end += stored_size(math.prod(shape), dtype, unit)
    parts.append(bytes(-sum(map(len, parts)) % unit))
    header = b"".join(parts)
    return header, [len(header) + offset for offset in offsets], len(header) + end
