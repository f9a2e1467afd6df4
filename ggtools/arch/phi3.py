"""Phi-3, whose projections stay fused."""

from typing import Any

from ggtools.arch import decoder
from ggtools.arch.family import Blueprint, Family
from ggtools.formats.header import Header
from ggtools.source.rope import ORIGINAL_CONTEXT


def _phi3(plan: Blueprint) -> None:
    config = plan.config
    decoder.draw_sizes(plan)
    decoder.draw_attention_keys(plan, partial_rope=True, any_head_size=False)
    decoder.cap_to_window(plan)
    plan.set("attention.sliding_window", 0)  # Older runtimes demand the key; 0 is "none".
    decoder.draw_ends(plan)
    width, fused = config.width, (config.heads + 2 * config.kv_heads()) * config.head_size()
    for layer in decoder.layers(plan):
        layer.norms(decoder.PRE_NORMS)
        layer.linear("self_attn.qkv_proj", "attn_qkv", (fused, width))
        layer.linear("self_attn.o_proj", "attn_output", (width, width))
        layer.linear("mlp.gate_up_proj", "ffn_up", (2 * config.hidden, width))
        layer.linear("mlp.down_proj", "ffn_down", (width, config.hidden))


def _restore(header: Header) -> dict[str, Any]:
    values = decoder.restore_decoder(header)
    scaling = values["rope_scaling"] or {}
    original = scaling.get(ORIGINAL_CONTEXT, values["max_position_embeddings"])
    window = header.count("attention.sliding_window", 0)
    return values | {ORIGINAL_CONTEXT: original, "sliding_window": window or None}


FAMILIES = (Family("phi3", "phi3", _phi3, _restore),)
