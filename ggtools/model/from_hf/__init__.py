"""Builds a model as transformers would, from config.json and the source's own tensor names."""

from ggtools.model.from_hf import gemma, gpt, llama, qwen
from ggtools.model.from_hf.decoder import Decoder
from ggtools.model.network import Model
from ggtools.source.config import Config
from ggtools.tensors import Tensor

BUILDERS: dict[str, type[Decoder]] = llama.BUILDERS | qwen.BUILDERS | gemma.BUILDERS | gpt.BUILDERS


def build(config: Config, tensors: dict[str, Tensor]) -> Model:
    return BUILDERS[config.model_type](config, tensors).model()
