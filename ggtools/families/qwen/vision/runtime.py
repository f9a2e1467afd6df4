"""After qwen2vl.cpp and qwen3vl.cpp in llama.cpp's tools/mtmd/models/."""

from dataclasses import replace
from typing import ClassVar

from ggtools.families.common.vision.runtime import ProjectorGraph
from ggtools.model.parts import Chain, Linear, Part, Sum, chain
from ggtools.model.run import Weight
from ggtools.model.vision import Block, GridPositions, GridRope, Merge, PatchAttention, Sizing

_WINDOW = 112


class Qwen2(ProjectorGraph):
    names: ClassVar[tuple[str, ...]] = ("qwen2vl_merger",)
    rope = GridRope(1e4, "across the head")
    swaps_feed_forward = True
    merge_key = "vision.spatial_merge_size"
    usual_merge = 2

    def patch_bias(self) -> Weight | None:
        return None

    def patch_embedding(self) -> Part:
        first = Linear(self.kernel("v.patch_embd.weight"), self.patch_bias())
        return Sum(first, Linear(self.kernel("v.patch_embd.weight.1")))

    def projections(self, name: str) -> list[Part]:
        return self.separate_projections(name)

    def full_attention_period(self) -> int:
        return self.header.count("vision.n_wa_pattern", 0)

    def attention(self, name: str, layer: int) -> PatchAttention:
        attention = super().attention(name, layer)
        period = self.full_attention_period()
        if not period or (layer + 1) % period == 0:
            return attention
        tokens = _WINDOW // self.patch_size // self.merge_size
        return replace(attention, window=tokens * self.merge_size)

    def head(self) -> Chain:
        if self.merge_size != 2:
            raise self.header.error(self.merge_key, "must be 2")
        return chain(self.optional_norm("v.post_ln"), Merge(2), self.perceptron("mm.0", "mm.2"))

    def sizing(self) -> Sizing:
        least = self.size("image_min_pixels")
        return Sizing(min_pixels=least, max_pixels=self.size("image_max_pixels"))


class Qwen25(Qwen2):
    names = ("qwen2.5vl_merger",)
    centered = False

    def full_attention_period(self) -> int:
        return self.header.count("vision.n_wa_pattern")


class Qwen3(Qwen2):
    names = ("qwen3vl_merger",)
    swaps_feed_forward = False

    def patch_bias(self) -> Weight:
        return self.vector("v.patch_embd.bias")

    def positions(self) -> Part:
        return GridPositions(self.vector("v.position_embd.weight"), stretch="ends aligned")

    def projections(self, name: str) -> list[Part]:
        return self.fused_projections(name)

    def full_attention_period(self) -> int:
        return 0

    def block(self, name: str, layer: int) -> Block:
        block = super().block(name, layer)
        merger = f"v.deepstack.{layer}"
        if f"{merger}.fc1.weight" not in self:
            return block
        norm = self.norm(f"{merger}.norm", 4 * self.n_embd)
        mlp = self.perceptron(f"{merger}.fc1", f"{merger}.fc2")
        return replace(block, deepstack=chain(Merge(2), norm, mlp))
