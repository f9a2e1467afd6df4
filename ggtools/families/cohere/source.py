"""After transformers' models/cohere2/modeling_cohere2.py."""

from dataclasses import replace

from ggtools.families.common.source import Decoder
from ggtools.model.network import LanguageHead
from ggtools.model.parts import Norm, Part, Sum, chain


class Cohere2(Decoder):
    model_type = "cohere2"
    adjacent_pairs = True

    def norm(self, name: str, size: int = 0) -> Norm:
        return replace(super().norm(name, size), centered=True)

    def branches(self, name: str, layer: int) -> list[Part]:
        both = Sum(self.mixer(name, layer), self.feed_forward(name, layer))
        return [chain(self.norm(f"{name}.input_layernorm"), both)]

    def head(self) -> LanguageHead:
        return replace(super().head(), logit_scale=self.config.real("logit_scale"))
