"""Qwen2, Qwen3 and Qwen3-MoE."""

from typing import Any

from ggtools.arch import decoder
from ggtools.arch.family import Blueprint, Family
from ggtools.formats.header import Header


def _qwen(plan: Blueprint) -> None:
    config = plan.config
    second, sparse = config.model_type == "qwen2", config.model_type == "qwen3_moe"
    decoder.draw_sizes(plan)
    decoder.draw_attention_keys(plan, any_head_size=not second)
    decoder.cap_to_window(plan)
    decoder.draw_ends(plan)
    if not second:
        plan.forbid("attention_bias")
    for layer in decoder.layers(plan):
        layer.norms(decoder.PRE_NORMS)
        layer.attention(bias=second)
        if not second:
            layer.head_norms()
        if sparse:
            layer.experts(config.count("moe_intermediate_size"))
        else:
            layer.feed_forward()


def _qwen3_moe(plan: Blueprint) -> None:
    config = plan.config
    if not config.flag("norm_topk_prob"):
        raise plan.refusal("norm_topk_prob", "always renormalizes the experts' weights")
    if config.count("decoder_sparse_step") != 1:
        raise plan.refusal("decoder_sparse_step", "has experts in every layer")
    plan.forbid("mlp_only_layers")
    _qwen(plan)
    decoder.draw_experts_keys(plan, config.count("moe_intermediate_size"))


def restore_experts(header: Header) -> dict[str, Any]:
    hidden = header.per_layer("expert_feed_forward_length")[0]
    return decoder.restore_decoder(header) | {"moe_intermediate_size": hidden}


FAMILIES = (
    Family("qwen2", "qwen2", _qwen, decoder.restore_decoder),
    Family("qwen3", "qwen3", _qwen, decoder.restore_decoder),
    Family(
        "qwen3_moe", "qwen3moe", _qwen3_moe, lambda h: restore_experts(h) | {"norm_topk_prob": True}
    ),
)
