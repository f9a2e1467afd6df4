"""Walks a model's modules, and tells the base's weights from what PEFT has put around them."""

from dataclasses import dataclass, field
from typing import Any

from ggtools.errors import GGToolsError
from ggtools.source.live.tensors import SAVE_INSTEAD, is_a

_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")
"""What torch.compile and activation checkpointing call the module inside them."""
_PARALLEL = ("DistributedDataParallel", "DataParallel", "DeepSpeedEngine")


def _inside_wrapper(module: Any) -> Any | None:
    if is_a(module, "FullyShardedDataParallel"):
        raise GGToolsError(f"the model is sharded across processes. {SAVE_INSTEAD}")
    children = dict(module.named_children())
    return next((children[name] for name in _WRAPPED if name in children), None)


def _inside_peft(model: Any) -> Any:
    if not is_a(model.base_model, "BaseTuner"):  # Such as prompt tuning, or X-LoRA.
        kind = model.active_peft_config.peft_type.value
        raise GGToolsError(f"the model's adapter is {kind}, which cannot be merged into weights")
    return model.base_model


def transformers_model(model: Any) -> Any:
    """The model inside any wrappers. PEFT's layers stay in it."""
    while not is_a(model, "PreTrainedModel"):
        if (inner := _inside_wrapper(model)) is not None:
            model = inner
        elif any(is_a(model, name) for name in _PARALLEL):
            model = model.module
        elif is_a(model, "PeftModel") or is_a(model, "PeftMixedModel"):
            model = _inside_peft(model)
        elif is_a(model, "BaseTuner"):
            model = model.model
        else:
            raise GGToolsError(
                f"a {type(model).__name__} is not a transformers or PEFT model. Pass the one "
                "inside it, or save it and name the folder"
            )
    return model


@dataclass(frozen=True)
class Tuned:
    """One of PEFT's layers, and the adapters that its forward pass adds to the base."""

    name: str
    layer: Any
    adapters: list[str]


@dataclass
class Contents:
    """Under the names that the model had before anything wrapped it."""

    weights: dict[str, Any] = field(default_factory=dict)
    tuned: list[Tuned] = field(default_factory=list)
    copies: dict[str, Any] = field(default_factory=dict)
    """The modules that run in place of the base's: modules_to_save."""
    has_merged: bool = False

    def add(self, name: str, module: Any) -> None:
        if (inner := _inside_wrapper(module)) is not None:
            self.add(name, inner)
        elif is_a(module, "TrainableTokensWrapper"):
            self.add(name, module.token_adapter)
        elif is_a(module, "ModulesToSaveWrapper"):
            self._add_copy(name, module)
        elif is_a(module, "BaseTunerLayer"):
            self._add_tuned(name, module)
        else:
            self._add_plain(f"{name}." if name else "", module)

    def _add_plain(self, prefix: str, module: Any) -> None:
        state = getattr(getattr(module, "weight", None), "quant_state", None)
        if getattr(state, "packing_format_for_cpu", False):  # Asking for it would repack it.
            raise GGToolsError(
                f"bitsandbytes has reordered the model's {prefix}weight to run on this CPU. "
                f"{SAVE_INSTEAD}"
            )
        # As state_dict does, but without its hooks, which may gather or copy a whole model.
        module._save_to_state_dict(self.weights, prefix, True)
        for name, child in module._modules.items():  # named_children skips a shared module.
            if child is not None:
                self.add(prefix + name, child)

    def _add_copy(self, name: str, wrapper: Any) -> None:
        """AuxiliaryTrainingWrapper.forward in peft/utils/other.py"""
        self.add(name, wrapper.original_module)
        active = wrapper.active_adapters
        has_all = all(adapter in wrapper.modules_to_save for adapter in active)
        if active and has_all and not wrapper.disable_adapters:
            self.copies[name] = wrapper.modules_to_save[active[0]]

    def _add_tuned(self, name: str, layer: Any) -> None:
        """Linear.forward in peft/tuners/lora/layer.py: a merged layer adds nothing more."""
        self.add(name, layer.base_layer)
        if layer.merged and layer.disable_adapters:
            raise GGToolsError(
                "the model's adapter is disabled, but still merged into its weights; call "
                "unmerge_adapter() first"
            )
        self.has_merged |= layer.merged
        if layer.merged or layer.disable_adapters:
            return
        own = layer._get_available_adapters()
        if adapters := [adapter for adapter in layer.active_adapters if adapter in own]:
            self.tuned.append(Tuned(name, layer, adapters))


def contents_of(module: Any, name: str = "") -> Contents:
    contents = Contents()
    contents.add(name, module)
    return contents
