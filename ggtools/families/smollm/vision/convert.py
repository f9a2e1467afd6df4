"""The image encoder of SmolVLM and Idefics3 to a projector file."""

from ggtools.families.common.vision.convert import SiglipConverter
from ggtools.families.smollm.vision.config import Idefics3VisionConfig


class Idefics3(SiglipConverter):
    names = ("idefics3",)
    projector_type = "idefics3"
    tower_name = "vision_model"
    layers_name = "vision_model.encoder.layers"
    text_module = "text_model"
    vision: Idefics3VisionConfig

    def check(self) -> None:
        super().check()
        if self.vision.merge_size < 2:
            raise self.config.outer.error("scale_factor", "but llama.cpp needs at least 2")
        if self.vision.tile_size != self.image_size():
            needed = f"cuts tiles of that size, and max_image_size is {self.vision.tile_size}"
            raise self.refusal("image_size", needed)

    def add_keys(self) -> None:
        super().add_keys()
        self.set_count("preproc_image_size", self.vision.longest_edge)
        if not self.vision.processor.flag("do_image_splitting", True):
            self.notes.append("do_image_splitting is false, but llama.cpp always cuts tiles")

    def add_head(self) -> None:
        super().add_head()
        shape = self.text_width, self.width * self.vision.merge_size**2
        self.add("connector.modality_projection.proj.weight", "mm.model.fc.weight", shape)
