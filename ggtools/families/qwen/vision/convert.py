"""Qwen's image encoders to projector files."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ggtools.families.common.rules import SAME, Pool, Rule, Transform
from ggtools.families.common.vision.convert import ProjectorConverter
from ggtools.families.qwen.vision.config import (
    Qwen3VisionConfig,
    Qwen25VisionConfig,
    QwenVisionConfig,
)
from ggtools.formats.header import Header
from ggtools.tensors import InMemory, Shape, Stacked, Tensor

_WINDOW = 112


@dataclass(frozen=True)
class _ThirdRule(Rule):
    """The query, key or value of a fused projection. `thirds` are the names of all three."""

    thirds: tuple[str, ...] = ()

    @property
    def _whole(self) -> Shape:
        return 3 * self.shape[0], *self.shape[1:]

    def gather(self, pool: Pool) -> Tensor | None:
        fused = pool.take(self.source, self._whole)
        top = self.thirds.index(self.target) * self.shape[0]
        return fused and fused.part(top, top + self.shape[0])

    def scatter(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        parts = [tensors[name] for name in self.thirds]
        if len(self.shape) == 1:
            return {self.source: InMemory.of(np.concatenate([part.array() for part in parts]))}
        return {self.source: Stacked(parts, self._whole)}


def _fuse_experts(tensors: dict[str, Tensor], name: str, count: int) -> None:
    for fused, roles in (("gate_up_proj", ("gate", "up")), ("down_proj", ("down",))):
        parts = [tensors.pop(f"{name}.{e}.{r}_proj.weight") for e in range(count) for r in roles]
        height, width = parts[0].shape
        tensors[f"{name}.{fused}"] = Stacked(parts, (count, len(roles) * height, width))


class Qwen2(ProjectorConverter):
    names: ClassVar[tuple[str, ...]] = ("qwen2_vl",)
    projector_type = "qwen2vl_merger"
    layers_name = "visual.blocks"
    block_norms = {"norm1": "ln1", "norm2": "ln2"}
    feed_forward_names = {"up": "mlp.fc1", "down": "mlp.fc2"}
    attention_name = "attn"
    output_name = "attn.proj"
    swaps_square_layers = True
    rope_theta = 1e4
    merger_names: ClassVar[tuple[str, str, str]] = ("ln_q", "mlp.0", "mlp.2")
    vision: QwenVisionConfig

    def check(self) -> None:
        super().check()
        for key in ("spatial_merge_size", "temporal_patch_size"):
            if self.vision.count(key) != 2:
                raise self.refusal(key, "needs 2")

    def image_size(self) -> int:
        return 40 * self.vision.patch_size

    def add_keys(self) -> None:
        super().add_keys()
        self.set_count("spatial_merge_size", self.vision.merge_size)
        self.set_count("image_min_pixels", self.vision.min_pixels)
        self.set_count("image_max_pixels", self.vision.max_pixels)

    def add_inputs(self) -> None:
        side = self.vision.patch_size
        self.add_frames("visual.patch_embed.proj.weight", (self.width, 3, 2, side, side))

    def add_projections(self, source: str, target: str, rotated: Transform = SAME) -> None:
        for suffix, shape in (("weight", (self.width, self.width)), ("bias", (self.width,))):
            thirds = tuple(f"{target}.attn_{each}.{suffix}" for each in "qkv")
            for name in thirds:
                self.rules.append(_ThirdRule(f"{source}.qkv.{suffix}", name, shape, thirds=thirds))

    def add_merger(self, source: str, targets: tuple[str, str, str], norm_size: int) -> None:
        norm, up, down = (f"{source}.{name}" for name in self.merger_names)
        merged = self.width * self.vision.merge_size**2
        self.norm(norm, targets[0], norm_size)
        self.linear(up, targets[1], (merged, merged), bias=True)
        self.linear(down, targets[2], (self.text_width, merged), bias=True)

    def add_head(self) -> None:
        self.add_merger("visual.merger", ("v.post_ln", "mm.0", "mm.2"), self.width)

    @classmethod
    def restore_text(cls, values: dict[str, Any], header: Header) -> dict[str, Any]:
        if "rope_parameters" in values:
            return values
        sections = header.items("rope.dimension_sections")[:3]
        scaling = values["rope_scaling"] or {"rope_type": "default"}
        return values | {"rope_scaling": scaling | {"mrope_section": sections}}


class Qwen25(Qwen2):
    names = ("qwen2_5_vl",)
    projector_type = "qwen2.5vl_merger"
    feed_forward_names = {role: f"mlp.{role}_proj" for role in ("gate", "up", "down")}
    norm_biases = False
    vision: Qwen25VisionConfig

    def add_keys(self) -> None:
        super().add_keys()
        settings = self.vision
        if settings.count("window_size") != _WINDOW:
            raise self.refusal("window_size", f"always has {_WINDOW}")
        period = min(settings.full_layers, default=settings.num_layers) + 1
        if settings.full_layers != list(range(period - 1, settings.num_layers, period)):
            raise self.refusal("fullatt_block_indexes", "needs them at a fixed interval")
        self.set_count("n_wa_pattern", period)


class Qwen3(Qwen2):
    names = ("qwen3_vl",)
    projector_type = "qwen3vl_merger"
    feed_forward_names = {"up": "mlp.linear_fc1", "down": "mlp.linear_fc2"}
    swaps_square_layers = False
    merger_names = ("norm", "linear_fc1", "linear_fc2")
    vision: Qwen3VisionConfig

    def _table_side(self) -> int:
        return math.isqrt(self.vision.count("num_position_embeddings"))

    def image_size(self) -> int:
        return self._table_side() * self.vision.patch_size

    def add_inputs(self) -> None:
        super().add_inputs()
        self.add("visual.patch_embed.proj.bias", "v.patch_embd.bias", (self.width,))
        table = self._table_side() ** 2, self.width
        self.add("visual.pos_embed.weight", "v.position_embd.weight", table)

    def add_projections(self, source: str, target: str, rotated: Transform = SAME) -> None:
        self.block_linear(f"{source}.qkv", f"{target}.attn_qkv", (3 * self.width, self.width))

    def add_head(self) -> None:
        super().add_head()
        layers = self.vision.deepstack_layers
        if len(set(layers) & set(range(self.vision.num_layers))) != len(layers):
            raise self.refusal("deepstack_visual_indexes", "needs each to name another block")
        for index, layer in enumerate(layers):
            name = f"v.deepstack.{layer}"
            targets = f"{name}.norm", f"{name}.fc1", f"{name}.fc2"
            merged = self.width * self.vision.merge_size**2
            self.add_merger(f"visual.deepstack_merger_list.{index}", targets, merged)

    def restore_text_tensors(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Within these models, transformers takes experts only fused."""
        tensors = super().restore_text_tensors(tensors)
        first = ".0.down_proj.weight"
        for name in [
            n for n in tensors if n.startswith("model.") and n.endswith(f"experts{first}")
        ]:
            _fuse_experts(tensors, name.removesuffix(first), self.config.num_experts)
        return tensors
