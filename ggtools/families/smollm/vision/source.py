"""After transformers' models/idefics3/modeling_idefics3.py."""

from ggtools.families.common.vision.source import SiglipEncoder
from ggtools.families.smollm.vision.config import Idefics3VisionConfig
from ggtools.model.parts import Chain, chain
from ggtools.model.vision import Merge, Sizing


class Idefics3(SiglipEncoder):
    names = ("idefics3",)
    tower_name = "vision_model"
    layers_name = "vision_model.encoder.layers"
    config: Idefics3VisionConfig

    def head(self) -> Chain:
        return chain(
            self.norm("vision_model.post_layernorm"),
            Merge(self.config.merge_size),
            self.linear("connector.modality_projection.proj", bias=False),
        )

    def sizing(self) -> Sizing:
        return Sizing(self.config.tile_size, self.config.longest_edge)
