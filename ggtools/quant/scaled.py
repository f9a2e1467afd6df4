"""Rows of small codes with a scale, and perhaps a zero, for each group of columns."""

import numpy as np

from ggtools.quant.codec import Floats, Rows, aligned_rows, kernel
from ggtools.quant.layouts import LANES

CODE_BITS = {
    **{f"U{bits}": bits for bits in range(1, 9)},
    **dict.fromkeys(("I8", "F8_E4M3", "F8_E5M2"), 8),
    **dict.fromkeys(("E2M1", "TABLE4"), 4),
}
"""Codes fill a row from its lowest bit on, and may straddle bytes.

The exception is TABLE4: indices into a table, high nibble first.
"""


def decode_scaled(
    codes: Rows,
    kind: str,
    columns: int,
    scales: Floats,
    groups: int | np.ndarray,
    zeros: np.ndarray | float = 0,
    table: Floats | None = None,
    biases: Floats | None = None,
) -> Floats:
    """(value - zero) * scale or, with `biases`, value * scale + bias.

    `groups` is the size of a group, or each column's group.
    """
    padded = columns + -columns % LANES
    if (lacking := padded * CODE_BITS[kind] // 8 - codes.shape[1]) > 0:
        codes = np.pad(codes, ((0, 0), (0, lacking)))
    run = groups if isinstance(groups, int) and groups % LANES == 0 else 0
    if run:
        listed = np.array([(padded - 1) // run], np.int32)
    else:
        each = np.arange(columns) // groups if isinstance(groups, int) else groups
        listed = np.pad(each, (0, padded - columns)).astype(np.int32)
    if len(scales) != len(codes) or not 0 <= listed.min() <= listed.max() < scales.shape[1]:
        raise ValueError("the scales do not cover the codes")
    codes = np.ascontiguousarray(codes)
    numbers = [
        np.ascontiguousarray(each, np.float32)
        for each in (
            np.zeros(16) if table is None else table,
            np.broadcast_to(zeros if biases is None else biases, scales.shape),
            scales,
        )
    ]
    out = aligned_rows(len(codes), 4 * padded).view(np.float32)
    kernel("scaled", "build_scaled", kind)(
        codes.ctypes.data,
        codes.shape[1],
        len(codes),
        padded,
        *(each.ctypes.data for each in numbers),
        scales.shape[1],
        listed.ctypes.data,
        run,
        biases is not None,
        out.ctypes.data,
    )
    return out[:, :columns]
