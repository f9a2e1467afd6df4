"""Models that give a vector or some scores for a whole text, and the parts of encoders."""

from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from ggtools.model.attention import Attention
from ggtools.model.network import Model, Network, TokenInputs, look_up
from ggtools.model.parts import ACTIVATIONS, Chain, Norm, Part, softmax
from ggtools.model.run import Run, Weight
from ggtools.quant.codec import Floats

SEGMENTS = "segments"
"""In `Run.shared`: each token's type. Without it, all have the first."""


@dataclass(frozen=True)
class EncoderInputs(TokenInputs):
    token_types: Weight | None = None

    def summed(self, run: Run) -> Floats:
        x = super().summed(run)
        if self.token_types:
            x += look_up(self.token_types, run.shared.get(SEGMENTS, np.zeros_like(run.ids)))
        return x


@dataclass(frozen=True)
class TwoWayAttention(Attention):
    """Its window reaches as far forward as back."""

    @classmethod
    def of(cls, attention: Attention, radius: int | None) -> "TwoWayAttention":
        """A token sees `radius` others on each side, or all."""
        window = None if radius is None else radius + 1
        return replace(cls(**vars(attention)), causal=False, sliding_window=window)

    def shares(self, queries: Floats, keys: Floats, positions: np.ndarray) -> Floats:
        scores = queries.transpose(1, 2, 0, 3) @ keys.transpose(1, 2, 0)[:, None]
        if self.sliding_window:
            distance = abs(positions[:, None] - np.arange(len(keys)))
            scores[..., distance >= self.sliding_window] = -np.inf
        return softmax(scores)


@dataclass(frozen=True)
class Activation(Part):
    activation: str

    def __call__(self, x: Floats, run: Run) -> Floats:
        return np.tanh(x) if self.activation == "tanh" else ACTIVATIONS[self.activation](x)


@dataclass(frozen=True)
class PooledHead(Part):
    """Gives (sequences, size). With the pooling "none", each token counts as a sequence."""

    final_norm: Norm | None
    pooling: str
    steps_after_pooling: Chain
    gives_scores: bool = False
    applies_softmax: bool = False

    def token_shares(self, length: int) -> Floats:
        """How much each position adds to the pooled vector."""
        if self.pooling in ("mean", "none"):
            return np.full(length, 1 / length, np.float32)
        shares = np.zeros(length, np.float32)
        shares[-1 if self.pooling == "last" else 0] = 1
        return shares

    def pool(self, x: Floats, run: Run) -> Floats:
        x = self.final_norm(x, run) if self.final_norm else x
        if self.pooling == "none":
            return x.reshape(-1, x.shape[-1])
        return self.token_shares(x.shape[1]) @ x

    def __call__(self, x: Floats, run: Run) -> Floats:
        out = self.steps_after_pooling(self.pool(x, run), run)
        return softmax(out) if self.applies_softmax else out

    def on_body_of(self, model: "TextNetwork") -> "Embedder":
        return Embedder(
            model.inputs, model.layers, self, model.context_length, model.caveats, model.departures
        )


class Embedder(Network[TokenInputs, PooledHead]):
    """An embedding model, a reranker or a classifier."""

    @property
    def embedding(self) -> Weight:
        return self.inputs.embedding

    def with_embedding(self, table: Weight) -> "Embedder":
        inputs = replace(self.inputs, embedding=table)
        return Embedder(
            inputs, self.layers, self.head, self.context_length, self.caveats, self.departures
        )


TextNetwork: TypeAlias = Model | Embedder
