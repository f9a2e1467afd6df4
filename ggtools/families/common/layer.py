"""The tensor rules of a layer's usual modules. GGUF's names are those of src/llama-arch.cpp."""

from collections.abc import Mapping

from ggtools.families.common.blueprint import Blueprint
from ggtools.families.common.rules import SAME, Axis, ExpertsRule, Rule, Transform, pair_halves
from ggtools.tensors import Shape

PRE_NORMS = {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}
RENAMED_PRE_NORMS = PRE_NORMS | {"post_attention_layernorm": "post_attention_norm"}
"""The same norms, in architectures for which llama.cpp kept the source's name."""
POST_NORMS = {
    "post_attention_layernorm": "post_attention_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}


class Layer:
    """Adds the rules of one layer. Names are relative to it."""

    def __init__(self, blueprint: Blueprint, index: int, root: str) -> None:
        self.blueprint = blueprint
        self.config = blueprint.config
        self.index = index
        self.prefix = f"{root}.{index}"

    def names(self, source: str, target: str) -> tuple[str, str]:
        return f"{self.prefix}.{source}", f"blk.{self.index}.{target}"

    def add(
        self,
        source: str,
        target: str,
        shape: Shape,
        transform: Transform = SAME,
        stored_shape: Shape | None = None,
    ) -> None:
        rule = Rule(*self.names(source, target), shape, transform, stored_shape)
        self.blueprint.rules.append(rule)

    def linear(
        self,
        source: str,
        target: str,
        shape: Shape,
        transform: Transform = SAME,
        bias: bool = False,
    ) -> None:
        stored_shape = shape[::-1] if transform.axis is Axis.BOTH else None
        self.add(f"{source}.weight", f"{target}.weight", shape, transform, stored_shape)
        if bias:
            of_bias = transform if transform.axis is Axis.ROWS else SAME
            self.add(f"{source}.bias", f"{target}.bias", shape[:1], of_bias)

    def norms(self, names: Mapping[str, str], transform: Transform = SAME, size: int = 0) -> None:
        shape = (size or self.config.hidden_size,)
        for source, target in names.items():
            self.add(f"{source}.weight", f"{target}.weight", shape, transform)

    def attention(
        self,
        permute: bool = False,
        bias: bool = False,
        output_bias: bool = False,
        inputs: str = "qkv",
        gated: bool = False,
    ) -> None:
        """`permute`: llama.cpp rotates adjacent pairs. `gated`: q_proj also holds a gate."""
        config = self.config
        head_size = config.head_size(self.index)
        q_size = config.num_heads * head_size
        kv_size = config.num_kv_heads(self.index) * head_size
        heights = {"q": 2 * q_size if gated else q_size, "k": kv_size, "v": kv_size}
        for letter in inputs:
            shape = heights[letter], config.hidden_size
            transform = pair_halves(head_size) if permute and letter != "v" else SAME
            self.linear(f"self_attn.{letter}_proj", f"attn_{letter}", shape, transform, bias)
        shape = config.hidden_size, q_size
        self.linear("self_attn.o_proj", "attn_output", shape, bias=output_bias)

    def head_norms(self, transform: Transform = SAME, letters: str = "qk") -> None:
        names = {f"self_attn.{letter}_norm": f"attn_{letter}_norm" for letter in letters}
        self.norms(names, transform, self.config.head_size(self.index))

    def _projections(self, size: int) -> dict[str, Shape]:
        widening = size, self.config.hidden_size
        return {"gate": widening, "up": widening, "down": widening[::-1]}

    def feed_forward(
        self, size: int = 0, bias: bool = False, module: str = "mlp", suffix: str = ""
    ) -> None:
        for role, shape in self._projections(size or self.config.intermediate_size).items():
            self.linear(f"{module}.{role}_proj", f"ffn_{role}{suffix}", shape, bias=bias)

    def experts(
        self, size: int, module: str = "mlp", spelling: Mapping[str, str] | None = None
    ) -> None:
        count = self.config.num_experts
        self.linear(f"{module}.gate", "ffn_gate_inp", (count, self.config.hidden_size))
        for role, shape in self._projections(size).items():
            own = spelling[role] if spelling else f"{role}_proj"
            names = self.names(f"{module}.experts.{{}}.{own}.weight", f"ffn_{role}_exps.weight")
            half = {"gate": 0, "up": 1}.get(role)
            fused_name = "down_proj" if half is None else "gate_up_proj"
            fused = f"{self.prefix}.{module}.experts.{fused_name}"
            rule = ExpertsRule(*names, (count, *shape), fused=(fused, f"{fused}.weight"), half=half)
            self.blueprint.rules.append(rule)
