"""The Qwen families in transformers."""

from dataclasses import replace

import numpy as np

from ggtools.model.attention import Attention
from ggtools.model.delta_net import DeltaNet
from ggtools.model.from_hf.decoder import Decoder
from ggtools.model.parts import Gated, Linear, Norm, Part, Sum
from ggtools.source.config import LINEAR
from ggtools.tensors import Rearranged, Reshaped


class Qwen3(Decoder):
    head_norms = True


class Qwen3Moe(Qwen3):
    def feed_forward(self, name: str, layer: int) -> Part:
        config = self.config
        if layer in config.items("mlp_only_layers", int) or (layer + 1) % config.count(
            "decoder_sparse_step"
        ):
            return super().feed_forward(name, layer)
        stack = self.expert_stack(f"{name}.mlp.experts", config.count("moe_intermediate_size"))
        return self.experts(f"{name}.mlp", stack)


class Qwen35(Qwen3):
    norm_offset = 1.0

    def projections(self, name: str, layer: int, wide: int, narrow: int) -> list[Linear | None]:
        key, value = (self.linear(f"{name}.{n}_proj", narrow, self.width) for n in "kv")
        query_and_gate = self.linear(f"{name}.q_proj", 2 * wide, self.width)
        return [query_and_gate, key, value, self.linear(f"{name}.o_proj", self.width, wide)]

    def attention(self, name: str, layer: int) -> Attention:
        attention = super().attention(name, layer)
        query, gate = attention.query.unzip(attention.head_size)
        return replace(attention, query=query, gate=gate)

    def mixer(self, name: str, layer: int) -> Part:
        config = self.config
        if config.layer_types[layer] != LINEAR:
            return super().mixer(name, layer)
        name, size = f"{name}.linear_attn", config.count("linear_value_head_dim")
        key_heads = config.count("linear_num_key_heads")
        heads = config.count("linear_num_value_heads")
        channels, taps = (2 * key_heads + heads) * size, config.count("linear_conv_kernel_dim")
        kernel = self.weight(f"{name}.conv1d.weight", channels, 1, taps)
        log_rate = self.weight(f"{name}.A_log", heads)
        return DeltaNet(
            layer,
            mixed=self.linear(f"{name}.in_proj_qkv", channels, self.width),
            convolution=replace(kernel, tensor=Reshaped(kernel.tensor, (channels, taps))),
            gate=self.linear(f"{name}.in_proj_z", heads * size, self.width),
            step=self.linear(f"{name}.in_proj_a", heads, self.width),
            step_bias=self.weight(f"{name}.dt_bias", heads),
            decay=replace(
                log_rate, tensor=Rearranged(log_rate.tensor, (heads,), lambda a: -np.exp(a))
            ),
            strength=self.linear(f"{name}.in_proj_b", heads, self.width),
            norm=Norm(size, config.epsilon, self.weight(f"{name}.norm.weight", size)),
            output=self.linear(f"{name}.out_proj", self.width, heads * size),
            key_head_count=key_heads,
            value_head_count=heads,
            head_size=size,
            dealt_heads=False,
        )


class Qwen35Moe(Qwen35):
    def feed_forward(self, name: str, layer: int) -> Part:
        name, count = f"{name}.mlp", self.config.count
        routed = self.experts(
            name, self.expert_stack(f"{name}.experts", count("moe_intermediate_size"))
        )
        shared = self.dense(f"{name}.shared_expert", count("shared_expert_intermediate_size"))
        return Sum(routed, Gated(shared, self.linear(f"{name}.shared_expert_gate", 1, self.width)))


BUILDERS: dict[str, type[Decoder]] = {
    "qwen2": Decoder,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "qwen3_5_text": Qwen35,
    "qwen3_5_moe_text": Qwen35Moe,
}
