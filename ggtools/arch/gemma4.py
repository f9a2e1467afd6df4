"""Gemma 4: per-layer embeddings, layers that share keys and values, and optional experts."""

from typing import Any

from ggtools.arch import decoder
from ggtools.arch.family import Blueprint, Family
from ggtools.arch.gemma import SANDWICH_NORMS
from ggtools.arch.rope import FREQUENCIES
from ggtools.formats.header import Header
from ggtools.source.config import FULL, SLIDING
from ggtools.tensors import InMemory

_EXPERT_NORMS = {
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
}


def _attention_keys(plan: Blueprint, own_kv: int) -> None:
    config = plan.config
    types, every = config.layer_types, range(config.layers)
    if own_kv < config.layers and types[: max(own_kv, 0)][-2:] != [SLIDING, FULL]:
        needed = "needs the last two unshared layers to be sliding, then full"
        raise plan.refusal("num_kv_shared_layers", needed)
    if len({(types[i], config.head_size(i)) for i in every}) > len(set(types)):
        raise plan.refusal("per_layer_config", "has one head size for each kind of layer")
    decoder.draw_attention_keys(plan)
    size = config.head_size(types.index(SLIDING) if SLIDING in types else 0)
    local, whole = config.rope_of(SLIDING, size), config.rope(config.layers - 1)
    for rope, kinds in ((local, ("default",)), (whole, ("default", "proportional"))):
        if rope.kind not in kinds or (rope is local and rope.dimensions != size):
            raise rope.stated.error("rope_type", "which llama.cpp's gemma4 does not support here")
    plan.constants.setdefault(FREQUENCIES, InMemory.of([1.0] * (whole.dimensions // 2)))
    plan.set("attention.head_count_kv", [config.kv_heads(i) for i in every])
    plan.set("attention.sliding_window", config.count("sliding_window"))
    plan.set("attention.sliding_window_pattern", [kind == SLIDING for kind in types])
    plan.set("attention.shared_kv_layers", config.layers - own_kv)
    plan.set("rope.freq_base_swa", local.theta)
    for key in (
        "attention.key_length_swa",
        "attention.value_length_swa",
        "rope.dimension_count_swa",
    ):
        plan.set(key, size)


def _experts(layer: decoder.Layer) -> None:
    config = layer.plan.config
    (count, _), hidden, width = config.experts, config.count("moe_intermediate_size"), config.width
    layer.norms(_EXPERT_NORMS)
    layer.linear("router.proj", "ffn_gate_inp", (count, width))
    layer.add("router.scale", "ffn_gate_inp.scale", (width,))
    layer.add("router.per_expert_scale", "ffn_down_exps.scale", (count,))
    layer.add("experts.gate_up_proj", "ffn_gate_up_exps.weight", (count, 2 * hidden, width))
    layer.add("experts.down_proj", "ffn_down_exps.weight", (count, width, hidden))


def _gemma4(plan: Blueprint) -> None:
    config = plan.config
    width, extra = config.width, config.count("hidden_size_per_layer_input", 0, least=0)
    own_kv = config.layers - config.count("num_kv_shared_layers", least=0)
    doubled = config.flag("use_double_wide_mlp")
    hidden = [config.hidden * (2 if doubled and i >= own_kv else 1) for i in range(config.layers)]
    plan.forbid("attention_bias")
    decoder.draw_sizes(plan, "gelu_tanh")
    _attention_keys(plan, own_kv)
    plan.set("feed_forward_length", hidden)
    plan.set("embedding_length_per_layer_input", extra)
    plan.set("final_logit_softcapping", config.real("final_logit_softcapping", 0.0, positive=False))
    if config.flag("enable_moe_block"):
        decoder.draw_experts_keys(plan, config.count("moe_intermediate_size"))

    decoder.draw_ends(plan)
    if extra:
        if config.count("vocab_size_per_layer_input") != config.vocab:
            raise plan.refusal("vocab_size_per_layer_input", "needs it to equal vocab_size")
        total = config.layers * extra
        plan.add(
            "model.embed_tokens_per_layer.weight",
            "per_layer_token_embd.weight",
            (config.vocab, total),
        )
        plan.add(
            "model.per_layer_model_projection.weight", "per_layer_model_proj.weight", (total, width)
        )
        plan.add("model.per_layer_projection_norm.weight", "per_layer_proj_norm.weight", (extra,))
    for layer in decoder.layers(plan):
        key_is_value = config.flag("attention_k_eq_v") and config.layer_types[layer.index] == FULL
        inputs = "q" if layer.index >= own_kv else "qk" if key_is_value else "qkv"
        layer.norms(SANDWICH_NORMS)
        layer.attention(inputs=inputs)
        layer.head_norms(letters=inputs[:2])
        layer.feed_forward(hidden[layer.index])
        layer.add("layer_scalar", "layer_output_scale.weight", (1,))
        if inputs == "q":
            for source, target in (("k_proj", "k"), ("v_proj", "v"), ("k_norm", "k_norm")):
                plan.idle.update(layer.names(f"self_attn.{source}.weight", f"attn_{target}.weight"))
        if config.flag("enable_moe_block"):
            _experts(layer)
        if extra:
            layer.linear("per_layer_input_gate", "inp_gate", (extra, width))
            layer.linear("per_layer_projection", "proj", (width, extra))
            layer.norms({"post_per_layer_input_norm": "post_norm"})


def _restore(header: Header) -> dict[str, Any]:
    values = decoder.restore_decoder(header)
    sliding = header.per_layer("attention.sliding_window_pattern")
    kv_heads = header.per_layer("attention.head_count_kv", values["num_attention_heads"])
    first_full = sliding.index(0) if 0 in sliding else 0
    if FREQUENCIES not in header.tensors:
        raise header.error("general.architecture", f"is gemma4, but {FREQUENCIES} is missing")
    divisors = header.tensors[FREQUENCIES].array()
    del values["rope_scaling"]
    if sparse := header.count("expert_count", 0) > 0:
        values["moe_intermediate_size"] = header.per_layer("expert_feed_forward_length")[0]
    return values | {
        "layer_types": [SLIDING if each else FULL for each in sliding],
        "sliding_window": header.count("attention.sliding_window"),
        "global_head_dim": values["head_dim"],
        "head_dim": header.count("attention.key_length_swa"),
        "num_global_key_value_heads": kv_heads[first_full],
        "attention_k_eq_v": f"blk.{first_full}.attn_v.weight" not in header.tensors,
        "num_kv_shared_layers": header.count("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": len(set(header.per_layer("feed_forward_length"))) > 1,
        "hidden_size_per_layer_input": header.count("embedding_length_per_layer_input"),
        "vocab_size_per_layer_input": values["vocab_size"],
        "final_logit_softcapping": header.real("final_logit_softcapping", 30) or None,
        "enable_moe_block": sparse,
        "rope_parameters": {
            SLIDING: {"rope_type": "default", "rope_theta": header.real("rope.freq_base_swa", 1e4)},
            FULL: {
                "rope_type": "proportional",
                "rope_theta": values.pop("rope_theta"),
                "partial_rotary_factor": float((divisors < 1e20).mean()),
                "factor": float(divisors[0]),
            },
        },
    }


FAMILIES = (Family("gemma4_text", "gemma4", _gemma4, _restore),)
