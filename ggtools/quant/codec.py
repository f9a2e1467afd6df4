"""Turns rows of one type into rows of another. Rows are 2-D arrays of bytes."""

import ctypes
import functools
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from ggtools.dtypes import BF16, F16, F32, F64, FLOATS, MXFP4, NVFP4, DType
from ggtools.errors import GGToolsError
from ggtools.quant import fp8
from ggtools.quant.layouts import CODEBOOK_LAYOUTS, LANES, LAYOUTS, READABLE_LAYOUTS

Rows: TypeAlias = NDArray[np.uint8]
Floats: TypeAlias = NDArray[np.float32]
Sink: TypeAlias = Callable[[str, DType, int, Rows], None]
"""Takes a tensor's name and type, the number of a row, and encoded rows from there on."""

ENCODABLE = (*FLOATS, *LAYOUTS, *CODEBOOK_LAYOUTS, MXFP4)


ROUNDS_TO_INFINITY = {F16: 65520.0, BF16: 2.0**128 - 2.0**119}
_LARGEST_QUANTIZABLE = 1e9  # Beyond every type's reach, yet too small to overflow the search.
_NUMPY_TYPES = {
    "F64": "<f8",
    "I8": "i1",
    "I16": "<i2",
    "I32": "<i4",
    "I64": "<i8",
    "BOOL": "u1",
    "U8": "u1",
    "U16": "<u2",
    "U32": "<u4",
    "U64": "<u8",
}


class BadValuesError(GGToolsError):
    """Values that cannot be stored. The message continues a sentence that names the tensor."""

    def naming(self, tensor: str) -> GGToolsError:
        return GGToolsError(f"tensor {tensor} {self}")


@contextmanager
def naming(tensor: str) -> Iterator[None]:
    """Complete the message of any BadValuesError."""
    try:
        yield
    except BadValuesError as error:
        raise error.naming(tensor) from None


@functools.cache
def kernel(module: str, builder: str, *arguments: str) -> Callable[..., int]:
    from ggtools.quant import jit  # Commands that only read headers never load LLVM.

    return jit.kernel(module, builder, *arguments)


def address_of(array: np.ndarray) -> int:
    """Several times faster than `array.ctypes.data`, and each task needs a few under the GIL."""
    if array.flags.carray and array.size:
        return ctypes.addressof(ctypes.c_char.from_buffer(array.data))
    return array.ctypes.data


def aligned_rows(rows: int, width: int) -> Rows:
    """Starts on a cache line: vector stores that straddle two are much slower."""
    raw = np.empty(rows * width + 64, np.uint8)
    return raw[-address_of(raw) % 64 :][: rows * width].reshape(rows, width)


def _as_float(bits: int) -> float:
    return float(struct.unpack("<f", struct.pack("<I", bits))[0])


def _cast(rows: Rows, source: DType, target: DType) -> tuple[Rows, float]:
    """Convert between float types; also return the largest magnitude, or NaN."""
    count = rows.size // source.size
    if spare := -count % LANES:
        padded = np.append(rows, np.zeros(spare * source.size, np.uint8))
        out, peak = _cast(padded[None], source, target)
        return out[0, : count * target.size].reshape(len(rows), -1), peak
    width = rows.shape[1] // source.size * target.size
    out = rows if source == target else aligned_rows(len(rows), width)
    address = 0 if out is rows else address_of(out)
    cast = kernel("floats", "build_cast")
    peak = cast(address_of(rows), FLOATS.index(source), count, address, FLOATS.index(target))
    return out, _as_float(peak)


def largest_magnitude(rows: Rows, dtype: DType) -> float:
    """Of rows in one of FLOATS. It is NaN if any value is."""
    return _cast(np.ascontiguousarray(rows), dtype, dtype)[1]


def decode(rows: Rows, dtype: DType, grid: Floats | None = None) -> Floats:
    """The values of rows stored as `dtype`. A type with a layout can fill a `rounding` grid too."""
    rows = np.ascontiguousarray(rows)
    if dtype == F32:
        return rows.view(np.float32)
    if dtype in FLOATS:
        return _cast(rows, dtype, F32)[0].view(np.float32)
    if dtype in READABLE_LAYOUTS:
        blocks = rows.shape[1] // dtype.size
        out = aligned_rows(len(rows), 4 * blocks * dtype.block).view(np.float32)
        run = kernel("decode", "build_decode", dtype.name)
        grid_address = 0 if grid is None else address_of(grid)
        run(address_of(rows), len(rows), blocks, address_of(out), grid_address)
        return out
    if dtype in (MXFP4, NVFP4):
        blocks = rows.shape[1] // dtype.size
        out = aligned_rows(len(rows), 4 * blocks * dtype.block).view(np.float32)
        run = kernel("fp4", f"build_decode_{dtype.name.lower()}")
        run(address_of(rows), len(rows) * blocks, address_of(out))
        return out
    if dtype.name in _NUMPY_TYPES:
        with np.errstate(over="ignore"):
            return rows.view(_NUMPY_TYPES[dtype.name]).astype(np.float32)
    if dtype.name in fp8.TYPES:
        return fp8.values_of(dtype.name).take(rows)
    return _decode_with_gguf(rows, dtype)


def _decode_with_gguf(rows: Rows, dtype: DType) -> Floats:
    import gguf

    try:
        values = gguf.quants.dequantize(rows, gguf.GGMLQuantizationType[dtype.name])
    except (KeyError, NotImplementedError):
        raise GGToolsError(f"values of type {dtype} cannot be decoded") from None
    return np.asarray(values, np.float32)


@functools.cache
def _uniform(columns: int) -> Floats:
    return np.ones(columns, np.float32)


@dataclass(frozen=True, eq=False)
class Guidance:
    """What the search is told about the columns."""

    importance: Floats
    """The weight of an error in each column."""
    thorough: bool = True
    """Whether to try more grids, which pays where importance is very uneven."""
    feedback: Floats | None = None
    """For rows of one block. Its first row is the order in which to round the columns; row
    k + 1 holds the share of each earlier step's error that is added before step k."""

    @functools.cached_property
    def weights(self) -> Floats:
        """The importance, at most 1 and above 0, so that no sum degenerates."""
        return np.maximum(self.importance / (self.importance.max() or 1), 1e-9, dtype=np.float32)


def _quantize(
    rows: Rows, source: DType, target: DType, guidance: Guidance | None
) -> tuple[Rows, float]:
    columns = rows.shape[1] // source.size
    weights = _uniform(columns) if guidance is None else guidance.weights
    feedback = guidance.feedback if guidance else None
    fits = feedback is None or (
        feedback.shape == (target.block + 1, columns) == (columns + 1, columns)
    )
    if columns % target.block or weights.shape != (columns,) or not fits:
        raise ValueError(f"rows of {columns} do not fit {target} or their guidance")
    out = np.empty((len(rows), target.nbytes(columns)), np.uint8)
    if target == MXFP4:
        run = kernel("mxfp4", "build_encode")
    else:
        rounding = "nearest" if feedback is None else "feedback"
        run = kernel("encode", "build_encode", target.name, rounding)
    bits = run(
        address_of(rows),
        FLOATS.index(source),
        len(rows),
        columns // target.block,
        address_of(weights),
        bool(guidance and guidance.thorough),
        0 if feedback is None else address_of(feedback),
        address_of(out),
    )
    return out, _as_float(bits)


def encode(rows: Rows, source: DType, target: DType, guidance: Guidance | None = None) -> Rows:
    """Store rows as `target`, refusing NaN, infinity and values that `target` cannot hold."""
    rows = np.ascontiguousarray(rows)
    if source not in FLOATS:
        rows = decode(rows, source).view(np.uint8)
        source = F32
    if target in FLOATS:
        out, peak = _cast(rows, source, target)
        fits = peak < ROUNDS_TO_INFINITY.get(target, np.inf)
    else:
        out, peak = _quantize(rows, source, target, guidance)
        fits = peak < _LARGEST_QUANTIZABLE
    if fits:
        return out
    _, peak = _cast(rows, source, source)
    if not np.isfinite(peak):
        raise BadValuesError(f"holds {'NaN' if np.isnan(peak) else 'Inf'} values")
    wider = F32 if target == BF16 else BF16
    raise BadValuesError(f"holds the value {peak:.6g}, too large for {target}; {wider} can hold it")


def transpose(matrix: np.ndarray, out: np.ndarray, parity: int | None = None) -> None:
    """Into contiguous rows. NumPy's own way is several times slower at strides of a power of two.

    With a `parity`, only of the even columns (0) or of the odd ones (1).
    """
    (height, width), (stride, size) = matrix.shape, matrix.strides
    step = 1 if parity is None else 2
    is_large = height >= LANES and width * size >= 4 * LANES
    if size != matrix.itemsize or size == 1 or size * step > 4 or not is_large:
        out[:] = matrix[:, parity::step].T
        return
    half = -1 if parity is None else parity
    target = out.ctypes.data, out.strides[0] // size
    run = kernel("floats", "build_transpose")
    run(matrix.ctypes.data, stride, height, width // step, size * step, half, *target)


def is_float(dtype: DType) -> bool:
    return dtype in FLOATS or dtype == F64


def uses_importance(dtype: DType) -> bool:
    """Q8_0 has no search: its scale is always that of the largest value."""
    return dtype.quantized and dtype.name != "Q8_0"
