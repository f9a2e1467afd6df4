"""Llama and its close relatives."""

from typing import Any

from ggtools.arch import decoder
from ggtools.arch.family import Blueprint, Family
from ggtools.formats.header import Header
from ggtools.source.rope import ORIGINAL_CONTEXT

_GRANITE_KEYS = {
    "logits_scaling": "logit_scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "attention_multiplier": "attention.scale",
}


def _llama(plan: Blueprint) -> None:
    config = plan.config
    decoder.draw_sizes(plan)
    decoder.draw_attention_keys(plan)
    decoder.cap_to_window(plan)
    decoder.draw_ends(plan)
    has_biases = config.model_type in ("llama", "granite", "smollm3")
    bias, mlp_bias = (has_biases and config.flag(key) for key in ("attention_bias", "mlp_bias"))
    for layer in decoder.layers(plan):
        layer.norms(decoder.PRE_NORMS)
        layer.attention(permute=True, bias=bias, output_bias=bias)
        if config.model_type == "mixtral":
            layer.experts(
                config.hidden, "block_sparse_moe", {"gate": "w1", "up": "w3", "down": "w2"}
            )
        else:
            layer.feed_forward(bias=mlp_bias)


def _mixtral(plan: Blueprint) -> None:
    _llama(plan)
    decoder.draw_experts_keys(plan)


def _granite(plan: Blueprint) -> None:
    _llama(plan)
    for setting, key in _GRANITE_KEYS.items():
        plan.set(key, plan.config.real(setting))  # llama.cpp would read a zero as "unset".


def _restore_granite(header: Header) -> dict[str, Any]:
    values = decoder.restore_decoder(header)
    unset = dict.fromkeys(_GRANITE_KEYS, 1.0) | {
        "attention_multiplier": max(values["head_dim"], 1) ** -0.5
    }
    return values | {
        name: header.real(key, 0) or unset[name] for name, key in _GRANITE_KEYS.items()
    }


def _smollm3(plan: Blueprint) -> None:
    config = plan.config
    plan.forbid("mlp_bias", "attention_bias")
    if config.rope_layers != [bool((i + 1) % 4) for i in range(config.layers)]:
        key = "no_rope_layers" if config.has("no_rope_layers") else "no_rope_layer_interval"
        raise plan.refusal(key, "always skips RoPE in every fourth layer")
    _llama(plan)


def _ministral3(plan: Blueprint) -> None:
    _llama(plan)
    stated = plan.config.rope().stated
    if beta := stated.real("llama_4_scaling_beta", 0, positive=False):
        plan.set("attention.temperature_scale", beta)
        plan.set("rope.scaling.original_context_length", stated.count(ORIGINAL_CONTEXT))


def _restore_ministral3(header: Header) -> dict[str, Any]:
    values = decoder.restore_decoder(header)
    original = header.count("rope.scaling.original_context_length", header.count("context_length"))
    values["rope_parameters"] = (values.pop("rope_scaling") or {"rope_type": "default"}) | {
        "rope_theta": values.pop("rope_theta"),
        "llama_4_scaling_beta": header.real("attention.temperature_scale", 0),
        ORIGINAL_CONTEXT: original,
    }
    return values


def _olmo2(plan: Blueprint) -> None:
    config = plan.config
    plan.forbid("attention_bias")
    decoder.draw_sizes(plan)
    decoder.draw_attention_keys(plan, any_head_size=False)
    decoder.draw_ends(plan, head_required=True)
    for layer in decoder.layers(plan):
        layer.norms(decoder.POST_NORMS)
        layer.attention()
        layer.norms({"self_attn.q_norm": "attn_q_norm"})
        layer.norms(
            {"self_attn.k_norm": "attn_k_norm"}, size=config.kv_heads() * config.head_size()
        )
        layer.feed_forward()


def _without_window(header: Header) -> dict[str, Any]:
    return decoder.restore_decoder(header) | {"sliding_window": None}


FAMILIES = (
    Family("mixtral", "llama", _mixtral, _without_window, lambda h: h.count("expert_count", 0) > 0),
    Family("llama", "llama", _llama, decoder.restore_decoder),
    Family("mistral", "llama", _llama, _without_window),
    Family("ministral3", "mistral3", _ministral3, _restore_ministral3),
    Family("granite", "granite", _granite, _restore_granite),
    Family("smollm3", "smollm3", _smollm3, decoder.restore_decoder),
    Family(
        "olmo2",
        "olmo2",
        _olmo2,
        decoder.restore_decoder,
        lambda h: "attention.sliding_window" not in h,
    ),
)
