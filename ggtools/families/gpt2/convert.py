"""GPT-2 to GGUF and back."""

from typing import Any

from ggtools.families.common.convert import Converter, restore_sizes
from ggtools.families.common.layer import Layer
from ggtools.families.common.rules import TRANSPOSE
from ggtools.formats.header import Header
from ggtools.source.loading import HEAD


class Gpt2(Converter):
    model_type = "gpt2"
    architecture = "gpt2"
    layers_name = "transformer.h"
    activations = ("gelu_tanh",)

    def check(self) -> None:
        super().check()
        config = self.config
        self.forbid("scale_attn_by_inverse_layer_idx", "add_cross_attention")
        if not config.flag("scale_attn_weights"):
            raise self.refusal("scale_attn_weights", "always scales attention")
        if config.hidden_size % config.num_heads:
            problem = f"which does not divide a width of {config.hidden_size}"
            raise config.error("num_attention_heads", problem)

    def add_attention_keys(self) -> None:
        self.set_key("attention.layer_norm_epsilon", self.config.epsilon)

    def add_ends(self) -> None:
        config = self.config
        shape = config.vocab_size, config.hidden_size
        self.add(config.embedding_name, "token_embd.weight", shape)
        if self.has_head:
            self.add(HEAD, "output.weight", shape)
        positions = config.context_length, config.hidden_size
        self.add("transformer.wpe.weight", "position_embd.weight", positions)
        for part in ("weight", "bias"):
            self.add(f"transformer.ln_f.{part}", f"output_norm.{part}", (config.hidden_size,))

    def add_norms(self, layer: Layer) -> None:
        layer.linear("ln_1", "attn_norm", (self.config.hidden_size,), bias=True)
        layer.linear("ln_2", "ffn_norm", (self.config.hidden_size,), bias=True)

    def add_mixer(self, layer: Layer) -> None:
        size = self.config.hidden_size
        layer.linear("attn.c_attn", "attn_qkv", (3 * size, size), TRANSPOSE, bias=True)
        layer.linear("attn.c_proj", "attn_output", (size, size), TRANSPOSE, bias=True)

    def add_feed_forward(self, layer: Layer) -> None:
        shape = self.config.intermediate_size, self.config.hidden_size
        layer.linear("mlp.c_fc", "ffn_up", shape, TRANSPOSE, bias=True)
        layer.linear("mlp.c_proj", "ffn_down", shape[::-1], TRANSPOSE, bias=True)

    @classmethod
    def restore(cls, header: Header) -> dict[str, Any]:
        epsilon = header.real("attention.layer_norm_epsilon")
        return restore_sizes(header) | {"layer_norm_epsilon": epsilon}
