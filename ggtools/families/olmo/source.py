"""After modeling_*.py in transformers' models/olmo*."""

from dataclasses import replace

from ggtools.families.common.source import Decoder
from ggtools.model.attention import Attention
from ggtools.model.parts import Part, chain


class Olmo2(Decoder):
    model_type = "olmo2"

    def attention(self, name: str, layer: int) -> Attention:
        attention = super().attention(name, layer)
        return replace(
            attention,
            query_norm=self.norm(f"{name}.q_norm", attention.head_count * attention.head_size),
            key_norm=self.norm(f"{name}.k_norm", attention.kv_head_count * attention.head_size),
        )

    def branches(self, name: str, layer: int) -> list[Part]:
        return [
            chain(self.mixer(name, layer), self.norm(f"{name}.post_attention_layernorm")),
            chain(self.feed_forward(name, layer), self.norm(f"{name}.post_feedforward_layernorm")),
        ]


class Olmo3(Olmo2):
    model_type = "olmo3"
