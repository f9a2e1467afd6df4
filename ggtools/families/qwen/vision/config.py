"""After configuration_*.py in transformers' models/qwen*, and image_processing_qwen2_vl.py."""

from typing import Any, ClassVar

from ggtools.families.common.vision.config import AreaLimitedConfig
from ggtools.families.qwen.config import deepstack_layers, rope_sections

_SHARED = {"num_heads": 16, "spatial_merge_size": 2, "temporal_patch_size": 2, "rope_theta": 1e4}


class QwenVisionConfig(AreaLimitedConfig):
    parts = ("visual",)
    spellings: ClassVar[dict[str, str]] = {
        "num_hidden_layers": "depth",
        "num_attention_heads": "num_heads",
    }

    @property
    def epsilon(self) -> float:
        return 1e-6

    @property
    def merge_size(self) -> int:
        return self.count("spatial_merge_size")

    @property
    def rope_sections(self) -> list[int]:
        return rope_sections(self.text)


class Qwen2VisionConfig(QwenVisionConfig):
    names = ("qwen2_vl",)
    defaults = {
        **_SHARED,
        "depth": 32,
        "embed_dim": 1280,
        "hidden_act": "quick_gelu",
        "mlp_ratio": 4,
        "patch_size": 14,
    }
    spellings = QwenVisionConfig.spellings | {"hidden_size": "embed_dim"}

    @property
    def intermediate_size(self) -> int:
        return int(self.width * self.real("mlp_ratio"))


class Qwen25VisionConfig(QwenVisionConfig):
    names = ("qwen2_5_vl",)
    defaults = {
        **_SHARED,
        "depth": 32,
        "hidden_size": 3584,
        "hidden_act": "silu",
        "intermediate_size": 3420,
        "patch_size": 14,
        "window_size": 112,
        "fullatt_block_indexes": [7, 15, 23, 31],
    }

    @property
    def full_layers(self) -> list[int]:
        listed = self.items("fullatt_block_indexes", int)
        return [layer for layer in range(self.num_layers) if layer in listed]


class Qwen3VisionConfig(QwenVisionConfig):
    names = ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
    defaults: ClassVar[dict[str, Any]] = {
        **_SHARED,
        "depth": 27,
        "hidden_size": 1152,
        "hidden_act": "gelu_pytorch_tanh",
        "intermediate_size": 4304,
        "patch_size": 16,
        "num_position_embeddings": 2304,
    }

    @property
    def deepstack_layers(self) -> list[int]:
        return deepstack_layers(self.text)
