"""The parts from which families are put together."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ggtools.arch.family import Blueprint
from ggtools.arch.rope import draw_rope, restore_scaling
from ggtools.arch.rules import SAME, ExpertsRule, Rule, Transform, pair_halves
from ggtools.formats.header import Header
from ggtools.source.config import FULL, SLIDING
from ggtools.source.loading import HEAD, embedding_name
from ggtools.tensors import Shape

PRE_NORMS = {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}
RENAMED_PRE_NORMS = PRE_NORMS | {"post_attention_layernorm": "post_attention_norm"}
"""The same norms, in architectures for which llama.cpp kept the source's name."""
POST_NORMS = {
    "post_attention_layernorm": "post_attention_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}


def draw_sizes(plan: Blueprint, activation: str = "silu", hidden: int | None = None) -> None:
    """The keys that every architecture has."""
    config = plan.config
    if config.activation != activation:
        raise plan.refusal("hidden_act", f"always uses {activation}")
    if config.values.get("use_bidirectional_attention") not in (None, False, "vision"):
        raise plan.refusal("use_bidirectional_attention", "is always causal")
    if not config.flag("is_causal", True):
        raise plan.refusal("is_causal", "is always causal")
    plan.set("block_count", config.layers)
    plan.set("context_length", config.context)
    plan.set("embedding_length", config.width)
    plan.set("feed_forward_length", hidden or config.hidden)
    plan.set("attention.head_count", config.heads)
    plan.set("vocab_size", config.vocab)


def draw_attention_keys(
    plan: Blueprint, partial_rope: bool = False, any_head_size: bool = True
) -> None:
    """Sizes and RoPE of the full-attention layers."""
    config = plan.config
    layer = config.layer_types.index(FULL) if FULL in config.layer_types else 0
    size = config.head_size(layer)
    if not any_head_size and size * config.heads != config.width:
        raise plan.refusal("head_dim", "needs heads of hidden_size / num_attention_heads")
    plan.set("attention.head_count_kv", config.kv_heads(layer))
    plan.set("attention.key_length", size)
    plan.set("attention.value_length", size)
    plan.set("attention.layer_norm_rms_epsilon", config.epsilon)
    draw_rope(plan, config.rope_of(FULL, size), size, partial_rope)


def cap_to_window(plan: Blueprint) -> None:
    """For architectures in which llama.cpp has no sliding window."""
    if SLIDING in plan.config.layer_types:
        window = plan.config.count("sliding_window")
        keys = "sliding_window", "use_sliding_window", "max_window_layers", "layer_types"
        plan.inexpressible.update(keys)
        if window < plan.config.context:
            plan.cap_context(window, "ignores this model's sliding_window")


def period_of(plan: Blueprint) -> int:
    """Every how many layers one has full attention; llama.cpp knows no other pattern."""
    types = plan.config.layer_types
    period = types.index(FULL) + 1 if FULL in types else len(types) + 1
    if any((kind == FULL) != ((i + 1) % period == 0) for i, kind in enumerate(types)):
        raise plan.refusal("layer_types", "needs full attention at a fixed interval")
    return period


def draw_experts_keys(plan: Blueprint, hidden: int | None = None) -> None:
    count, used = plan.config.experts
    plan.set("expert_count", count)
    plan.set("expert_used_count", used)
    if hidden:
        plan.set("expert_feed_forward_length", hidden)


def draw_ends(plan: Blueprint, norm: Transform = SAME, head_required: bool = False) -> None:
    """The embedding, the last norm and the head."""
    config = plan.config
    embedding, shape = embedding_name(config), (config.vocab, config.width)
    plan.add(embedding, "token_embd.weight", shape)
    if config.model_type != "gpt2":
        plan.add("model.norm.weight", "output_norm.weight", (config.width,), norm)
    if plan.has_head or head_required:
        plan.add(HEAD if plan.has_head else embedding, "output.weight", shape)


@dataclass(frozen=True)
class Layer:
    """Adds the rules of one layer. Names are relative to it."""

    plan: Blueprint
    index: int
    root: str = "model.layers"

    def names(self, source: str, target: str) -> tuple[str, str]:
        return f"{self.root}.{self.index}.{source}", f"blk.{self.index}.{target}"

    def add(
        self,
        source: str,
        target: str,
        shape: Shape,
        transform: Transform = SAME,
        stored_shape: Shape | None = None,
    ) -> None:
        self.plan.rules.append(Rule(*self.names(source, target), shape, transform, stored_shape))

    def linear(
        self, source: str, target: str, shape: Shape, bias: bool = False, rows: Transform = SAME
    ) -> None:
        self.add(f"{source}.weight", f"{target}.weight", shape, rows)
        if bias:
            self.add(f"{source}.bias", f"{target}.bias", shape[:1], rows)

    def norms(self, names: Mapping[str, str], transform: Transform = SAME, size: int = 0) -> None:
        for source, target in names.items():
            self.linear(source, target, (size or self.plan.config.width,), rows=transform)

    def attention(
        self,
        permute: bool = False,
        bias: bool = False,
        output_bias: bool = False,
        inputs: str = "qkv",
        gated: bool = False,
    ) -> None:
        """`permute`: llama.cpp rotates adjacent pairs in this architecture."""
        config = self.plan.config
        size = config.head_size(self.index)
        wide, narrow = config.heads * size, config.kv_heads(self.index) * size
        for letter in inputs:
            height = wide * (2 if gated else 1) if letter == "q" else narrow
            rows = pair_halves(size) if permute and letter != "v" else SAME
            shape = height, config.width
            self.linear(f"self_attn.{letter}_proj", f"attn_{letter}", shape, bias, rows)
        self.linear("self_attn.o_proj", "attn_output", (config.width, wide), output_bias)

    def head_norms(self, transform: Transform = SAME, letters: str = "qk") -> None:
        names = {f"self_attn.{letter}_norm": f"attn_{letter}_norm" for letter in letters}
        self.norms(names, transform, self.plan.config.head_size(self.index))

    def _projections(self, hidden: int) -> dict[str, Shape]:
        width = self.plan.config.width
        return {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}

    def feed_forward(
        self, hidden: int = 0, bias: bool = False, module: str = "mlp", suffix: str = ""
    ) -> None:
        for role, shape in self._projections(hidden or self.plan.config.hidden).items():
            self.linear(f"{module}.{role}_proj", f"ffn_{role}{suffix}", shape, bias)

    def experts(
        self, hidden: int, module: str = "mlp", spelling: Mapping[str, str] | None = None
    ) -> None:
        count, _ = self.plan.config.experts
        self.linear(f"{module}.gate", "ffn_gate_inp", (count, self.plan.config.width))
        for role, shape in self._projections(hidden).items():
            own = spelling[role] if spelling else f"{role}_proj"
            names = self.names(f"{module}.experts.{{}}.{own}.weight", f"ffn_{role}_exps.weight")
            stem = (
                f"{self.root}.{self.index}.{module}.experts.{'' if role == 'down' else 'gate_up_'}"
            )
            fused = stem + ("down_proj" if role == "down" else "proj")
            half = {"gate": 0, "up": 1}.get(role)
            self.plan.rules.append(
                ExpertsRule(*names, (count, *shape), fused=(fused, f"{fused}.weight"), half=half)
            )


def layers(plan: Blueprint, root: str = "model.layers") -> Iterator[Layer]:
    return (Layer(plan, index, root) for index in range(plan.config.layers))


def restore_sizes(header: Header) -> dict[str, Any]:
    if "token_embd.weight" not in header.tensors:
        raise header.error(
            "general.architecture", "names a model, but token_embd.weight is missing"
        )
    values = {
        "vocab_size": header.tensors["token_embd.weight"].rows,
        "hidden_size": header.count("embedding_length"),
        "num_hidden_layers": header.layers,
        "num_attention_heads": header.per_layer("attention.head_count")[0],
        "max_position_embeddings": header.count("context_length"),
        "tie_word_embeddings": "output.weight" not in header.tensors,
    }
    if "feed_forward_length" in header:
        values["intermediate_size"] = header.per_layer("feed_forward_length")[0]
    return values


def restore_decoder(header: Header) -> dict[str, Any]:
    """The settings that all families but GPT-2 share, in the spelling of transformers 4 and 5."""
    values = restore_sizes(header)
    heads = max(values["num_attention_heads"], 1)
    values |= {
        "num_key_value_heads": header.per_layer("attention.head_count_kv", heads)[0],
        "head_dim": header.count("attention.key_length", values["hidden_size"] // heads),
        "rms_norm_eps": header.real("attention.layer_norm_rms_epsilon"),
        "rope_theta": header.real("rope.freq_base", 1e4),
        "rope_scaling": restore_scaling(header) if header.architecture != "gemma4" else None,
        "attention_bias": "blk.0.attn_q.bias" in header.tensors,
    }
    if "blk.0.ffn_up.bias" in header.tensors:
        values["mlp_bias"] = True
    if (rotated := header.count("rope.dimension_count", values["head_dim"])) != values["head_dim"]:
        values["partial_rotary_factor"] = rotated / max(values["head_dim"], 1)
    if header.count("expert_count", 0):
        values["num_local_experts"] = header.count("expert_count")
        values["num_experts_per_tok"] = header.count("expert_used_count")
    return values


def restore_pattern(header: Header, period: int, other: str = SLIDING) -> list[str]:
    return [other if period == 0 or (i + 1) % period else FULL for i in range(header.layers)]
