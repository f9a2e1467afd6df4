"""After llama.cpp's src/models/nemotron-h.cpp."""

from dataclasses import replace

from ggtools.families.common.runtime_parts import RoutedGraph, mamba_layer
from ggtools.formats.header import Header
from ggtools.model.attention import Rope
from ggtools.model.parts import FeedForward, Part, Sum, chain

_ALWAYS_READ = (
    "expert_shared_feed_forward_length",
    "expert_shared_count",
    "expert_weights_norm",
    "expert_weights_scale",
    "moe_latent_size",
)


class NemotronH(RoutedGraph):
    architecture = "nemotron_h"
    activation = "relu2"
    epsilon_key = "attention.layer_norm_epsilon"
    is_hybrid = True
    loads_all_biases = True
    loads_draft_layers = True

    def __init__(self, header: Header) -> None:
        super().__init__(header)
        self.epsilon = header.real("attention.layer_norm_rms_epsilon", self.epsilon)
        header.per_layer("expert_feed_forward_length", 0)
        for key in _ALWAYS_READ:
            header.check_type(key)

    def rope(self, layer: int) -> Rope | None:
        return None

    def gating(self) -> str:
        return "sigmoid"

    def _experts(self, name: str, layer: int) -> Part:
        header = self.header
        count = header.positive("expert_count")
        used = max(header.per_layer("expert_used_count")[layer], 1)
        size = header.per_layer("expert_feed_forward_length", 0)[layer] or self.n_ff(layer) // used
        width = header.count("moe_latent_size", 0) or self.n_embd
        up = self.linear(f"{name}.ffn_up_exps", count, size, width)
        down = self.linear(f"{name}.ffn_down_exps", count, width, size)
        stack = FeedForward(None, up, down, self.activation)
        experts = self.with_gating(name, self.routed(name, layer, stack))
        if f"{name}.ffn_latent_down.weight" not in self and width == self.n_embd:
            return experts
        narrowing = self.linear(f"{name}.ffn_latent_down", width, self.n_embd)
        widening = self.linear(f"{name}.ffn_latent_up", self.n_embd, width)
        return chain(replace(experts, input_step=narrowing), widening)

    def feed_forward(self, name: str, layer: int) -> Part:
        if not self.header.count("expert_count", 0):
            return self.gateless_dense(name, self.n_ff(layer))
        shared_size = self.header.count("expert_shared_feed_forward_length")
        return Sum(self._experts(name, layer), self.gateless_dense(name, shared_size, "_shexp"))

    def mixer(self, name: str, layer: int) -> Part:
        if self.n_ff(layer):
            return self.feed_forward(name, layer)
        if self.kv_heads[layer]:
            return self.attention(name, layer)
        return mamba_layer(self, name, layer)

    def branches(self, name: str, layer: int) -> list[Part]:
        return [chain(self.norm(f"{name}.attn_norm"), self.mixer(name, layer))]


class NemotronHMoe(NemotronH):
    architecture = "nemotron_h_moe"
