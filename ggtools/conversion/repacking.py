"""Keeps a source's NVFP4 and MXFP4 weights as they are, in GGUF's blocks."""

from dataclasses import replace

import numpy as np

from ggtools.conversion import choose
from ggtools.conversion.options import Quantization
from ggtools.dtypes import NVFP4
from ggtools.errors import needs_recent_runtime
from ggtools.files import LocalFile
from ggtools.formats import recipe, scales
from ggtools.formats.checkpoint import Checkpoint, Metadata, Strings
from ggtools.tensors import Tensor


def _repackable(model: Checkpoint) -> dict[str, scales.Factors]:
    found = {name: scales.factorized(model.tensors[name]) for name in choose.quantizable(model)}
    return {
        name: parts
        for name, parts in found.items()
        if parts and (parts.factors is None or scales.takes_scale(name, model.tensors))
    }


def _wanted(model: Checkpoint, options: Quantization) -> dict[str, scales.Factors]:
    """Those for which the user names no type, or a recipe names their own."""
    if options.method == "best" or options.has_budget or not (found := _repackable(model)):
        return {}
    forced = choose.forced_types(model, options.tensor_types)
    listed = recipe.read(LocalFile.at(options.recipe)) if options.recipe else {}
    has_mix = any(options.mixes)
    return {
        name: parts
        for name, parts in found.items()
        if name not in forced
        if (listed[name].upper() == parts.blocks.dtype.name if name in listed else not has_mix)
    }


def _precision_keys(names: list[str]) -> Metadata:
    """Else GPUs that can would round these weights' inputs to 4 bits (llama_prec_policy)."""
    return {
        scales.PRECISION_NAMES: Strings.of(names),
        scales.FOUR_BIT_INPUTS: np.zeros(len(names), np.bool_),
    }


def repacked(model: Checkpoint, options: Quantization, notes: list[str]) -> Checkpoint:
    if not (wanted := _wanted(model, options)):
        return model
    tensors: dict[str, Tensor] = {}
    for name, tensor in model.tensors.items():
        tensors[name], factors = wanted.get(name, (tensor, None))
        if factors:
            tensors[scales.scale_name(name)] = factors
    if len(tensors) > len(model.tensors):
        notes.append(
            needs_recent_runtime("NVFP4's scales")
            + ": an older one may load it and answer nonsense. With --quant, the file has no such "
            "scales"
        )
    names = [name for name in wanted if tensors[name].dtype == NVFP4]
    keys = _precision_keys(names) if names else {}
    return replace(model, tensors=tensors, metadata=model.metadata | keys)
