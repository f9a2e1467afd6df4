"""After modeling_*.py in transformers' models/{pixtral,mistral3,llava}."""

from dataclasses import replace

from ggtools.families.common.vision.config import EMBEDDING
from ggtools.families.common.vision.source import Encoder, pre_norm
from ggtools.families.mistral.vision.config import Mistral3VisionConfig
from ggtools.model.parts import ACTIVATIONS, Chain, Part, chain
from ggtools.model.run import Weight
from ggtools.model.vision import Block, GridRope, Merge, Perceptron, RowBreaks, Sizing

_PROJECTOR = "multi_modal_projector"


class Pixtral(Encoder):
    names = ("mistral3", "llava")
    layers_name = "vision_tower.transformer.layers"
    centered = False
    config: Mistral3VisionConfig

    def inputs(self) -> Chain:
        convolution = self.convolution("vision_tower.patch_conv", bias=False)
        return chain(self.pixels(), self.patches(), convolution, self.norm("vision_tower.ln_pre"))

    def block(self, name: str, layer: int) -> Block:
        attention = self.attention(
            [self.linear(f"{name}.attention.{each}_proj", bias=False) for each in "qkvo"],
            GridRope(self.config.rope_theta, "across the head", staggered=True),
        )
        gate, up, down = (
            self.linear(f"{name}.feed_forward.{role}_proj", bias=False)
            for role in ("gate", "up", "down")
        )
        mlp = Perceptron(gate, up, down, self.config.activation)
        first = self.norm(f"{name}.attention_norm")
        return Block(pre_norm(first, attention, self.norm(f"{name}.ffn_norm"), mlp))

    def _merger(self) -> list[Part]:
        if not self.config.merges_patches:
            return []
        return [
            replace(self.norm(f"{_PROJECTOR}.norm"), norm_epsilon=self.config.text.epsilon),
            Merge(self.config.merge_size, channels_first=True),
            self.linear(f"{_PROJECTOR}.patch_merger.merging_layer", bias=False),
        ]

    def head(self) -> Chain:
        config = self.config
        if config.projector_activation not in ACTIVATIONS:
            raise config.text.outer.error("projector_hidden_act", "which is not a known activation")
        up = self.linear(f"{_PROJECTOR}.linear_1", config.has_projector_bias)
        down = self.linear(f"{_PROJECTOR}.linear_2", config.has_projector_bias)
        row = self.tensors[EMBEDDING].item(config.break_id)
        return chain(
            *self._merger(),
            Perceptron(None, up, down, config.projector_activation),
            RowBreaks(Weight(f"{EMBEDDING}[{config.break_id}]", row)),
        )

    def sizing(self) -> Sizing:
        return Sizing(longest_edge=self.config.longest_edge)
