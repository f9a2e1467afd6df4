"""After configuration_*.py and image_processing_*.py in models/{lfm2_vl,siglip2,lfm3_vl}."""

from typing import ClassVar

from ggtools.families.common.vision.config import HALVES, AreaLimitedConfig, VisionConfig
from ggtools.source.config import activation_name

USUAL_TOKENS = {"min_image_tokens": 64, "max_image_tokens": 256}
_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # As PIL numbers them.


class LfmVisionConfig(VisionConfig):
    parts = ("vision_tower", "multi_modal_projector")
    usual_projector_width: ClassVar[int]

    @property
    def projector_width(self) -> int:
        return self.text.outer.count("projector_hidden_size", self.usual_projector_width)

    @property
    def projector_activation(self) -> str:
        return activation_name(self.text.outer.word("projector_hidden_act", "gelu"))

    @property
    def has_projector_bias(self) -> bool:
        return self.text.outer.flag("projector_bias", True)

    @property
    def resample(self) -> str:
        number = self.processor.count("resample", least=0)
        if number >= len(_FILTERS):
            raise self.processor.error("resample", "which is not a known filter")
        return _FILTERS[number]


class Lfm2VisionConfig(LfmVisionConfig):
    names = ("lfm2_vl",)
    unread = ("vision_tower.head.",)
    defaults = {
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "num_patches": 256,
        "patch_size": 16,
        "hidden_act": "gelu_pytorch_tanh",
        "layer_norm_eps": 1e-6,
    }
    processor_defaults = {
        **HALVES,
        **USUAL_TOKENS,
        "resample": _FILTERS.index("bilinear"),
        "do_image_splitting": True,
        "use_thumbnail": True,
        "min_tiles": 2,
        "max_tiles": 10,
        "tile_size": 512,
        "max_pixels_tolerance": 2.0,
    }
    usual_projector_width = 2560

    @property
    def merge_size(self) -> int:
        return self.text.outer.count("downsample_factor", 2)

    @property
    def has_projector_norm(self) -> bool:
        return self.text.outer.flag("projector_use_layernorm", True)

    def tiles(self, key: str) -> int:
        """For min_tiles or max_tiles."""
        return self.processor.count(key) if self.processor.flag("do_image_splitting") else 1

    def unusual_tokens(self) -> dict[str, int]:
        stated = {key: self.processor.count(key) for key in USUAL_TOKENS}
        return {key: count for key, count in stated.items() if count != USUAL_TOKENS[key]}


class Lfm3VisionConfig(LfmVisionConfig, AreaLimitedConfig):
    names = ("lfm3_vl",)
    renamed_modules = {
        "patchifier": "patch_embed",
        "q_layernorm": "q_norm",
        "k_layernorm": "k_norm",
    }
    defaults = {
        "hidden_size": 1024,
        "intermediate_size": 2560,
        "num_hidden_layers": 14,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "patch_size": 16,
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
        "conv_kernel_size": 3,
        "norm_eps": 1e-5,
        "rope_theta": 1e6,
    }
    processor_defaults = AreaLimitedConfig.processor_defaults | {
        "resample": _FILTERS.index("bicubic")
    }
    spellings = {"layer_norm_eps": "norm_eps"}
    usual_projector_width = 4096

    @property
    def activation(self) -> str:
        return "silu"

    @property
    def num_kv_heads(self) -> int:
        return self.count("num_key_value_heads")

    @property
    def merge_size(self) -> int:
        return self.count("spatial_merge_size")

    def is_convolution(self, layer: int) -> bool:
        if not self.has("layer_types"):
            return layer < 2 or layer % 2 == 1
        return bool(self.items("layer_types", str, self.num_layers)[layer] == "conv")
