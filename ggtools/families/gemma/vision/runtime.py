"""After siglip.cpp, gemma4v.cpp and gemma4uv.cpp in llama.cpp's tools/mtmd/models/."""

from dataclasses import replace
from typing import ClassVar

import numpy as np

from ggtools.families.common.vision.runtime import ProjectorGraph, SiglipGraph
from ggtools.formats.header import UnloadableError
from ggtools.formats.projector import ProjectorHeader
from ggtools.model.parts import Chain, Linear, Norm, Part, Scale, chain
from ggtools.model.run import Weight
from ggtools.model.vision import (
    Average,
    AxisPositions,
    Clipped,
    GridRope,
    Merge,
    PatchAttention,
    Pixels,
    Sizing,
    Standardize,
)
from ggtools.tensors import transposed

_FLT_MAX = float(np.finfo(np.float32).max)


class Gemma3(SiglipGraph):
    names = ("gemma3",)
    usual_merge = 4

    def head(self) -> Chain:
        projection = self.unquantized("mm.input_projection.weight")
        if len(projection.tensor.shape) != 2:
            raise UnloadableError(f"tensor {projection.name} is not a matrix")
        return chain(
            self.optional_norm("v.post_ln"),
            Average(self.merge_size),
            Norm(self.n_embd, self.epsilon, self.vector("mm.soft_emb_norm.weight")),
            Linear(Weight(projection.name, transposed(projection.tensor))),
        )

    def sizing(self) -> Sizing:
        return Sizing(self.image_size)


class Gemma4(ProjectorGraph):
    names: ClassVar[tuple[str, ...]] = ("gemma4v",)
    centered = False
    rope = GridRope(100.0, "within each half", columns_first=True)
    usual_merge = 3

    def _bound(self, name: str, default: float) -> float:
        scalar = self.optional(name)
        return float(np.nan_to_num(scalar.tensor.values().flat[0])) if scalar else default

    def _range(self, name: str) -> list[float]:
        return [self._bound(f"{name}_min", -_FLT_MAX), self._bound(f"{name}_max", _FLT_MAX)]

    def projection(self, name: str) -> Part:
        linear = self.linear(name)
        if not any(f"{name}.{x}put_{end}" in self for x in ("in", "out") for end in ("min", "max")):
            return linear
        return Clipped(linear, self._range(f"{name}.input"), self._range(f"{name}.output"))

    def activation(self) -> str:
        super().activation()  # The keys are checked, and then overruled.
        return "gelu_tanh"

    def pixels(self) -> Pixels:
        return super().pixels().centered()

    def patch_embedding(self) -> Part:
        return Linear(self.kernel("v.patch_embd.weight"))

    def positions(self) -> Part:
        tables = self.weight("v.position_embd.weight")
        if tables.tensor.shape[:-2] != (2,):
            raise UnloadableError(f"tensor {tables.name} is not two tables")
        by_column, by_row = (Weight(tables.name, tables.tensor.item(axis)) for axis in range(2))
        return AxisPositions(by_column, by_row)

    def attention(self, name: str, layer: int) -> PatchAttention:
        normed = self.with_head_norms(name, super().attention(name, layer))
        value = chain(normed.value, Norm(self.d_head, self.epsilon))
        return replace(normed, value=value, attention_scale=1.0)

    def _standardize(self) -> Standardize | None:
        if "v.std_bias" not in self or "v.std_scale" not in self:
            return None
        return Standardize(self.vector("v.std_bias"), self.vector("v.std_scale"))

    def head(self) -> Chain:
        return chain(
            self.optional_norm("v.post_ln"),
            Average(self.merge_size),
            Scale(multiplier=self.n_embd**0.5),
            self._standardize(),
            Norm(self.n_embd, self.epsilon),
            Linear(self.weight("mm.input_projection.weight")),
        )


class Gemma4Unified(Gemma4):
    names = ("gemma4uv",)

    def __init__(self, header: ProjectorHeader) -> None:
        super().__init__(header)
        self.patch_size *= self.merge_size
        self.merge_size = 1

    def _patch_norm(self, index: int, size: int) -> Norm:
        name = f"v.patch_norm.{index}"
        return Norm(size, 1e-5, self.vector(f"{name}.weight"), self.vector(f"{name}.bias"), True)

    def inputs(self) -> Chain:
        return chain(
            ProjectorGraph.pixels(self),
            Merge(self.patch_size, channels_first=True),
            self._patch_norm(1, 3 * self.patch_size**2),
            Linear(self.weight("v.patch_embd.weight"), self.vector("v.patch_embd.bias")),
            self._patch_norm(2, self.n_embd),
            self.positions(),
            self._patch_norm(3, self.n_embd),
        )

    def head(self) -> Chain:
        projection = Linear(self.weight("mm.input_projection.weight"))
        return chain(Norm(self.n_embd, self.epsilon), projection)
