"""After transformers' models/smollm3/modeling_smollm3.py."""

from ggtools.families.common.source import Decoder


class SmolLM3(Decoder):
    model_type = "smollm3"
