"""Mamba-2 layers to GGUF and back. llama.cpp runs them in src/models/mamba-base.cpp."""

from typing import Any

from ggtools.families.common.blueprint import Blueprint
from ggtools.families.common.layer import Layer
from ggtools.families.common.rules import DECAY, reshape
from ggtools.formats.header import Header
from ggtools.source.mamba import MambaSettings


def add_mamba_keys(blueprint: Blueprint, mamba: MambaSettings) -> None:
    blueprint.set_key("ssm.conv_kernel", mamba.taps)
    blueprint.set_key("ssm.state_size", mamba.state_size)
    blueprint.set_key("ssm.group_count", mamba.groups)
    blueprint.set_key("ssm.inner_size", mamba.inner_size)
    blueprint.set_key("ssm.time_step_rank", mamba.heads)


def add_mamba(layer: Layer, module: str, mamba: MambaSettings) -> None:
    width = layer.config.hidden_size
    layer.linear(f"{module}.in_proj", "ssm_in", (mamba.projected_size, width))
    layer.linear(f"{module}.out_proj", "ssm_out", (width, mamba.inner_size))
    layer.convolution(f"{module}.conv1d", "ssm_conv1d", mamba.channels, mamba.taps)
    names = f"{module}.conv1d.bias", "ssm_conv1d.bias"
    layer.bias_or_zeros(*names, mamba.channels, mamba.has_convolution_bias)

    heads = (mamba.heads,)
    column = mamba.heads, 1
    layer.add(f"{module}.dt_bias", "ssm_dt.bias", heads)
    layer.add(f"{module}.A_log", "ssm_a", column, DECAY.then(reshape(heads, column)), heads)
    layer.add(f"{module}.D", "ssm_d", column, reshape(heads, column), heads)
    if mamba.has_norm:
        flat = (mamba.inner_size,)
        grouped = mamba.groups, mamba.inner_size // mamba.groups
        layer.add(f"{module}.norm.weight", "ssm_norm.weight", grouped, reshape(flat, grouped), flat)


def restore_mamba(header: Header) -> dict[str, Any]:
    heads = header.positive("ssm.time_step_rank")
    return {
        "mamba_n_heads": heads,
        "mamba_d_head": header.count("ssm.inner_size") // heads,
        "mamba_n_groups": header.count("ssm.group_count"),
        "mamba_d_state": header.count("ssm.state_size"),
        "mamba_d_conv": header.count("ssm.conv_kernel"),
        "mamba_conv_bias": True,
    }
