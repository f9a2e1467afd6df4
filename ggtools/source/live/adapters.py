"""All that PEFT adds to a model's forward pass, as the tensors and settings of one saved LoRA.

Ranks and scales are the layers' own, since set_scale and the like leave the config as it was.
"""

import re
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ggtools.errors import GGToolsError, listing
from ggtools.source.adapters.peft_settings import LEAVE_THE_BASE_ALONE
from ggtools.source.live.modules import Contents, Tuned, contents_of
from ggtools.source.live.tensors import check_readable, is_a, loaded_torch

_MERGE_FIRST = "Call merge_adapter() or merge_and_unload() first"


@dataclass
class _Adapter:
    """Tensors have the names under which PEFT saves them."""

    tensors: dict[str, Any] = field(default_factory=dict)
    ranks: dict[str, int] = field(default_factory=dict)
    alphas: dict[str, float] = field(default_factory=dict)
    tokens: dict[str, list[int]] = field(default_factory=dict)
    parameters: list[str] = field(default_factory=list)

    def add_tokens(self, tuned: Tuned) -> None:
        layer = tuned.layer
        rows = [_on_cpu(tuned, layer.trainable_tokens_delta[each]) for each in tuned.adapters]
        self.tensors[f"{tuned.name}.trainable_tokens_delta"] = loaded_torch().cat(rows)
        self.tokens[tuned.name] = [
            int(index) for each in tuned.adapters for index in layer.token_indices[each]
        ]

    def add_lora(self, tuned: Tuned, depth: int) -> None:
        layer = tuned.layer
        key = tuned.name
        if is_a(layer, "ParamWrapper"):
            key += f".{layer.parameter_name}"
            if layer.parameter_name != "weight" and not tuned.name.endswith(".experts"):
                raise GGToolsError(f"the adapter of {key} cannot be merged here. {_MERGE_FIRST}")
            self.parameters.append(key)
        if len(tuned.adapters) == 1:
            parts = _parts(layer, tuned.adapters[0])
            scale = layer.scaling[tuned.adapters[0]]
        else:
            parts = _joined_parts(tuned)
            scale = 1
        self.ranks[key] = sum(layer.r[each] for each in tuned.adapters)
        self.alphas[key] = float(scale) * self.ranks[key]
        stem = tuned.name + ".base_layer" * depth
        self.tensors |= {f"{stem}.{part}": tensor for part, tensor in parts.items()}


def _on_cpu(tuned: Tuned, tensor: Any) -> Any:
    check_readable(f"adapter of {tuned.name}", tensor)
    return tensor.detach().cpu().float()


def _parts(layer: Any, adapter: str) -> dict[str, Any]:
    if adapter in layer.lora_embedding_A:
        parts = {
            f"lora_embedding_{x}": getattr(layer, f"lora_embedding_{x}")[adapter] for x in "AB"
        }
    else:
        parts = {f"lora_{x}.weight": getattr(layer, f"lora_{x}")[adapter].weight for x in "AB"}
        if (bias := layer.lora_B[adapter].bias) is not None:
            parts["lora_B.bias"] = bias
    if adapter in layer.lora_magnitude_vector:
        parts["lora_magnitude_vector"] = layer.lora_magnitude_vector[adapter].weight
    return parts


def _joined_parts(tuned: Tuned) -> dict[str, Any]:
    """A sum of updates is one update of all their ranks, with each one's scale in its B."""
    layer = tuned.layer
    experts = getattr(layer, "num_experts", 1)
    found: dict[str, list[Any]] = {}
    for adapter in tuned.adapters:
        for part, tensor in _parts(layer, adapter).items():
            scale = layer.scaling[adapter] if "_B" in part else 1
            found.setdefault(part, []).append(_on_cpu(tuned, tensor) * scale)

    def joined(part: str, tensors: list[Any]) -> Any:
        if part.endswith(".bias"):
            return sum(tensors)
        if "_B" in part:
            return loaded_torch().cat(tensors, 1)
        by_expert = [tensor.unflatten(0, (experts, -1)) for tensor in tensors]
        return loaded_torch().cat(by_expert, 1).flatten(0, 1)

    return {part: joined(part, tensors) for part, tensors in found.items()}


def _depths(layers: Sequence[Tuned]) -> list[int]:
    """How deep each would lie if these alone wrapped their module: its first parameter deepest."""

    def place(tuned: Tuned) -> int:
        own = list(tuned.layer.get_base_layer()._parameters)
        return own.index(tuned.layer.parameter_name) if is_a(tuned.layer, "ParamWrapper") else 0

    places: dict[str, list[int]] = {}
    for tuned in layers:
        places.setdefault(tuned.name, []).append(place(tuned))
    return [sum(other > place(tuned) for other in places[tuned.name]) for tuned in layers]


def _usual_and_pattern(values: Mapping[str, float]) -> tuple[float, dict[str, float]]:
    usual = Counter(values.values()).most_common(1)[0][0] if values else 1
    return usual, {f"^{re.escape(key)}": value for key, value in values.items() if value != usual}


def _stated_settings(configs: Mapping[str, Any]) -> dict[str, Any]:
    """Whatever any of them switches on, so that no variant of LoRA goes unnoticed."""
    for name, config in configs.items():
        if (kind := config.peft_type.value) != "LORA":
            raise GGToolsError(f"the model's adapter {name} is {kind}, not LoRA. {_MERGE_FIRST}")
    if len(configs) > 1 and any(config.use_dora for config in configs.values()):
        raise GGToolsError(
            f"several adapters are active ({listing(configs)}), and DoRA does not add up with "
            "others. Choose one with set_adapter"
        )
    return {
        key: value
        for config in configs.values()
        for key, value in config.to_dict().items()
        if value
    }


def _changes_base(config: Any) -> bool:
    return str(config.init_lora_weights).lower() not in LEAVE_THE_BASE_ALONE


def _lora_layers(contents: Contents) -> list[Tuned]:
    return [tuned for tuned in contents.tuned if not is_a(tuned.layer, "TrainableTokensLayer")]


def _configs(model: Any, contents: Contents) -> dict[str, Any]:
    names = (name for tuned in _lora_layers(contents) for name in tuned.adapters)
    return {name: model.peft_config[name] for name in names}


def as_one_adapter(model: Any, contents: Contents) -> tuple[dict[str, Any], dict[str, Any]]:
    """The values of adapter_config.json, and the tensors."""
    configs = _configs(model, contents)
    settings = _stated_settings(configs)
    if any(map(_changes_base, configs.values())):  # As PiSSA does: but that base is the one here.
        settings["init_lora_weights"] = True

    adapter = _Adapter()
    layers = _lora_layers(contents)
    for tuned, depth in zip(layers, _depths(layers), strict=True):
        adapter.add_lora(tuned, depth)
    for tuned in contents.tuned:
        if is_a(tuned.layer, "TrainableTokensLayer"):
            adapter.add_tokens(tuned)
    for name, module in contents.copies.items():
        adapter.tensors |= contents_of(module, name).weights

    settings["r"], settings["rank_pattern"] = _usual_and_pattern(adapter.ranks)
    settings["lora_alpha"], settings["alpha_pattern"] = _usual_and_pattern(adapter.alphas)
    return settings | {
        "peft_version": sys.modules["peft"].__version__,  # The one that runs the layers.
        "use_rslora": False,
        "modules_to_save": list(contents.copies),
        "trainable_token_indices": adapter.tokens,
        "target_parameters": adapter.parameters,
    }, adapter.tensors


def check_stands_alone(model: Any, contents: Contents) -> None:
    """An adapter file is applied to the original base, so it would lose any change to this one."""
    if contents.has_merged:
        raise GGToolsError(
            "the model's adapter is merged; call unmerge_adapter() to write it apart"
        )
    for name, config in _configs(model, contents).items():
        if _changes_base(config) or config.bias != "none":
            key = "init_lora_weights" if _changes_base(config) else "bias"
            raise GGToolsError(
                f"the adapter {name} has {key}={getattr(config, key)!r}, which changes the base's "
                "own weights, so an adapter file cannot hold it. Leave out adapter=True to merge it"
            )
