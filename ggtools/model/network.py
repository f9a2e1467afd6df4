"""A whole model: inputs, layers and a head."""

from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

import numpy as np

from ggtools.errors import GGToolsError
from ggtools.model.parts import ACTIVATIONS, Linear, Norm, Part, soft_cap
from ggtools.model.run import Run, Weight
from ggtools.quant.codec import Floats

DYNAMIC_ROPE = "dynamic RoPE"
NO_WINDOW = "no sliding window"


def look_up(table: Weight, ids: np.ndarray) -> Floats:
    unique, places = np.unique(ids, return_inverse=True)
    if unique[0] < 0 or unique[-1] >= table.tensor.rows:
        index = unique[0] if unique[0] < 0 else unique[-1]
        raise GGToolsError(f"{table.name} has {table.tensor.rows:,} rows, so none for id {index}")
    rows = np.concatenate([table.tensor.values(int(i), int(i) + 1) for i in unique])
    return rows[places.reshape(ids.shape)]


@dataclass(frozen=True)
class LayerInputs:
    """A second embedding, which gives every layer an input of its own."""

    table: Weight
    projection: Linear
    norm: Norm

    def compute(self, x: Floats, run: Run) -> Floats:
        projected = self.norm(self.projection(x, run) * x.shape[-1] ** -0.5, run)
        total = (projected + look_up(self.table, run.ids) * self.norm.size**0.5) * 0.5**0.5
        return np.asarray(total).reshape(*run.ids.shape, -1, self.norm.size)


@dataclass(frozen=True)
class LayerInput(Part):
    layer: int
    gate: Linear
    projection: Linear
    activation: str

    def __call__(self, x: Floats, run: Run) -> Floats:
        own = run.shared[LayerInputs][:, :, self.layer]
        return self.projection(ACTIVATIONS[self.activation](self.gate(x, run)) * own, run)


class Inputs(Protocol):
    """Turns whatever a run holds into the first layer's input."""

    def __call__(self, run: Run) -> Floats: ...


@dataclass(frozen=True)
class TokenInputs:
    embedding: Weight
    embedding_scale: float = 1.0
    positions: Weight | None = None
    layer_inputs: LayerInputs | None = None
    input_norm: Norm | None = None

    def summed(self, run: Run) -> Floats:
        x = look_up(self.embedding, run.ids) * self.embedding_scale
        if self.positions:
            x += look_up(self.positions, run.positions)
        return x

    def __call__(self, run: Run) -> Floats:
        x = self.input_norm(self.summed(run), run) if self.input_norm else self.summed(run)
        if self.layer_inputs:
            run.shared[LayerInputs] = self.layer_inputs.compute(x, run)
        return x


@dataclass(frozen=True)
class LanguageHead(Part):
    """Gives logits."""

    final_norm: Norm
    output: Linear
    logit_scale: float = 1.0
    final_soft_cap: float | None = None

    def __call__(self, x: Floats, run: Run) -> Floats:
        logits = self.output(self.final_norm(x, run), run)
        logits *= self.logit_scale
        return soft_cap(logits, self.final_soft_cap)


_Inputs = TypeVar("_Inputs", bound=Inputs, covariant=True)
_Head = TypeVar("_Head", bound=Part, covariant=True)


@dataclass(frozen=True)
class Network(Generic[_Inputs, _Head]):
    inputs: _Inputs
    layers: tuple[Part, ...]
    head: _Head
    context_length: int
    caveats: frozenset[str] = field(default=frozenset(), compare=False)
    """Features that a source uses and the parts leave out, or that the runtime lacks."""
    departures: frozenset[str] = field(default=frozenset(), compare=False)
    """Keys of a file that change what llama.cpp computes, in ways that the parts leave out."""

    def embed(self, run: Run) -> Floats:
        return self.inputs(run)

    def hidden(self, run: Run) -> Floats:
        """The output of the last layer."""
        x = self.embed(run)
        for layer in self.layers:
            x = layer(x, run)
        return x


class Model(Network[TokenInputs, LanguageHead]):
    """A language model: from token ids to logits."""

    @property
    def embedding(self) -> Weight:
        return self.inputs.embedding

    def logits(self, x: Floats, run: Run) -> Floats:
        return self.head(x, run)
