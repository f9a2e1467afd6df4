"""After llama.cpp's src/models/olmo2.cpp."""

from ggtools.families.common.runtime import Graph
from ggtools.model.attention import Attention, Rope
from ggtools.model.parts import Part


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
        return self.with_norms_across_heads(name, super().attention(name, layer))

    def branches(self, name: str, layer: int) -> list[Part]:
        return self.post_normed_branches(name, layer)
