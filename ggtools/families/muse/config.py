"""After transformers' models/muse_glimmer/configuration_muse_glimmer.py."""

from typing import Any

from ggtools.source.config import FULL, SLIDING, Config, Wrapper


class MuseGlimmerWrapper(Wrapper):
    model_type = "muse_glimmer"
    text_type = "muse_glimmer_text"
    tied = False


class MuseGlimmerConfig(Config):
    model_type = "muse_glimmer_text"
    class_name = "MuseGlimmerTextModel"
    defaults = Config.defaults | {
        "vocab_size": 202048,
        "hidden_size": 6656,
        "intermediate_size": 19968,
        "num_hidden_layers": 52,
        "num_attention_heads": 32,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "post_norm_eps": 1e-8,
        "sliding_window": 2048,
        "final_logit_softcapping": 20.0,
        "qk_scale_factor": 3.87,
        "output_multiplier": 26**-0.5,
    }
    spellings = {"hidden_act": "hidden_activation"}
    layer_kinds = (FULL, SLIDING)
    norm_offset = 1.0

    def default_layer_types(self) -> list[str]:
        """Counted from the last layer, which has full attention."""
        return [SLIDING if i % 4 else FULL for i in reversed(range(self.num_layers))]

    def uses_rope(self, layer: int) -> bool:
        """transformers reads layer_rope_theta only as a switch."""
        if not self.has("layer_rope_theta"):
            return self.default_layer_types()[layer] == SLIDING
        return bool(self.items("layer_rope_theta", (int, float), self.num_layers)[layer])

    @classmethod
    def as_saved(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Only the multimodal type has a head. Its image encoder is left without layers."""
        return {
            "architectures": ["MuseGlimmerForConditionalGeneration"],
            "model_type": MuseGlimmerWrapper.model_type,
            "text_config": values,
            "vision_config": {"num_hidden_layers": 0},
        }

    def saved_name(self, name: str) -> str:
        return name.replace("model.", "model.language_model.", 1)
