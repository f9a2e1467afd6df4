"""gpt-oss to GGUF and back."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ggtools.families.common.convert import Converter
from ggtools.families.common.layer import RENAMED_PRE_NORMS, Layer
from ggtools.families.common.rope import RopeSupport
from ggtools.families.common.rules import TRANSPOSE, Pool, Rule
from ggtools.families.common.windows import add_window, restore_window
from ggtools.formats.header import Header
from ggtools.tensors import Interleaved, Tensor, select_rows, transposed

_SWIGLU_CONSTANTS = {"swiglu_alpha": 1.702, "swiglu_limit": 7.0}  # src/llama-graph.cpp
_USUAL_PERIOD = 2


@dataclass(frozen=True)
class _Alternating(Rule):
    """The even (gate) or odd (up) outputs of every expert's fused weight or bias."""

    parity: int = 0

    @property
    def _is_bias(self) -> bool:
        return len(self.shape) == 2

    def gather(self, pool: Pool) -> Tensor | None:
        experts, outputs, *inputs = self.shape
        both = pool.take(self.source, (experts, *inputs, 2 * outputs))
        if both is None:
            return None
        if self._is_bias:
            return select_rows(both, 2, [self.parity], axis=-1)
        return select_rows(transposed(both), 2, [self.parity])

    def scatter(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if self.parity:
            return {}  # The gate's rule restores both.
        gate = tensors[self.target]
        up = tensors[self.target.replace("ffn_gate", "ffn_up")]
        if self._is_bias:
            return {self.source: Interleaved(gate, up)}
        return {self.source: Interleaved(transposed(gate), transposed(up))}


class GptOss(Converter):
    model_type = "gpt_oss"
    architecture = "gpt-oss"
    has_window = True
    requires_head = True
    rope = RopeSupport(unrounded_yarn=True)  # The released models have it.

    def check(self) -> None:
        super().check()
        for key, fixed in _SWIGLU_CONSTANTS.items():
            if self.config.real(key) != fixed:
                raise self.refusal(key, f"always uses {fixed}")
        if not self.config.flag("attention_bias"):
            raise self.refusal("attention_bias", "needs the biases")

    def add_keys(self) -> None:
        super().add_keys()
        self.add_expert_keys(self.config.intermediate_size)
        add_window(self, _USUAL_PERIOD)

    def add_norms(self, layer: Layer) -> None:
        layer.norms(RENAMED_PRE_NORMS)

    def add_mixer(self, layer: Layer) -> None:
        layer.attention(bias=True, output_bias=True)
        layer.add("self_attn.sinks", "attn_sinks.weight", (self.config.num_heads,))

    def add_feed_forward(self, layer: Layer) -> None:
        count = self.config.num_experts
        hidden_size = self.config.hidden_size
        size = self.config.intermediate_size
        widening = count, size, hidden_size
        narrowing = count, hidden_size, size
        layer.linear("mlp.router", "ffn_gate_inp", (count, hidden_size), bias=True)
        for parity, role in enumerate(("gate", "up")):
            weight = layer.names("mlp.experts.gate_up_proj", f"ffn_{role}_exps.weight")
            bias = layer.names("mlp.experts.gate_up_proj_bias", f"ffn_{role}_exps.bias")
            self.rules.append(_Alternating(*weight, widening, parity=parity))
            self.rules.append(_Alternating(*bias, (count, size), parity=parity))
        layer.add("mlp.experts.down_proj", "ffn_down_exps.weight", narrowing, TRANSPOSE, widening)
        layer.add("mlp.experts.down_proj_bias", "ffn_down_exps.bias", (count, hidden_size))

    @classmethod
    def restore(cls, header: Header) -> dict[str, Any]:
        values = super().restore(header) | restore_window(header, _USUAL_PERIOD)
        return values | {
            "intermediate_size": header.per_layer("expert_feed_forward_length")[0],
            "rope_scaling": values["rope_scaling"] or {"rope_type": "default"},
        }
