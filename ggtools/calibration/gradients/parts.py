"""Going backward through the parts that treat each token alone."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import singledispatch

import numpy as np

from ggtools.model.experts import Experts
from ggtools.model.network import LayerInput, LayerInputs
from ggtools.model.parts import (
    ACTIVATIONS,
    Chain,
    FeedForward,
    Gated,
    Linear,
    Norm,
    Part,
    Residual,
    Scale,
    Sum,
    sigmoid,
)
from ggtools.model.pooling import Activation, PooledHead
from ggtools.model.run import Run, Weight
from ggtools.parallel import for_each
from ggtools.quant.codec import Floats

_STEP = 1e-2


@dataclass
class Tracing(Run):
    """A run that remembers a layer's products, since going backward needs them again."""

    on_gradient: Callable[[Weight, Floats, Floats, Floats], None] = lambda *_: None
    """Is shown each weight's inputs, the gradient at its outputs, and that at its inputs."""
    on_heads: Callable[[Weight, Floats], None] = lambda *_: None
    """Is shown the gradient at a query or key projection's outputs, as (tokens, heads, size)."""
    products: dict[object, Floats] = field(default_factory=dict)

    def multiply(self, weight: Weight, x: Floats) -> Floats:
        if weight.expert is not None:
            return super().multiply(weight, x)
        if weight.tensor not in self.products:
            self.products[weight.tensor] = super().multiply(weight, x)
        return self.products[weight.tensor].copy()


@singledispatch
def back(part: Part, x: Floats, g: Floats, run: Tracing) -> Floats:
    raise NotImplementedError(type(part).__name__)


def slope(function: Callable[[Floats], Floats], x: Floats) -> Floats:
    return (function(x + _STEP) - function(x - _STEP)) / (2 * _STEP)


@back.register
def _(part: Linear, x: Floats, g: Floats, run: Tracing) -> Floats:
    tensor = part.weight.tensor
    flat = g.reshape(-1, g.shape[-1])
    out = np.zeros((len(flat), tensor.columns), np.float32)
    halves = slice(0, tensor.columns // 2), slice(tensor.columns // 2, None)
    for start, stop in tensor.chunks(1 << 23):
        rows = flat[:, start:stop]
        values = tensor.values(start, stop)

        def add(half: slice, rows: Floats = rows, values: Floats = values) -> None:
            out[:, half] += rows @ values[:, half]

        for_each(add, halves, min(run.threads, 2))
    run.on_gradient(part.weight, x.reshape(out.shape), flat, out)
    return out.reshape(x.shape)


@back.register
def _(part: Norm, x: Floats, g: Floats, run: Tracing) -> Floats:
    rows = x.reshape(-1, part.size)
    g = part.weighted(g.copy()).reshape(-1, part.size)
    rows = rows - rows.mean(axis=1, keepdims=True) if part.centered else rows
    variance = np.square(rows).mean(axis=1, keepdims=True) + part.norm_epsilon
    g = (g - rows * ((g * rows).mean(axis=1, keepdims=True) / variance)) / np.sqrt(variance)
    return np.asarray(g - g.mean(axis=1, keepdims=True) if part.centered else g).reshape(x.shape)


@back.register
def _(part: Scale, x: Floats, g: Floats, run: Tracing) -> Floats:
    return part(g, run)


@back.register
def _(part: Activation, x: Floats, g: Floats, run: Tracing) -> Floats:
    return g * slope(lambda values: part(values, run), x)


@back.register
def _(part: PooledHead, x: Floats, g: Floats, run: Tracing) -> Floats:
    """From before any softmax."""
    if part.steps_after_pooling.steps:
        g = back(part.steps_after_pooling, part.pool(x, run), g, run)
    if part.pooling != "none":
        g = part.token_shares(x.shape[1])[:, None] * g[:, None]
    g = g.reshape(x.shape)
    return back(part.final_norm, x, g, run) if part.final_norm else g


@back.register
def _(part: Chain, x: Floats, g: Floats, run: Tracing) -> Floats:
    inputs = [x]
    for step in part.steps[:-1]:
        inputs.append(step(inputs[-1], run))
    for step in reversed(part.steps):
        g = back(step, inputs.pop(), g, run)
    return g


@back.register
def _(part: Residual, x: Floats, g: Floats, run: Tracing) -> Floats:
    return g + back(part.branch, x, g * part.residual_scale, run)


@back.register
def _(part: Sum, x: Floats, g: Floats, run: Tracing) -> Floats:
    return back(part.first, x, g, run) + back(part.second, x, g, run)


@back.register
def _(part: Gated, x: Floats, g: Floats, run: Tracing) -> Floats:
    return back(part.body, x, g * sigmoid(part.gate(x, run)), run)


@back.register
def _(part: FeedForward, x: Floats, g: Floats, run: Tracing) -> Floats:
    up = part.up(x, run)
    gate = part.gate(x, run) if part.gate else None
    g = back(part.down, part.combine(gate, up), g, run)
    total = back(part.up, x, g * slope(lambda u: part.combine(gate, u), up), run)
    if part.gate and gate is not None:
        total += back(part.gate, x, g * slope(lambda v: part.combine(v, up), gate), run)
    return total


@back.register
def _(part: Experts, x: Floats, g: Floats, run: Tracing) -> Floats:
    flat = x.reshape(-1, x.shape[-1])
    g = g.reshape(-1, g.shape[-1])
    seen = part.input_step(flat, run) if part.input_step else flat
    total = np.zeros_like(g)
    for expert, tokens, shares in part.route(flat, run):
        total[tokens] += back(part.expert(expert), seen[tokens], g[tokens] * shares, run)
    return (back(part.input_step, flat, total, run) if part.input_step else total).reshape(x.shape)


@back.register
def _(part: LayerInput, x: Floats, g: Floats, run: Tracing) -> Floats:
    own = run.shared[LayerInputs][:, :, part.layer]
    gate = part.gate(x, run)
    activation = ACTIVATIONS[part.activation]
    g = back(part.projection, activation(gate) * own, g, run)
    return back(part.gate, x, g * own * slope(activation, gate), run)
