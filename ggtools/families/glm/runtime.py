"""After glm4.cpp and glm4-moe.cpp in llama.cpp's src/models/."""

from dataclasses import replace

from ggtools.families.common.runtime import Graph
from ggtools.families.common.runtime_parts import RoutedGraph
from ggtools.model.attention import Attention, Rope
from ggtools.model.parts import Part

_SECTIONS = "rope.dimension_sections"


class _Glm(Graph):
    loads_draft_layers = True

    def rope(self, layer: int) -> Rope | None:
        """With sections, llama.cpp pairs other rows."""
        self.expect(_SECTIONS, not any(self.header.items(_SECTIONS, default=[])))
        return super().rope(layer)


class Glm4(_Glm):
    architecture = "glm4"
    adjacent_pairs = True

    def feed_forward(self, name: str, layer: int) -> Part:
        return self.fused_dense(name, self.n_ff(layer))

    def branches(self, name: str, layer: int) -> list[Part]:
        return self.sandwiched_branches(name, layer)


class Glm4Moe(_Glm, RoutedGraph):
    architecture = "glm4moe"
    feed_forward_norm = "post_attention_norm"

    def usual_gating(self) -> str | None:
        return "sigmoid"

    def attention(self, name: str, layer: int) -> Attention:
        query_norm, key_norm = (
            self.norm(norm, self.head_size(layer)) if f"{norm}.weight" in self else None
            for norm in (f"{name}.attn_q_norm", f"{name}.attn_k_norm")
        )
        return replace(super().attention(name, layer), query_norm=query_norm, key_norm=key_norm)
