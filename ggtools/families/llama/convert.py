"""Llama to GGUF and back."""

from ggtools.families.common.convert import Converter
from ggtools.families.common.rope import FREQUENCY_KINDS, RopeSupport
from ggtools.formats.header import Header


class Llama(Converter):
    model_type = "llama"
    architecture = "llama"
    permutes = True
    loads_biases = True
    rope = RopeSupport(FREQUENCY_KINDS)

    @classmethod
    def claims(cls, header: Header) -> bool:
        return not header.count("expert_count", 0)

    @classmethod
    def is_70b(cls, header: Header) -> bool:
        """src/models/llama.cpp tells it from the 65B model by its shared KV heads."""
        heads = header.per_layer("attention.head_count", 0)[0]
        return heads != header.per_layer("attention.head_count_kv", heads)[0]
