"""Reads an adapter that mlx-lm saved, after lora.py, dora.py and utils.py in mlx_lm/tuner/."""

import re

from ggtools.errors import GGToolsError
from ggtools.formats import safetensors
from ggtools.formats.folder import Folder
from ggtools.quant.codec import is_float
from ggtools.source import names, zeros
from ggtools.source.adapters.experts import DOWN, GATE_UP, Experts
from ggtools.source.adapters.low_rank import Changes, Update
from ggtools.source.adapters.peft_settings import CONFIG
from ggtools.source.config import Config
from ggtools.source.settings import Settings
from ggtools.tensors import Shape, Tensor, Zeros, transposed

WEIGHTS = "adapters.safetensors"

_STACK = re.compile(r"(.+)\.(?:switch_mlp|experts\.switch_glu|experts)\.(gate|up|down)_proj")
_EMBEDDING = re.compile(r"\.(embed_tokens(_per_layer)?|wte|wpe)$")


def is_mlx(folder: Folder) -> bool:
    return "lora_parameters" in folder.json(CONFIG)


def _modules(folder: Folder, config: Config, is_dora: bool) -> dict[str, dict[str, Tensor]]:
    needed = {"lora_a", "lora_b", "m"} if is_dora else {"lora_a", "lora_b"}
    modules: dict[str, dict[str, Tensor]] = {}
    for stored, tensor in safetensors.read_file(folder.open(WEIGHTS)).tensors.items():
        module, _, part = config.mlx_layout.renamed(names.canonical(stored, config)).rpartition(".")
        if part not in needed or not is_float(tensor.dtype):
            raise GGToolsError(f"the adapter's {stored} does not belong to its fine_tune_type")
        modules.setdefault(module, {})[part] = zeros.watched(stored, tensor, part == "lora_b")
    for module, parts in modules.items():
        if parts.keys() != needed or min(len(parts[p].shape) for p in ("lora_a", "lora_b")) < 2:
            raise GGToolsError(f"the adapter's tensors for {module} are incomplete")
    return modules


def _checked(update: Update, module: str, shape: Shape) -> Update:
    if not update.fits(shape):
        raise GGToolsError(
            f"the adapter's {module} does not fit the base weight {list(shape)}. "
            "Is this its base model?"
        )
    return update


def _of_experts(experts: Experts, module: str, stacks: dict[str, Update]) -> dict[str, Update]:
    updates = {}
    if down := stacks.pop("down", None):
        updates = experts.place(DOWN, _checked(down, module, experts.shapes[DOWN]))
    if not stacks:
        return updates
    count, height, width = experts.shapes[GATE_UP]
    for update in stacks.values():
        _checked(update, module, (count, height // 2, width))
    some = next(iter(stacks.values()))
    if any(update.rank != some.rank for update in stacks.values()):
        raise GGToolsError(f"the adapter's tensors for {module} differ in rank")
    untouched = Update(Zeros(some.left.shape), some.right, some.scale)
    return updates | experts.place_halves(
        stacks.get("gate", untouched), stacks.get("up", untouched)
    )


def read_changes(folder: Folder, base: dict[str, Tensor], config: Config) -> Changes:
    """An embedding's update reaches a tied head too, so the two stay tied."""
    settings = Settings(folder.open(CONFIG).json(), CONFIG)
    kind = settings.word("fine_tune_type", "dora" if settings.flag("use_dora") else "lora")
    if kind not in ("lora", "dora"):
        raise settings.error("fine_tune_type", "but only lora and dora adapters can be merged")
    if config.mlx_layout.multipliers:
        raise GGToolsError(
            f"mlx-lm folds multipliers into the weights of {config.model_type}, and the adapter is "
            "for those. Merge it with mlx_lm.fuse, and convert that folder"
        )
    scale = settings.section("lora_parameters").real("scale", positive=False)
    changes = Changes()
    stacks: dict[str, dict[str, Update]] = {}
    for module, parts in _modules(folder, config, kind == "dora").items():
        name = f"{module}.weight"
        a = parts["lora_a"]
        b = parts["lora_b"]
        lengths = parts.get("m")
        if (stack := _STACK.fullmatch(module)) and not lengths:
            stacks.setdefault(f"{stack[1]}.experts", {})[stack[2]] = Update(b, a, scale)
            continue
        if name not in base:
            raise GGToolsError(f"the adapter's {module} matches no weight of the base model")
        if _EMBEDDING.search(module):
            update = Update(a, b, scale, lengths)
        else:
            is_transposed = config.is_stored_transposed(name)
            update = Update(transposed(b), transposed(a), scale, lengths, False, is_transposed)
        changes.updates[name] = _checked(update, module, base[name].shape)
    for module, updates in stacks.items():
        changes.updates |= _of_experts(Experts(base, module), module, updates)
    return changes
