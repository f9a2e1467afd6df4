"""Softmax attention and rotary positions."""

import math
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from ggtools.model.parts import Linear, Norm, Part, sigmoid, soft_cap, softmax
from ggtools.model.run import Run, Weight
from ggtools.parallel import for_each
from ggtools.quant.codec import Floats
from ggtools.tensors import select_rows

_QUERY_BLOCK = 128


@dataclass(frozen=True)
class Rope:
    """Pair j turns by position * base**(-j / pairs) / divisor[j]. All scaling is in the divisors."""

    rope_base: float
    rope_scaling: tuple[float, ...]
    rope_attention_factor: float = 1.0
    long_rope_scaling: tuple[float, ...] = ()
    long_rope_threshold: int = 0
    rounded_scaling: tuple[float, ...] = field(default=(), compare=False)
    """For YaRN with an unrounded range: the nearest that llama.cpp can come."""

    def turns(self, run: Run) -> tuple[Floats, Floats]:
        """Cosines and sines, (positions, 1, pairs)."""
        is_long = self.long_rope_scaling and run.positions[-1] >= self.long_rope_threshold
        divisors = np.array(self.long_rope_scaling if is_long else self.rope_scaling)
        frequencies = self.rope_base ** -(np.arange(len(divisors)) / len(divisors)) / divisors
        angles = np.multiply.outer(run.positions, frequencies)[:, None]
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
    """Pairs that turn over betas[0] times in the original context stay; under betas[1], they slow."""
    low, high = (
        pairs * math.log(original / (2 * math.pi * beta)) / math.log(base) for beta in betas
    )
    if rounded:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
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
    sliding_window: int | None = None
    attention_soft_cap: float | None = None
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    sinks: Weight | None = None
    gate: Linear | None = None
    kv_source_layer: int | None = None
    """Set in layers that share keys and values: the layer that computes them."""
    temperature_scale: float = 0.0
    temperature_step: int = 0

    def _pair_rows(self) -> tuple[slice, slice]:
        """Where in a head the first and the second member of each rotary pair are."""
        pairs = len(self.rope.rope_scaling) if self.rope else self.head_size // 2
        if self.adjacent_pairs:
            return slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
        return slice(0, pairs), slice(pairs, 2 * pairs)

    def in_convention_of(self, other: Self) -> Self:
        if self.adjacent_pairs == other.adjacent_pairs:
            return self
        turned = replace(self, adjacent_pairs=other.adjacent_pairs)
        rows, order = np.arange(self.head_size), np.arange(self.head_size)
        for theirs, ours in zip(turned._pair_rows(), self._pair_rows(), strict=True):
            order[theirs] = rows[ours]

        def reordered(weight: Weight) -> Weight:
            return Weight(weight.name, select_rows(weight.tensor, self.head_size, order.tolist()))

        return replace(
            turned, query=self.query.mapped(reordered), key=self.key and self.key.mapped(reordered)
        )

    def _heads(self, x: Floats, norm: Norm | None, run: Run, rotate: bool = True) -> Floats:
        """(sequences, positions, heads, size), normalized and rotated."""
        heads = (norm(x, run) if norm else x).reshape(*x.shape[:2], -1, self.head_size)
        if not (self.rope and rotate):
            return heads
        (cos, sin), (first, second) = self.rope.turns(run), self._pair_rows()
        out = heads.copy()
        out[..., first] = heads[..., first] * cos - heads[..., second] * sin
        out[..., second] = heads[..., first] * sin + heads[..., second] * cos
        return out

    def _keys_and_values(self, x: Floats, run: Run) -> tuple[Floats, Floats]:
        pair: tuple[Floats, Floats]
        if self.key is None:
            pair = run.shared["kv", self.kv_source_layer]
            return pair
        keys = self.key(x, run)
        values = self._heads(
            self.value(x, run) if self.value else keys, self.value_norm, run, False
        )
        pair = self._heads(keys, self.key_norm, run), values
        if run.cache is not None:
            if past := run.cache.get(self.layer):
                pair = np.concatenate([past[0], pair[0]], 1), np.concatenate([past[1], pair[1]], 1)
            run.cache[self.layer] = pair
        if self.kv_source_layer == self.layer:
            run.shared["kv", self.layer] = pair
        return pair

    def __call__(self, x: Floats, run: Run) -> Floats:
        queries = self._heads(self.query(x, run), self.query_norm, run) * self.attention_scale
        if self.temperature_scale:
            warmth = 1 + self.temperature_scale * np.log1p(run.positions // self.temperature_step)
            queries *= warmth.astype(np.float32)[:, None, None]
        keys, values = self._keys_and_values(x, run)
        sequences, count = x.shape[:2]
        queries = queries.reshape(sequences, count, self.kv_head_count, -1, self.head_size)
        sinks = (
            self.sinks.tensor.array().reshape(self.kv_head_count, -1, 1, 1) if self.sinks else None
        )
        out = np.empty_like(queries)

        def attend(job: tuple[int, int]) -> None:
            sequence, first = job
            block = slice(first, first + _QUERY_BLOCK)
            here = run.positions[block]
            seen = slice(0, here[-1] + 1)
            with np.errstate(all="ignore"):
                scores = (
                    queries[sequence, block].transpose(1, 2, 0, 3)
                    @ keys[sequence, seen].transpose(1, 2, 0)[:, None]
                )
                scores = soft_cap(scores, self.attention_soft_cap)
                distance = here[:, None] - np.arange(seen.stop)
                hidden = (distance < 0) | (distance >= (self.sliding_window or seen.stop))
                scores += np.where(hidden, np.float32(-np.inf), np.float32(0))
                if sinks is not None:
                    scores = np.concatenate(
                        [scores, np.broadcast_to(sinks, (*scores.shape[:3], 1))], -1
                    )
                mixed = (
                    softmax(scores)[..., seen] @ values[sequence, seen].transpose(1, 0, 2)[:, None]
                )
            out[sequence, block] = mixed.transpose(2, 0, 1, 3)

        jobs = [(s, first) for s in range(sequences) for first in range(0, count, _QUERY_BLOCK)]
        for_each(attend, jobs, min(run.threads, len(jobs)))
        merged = out.reshape(sequences, count, -1)
        return self.output(merged * sigmoid(self.gate(x, run)) if self.gate else merged, run)
