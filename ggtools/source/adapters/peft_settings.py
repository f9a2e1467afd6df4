"""adapter_config.json: which of PEFT's settings a merge can honour (peft/tuners/lora/config.py)."""

import math

from ggtools.errors import GGToolsError, listing
from ggtools.formats.folder import Folder
from ggtools.source.settings import Settings

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"

LEAVE_THE_BASE_ALONE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
_UNMERGEABLE = ("layer_replication", "alora_invocation_tokens")
_HONOURED = (
    "peft_type peft_version r lora_alpha rank_pattern alpha_pattern use_rslora use_dora lora_bias "
    "modules_to_save trainable_token_indices ensure_weight_tying init_lora_weights "
    "target_parameters"
)
_SHOWN_BY_THE_TENSORS = (
    "target_modules exclude_modules layers_to_transform layers_pattern bias fan_in_fan_out"
)
_WITHOUT_EFFECT = (
    "task_type auto_mapping base_model_name_or_path revision inference_mode lora_dropout "
    "runtime_config megatron_config megatron_core qalora_group_size merge_weights "
    # These count only under the initialisation of their name.
    "eva_config loftq_config corda_config astra_config lora_ga_config"
)
_KNOWN = frozenset(f"{_HONOURED} {_SHOWN_BY_THE_TENSORS} {_WITHOUT_EFFECT}".split())


def initialisation(settings: Settings) -> str:
    key = "init_lora_weights"
    return str(settings.values[key]).lower() if settings.has(key) else "true"


def read_settings(folder: Folder, notes: list[str]) -> Settings:
    settings = Settings(folder.open(CONFIG).json(), CONFIG)
    if settings.word("peft_type", "lora") != "lora":
        raise settings.error("peft_type", "but only LORA adapters can be merged")
    unknown = [key for key, value in settings.values.items() if value and key not in _KNOWN]
    for key in unknown:
        # Each of PEFT's variants of LoRA is switched on by a key of one of these forms.
        if key in _UNMERGEABLE or key.startswith("use_") or key.endswith("_config"):
            raise settings.error(key, "which cannot be merged")
    if unknown:
        notes.append(f"{CONFIG} has settings that are unknown and not applied: {listing(unknown)}")
    if initialisation(settings) not in LEAVE_THE_BASE_ALONE:
        raise settings.error(
            "init_lora_weights",
            "which may have changed the base weights; save the adapter as a plain LoRA",
        )
    if settings.flag("lora_bias") and settings.flag("use_dora"):
        raise settings.error("lora_bias", "which PEFT does not allow with use_dora")
    if WEIGHTS not in folder and "adapter_model.bin" in folder:
        raise GGToolsError(
            f"{folder} holds only a pickle, which is never loaded; save as {WEIGHTS}"
        )
    return settings


def _by_pattern(settings: Settings, table: str, module: str, default: float) -> float:
    """PEFT takes the first pattern that matches the end of a module's name."""
    import regex  # Unlike re, it can time out, and the patterns come with the adapter.

    patterns = settings.section(table)
    for pattern in patterns.values:
        try:
            if regex.match(rf"(.*\.)?({pattern})$", module, timeout=1):
                return patterns.real(pattern, positive=False)
        except (regex.error, TimeoutError):
            raise patterns.error(pattern, "but its key is not a usable pattern") from None
    return default


def targets_parameter(settings: Settings, name: str) -> bool:
    """_inject_parameters in peft/tuners/tuners_utils.py."""
    return any(f".{name}".endswith(f".{end}") for end in settings.items("target_parameters", str))


def rank_of(settings: Settings, module: str) -> float:
    return _by_pattern(settings, "rank_pattern", module, settings.count("r", 8))


def scale_of(settings: Settings, module: str, rank: float) -> float:
    alpha = _by_pattern(settings, "alpha_pattern", module, settings.real("lora_alpha", 8, False))
    return alpha / (math.sqrt(rank) if settings.flag("use_rslora") else rank)
