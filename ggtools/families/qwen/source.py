"""After modeling_*.py in transformers' models/qwen*."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ggtools.families.common.source import Decoder
from ggtools.families.qwen.config import Qwen3MoeConfig, Qwen3VLMoeConfig
from ggtools.model.attention import Attention, Projections
from ggtools.model.delta_net import DeltaNet
from ggtools.model.experts import Experts
from ggtools.model.parts import FeedForward, Gated, Linear, Norm, Part, Sum
from ggtools.source.config import LINEAR
from ggtools.tensors import Tensor


class Qwen2(Decoder):
    model_type = "qwen2"


class Qwen3(Decoder):
    model_type = "qwen3"
    head_norms = True


class Qwen3Moe(Qwen3):
    model_type = "qwen3_moe"
    config: Qwen3MoeConfig

    def feed_forward(self, name: str, layer: int) -> Part:
        config = self.config
        is_listed = layer in config.items("mlp_only_layers", int)
        if is_listed or (layer + 1) % config.count("decoder_sparse_step"):
            return super().feed_forward(name, layer)
        stack = self.expert_stack(f"{name}.mlp.experts", config.count("moe_intermediate_size"))
        experts = self.experts(f"{name}.mlp", stack)
        return replace(experts, renormalize=config.renormalizes)


class Qwen2VL(Qwen2):
    """For text, the three axes of its RoPE have the same position."""

    model_type = "qwen2_vl_text"


class Qwen25VL(Qwen2):
    model_type = "qwen2_5_vl_text"


class Qwen3VL(Qwen3):
    model_type = "qwen3_vl_text"


class Qwen3VLMoe(Qwen3Moe):
    model_type = "qwen3_vl_moe_text"

    def __init__(self, config: Qwen3VLMoeConfig, tensors: Mapping[str, Tensor]) -> None:
        super().__init__(config, config.upright(tensors))


class Qwen35(Qwen3):
    model_type = "qwen3_5_text"

    def projections(self, name: str, layer: int, q_size: int, kv_size: int) -> Projections:
        """Each head's query is followed by its gate."""
        return super().projections(name, layer, 2 * q_size, kv_size)

    def attention(self, name: str, layer: int) -> Attention:
        attention = super().attention(name, layer)
        query, gate = attention.query.unzip(attention.head_size)
        return replace(attention, query=query, gate=gate)

    def delta_inputs(self, name: str, channels: int, inner: int, heads: int) -> list[Linear]:
        """Queries, keys and values in one; the gate; the strength; the step."""
        heights = {"qkv": channels, "z": inner, "b": heads, "a": heads}
        return [self.linear(f"{name}.in_proj_{n}", h, self.hidden_size) for n, h in heights.items()]

    def delta_net(self, name: str, layer: int) -> DeltaNet:
        config = self.config
        size = config.count("linear_value_head_dim")
        key_heads = config.count("linear_num_key_heads")
        heads = config.count("linear_num_value_heads")
        taps = config.count("linear_conv_kernel_dim")
        channels = (2 * key_heads + heads) * size
        mixed, gate, strength, step = self.delta_inputs(name, channels, heads * size, heads)
        return DeltaNet(
            layer=layer,
            mixed=mixed,
            convolution=self.kernel(f"{name}.conv1d", channels, taps),
            gate=gate,
            step=step,
            step_bias=self.weight(f"{name}.dt_bias", heads),
            decay=self.decay(name, heads),
            strength=strength,
            # Alone among the model's norms, this one has no offset.
            norm=Norm(size, config.epsilon, self.weight(f"{name}.norm.weight", size)),
            output=self.linear(f"{name}.out_proj", self.hidden_size, heads * size),
            key_head_count=key_heads,
            value_head_count=heads,
            head_size=size,
            tiled_heads=False,
        )

    def mixer(self, name: str, layer: int) -> Part:
        if self.config.layer_types[layer] == LINEAR:
            return self.delta_net(f"{name}.linear_attn", layer)
        return super().mixer(name, layer)


class Qwen35Moe(Qwen35):
    model_type = "qwen3_5_moe_text"

    def feed_forward(self, name: str, layer: int) -> Part:
        name = f"{name}.mlp"
        stack = self.expert_stack(f"{name}.experts", self.config.count("moe_intermediate_size"))
        shared_size = self.config.count("shared_expert_intermediate_size")
        shared = self.dense(f"{name}.shared_expert", shared_size)
        gate = self.linear(f"{name}.shared_expert_gate", 1, self.hidden_size)
        return Sum(self.experts(name, stack), Gated(shared, gate))


class Qwen3Next(Qwen35Moe):
    model_type = "qwen3_next"

    def delta_inputs(self, name: str, channels: int, inner: int, heads: int) -> list[Linear]:
        """Both projections are grouped by key head (fix_query_key_value_ordering)."""
        key_heads = self.config.count("linear_num_key_heads")
        size = inner // heads
        fused = self.linear(f"{name}.in_proj_qkvz", channels + inner, self.hidden_size)
        rows = np.arange(channels + inner).reshape(key_heads, -1)
        gates = 2 * size + inner // key_heads
        mixed = rows[:, :size], rows[:, size : 2 * size], rows[:, 2 * size : gates]
        return [
            fused.selected(rows.size, np.concatenate(mixed, axis=None).tolist()),
            fused.selected(rows.size, rows[:, gates:].ravel().tolist()),
            *self.linear(f"{name}.in_proj_ba", 2 * heads, self.hidden_size).unzip(
                heads // key_heads
            ),
        ]

    def experts(self, name: str, stack: FeedForward, router: str = "gate") -> Experts:
        return replace(super().experts(name, stack), renormalize=self.config.flag("norm_topk_prob"))
