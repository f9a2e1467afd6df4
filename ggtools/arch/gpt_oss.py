"""gpt-oss: attention sinks, and experts whose gate and up outputs alternate."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ggtools.arch import decoder
from ggtools.arch.family import Blueprint, Family
from ggtools.arch.rules import TRANSPOSE, Pool, Rule
from ggtools.formats.header import Header
from ggtools.tensors import Interleaved, Tensor, select_rows, transposed


@dataclass(frozen=True)
class _Alternating(Rule):
    """The even (gate) or odd (up) outputs of every expert's fused weight or bias."""

    parity: int = 0

    def gather(self, pool: Pool) -> Tensor | None:
        experts, outputs, *inputs = self.shape
        both = pool.take(self.source, (experts, *inputs, 2 * outputs))
        if both is None:
            return None
        return select_rows(
            transposed(both) if inputs else both, 2, [self.parity], -2 if inputs else -1
        )

    def scatter(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if self.parity:
            return {}
        pair = [tensors[self.target], tensors[self.target.replace("ffn_gate", "ffn_up")]]
        return {
            self.source: Interleaved(*(map(transposed, pair) if len(self.shape) == 3 else pair))
        }


def _gpt_oss(plan: Blueprint) -> None:
    config = plan.config
    (count, _), width, hidden = config.experts, config.width, config.hidden
    for key, fixed in (("swiglu_alpha", 1.702), ("swiglu_limit", 7.0)):
        if config.real(key) != fixed:
            raise plan.refusal(key, f"always uses {fixed}")
    if not config.flag("attention_bias"):
        raise plan.refusal("attention_bias", "needs the biases")
    decoder.draw_sizes(plan)
    decoder.draw_attention_keys(plan)
    decoder.draw_experts_keys(plan, hidden)
    plan.set("attention.sliding_window", config.count("sliding_window"))
    if (period := decoder.period_of(plan)) != 2:
        plan.set("attention.sliding_window_pattern", period)
    decoder.draw_ends(plan, head_required=True)
    for layer in decoder.layers(plan):
        layer.norms(decoder.RENAMED_PRE_NORMS)
        layer.attention(bias=True, output_bias=True)
        layer.add("self_attn.sinks", "attn_sinks.weight", (config.heads,))
        layer.linear("mlp.router", "ffn_gate_inp", (count, width), bias=True)
        for parity, role in enumerate(("gate", "up")):
            weight = layer.names("mlp.experts.gate_up_proj", f"ffn_{role}_exps.weight")
            bias = layer.names("mlp.experts.gate_up_proj_bias", f"ffn_{role}_exps.bias")
            plan.rules.append(_Alternating(*weight, (count, hidden, width), parity=parity))
            plan.rules.append(_Alternating(*bias, (count, hidden), parity=parity))
        shape, stored = (count, width, hidden), (count, hidden, width)
        layer.add("mlp.experts.down_proj", "ffn_down_exps.weight", shape, TRANSPOSE, stored)
        layer.add("mlp.experts.down_proj_bias", "ffn_down_exps.bias", (count, width))


def _restore(header: Header) -> dict[str, Any]:
    values = decoder.restore_decoder(header)
    period = header.count("attention.sliding_window_pattern", 2)
    return values | {
        "intermediate_size": header.per_layer("expert_feed_forward_length")[0],
        "sliding_window": header.count("attention.sliding_window"),
        "layer_types": decoder.restore_pattern(header, period),
        "rope_scaling": values["rope_scaling"] or {"rope_type": "default"},
    }


FAMILIES = (Family("gpt_oss", "gpt-oss", _gpt_oss, _restore),)
