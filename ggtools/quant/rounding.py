"""Tests whether stored rows are a rounding of given values.

Whatever scales an encoder picks, it then takes the level nearest to each value. Values that moved
by far less than a quantization step still cross many midpoints, which no error bound can see.
"""

from dataclasses import dataclass, fields

import numpy as np

from ggtools.dtypes import DTYPES, DType
from ggtools.quant.codec import Floats, Rows, decode, kernel
from ggtools.quant.layouts import LANES, READABLE_LAYOUTS, Layout

_HALF_EPSILON = 2.0**-11
_HALF_SUBNORMAL = 2.0**-25


@dataclass(frozen=True)
class Levels:
    """A value of the type is scale * level + offset. Without `values`, it is a float."""

    values: tuple[int, ...] = ()
    relative_error: float = 0.0
    """Of a float; or of a scale, where encoders round it only after they have chosen levels."""
    absolute_error: float = 0.0
    """The same, for subnormal numbers."""
    refitted_group: int = 0
    """The values that share a scale, where ggml refits it after choosing levels."""
    vanishing: float = 2.5e-4
    """A block of values under this may have a scale that underflows to zero."""


def _of_layout(layout: Layout) -> Levels:
    low, high = layout.q_range
    values = layout.table or tuple(range(low, high + 1))
    if layout.groups > 1 and not layout.table:
        return Levels(values)  # The K types choose levels last.
    # With an importance matrix, ggml-quants.c refits the first four. ggtools 0.1.0 missed the
    # midpoints of the other two by a little. Neither changes the order of values.
    refitted = layout.dtype.name in ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL", "IQ4_XS")
    largest_sub_scale = max(map(abs, layout.s_range))
    underflow = _HALF_SUBNORMAL * largest_sub_scale
    return Levels(values, _HALF_EPSILON, underflow, layout.group if refitted else 0)


_FP4 = (-12, -8, -6, -4, -3, -2, -1, 0, 1, 2, 3, 4, 6, 8, 12)
_SCALAR_LAYOUTS = [layout for layout in READABLE_LAYOUTS.values() if not layout.codebook]
LEVELS = {layout.dtype.name: _of_layout(layout) for layout in _SCALAR_LAYOUTS} | {
    "F32": Levels(),
    "BF16": Levels(),  # Every type is allowed a pass through it.
    "F16": Levels(relative_error=_HALF_EPSILON),
    "F8_E4M3": Levels(relative_error=2.0**-4, absolute_error=2.0**-10),
    "TQ1_0": Levels((-1, 0, 1), _HALF_EPSILON, _HALF_SUBNORMAL),
    "MXFP4": Levels(_FP4),
    "NVFP4": Levels(_FP4, vanishing=0.01),
}
"""By a type's name. The IQ1 to IQ3 types have codebooks instead."""


@dataclass(frozen=True)
class RowSums:
    """For each row, of the given values x and the errors e."""

    xx: Floats
    xe: Floats
    ee: Floats
    steps: Floats
    """The squared distance between levels, at each value. Even rounding gives ee = steps / 12."""
    misses: Floats
    """Values that are not the nearest level."""
    inversions: Floats
    """Pairs that share a scale and have changed places. Counted only for refitted types."""

    def scaled(self, factors: Floats) -> "RowSums":
        """As they would be with each row's values multiplied by its factor."""
        squares = np.square(factors)
        xx, xe, ee, steps = (each * squares for each in (self.xx, self.xe, self.ee, self.steps))
        return RowSums(xx, xe, ee, steps, self.misses, self.inversions)


def _scales_without_layout(rows: Rows, dtype: DType) -> Floats:
    blocks = rows.reshape(len(rows), -1, dtype.size)
    if dtype.name == "MXFP4":
        return np.asarray(np.ldexp(np.float32(1), blocks[..., 0].astype(np.int32) - 128))
    if dtype.name == "NVFP4":
        scales = decode(blocks[..., :4].reshape(len(rows), -1), DTYPES["F8_E4M3"])
        return scales / np.float32(2)
    return blocks[..., -2:].view(np.float16)[..., 0].astype(np.float32)


def _decode_with_grid(rows: Rows, dtype: DType, columns: int) -> tuple[Floats, Floats]:
    """A grid has a scale and an offset for each 16 values: (rows / 16, columns / 16, 2, 16)."""
    tiles = -(-len(rows) // LANES)
    has_grid = dtype.quantized and dtype.name in LEVELS
    grid = np.empty((tiles, columns // LANES, 2, LANES) if has_grid else 0, np.float32)
    if has_grid and dtype not in READABLE_LAYOUTS:
        scales = _scales_without_layout(rows, dtype)
        scales = scales.repeat(grid.shape[1] // scales.shape[1], axis=1)
        scales = np.resize(scales, (tiles, LANES, grid.shape[1]))
        grid[:, :, 0] = scales.swapaxes(1, 2)
        grid[:, :, 1] = 0
    return decode(rows, dtype, grid if has_grid else None), grid


def _whole_vectors(values: Floats) -> Floats:
    spare = -values.shape[1] % LANES
    return np.pad(values, ((0, 0), (0, spare))) if spare else np.ascontiguousarray(values)


def compare(given: Floats, rows: Rows, dtype: DType, doubt: float) -> tuple[Floats, RowSums]:
    """Decode `rows`, and compare them with `given`, which is known only to within `doubt`.

    A type without levels has no misses to count, so its count means nothing.
    """
    values, grid = _decode_with_grid(np.ascontiguousarray(rows), dtype, given.shape[1])
    first = _whole_vectors(given)
    second = _whole_vectors(values)
    sums = np.empty((len(given), len(fields(RowSums))), np.float32)
    run = kernel("compare", "build_compare", dtype.name if dtype.name in LEVELS else "F32")
    doubt_bits = int(np.float32(doubt + _HALF_SUBNORMAL).view(np.int32))
    addresses = (each.ctypes.data for each in (first, second, grid, sums))
    run(*addresses, *first.shape, doubt_bits)
    return values, RowSums(*sums.T)
