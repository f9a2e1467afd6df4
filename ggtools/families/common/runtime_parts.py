"""Layers that several architectures share, as llama.cpp runs them."""

from dataclasses import replace
from typing import ClassVar

from ggtools.families.common.runtime import Graph
from ggtools.formats.key_types import GATING_FUNCTIONS
from ggtools.model.experts import Experts
from ggtools.model.mamba import Mamba2
from ggtools.model.parts import Norm, Part, Sum
from ggtools.model.run import Weight
from ggtools.tensors import Reshaped


def _flattened(weight: Weight) -> Weight:
    return replace(weight, tensor=Reshaped(weight.tensor, (weight.tensor.count,)))


def mamba_layer(graph: Graph, name: str, layer: int, requires_norm: bool = True) -> Mamba2:
    """build_mamba2_layer in src/models/mamba-base.cpp."""
    header = graph.header
    inner = header.positive("ssm.inner_size")
    heads = header.positive("ssm.time_step_rank")
    groups = header.positive("ssm.group_count")
    state_size = header.positive("ssm.state_size")
    if inner % heads or heads % groups:
        raise header.error("ssm.inner_size", "does not fit the other ssm keys")
    channels = inner + 2 * groups * state_size
    taps = header.positive("ssm.conv_kernel")
    norm = None
    if requires_norm or f"{name}.ssm_norm.weight" in graph:
        weight = graph.vector(f"{name}.ssm_norm.weight", groups, inner // groups)
        norm = Norm(inner // groups, graph.epsilon, _flattened(weight))
    return Mamba2(
        layer=layer,
        projection=graph.linear(f"{name}.ssm_in", inner + channels + heads, graph.n_embd),
        convolution=graph.vector(f"{name}.ssm_conv1d.weight", channels, taps),
        convolution_bias=graph.vector(f"{name}.ssm_conv1d.bias", channels),
        step_bias=graph.vector(f"{name}.ssm_dt.bias", heads),
        decay=_flattened(graph.vector(f"{name}.ssm_a", heads, 1)),
        skip=_flattened(graph.vector(f"{name}.ssm_d", heads, 1)),
        norm=norm,
        output=graph.linear(f"{name}.ssm_out", graph.n_embd, inner),
        group_count=groups,
        state_size=state_size,
    )


class RoutedGraph(Graph):
    """An architecture whose router has a bias for choosing, and a key for its function."""

    reads_weights_keys: ClassVar[bool] = True
    """If not, the experts' shares are always renormalized, and never scaled."""

    def usual_gating(self) -> str | None:
        """For a file that names none. Without one, llama.cpp aborts."""
        return None

    def gating(self) -> str:
        number = self.header.count("expert_gating_func", 0)
        named = {each: name for name, each in GATING_FUNCTIONS.items()}
        if not number and (usual := self.usual_gating()):
            return usual
        if not number:
            raise self.header.error("expert_gating_func", "is missing or 0")
        self.expect("expert_gating_func", number in named)
        return named.get(number, "softmax")

    def selection_bias(self, name: str, count: int) -> Weight | None:
        return self.vector(f"{name}.exp_probs_b.bias", count)

    def with_gating(self, name: str, experts: Experts) -> Experts:
        bias = self.selection_bias(name, experts.stack.up.weight.tensor.shape[0])
        experts = replace(experts, gating=self.gating(), selection_bias=bias)
        if not self.reads_weights_keys:
            return experts
        return replace(
            experts,
            renormalize=self.header.flag("expert_weights_norm", False),
            expert_weights_scale=self.header.real("expert_weights_scale", 0) or 1.0,
        )

    def experts(self, name: str, layer: int, n_ff: int) -> Experts:
        return self.with_gating(name, super().experts(name, layer, n_ff))

    def shared_expert_count(self) -> int:
        return self.header.count("expert_shared_count")

    def feed_forward(self, name: str, layer: int) -> Part:
        if layer < self.header.count("leading_dense_block_count", 0):
            return self.dense(name, self.n_ff(layer))
        size = self.header.per_layer("expert_feed_forward_length")[0]
        experts = self.experts(name, layer, size)
        if shared := self.shared_expert_count():
            return Sum(experts, self.dense(name, size * shared, "_shexp"))
        return experts
