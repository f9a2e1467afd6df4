"""OLMo to GGUF and back."""

from ggtools.families.common.convert import Converter
from ggtools.families.common.layer import POST_NORMS, Layer
from ggtools.formats.header import Header


class Olmo2(Converter):
    model_type = "olmo2"
    architecture = "olmo2"
    any_head_size = False
    requires_head = True

    def check(self) -> None:
        super().check()
        self.forbid("attention_bias")

    def add_norms(self, layer: Layer) -> None:
        layer.norms(POST_NORMS)

    def add_mixer(self, layer: Layer) -> None:
        kv_size = self.config.num_kv_heads() * self.config.head_size()
        layer.attention()
        layer.norms({"self_attn.q_norm": "attn_q_norm"})
        layer.norms({"self_attn.k_norm": "attn_k_norm"}, size=kv_size)

    @classmethod
    def claims(cls, header: Header) -> bool:
        return not header.count("attention.sliding_window", 0)
