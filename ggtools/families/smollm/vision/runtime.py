"""After llama.cpp's tools/mtmd/models/siglip.cpp."""

from ggtools.families.common.vision.runtime import SiglipGraph
from ggtools.model.parts import Chain, Linear, chain
from ggtools.model.vision import Merge, Sizing


class Idefics3(SiglipGraph):
    names = ("idefics3",)
    usual_merge = 1

    def head(self) -> Chain:
        projection = Linear(self.weight("mm.model.fc.weight"))
        return chain(self.optional_norm("v.post_ln"), Merge(self.merge_size), projection)

    def sizing(self) -> Sizing:
        return Sizing(self.image_size, self.size("preproc_image_size"))
