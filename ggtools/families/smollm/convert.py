"""SmolLM3 to GGUF and back."""

from ggtools.families.common.convert import Converter


class SmolLM3(Converter):
    model_type = "smollm3"
    architecture = "smollm3"
    permutes = True

    def check(self) -> None:
        super().check()
        config = self.config
        self.forbid("mlp_bias", "attention_bias")
        if any(config.uses_rope(i) != bool((i + 1) % 4) for i in range(config.num_layers)):
            key = "no_rope_layers" if config.has("no_rope_layers") else "no_rope_layer_interval"
            raise self.refusal(key, "always skips RoPE in every fourth layer")
