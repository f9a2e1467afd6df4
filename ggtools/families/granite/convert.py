"""The Granite families to GGUF and back."""

from typing import Any

from ggtools.families.common.convert import Converter
from ggtools.families.common.layer import Layer
from ggtools.families.common.mamba_rules import add_mamba, add_mamba_keys, restore_mamba
from ggtools.families.common.rope import FREQUENCY_KINDS, RopeSupport
from ggtools.families.common.rules import Share
from ggtools.families.granite.config import GraniteMoeConfig, GraniteMoeHybridConfig
from ggtools.formats.header import Header
from ggtools.source.config import FULL, LINEAR, Config
from ggtools.tensors import Shape

_SHARED_SIZE = "expert_shared_feed_forward_length"
_MULTIPLIERS = {
    "logits_scaling": "logit_scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "attention_multiplier": "attention.scale",
}


class Granite(Converter):
    model_type = "granite"
    architecture = "granite"
    permutes = True
    loads_biases = True
    rope = RopeSupport(FREQUENCY_KINDS)

    def add_keys(self) -> None:
        super().add_keys()
        for setting, key in _MULTIPLIERS.items():
            # This refuses a zero, which llama.cpp would read as "unset".
            self.set_key(key, self.config.real(setting))

    @classmethod
    def restore(cls, header: Header) -> dict[str, Any]:
        values = super().restore(header)
        for setting, key in _MULTIPLIERS.items():
            unset = max(values["head_dim"], 1) ** -0.5 if key == "attention.scale" else 1.0
            values[setting] = header.real(key, 0) or unset
        return values


def _add_fused(layer: Layer, gate_and_up: str, down: str, suffix: str, shape: Shape) -> None:
    """`shape` is that of the gate."""
    *experts, size, width = shape
    shares = (
        Share(f"ffn_gate{suffix}.weight", range(size)),
        Share(f"ffn_up{suffix}.weight", range(size, 2 * size)),
    )
    layer.split(gate_and_up, (*experts, 2 * size, width), shares)
    layer.add(down, f"ffn_down{suffix}.weight", (*experts, width, size))


class GraniteMoe(Granite):
    model_type = "granitemoe"
    architecture = "granitemoe"
    config: GraniteMoeConfig

    def feed_forward_length(self) -> int:
        config = self.config
        return config.intermediate_size if config.has_experts else config.shared_size

    def add_keys(self) -> None:
        super().add_keys()
        config = self.config
        if config.has_experts:
            self.add_expert_keys()
        if config.has_experts and config.shared_size:
            self.set_key(_SHARED_SIZE, config.shared_size)

    def add_feed_forward(self, layer: Layer) -> None:
        config = self.config
        if config.has_experts:
            count = config.num_experts
            layer.linear("block_sparse_moe.router", "ffn_gate_inp", (count, config.hidden_size))
            names = "block_sparse_moe.experts.gate_up_proj", "block_sparse_moe.experts.down_proj"
            _add_fused(
                layer, *names, "_exps", (count, config.intermediate_size, config.hidden_size)
            )
        if config.shared_size:
            names = "shared_mlp.input_linear.weight", "shared_mlp.output_linear.weight"
            suffix = "_shexp" if config.has_experts else ""
            _add_fused(layer, *names, suffix, (config.shared_size, config.hidden_size))

    @classmethod
    def claims(cls, header: Header) -> bool:
        return not header.count(_SHARED_SIZE, 0)


class GraniteMoeShared(GraniteMoe):
    model_type = "granitemoeshared"

    @classmethod
    def claims(cls, header: Header) -> bool:
        return True

    @classmethod
    def restore(cls, header: Header) -> dict[str, Any]:
        values = super().restore(header)
        if header.count("expert_count", 0):
            return values | {"shared_intermediate_size": header.count(_SHARED_SIZE, 0)}
        size = values["intermediate_size"]
        return values | {"shared_intermediate_size": size, "num_local_experts": 0}


class GraniteMoeHybrid(GraniteMoeShared):
    model_type = "granitemoehybrid"
    architecture = "granitehybrid"
    rope = RopeSupport(("llama3",))
    config: GraniteMoeHybridConfig

    @classmethod
    def variants(cls) -> tuple[type[Converter], ...]:
        return (GraniteWithoutMamba,) if cls is GraniteMoeHybrid else ()

    def add_keys(self) -> None:
        super().add_keys()
        config = self.config
        self.set_key("rope.scaling.finetuned", config.uses_rope(0))  # Here it switches RoPE on.
        if self.architecture != GraniteMoeHybrid.architecture:
            return
        if config.count("mamba_expand") != 2:
            raise self.refusal("mamba_expand", "always uses 2")
        self.add_hybrid_kv_heads()
        add_mamba_keys(self, config.mamba)

    def add_mixer(self, layer: Layer) -> None:
        if self.config.layer_types[layer.index] == LINEAR:
            add_mamba(layer, "mamba", self.config.mamba)
        else:
            super().add_mixer(layer)

    @classmethod
    def restore(cls, header: Header) -> dict[str, Any]:
        kv_heads = header.per_layer("attention.head_count_kv", 1)
        has_rope = header.flag("rope.scaling.finetuned", True)
        return {
            **super().restore(header),
            **(restore_mamba(header) if "ssm.inner_size" in header else {"mamba_n_heads": 1}),
            "layer_types": [FULL if each else LINEAR for each in kv_heads],
            "position_embedding_type": "rope" if has_rope else "nope",
        }


class GraniteWithoutMamba(GraniteMoeHybrid):
    """Granite 4 Micro and its like, which then run wherever Granite 3 does."""

    architecture = "granite"

    @classmethod
    def takes(cls, config: Config) -> bool:
        assert isinstance(config, GraniteMoeHybridConfig)
        return LINEAR not in config.layer_types and not config.has_experts
