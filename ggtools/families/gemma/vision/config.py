"""After configuration_*.py and image_processing_*.py in models/{siglip,gemma3,gemma4*}."""

import math
from collections.abc import Sequence

from ggtools.families.common.vision.config import HALVES, VisionConfig
from ggtools.formats.folder import Folder
from ggtools.source.config import Config
from ggtools.source.settings import Settings


class Gemma3VisionConfig(VisionConfig):
    names = ("gemma3",)
    parts = ("vision_tower", "multi_modal_projector")
    unread = ("vision_tower.head.",)
    defaults = {
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "image_size": 224,
        "patch_size": 16,
        "hidden_act": "gelu_pytorch_tanh",
        "layer_norm_eps": 1e-6,
    }
    processor_defaults = {**HALVES}

    @property
    def merge_size(self) -> int:
        outer = self.text.outer
        patches = self.count("image_size") // self.patch_size
        tokens = math.isqrt(outer.count("mm_tokens_per_image", 256))
        if tokens > patches:
            raise self.error("image_size", f"which is too small for {tokens} tokens to a side")
        return patches // tokens


class Gemma4VisionConfig(VisionConfig):
    names = ("gemma4",)
    parts = ("vision_tower", "embed_vision")
    defaults = {
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 16,
        "num_attention_heads": 12,
        "num_key_value_heads": 12,
        "head_dim": 64,
        "hidden_activation": "gelu_pytorch_tanh",
        "rms_norm_eps": 1e-6,
        "rope_theta": 100.0,
        "pooling_kernel_size": 3,
        "patch_size": 16,
        "position_embedding_size": 10240,
    }
    processor_defaults = {"image_mean": 0.0, "image_std": 1.0, "do_normalize": False}
    spellings = {"hidden_act": "hidden_activation", "layer_norm_eps": "rms_norm_eps"}

    @property
    def head_size(self) -> int:
        return self.count("head_dim")

    @property
    def num_kv_heads(self) -> int:
        return self.count("num_key_value_heads")

    @property
    def merge_size(self) -> int:
        return self.count("pooling_kernel_size")


class Gemma4UnifiedVisionConfig(VisionConfig):
    """It has no blocks: each square of pixels becomes a token."""

    names = ("gemma4_unified",)
    parts = ("embed_vision",)
    defaults = {
        "mm_embed_dim": 3840,
        "mm_posemb_size": 1120,
        "rms_norm_eps": 1e-6,
        "pooling_kernel_size": 3,
        "patch_size": 16,
        "num_hidden_layers": 0,
        "num_attention_heads": 1,
        "hidden_act": "gelu_pytorch_tanh",
    }
    processor_defaults = Gemma4VisionConfig.processor_defaults
    spellings = {"hidden_size": "mm_embed_dim", "layer_norm_eps": "rms_norm_eps"}

    def __init__(self, text: Config, processor: Settings, folders: Sequence[Folder]) -> None:
        super().__init__(text, processor, folders)
        self.patch_size *= self.count("pooling_kernel_size")

    @property
    def intermediate_size(self) -> int:
        return 0

    @property
    def merge_size(self) -> int:
        return 1
