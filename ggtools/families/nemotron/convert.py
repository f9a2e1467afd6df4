"""Nemotron-H to GGUF and back."""

from typing import Any, ClassVar

from ggtools.families.common.convert import Converter
from ggtools.families.common.layer import Layer
from ggtools.families.common.mamba_rules import add_mamba, add_mamba_keys, restore_mamba
from ggtools.families.common.routing_rules import SELECTION_BIAS, add_routing_keys, restore_routing
from ggtools.families.nemotron.config import DENSE, EXPERTS, NemotronHConfig
from ggtools.formats.header import Header
from ggtools.source.config import FULL, LINEAR, Config

_PROJECTIONS = {"up": "up_proj", "down": "down_proj"}


class NemotronH(Converter):
    model_type = "nemotron_h"
    architecture = "nemotron_h"
    layers_name = "backbone.layers"
    final_norm_names = ("backbone.norm_f", "output_norm")
    activations = ("relu2",)
    epsilon_key = "attention.layer_norm_epsilon"  # Though its norms are RMS norms.
    feed_forward_kind: ClassVar[str] = DENSE
    config: NemotronHConfig

    @classmethod
    def variants(cls) -> tuple[type[Converter], ...]:
        return (NemotronHMoe,) if cls is NemotronH else ()

    def feed_forward_size(self) -> int:
        return self.config.intermediate_size

    def feed_forward_length(self) -> list[int]:
        size = self.feed_forward_size()
        return [size if kind == self.feed_forward_kind else 0 for kind in self.config.layer_types]

    def add_keys(self) -> None:
        super().add_keys()
        self.add_hybrid_kv_heads()
        add_mamba_keys(self, self.config.mamba)
        self.set_key("attention.layer_norm_rms_epsilon", self.config.epsilon)

    def add_layer(self, layer: Layer) -> None:
        layer.norms({"norm": "attn_norm"})
        kind = self.config.layer_types[layer.index]
        if kind == LINEAR:
            add_mamba(layer, "mixer", self.config.mamba)
        elif kind == FULL:
            layer.attention(module="mixer")
        else:
            self.add_feed_forward(layer)

    def add_feed_forward(self, layer: Layer) -> None:
        layer.feed_forward(bias=self.config.flag("mlp_bias"), module="mixer", spelling=_PROJECTIONS)

    @classmethod
    def restore_rope(cls, header: Header) -> dict[str, Any]:
        return {}

    @classmethod
    def restore(cls, header: Header) -> dict[str, Any]:
        keys = "feed_forward_length", "attention.head_count_kv"
        sizes = zip(*map(header.per_layer, keys), strict=True)
        kinds = [cls.feed_forward_kind if ff else FULL if kv else LINEAR for ff, kv in sizes]
        return super().restore(header) | restore_mamba(header) | {"layer_types": kinds}


class NemotronHMoe(NemotronH):
    architecture = "nemotron_h_moe"
    feed_forward_kind = EXPERTS

    @classmethod
    def takes(cls, config: Config) -> bool:
        return EXPERTS in config.layer_types

    def check(self) -> None:
        super().check()
        self.forbid("mlp_bias")
        if DENSE in self.config.layer_types:
            raise self.refusal("layer_types", "has no dense layers among those with experts")

    def feed_forward_size(self) -> int:
        return self.config.expert_size

    def add_keys(self) -> None:
        super().add_keys()
        add_routing_keys(self, self.config)
        self.set_key("expert_shared_feed_forward_length", self.config.shared_expert_size)
        if self.config.latent_size:
            self.set_key("moe_latent_size", self.config.latent_size)

    def add_feed_forward(self, layer: Layer) -> None:
        config = self.config
        layer.experts(config.expert_size, "mixer", _PROJECTIONS, config.latent_size)
        layer.add("mixer.gate.e_score_correction_bias", SELECTION_BIAS, (config.num_experts,))
        layer.feed_forward(
            config.shared_expert_size,
            module="mixer.shared_experts",
            suffix="_shexp",
            spelling=_PROJECTIONS,
        )
        if config.latent_size:
            narrowing = config.latent_size, config.hidden_size
            layer.linear("mixer.fc1_latent_proj", "ffn_latent_down", narrowing)
            layer.linear("mixer.fc2_latent_proj", "ffn_latent_up", narrowing[::-1])

    @classmethod
    def restore(cls, header: Header) -> dict[str, Any]:
        shared_size = header.count("expert_shared_feed_forward_length")
        return {
            **super().restore(header),
            **restore_routing(header, "sigmoid"),
            "moe_shared_expert_intermediate_size": shared_size,
            "moe_latent_size": header.count("moe_latent_size", 0) or None,
        }
