"""Gemma, Gemma 2 and Gemma 3. Their norms are stored less one."""

from typing import Any

from ggtools.arch import decoder
from ggtools.arch.family import Blueprint, Family
from ggtools.arch.rules import PLUS_ONE
from ggtools.errors import GGToolsError
from ggtools.formats.header import Header
from ggtools.source.config import FULL, SLIDING

SANDWICH_NORMS = {
    "input_layernorm": "attn_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    **decoder.POST_NORMS,
}
_LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}
_USUAL_PERIOD = {"gemma2": 2, "gemma3": 6}
_CAPS = ("attn_logit_softcapping", "final_logit_softcapping")


def _query_scalar(architecture: str, layers: int, width: int, heads: int, head_size: int) -> int:
    """llama.cpp has no key for it, and tells the one model that differs by its depth."""
    return width // max(heads, 1) if layers == _LAYERS_OF_27B[architecture] else head_size


def _gemma(plan: Blueprint) -> None:
    plan.forbid("attention_bias")
    if plan.has_head and plan.architecture != "gemma3":
        if plan.config.untied_by_adapter:
            raise GGToolsError(
                "the adapter makes the head differ from the embedding, but llama.cpp's "
                f"{plan.architecture} has one matrix for both. Train it with "
                "ensure_weight_tying=True, or leave embed_tokens and lm_head out of it"
            )
        raise plan.refusal("tie_word_embeddings", "cannot load a head apart from the embedding")
    decoder.draw_sizes(plan, "gelu_tanh")
    decoder.draw_attention_keys(plan)
    decoder.draw_ends(plan, PLUS_ONE)
    for layer in decoder.layers(plan):
        layer.norms(decoder.PRE_NORMS if plan.architecture == "gemma" else SANDWICH_NORMS, PLUS_ONE)
        layer.attention()
        if plan.architecture == "gemma3":
            layer.head_norms(PLUS_ONE)
        layer.feed_forward()


def _windowed(plan: Blueprint) -> None:
    _gemma(plan)
    config = plan.config
    sizes = config.layers, config.width, config.heads, config.head_size()
    if config.real("query_pre_attn_scalar") != (fixed := _query_scalar(plan.architecture, *sizes)):
        raise plan.refusal("query_pre_attn_scalar", f"always uses {fixed} for this model")
    plan.set("attention.sliding_window", config.count("sliding_window", config.context))
    period, usual = decoder.period_of(plan), _USUAL_PERIOD[plan.architecture]
    if min(period, config.layers + 1) != min(usual, config.layers + 1):
        plan.set("attention.sliding_window_pattern", period)


def _gemma2(plan: Blueprint) -> None:
    _windowed(plan)
    for key in _CAPS:
        if not plan.config.has(key):
            raise plan.refusal(key, "always applies this cap")
        plan.set(key, plan.config.real(key))


def _gemma3(plan: Blueprint) -> None:
    _windowed(plan)
    config = plan.config
    plan.forbid("attn_logit_softcapping")
    if config.has("final_logit_softcapping"):
        plan.set("final_logit_softcapping", config.real("final_logit_softcapping"))
    local = config.rope_of(SLIDING, config.head_size())
    if local.kind != "default":
        raise local.stated.error("rope_type", "but llama.cpp never scales RoPE in sliding layers")
    if "gemma3.rope.scaling.attn_factor" in plan.keys:
        stated = config.rope_of(FULL, config.head_size()).stated
        raise stated.error("attention_factor", "which llama.cpp would apply to sliding layers too")
    plan.set("rope.freq_base_swa", local.theta)


def _restore_windowed(header: Header) -> dict[str, Any]:
    values, architecture = decoder.restore_decoder(header), header.architecture
    sizes = header.layers, values["hidden_size"], values["num_attention_heads"], values["head_dim"]
    window = header.count("attention.sliding_window", 4096 if architecture == "gemma2" else 0)
    period = header.count("attention.sliding_window_pattern", _USUAL_PERIOD[architecture])
    values |= {
        "query_pre_attn_scalar": _query_scalar(architecture, *sizes),
        "sliding_window": window or values["max_position_embeddings"],
        "layer_types": decoder.restore_pattern(header, period if window else 1),
    }
    if architecture == "gemma2":
        return values | {
            key: header.real(key, cap) for key, cap in zip(_CAPS, (50, 30), strict=True)
        }
    return values | {
        "final_logit_softcapping": header.real("final_logit_softcapping", 0) or None,
        "rope_local_base_freq": header.real("rope.freq_base_swa", 1e4),
    }


FAMILIES = (
    Family("gemma", "gemma", _gemma, decoder.restore_decoder),
    Family("gemma2", "gemma2", _gemma2, _restore_windowed),
    Family("gemma3_text", "gemma3", _gemma3, _restore_windowed),
)
