"""The one multiplication: inputs by a weight's stored rows, with no float32 copy of them."""

import functools

import numpy as np

from ggtools.dtypes import F32, FLOATS, DType
from ggtools.quant.codec import Floats, Rows, address_of, aligned_rows, decode, kernel
from ggtools.quant.layouts import LANES, READABLE_LAYOUTS

_COLUMN_UNIT = 32
_TOKENS_AT_ONCE = 256
"""Their inputs to a panel, and their sums, stay in the L2 cache."""


@functools.cache
def _register_block() -> tuple[int, int]:
    """Tiles of rows, and tokens. Only AVX-512 has 32 registers that each hold a vector."""
    from ggtools.quant import jit

    return (2, 8) if jit.has_feature("avx512f") else (1, 4)


class Inputs:
    """A matrix with a row for each token, laid out once for all the rows that it will meet."""

    def __init__(self, x: Floats) -> None:
        self.tokens, self.columns = x.shape
        together = _register_block()[1]
        spare = -self.tokens % together, -self.columns % _COLUMN_UNIT
        if any(spare):
            padded = np.zeros((self.tokens + spare[0], self.columns + spare[1]), np.float32)
            padded[: self.tokens, : self.columns] = x
            x = padded
        groups = x.reshape(len(x) // together, together, x.shape[1]).swapaxes(1, 2)
        self._groups = np.ascontiguousarray(groups, np.float32)

    def __reduce__(self) -> tuple[type, tuple[Floats]]:
        """Another host may need another layout."""
        x = self._groups.swapaxes(1, 2).reshape(-1, self._groups.shape[1])
        return Inputs, (x[: self.tokens, : self.columns],)

    def times(self, rows: Rows, dtype: DType, out: Floats | None = None) -> Floats:
        """x @ rows.T"""
        if dtype not in FLOATS and dtype not in READABLE_LAYOUTS:
            rows = decode(rows, dtype).view(np.uint8)
            dtype = F32
        groups, columns, together = self._groups.shape
        if rows.shape[1] != dtype.nbytes(self.columns):
            raise ValueError(f"rows of {dtype} do not fit inputs of {self.columns}")
        if columns > self.columns:
            rows = np.pad(rows, ((0, 0), (0, dtype.nbytes(columns - self.columns))))
        rows = np.ascontiguousarray(rows)
        out = np.empty((self.tokens, len(rows)), np.float32) if out is None else out

        tiles = _register_block()[0]
        # An odd number of vectors keeps the tokens' sums out of one another's cache sets.
        width = 4 * LANES * (-(-len(rows) // (tiles * LANES)) * tiles + 1)
        step = _TOKENS_AT_ONCE // together
        sums = aligned_rows(min(groups, step) * together, width).view(np.float32)
        run = kernel("multiply", "build_multiply", dtype.name, str(tiles), str(together))
        for first in range(0, groups, step):
            x = self._groups[first : first + step]
            run(
                address_of(rows), len(rows), columns, address_of(x), len(x), address_of(sums), width
            )
            part = out[first * together : (first + step) * together]
            part[:] = sums[: len(part), : len(rows)]
        return out
