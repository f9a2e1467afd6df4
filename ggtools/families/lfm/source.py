"""After modeling_*.py in transformers' models/lfm*."""

from dataclasses import replace

from ggtools.families.common.source import NUMBERED, Decoder
from ggtools.families.common.source_parts import times
from ggtools.families.lfm.config import CONVOLUTION, Lfm2MoeConfig, LfmConfig
from ggtools.model.attention import Attention
from ggtools.model.convolution import ShortConvolution
from ggtools.model.parts import Linear, Part, chain


class _Lfm(Decoder):
    final_norm_name = "model.embedding_norm"
    projection_names = NUMBERED
    config: LfmConfig

    def mixer(self, name: str, layer: int) -> Part:
        if self.config.layer_types[layer] != CONVOLUTION:
            return super().mixer(name, layer)
        if self.config.flag("conv_bias"):
            raise self.config.error("conv_bias", "which the verifier cannot compute")
        width = self.hidden_size
        return ShortConvolution(
            self.linear(f"{name}.conv.in_proj", 3 * width, width),
            self.kernel(f"{name}.conv.conv", width, self.config.taps),
            self.linear(f"{name}.conv.out_proj", width, width),
        )

    def feed_forward(self, name: str, layer: int) -> Part:
        return self.dense(f"{name}.feed_forward", self.config.intermediate_size)

    def branches(self, name: str, layer: int) -> list[Part]:
        return [
            chain(self.norm(f"{name}.operator_norm"), self.mixer(name, layer)),
            chain(self.norm(f"{name}.ffn_norm"), self.feed_forward(name, layer)),
        ]


class Lfm2(_Lfm):
    model_type = "lfm2"

    def attention_output(self, name: str, q_size: int) -> Linear:
        return self.linear(f"{name}.out_proj", self.hidden_size, q_size)

    def attention(self, name: str, layer: int) -> Attention:
        size = self.config.head_size(layer)
        return replace(
            super().attention(name, layer),
            query_norm=self.norm(f"{name}.q_layernorm", size),
            key_norm=self.norm(f"{name}.k_layernorm", size),
        )


class Lfm2Moe(Lfm2):
    model_type = "lfm2_moe"
    config: Lfm2MoeConfig

    def feed_forward(self, name: str, layer: int) -> Part:
        config = self.config
        if layer < config.leading_dense_layers:
            return super().feed_forward(name, layer)
        name = f"{name}.feed_forward"
        stack = self.expert_stack(f"{name}.experts", config.count("moe_intermediate_size"))
        stack = replace(stack, down=times(stack.down, config.real("routed_scaling_factor")))
        has_bias = config.flag("use_expert_bias")
        bias = self.bias_or_zeros(f"{name}.expert_bias", config.num_experts, has_bias)
        experts = self.sigmoid_experts(name, stack, bias)
        return replace(experts, renormalize=config.flag("norm_topk_prob"))


class Lfm3(_Lfm):
    model_type = "lfm3"
    head_norms = True

    def attention(self, name: str, layer: int) -> Attention:
        attention = super().attention(name, layer)
        if not self.config.flag("use_attention_gate"):
            return attention
        gate = self.linear(f"{name}.gate_proj", attention.head_count, self.hidden_size)
        return replace(attention, gate=gate)

    def branches(self, name: str, layer: int) -> list[Part]:
        if not self.config.flag("use_sandwich_norm"):
            return super().branches(name, layer)
        norms = "operator_norm", "post_operator_norm", "ffn_norm", "post_ffn_norm"
        return self.sandwiched_branches(name, layer, *norms)
