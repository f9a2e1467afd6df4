"""Finds the zeros that a stopped download leaves in a file of the right size, as rows are read.

Models hold zeros of their own: biases, norms that are stored less one, padded or pruned rows, and
layers that were added to do nothing. Those fill whole rows. A hole begins and ends anywhere.
"""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from ggtools.errors import GGToolsError
from ggtools.quant.codec import Rows
from ggtools.source.config import Config
from ggtools.tensors import Stored, Tensor

_OFTEN_ZERO = ("bias", "qzeros", "zero_point")
_LAYER_OUTPUTS = ("self_attn.o_proj", "mlp.down_proj")
_PROBE_BYTES = 8
_LEAST_TEAR = 16
"""Fewer zeros in a row than this may be chance, in a pruned matrix."""


def _used(rows: Rows) -> np.ndarray:
    return np.asarray(rows.any(axis=1))


def _is_torn(row: Rows, beyond: Rows, size: int) -> bool:
    """Whether `row` starts with a run of zeros in columns that the row `beyond` it uses."""
    used, used_beyond = (_used(each.reshape(-1, size)) for each in (row, beyond))
    run = int(used.argmax())
    return run >= _LEAST_TEAR and bool(used_beyond[:run].mean() > 0.75)


def _is_blank(tensor: Stored) -> bool:
    spans = (0, min(tensor.rows, 1)), *tensor.chunks()
    return not any(Stored.read(tensor, *rows).any() for rows in spans)


class Watched(Stored):
    """Refuses to give rows from a hole. `partner`'s being blank excuses this one's."""

    def __init__(
        self, name: str, tensor: Stored, may_be_blank: bool, partner: Stored | None = None
    ) -> None:
        super().__init__(tensor.file, tensor.offset, tensor.shape, tensor.dtype)
        self.name = name
        self.may_be_blank = may_be_blank
        self.partner = partner

    def read(self, start: int, stop: int) -> Rows:
        data = super().read(start, stop)
        if not data[:, :_PROBE_BYTES].view("<u8").all() and not _used(data).all():
            self._judge(data, start, stop)
        return data

    @cached_property
    def _is_missing(self) -> bool:
        if self.may_be_blank or not _is_blank(self):
            return False
        return self.partner is None or not _is_blank(self.partner)

    def _judge(self, data: Rows, start: int, stop: int) -> None:
        if self._is_missing:
            raise self._error("holds only zeros")
        first = max(start - 2, 0)
        before = super().read(first, start)
        after = super().read(stop, min(stop + 2, self.rows))
        rows = np.concatenate([before, data, after])
        used = _used(rows)
        size = self.dtype.size
        for i in np.flatnonzero(~used[:-2] & used[1:-1]) + 1:
            if _is_torn(rows[i], rows[i + 1], size):
                raise self._error(f"holds zeros up to the middle of row {first + i:,}")
        for i in np.flatnonzero(used[1:-1] & ~used[2:]) + 1:
            if _is_torn(rows[i, ::-1], rows[i - 1, ::-1], size):
                raise self._error(f"turns to zeros in the middle of row {first + i:,}")

    def _error(self, finding: str) -> GGToolsError:
        return GGToolsError(
            f"tensor {self.name} {finding}, as after a download or a copy that stopped early. "
            f"Fetch {self.file} again"
        )


def watched(name: str, tensor: Tensor, may_be_blank: bool, partner: Tensor | None = None) -> Tensor:
    if not isinstance(tensor, Stored) or tensor.dtype.nbytes(tensor.columns) < _PROBE_BYTES:
        return tensor
    return Watched(name, tensor, may_be_blank, partner if isinstance(partner, Stored) else None)


def _other_output(name: str) -> str:
    """mergekit and LLaMA Pro add layers that do nothing, by zeroing both of their outputs."""
    for own, other in (_LAYER_OUTPUTS, _LAYER_OUTPUTS[::-1]):
        if own in name:
            return name.replace(own, other)
    return ""


def watch_all(tensors: Mapping[str, Tensor], config: Config) -> dict[str, Tensor]:
    """The same tensors, with a watch on those that no model leaves at zero."""
    norms = () if config.norm_offset else config.norm_names
    result = dict(tensors)
    for name, tensor in tensors.items():
        if (tensor.rows > 1 and not name.endswith(_OFTEN_ZERO)) or name.endswith(norms):
            # An unused expert decays to values that only these two types can tell from zero.
            underflows = ".experts." in name and tensor.dtype.name not in ("BF16", "F32")
            result[name] = watched(name, tensor, underflows, tensors.get(_other_output(name)))
    return result
