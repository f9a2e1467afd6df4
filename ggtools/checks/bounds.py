"""How much error a type explains, for tensors that the nearest-level rule does not vouch for."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ggtools.dtypes import DType
from ggtools.quant.codec import Floats

FLOOR = 6e-5
"""An absolute RMS error that is always allowed: float16 scales underflow on tiny weights."""
_FEEDBACK_ERROR = 0.04
"""What feedback may give in the finest types, where some inputs are far louder than the rest."""
_LOSS = 2.25
"""Of a segment's energy: the squared error if its one large value is halved and turned over."""
_SIGNS_BY_CHANCE = 0.25
"""Four standard deviations of the mean product of 256 unrelated signs."""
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
    rows_interact: bool = False
    """Feedback lets the rows of an attention head make up for the loudest of them."""
    weighted: bool = False
    """Whether encoders may give up a large value in a column that matters little."""
    floor: float = 0.0


def bounds(dtype: DType, rows_interact: bool = False) -> Bounds:
    if not dtype.quantized:
        if dtype.size == 1:
            return Bounds(tensor=2.0**-4, segment=2.0**-4, gain=2.0**-4, floor=2.0**-10)
        return Bounds(tensor=2.0**-7, segment=2.0**-7, gain=2.0**-8, floor=2.0**-24)
    usual = 2.4 / 2**dtype.bits  # What honest quantizers give.
    weighted = dtype.name != "Q8_0"
    return Bounds(
        tensor=min(max(2 * usual, _FEEDBACK_ERROR), 0.85),
        segment=(0.7 if usual < 0.2 else 0.92) if weighted else 0.1,
        gain=0.15 * min(usual, 0.5) + min(usual / 2, 0.004),  # Weights on a grid round alike.
        spill=max(3 * usual, 0.3) if rows_interact else min(3 * usual, 0.6),
        rows_interact=rows_interact,
        weighted=weighted,
        floor=FLOOR,
    )


def _gave_up_one_value(source: Floats, file: Floats) -> NDArray[np.bool_]:
    """For each segment. Such a loss leaves the other values, and so their signs, as they were."""
    small = np.square(file - source).sum(axis=-1) <= _LOSS * np.square(source).sum(axis=-1)
    return np.asarray(small & ((np.sign(source) * np.sign(file)).mean(axis=-1) > _SIGNS_BY_CHANCE))


def _spared_loud_inputs(
    source: Floats, file: Floats, inputs: Floats, allowed: Bounds
) -> NDArray[np.bool_]:
    """For each segment: whether its error is small, with each column weighted by its inputs."""
    importance = np.square(inputs).sum(axis=0).reshape(source.shape[1:])
    energy = np.vecdot(np.square(source), importance)
    energy = np.maximum(energy, np.median(energy, axis=0))
    of_row = (allowed.tensor / 4) ** 2 * energy.sum(axis=1, keepdims=True)
    limit = np.maximum(allowed.segment**2 * energy, of_row)
    return np.asarray(np.vecdot(np.square(file - source), importance) <= limit)


def rows_beyond(
    source: Floats, file: Floats, allowed: Bounds, inputs: Floats | None
) -> NDArray[np.bool_]:
    """In segments, so that one wrong block stands out even in a long row."""
    columns = source.shape[1]
    length = next((n for n in _SEGMENT_LENGTHS if columns % n == 0), columns)
    written = file.any(axis=1, keepdims=True)
    source, file = (each.reshape(len(each), -1, length) for each in (source, file))
    energy = np.vecdot(source, source)
    errors = file - source
    limit = allowed.segment**2 * np.maximum(energy, energy.mean(axis=1, keepdims=True))
    nearby = energy.max() if allowed.rows_interact else energy.mean()
    # Error that spills into a row never leaves it blank.
    limit = np.maximum(limit, np.where(written, allowed.spill**2 * nearby, 0))
    beyond = ~(np.vecdot(errors, errors) <= limit + length * allowed.floor**2)
    if allowed.weighted and beyond.any():
        beyond &= ~_gave_up_one_value(source, file)
        if inputs is not None:
            beyond &= ~_spared_loud_inputs(source, file, inputs, allowed)
    return np.asarray(beyond.any(axis=1))
