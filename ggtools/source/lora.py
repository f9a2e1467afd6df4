"""Merges an adapter into its base model's weights, row by row as they are read."""

import re
import shlex
from collections.abc import Collection
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

from ggtools.errors import GGToolsError, listing
from ggtools.formats import safetensors
from ggtools.formats.checkpoint import Checkpoint
from ggtools.formats.folder import Folder
from ggtools.formats.memory import MemoryFolder
from ggtools.source import names
from ggtools.source.adapters.peft_settings import CONFIG as CONFIG
from ggtools.source.adapters.peft_settings import WEIGHTS
from ggtools.source.config import Config
from ggtools.tensors import Tensor

if TYPE_CHECKING:
    from ggtools.source.adapters.low_rank import Changes


_ROUNDING = 1e-6
"""Of the largest weight: what an untrained DoRA or orthogonal adapter changes."""


def unmerged(folder: Folder, command: str = "convert", output: str = "OUT.gguf") -> GGToolsError:
    """The refusal for a folder with weights and an adapter, which they may or may not hold."""
    name = shlex.quote(folder.name)
    return GGToolsError(
        f"{folder} holds an unmerged LoRA adapter. To merge it: "
        f"ggtools {command} {name} {output} --lora {name}"
    )


def refuse_wrapped_layers(weights: Checkpoint) -> None:
    if wrapped := [name for name in weights.tensors if re.search(r"\.(base_layer|lora_)", name)]:
        raise GGToolsError(
            f"the weights hold an unmerged LoRA adapter ({listing(wrapped, 2)}). Save the adapter "
            "alone and pass it with --lora, or call merge_and_unload() before saving"
        )


def differs(new: Tensor, old: Tensor) -> bool:
    if new is old or new.shape != old.shape:
        return new is not old
    for rows in old.chunks():
        before = old.values(*rows)
        if not np.allclose(new.values(*rows), before, 0, _ROUNDING * np.abs(before).max()):
            return True
    return False


def read_changes(
    folder: Folder, base: dict[str, Tensor], config: Config, head: str, notes: list[str]
) -> "Changes":
    from ggtools.source.adapters import mlx, peft  # Most conversions have no adapter.

    if mlx.is_mlx(folder):
        return mlx.read_changes(folder, base, config)
    return peft.read_changes(folder, base, config, head, notes)


def other_parts_trained(folder: Folder, config: Config) -> list[str]:
    """Such as a vision tower. Training on text alone leaves its B matrices at zero."""
    if WEIGHTS not in folder:
        return []
    parts = set()
    for stored, tensor in safetensors.read_file(folder.open(WEIGHTS)).tensors.items():
        part = names.other_part(names.canonical(stored, config))
        if part and part not in parts and ".lora_A." not in stored and tensor.values().any():
            parts.add(part)
    return sorted(parts)


def merge_parts(
    base: dict[str, Tensor], config: Config, folder: Folder, parts: Collection[str]
) -> dict[str, Tensor]:
    """The merged weights of some other parts, such as a vision tower."""
    from ggtools.source.adapters import peft

    if WEIGHTS not in folder:
        return base
    return peft.read_changes_to_parts(folder, base, config, parts).applied_to(base)


def changes_nothing(folder: Folder, is_empty: bool) -> GGToolsError:
    cause = "it has no tensors for it" if is_empty else "it was saved untrained"
    return GGToolsError(f"the adapter {folder} changes nothing in the text model: {cause}")


def _is_trained(changes: "Changes", before: dict[str, Tensor], after: dict[str, Tensor]) -> bool:
    """An update of zero is told from its factors, which saves reading the whole base model."""
    updated = (name for name, u in changes.updates.items() if u.lengths or not u.is_zero)
    touched = chain(updated, sorted(changes.whole, key=lambda name: after[name].count))
    return any(differs(after[name], before[name]) for name in touched)


def merge(
    base: dict[str, Tensor],
    config: Config,
    folder: Folder,
    head: str,
    dry_run: bool,
    notes: list[str],
) -> tuple[dict[str, Tensor], Config]:
    """The merged weights, and the settings with any change in vocabulary size.

    `head` is the head's name. The result has it, if the adapter may untie it from the embedding.
    In a dry run, no weights are read to see whether the adapter changes them.
    """
    embedding = config.embedding_name
    changes = read_changes(folder, base, config, head, notes)
    tensors = changes.applied_to(base)
    before = {head: base[embedding]} | base if embedding in base else base
    is_empty = not (changes.whole or changes.updates)
    changes_text = not is_empty and (dry_run or _is_trained(changes, before, tensors))
    if not changes_text and not (config.wrapper and other_parts_trained(folder, config)):
        if not isinstance(folder, MemoryFolder):  # Else nothing can have been lost in saving it.
            raise changes_nothing(folder, is_empty)
        notes.append("the model's adapter changes nothing, as if it were untrained")
    if embedding in tensors and tensors[embedding].rows != config.vocab_size:
        config = config.with_vocab_size(tensors[embedding].rows)
    return tensors, config
