"""After modeling_*.py in transformers' models/{glm4,glm4_moe}."""

from dataclasses import replace

from ggtools.families.common.source import Decoder
from ggtools.families.common.source_parts import RoutedDecoder
from ggtools.model.attention import Attention
from ggtools.model.parts import Part, chain


class Glm4(Decoder):
    model_type = "glm4"
    adjacent_pairs = True

    def feed_forward(self, name: str, layer: int) -> Part:
        size = self.config.intermediate_size
        return self.fused_dense(f"{name}.mlp.gate_up_proj", f"{name}.mlp.down_proj", size)

    def branches(self, name: str, layer: int) -> list[Part]:
        return [
            chain(
                self.norm(f"{name}.input_layernorm"),
                self.mixer(name, layer),
                self.norm(f"{name}.post_self_attn_layernorm"),
            ),
            chain(
                self.norm(f"{name}.post_attention_layernorm"),
                self.feed_forward(name, layer),
                self.norm(f"{name}.post_mlp_layernorm"),
            ),
        ]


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
