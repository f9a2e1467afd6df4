"""Stands in for the config of a model of any type, where tensors are known only by their names."""

import re
from collections.abc import Mapping
from typing import Any

from ggtools.source.config import Config
from ggtools.source.settings import Settings

_CONV1D_TYPES = ("openai-gpt", "imagegpt", "decision_transformer", "clvp")
_CONV1D_WEIGHT = re.compile(r"\.(c_attn|q_attn|c_proj|c_fc)\.weight$")


class UnknownConfig(Config):
    """Enough to decode quantized weights and to place an adapter's. It has no sizes."""

    embedding_name = ""
    norm_names = ()

    def __init__(self, values: Mapping[str, Any], adapter: Mapping[str, Any]) -> None:
        """`adapter` has the values of adapter_config.json, if there is one."""
        Settings.__init__(self, values, "config.json")
        self.outer = Settings(values, self.origin)
        self.wrapper = None
        self.task = None
        # PEFT records whether the last module that it adapted was one of transformers' Conv1D.
        self._has_conv1d = bool(adapter.get("fan_in_fan_out"))

    def has_bias(self, name: str) -> bool:
        return True

    def is_stored_transposed(self, name: str) -> bool:
        if self.word("model_type", "") in _CONV1D_TYPES:
            return _CONV1D_WEIGHT.search(name) is not None
        return self._has_conv1d and not name.startswith("lm_head.")
