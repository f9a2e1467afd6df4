"""After llama.cpp's tools/mtmd/models/pixtral.cpp."""

from ggtools.families.common.vision.runtime import ProjectorGraph
from ggtools.model.parts import Chain, Linear, Norm, Part, chain
from ggtools.model.vision import GridRope, Merge, RowBreaks, Sizing


class Pixtral(ProjectorGraph):
    names = ("pixtral",)
    centered = False
    rope = GridRope(1e4, "adjacent", staggered=True)
    merge_key = "vision.spatial_merge_size"
    usual_merge = 1

    def _merger(self) -> list[Part]:
        if "mm.patch_merger.weight" not in self:
            return []
        return [
            Norm(self.n_embd, self.epsilon, self.vector("mm.input_norm.weight")),
            Merge(self.merge_size, channels_first=True),
            Linear(self.weight("mm.patch_merger.weight")),
        ]

    def head(self) -> Chain:
        return chain(
            self.optional_norm("v.post_ln"),
            *self._merger(),
            self.perceptron("mm.1", "mm.2"),
            RowBreaks(self.vector("v.token_embd.img_break")),
        )

    def sizing(self) -> Sizing:
        return Sizing(longest_edge=self.size("preproc_image_size"))
