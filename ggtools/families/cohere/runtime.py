"""After llama.cpp's src/models/cohere2.cpp."""

from dataclasses import replace

from ggtools.families.common.runtime import Graph
from ggtools.model.attention import Rope
from ggtools.model.network import LanguageHead
from ggtools.model.parts import Norm, Part, Sum, chain


class Cohere2(Graph):
    architecture = "cohere2"
    epsilon_key = "attention.layer_norm_epsilon"
    adjacent_pairs = True
    has_window = True
    loads_head = False

    def norm(self, name: str, size: int = 0) -> Norm:
        return replace(super().norm(name, size), centered=True)

    def window(self, layer: int) -> int | None:
        return self.patterned_window(layer, 4)

    def rope(self, layer: int) -> Rope | None:
        self.header.check_type("rope.freq_base_swa")  # Read, but not used.
        return super().rope(layer) if self.window(layer) else None

    def branches(self, name: str, layer: int) -> list[Part]:
        both = Sum(self.mixer(name, layer), self.feed_forward(name, layer))
        return [chain(self.norm(f"{name}.attn_norm"), both)]

    def head(self) -> LanguageHead:
        return replace(super().head(), logit_scale=self.header.real("logit_scale") or 1.0)
