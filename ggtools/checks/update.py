"""Measures how much of an adapter's update a quantized tensor holds.

The update is far smaller than the rounding error, but the two are uncorrelated. So a regression
of the error on the update finds it, even where feedback or a codebook leaves no nearest level.
"""

import math
from dataclasses import dataclass

import numpy as np

from ggtools.checks.structure import Pair
from ggtools.checks.tally import compare_rows
from ggtools.parallel import for_each
from ggtools.tensors import Tensor

_NARROW_MERGE = 3 * 2.0**-7
"""Of the update's RMS: a merge in BF16 rounds the update before adding it."""


@dataclass(frozen=True)
class Update:
    share: float
    """1 if the file holds the update, and 0 if it was made from the base."""
    error: float
    """The standard error of `share`."""
    misses: int
    """Values that are not the nearest level, even to a merge in BF16."""

    @property
    def is_wrong(self) -> bool:
        return abs(self.share - 1) > 0.25 + 5 * self.error


def measure_update(pair: Pair, base: Tensor, threads: int) -> Update | None:
    """None if the adapter leaves this tensor alone."""
    pieces: dict[int, tuple[np.ndarray, int]] = {}

    def measure(rows: tuple[int, int]) -> None:
        merged = pair.source.tensor.values(*rows)
        update = merged - base.values(*rows)
        doubt = _NARROW_MERGE * math.sqrt(np.vdot(update, update) / update.size)
        values, sums = compare_rows(pair, rows[0], merged, doubt)
        columns = np.stack([merged, update, values - merged]).reshape(3, -1)
        pieces[rows[0]] = (columns @ columns.T).astype(float), int(sums.misses.sum())

    for_each(measure, pair.source.tensor.chunks(), threads)
    products = np.sum([pieces[start][0] for start in sorted(pieces)], axis=0)
    (xx, xu, xe), (_, uu, ue), (_, _, ee) = products
    # Quantizers shrink weights a little, so only the update's part across the weights counts.
    across = uu - xu * xu / xx if xx else 0.0
    if not across > 1e-3 * uu:
        return None
    slope = (ue - xu * xe / xx) / across
    gain = max(1 + xe / xx, 0.1)
    error = math.sqrt(ee / pair.source.tensor.count / across)
    return Update(1 + slope / gain, error / gain, sum(misses for _, misses in pieces.values()))


def pooled(updates: list[Update]) -> Update:
    weights = np.array([1 / max(update.error, 1e-3) ** 2 for update in updates])
    share = np.average([update.share for update in updates], weights=weights)
    return Update(float(share), float(weights.sum() ** -0.5), sum(u.misses for u in updates))
