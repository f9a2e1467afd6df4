"""Gradients through the forward pass's parts, to learn which outputs the predictions depend on.

`back(part, x, g, run)` turns the gradient g at a part's output into that at its input x. They
only rank tensors by sensitivity, so small paths (routers, gates, a recurrence) are approximated.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import singledispatch

import numpy as np

from ggtools.model.attention import Attention
from ggtools.model.delta_net import DeltaNet
from ggtools.model.network import LayerInput, LayerInputs
from ggtools.model.parts import (
    ACTIVATIONS,
    Chain,
    Experts,
    FeedForward,
    Gated,
    Linear,
    Norm,
    Part,
    Residual,
    Scale,
    Sum,
    sigmoid,
    silu,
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


def _slope(function: Callable[[Floats], Floats], x: Floats) -> Floats:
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
    g = g.reshape(-1, part.size)
    rows = rows - rows.mean(axis=1, keepdims=True) if part.centered else rows
    g = g * part.weight.tensor.array() if part.weight else g
    variance = np.square(rows).mean(axis=1, keepdims=True) + part.norm_epsilon
    g = (g - rows * ((g * rows).mean(axis=1, keepdims=True) / variance)) / np.sqrt(variance)
    return np.asarray(g - g.mean(axis=1, keepdims=True) if part.centered else g).reshape(x.shape)


@back.register
def _(part: Scale, x: Floats, g: Floats, run: Tracing) -> Floats:
    return part(g, run)


@back.register
def _(part: Activation, x: Floats, g: Floats, run: Tracing) -> Floats:
    return g * _slope(lambda values: part(values, run), x)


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
    total = back(part.up, x, g * _slope(lambda u: part.combine(gate, u), up), run)
    if part.gate and gate is not None:
        total += back(part.gate, x, g * _slope(lambda v: part.combine(v, up), gate), run)
    return total


@back.register
def _(part: Experts, x: Floats, g: Floats, run: Tracing) -> Floats:
    flat = x.reshape(-1, x.shape[-1])
    g = g.reshape(-1, x.shape[-1])
    seen = part.input_norm(flat, run) if part.input_norm else flat
    total = np.zeros_like(g)
    for expert, tokens, shares in part.route(flat, run):
        total[tokens] += back(part.expert(expert), seen[tokens], g[tokens] * shares, run)
    return (back(part.input_norm, flat, total, run) if part.input_norm else total).reshape(x.shape)


@back.register
def _(part: LayerInput, x: Floats, g: Floats, run: Tracing) -> Floats:
    own = run.shared[LayerInputs][:, :, part.layer]
    gate = part.gate(x, run)
    activation = ACTIVATIONS[part.activation]
    g = back(part.projection, activation(gate) * own, g, run)
    return back(part.gate, x, g * own * _slope(activation, gate), run)


@back.register
def _(part: Attention, x: Floats, g: Floats, run: Tracing) -> Floats:
    queries, (keys, values) = part.queries(x, run), part.keys_and_values(x, run)
    mixed = part.mix(queries, keys, values, run)
    opening = sigmoid(part.gate(x, run)) if part.gate else np.float32(1)
    g = back(part.output, mixed * opening, g, run)
    total = (
        back(part.gate, x, g * mixed * opening * (1 - opening), run)
        if part.gate
        else np.zeros_like(x)
    )
    g = (g * opening).reshape(queries.shape)
    to_queries = np.empty_like(queries)
    to_keys = np.empty_like(keys)
    to_values = np.empty_like(values)

    def one(s: int) -> None:
        # Axes: KV head, query head within it, position, and then position or size.
        shares = part.shares(queries[s], keys[s], run.positions)
        q = queries[s].transpose(1, 2, 0, 3)
        wanted = g[s].transpose(1, 2, 0, 3)
        k = keys[s].swapaxes(0, 1)[:, None]
        v = values[s].swapaxes(0, 1)[:, None]
        scores = wanted @ v.swapaxes(2, 3)
        scores -= np.vecdot(scores, shares)[..., None]
        scores *= shares
        to_queries[s] = (scores @ k).transpose(2, 0, 1, 3)
        to_keys[s] = (scores.swapaxes(2, 3) @ q).sum(axis=1).swapaxes(0, 1)
        to_values[s] = (shares.swapaxes(2, 3) @ wanted).sum(axis=1).swapaxes(0, 1)

    for_each(one, range(len(x)), run.threads)

    def through(linear: Linear, norm: Norm | None, heads: Floats, rotated: bool) -> Floats:
        heads = heads.reshape(*x.shape[:2], -1, part.head_size)
        flat = (part.rotate(heads, run, -1) if rotated else heads).reshape(*x.shape[:2], -1)
        flat = back(norm, linear(x, run), flat, run) if norm else flat
        if rotated and (part.value or linear is part.query):
            run.on_heads(linear.weight, flat.reshape(-1, *heads.shape[2:]))
        return back(linear, x, flat, run)

    total += through(part.query, part.query_norm, to_queries * part.attention_scale, True)
    if part.kv_source_layer is not None:
        # Layers that share keys and values pass their gradients down.
        later = run.shared.pop(("gradient", part.kv_source_layer), (0, 0))
        to_keys = to_keys + later[0]
        to_values = to_values + later[1]
        if part.key is None:
            run.shared["gradient", part.kv_source_layer] = to_keys, to_values
    if part.key:
        total += through(part.key, part.key_norm, to_keys, True)
        total += through(part.value or part.key, part.value_norm, to_values, False)
    return total


@back.register
def _(part: DeltaNet, x: Floats, g: Floats, run: Tracing) -> Floats:
    """As if each position read back only its own value, and queries and keys mattered as much."""
    mixed = part.mixed(x, run)
    gate = part.gate(x, run)
    recalled = part.recall(x, run)
    g = back(part.output, recalled * silu(gate), g, run)
    values = slice(-recalled.shape[-1], None)
    to_mixed = np.zeros_like(mixed)
    to_mixed[..., values] = back(part.norm, mixed[..., values], g * silu(gate), run) * 2**0.5
    return back(part.mixed, x, to_mixed, run) + back(
        part.gate, x, g * recalled * _slope(silu, gate), run
    )
