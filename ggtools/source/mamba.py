"""Settings of Mamba-2 layers, which several lineages share."""

import math
from typing import NamedTuple

from ggtools.source.config import Config

_MOST_ROWS = 1 << 22


class MambaSettings(NamedTuple):
    heads: int
    inner_size: int
    groups: int
    state_size: int
    taps: int
    has_convolution_bias: bool
    has_norm: bool = True

    @property
    def channels(self) -> int:
        """Values, keys and queries."""
        return self.inner_size + 2 * self.groups * self.state_size

    @property
    def projected_size(self) -> int:
        """The gate, the channels and the step sizes."""
        return self.inner_size + self.channels + self.heads


def _has_free_steps(config: Config) -> bool:
    limits = config.items("time_step_limit", (int, float, dict))
    return limits in ([], [0, math.inf], [0, {"__float__": "Infinity"}])


def read_mamba(config: Config, inner_size: int) -> MambaSettings:
    """From the keys as Granite and Falcon spell them."""
    if not _has_free_steps(config):
        raise config.error("time_step_limit", "but llama.cpp never limits the step")
    for key in ("mamba_proj_bias", "projectors_bias"):
        if config.flag(key):
            raise config.error(key, "but llama.cpp has no biases in Mamba's projections")
    mamba = MambaSettings(
        heads=config.count("mamba_n_heads"),
        inner_size=inner_size,
        groups=config.count("mamba_n_groups"),
        state_size=config.count("mamba_d_state"),
        taps=config.count("mamba_d_conv", least=2),
        has_convolution_bias=config.flag("mamba_conv_bias"),
    )
    if inner_size % mamba.heads or mamba.heads % mamba.groups:
        problem = f"which does not fit {inner_size} values and {mamba.groups} groups"
        raise config.error("mamba_n_heads", problem)
    if mamba.projected_size > _MOST_ROWS:
        raise config.error("mamba_d_state", f"but the limit on a layer's rows is {_MOST_ROWS:,}")
    return mamba
