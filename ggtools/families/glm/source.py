"""After modeling_*.py in transformers' models/{glm4,glm4_moe}."""

from dataclasses import replace

from ggtools.families.common.source import Decoder
from ggtools.families.common.source_parts import RoutedDecoder
from ggtools.model.attention import Attention
from ggtools.model.parts import Part


class Glm4(Decoder):
    model_type = "glm4"
    adjacent_pairs = True

    def feed_forward(self, name: str, layer: int) -> Part:
        size = self.config.intermediate_size
        return self.fused_dense(f"{name}.mlp.gate_up_proj", f"{name}.mlp.down_proj", size)

    def branches(self, name: str, layer: int) -> list[Part]:
        around_mixer = "input_layernorm", "post_self_attn_layernorm"
        around_feed_forward = "post_attention_layernorm", "post_mlp_layernorm"
        return self.sandwiched_branches(name, layer, *around_mixer, *around_feed_forward)


class Glm4Moe(RoutedDecoder):
    model_type = "glm4_moe"

    def attention(self, name: str, layer: int) -> Attention:
        attention = super().attention(name, layer)
        if not self.config.flag("use_qk_norm"):
            return attention
        return replace(
            attention,
            query_norm=self.norm(f"{name}.q_norm", attention.head_size),
            key_norm=self.norm(f"{name}.k_norm", attention.head_size),
        )
