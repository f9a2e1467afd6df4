"""After llama.cpp's src/models/olmo2.cpp."""

from dataclasses import replace

from ggtools.families.common.runtime import Graph
from ggtools.model.attention import Attention, Rope
from ggtools.model.parts import Part, chain


class Olmo2(Graph):
    architecture = "olmo2"
    has_window = True
    requires_head = True

    def window(self, layer: int) -> int | None:
        return self.patterned_window(layer, 4, 0)

    def rope(self, layer: int) -> Rope | None:
        """Sliding layers are never scaled, and keep the base of the rest."""
        rope = super().rope(layer)
        if rope and self.window(layer):
            self.header.check_type("rope.freq_base_swa")  # Read, but not used.
            return Rope(rope.rope_base, (1.0,) * self.rotated_pairs(layer))
        return rope

    def attention(self, name: str, layer: int) -> Attention:
        kv_size = self.kv_heads[layer] * self.head_size(layer)
        return replace(
            super().attention(name, layer),
            query_norm=self.norm(f"{name}.attn_q_norm"),
            key_norm=self.norm(f"{name}.attn_k_norm", kv_size),
        )

    def branches(self, name: str, layer: int) -> list[Part]:
        return [
            chain(self.mixer(name, layer), self.norm(f"{name}.post_attention_norm")),
            chain(self.feed_forward(name, layer), self.norm(f"{name}.post_ffw_norm")),
        ]
