"""After transformers' models/llama/modeling_llama.py, which is the plain decoder."""

from ggtools.families.common.source import Decoder


class Llama(Decoder):
    model_type = "llama"
