"""After modeling_*.py in transformers' models/{mistral,mixtral,ministral3}."""

from dataclasses import replace

from ggtools.families.common.source import NUMBERED, Decoder
from ggtools.model.attention import Attention
from ggtools.model.parts import Part
from ggtools.source.rope import ORIGINAL_CONTEXT


class Mistral(Decoder):
    model_type = "mistral"


class Ministral(Decoder):
    model_type = "ministral"


class Mixtral(Decoder):
    model_type = "mixtral"
    projection_names = NUMBERED

    def feed_forward(self, name: str, layer: int) -> Part:
        name = f"{name}.block_sparse_moe"
        size = self.config.intermediate_size
        return self.experts(name, self.expert_stack(f"{name}.experts", size))


class Ministral3(Decoder):
    model_type = "ministral3"

    def attention(self, name: str, layer: int) -> Attention:
        attention = super().attention(name, layer)
        stated = self.config.rope(layer).stated
        beta = stated.real("llama_4_scaling_beta", 0, positive=False)
        step = stated.count(ORIGINAL_CONTEXT) if beta else 0
        return replace(attention, temperature_scale=beta, temperature_step=step)
