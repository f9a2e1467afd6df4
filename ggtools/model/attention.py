"""Softmax attention and rotary positions."""

import math
from dataclasses import dataclass, field, replace
from typing import Self, TypeAlias

import numpy as np

from ggtools.model.parts import Linear, Norm, Part, sigmoid, soft_cap, softmax
from ggtools.model.run import Run, Weight
from ggtools.parallel import for_each
from ggtools.quant.codec import Floats

_QUERY_BLOCK = 128

Projections: TypeAlias = tuple[Linear, Linear | None, Linear | None]
"""Query, key and value."""


@dataclass(frozen=True)
class Rope:
    """Pair j turns by position * base**(-j / pairs) / divisor[j]; all scaling is divisors."""

    rope_base: float
    rope_scaling: tuple[float, ...]
    rope_attention_factor: float = 1.0
    long_rope_scaling: tuple[float, ...] = ()
    long_rope_threshold: int = 0
    rounded_scaling: tuple[float, ...] = field(default=(), compare=False)
    """For YaRN with an unrounded range: the nearest that llama.cpp can come."""

    def turns(self, run: Run) -> tuple[Floats, Floats]:
        """Cosines and sines, (positions, 1, pairs); perhaps for each sequence."""
        is_long = self.long_rope_scaling and run.positions[-1] >= self.long_rope_threshold
        divisors = np.array(self.long_rope_scaling if is_long else self.rope_scaling)
        pairs = len(divisors)
        if self.rounded_scaling and run.as_runtime is not None:
            divisors = np.where(run.as_runtime[:, None, None, None], self.rounded_scaling, divisors)
        frequencies = self.rope_base ** -(np.arange(pairs) / pairs) / divisors
        angles = run.positions[:, None, None] * frequencies
        cos, sin = (f(angles) * self.rope_attention_factor for f in (np.cos, np.sin))
        return cos.astype(np.float32), sin.astype(np.float32)


def yarn_divisors(
    base: float,
    pairs: int,
    factor: float,
    original: int,
    betas: tuple[float, float],
    rounded: bool = True,
) -> np.ndarray:
    """Pairs that turn over betas[0] times in the original context stay; under betas[1], slow."""
    low, high = (
        pairs * math.log(original / (2 * math.pi * beta)) / math.log(base) for beta in betas
    )
    if rounded:
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs) - low) / max(high - low, 1e-3), 0, 1)
    return np.asarray(1 / (1 - slowed + slowed / factor))


@dataclass(frozen=True)
class Attention(Part):
    layer: int
    query: Linear
    key: Linear | None
    """None in a layer that reads another's keys and values."""
    value: Linear | None
    """None also where the keys serve as values."""
    output: Linear
    head_count: int
    kv_head_count: int
    head_size: int
    attention_scale: float
    rope: Rope | None = None
    adjacent_pairs: bool = False
    """Whether RoPE pairs up neighbouring rows, or the two halves of a head."""
    causal: bool = True
    sliding_window: int | None = None
    """How far back a token sees, itself included."""
    attention_soft_cap: float | None = None
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    sinks: Weight | None = None
    gate: Linear | None = None
    """It has an output for each of the heads' values, or for each head."""
    kv_source_layer: int | None = None
    """Set in layers that share keys and values: the layer that computes them."""
    temperature_scale: float = 0.0
    temperature_step: int = 0

    @property
    def cached_values(self) -> int:
        """How many values each token leaves in the cache."""
        return 2 * self.kv_head_count * self.head_size if self.key else 0

    def _pair_rows(self) -> tuple[slice, slice]:
        """Where in a head the first and the second member of each rotary pair are."""
        pairs = len(self.rope.rope_scaling) if self.rope else self.head_size // 2
        if self.adjacent_pairs:
            return slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
        return slice(0, pairs), slice(pairs, 2 * pairs)

    def order_with_other_pairs(self, size: int) -> list[int]:
        """The order of a head's first `size` rows, if RoPE paired them up the other way."""
        turned = replace(self, adjacent_pairs=not self.adjacent_pairs)
        rows = np.arange(size)
        order = rows.copy()
        for theirs, ours in zip(turned._pair_rows(), self._pair_rows(), strict=True):
            order[theirs] = rows[ours]
        return list(order.tolist())

    def in_convention_of(self, other: Self) -> Self:
        if self.adjacent_pairs == other.adjacent_pairs:
            return self
        order = self.order_with_other_pairs(self.head_size)
        return replace(
            self,
            adjacent_pairs=other.adjacent_pairs,
            query=self.query.selected(self.head_size, order),
            key=self.key and self.key.selected(self.head_size, order),
        )

    def rotate(self, heads: Floats, run: Run, direction: int = 1) -> Floats:
        """`heads` is (sequences, positions, heads, size)."""
        if not self.rope:
            return heads
        first, second = self._pair_rows()
        cos, sin = self.rope.turns(run)
        sin = sin * direction
        out = heads.copy()
        out[..., first] = heads[..., first] * cos - heads[..., second] * sin
        out[..., second] = heads[..., first] * sin + heads[..., second] * cos
        return out

    def _heads(self, x: Floats, norm: Norm | None, run: Run) -> Floats:
        return (norm(x, run) if norm else x).reshape(*x.shape[:2], -1, self.head_size)

    def queries(self, x: Floats, run: Run) -> Floats:
        """(sequences, positions, KV heads, query heads for each, size), ready to multiply."""
        heads = self._heads(self.query(x, run), self.query_norm, run)
        queries = self.rotate(heads, run) * self.attention_scale
        if self.temperature_scale:
            warmth = 1 + self.temperature_scale * np.log1p(run.positions // self.temperature_step)
            queries *= warmth.astype(np.float32)[:, None, None]
        return queries.reshape(*x.shape[:2], self.kv_head_count, -1, self.head_size)

    def keys_and_values(self, x: Floats, run: Run) -> tuple[Floats, Floats]:
        """Each (sequences, positions so far, KV heads, size)."""
        if self.key is None:
            borrowed: tuple[Floats, Floats] = run.shared["kv", self.kv_source_layer]
            return borrowed
        keys = self.key(x, run)
        values = self._heads(self.value(x, run) if self.value else keys, self.value_norm, run)
        keys = self.rotate(self._heads(keys, self.key_norm, run), run)
        pair = (
            run.with_past(("keys", self.layer), keys),
            run.with_past(("values", self.layer), values),
        )
        if self.kv_source_layer == self.layer:
            run.shared["kv", self.layer] = pair
        return pair

    def shares(self, queries: Floats, keys: Floats, positions: np.ndarray) -> Floats:
        """Within one sequence, how much each query takes from each position."""
        scores = queries.transpose(1, 2, 0, 3) @ keys.transpose(1, 2, 0)[:, None]
        scores = soft_cap(scores, self.attention_soft_cap)
        distance = positions[:, None] - np.arange(len(keys))
        masked = distance >= (self.sliding_window or len(keys))
        if self.causal:
            masked |= distance < 0
        scores += np.where(masked, np.float32(-np.inf), np.float32(0))
        if self.sinks:
            sinks = self.sinks.tensor.array().reshape(self.kv_head_count, -1, 1, 1)
            scores = np.concatenate([scores, np.broadcast_to(sinks, (*scores.shape[:3], 1))], -1)
        return softmax(scores)[..., : len(keys)]

    def mix(self, queries: Floats, keys: Floats, values: Floats, run: Run) -> Floats:
        out = np.empty_like(queries)

        def attend(job: tuple[int, int]) -> None:
            sequence, first = job
            block = slice(first, first + _QUERY_BLOCK)
            positions = run.positions[block]
            seen = slice(0, positions[-1] + 1 if self.causal else None)
            shares = self.shares(queries[sequence, block], keys[sequence, seen], positions)
            mixed = shares @ values[sequence, seen].transpose(1, 0, 2)[:, None]
            out[sequence, block] = mixed.transpose(2, 0, 1, 3)

        sequences, count = queries.shape[:2]
        jobs = [(s, first) for s in range(sequences) for first in range(0, count, _QUERY_BLOCK)]
        for_each(attend, jobs, min(run.threads, len(jobs)))
        return out.reshape(sequences, count, -1)

    def opening(self, gate: Linear, x: Floats, run: Run) -> Floats:
        """How far the gate lets each value through."""
        share = sigmoid(gate(x, run))
        return share.repeat(self.head_count * self.head_size // share.shape[-1], axis=-1)

    def __call__(self, x: Floats, run: Run) -> Floats:
        mixed = self.mix(self.queries(x, run), *self.keys_and_values(x, run), run)
        return self.output(mixed * self.opening(self.gate, x, run) if self.gate else mixed, run)
