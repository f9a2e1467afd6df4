"""Reads a matrix by its columns. Any column takes all the rows, so recent matrices are kept."""

import threading
from typing import TYPE_CHECKING, ClassVar, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from ggtools.dtypes import F32
from ggtools.quant.codec import aligned_rows, transpose

if TYPE_CHECKING:
    from ggtools.tensors import Tensor

_BAND_WEIGHTS = 1 << 20
"""A band of rows is still in the CPU's cache when it is transposed."""


class Columns(NamedTuple):
    """Those of a tensor's `matrix`-th matrix. With a `parity`, only the even or the odd ones."""

    tensor: "Tensor"
    matrix: int = 0
    parity: int | None = None

    def rows(self) -> np.ndarray:
        """A row of unsigned integers for each. A quantized matrix gives the bits of float32."""
        return _RECENT.rows(self)


class _Transpose:
    """The threads that need it share the work, by bands of the matrix's rows."""

    def __init__(self, columns: Columns) -> None:
        tensor, index, self._parity = columns
        height = tensor.shape[-2]
        self._matrix = tensor.window(index * height, (height, tensor.columns))
        size = F32.size if tensor.dtype.quantized else tensor.dtype.size
        count = tensor.columns if self._parity is None else tensor.columns // 2
        self._rows = aligned_rows(count, size * height).view(f"u{size}")
        self.nbytes = self._rows.nbytes
        self._missing = {band: threading.Lock() for band in self._matrix.chunks(_BAND_WEIGHTS)}

    def _fill(self, band: tuple[int, int]) -> None:
        if band in self._missing:
            read = self._matrix.values if self._matrix.dtype.quantized else self._matrix.read
            items = read(*band).view(self._rows.dtype)
            transpose(items, self._rows[:, slice(*band)], self._parity)
            del self._missing[band]

    def rows(self) -> np.ndarray:
        for waits in (False, True):  # First the bands that no other thread has taken.
            for band, lock in self._missing.copy().items():
                if lock.acquire(blocking=waits):
                    try:
                        self._fill(band)
                    finally:
                        lock.release()
        shared = self._rows.view()
        shared.flags.writeable = False
        return shared


class _Recent(threading.local):
    """Each thread keeps its latest matrices, and shares any that another thread is keeping.

    With one list for all, the threads at the head of the work would evict what the others need.
    """

    MOST_BYTES = 16 << 20
    _shared: ClassVar[WeakValueDictionary[Columns, _Transpose]] = WeakValueDictionary()
    _lock = threading.Lock()

    def __init__(self) -> None:
        self.kept: list[_Transpose] = []

    def rows(self, columns: Columns) -> np.ndarray:
        with self._lock:
            if (found := self._shared.get(columns)) is None:
                found = self._shared[columns] = _Transpose(columns)
        self.kept = [each for each in self.kept if each is not found]
        # The two newest stay whatever their size: a weight may have three such parts.
        while len(self.kept) > 2 and sum(each.nbytes for each in self.kept) > self.MOST_BYTES:
            del self.kept[0]
        self.kept.append(found)
        return found.rows()


_RECENT = _Recent()


def release_matrices() -> None:
    """Free what this thread keeps."""
    _RECENT.kept.clear()
