"""Rounding with error feedback: columns not yet rounded make up for the errors of those that are.

For inputs X, a row's error e costs |X e|^2 = e H e with H = X'X. Factoring H by blocks of
columns gives, for each block, the values that best offset all earlier blocks' errors. Scales
are fitted to those values, and the kernel repeats the idea column by column within the block.
The method is GPTQ's (Frantar et al., 2022) in its LDL form, with scales fitted on the way.
A second pass then encodes each panel of columns again, against the errors of all the others.
"""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ggtools.dtypes import F32, DType
from ggtools.parallel import for_each
from ggtools.quant.codec import Floats, Guidance, Rows, decode, encode
from ggtools.quant.layouts import CODEBOOK_LAYOUTS, FEEDBACK_REACH

PANEL = 256
_SMALL_BLOCK = 32
_CODEBOOK_RUN = 8
_HEAD_DAMPING = 0.1
_SINK_DAMPING = 0.02


def damping(tokens: int, columns: int) -> float:
    """The share by which H's diagonal grows: with few tokens, most correlations are chance."""
    return 0.25 + 2 * columns / tokens


def _within_reach(weights: Floats, shift: Floats) -> Floats:
    """The weights, shifted no further than `FEEDBACK_REACH` allows in each row."""
    reach = FEEDBACK_REACH * np.sqrt(np.vecdot(weights, weights) / weights.shape[1])[:, None]
    return np.asarray(weights + np.clip(shift, -reach, reach))


def _panels(columns: int, width: int) -> list[slice]:
    return [slice(start, min(start + width, columns)) for start in range(0, columns, width)]


def _factor(upper: np.ndarray, width: int, threads: int) -> None:
    """In place, from the last panel back. Above the diagonal come the gains from earlier errors;
    on it, each panel's cost once later panels have done their best."""
    panels = _panels(len(upper), width)
    for index, panel in reversed(list(enumerate(panels))):
        coupling = upper[: panel.start, panel].copy()
        gains = coupling @ np.linalg.inv(upper[panel, panel].astype(float)).astype(upper.dtype)

        def update(rows: slice, gains: np.ndarray = gains, coupling: np.ndarray = coupling) -> None:
            upper[rows, rows.start : len(coupling)] -= gains[rows] @ coupling[rows.start :].T

        for_each(update, panels[:index], threads if index > 2 else 1)
        upper[: panel.start, panel] = gains


def _upper_factor(cost: np.ndarray, order: np.ndarray) -> np.ndarray:
    """The upper triangle U for which U U' is the cost, with its columns in this order."""
    backward = order[::-1]
    return np.linalg.cholesky(cost[np.ix_(backward, backward)])[::-1, ::-1]


def _sequence(cost: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The order of rounding: the costliest first, while most others can still help.

    Also, for each step, the cost that remains and the shares of earlier steps' errors.
    """
    order = np.argsort(-np.diag(cost), kind="stable")
    factor = _upper_factor(cost, order)
    return order, np.square(np.diag(factor)), np.triu(factor / np.diag(factor), 1).T


def _as_guidance(order: np.ndarray, remaining: np.ndarray, shares: np.ndarray) -> Guidance:
    importance = remaining[np.argsort(order)].astype(np.float32)
    return Guidance(
        importance, feedback=np.ascontiguousarray(np.vstack([order, shares]), np.float32)
    )


def _guidance(cost: np.ndarray) -> Guidance:
    return _as_guidance(*_sequence(cost))


def _guidance_in_runs(cost: np.ndarray, group: int) -> Guidance:
    """For a codebook, which rounds eight columns at once, and needs each sub-block kept whole."""
    ranks = np.argsort(-np.diag(cost).reshape(-1, group).sum(axis=1), kind="stable")
    order = (ranks[:, None] * group + np.arange(group)).ravel()
    factor = _upper_factor(cost, order)
    remaining = np.empty(len(order))
    shares = np.zeros_like(factor)
    for run in _panels(len(order), _CODEBOOK_RUN):
        own = factor[run, run]
        remaining[run] = np.square(own).sum(axis=1)
        shares[run, : run.start] = (factor[: run.start, run] @ np.linalg.inv(own)).T
    return _as_guidance(order, remaining, shares)


@dataclass
class _Panel:
    cost: np.ndarray
    _by_group: dict[int, Guidance] = field(default_factory=dict)

    @cached_property
    def inverse(self) -> Floats:
        return np.linalg.inv(self.cost).astype(np.float32)

    def costs(self, errors: Floats) -> Floats:
        """Of each row."""
        return np.asarray(np.vecdot(errors @ self.cost.astype(np.float32), errors))

    @cached_property
    def whole(self) -> Guidance:
        return _guidance(self.cost)

    @cached_property
    def in_blocks(self) -> tuple[Floats, list[Guidance]]:
        factored = self.cost.copy()
        _factor(factored, _SMALL_BLOCK, 1)
        return factored.astype(np.float32), [
            _guidance(factored[b, b]) for b in _panels(len(factored), _SMALL_BLOCK)
        ]

    def in_runs(self, group: int) -> Guidance:
        if group not in self._by_group:
            self._by_group[group] = _guidance_in_runs(self.cost, group)
        return self._by_group[group]

    def encode(self, wanted: Floats, dtype: DType) -> Rows:
        if layout := CODEBOOK_LAYOUTS.get(dtype):
            return encode(wanted.view(np.uint8), F32, dtype, self.in_runs(layout.group))
        if dtype.block == PANEL:
            return encode(wanted.view(np.uint8), F32, dtype, self.whole)
        gains, guides = self.in_blocks
        errors = np.empty_like(wanted)
        blocks = []
        for block, guide in zip(_panels(len(gains), _SMALL_BLOCK), guides, strict=True):
            shift = errors[:, : block.start] @ gains[: block.start, block]
            adjusted = _within_reach(wanted[:, block], shift)
            blocks.append(encode(adjusted.view(np.uint8), F32, dtype, guide))
            errors[:, block] = wanted[:, block] - decode(blocks[-1], dtype)
        return np.concatenate(blocks, axis=1)


def _column_costs(inputs: Floats) -> Floats:
    """H's diagonal. No column is free: a quiet one would get huge values, to offset the others."""
    squares = np.einsum("ij,ij->j", inputs, inputs)
    median, loud = np.quantile(squares, [0.5, 0.9])
    squares += 0.05 * max(median, loud / 8) + 1e-12 * squares.max() + 1e-20
    return np.asarray(squares)


def _costliest_first(panels: list[slice], costs: Floats) -> list[slice]:
    """A short last panel stays last."""
    whole = len(costs) // PANEL
    totals = costs[: whole * PANEL].reshape(whole, PANEL).sum(axis=1)
    return [panels[rank] for rank in np.argsort(-totals, kind="stable")] + panels[whole:]


def _correlations(inputs: Floats, costs: Floats, places: list[slice], threads: int) -> Floats:
    """X'X, with the columns in the order of `places`."""
    ordered = np.concatenate([inputs[:, place] for place in places], axis=1)
    # A few loud tokens would drown the rest, and make the correlations noisier.
    loudness = np.einsum("ij,ij,j->i", inputs, inputs, 1 / costs)
    ordered /= np.sqrt(np.maximum(loudness / (np.median(loudness) + 1e-30), 1))[:, None]
    products = np.empty((len(costs), len(costs)), np.float32)

    def correlate(rows: slice) -> None:
        products[rows, rows.start :] = ordered[:, rows].T @ ordered[:, rows.start :]
        products[rows.stop :, rows] = products[rows, rows.stop :].T

    for_each(correlate, _panels(len(costs), PANEL), threads)
    return products


def _add_sinks(products: Floats, sinks: Floats) -> None:
    mean = sinks.mean(axis=0) * len(sinks) ** 0.5
    for rows in _panels(len(mean), PANEL):
        products[rows] += np.outer(mean[rows], mean)
    diagonal = np.einsum("ii->i", products)  # A view.
    diagonal += len(sinks) * sinks.var(axis=0) + _SINK_DAMPING * np.square(mean)


class Feedback:
    """Encodes any weight that reads `inputs`. Its rows are independent of one another."""

    def __init__(
        self, inputs: Floats, threads: int, extra: Floats | None = None, sinks: Floats | None = None
    ) -> None:
        """`extra` is a further cost on each column alone, relative to the mean of H's diagonal.

        `sinks` are a few more inputs that count for much and are nearly alike. Their mean is no
        chance correlation, so it is hardly damped.
        """
        tokens, columns = inputs.shape
        costs = _column_costs(inputs)
        self.panels = _panels(columns, PANEL)
        self.places = _costliest_first(self.panels, costs)

        diagonal = costs * (1 + damping(tokens, columns))
        if extra is not None:
            diagonal += extra * costs.mean()
        self.gains = _correlations(inputs, costs, self.places, threads)
        np.fill_diagonal(self.gains, np.concatenate([diagonal[place] for place in self.places]))
        if sinks is not None:
            _add_sinks(self.gains, np.concatenate([sinks[:, p] for p in self.places], axis=1))

        self._alone = self._diagonal_panels()
        _factor(self.gains, PANEL, threads)  # H itself stays below the diagonal.
        self._helped = self._diagonal_panels()

    def _diagonal_panels(self) -> list[_Panel]:
        return [_Panel(self.gains[panel, panel].astype(float)) for panel in self.panels]

    def encode(self, weights: Floats, dtype: DType) -> Rows:
        out = np.empty((len(weights), dtype.nbytes(weights.shape[1])), np.uint8)
        errors = np.empty_like(weights)
        spans = [slice(dtype.nbytes(each.start), dtype.nbytes(each.stop)) for each in self.places]
        steps = list(zip(self.panels, self.places, spans, strict=True))
        for (panel, place, span), cost in zip(steps, self._helped, strict=True):
            shift = errors[:, : panel.start] @ self.gains[: panel.start, panel]
            out[:, span] = cost.encode(_within_reach(weights[:, place], shift), dtype)
            errors[:, panel] = weights[:, place] - decode(out[:, span], dtype)
        for (panel, place, span), cost in zip(steps, self._alone, strict=True):
            pull = errors[:, : panel.start] @ self.gains[panel, : panel.start].T
            pull += errors[:, panel.stop :] @ self.gains[panel.stop :, panel]
            shift = pull @ cost.inverse
            again = cost.encode(_within_reach(weights[:, place], shift), dtype)
            changed = weights[:, place] - decode(again, dtype)
            better = cost.costs(changed + shift) < cost.costs(errors[:, panel] + shift)
            out[better, span], errors[better, panel] = again[better], changed[better]
        return out


class HeadFeedback:
    """The same idea across the rows of each attention head.

    A query's error matters only along the directions that keys take, and the reverse, and
    these are few. So one row's error can largely be offset in the rows after it.
    """

    def __init__(self, covariance: Floats) -> None:
        """`covariance` is the gradient's, (heads, size, size)."""
        costs = covariance.astype(float)
        own = np.einsum("hii->hi", costs)  # A view of the diagonals.
        ridge = _HEAD_DAMPING * (own + own.mean(axis=1, keepdims=True)) + 1e-30
        before = own.sum()
        own += ridge
        self.order, remaining, self.shares = map(np.array, zip(*map(_sequence, costs), strict=True))
        self.remaining = float(min(remaining.sum() / max(before, 1e-30), 1))
        """The share of the cost that is left."""

    def encode(self, weights: Floats, dtype: DType, columns: Feedback) -> Rows:
        heads, size = self.order.shape
        out = np.empty((len(weights), dtype.nbytes(weights.shape[1])), np.uint8)
        errors = np.empty((heads, size, weights.shape[1]), np.float32)
        shares = self.shares.astype(np.float32)
        for step in range(size):
            rows = np.arange(heads) * size + self.order[:, step]
            shift = (shares[:, step, None, :step] @ errors[:, :step])[:, 0]
            out[rows] = columns.encode(_within_reach(weights[rows], shift), dtype)
            errors[:, step] = weights[rows] - decode(out[rows], dtype)
        return out
