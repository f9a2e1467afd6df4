"""Folders that mlx-lm saved: undoes what `sanitize` does in the modules of mlx_lm/models/.

What only one family does is in its `Config.mlx_layout`.
"""

import re
from collections.abc import Mapping

from ggtools.errors import GGToolsError, listing
from ggtools.formats.checkpoint import Checkpoint
from ggtools.source import names
from ggtools.source.config import Config
from ggtools.source.quantized.mlx import stated_settings
from ggtools.tensors import Interleaved, Reshaped, Reunited, Tensor, scaled, shifted, transposed

_STACK = re.compile(
    r"(.+)\.(?:switch_mlp|experts\.switch_glu|experts)\.(gate_proj|up_proj|down_proj|fc1|fc2)"
    r"\.(weight|bias)"
)
_GATELESS = {"fc1": "up_proj", "fc2": "down_proj"}  # SwitchMLP in switch_layers.py
_CONVOLUTIONS = (".conv1d.weight", ".conv.weight")
_UNDECODABLE = {
    "rope_traditional": "so mlx-lm pairs the rows of a head otherwise than transformers does",
    "model_file": "so the weights are for code that comes with the model",
}


def _is_turned(name: str, tensor: Tensor) -> bool:
    """MLX has a convolution as (channels, taps, 1), and PyTorch as (channels, 1, taps)."""
    is_column = len(tensor.shape) == 3 and tensor.shape[1] > tensor.shape[2] == 1
    return is_column and name.endswith(_CONVOLUTIONS)


def has_saved(weights: Checkpoint, config: Config) -> bool:
    """A tool that rewrites the shards may lose their metadata, so the tensors count too."""
    if weights.get("format") == "mlx" or stated_settings(config).values:
        return True
    marked = (n for n, t in weights.tensors.items() if ".switch_" in n or _is_turned(n, t))
    return any(not names.other_part(names.canonical(name, config)) for name in marked)


def _add(tensors: dict[str, Tensor], name: str, tensor: Tensor) -> None:
    if name in tensors:
        raise GGToolsError(f"the weights hold {name} twice, once as mlx-lm stores it")
    tensors[name] = tensor


def _take_pair(tensors: dict[str, Tensor], first: str, second: str) -> tuple[Tensor, Tensor]:
    if absent := [name for name in (first, second) if name not in tensors]:
        raise GGToolsError(f"the weights lack {listing(absent)}")
    return tensors.pop(first), tensors.pop(second)


def _joined(name: str, upper: Tensor, lower: Tensor, alternate: bool = False) -> Tensor:
    """For each matrix, the rows of `upper` and then those of `lower`, or one of each in turn."""
    fits = len(upper.shape) == len(lower.shape) > 1 and upper.columns == lower.columns
    if not fits or upper.shape[:-2] != lower.shape[:-2] or (alternate and upper.rows != lower.rows):
        raise GGToolsError(
            f"the parts of {name} are {list(upper.shape)} and {list(lower.shape)}, "
            "which do not fit together"
        )
    middle = upper.shape[-2]
    height = middle + lower.shape[-2]
    rows = (range(1), range(1, 2)) if alternate else (range(middle), range(middle, height))
    shape = *upper.shape[:-2], height, upper.columns
    return Reunited([(upper, rows[0]), (lower, rows[1])], shape)


def _fused_experts(module: str, stacks: dict[str, Tensor]) -> dict[str, Tensor]:
    """As transformers 5 holds them. There, experts with biases are transposed and alternate."""
    has_biases = f"{module}.down_proj.bias" in stacks
    if f"{module}.gate_proj.weight" in stacks:
        pair = _take_pair(stacks, f"{module}.gate_proj.weight", f"{module}.up_proj.weight")
        stacks[f"{module}.gate_up_proj.weight"] = _joined(module, *pair, alternate=has_biases)
    if has_biases:
        gate, up = _take_pair(stacks, f"{module}.gate_proj.bias", f"{module}.up_proj.bias")
        if gate.shape != up.shape:
            raise GGToolsError(f"the biases of {module} differ in shape")
        stacks[f"{module}.gate_up_proj.bias"] = Interleaved(gate, up)
    fused = {}
    for name, tensor in stacks.items():
        stem, _, part = name.rpartition(".")
        if part == "bias":
            fused[f"{stem}_bias"] = tensor
        else:
            fused[stem] = transposed(tensor) if has_biases else tensor
    return fused


def _restore_experts(tensors: dict[str, Tensor]) -> None:
    modules: dict[str, dict[str, Tensor]] = {}
    for match in filter(None, map(_STACK.fullmatch, list(tensors))):
        module = f"{match[1]}.experts"
        name = f"{module}.{_GATELESS.get(match[2], match[2])}.{match[3]}"
        if len(tensors[match[0]].shape) == (3 if match[3] == "weight" else 2):
            _add(modules.setdefault(module, {}), name, tensors.pop(match[0]))
    for module, stacks in modules.items():
        for name, tensor in _fused_experts(module, stacks).items():
            _add(tensors, name, tensor)


def _prefixes(tensors: Mapping[str, Tensor], module: str) -> list[str]:
    ending = f"{module}.weight"
    return [name.removesuffix(ending) for name in tensors if name.endswith(f".{ending}")]


def _restore_latent_attention(tensors: dict[str, Tensor]) -> None:
    """mla.py keeps each head's two parts of kv_b_proj apart, that for the keys transposed."""
    for prefix in _prefixes(tensors, "embed_q"):
        name = f"{prefix}kv_b_proj.weight"
        keys, values = _take_pair(tensors, f"{prefix}embed_q.weight", f"{prefix}unembed_out.weight")
        whole = _joined(name, transposed(keys) if len(keys.shape) == 3 else keys, values)
        _add(tensors, name, whole.window(0, (whole.rows, whole.columns)))


def _restore_halves(tensors: dict[str, Tensor], halves: Mapping[str, tuple[str, str]]) -> None:
    for whole, (upper, lower) in halves.items():
        for prefix in _prefixes(tensors, upper):
            name = f"{prefix}{whole}.weight"
            pair = _take_pair(tensors, f"{prefix}{upper}.weight", f"{prefix}{lower}.weight")
            _add(tensors, name, _joined(name, *pair))


def _restore_values(tensors: dict[str, Tensor], config: Config, notes: list[str]) -> None:
    """mlx-lm itself tells from the convolutions whether it has changed the values."""
    turned = [name for name, tensor in tensors.items() if _is_turned(name, tensor)]
    if not turned:
        return
    layout = config.mlx_layout
    for name in turned:
        channels, taps, _ = tensors[name].shape
        tensors[name] = Reshaped(tensors[name], (channels, 1, taps))
    for name, tensor in tensors.items():
        module = name.removesuffix(".weight").rpartition(".")[2]
        if name.endswith(layout.shifted_norms):
            tensors[name] = shifted(tensor, -1)
        elif module in layout.multipliers:
            tensors[name] = scaled(tensor, 1 / layout.multipliers[module])
    if layout.unheeded:
        notes.append(
            f"mlx-lm does not apply {listing(layout.unheeded)} as transformers does. The file "
            "follows transformers, so a model that was trained in mlx-lm may answer otherwise"
        )


def restored(floats: Mapping[str, Tensor], config: Config, notes: list[str]) -> dict[str, Tensor]:
    """The weights, which have their plain prefixes, as transformers has them."""
    for key, meaning in _UNDECODABLE.items():
        for settings in (config.outer, config):
            if settings.values.get(key):
                raise settings.error(key, meaning)
    layout = config.mlx_layout
    tensors: dict[str, Tensor] = {}
    for stored, tensor in floats.items():
        name = layout.renamed(stored)
        is_transposed = len(tensor.shape) == 2 and config.is_stored_transposed(name)
        _add(tensors, name, transposed(tensor) if is_transposed else tensor)
    _restore_experts(tensors)
    _restore_latent_attention(tensors)
    _restore_halves(tensors, layout.halves)
    _restore_values(tensors, config, notes)
    return tensors
