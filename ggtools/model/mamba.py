"""Mamba-2: each head keeps a matrix that fades, is written to and is read from.

The scan is the state space dual of Dao and Gu (2024): attention within short runs of positions,
and the matrices between them.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ggtools.model.convolution import convolve
from ggtools.model.parts import Linear, Norm, Part, silu
from ggtools.model.run import Run, Weight
from ggtools.quant.codec import Floats

_RUN = 64


def scan(values: Floats, keys: Floats, queries: Floats, fading: Floats, state: Floats) -> Floats:
    """All start with the axes (sequences, groups, heads), and but for `state` go on by position.

    A group's heads share keys and queries. `fading` is the logarithm of what a step keeps.
    """
    out = np.empty_like(values)
    for start in range(0, values.shape[3], _RUN):
        here = np.s_[:, :, :, start : start + _RUN]
        faded = fading[here].cumsum(axis=-1, dtype=float)[..., None]
        between = np.minimum(faded - faded.swapaxes(-1, -2), 0).astype(np.float32)
        kept = np.tril(np.exp(between))
        since_start = np.exp(faded).astype(np.float32)
        turned_keys = keys[here].swapaxes(-1, -2)
        out[here] = (queries[here] @ turned_keys * kept) @ values[here]
        out[here] += queries[here] @ state * since_start
        state *= since_start[..., -1:, :]
        state += turned_keys @ (values[here] * kept[..., -1, :, None])
    return out


class Signals(NamedTuple):
    """What a layer makes of its input. The last four are laid out for `scan`."""

    gate: Floats
    convolved: Floats
    """Values, keys and queries, before their activation."""
    values: Floats
    keys: Floats
    queries: Floats
    steps: Floats


@dataclass(frozen=True)
class Mamba2(Part):
    layer: int
    projection: Linear
    """Gate, values, keys, queries and step sizes, in that order."""
    convolution: Weight
    convolution_bias: Weight
    step_bias: Weight
    decay: Weight
    skip: Weight
    norm: Norm | None
    output: Linear
    group_count: int
    state_size: int

    def by_head(self, x: Floats) -> Floats:
        """From (sequences, positions, width) to the layout of `scan`."""
        heads = self.decay.tensor.count // self.group_count
        return np.moveaxis(x.reshape(*x.shape[:2], self.group_count, heads, -1), 1, 3)

    @staticmethod
    def by_position(x: Floats) -> Floats:
        return np.moveaxis(x, 3, 1).reshape(x.shape[0], x.shape[3], -1)

    def of_heads(self, weight: Weight) -> Floats:
        return weight.tensor.array().reshape(self.group_count, -1, 1, 1)

    def signals(self, x: Floats, run: Run) -> Signals:
        inner = self.output.weight.tensor.columns
        ends = inner, -self.decay.tensor.count
        gate, mixed, steps = np.split(self.projection(x, run), ends, axis=-1)
        convolved = convolve(self.convolution, mixed, run) + self.convolution_bias.tensor.array()
        values, shared = np.split(silu(convolved), [inner], axis=-1)
        by_group = shared.reshape(*x.shape[:2], 2, self.group_count, 1, self.state_size)
        keys, queries = by_group.transpose(2, 0, 3, 4, 1, 5)
        steps = np.logaddexp(np.float32(0), steps + self.step_bias.tensor.array())
        return Signals(gate, convolved, self.by_head(values), keys, queries, self.by_head(steps))

    def fading(self, signals: Signals) -> Floats:
        return (signals.steps * self.of_heads(self.decay))[..., 0]

    def recall(self, signals: Signals, run: Run) -> Floats:
        values = signals.values
        size = values.shape[-1]
        state = run.state(("state", self.layer), *values.shape[:3], self.state_size, size)
        written = values * signals.steps
        read = scan(written, signals.keys, signals.queries, self.fading(signals), state)
        return self.by_position(read + values * self.of_heads(self.skip))

    def __call__(self, x: Floats, run: Run) -> Floats:
        signals = self.signals(x, run)
        gated = self.recall(signals, run) * silu(signals.gate)
        return self.output(self.norm(gated, run) if self.norm else gated, run)
