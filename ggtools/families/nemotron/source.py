"""After transformers' models/nemotron_h/modeling_nemotron_h.py."""

from dataclasses import replace

from ggtools.families.common.source_parts import RoutedDecoder, mamba_layer
from ggtools.families.nemotron.config import DENSE, NemotronHConfig
from ggtools.model.parts import FeedForward, Linear, Part, Sum, chain
from ggtools.source.config import FULL, LINEAR


class NemotronH(RoutedDecoder):
    model_type = "nemotron_h"
    layers_name = "backbone.layers"
    final_norm_name = "backbone.norm_f"
    config: NemotronHConfig

    def _dense(self, name: str, size: int) -> FeedForward:
        return self.gateless_dense(f"{name}.up_proj", f"{name}.down_proj", size)

    def _stack(self, name: str, module: str, *shape: int) -> Linear:
        if f"{name}.{module}" in self.tensors:
            return Linear(self.weight(f"{name}.{module}", self.config.num_experts, *shape))
        return self.stacked(name, module, *shape)

    def _experts(self, name: str) -> Part:
        config = self.config
        width = config.latent_size or self.hidden_size
        up = self._stack(f"{name}.experts", "up_proj", config.expert_size, width)
        down = self._stack(f"{name}.experts", "down_proj", width, config.expert_size)
        experts = self.routed(name, FeedForward(None, up, down, self.activation))
        if not config.latent_size:
            return experts
        narrowing = self.linear(f"{name}.fc1_latent_proj", width, self.hidden_size)
        widening = self.linear(f"{name}.fc2_latent_proj", self.hidden_size, width)
        return chain(replace(experts, input_step=narrowing), widening)

    def mixer(self, name: str, layer: int) -> Part:
        config = self.config
        name = f"{name}.mixer"
        kind = config.layer_types[layer]
        if kind == LINEAR:
            return mamba_layer(self, name, layer, config.mamba)
        if kind == FULL:
            return self.attention(name, layer)
        if kind == DENSE:
            return self._dense(name, config.intermediate_size)
        shared = self._dense(f"{name}.shared_experts", config.shared_expert_size)
        return Sum(self._experts(name), shared)

    def branches(self, name: str, layer: int) -> list[Part]:
        return [chain(self.norm(f"{name}.norm"), self.mixer(name, layer))]
