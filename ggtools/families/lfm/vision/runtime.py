"""After siglip.cpp and lfm3vl.cpp in llama.cpp's tools/mtmd/models/."""

from dataclasses import replace

from ggtools.families.common.vision.runtime import ProjectorGraph
from ggtools.model.parts import Chain, Linear, Norm, Part, Sum, chain
from ggtools.model.vision import (
    GatedGridConvolution,
    GridPositions,
    GridRope,
    Merge,
    PatchAttention,
    Perceptron,
    Sizing,
)

_FILTER_KEY = "vision.image_resize_algo"


class _Lfm(ProjectorGraph):
    def projector(self, first: str, activation: str) -> Perceptron:
        up, down = (
            Linear(self.weight(f"{name}.weight"), self.vector(f"{name}.bias"))
            for name in (first, "mm.2")
        )
        return Perceptron(None, up, down, activation)

    def known_filter(self, stated: str, *known: str) -> str:
        if stated not in known:
            raise self.header.error(_FILTER_KEY, f"is none of {', '.join(known)}")
        return stated


class Lfm2(_Lfm):
    names = ("lfm2",)
    usual_merge = 1

    def positions(self) -> Part:
        return GridPositions(self.vector("v.position_embd.weight"), "antialiased")

    def _projector_norm(self) -> Norm | None:
        norm = self.optional_norm("mm.input_norm", self.n_embd * self.merge_size**2)
        return norm and replace(norm, norm_epsilon=1e-5)

    def head(self) -> Chain:
        return chain(
            self.optional_norm("v.post_ln"),
            Merge(self.merge_size),
            self._projector_norm(),
            self.projector("mm.1", "gelu_tanh"),
        )

    def sizing(self) -> Sizing:
        header = self.header
        stated = header.text(_FILTER_KEY, "bilinear")
        return Sizing(
            resample=self.known_filter(stated, "bilinear", "bicubic", "lanczos"),
            tile_size=header.count("vision.preproc_tile_size", 512),
            min_tiles=header.positive("vision.preproc_min_tiles", 2),
            max_tiles=header.positive("vision.preproc_max_tiles", 10),
            max_pixels_tolerance=header.real("vision.preproc_max_pixels_tolerance", 2.0),
        )


class Lfm3(_Lfm):
    names = ("lfm3vl",)
    centered = False
    rope = GridRope(1e6, "across the head")
    merge_key = "vision.spatial_merge_size"
    usual_merge = 2

    def inputs(self) -> Chain:
        for key in (self.merge_key, "vision.attention.head_count_kv"):
            self.header.count(key)  # Other projectors may omit these.
        norm = Norm(self.n_embd, self.epsilon, self.vector("v.embedding_norm.weight"))
        frames = (Linear(self.kernel(f"v.patch_embd.weight{end}")) for end in ("", ".1"))
        patches = Merge(self.patch_size, channels_first=True)
        return chain(self.pixels(), patches, Sum(*frames), norm)

    def projections(self, name: str) -> list[Part]:
        return self.separate_projections(name)

    def attention(self, name: str, layer: int) -> PatchAttention:
        return self.with_head_norms(name, super().attention(name, layer))

    def mixer(self, name: str, layer: int) -> Part:
        if f"{name}.conv2d_in_proj.weight" not in self:
            return self.attention(name, layer)
        return GatedGridConvolution(
            Linear(self.weight(f"{name}.conv2d_in_proj.weight")),
            self.vector(f"{name}.conv2d_spatial.weight"),
            Linear(self.weight(f"{name}.conv2d_out_proj.weight")),
        )

    def head(self) -> Chain:
        if self.merge_size != 2:
            raise self.header.error(self.merge_key, "must be 2")
        weight, bias = (self.vector(f"mm.input_norm.{each}") for each in ("weight", "bias"))
        norm = Norm(self.n_embd, 1e-6, weight, bias, centered=True)
        return chain(norm, Merge(2), self.projector("mm.0", "gelu"))

    def sizing(self) -> Sizing:
        return Sizing(
            min_pixels=self.header.positive("vision.image_min_pixels"),
            max_pixels=self.header.positive("vision.image_max_pixels"),
            resample=self.known_filter(self.header.text(_FILTER_KEY), "bilinear", "bicubic"),
        )
