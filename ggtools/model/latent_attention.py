"""Multi-head latent attention: all heads take their keys and values from one short vector.

It is computed as llama.cpp does, and as is cheapest to cache. Each head's query is turned into the
latent vector's terms, so that vector is the one key and value.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ggtools.model.attention import Attention
from ggtools.model.parts import Linear, Norm, Part
from ggtools.model.run import Route, Run
from ggtools.quant.codec import Floats


def for_each_head(stack: Linear, heads: Floats, run: Run) -> Floats:
    """Multiplies (sequences, positions, heads, size) by a matrix for each head."""
    sequences, positions, count, size = heads.shape
    tokens = np.arange(sequences * positions)
    rows = [slice(head * len(tokens), (head + 1) * len(tokens)) for head in range(count)]
    routes = [Route(head, tokens, own) for head, own in enumerate(rows)]
    out = stack.by_expert(np.moveaxis(heads, 2, 0).reshape(-1, size), routes, run)
    return np.moveaxis(out.reshape(count, sequences, positions, -1), 0, 2)


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Attention):
    """`key` gives the latent vector, and `query` a plain part for each head.

    In both, the part that RoPE turns follows. Within attention it comes first, as in any head.
    """

    query_step: Part | None
    """What the input goes through before `query`."""
    latent_norm: Norm
    query_to_latent: Linear
    latent_to_value: Linear

    @property
    def rotated_size(self) -> int:
        return self.head_size - self.latent_norm.size

    @property
    def cached_values(self) -> int:
        return self.head_size

    def in_convention_of(self, other: Self) -> Self:
        if self.adjacent_pairs == other.adjacent_pairs:
            return self
        order = self.order_with_other_pairs(self.rotated_size)

        def reordered(linear: Linear, plain: int) -> Linear:
            rows = [*range(plain), *(plain + row for row in order)]
            return linear.selected(len(rows), rows)

        return replace(
            self,
            adjacent_pairs=other.adjacent_pairs,
            query=reordered(self.query, self.query_to_latent.weight.tensor.columns),
            key=self.key and reordered(self.key, self.latent_norm.size),
        )

    def split(self, projected: Floats, heads: int) -> list[Floats]:
        """Each head's plain part, and the part that RoPE turns."""
        by_head = projected.reshape(*projected.shape[:2], heads, -1)
        return np.split(by_head, [-self.rotated_size], axis=-1)

    def queries(self, x: Floats, run: Run) -> Floats:
        projected = self.query(self.query_step(x, run) if self.query_step else x, run)
        plain, rotated = self.split(projected, self.head_count)
        latent = for_each_head(self.query_to_latent, plain, run)
        heads = np.concatenate([self.rotate(rotated, run), latent], axis=-1)
        heads *= self.attention_scale
        return heads[:, :, None]

    def keys_and_values(self, x: Floats, run: Run) -> tuple[Floats, Floats]:
        assert self.key
        latent, rotated = self.split(self.key(x, run), 1)
        keys = np.concatenate([self.rotate(rotated, run), self.latent_norm(latent, run)], axis=-1)
        keys = run.with_past(("keys", self.layer), keys)
        return keys, keys

    def latents(self, mixed: Floats) -> Floats:
        """What each head has gathered."""
        return mixed.reshape(*mixed.shape[:2], self.head_count, -1)[..., self.rotated_size :]

    def __call__(self, x: Floats, run: Run) -> Floats:
        mixed = self.mix(self.queries(x, run), *self.keys_and_values(x, run), run)
        values = for_each_head(self.latent_to_value, self.latents(mixed), run)
        return self.output(values.reshape(*x.shape[:2], -1), run)
