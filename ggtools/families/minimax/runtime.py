"""After llama.cpp's src/models/minimax-m2.cpp."""

from ggtools.families.common.runtime_parts import RoutedGraph
from ggtools.model.attention import Attention
from ggtools.model.parts import Part


class MiniMaxM2(RoutedGraph):
    architecture = "minimax-m2"
    requires_head = True
    reads_weights_keys = False

    def attention(self, name: str, layer: int) -> Attention:
        return self.with_norms_across_heads(name, super().attention(name, layer))

    def feed_forward(self, name: str, layer: int) -> Part:
        self.n_ff_exp(layer)  # Demanded, but not used.
        return self.experts(name, layer, self.n_ff(layer))
