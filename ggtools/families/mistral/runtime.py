"""After llama.cpp's src/models/mistral3.cpp."""

import math
from dataclasses import replace

from ggtools.families.common.runtime import Graph
from ggtools.model.attention import Attention


class Mistral3(Graph):
    architecture = "mistral3"
    adjacent_pairs = True
    loads_all_biases = True
    loads_experts = True
    loads_rope_factors = True

    def yarn_settings(self, factor: float) -> tuple[tuple[float, float], float]:
        fast = self.header.real("rope.scaling.yarn_beta_fast", 32)
        slow = self.header.real("rope.scaling.yarn_beta_slow", 1)
        multiplier = self.header.real("rope.scaling.yarn_log_multiplier", 0)
        if not (fast > 0 and slow > 0 and multiplier >= 0):
            raise self.header.error("rope.scaling.yarn_beta_fast", "or its like is not positive")
        growth = 0.1 * math.log(max(factor, 1))
        return (fast, slow), (1 + growth) / (1 + multiplier * growth)

    def attention(self, name: str, layer: int) -> Attention:
        self.expect("realtime_delay_tokens", not self.header.count("realtime_delay_tokens", 0))
        self.yarn_settings(1)  # Read even without YaRN.
        attention = super().attention(name, layer)
        if scale := self.header.real("attention.temperature_scale", 0):
            step = self.header.positive("rope.scaling.original_context_length", self.context_length)
            return replace(attention, temperature_scale=scale, temperature_step=step)
        return attention
