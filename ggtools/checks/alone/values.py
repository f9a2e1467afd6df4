"""Looks through every weight for NaN and Inf, and for tensors that were never written."""

import threading
from collections.abc import Iterator

import numpy as np

from ggtools.checks.alone.report import Examination
from ggtools.dtypes import DType
from ggtools.errors import GGToolsError, listing
from ggtools.formats.checkpoint import Checkpoint
from ggtools.parallel import Progress, for_each
from ggtools.quant.codec import Rows, decode
from ggtools.quant.layouts import READABLE_LAYOUTS

_PIECE_WEIGHTS = 1 << 21
_HALF_EXPONENTS = {"F16": 0x7C00, "BF16": 0x7F80}
"""With all these bits set, a value is NaN or Inf."""
_NOT_WEIGHTS = (".input_min", ".input_max", ".output_min", ".output_max", ".stats")
"""The ends of a projector's ranges may be infinite, and llama-imatrix's statistics undefined."""


def _scale_positions(dtype: DType) -> list[int]:
    """Which 16-bit words of a block are its float16 scales, if it stores them whole."""
    layout = READABLE_LAYOUTS.get(dtype)
    scales = [plane for plane in layout.planes if plane.field in ("d", "dmin")] if layout else []
    whole = all(plane.width == 16 for plane in scales)
    return [plane.position(0) // 16 for plane in scales] if whole else []


def _are_finite(halves: np.ndarray, exponent: int) -> bool:
    return bool((halves & exponent).max() != exponent)


def is_finite(rows: Rows, dtype: DType) -> bool:
    """The rest of a quantized block is integers, so only its scales need be read."""
    if dtype.name in _HALF_EXPONENTS:
        return _are_finite(rows.view("<u2"), _HALF_EXPONENTS[dtype.name])
    if positions := _scale_positions(dtype):
        blocks = rows.view("<u2").reshape(-1, dtype.size // 2)
        return all(_are_finite(blocks[:, each], _HALF_EXPONENTS["F16"]) for each in positions)
    return bool(np.isfinite(decode(rows, dtype)).all())


class _Scan:
    def __init__(self, file: Checkpoint, progress: Progress | None) -> None:
        self.tensors = file.tensors
        self.progress = progress
        self.spoilt: set[str] = set()
        self.written: set[str] = set()
        self.unreadable: set[str] = set()
        self._total = sum(tensor.nbytes for tensor in file.tensors.values())
        self._done = 0
        self._lock = threading.Lock()

    def pieces(self) -> Iterator[tuple[str, tuple[int, int]]]:
        for name, tensor in self.tensors.items():
            yield from ((name, rows) for rows in tensor.chunks(_PIECE_WEIGHTS))

    def read(self, piece: tuple[str, tuple[int, int]]) -> None:
        name, span = piece
        tensor = self.tensors[name]
        rows = tensor.read(*span)
        if name not in self.written and (rows[0].any() or rows.any()):
            self.written.add(name)
        try:
            if not name.endswith(_NOT_WEIGHTS) and not is_finite(rows, tensor.dtype):
                self.spoilt.add(name)
        except GGToolsError:
            self.unreadable.add(tensor.dtype.name)
        if self.progress:
            with self._lock:
                self._done += rows.nbytes
                self.progress("reading weights", self._done, self._total)


def _report_blanks(file: Checkpoint, written: set[str], exam: Examination) -> None:
    """A model may have a blank matrix, as in a layer that was added and is yet to be trained."""
    matrices = [name for name, tensor in file.tensors.items() if tensor.rows > 1]
    if not (blank := [name for name in matrices if name not in written]):
        return
    message = f"nothing but zeros is in {listing(blank, 3)}"
    if len(blank) > 1 and blank[-2:] == matrices[-2:]:
        stopped = "up to the file's end, as after a stopped download. Fetch or convert it again"
        exam.fault(f"{message}, {stopped}", exam.mend.convert(file))
    else:
        exam.notes.append(message)


def check_values(
    file: Checkpoint, exam: Examination, threads: int, progress: Progress | None
) -> bool:
    """Whether all that could be read are finite."""
    scan = _Scan(file, progress)
    for_each(scan.read, scan.pieces(), threads)
    if scan.unreadable:
        exam.unchecked.append(f"the values of type {listing(sorted(scan.unreadable))}")
    if spoilt := [name for name in file.tensors if name in scan.spoilt]:
        exam.fault(f"NaN or Inf is in {listing(spoilt, 3)}", exam.mend.convert(file))
    else:
        exam.passed.append("finite weights")
    if file.get("general.type", "model") == "model":
        _report_blanks(file, scan.written, exam)
    return not spoilt
