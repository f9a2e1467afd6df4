"""The LFM families to GGUF and back."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ggtools.families.common.convert import Converter
from ggtools.families.common.layer import NUMBERED_PROJECTIONS, Layer
from ggtools.families.common.rope import (
    RopeSupport,
    add_sliding_rope,
    restore_sliding_rope,
)
from ggtools.families.common.routing_rules import SELECTION_BIAS, add_sigmoid_keys, restore_experts
from ggtools.families.common.windows import (
    PATTERN,
    WINDOW,
    require_window,
)
from ggtools.families.lfm.config import CONVOLUTION, Lfm2MoeConfig, Lfm3Config, LfmConfig
from ggtools.formats.header import Header
from ggtools.source.config import FULL, SLIDING


class _Lfm(Converter):
    config: LfmConfig

    def check(self) -> None:
        super().check()
        self.forbid("conv_bias")

    def add_keys(self) -> None:
        super().add_keys()
        self.add_hybrid_kv_heads()
        self.set_key("shortconv.l_cache", self.config.taps)

    def add_norms(self, layer: Layer) -> None:
        layer.norms({"operator_norm": "attn_norm", "ffn_norm": "ffn_norm"})

    def add_attention(self, layer: Layer) -> None:
        raise NotImplementedError

    def add_mixer(self, layer: Layer) -> None:
        if self.config.layer_types[layer.index] != CONVOLUTION:
            self.add_attention(layer)
            return
        width = self.config.hidden_size
        layer.linear("conv.in_proj", "shortconv.in_proj", (3 * width, width))
        layer.convolution("conv.conv", "shortconv.conv", width, self.config.taps)
        layer.linear("conv.out_proj", "shortconv.out_proj", (width, width))

    def add_feed_forward(self, layer: Layer) -> None:
        layer.feed_forward(module="feed_forward", spelling=NUMBERED_PROJECTIONS)

    @classmethod
    def restore(cls, header: Header) -> dict[str, Any]:
        kv_heads = header.per_layer("attention.head_count_kv")
        return super().restore(header) | {
            "layer_types": [FULL if each else CONVOLUTION for each in kv_heads],
            "conv_L_cache": header.count("shortconv.l_cache"),
        }


class Lfm2(_Lfm):
    model_type = "lfm2"
    architecture = "lfm2"
    final_norm_names = ("model.embedding_norm", "token_embd_norm")
    any_head_size = False

    def add_attention(self, layer: Layer) -> None:
        layer.attention(output="out_proj")
        names = {f"self_attn.{letter}_layernorm": f"attn_{letter}_norm" for letter in "qk"}
        layer.norms(names, size=self.config.head_size())

    @classmethod
    def restore(cls, header: Header) -> dict[str, Any]:
        return super().restore(header) | {"block_auto_adjust_ff_dim": False}


class Lfm2Moe(Lfm2):
    model_type = "lfm2_moe"
    architecture = "lfm2moe"
    config: Lfm2MoeConfig

    def check(self) -> None:
        super().check()
        if not self.config.flag("norm_topk_prob"):
            raise self.refusal("norm_topk_prob", "always renormalizes the experts' weights")

    def add_keys(self) -> None:
        super().add_keys()
        add_sigmoid_keys(self, self.config.count("moe_intermediate_size"))
        self.set_key("leading_dense_block_count", self.config.leading_dense_layers)
        self.inexpressible.update(("routed_scaling_factor", "use_expert_bias"))

    def multipliers(self) -> Mapping[str, float | np.ndarray]:
        return {"ffn_down_exps.weight": self.config.real("routed_scaling_factor")}

    def add_feed_forward(self, layer: Layer) -> None:
        config = self.config
        if layer.index < config.leading_dense_layers:
            super().add_feed_forward(layer)
            return
        layer.experts(config.count("moe_intermediate_size"), "feed_forward", NUMBERED_PROJECTIONS)
        names = "feed_forward.expert_bias", SELECTION_BIAS
        layer.bias_or_zeros(*names, config.num_experts, config.flag("use_expert_bias"))

    @classmethod
    def restore(cls, header: Header) -> dict[str, Any]:
        dense = {"num_dense_layers": header.count("leading_dense_block_count", 0)}
        return super().restore(header) | restore_experts(header) | dense


class Lfm3(_Lfm):
    model_type = "lfm3"
    architecture = "lfm3"
    final_norm_names = ("model.embedding_norm", "output_norm")
    has_window = True
    is_recent = True
    rope = RopeSupport(("proportional",))
    config: Lfm3Config

    def check(self) -> None:
        super().check()
        self.forbid("attention_bias")
        require_window(self)
        if not self.config.flag("use_attention_gate"):
            raise self.refusal("use_attention_gate", "needs the gate")

    def add_keys(self) -> None:
        super().add_keys()
        config = self.config
        add_sliding_rope(self, config.head_size(), config.head_size())
        if FULL not in config.layer_types:  # Only those layers load the divisors.
            self.constants.clear()
        if config.misnames_rope:
            self.notes.append(
                "RoPE turns a part of each head, as in the model's own code. transformers' Lfm3 "
                "class turns all of it: if you trained with that, set partial_rotary_factor to 1"
            )
        self.set_key(WINDOW, config.count("sliding_window"))
        self.set_key(PATTERN, [kind == SLIDING for kind in config.layer_types])

    def add_norms(self, layer: Layer) -> None:
        super().add_norms(layer)
        if self.config.flag("use_sandwich_norm"):
            layer.norms(
                {"post_operator_norm": "post_attention_norm", "post_ffn_norm": "post_ffw_norm"}
            )

    def add_attention(self, layer: Layer) -> None:
        config = self.config
        layer.attention()
        layer.head_norms()
        layer.linear("self_attn.gate_proj", "attn_gate", (config.num_heads, config.hidden_size))

    @classmethod
    def restore_rope(cls, header: Header) -> dict[str, Any]:
        return restore_sliding_rope(header)

    @classmethod
    def restore(cls, header: Header) -> dict[str, Any]:
        values = super().restore(header)
        kinds = zip(values["layer_types"], header.per_layer(PATTERN), strict=True)
        return values | {
            "layer_types": [SLIDING if slides and kind == FULL else kind for kind, slides in kinds],
            "sliding_window": header.count(WINDOW),
            "use_sandwich_norm": "blk.0.post_ffw_norm.weight" in header.tensors,
        }
