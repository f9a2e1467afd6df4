"""Reads a PEFT adapter. The result computes what PEFT's forward pass does.

PEFT's own merge differs in a tied model.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from ggtools.dtypes import F32
from ggtools.errors import GGToolsError, listing
from ggtools.formats import safetensors
from ggtools.formats.folder import Folder
from ggtools.quant.codec import Rows, is_float
from ggtools.source import names, zeros
from ggtools.source.adapters.experts import Experts
from ggtools.source.adapters.low_rank import Changes, Update
from ggtools.source.adapters.peft_experts import updates_of_experts
from ggtools.source.adapters.peft_settings import (
    WEIGHTS,
    initialisation,
    rank_of,
    read_settings,
    scale_of,
    targets_parameter,
)
from ggtools.source.config import Config
from ggtools.source.settings import Settings
from ggtools.tensors import Reshaped, Tensor, transposed

_PART = re.compile(
    r"(?P<module>.+?)(?P<nesting>(\.base_layer)*)"
    r"\.(?P<part>lora_[AB]|lora_embedding_[AB]|lora_magnitude_vector"
    r"|(token_adapter\.)?trainable_tokens_delta)(\.default)?(\.weight)?(?P<bias>\.bias)?"
)
_WHOLE = re.compile(r"\.(token_adapter\.)?(base_layer|modules_to_save(\.default)?)\.")
_TOKENS = "trainable_tokens_delta"


class _Replaced(Tensor):
    """A tensor with some rows replaced, and perhaps more rows than it had."""

    def __init__(self, base: Tensor, rows: list[int], values: Tensor) -> None:
        super().__init__((max(base.rows, max(rows) + 1), base.columns), F32, base.origin)
        self.base = base
        self.index = np.array(rows)
        self.new = values

    def read(self, start: int, stop: int) -> Rows:
        out = np.zeros((stop - start, self.columns), np.float32)
        if (end := min(stop, self.base.rows)) > start:
            out[: end - start] = self.base.values(start, end)
        if (here := (self.index >= start) & (self.index < stop)).any():
            out[self.index[here] - start] = self.new.values()[here]
        return out.view(np.uint8)


class _Sum(Tensor):
    def __init__(self, base: Tensor, extra: Tensor, scale: float) -> None:
        super().__init__(base.shape, F32)
        self.base = base
        self.extra = extra
        self.scale = np.float32(scale)

    def read(self, start: int, stop: int) -> Rows:
        total = self.base.values(start, stop) + self.scale * self.extra.values(start, stop)
        return total.view(np.uint8)


def _update(
    base: Tensor, module: str, parts: dict[str, Tensor], settings: Settings, is_transposed: bool
) -> Update:
    is_embedding = "lora_embedding_A" in parts
    stem = "lora_embedding_" if is_embedding else "lora_"
    a = parts.get(stem + "A")
    b = parts.get(stem + "B")
    lengths = parts.get("lora_magnitude_vector")
    if a is None or b is None or (lengths is None) == settings.flag("use_dora"):
        raise GGToolsError(f"the adapter's tensors for {module} are incomplete")
    if targets_parameter(settings, f"{module}.weight"):
        module += ".weight"  # Patterns then match the parameter's name.
    rank = rank_of(settings, module)
    stored = Update(b, a, 1, lengths, is_transposed=is_embedding or is_transposed)
    if not stored.fits(base.shape) or stored.rank != rank:
        raise GGToolsError(
            f"the adapter's {module} has shapes {list(a.shape)} and {list(b.shape)}, which do not "
            f"fit rank {rank:g} and the base weight {list(base.shape)}. Is this its base model?"
        )
    scale = scale_of(settings, module, rank)
    if is_embedding:
        return Update(transposed(a), transposed(b), scale, lengths, lengths_of_columns=True)
    return Update(b, a, scale, lengths, is_transposed=is_transposed)


def _replace_tokens(base: Tensor, module: str, values: Tensor, settings: Settings) -> Tensor:
    key = "trainable_token_indices"
    if isinstance(table := settings.values.get(key), dict):
        settings = settings.section(key)
        key = next((each for each in table if module.endswith(each)), next(iter(table), ""))
    rows = settings.items(key, int, values.rows)
    untrained = max(rows, default=0) + 1 - base.rows - len({r for r in rows if r >= base.rows})
    if not rows or min(rows) < 0 or untrained > 0 or values.columns != base.columns:
        raise settings.error(key, f"which does not fit the {base.rows} rows of {module}")
    return _Replaced(base, rows, values)


@dataclass
class _Contents:
    """An adapter's tensors, under the names of the base model's weights."""

    whole: dict[str, Tensor] = field(default_factory=dict)
    """From modules_to_save, or an embedding saved because it was adapted or resized."""
    parts: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    modules: dict[str, str] = field(default_factory=dict)
    """PEFT's name for each weight's module, to which its settings refer."""
    experts: dict[str, dict[int, dict[str, Tensor]]] = field(default_factory=dict)
    """By PEFT's name for the module, and the depth of the wrapper."""


def _read_contents(
    folder: Folder,
    settings: Settings,
    config: Config,
    weights: Collection[str],
    owners: Collection[str | None] = (None,),
) -> _Contents:
    """`owners` are the parts of a multimodal model to read. None is the text model."""
    found = _Contents()
    for stored, tensor in safetensors.read_file(folder.open(WEIGHTS)).tensors.items():
        match = _PART.fullmatch(stored)
        own_name = f"{match['module']}.weight" if match else _WHOLE.sub(".", stored)
        name = names.canonical(own_name, config)
        owner = names.other_part(name) if config.wrapper else None
        if owner not in owners or ".original_module." in stored:
            continue
        if match and names.is_buffer(name):  # Such as the pooler, which an embedder never runs.
            continue
        module = own_name.removeprefix("base_model.model.").rpartition(".")[0]
        is_experts = match is not None and module.endswith(".experts")
        if not (name in weights or is_experts) or not is_float(tensor.dtype):
            raise GGToolsError(f"the adapter's {stored} matches no weight of the base model")
        if not is_experts:
            found.modules[name] = module
        if not match:
            found.whole[name] = tensor
            continue
        part = match["part"].rpartition(".")[2] + (match["bias"] or "")
        starts_random = part == "lora_A" and initialisation(settings) != "mica"
        if is_experts:
            depth = match["nesting"].count(".")
            parts = found.experts.setdefault(module, {}).setdefault(depth, {})
        else:
            parts = found.parts.setdefault(name, {})
        parts[part] = zeros.watched(stored, tensor, not starts_random)
    found.whole = zeros.watch_all(found.whole, config)
    return found


def _share_between_ends(found: _Contents, settings: Settings, embedding: str, head: str) -> None:
    """Give each end of a tied model what it sees of the other's changes. It never sees a LoRA."""
    saved = tuple(settings.items("modules_to_save", str))
    copies = [end for end in (embedding, head) if found.modules.get(end, "").endswith(saved)]
    for end, other in ((embedding, head), (head, embedding)):
        if end in found.whole and end not in copies:
            found.whole.setdefault(other, found.whole[end])
    # peft/utils/other.py: trained tokens reach the head, unless it has some of its own.
    tokens = found.parts.get(embedding, {}).get(_TOKENS)
    if tokens and head not in copies and _TOKENS not in found.parts.get(head, {}):
        found.parts.setdefault(head, {})[_TOKENS] = tokens
        found.modules.setdefault(head, found.modules[embedding])


def _as_matrix(kernel: Tensor) -> Tensor:
    return Reshaped(kernel, (kernel.shape[0], kernel.count // max(kernel.shape[0], 1)))


def _as_matrices(parts: dict[str, Tensor]) -> dict[str, Tensor]:
    """A convolution's factors are convolutions too (_ConvNd in peft/tuners/lora/layer.py)."""
    return {
        name: _as_matrix(part) if name in ("lora_A", "lora_B") else Reshaped(part, (part.count,))
        for name, part in parts.items()
    }


def _changes(
    found: _Contents, base: dict[str, Tensor], settings: Settings, config: Config
) -> Changes:
    changes = Changes(found.whole)
    for name, parts in found.parts.items():
        module = found.modules[name]
        weight = changes.whole.get(name) or base[name]
        if tokens := parts.pop(_TOKENS, None):
            weight = changes.whole[name] = _replace_tokens(weight, module, tokens, settings)
        if not parts:
            continue
        if len(weight.shape) > 3:
            kernel = _as_matrix(weight)
            update = _update(kernel, module, _as_matrices(parts), settings, is_transposed=False)
            changes.whole[name] = Reshaped(update.applied_to(kernel), weight.shape)
        else:
            update = _update(weight, module, parts, settings, config.is_stored_transposed(name))
            changes.updates[name] = update
        if extra := parts.get("lora_B.bias"):
            bias_name = name.removesuffix("weight") + "bias"
            bias = changes.whole.get(bias_name) or base.get(bias_name)
            if bias is None or bias.shape != extra.shape:
                raise GGToolsError(f"the adapter gives {module} a bias that the base model lacks")
            changes.whole[bias_name] = _Sum(bias, extra, update.scale)
    for module, wrappers in found.experts.items():
        experts = Experts(base, names.canonical(module, config))
        changes.updates |= updates_of_experts(experts, module, wrappers, settings)
    return changes


def read_changes(
    folder: Folder, base: dict[str, Tensor], config: Config, head: str, notes: list[str]
) -> Changes:
    """They include a tied model's head, if the adapter touches it or the embedding."""
    embedding = config.embedding_name
    settings = read_settings(folder, notes)
    found = _read_contents(folder, settings, config, {*base, head})
    if embedding in found.parts:
        config.check_embedding_adapter(settings)
    if head not in base and embedding in base and found.modules.keys() & {embedding, head}:
        _share_between_ends(found, settings, embedding, head)
        found.whole.setdefault(head, base[embedding])
    if absent := [name for name in found.modules if name not in base and name not in found.whole]:
        raise GGToolsError(f"the adapter's {listing(absent)} matches no weight of the base model")
    return _changes(found, base, settings, config)


def read_changes_to_parts(
    folder: Folder, base: dict[str, Tensor], config: Config, parts: Collection[str]
) -> Changes:
    """To these parts of a multimodal model, whose weights `base` holds."""
    settings = read_settings(folder, notes=[])
    return _changes(_read_contents(folder, settings, config, base, parts), base, settings, config)
