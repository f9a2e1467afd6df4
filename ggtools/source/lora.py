"""Merges a PEFT adapter into its base model's weights, row by row as they are read."""

import math
import re
import shlex
from functools import cached_property

import numpy as np

from ggtools.dtypes import F32
from ggtools.errors import GGToolsError, listing
from ggtools.formats import safetensors
from ggtools.formats.checkpoint import Checkpoint
from ggtools.formats.folder import Folder
from ggtools.quant.codec import Floats, Rows, is_float
from ggtools.source import names
from ggtools.source.config import Config
from ggtools.source.settings import Settings
from ggtools.tensors import Tensor, transposed

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_PART = re.compile(
    r"(?P<module>.+?)\.(?P<part>lora_[AB]|lora_embedding_[AB]|lora_magnitude_vector"
    r"|(token_adapter\.)?trainable_tokens_delta)(\.default)?(\.weight)?(?P<bias>\.bias)?"
)
_WHOLE = re.compile(r"\.(token_adapter\.)?(base_layer|modules_to_save(\.default)?)\.")
_UNMERGEABLE = (
    "layer_replication", "target_parameters", "alora_invocation_tokens", "use_qalora",
    "arrow_config", "use_bdlora",
)  # fmt: skip
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


def unmerged(folder: Folder) -> GGToolsError:
    """The refusal for a folder that holds an adapter, with the command that merges it."""
    base = (
        folder.name
        if "config.json" in folder
        else folder.json(CONFIG).get("base_model_name_or_path")
    )
    base, adapter = shlex.quote(str(base or "BASE")), shlex.quote(folder.name)
    return GGToolsError(
        f"{folder} holds an unmerged LoRA adapter. To merge it: "
        f"ggtools convert {base} OUT.gguf --lora {adapter}"
    )


def refuse_wrapped_layers(weights: Checkpoint) -> None:
    if wrapped := [name for name in weights.tensors if re.search(r"\.(base_layer|lora_)", name)]:
        raise GGToolsError(
            f"the weights hold an unmerged LoRA adapter ({listing(wrapped, 2)}). Save the adapter "
            "alone and pass it with --lora, or call merge_and_unload() before saving"
        )


class _Merged(Tensor):
    """base + scale * left @ right. DoRA then gives each row, or column, a learned length."""

    def __init__(
        self,
        base: Tensor,
        left: Tensor,
        right: Tensor,
        scale: float,
        lengths: Tensor | None,
        by_column: bool,
    ) -> None:
        super().__init__(base.shape, F32, base.origin)
        self.base, self.left, self.right, self.scale = base, left, right, np.float32(scale)
        self.lengths, self.by_column = lengths, by_column

    def _sum(self, start: int, stop: int) -> Floats:
        total = self.left.values(start, stop) * self.scale @ self.right.values()
        total += self.base.values(start, stop)
        return total

    @cached_property
    def _column_norms(self) -> Floats:
        squares = [np.square(self._sum(*rows)).sum(axis=0) for rows in self.chunks()]
        return np.asarray(np.sqrt(np.sum(squares, axis=0)))

    def read(self, start: int, stop: int) -> Rows:
        with np.errstate(all="ignore"):
            total = self._sum(start, stop)
            if self.lengths is not None and self.by_column:
                total *= self.lengths.array() / self._column_norms
            elif self.lengths is not None:
                total *= (self.lengths.array()[start:stop] / np.linalg.norm(total, axis=1))[:, None]
        return total.view(np.uint8)


class _Replaced(Tensor):
    """A tensor with some rows replaced, and perhaps more rows than it had."""

    def __init__(self, base: Tensor, rows: list[int], values: Tensor) -> None:
        super().__init__((max(base.rows, max(rows) + 1), base.columns), F32, base.origin)
        self.base, self.index, self.new = base, np.array(rows), values

    def read(self, start: int, stop: int) -> Rows:
        out = np.zeros((stop - start, self.columns), np.float32)
        if (end := min(stop, self.base.rows)) > start:
            out[: end - start] = self.base.values(start, end)
        if (here := (self.index >= start) & (self.index < stop)).any():
            out[self.index[here] - start] = self.new.values()[here]
        return out.view(np.uint8)


class _Sum(Tensor):
    def __init__(self, base: Tensor | None, extra: Tensor, scale: float) -> None:
        super().__init__(extra.shape, F32)
        self.base, self.extra, self.scale = base, extra, np.float32(scale)

    def read(self, start: int, stop: int) -> Rows:
        base = self.base.values(start, stop) if self.base else np.float32(0)
        return (base + self.scale * self.extra.values(start, stop)).view(np.uint8)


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


def _read_settings(folder: Folder) -> Settings:
    settings = Settings(folder.open(CONFIG).json(), CONFIG)
    if settings.word("peft_type", "lora") != "lora":
        raise settings.error("peft_type", "but only LORA adapters can be merged")
    for key in _UNMERGEABLE:
        if settings.values.get(key):
            raise settings.error(key, "which cannot be merged")
    if str(settings.values.get("init_lora_weights")).lower().startswith(_CHANGES_THE_BASE):
        raise settings.error(
            "init_lora_weights", "which changes the base weights; save the adapter as a plain LoRA"
        )
    if WEIGHTS not in folder and "adapter_model.bin" in folder:
        raise GGToolsError(
            f"{folder} holds only a pickle, which is never loaded; save as {WEIGHTS}"
        )
    return settings


def _merge_module(
    tensors: dict[str, Tensor],
    name: str,
    module: str,
    parts: dict[str, Tensor],
    settings: Settings,
    stored_transposed: bool,
) -> None:
    base, embedding = tensors[f"{name}.weight"], "lora_embedding_A" in parts
    stem = "lora_embedding_" if embedding else "lora_"
    a, b, lengths = parts.get(stem + "A"), parts.get(stem + "B"), parts.get("lora_magnitude_vector")
    if a is None or b is None or (lengths is None) == settings.flag("use_dora"):
        raise GGToolsError(f"the adapter's tensors for {module} are incomplete")
    rank = _by_pattern(settings, "rank_pattern", module, settings.count("r", 8))
    alpha = _by_pattern(settings, "alpha_pattern", module, settings.real("lora_alpha", 8, False))
    outputs, inputs = (
        base.shape[::-1] if embedding or stored_transposed else (base.rows, base.columns)
    )
    shapes = a.shape, b.shape, lengths.shape if lengths else (outputs,)
    if shapes != ((rank, inputs), (outputs, rank), (outputs,)):
        raise GGToolsError(
            f"the adapter's {module} has shapes {list(a.shape)} and {list(b.shape)}, which do not "
            f"fit rank {rank:g} and the base weight {list(base.shape)}. Is this its base model?"
        )
    scale = alpha / (math.sqrt(rank) if settings.flag("use_rslora") else rank)
    if embedding:
        merged: Tensor = _Merged(base, transposed(a), transposed(b), scale, lengths, True)
    elif stored_transposed:
        merged = transposed(_Merged(transposed(base), b, a, scale, lengths, False))
    else:
        merged = _Merged(base, b, a, scale, lengths, False)
    tensors[f"{name}.weight"] = merged
    if "lora_B.bias" in parts:
        tensors[f"{name}.bias"] = _Sum(tensors.get(f"{name}.bias"), parts["lora_B.bias"], scale)


def _replace_tokens(base: Tensor, module: str, values: Tensor, settings: Settings) -> Tensor:
    key = "trainable_token_indices"
    if isinstance(table := settings.values.get(key), dict):
        chosen = next((each for each in table if module.endswith(each)), next(iter(table), ""))
        settings, key = settings.section(key), chosen
    rows = settings.items(key, int, values.rows)
    untrained = max(rows, default=0) + 1 - base.rows - len({r for r in rows if r >= base.rows})
    if not rows or min(rows) < 0 or untrained > 0 or values.columns != base.columns:
        raise settings.error(key, f"which does not fit the {base.rows} rows of {module}")
    return _Replaced(base, rows, values)


def merge(
    base: dict[str, Tensor], config: Config, folder: Folder, embedding: str, head: str
) -> tuple[dict[str, Tensor], Config]:
    """The merged weights, and the settings with any change in vocabulary size or tying."""
    settings, tensors = _read_settings(folder), dict(base)
    modules: dict[str, dict[str, Tensor]] = {}
    saved_apart = False
    for stored, tensor in safetensors.read_file(folder.open(WEIGHTS)).tensors.items():
        match = _PART.fullmatch(stored)
        name = names.canonical(
            f"{match['module']}.weight" if match else _WHOLE.sub(".", stored), config.model_type
        )
        if (names.other_part(name) and config.wrapper) or ".original_module." in stored:
            continue
        if (name not in base and name != head) or not is_float(tensor.dtype):
            raise GGToolsError(f"the adapter's {stored} matches no weight of the base model")
        if match:
            part = match["part"].rpartition(".")[2] + (match["bias"] or "")
            modules.setdefault(match["module"].removeprefix("base_model.model."), {})[part] = tensor
        else:  # From modules_to_save, or an embedding saved because it was resized.
            tensors[name] = tensor
            listed = settings.items("modules_to_save", str)
            saved_apart |= name == embedding and any(name.endswith(f"{m}.weight") for m in listed)

    # A tied model has one matrix, so PEFT's merge into either end changes both, unless
    # modules_to_save gave an end its own copy.
    tied = head not in base
    if tied and head not in tensors and saved_apart and not settings.flag("ensure_weight_tying"):
        tensors[head] = base[embedding]
    head_apart = saved_apart or "lm_head" in settings.items("modules_to_save", str)
    if tied and head in tensors and not head_apart:
        tensors[embedding] = tensors.pop(head)
    for module, parts in modules.items():
        name = names.canonical(f"{module}.weight", config.model_type)
        conv1d = config.model_type == "gpt2" and name.startswith("transformer.h.")
        name = embedding if name == head and head not in tensors else name
        if "trainable_tokens_delta" in parts:
            tensors[name] = _replace_tokens(
                tensors[name], module, parts.pop("trainable_tokens_delta"), settings
            )
        if parts:
            _merge_module(tensors, name.removesuffix(".weight"), module, parts, settings, conv1d)

    if embedding in tensors and tensors[embedding].rows != config.vocab:
        outer, change = dict(config.outer.values), {"vocab_size": tensors[embedding].rows}
        if config.wrapper:
            change = {"text_config": {**config.outer.section("text_config").values, **change}}  # type: ignore[dict-item]
        config = Config(outer | change)
    return tensors, config
