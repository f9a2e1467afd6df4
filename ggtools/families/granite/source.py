"""After transformers' models/granite/modeling_granite.py."""

from dataclasses import replace

from ggtools.families.common.source import Decoder
from ggtools.model.attention import Attention
from ggtools.model.network import LanguageHead, TokenInputs
from ggtools.model.parts import Part, Residual, chain


class Granite(Decoder):
    model_type = "granite"

    def attention(self, name: str, layer: int) -> Attention:
        scale = self.config.real("attention_multiplier", positive=False)
        return replace(super().attention(name, layer), attention_scale=scale)

    def layer(self, name: str, layer: int) -> Part:
        scale = self.config.real("residual_multiplier", positive=False)
        return chain(*(Residual(branch, scale) for branch in self.branches(name, layer)))

    def inputs(self) -> TokenInputs:
        scale = self.config.real("embedding_multiplier", positive=False)
        return replace(super().inputs(), embedding_scale=scale)

    def head(self) -> LanguageHead:
        return replace(super().head(), logit_scale=1 / self.config.real("logits_scaling"))
