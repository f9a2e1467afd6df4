"""Plans the folder that `export` makes of a folder: its own tensors, merged, decoded or cast."""

import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ggtools.conversion.carried import carried_files
from ggtools.conversion.merged_folder import merge_under_own_names
from ggtools.dtypes import BF16, F32, FLOATS, TORCH_NAMES, DType
from ggtools.errors import GGToolsError
from ggtools.families.loading import read_config
from ggtools.formats.folder import SINGLE, Folder, read_weights
from ggtools.formats.locate import input_paths
from ggtools.pipeline.plan import Entry, Output, lay_out
from ggtools.quant.codec import is_float
from ggtools.source import lora, mlx, quantized
from ggtools.source.config import Config
from ggtools.source.loading import read_config_json
from ggtools.source.unknown import UnknownConfig
from ggtools.tensors import Stored, Tensor

_DTYPE_KEYS = ("dtype", "torch_dtype")
_QUANTIZATION_KEYS = ("quantization_config", "quantization")
_NEED_F32 = ("e_score_correction_bias", "expert_bias", "inv_freq")
"""transformers keeps these in float32, in a model of any type."""


def _family_config(folder: Folder) -> Config | None:
    try:
        return read_config(folder)
    except GGToolsError:  # What stops a conversion need not stop a copy.
        return None


def _sections(values: dict[str, Any]) -> list[dict[str, Any]]:
    """config.json, and the configs of its parts."""
    inner = [v for key, v in values.items() if key.endswith("_config") and isinstance(v, dict)]
    return [values, *(section for each in inner for section in _sections(each))]


def _is_quantized_weight(name: str, tensor: Tensor) -> bool:
    """Some libraries state their scheme in a file of their own, which is not copied."""
    is_weight = name.endswith(("weight", "weight_packed"))
    return tensor.dtype.name.startswith("F8") or (is_weight and not is_float(tensor.dtype))


def _decoded(
    stored: dict[str, Tensor], config: Config, folder: Folder, values: dict[str, Any]
) -> dict[str, Tensor]:
    """Takes the scheme out of `values`. Buffers of integers, such as position_ids, stay."""
    stated = [each.pop(key, None) for each in _sections(values) for key in _QUANTIZATION_KEYS]
    if not any(stated) and not any(_is_quantized_weight(*item) for item in stored.items()):
        return stored
    buffers = {name: tensor for name, tensor in stored.items() if name.endswith("position_ids")}
    rest = {name: tensor for name, tensor in stored.items() if name not in buffers}
    return quantized.decode_all(rest, config, folder) | buffers


def _usual_type(tensors: Mapping[str, Tensor]) -> DType:
    """That of most weights, among those that are stored as floats."""
    counts: Counter[DType] = Counter()
    for tensor in tensors.values():
        if isinstance(tensor, Stored) and tensor.dtype in FLOATS:
            counts[tensor.dtype] += tensor.count
    return max(counts, key=counts.__getitem__, default=BF16)


def _entry(
    name: str, tensor: Tensor, before: Tensor | None, usual: DType, forced: DType | None
) -> Entry:
    """`before` is the folder's tensor of this name."""
    if isinstance(tensor, Stored) and not is_float(tensor.dtype):
        return Entry.copy(name, tensor)
    own = before.dtype if isinstance(before, Stored) else usual
    # A vector that is wider than the rest of its model, such as Mamba's A_log, is so on purpose.
    needs_f32 = own == F32 and (name.endswith(_NEED_F32) or (usual != F32 and tensor.rows == 1))
    dtype = own if needs_f32 else forced or own
    # Only a weight must be finite: a buffer may hold a mask, or a bound that is not in use.
    if isinstance(tensor, Stored) and (tensor.dtype == dtype or not tensor.shape):
        return Entry.copy(name, tensor)
    return Entry(name, tensor, dtype if dtype in FLOATS else F32)


def _state_dtype(values: dict[str, Any], dtype: DType) -> None:
    for section in _sections(values):
        stated = [key for key in _DTYPE_KEYS if section.get(key)]
        keys = _DTYPE_KEYS if section is values and not stated else stated
        section |= dict.fromkeys(keys, TORCH_NAMES[dtype.name])


def plan_copy(
    model: Folder, adapter: Folder | None, folder: Path, forced: DType | None, notes: list[str]
) -> tuple[list[Output], list[Path]]:
    """The new folder's files, and the local files that they come from."""
    if lora.CONFIG in model and adapter is None:
        raise lora.unmerged(model, "export", "OUT")
    values = read_config_json(model)
    family = _family_config(model)
    weights = read_weights(model)
    lora.refuse_wrapped_layers(weights)
    config = family or UnknownConfig(read_config_json(model), {})
    if adapter is not None and mlx.has_saved(weights, config):
        raise GGToolsError(
            f"{model} has mlx-lm's layout, which a copy keeps. Merge the adapter with mlx_lm.fuse, "
            "or into the original model"
        )
    before = _decoded(weights.tensors, config, model, values)
    usual = _usual_type(before)
    if before is not weights.tensors:
        notes.append(f"{model} is quantized; its weights are decoded to {forced or usual}")
    tensors = before
    inputs = input_paths(model, weights)
    if adapter is not None:
        tensors = merge_under_own_names(before, family, adapter, values, notes)
        inputs += adapter.paths()
    if forced or before is not weights.tensors:
        _state_dtype(values, forced or usual)

    entries = [_entry(name, t, before.get(name), usual, forced) for name, t in tensors.items()]
    entries.sort(key=lambda entry: -entry.dtype.size)  # Keeps every tensor aligned.
    return [
        Output.of_text(folder / "config.json", json.dumps(values, indent=2) + "\n"),
        lay_out(folder / SINGLE, "safetensors", {"format": "pt"} | weights.metadata, entries),
        *carried_files(model, adapter, weights, folder, notes),
    ], inputs
