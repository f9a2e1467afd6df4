"""The simple parts of a model. Each field is a setting, a weight or another part."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from ggtools.model.run import Route, Run, Weight
from ggtools.quant.codec import Floats
from ggtools.tensors import select_rows


class Part:
    def __call__(self, x: Floats, run: Run) -> Floats:
        raise NotImplementedError

    def in_convention_of(self, other: Self) -> Self:
        """For comparing: the same part, with its rows in the order in which `other` has them."""
        return self


def sigmoid(x: Floats) -> Floats:
    out = np.negative(x)
    np.exp(out, out=out)
    out += 1
    return np.reciprocal(out, out=out)


def silu(x: Floats) -> Floats:
    out = sigmoid(x)
    out *= x
    return out


def _gelu_tanh(x: Floats) -> Floats:
    return x * sigmoid(x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi))


def _gelu(x: Floats) -> Floats:
    return np.asarray(x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2, np.float32)


def softmax(x: Floats) -> Floats:
    out: Floats = x - x.max(axis=-1, keepdims=True)
    np.exp(out, out=out)
    out /= out.sum(axis=-1, keepdims=True)
    return out


def soft_cap(x: Floats, cap: float | None) -> Floats:
    return np.tanh(x / cap) * cap if cap else x


ACTIVATIONS: dict[str, Callable[[Floats], Floats]] = {
    "silu": silu,
    "gelu_tanh": _gelu_tanh,
    "gelu": _gelu,
    "relu": lambda x: np.maximum(x, 0),
    "relu2": lambda x: np.square(np.maximum(x, 0)),
}
CLAMPED_SWIGLU = "clamped_swiglu"


@dataclass(frozen=True)
class Linear(Part):
    weight: Weight
    bias: Weight | None = None

    def __call__(self, x: Floats, run: Run) -> Floats:
        out = run.multiply(self.weight, x)
        if self.bias:
            out += self.bias.tensor.array()
        return out

    def by_expert(self, x: Floats, routes: Sequence[Route], run: Run) -> Floats:
        """For a stack of experts' projections."""
        out = run.multiply_experts(self.weight, x, routes)
        if self.bias:
            biases = self.bias.tensor.array()
            for route in routes:
                out[route.rows] += biases[route.expert]
        return out

    def mapped(self, change: Callable[[Weight], Weight]) -> "Linear":
        return Linear(change(self.weight), self.bias and change(self.bias))

    def selected(self, period: int, rows: Sequence[int]) -> "Linear":
        """The projection to these of every `period` outputs."""
        return self.mapped(lambda w: Weight(w.name, select_rows(w.tensor, period, rows)))

    def split(self, *heights: int) -> list["Linear"]:
        """The projections that are stored one above the other in this one."""

        def cut(top: int, height: int) -> Linear:
            return self.mapped(lambda w: Weight(w.name, w.tensor.part(top, top + height)))

        return [cut(sum(heights[:i]), height) for i, height in enumerate(heights)]

    def unzip(self, run: int) -> list["Linear"]:
        """The two projections that take turns in this one, `run` rows at a time."""
        return [self.selected(2 * run, range(first, first + run)) for first in (0, run)]


@dataclass(frozen=True)
class Norm(Part):
    """RMS norm, or LayerNorm if `centered`, over each run of `size` values."""

    size: int
    norm_epsilon: float
    weight: Weight | None = None
    bias: Weight | None = None
    centered: bool = False
    runtime_epsilon: float | None = field(default=None, compare=False)
    """In a source: what llama.cpp uses in its place, if it has no key for this norm's own."""

    def _epsilon(self, rows: int, run: Run) -> float | Floats:
        if self.runtime_epsilon is None or run.as_runtime is None:
            return self.norm_epsilon
        each = np.where(run.as_runtime, self.runtime_epsilon, self.norm_epsilon)
        return each.astype(np.float32).repeat(rows // len(each))[:, None]

    def weighted(self, x: Floats) -> Floats:
        """In place. The weight may span several runs."""
        if self.weight:
            rows = x.reshape(-1, self.weight.tensor.count)
            rows *= self.weight.tensor.array()
        return x

    def __call__(self, x: Floats, run: Run) -> Floats:
        out: Floats = x.reshape(-1, self.size)
        if self.centered:
            out = out - out.mean(axis=1, keepdims=True)
        squares = np.einsum("ij,ij->i", out, out)[:, None]
        spread = np.sqrt(squares / self.size + self._epsilon(len(out), run))
        out = self.weighted(np.divide(out, spread, order="C"))
        if self.bias:
            out += self.bias.tensor.array()
        return np.reshape(out, x.shape)


@dataclass(frozen=True)
class Scale(Part):
    weight: Weight | None = None
    multiplier: float = 1.0

    def __call__(self, x: Floats, run: Run) -> Floats:
        return x * (
            self.weight.tensor.array() * self.multiplier if self.weight else self.multiplier
        )


@dataclass(frozen=True)
class Chain(Part):
    steps: tuple[Part, ...]

    def __call__(self, x: Floats, run: Run) -> Floats:
        for step in self.steps:
            x = step(x, run)
        return x


def chain(*steps: Part | None) -> Chain:
    return Chain(tuple(step for step in steps if step))


@dataclass(frozen=True)
class Sum(Part):
    first: Part
    second: Part

    def __call__(self, x: Floats, run: Run) -> Floats:
        return self.first(x, run) + self.second(x, run)


@dataclass(frozen=True)
class Residual(Part):
    branch: Part
    residual_scale: float = 1.0

    def __call__(self, x: Floats, run: Run) -> Floats:
        update = self.branch(x, run)
        return x + (update if self.residual_scale == 1 else update * self.residual_scale)


@dataclass(frozen=True)
class Gated(Part):
    body: Part
    gate: Linear

    def __call__(self, x: Floats, run: Run) -> Floats:
        return self.body(x, run) * sigmoid(self.gate(x, run))


@dataclass(frozen=True)
class FeedForward(Part):
    gate: Linear | None
    up: Linear
    down: Linear
    activation: str

    def combine(self, gate: Floats | None, up: Floats) -> Floats:
        if gate is None:
            return ACTIVATIONS[self.activation](up)
        if self.activation == CLAMPED_SWIGLU:
            gate = np.minimum(gate, 7)
            return (np.clip(up, -7, 7) + 1) * gate * sigmoid(1.702 * gate)
        out = ACTIVATIONS[self.activation](gate)
        out *= up
        return out

    def __call__(self, x: Floats, run: Run) -> Floats:
        return self.down(
            self.combine(self.gate(x, run) if self.gate else None, self.up(x, run)), run
        )
