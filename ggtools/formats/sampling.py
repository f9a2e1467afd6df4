"""A file's sampling defaults, after common_init_sampler_from_model in llama.cpp's common.cpp."""

import math
import re
from typing import TypeAlias

import numpy as np

from ggtools.formats.checkpoint import Metadata

Sampling: TypeAlias = dict[str, float | str]
"""Settings by the last part of their key."""

PREFIX = "general.sampling."
DEFAULTS: Sampling = {
    "sequence": "penalties;dry;top_n_sigma;top_k;typ_p;top_p;min_p;xtc;temperature",
    "temp": 0.8,
    "top_k": 40,
    "top_p": 0.95,
    "min_p": 0.05,
    "penalty_repeat": 1.0,
    "penalty_last_n": 64,
    "xtc_probability": 0.0,
    "xtc_threshold": 0.1,
    "mirostat": 0,
    "mirostat_tau": 5.0,
    "mirostat_eta": 0.1,
}
"""llama.cpp's own, from common/common.h. Each has its setting's type."""

_NUMBER = re.compile(r"\s*[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")


def sampling_keys(sampling: Sampling) -> Metadata:
    kinds = {int: np.int32, float: np.float32, str: str}
    return {PREFIX + name: kinds[type(DEFAULTS[name])](value) for name, value in sampling.items()}


def read_sampling(metadata: Metadata) -> Sampling:
    """Those that a file states. llama.cpp parses their text, so any type of number will do."""
    stated: Sampling = {}
    for name, default in DEFAULTS.items():
        text = str(metadata.get(PREFIX + name, ""))
        if isinstance(default, str):
            if text:
                stated[name] = text
        elif (number := _NUMBER.match(text)) and math.isfinite(value := float(number[0])):
            stated[name] = type(default)(value)
    return stated
