"""Qwen3.5 and Qwen3.5-MoE: gated linear attention between full layers."""

from typing import Any

import numpy as np

from ggtools.arch import decoder
from ggtools.arch.family import Blueprint, Family
from ggtools.arch.qwen import restore_experts
from ggtools.arch.rules import PLUS_ONE, Transform, reorder
from ggtools.formats.header import Header
from ggtools.quant.codec import Floats
from ggtools.source.config import LINEAR
from ggtools.tensors import Rearranged, Reshaped

_KEYS = {
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_value_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}


def _decay(log_rate: Floats) -> Floats:
    return -np.exp(log_rate)


def _log_rate(decay: Floats) -> Floats:
    return np.log(-decay)


def _linear_attention(layer: decoder.Layer) -> None:
    config = layer.plan.config
    taps, size, _, key_heads, heads = map(config.count, _KEYS)
    keys, values, width = 2 * key_heads * size, heads * size, config.width
    # transformers keeps the value heads of one key head together; llama.cpp deals them out.
    order = np.arange(heads).reshape(key_heads, -1).T.ravel()
    rows = (order[:, None] * size + np.arange(size)).ravel()
    by_head, by_value = reorder(order.tolist()), reorder(rows.tolist())
    mixed = reorder([*range(keys), *(keys + rows)])
    convolution = Transform(
        lambda tensor: mixed.forward(Reshaped(tensor, (keys + values, taps))),
        lambda tensor: Reshaped(mixed.backward(tensor), (keys + values, 1, taps)),
    )
    decay = Transform(
        lambda tensor: by_head.forward(Rearranged(tensor, tensor.shape, _decay)),
        lambda tensor: Rearranged(by_head.backward(tensor), tensor.shape, _log_rate),
    )
    layer.linear("linear_attn.in_proj_qkv", "attn_qkv", (keys + values, width), rows=mixed)
    layer.linear("linear_attn.in_proj_z", "attn_gate", (values, width), rows=by_value)
    layer.linear("linear_attn.in_proj_a", "ssm_alpha", (heads, width), rows=by_head)
    layer.linear("linear_attn.in_proj_b", "ssm_beta", (heads, width), rows=by_head)
    layer.linear("linear_attn.norm", "ssm_norm", (size,))
    layer.linear(
        "linear_attn.out_proj", "ssm_out", (width, values), rows=reorder(rows.tolist(), -1)
    )
    layer.add("linear_attn.A_log", "ssm_a", (heads,), decay)
    layer.add("linear_attn.dt_bias", "ssm_dt.bias", (heads,), by_head)
    shape, stored = (keys + values, taps), (keys + values, 1, taps)
    layer.add("linear_attn.conv1d.weight", "ssm_conv1d.weight", shape, convolution, stored)


def _sparse_feed_forward(layer: decoder.Layer) -> None:
    config = layer.plan.config
    layer.experts(config.count("moe_intermediate_size"))
    shared = config.count("shared_expert_intermediate_size")
    layer.feed_forward(shared, module="mlp.shared_expert", suffix="_shexp")
    flat, stored = (config.width,), (1, config.width)
    squeeze = Transform(lambda row: row.window(0, flat), lambda row: row.window(0, stored))
    layer.add("mlp.shared_expert_gate.weight", "ffn_gate_inp_shexp.weight", flat, squeeze, stored)


def _qwen35(plan: Blueprint) -> None:
    config, sparse = plan.config, plan.architecture == "qwen35moe"
    _, key_size, size, key_heads, heads = map(config.count, _KEYS)
    if key_size != size:
        raise plan.refusal("linear_value_head_dim", "needs it to equal linear_key_head_dim")
    if heads % key_heads or heads * size > 1 << 20:
        raise config.error("linear_num_value_heads", "which does not fit the key heads")
    plan.forbid("attention_bias")
    shared = config.count("shared_expert_intermediate_size") if sparse else None
    decoder.draw_sizes(plan, hidden=shared)
    decoder.draw_attention_keys(plan, partial_rope=True)
    sections = config.rope().stated.items("mrope_section", int) or [11, 11, 10]
    plan.set("rope.dimension_sections", [*sections, 0, 0, 0][:4])
    plan.set("full_attention_interval", decoder.period_of(plan))
    plan.set("ssm.inner_size", heads * size)
    for setting, key in _KEYS.items():
        plan.set(key, config.count(setting))
    if shared:
        decoder.draw_experts_keys(plan, config.count("moe_intermediate_size"))
        plan.set("expert_shared_feed_forward_length", shared)

    decoder.draw_ends(plan, PLUS_ONE)
    for layer in decoder.layers(plan):
        layer.norms(decoder.RENAMED_PRE_NORMS, PLUS_ONE)
        if config.layer_types[layer.index] == LINEAR:
            _linear_attention(layer)
        else:
            layer.attention(gated=True)
            layer.head_norms(PLUS_ONE)
        if sparse:
            _sparse_feed_forward(layer)
        else:
            layer.feed_forward()


def _restore(header: Header) -> dict[str, Any]:
    if header.architecture == "qwen35moe":
        values = restore_experts(header)
        values["shared_expert_intermediate_size"] = header.count(
            "expert_shared_feed_forward_length"
        )
    else:
        values = decoder.restore_decoder(header)
    values["rope_parameters"] = (values.pop("rope_scaling") or {"rope_type": "default"}) | {
        "rope_theta": values.pop("rope_theta"),
        "partial_rotary_factor": values.setdefault("partial_rotary_factor", 1.0),
        "mrope_section": header.items("rope.dimension_sections", "INT32", "UINT32")[:3],
    }
    interval = header.count("full_attention_interval", 4)
    values["layer_types"] = decoder.restore_pattern(header, interval, LINEAR)
    return values | {setting: header.count(key) for setting, key in _KEYS.items()}


FAMILIES = (
    Family("qwen3_5_text", "qwen35", _qwen35, _restore),
    Family("qwen3_5_moe_text", "qwen35moe", _qwen35, _restore),
)
