"""Merges a PEFT adapter into its base model's weights, row by row as they are read.

The result computes what PEFT's forward pass does. PEFT's own merge differs in a tied model.
"""

import re
import shlex
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ggtools.dtypes import F32
from ggtools.errors import GGToolsError, listing
from ggtools.formats import safetensors
from ggtools.formats.checkpoint import Checkpoint
from ggtools.formats.folder import Folder
from ggtools.quant.codec import Floats, Rows, is_float
from ggtools.source import names, zeros
from ggtools.source.config import Config
from ggtools.source.lora_settings import (
    CONFIG,
    WEIGHTS,
    initialisation,
    rank_of,
    read_settings,
    scale_of,
)
from ggtools.source.settings import Settings
from ggtools.tensors import Tensor, transposed

__all__ = ["CONFIG", "WEIGHTS", "merge", "refuse_wrapped_layers", "unmerged"]

_PART = re.compile(
    r"(?P<module>.+?)\.(?P<part>lora_[AB]|lora_embedding_[AB]|lora_magnitude_vector"
    r"|(token_adapter\.)?trainable_tokens_delta)(\.default)?(\.weight)?(?P<bias>\.bias)?"
)
_WHOLE = re.compile(r"\.(token_adapter\.)?(base_layer|modules_to_save(\.default)?)\.")
_TOKENS = "trainable_tokens_delta"
_ROUNDING = 1e-6
"""Of the largest weight: what an untrained DoRA or orthogonal adapter changes."""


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
    def __init__(self, base: Tensor, extra: Tensor, scale: float) -> None:
        super().__init__(base.shape, F32)
        self.base, self.extra, self.scale = base, extra, np.float32(scale)

    def read(self, start: int, stop: int) -> Rows:
        total = self.base.values(start, stop) + self.scale * self.extra.values(start, stop)
        return total.view(np.uint8)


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
    rank = rank_of(settings, module)
    outputs, inputs = (
        base.shape[::-1] if embedding or stored_transposed else (base.rows, base.columns)
    )
    shapes = a.shape, b.shape, lengths.shape if lengths else (outputs,)
    if shapes != ((rank, inputs), (outputs, rank), (outputs,)):
        raise GGToolsError(
            f"the adapter's {module} has shapes {list(a.shape)} and {list(b.shape)}, which do not "
            f"fit rank {rank:g} and the base weight {list(base.shape)}. Is this its base model?"
        )
    scale = scale_of(settings, module, rank)
    if embedding:
        merged: Tensor = _Merged(base, transposed(a), transposed(b), scale, lengths, True)
    elif stored_transposed:
        merged = transposed(_Merged(transposed(base), b, a, scale, lengths, False))
    else:
        merged = _Merged(base, b, a, scale, lengths, False)
    tensors[f"{name}.weight"] = merged
    if extra := parts.get("lora_B.bias"):
        bias = tensors.get(f"{name}.bias")
        if bias is None or bias.shape != extra.shape:
            raise GGToolsError(f"the adapter gives {module} a bias that the base model lacks")
        tensors[f"{name}.bias"] = _Sum(bias, extra, scale)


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


@dataclass
class _Contents:
    """An adapter's tensors, under the names of the base model's weights."""

    whole: dict[str, Tensor] = field(default_factory=dict)
    """From modules_to_save, or an embedding saved because it was adapted or resized."""
    parts: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    modules: dict[str, str] = field(default_factory=dict)
    """PEFT's name for each weight's module, to which its settings refer."""


def _read_contents(
    folder: Folder, settings: Settings, config: Config, weights: set[str]
) -> _Contents:
    found = _Contents()
    for stored, tensor in safetensors.read_file(folder.open(WEIGHTS)).tensors.items():
        match = _PART.fullmatch(stored)
        own_name = f"{match['module']}.weight" if match else _WHOLE.sub(".", stored)
        name = names.canonical(own_name, config)
        if (names.other_part(name) and config.wrapper) or ".original_module." in stored:
            continue
        if name not in weights or not is_float(tensor.dtype):
            raise GGToolsError(f"the adapter's {stored} matches no weight of the base model")
        found.modules[name] = own_name.removeprefix("base_model.model.").rpartition(".")[0]
        if match:
            part = match["part"].rpartition(".")[2] + (match["bias"] or "")
            starts_random = part == "lora_A" and initialisation(settings) != "mica"
            found.parts.setdefault(name, {})[part] = zeros.watched(
                stored, tensor, not starts_random
            )
        else:
            found.whole[name] = tensor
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


def _differs(new: Tensor, old: Tensor) -> bool:
    if new is old or new.shape != old.shape:
        return new is not old
    if isinstance(new, _Merged) and new.lengths is None:
        is_untrained = not (new.left.values().any() and new.right.values().any())
        if is_untrained:  # Saves reading the whole base model to refuse an untrained adapter.
            return _differs(new.base, old)
    for rows in old.chunks():
        before = old.values(*rows)
        if not np.allclose(new.values(*rows), before, 0, _ROUNDING * np.abs(before).max()):
            return True
    return False


def merge(
    base: dict[str, Tensor],
    config: Config,
    folder: Folder,
    head: str,
    dry_run: bool,
    notes: list[str],
) -> tuple[dict[str, Tensor], Config]:
    """The merged weights, and the settings with any change in vocabulary size.

    `head` is the head's name. The result has it and the embedding, if the adapter touches either.
    In a dry run, no weights are read to see whether the adapter changes them.
    """
    embedding = config.embedding_name
    ends = embedding, head
    settings = read_settings(folder, notes)
    found = _read_contents(folder, settings, config, {*base, head})
    if embedding in found.parts:
        config.check_embedding_adapter(settings)
    if head not in base and embedding in base and any(end in found.modules for end in ends):
        base = base | {head: base[embedding]}
        _share_between_ends(found, settings, embedding, head)
    if absent := [name for name in found.modules if name not in base]:
        raise GGToolsError(f"the adapter's {listing(absent)} matches no weight of the base model")

    tensors = base | found.whole
    for name, parts in found.parts.items():
        module = found.modules[name]
        if tokens := parts.pop(_TOKENS, None):
            tensors[name] = _replace_tokens(tensors[name], module, tokens, settings)
        if parts:
            conv1d = config.is_stored_transposed(name)
            _merge_module(tensors, name.removesuffix(".weight"), module, parts, settings, conv1d)

    touched = sorted(found.modules, key=lambda name: base[name].count)
    if not any(dry_run or _differs(tensors[name], base[name]) for name in touched):
        cause = "it was saved untrained" if touched else f"{WEIGHTS} has no tensors for it"
        raise GGToolsError(f"the adapter {folder} changes nothing in the text model: {cause}")
    if embedding in tensors and tensors[embedding].rows != config.vocab_size:
        config = config.with_vocab_size(tensors[embedding].rows)
    return tensors, config
