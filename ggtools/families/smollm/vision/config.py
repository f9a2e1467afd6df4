"""After configuration_idefics3.py and image_processing_idefics3.py. SmolVLM's are the same."""

from ggtools.families.common.vision.config import HALVES, VisionConfig


class Idefics3VisionConfig(VisionConfig):
    names = ("idefics3", "smolvlm")
    parts = ("vision_model", "connector")
    defaults = {
        "hidden_size": 1152,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 16,
        "image_size": 224,
        "patch_size": 32,
        "hidden_act": "gelu_pytorch_tanh",
        "layer_norm_eps": 1e-6,
    }
    processor_defaults = {
        **HALVES,
        "size": {"longest_edge": 4 * 364},
        "max_image_size": {"longest_edge": 364},
    }

    @property
    def merge_size(self) -> int:
        return self.text.outer.count("scale_factor", 2)

    @property
    def tile_size(self) -> int:
        return self.processor.section("max_image_size").count("longest_edge")

    @property
    def longest_edge(self) -> int:
        return self.processor.section("size").count("longest_edge")
