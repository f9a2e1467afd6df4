"""The tensor rules of a layer's usual modules. GGUF's names are those of src/llama-arch.cpp."""

from collections.abc import Mapping, Sequence

from ggtools.dtypes import F32
from ggtools.families.common.blueprint import Blueprint
from ggtools.families.common.rules import (
    SAME,
    Axis,
    ExpertsRule,
    Rule,
    Share,
    ShareRule,
    Transform,
    pair_halves,
    reshape,
)
from ggtools.tensors import Placeholder, Shape, Zeros, select_rows

PRE_NORMS = {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}
RENAMED_PRE_NORMS = PRE_NORMS | {"post_attention_layernorm": "post_attention_norm"}
"""The same norms, in architectures for which llama.cpp kept the source's name."""
POST_NORMS = {
    "post_attention_layernorm": "post_attention_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
SANDWICH_NORMS = {
    "input_layernorm": "attn_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    **POST_NORMS,
}
NAMED_PROJECTIONS = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
NUMBERED_PROJECTIONS = {"gate": "w1", "up": "w3", "down": "w2"}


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

    def bias_or_zeros(self, source: str, target: str, size: int, is_stored: bool) -> None:
        """For a bias that llama.cpp demands."""
        if is_stored:
            self.add(source, target, (size,))
        else:
            self.blueprint.constants[self.names(source, target)[1]] = Zeros((size,))

    def split(self, source: str, stored_shape: Shape, shares: Sequence[Share]) -> None:
        """A tensor that GGUF has as several. Between them, the shares hold all its rows."""
        named = tuple(s._replace(target=self.names(source, s.target)[1]) for s in shares)
        period = sum(len(share.rows) for share in shares)
        for share in named:
            rows = select_rows(Placeholder(stored_shape, F32), period, share.rows)
            shape = share.transform.forward(rows).shape
            names = f"{self.prefix}.{source}", share.target
            rule = ShareRule(*names, shape, stored_shape=stored_shape, own=share, shares=named)
            self.blueprint.rules.append(rule)

    def convolution(
        self, source: str, target: str, channels: int, taps: int, transform: Transform = SAME
    ) -> None:
        stored = channels, 1, taps
        flat = reshape(stored, (channels, taps)).then(transform)
        self.add(f"{source}.weight", f"{target}.weight", (channels, taps), flat, stored)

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
        module: str = "self_attn",
        output: str = "o_proj",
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
            self.linear(f"{module}.{letter}_proj", f"attn_{letter}", shape, transform, bias)
        shape = config.hidden_size, q_size
        self.linear(f"{module}.{output}", "attn_output", shape, bias=output_bias)

    def head_norms(self, transform: Transform = SAME, letters: str = "qk") -> None:
        names = {f"self_attn.{letter}_norm": f"attn_{letter}_norm" for letter in letters}
        self.norms(names, transform, self.config.head_size(self.index))

    def norms_across_heads(self) -> None:
        config = self.config
        for letter, heads in (("q", config.num_heads), ("k", config.num_kv_heads())):
            names = {f"self_attn.{letter}_norm": f"attn_{letter}_norm"}
            self.norms(names, size=heads * config.head_size())

    def feed_forward(
        self,
        size: int = 0,
        bias: bool = False,
        module: str = "mlp",
        suffix: str = "",
        spelling: Mapping[str, str] = NAMED_PROJECTIONS,
    ) -> None:
        widening = size or self.config.intermediate_size, self.config.hidden_size
        for role, own in spelling.items():
            shape = widening[::-1] if role == "down" else widening
            self.linear(f"{module}.{own}", f"ffn_{role}{suffix}", shape, bias=bias)

    def fused_feed_forward(self) -> None:
        """For architectures that keep gate and up in one tensor."""
        size = self.config.intermediate_size
        self.linear("mlp.gate_up_proj", "ffn_up", (2 * size, self.config.hidden_size))
        self.linear("mlp.down_proj", "ffn_down", (self.config.hidden_size, size))

    def experts(
        self,
        size: int,
        module: str = "mlp",
        spelling: Mapping[str, str] = NAMED_PROJECTIONS,
        width: int = 0,
    ) -> None:
        """`width` is that of the experts' inputs and outputs, if not the model's."""
        count = self.config.num_experts
        widening = size, width or self.config.hidden_size
        self.linear(f"{module}.gate", "ffn_gate_inp", (count, self.config.hidden_size))
        for role, own in spelling.items():
            names = self.names(f"{module}.experts.{{}}.{own}.weight", f"ffn_{role}_exps.weight")
            shape = count, *(widening[::-1] if role == "down" else widening)
            half = {"gate": 0, "up": 1}.get(role) if "gate" in spelling else None
            fused_name = NAMED_PROJECTIONS[role] if half is None else "gate_up_proj"
            fused = f"{self.prefix}.{module}.experts.{fused_name}"
            rule = ExpertsRule(*names, shape, fused=(fused, f"{fused}.weight"), half=half)
            self.blueprint.rules.append(rule)
