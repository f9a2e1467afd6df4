"""Quantization of plain arrays, with the shapes and types of the `gguf` package's `quants`."""

import math
from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggtools.arguments import public
from ggtools.conversion.choose import find_type
from ggtools.dtypes import BF16, DTYPES, F16, F32, DType
from ggtools.errors import GGToolsError
from ggtools.parallel import for_each, thread_count
from ggtools.quant.codec import BadValuesError, Floats, Guidance, encode
from ggtools.tensors import InMemory

_NUMPY_FLOATS: dict[DType, type] = {F32: np.float32, F16: np.float16}


def _name(kind: str | Enum) -> str:
    return kind.name if isinstance(kind, Enum) else kind


def _real_array(name: str, given: object) -> NDArray[Any]:
    try:
        array = np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as error:  # torch raises the last.
        raise GGToolsError(f"{name} is not an array that NumPy can read: {error}") from None
    if not np.can_cast(array.dtype, np.float32, "same_kind") or not array.ndim:
        raise GGToolsError(
            f"{name} must be an array of real numbers, not {array.dtype} {list(array.shape)}"
        )
    return array


def _floats(array: NDArray[Any]) -> Floats:
    with np.errstate(over="ignore"):  # The infinities are refused later.
        return np.ascontiguousarray(array, np.float32)


def _guidance(importance: object, columns: int) -> Guidance | None:
    if importance is None:
        return None
    weights = _floats(_real_array("importance", importance))
    if weights.shape != (columns,) or not np.isfinite(weights).all() or (weights < 0).any():
        raise GGToolsError(f"importance must be {columns} finite numbers, none of them negative")
    return Guidance(weights)


@public
def quantize(
    array: object, type: str | Enum, *, importance: object = None, threads: int | None = None
) -> NDArray[Any]:
    """Encode an array in one of GGUF's types, as `gguf.quants.quantize` does.

    Args:
        array: Real numbers. The last axis must be a multiple of the type's block size.
        type: A tensor type such as "q4_k", or a `gguf.GGMLQuantizationType`.
        importance: For each column, how much its error counts: its mean squared input.
        threads: How many threads work. By default, one for each core that the process may use.

    Returns:
        An array of uint8, whose last axis holds each row's blocks. F32 and F16 give floats.

    Example:
        >>> ggtools.quantize([[0.5] * 256] * 3, "q4_k").shape
        (3, 144)
    """
    dtype = find_type(_name(type))
    values = _real_array("array", array)
    *outer, columns = values.shape
    if columns % dtype.block:
        raise GGToolsError(f"{dtype} needs rows of a multiple of {dtype.block}, not of {columns}")
    guidance = _guidance(importance, columns)
    rows = values.reshape(math.prod(outer), columns)
    out = np.empty((len(rows), dtype.nbytes(columns)), np.uint8)

    def work(span: tuple[int, int]) -> None:
        chunk = _floats(rows[slice(*span)]).view(np.uint8)
        out[slice(*span)] = encode(chunk, F32, dtype, guidance)

    try:
        for_each(work, InMemory(out, rows.shape, dtype).chunks(), thread_count(threads))
    except BadValuesError as error:
        raise GGToolsError(f"the array {error}") from None
    return out.reshape(*outer, out.shape[1]).view(_NUMPY_FLOATS.get(dtype, np.uint8))


def _stored_bytes(data: object, dtype: DType) -> NDArray[np.uint8]:
    if isinstance(data, bytes | bytearray | memoryview):
        return np.frombuffer(bytes(data), np.uint8)
    array = _real_array("data", data)
    own = np.uint16 if dtype == BF16 else _NUMPY_FLOATS.get(dtype, np.uint8)
    if array.dtype not in (np.uint8, own):
        raise GGToolsError(f"data of type {dtype} must be bytes or uint8, not {array.dtype}")
    return np.ascontiguousarray(array).view(np.uint8)


@public
def dequantize(data: object, type: str | Enum, *, threads: int | None = None) -> Floats:
    """Decode an array in one of GGUF's types, as `gguf.quants.dequantize` does.

    Args:
        data: What `quantize` returns, a tensor's `data` from `gguf.GGUFReader`, or bytes.
        type: A tensor type such as "q4_k", or a `gguf.GGMLQuantizationType`.
        threads: How many threads work. By default, one for each core that the process may use.

    Returns:
        An array of float32, whose last axis holds each row's values.

    Example:
        >>> data = ggtools.quantize([[0.5] * 32] * 3, "q4_0")
        >>> ggtools.dequantize(data, "q4_0").shape
        (3, 32)
    """
    dtype = DTYPES.get(_name(type).strip().upper())
    if dtype is None or dtype.gguf_id is None:
        raise GGToolsError(f"unknown tensor type {_name(type)!r}; give one of GGUF's, such as q4_k")
    stored = _stored_bytes(data, dtype)
    *outer, width = stored.shape
    if width % dtype.size:
        raise GGToolsError(f"rows of {dtype} take a multiple of {dtype.size} bytes, not {width}")
    out = np.empty((math.prod(outer), width // dtype.size * dtype.block), np.float32)
    tensor = InMemory(stored.reshape(len(out), width), out.shape, dtype)

    def work(span: tuple[int, int]) -> None:
        out[slice(*span)] = tensor.values(*span)

    for_each(work, tensor.chunks(), thread_count(threads))
    return out.reshape(*outer, out.shape[1])
