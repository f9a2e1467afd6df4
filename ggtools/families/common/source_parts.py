"""Layers that several lineages share, as transformers runs them."""

from dataclasses import replace

import numpy as np

from ggtools.families.common.source import Decoder
from ggtools.model.experts import Experts
from ggtools.model.mamba import Mamba2
from ggtools.model.parts import FeedForward, Linear, Norm, Part, Sum
from ggtools.source.mamba import MambaSettings
from ggtools.source.routing import RoutedConfig
from ggtools.tensors import scaled


def times(linear: Linear, factors: float | np.ndarray) -> Linear:
    """With a multiplier of its outputs folded in, as files have it where llama.cpp has no key."""
    return linear.mapped(lambda weight: replace(weight, tensor=scaled(weight.tensor, factors)))


def mamba_layer(decoder: Decoder, name: str, layer: int, mamba: MambaSettings) -> Mamba2:
    """After NemotronHMamba2Mixer in models/nemotron_h/modeling_nemotron_h.py."""
    norm = None
    if mamba.has_norm:
        weight = decoder.weight(f"{name}.norm.weight", mamba.inner_size)
        norm = Norm(mamba.inner_size // mamba.groups, decoder.config.epsilon, weight)
    return Mamba2(
        layer=layer,
        projection=decoder.linear(f"{name}.in_proj", mamba.projected_size, decoder.hidden_size),
        convolution=decoder.kernel(f"{name}.conv1d", mamba.channels, mamba.taps),
        convolution_bias=decoder.bias_or_zeros(
            f"{name}.conv1d.bias", mamba.channels, mamba.has_convolution_bias
        ),
        step_bias=decoder.weight(f"{name}.dt_bias", mamba.heads),
        decay=decoder.decay(name, mamba.heads),
        skip=decoder.weight(f"{name}.D", mamba.heads),
        norm=norm,
        output=decoder.linear(f"{name}.out_proj", decoder.hidden_size, mamba.inner_size),
        group_count=mamba.groups,
        state_size=mamba.state_size,
    )


class RoutedDecoder(Decoder):
    """After DeepseekV3MoE in models/deepseek_v3/modeling_deepseek_v3.py."""

    config: RoutedConfig

    def routed(self, name: str, stack: FeedForward) -> Experts:
        config = self.config
        bias = self.weight(f"{name}.gate.e_score_correction_bias", config.num_experts)
        groups, used = config.expert_groups
        return replace(
            self.sigmoid_experts(name, stack, bias),
            renormalize=config.flag("norm_topk_prob"),
            expert_weights_scale=config.real("routed_scaling_factor"),
            expert_group_count=groups,
            expert_groups_used=used,
        )

    def feed_forward(self, name: str, layer: int) -> Part:
        config = self.config
        if not config.has_experts(layer):
            return super().feed_forward(name, layer)
        stack = self.expert_stack(f"{name}.mlp.experts", config.expert_size)
        shared = self.dense(f"{name}.mlp.shared_experts", config.shared_expert_size)
        return Sum(self.routed(f"{name}.mlp", stack), shared)
