"""Going backward through the parts that mix tokens."""

import numpy as np

from ggtools.calibration.gradients.parts import Tracing, back, slope
from ggtools.model.attention import Attention
from ggtools.model.convolution import ShortConvolution, convolve
from ggtools.model.delta_net import DeltaNet
from ggtools.model.latent_attention import LatentAttention, for_each_head
from ggtools.model.mamba import Mamba2, scan
from ggtools.model.parts import Linear, Norm, silu
from ggtools.model.run import Run, Weight
from ggtools.parallel import for_each
from ggtools.quant.codec import Floats


def _through_mixing(
    part: Attention, queries: Floats, keys: Floats, values: Floats, g: Floats, run: Run
) -> tuple[Floats, Floats, Floats]:
    """The gradients at the queries, keys and values."""
    g = g.reshape(queries.shape)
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

    for_each(one, range(len(g)), run.threads)
    return to_queries, to_keys, to_values


@back.register
def _(part: Attention, x: Floats, g: Floats, run: Tracing) -> Floats:
    queries = part.queries(x, run)
    keys, values = part.keys_and_values(x, run)
    mixed = part.mix(queries, keys, values, run)
    opening = part.opening(part.gate, x, run) if part.gate else np.float32(1)
    g = back(part.output, mixed * opening, g, run) * opening
    total = np.zeros_like(x)
    if part.gate:
        by_gate = (g * mixed * (1 - opening)).reshape(
            *x.shape[:2], part.gate.weight.tensor.rows, -1
        )
        total += back(part.gate, x, by_gate.sum(axis=-1), run)
    to_queries, to_keys, to_values = _through_mixing(part, queries, keys, values, g, run)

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
        part.gate, x, g * recalled * slope(silu, gate), run
    )


def _through_heads(stack: Linear, heads: Floats, g: Floats, run: Tracing) -> Floats:
    def through(head: int) -> Floats:
        matrix = Linear(stack.weight.of_expert(head))
        return back(matrix, heads[:, :, head], g[:, :, head], run)

    return np.stack([through(head) for head in range(heads.shape[2])], axis=2)


@back.register
def _(part: LatentAttention, x: Floats, g: Floats, run: Tracing) -> Floats:
    assert part.key
    flat = (*x.shape[:2], -1)
    queries = part.queries(x, run)
    keys, _ = part.keys_and_values(x, run)
    latents = part.latents(part.mix(queries, keys, keys, run))
    values = for_each_head(part.latent_to_value, latents, run)
    g = back(part.output, values.reshape(flat), g, run).reshape(values.shape)
    to_mixed = np.zeros_like(queries)
    to_mixed[:, :, 0, :, part.rotated_size :] = _through_heads(
        part.latent_to_value, latents, g, run
    )
    to_queries, to_keys, to_values = _through_mixing(part, queries, keys, keys, to_mixed, run)

    def joined(to_plain: Floats, to_rotated: Floats) -> Floats:
        return np.concatenate([to_plain, part.rotate(to_rotated, run, -1)], axis=-1).reshape(flat)

    to_rotated, to_latent = np.split(to_keys + to_values, [part.rotated_size], axis=-1)
    to_latent = back(part.latent_norm, part.split(part.key(x, run), 1)[0], to_latent, run)
    total = back(part.key, x, joined(to_latent, to_rotated), run)

    to_queries = to_queries[:, :, 0] * part.attention_scale
    to_rotated, to_latent = np.split(to_queries, [part.rotated_size], axis=-1)
    seen = part.query_step(x, run) if part.query_step else x
    plain = part.split(part.query(seen, run), part.head_count)[0]
    to_plain = _through_heads(part.query_to_latent, plain, to_latent, run)
    g = back(part.query, seen, joined(to_plain, to_rotated), run)
    return total + (back(part.query_step, x, g, run) if part.query_step else g)


def _through_convolution(kernel: Weight, g: Floats, run: Run) -> Floats:
    """It is the same convolution, backward in time."""
    return convolve(kernel, g[:, ::-1], run)[:, ::-1]


@back.register
def _(part: ShortConvolution, x: Floats, g: Floats, run: Tracing) -> Floats:
    before, after, values = np.split(part.projection(x, run), 3, axis=-1)
    convolved = convolve(part.convolution, before * values, run)
    g = back(part.output, after * convolved, g, run)
    to_inputs = _through_convolution(part.convolution, g * after, run)
    to_parts = to_inputs * values, g * convolved, to_inputs * before
    return back(part.projection, x, np.concatenate(to_parts, axis=-1), run)


@back.register
def _(part: Mamba2, x: Floats, g: Floats, run: Tracing) -> Floats:
    """Through the gate and the values. For those, the scan is the same backward in time."""
    signals = part.signals(x, run)
    recalled = part.recall(signals, run)
    gated = recalled * silu(signals.gate)
    g = back(part.output, part.norm(gated, run) if part.norm else gated, g, run)
    g = back(part.norm, gated, g, run) if part.norm else g
    to_recalled = part.by_head(g * silu(signals.gate))

    later_fading = np.roll(part.fading(signals), -1, axis=-1)
    inputs = to_recalled, signals.queries, signals.keys, later_fading
    values, keys, queries, fading = (np.flip(each, 3) for each in inputs)
    state = np.zeros((*to_recalled.shape[:3], part.state_size, to_recalled.shape[-1]), np.float32)
    to_written = np.flip(scan(values, keys, queries, fading, state), 3)
    to_values = to_written * signals.steps + to_recalled * part.of_heads(part.skip)

    inner = recalled.shape[-1]
    to_convolved = np.zeros_like(signals.convolved)
    to_convolved[..., :inner] = part.by_position(to_values)
    to_convolved *= slope(silu, signals.convolved)
    to_parts = (
        g * recalled * slope(silu, signals.gate),
        _through_convolution(part.convolution, to_convolved, run),
        np.zeros((*x.shape[:2], part.decay.tensor.count), np.float32),
    )
    return back(part.projection, x, np.concatenate(to_parts, axis=-1), run)
