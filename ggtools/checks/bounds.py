"""How much error a type explains, for tensors that the nearest-level rule does not vouch for."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ggtools.dtypes import DType
from ggtools.quant.codec import Floats

FLOOR = 6e-5
"""An absolute RMS error that is always allowed: float16 scales underflow on tiny weights."""
_SEGMENT_LENGTHS = (256, 192, 128, 320)


@dataclass(frozen=True)
class Bounds:
    """RMS errors as shares of the RMS weight. A wrong row has 1.4, and a blank one 1."""

    tensor: float
    segment: float
    gain: float
    """Of the error in overall scale."""
    spill: float = 0.0
    """Allowed in any segment, as a share of nearby rows: feedback moves error into small rows."""
    floor: float = 0.0


def bounds(dtype: DType, rows_interact: bool = False) -> Bounds:
    """`rows_interact`: feedback lets the rows of an attention head make up for one another."""
    if not dtype.quantized:
        if dtype.size == 1:
            return Bounds(tensor=2.0**-4, segment=2.0**-4, gain=2.0**-4, floor=2.0**-10)
        return Bounds(tensor=2.0**-7, segment=2.0**-7, gain=2.0**-8, floor=2.0**-24)
    usual = 2.4 / 2**dtype.bits  # What honest quantizers give.
    # With an importance matrix, a block whose columns matter little may be far worse.
    # Only Q8_0 never uses one.
    segment = 0.1 if usual < 0.01 else 0.7 if usual < 0.2 else 0.92
    return Bounds(
        tensor=min(2 * usual, 0.85),
        segment=segment,
        gain=0.15 * min(usual, 0.5) + min(usual / 2, 0.004),  # Weights on a grid round alike.
        spill=3 * usual if rows_interact else min(3 * usual, 0.6),
        floor=FLOOR,
    )


def rows_beyond(source: Floats, file: Floats, allowed: Bounds) -> NDArray[np.bool_]:
    """In segments, so that one wrong block stands out even in a long row."""
    columns = source.shape[1]
    length = next((n for n in _SEGMENT_LENGTHS if columns % n == 0), columns)
    segments = source.reshape(len(source), -1, length)
    errors = (file - source).reshape(segments.shape)
    energy = np.vecdot(segments, segments)
    limit = allowed.segment**2 * np.maximum(energy, energy.mean(axis=1, keepdims=True))
    # Error that spills into a row never leaves it blank.
    spill = np.where(file.any(axis=1, keepdims=True), allowed.spill**2 * energy.mean(), 0)
    limit = np.maximum(limit, spill) + length * allowed.floor**2
    return np.asarray(~(np.vecdot(errors, errors) <= limit).all(axis=1))
