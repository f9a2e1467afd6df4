"""After modeling_*.py in transformers' models/olmo*."""

from ggtools.families.common.source import Decoder
from ggtools.model.attention import Attention
from ggtools.model.parts import Part


class Olmo2(Decoder):
    model_type = "olmo2"

    def attention(self, name: str, layer: int) -> Attention:
        return self.with_norms_across_heads(name, super().attention(name, layer))

    def branches(self, name: str, layer: int) -> list[Part]:
        return self.post_normed_branches(name, layer)


class Olmo3(Olmo2):
    model_type = "olmo3"
