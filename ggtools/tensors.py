"""Lazy tensors: descriptions of where rows come from, read a range at a time.

A tensor is a stack of rows (its last axis; a vector is one row). Every rearrangement that
a conversion needs is a view that answers "which source rows make these rows?", so nothing
is held in memory and any part can be computed by any worker.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from ggtools.dtypes import F32, DType
from ggtools.files import File
from ggtools.quant.codec import Floats, Rows, decode
from ggtools.quant.layouts import LANES
from ggtools.transposing import Columns

Shape: TypeAlias = tuple[int, ...]

CHUNK_WEIGHTS = 1 << 19
"""Weights in one piece of work: about a core's cache, yet enough to hide Python's overhead."""
_LONG_RUN = 16
"""From so many rows on, a read of their own costs less than reading what lies between."""


class Tensor(ABC):
    """`shape` is in NumPy order. `dtype` is what `read` returns; `origin` is what was stored."""

    grain = 1
    """Ranges that start and end on multiples of this many rows waste no reading."""

    def __init__(self, shape: Shape, dtype: DType, origin: DType | None = None) -> None:
        self.shape = shape
        self.dtype = dtype
        self.origin = origin or dtype
        self.rows = math.prod(shape[:-1])
        self.columns = shape[-1] if shape else 1
        self.count = self.rows * self.columns

    @property
    def nbytes(self) -> int:
        return self.dtype.nbytes(self.count)

    @abstractmethod
    def read(self, start: int, stop: int) -> Rows:
        """The bytes of rows `start` to `stop`."""

    def values(self, start: int = 0, stop: int | None = None) -> Floats:
        """Rows as a 2-D array of float32."""
        return decode(self.read(start, self.rows if stop is None else stop), self.dtype)

    def array(self) -> Floats:
        return self.values().reshape(self.shape)

    def chunks(self, weights: int = CHUNK_WEIGHTS) -> Iterator[tuple[int, int]]:
        """Row ranges of about `weights` weights that cover the tensor."""
        unit = math.lcm(self.grain, LANES) if self.grain < 512 else self.grain
        step = max(weights // max(self.columns, 1) // unit, 1) * unit
        for start in range(0, self.rows if self.count else 0, step):
            yield start, min(start + step, self.rows)

    def rows_in(self, whole: "Tensor") -> np.ndarray:
        """For a view of some rows of `whole`: which they are."""
        if self is not whole:
            raise ValueError("not a view of those rows")
        return np.arange(self.rows)

    def window(self, first: int, shape: Shape) -> "Tensor":
        """Consecutive rows from row `first` on, under a new shape."""
        return Window(self, first, shape)

    def part(self, start: int, stop: int) -> "Tensor":
        """A range of a matrix's rows, or of a vector's items."""
        if len(self.shape) == 1:
            return select_rows(self, self.columns, range(start, stop))
        return self.window(start, (stop - start, self.columns))

    def item(self, index: int) -> "Tensor":
        """The tensor at `index` along the first axis."""
        return self.window(index * self.rows // self.shape[0], self.shape[1:])


class Stored(Tensor):
    def __init__(self, file: File, offset: int, shape: Shape, dtype: DType) -> None:
        super().__init__(shape, dtype)
        self.file = file
        self.offset = offset

    def read(self, start: int, stop: int) -> Rows:
        width = self.dtype.nbytes(self.columns)
        data = self.file.read(self.offset + start * width, (stop - start) * width)
        return data.reshape(stop - start, width)


class InMemory(Tensor):
    def __init__(self, data: Rows, shape: Shape, dtype: DType) -> None:
        super().__init__(shape, dtype)
        self.data = data

    @classmethod
    def of(cls, values: object) -> "InMemory":
        array = np.ascontiguousarray(values, np.float32)
        return cls(array.reshape(-1, array.shape[-1]).view(np.uint8), array.shape, F32)

    def read(self, start: int, stop: int) -> Rows:
        return self.data[start:stop]


class Placeholder(Tensor):
    """A shape and a type without data, for planning from a configuration alone."""

    def read(self, start: int, stop: int) -> Rows:
        raise TypeError("a placeholder has no data")


class Zeros(Tensor):
    def __init__(self, shape: Shape) -> None:
        super().__init__(shape, F32)

    def read(self, start: int, stop: int) -> Rows:
        return np.zeros((stop - start, self.columns), np.float32).view(np.uint8)


class Window(Tensor):
    def __init__(self, base: Tensor, first: int, shape: Shape) -> None:
        super().__init__(shape, base.dtype, base.origin)
        self.base = base
        self.first = first
        self.grain = base.grain

    def read(self, start: int, stop: int) -> Rows:
        return self.base.read(self.first + start, self.first + stop)

    def rows_in(self, whole: Tensor) -> np.ndarray:
        if self is whole:
            return super().rows_in(whole)
        return self.base.rows_in(whole)[self.first : self.first + self.rows]


class Stacked(Tensor):
    """The rows of equally tall parts, one after another."""

    def __init__(self, parts: Sequence[Tensor], shape: Shape) -> None:
        dtypes = {part.dtype for part in parts}
        origins = {part.origin for part in parts}
        super().__init__(
            shape, *(each.pop() if len(each) == 1 else F32 for each in (dtypes, origins))
        )
        self.parts = parts
        self.height = parts[0].rows
        self.grain = parts[0].grain

    def window(self, first: int, shape: Shape) -> Tensor:
        index, offset = divmod(first, self.height)
        part = self.parts[index]
        if offset + math.prod(shape[:-1]) <= self.height and part.dtype == self.dtype:
            return part.window(offset, shape)
        return super().window(first, shape)

    def read(self, start: int, stop: int) -> Rows:
        pieces = []
        for index in range(start // self.height, -(-stop // self.height)):
            part = self.parts[index]
            top = index * self.height
            rows = max(start - top, 0), min(stop - top, self.height)
            same = part.dtype == self.dtype
            pieces.append(part.read(*rows) if same else part.values(*rows).view(np.uint8))
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


class RowSelection(Tensor):
    def __init__(self, base: Tensor, period: int, order: Sequence[int], shape: Shape) -> None:
        super().__init__(shape, base.dtype, base.origin)
        self.base = base
        self.period = period
        self.order = np.asarray(order)
        self.grain = math.lcm(len(order), base.grain) if len(order) < 512 else base.grain

    def _base_rows(self, start: int, stop: int) -> np.ndarray:
        turn, place = np.divmod(np.arange(start, stop), len(self.order))
        return np.asarray(turn * self.period + self.order[place])

    def rows_in(self, whole: Tensor) -> np.ndarray:
        if self is whole:
            return super().rows_in(whole)
        return np.asarray(self.base.rows_in(whole)[self._base_rows(0, self.rows)])

    def read(self, start: int, stop: int) -> Rows:
        if isinstance(self.base, Transposed) and (self.period, len(self.order)) == (2, 1):
            return self.base.read(2 * start, 2 * stop, parity=int(self.order[0]))
        wanted = self._base_rows(start, stop)
        first = int(wanted.min())
        end = int(wanted.max()) + 1
        jumps = np.flatnonzero(np.diff(wanted) != 1) + 1
        if not len(jumps):
            return self.base.read(first, end)
        if end - first > len(wanted) and len(jumps) * _LONG_RUN < len(wanted):
            runs = np.split(wanted, jumps)
            return np.concatenate([self.base.read(int(r[0]), int(r[-1]) + 1) for r in runs])
        rows: Rows = self.base.read(first, end)[wanted - first]
        return rows


def select_rows(base: Tensor, period: int, order: Sequence[int], axis: int = -2) -> Tensor:
    """From every `period` rows, take those at `order`. With axis -1, or in a vector, items."""
    axis = max(axis, -len(base.shape))
    sizes = list(base.shape)
    sizes[axis] = sizes[axis] // period * len(order)
    if axis == -2:
        return RowSelection(base, period, order, tuple(sizes))
    return ColumnSelection(base, np.add.outer(np.arange(0, base.columns, period), order).ravel())


class Reunited(Tensor):
    """Undoes `select_rows`, given parts that between them hold each of every `period` rows."""

    def __init__(
        self, parts: Sequence[tuple[Tensor, Sequence[int] | np.ndarray]], shape: Shape
    ) -> None:
        dtypes = {part.dtype for part, _ in parts}
        super().__init__(shape, dtypes.pop() if len(dtypes) == 1 else F32, parts[0][0].origin)
        self.parts = [(part, np.asarray(order)) for part, order in parts]
        self.period = sum(len(order) for _, order in parts)

    def read(self, start: int, stop: int) -> Rows:
        out = np.empty((stop - start, self.dtype.nbytes(self.columns)), np.uint8)
        turns, places = np.divmod(np.arange(start, stop), self.period)
        for part, order in self.parts:
            own_places = np.full(self.period, -1)
            own_places[order] = np.arange(len(order))
            if (here := own_places[places] >= 0).any():
                rows = (turns * len(order) + own_places[places])[here]
                first = int(rows.min())
                read = part.read if part.dtype == self.dtype else part.values
                data = read(first, int(rows.max()) + 1).view(np.uint8)
                if here.all() and (np.diff(rows) == 1).all():
                    return data
                out[here] = data[rows - first]
        return out


class Mapped(Tensor):
    """A function of each row's values, in F32. It must be picklable, to reach remote workers."""

    def __init__(
        self, base: Tensor, function: Callable[[Floats], Floats], shape: Shape | None = None
    ) -> None:
        super().__init__(shape or base.shape, F32, base.origin)
        self.base = base
        self.function = function
        self.grain = base.grain

    def read(self, start: int, stop: int) -> Rows:
        with np.errstate(all="ignore"):  # Non-finite results are refused when they are stored.
            values = self.function(self.base.values(start, stop))
        return np.ascontiguousarray(values, np.float32).view(np.uint8)


class ColumnSelection(Mapped):
    def __init__(self, base: Tensor, items: np.ndarray) -> None:
        # Indexing would give column-major order.
        take = partial(np.take, indices=items, axis=1)
        super().__init__(base, take, (*base.shape[:-1], len(items)))
        self.items = items


def widened(base: Tensor) -> Tensor:
    """The same values, read as F32."""
    return Mapped(base, np.asarray)


class Scaled(Tensor):
    """Each row times a factor. The factors repeat, so one serves for all."""

    def __init__(self, base: Tensor, factors: np.ndarray) -> None:
        super().__init__(base.shape, F32, base.origin)
        self.base = base
        self.factors = factors
        self.grain = base.grain

    def read(self, start: int, stop: int) -> Rows:
        factors = self.factors[np.arange(start, stop) % len(self.factors), None]
        values = self.base.values(start, stop)
        is_fresh = self.base.dtype != F32  # Else they may be another tensor's own memory.
        with np.errstate(all="ignore"):  # Non-finite results are refused when they are stored.
            out: Floats = np.multiply(values, factors, out=values if is_fresh else None)
        return out.view(np.uint8)


def scaled(base: Tensor, factors: float | np.ndarray) -> Tensor:
    each = np.array(factors, np.float32, ndmin=1)
    return base if (each == 1).all() else Scaled(base, each)


class Transposed(Tensor):
    """The last two axes swapped."""

    def __init__(self, base: Tensor) -> None:
        *outer, height, width = base.shape
        dtype = F32 if base.dtype.quantized else base.dtype
        super().__init__((*outer, width, height), dtype, base.origin)
        self.base = base

    def read(self, start: int, stop: int, parity: int | None = None) -> Rows:
        """With a `parity`, only the even or the odd rows of a range of whole pairs."""
        height = self.shape[-2]
        step = 1 if parity is None else 2
        pieces = []
        for index in range(start // height, -(-stop // height)):
            top = index * height
            wanted = slice(max(start - top, 0) // step, (stop - top) // step)
            pieces.append(Columns(self.base, index, parity).rows()[wanted])
        return (pieces[0] if len(pieces) == 1 else np.concatenate(pieces)).view(np.uint8)


def transposed(base: Tensor) -> Tensor:
    return base.base if isinstance(base, Transposed) else Transposed(base)


class Interleaved(Tensor):
    """The columns of two tensors in turn."""

    def __init__(self, even: Tensor, odd: Tensor) -> None:
        super().__init__((*even.shape[:-1], 2 * even.columns), F32, even.origin)
        self.pair = (even, odd)
        self.grain = even.grain

    def read(self, start: int, stop: int) -> Rows:
        both = np.stack([tensor.values(start, stop) for tensor in self.pair], axis=-1)
        return both.reshape(stop - start, -1).view(np.uint8)


class Reshaped(Tensor):
    """A small tensor's values under any shape."""

    def __init__(self, base: Tensor, shape: Shape) -> None:
        super().__init__(shape, F32, base.origin)
        self.base, self.grain = base, self.rows

    def read(self, start: int, stop: int) -> Rows:
        return self.base.values().reshape(self.rows, self.columns)[start:stop].view(np.uint8)


class _Offset:
    def __init__(self, amount: float) -> None:
        self.amount = np.float32(amount)

    def __call__(self, values: Floats) -> Floats:
        return values + self.amount


def shifted(base: Tensor, amount: float) -> Tensor:
    return Mapped(base, _Offset(amount))
