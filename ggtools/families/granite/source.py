"""After modeling_*.py in transformers' models/granite*."""

from dataclasses import replace

from ggtools.families.common.source import Decoder
from ggtools.families.common.source_parts import mamba_layer
from ggtools.families.granite.config import GraniteMoeConfig, GraniteMoeHybridConfig
from ggtools.model.attention import Attention
from ggtools.model.network import LanguageHead, TokenInputs
from ggtools.model.parts import FeedForward, Part, Residual, Sum, chain
from ggtools.source.config import LINEAR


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


class GraniteMoe(Granite):
    model_type = "granitemoe"
    config: GraniteMoeConfig

    def _shared(self, name: str) -> FeedForward:
        names = f"{name}.shared_mlp.input_linear", f"{name}.shared_mlp.output_linear"
        return self.fused_dense(*names, self.config.shared_size)

    def feed_forward(self, name: str, layer: int) -> Part:
        config = self.config
        if not config.has_experts:
            return self._shared(name)
        stack = self.expert_stack(f"{name}.block_sparse_moe.experts", config.intermediate_size)
        experts = self.experts(f"{name}.block_sparse_moe", stack, "router")
        return Sum(experts, self._shared(name)) if config.shared_size else experts


class GraniteMoeShared(GraniteMoe):
    model_type = "granitemoeshared"


class GraniteMoeHybrid(GraniteMoe):
    model_type = "granitemoehybrid"
    config: GraniteMoeHybridConfig

    def mixer(self, name: str, layer: int) -> Part:
        if self.config.layer_types[layer] == LINEAR:
            return mamba_layer(self, f"{name}.mamba", layer, self.config.mamba)
        return super().mixer(name, layer)
