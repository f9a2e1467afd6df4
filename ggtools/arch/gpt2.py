"""GPT-2: learned positions, LayerNorm, and Conv1D weights that are stored transposed."""

from typing import Any

from ggtools.arch import decoder
from ggtools.arch.family import Blueprint, Family
from ggtools.arch.rules import TRANSPOSE
from ggtools.formats.header import Header


def _gpt2(plan: Blueprint) -> None:
    config = plan.config
    width, hidden = config.width, config.hidden
    plan.forbid("scale_attn_by_inverse_layer_idx", "add_cross_attention")
    if not config.flag("scale_attn_weights"):
        raise plan.refusal("scale_attn_weights", "always scales attention")
    if width % config.heads:
        raise config.error("num_attention_heads", f"which does not divide a width of {width}")
    decoder.draw_sizes(plan, "gelu_tanh")
    plan.set("attention.layer_norm_epsilon", config.epsilon)
    decoder.draw_ends(plan)
    plan.add("transformer.wpe.weight", "position_embd.weight", (config.context, width))
    for part in ("weight", "bias"):
        plan.add(f"transformer.ln_f.{part}", f"output_norm.{part}", (width,))
    for layer in decoder.layers(plan, "transformer.h"):
        layer.linear("ln_1", "attn_norm", (width,), bias=True)
        layer.linear("ln_2", "ffn_norm", (width,), bias=True)
        for source, target, shape in (
            ("attn.c_attn", "attn_qkv", (3 * width, width)),
            ("attn.c_proj", "attn_output", (width, width)),
            ("mlp.c_fc", "ffn_up", (hidden, width)),
            ("mlp.c_proj", "ffn_down", (width, hidden)),
        ):
            layer.add(f"{source}.weight", f"{target}.weight", shape, TRANSPOSE, shape[::-1])
            layer.add(f"{source}.bias", f"{target}.bias", shape[:1])


def _restore(header: Header) -> dict[str, Any]:
    epsilon = header.real("attention.layer_norm_epsilon")
    return decoder.restore_sizes(header) | {"layer_norm_epsilon": epsilon}


FAMILIES = (Family("gpt2", "gpt2", _gpt2, _restore),)
