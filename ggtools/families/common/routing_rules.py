"""Experts behind a sigmoid router, to GGUF and back."""

from typing import Any

from ggtools.errors import GGToolsError
from ggtools.families.common.convert import Converter
from ggtools.families.common.layer import Layer
from ggtools.formats.header import Header
from ggtools.formats.key_types import GATING_FUNCTIONS
from ggtools.source.routing import RoutedConfig

SELECTION_BIAS = "exp_probs_b.bias"


def add_sigmoid_keys(converter: Converter, expert_size: int) -> None:
    converter.add_expert_keys(expert_size)
    converter.set_key("expert_gating_func", GATING_FUNCTIONS["sigmoid"])


def add_routing_keys(converter: Converter, config: RoutedConfig) -> None:
    add_sigmoid_keys(converter, config.expert_size)
    converter.set_key("expert_shared_count", config.count("n_shared_experts"))
    converter.set_key("expert_weights_scale", config.real("routed_scaling_factor"))
    converter.set_key("expert_weights_norm", config.flag("norm_topk_prob"))
    groups, used = config.expert_groups
    if groups > 1:
        converter.set_key("expert_group_count", groups)
        converter.set_key("expert_group_used_count", used)


def restore_experts(header: Header, usual_gating: str = "") -> dict[str, Any]:
    """`usual_gating` is the architecture's own, for a file that names none."""
    gating = header.count("expert_gating_func", 0) or GATING_FUNCTIONS.get(usual_gating)
    if gating != GATING_FUNCTIONS["sigmoid"]:
        raise GGToolsError(
            f"{header.checkpoint.name} does not route by the sigmoid, so it cannot be exported"
        )
    return {"moe_intermediate_size": max(header.per_layer("expert_feed_forward_length"))}


def restore_routing(header: Header, usual_gating: str = "") -> dict[str, Any]:
    groups = header.count("expert_group_count", 0) or 1
    return restore_experts(header, usual_gating) | {
        "n_shared_experts": header.count("expert_shared_count", 1),
        "routed_scaling_factor": header.real("expert_weights_scale", 0) or 1.0,
        "norm_topk_prob": header.flag("expert_weights_norm", False),
        "n_group": groups,
        "topk_group": header.count("expert_group_used_count") if groups > 1 else 1,
        "num_nextn_predict_layers": 0,
    }


class RoutedConverter(Converter):
    """Some dense layers, and then routed experts beside shared ones."""

    config: RoutedConfig

    def add_keys(self) -> None:
        super().add_keys()
        add_routing_keys(self, self.config)
        self.set_key("leading_dense_block_count", self.config.leading_dense_layers)

    def add_feed_forward(self, layer: Layer) -> None:
        config = self.config
        if not config.has_experts(layer.index):
            layer.feed_forward()
            return
        layer.experts(config.expert_size)
        layer.add("mlp.gate.e_score_correction_bias", SELECTION_BIAS, (config.num_experts,))
        layer.feed_forward(config.shared_expert_size, module="mlp.shared_experts", suffix="_shexp")

    @classmethod
    def restore(cls, header: Header) -> dict[str, Any]:
        dense = header.count("leading_dense_block_count", 0)
        return super().restore(header) | {"first_k_dense_replace": dense}
