"""The image encoders of LFM2-VL and LFM3-VL to projector files."""

import math
from typing import ClassVar

import numpy as np

from ggtools.families.common.vision.convert import ProjectorConverter, SiglipConverter
from ggtools.families.lfm.vision.config import Lfm2VisionConfig, Lfm3VisionConfig, LfmVisionConfig

_PROJECTOR = "multi_modal_projector"
_TOKEN_OPTIONS = {
    "min_image_tokens": "--image-min-tokens",
    "max_image_tokens": "--image-max-tokens",
}


class _Lfm(ProjectorConverter):
    filters: ClassVar[tuple[str, ...]]
    """Those with which llama.cpp can resize this family's images."""
    vision: LfmVisionConfig

    def check(self) -> None:
        super().check()
        outer = self.config.outer
        if self.vision.projector_activation not in ("gelu", "gelu_tanh"):
            raise outer.error("projector_hidden_act", "but llama.cpp always uses GELU")
        if not self.vision.has_projector_bias:
            raise outer.error("projector_bias", "but llama.cpp needs the biases")
        if self.vision.resample not in self.filters:
            raise self.vision.processor.error("resample", "but llama.cpp lacks that filter here")

    def add_keys(self) -> None:
        super().add_keys()
        self.keys["clip.vision.image_resize_algo"] = self.vision.resample

    def add_projector(self, first: str) -> None:
        hidden = self.vision.projector_width
        merged = self.width * self.vision.merge_size**2
        self.linear(f"{_PROJECTOR}.linear_1", first, (hidden, merged), bias=True)
        self.linear(f"{_PROJECTOR}.linear_2", "mm.2", (self.text_width, hidden), bias=True)


class Lfm2(_Lfm, SiglipConverter):
    names = ("lfm2_vl",)
    projector_type = "lfm2"
    tower_name = "vision_tower"
    layers_name = "vision_tower.encoder.layers"
    swaps_square_layers = False
    restored_settings = {"vision_use_head": False}
    filters = ("bilinear", "bicubic", "lanczos")
    vision: Lfm2VisionConfig

    def check(self) -> None:
        super().check()
        settings = self.vision
        if settings.merge_size < 2:
            raise self.config.outer.error("downsample_factor", "but llama.cpp needs at least 2")
        if settings.tiles("min_tiles") > settings.tiles("max_tiles"):
            raise settings.processor.error("min_tiles", "which is more than max_tiles")
        if math.isqrt(settings.count("num_patches")) ** 2 != settings.count("num_patches"):
            raise self.refusal("num_patches", "needs a square")

    def image_size(self) -> int:
        return 8 * self.vision.patch_size * self.vision.merge_size

    def add_keys(self) -> None:
        super().add_keys()
        settings = self.vision
        processor = settings.processor
        for key in ("min_tiles", "max_tiles"):
            self.set_count(f"preproc_{key}", settings.tiles(key))
        self.set_count("preproc_tile_size", processor.count("tile_size"))
        tolerance = np.float32(processor.real("max_pixels_tolerance"))
        self.keys["clip.vision.preproc_max_pixels_tolerance"] = tolerance
        for key, count in settings.unusual_tokens().items():
            self.notes.append(f"no key holds {key}; give llama.cpp {_TOKEN_OPTIONS[key]} {count}")
        if settings.tiles("max_tiles") > 1 and not processor.flag("use_thumbnail"):
            self.notes.append("use_thumbnail is false, but llama.cpp always adds one to tiles")

    def add_inputs(self) -> None:
        name = "vision_tower.embeddings"
        self.add_patch_matrix(f"{name}.patch_embedding.weight")
        self.add(f"{name}.patch_embedding.bias", "v.patch_embd.bias", (self.width,))
        table = self.vision.count("num_patches"), self.width
        self.add(f"{name}.position_embedding.weight", "v.position_embd.weight", table)

    def add_head(self) -> None:
        super().add_head()
        if self.vision.has_projector_norm:
            merged = self.width * self.vision.merge_size**2
            self.norm(f"{_PROJECTOR}.layer_norm", "mm.input_norm", merged)
        self.add_projector("mm.1")


class Lfm3(_Lfm):
    names = ("lfm3_vl",)
    projector_type = "lfm3vl"
    layers_name = "vision_tower.layers"
    block_norms = {"operator_norm": "ln1", "ffn_norm": "ln2"}
    feed_forward_names = {
        "gate": "feed_forward.w1",
        "up": "feed_forward.w3",
        "down": "feed_forward.w2",
    }
    output_name = "self_attn.out_proj"
    linear_biases = False
    norm_biases = False
    rope_theta = 1e6
    filters = ("bilinear", "bicubic")
    vision: Lfm3VisionConfig

    def check(self) -> None:
        super().check()
        fixed = {"spatial_merge_size": 2, "temporal_patch_size": 2, "conv_kernel_size": 3}
        for key, needed in fixed.items():
            if self.vision.count(key) != needed:
                raise self.refusal(key, f"needs {needed}")
        if self.vision.projector_activation != "gelu":
            raise self.config.outer.error("projector_hidden_act", "but llama.cpp's GELU is exact")

    def image_size(self) -> int:
        return 32 * self.vision.patch_size

    def add_keys(self) -> None:
        super().add_keys()
        settings = self.vision
        self.set_count("attention.head_count_kv", settings.num_kv_heads)
        self.set_count("spatial_merge_size", settings.merge_size)
        self.set_count("image_min_pixels", settings.min_pixels)
        self.set_count("image_max_pixels", settings.max_pixels)

    def add_inputs(self) -> None:
        stored = self.width, 3 * 2 * self.vision.patch_size**2
        self.add_frames("vision_tower.patch_embed.weight", stored)
        self.norm("vision_tower.embedding_norm", "v.embedding_norm")

    def add_mixer(self, source: str, target: str, layer: int) -> None:
        width = self.width
        if not self.vision.is_convolution(layer):
            super().add_mixer(source, target, layer)
            for each in ("q_norm", "k_norm"):
                size = self.vision.head_size
                self.norm(f"{source}.self_attn.{each}", f"{target}.attn_{each}", size)
            return
        name = f"{source}.conv"
        self.block_linear(f"{name}.in_proj", f"{target}.conv2d_in_proj", (3 * width, width))
        self.block_linear(f"{name}.spatial_conv", f"{target}.conv2d_spatial", (width, 1, 3, 3))
        self.block_linear(f"{name}.out_proj", f"{target}.conv2d_out_proj", (width, width))

    def add_head(self) -> None:
        self.linear(f"{_PROJECTOR}.layer_norm", "mm.input_norm", (self.width,), bias=True)
        self.add_projector("mm.0")
