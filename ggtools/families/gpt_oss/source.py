"""After transformers' models/gpt_oss/modeling_gpt_oss.py."""

from dataclasses import replace

from ggtools.families.common.source import Decoder
from ggtools.model.attention import Attention
from ggtools.model.parts import CLAMPED_SWIGLU, FeedForward, Linear, Part
from ggtools.model.run import Weight
from ggtools.tensors import select_rows, transposed


class GptOss(Decoder):
    model_type = "gpt_oss"

    def attention(self, name: str, layer: int) -> Attention:
        sinks = self.weight(f"{name}.sinks", self.config.num_heads)
        return replace(super().attention(name, layer), sinks=sinks)

    def _expert_weights(self, name: str, outputs: int, inputs: int) -> Weight:
        stored = self.weight(name, self.config.num_experts, inputs, outputs)
        return replace(stored, tensor=transposed(stored.tensor))

    def _gate_and_up(self, name: str) -> list[Linear]:
        outputs = 2 * self.config.intermediate_size
        halves = Linear(self._expert_weights(name, outputs, self.hidden_size)).unzip(1)
        biases = self.weight(f"{name}_bias", self.config.num_experts, outputs)
        return [
            Linear(half.weight, replace(biases, tensor=select_rows(biases.tensor, 2, [parity], -1)))
            for parity, half in enumerate(halves)
        ]

    def feed_forward(self, name: str, layer: int) -> Part:
        config = self.config
        for key, known in (("swiglu_alpha", 1.702), ("swiglu_limit", 7.0)):
            if config.real(key) != known:
                raise config.error(key, "which the verifier cannot compute")
        stem = f"{name}.mlp.experts"
        gate, up = self._gate_and_up(f"{stem}.gate_up_proj")
        down = Linear(
            self._expert_weights(f"{stem}.down_proj", self.hidden_size, config.intermediate_size),
            self.weight(f"{stem}.down_proj_bias", config.num_experts, self.hidden_size),
        )
        return self.experts(f"{name}.mlp", FeedForward(gate, up, down, CLAMPED_SWIGLU), "router")
