"""Opens a model folder: its settings, and float weights under their plain names."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ggtools.errors import GGToolsError
from ggtools.files import StrPath
from ggtools.formats.checkpoint import Checkpoint
from ggtools.formats.folder import Folder, read_weights
from ggtools.formats.locate import input_paths, locate
from ggtools.source import lora, mlx, names, purpose, quantized, zeros
from ggtools.source.config import Config
from ggtools.tensors import Tensor

HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Source:
    folder: Folder
    config: Config
    tensors: dict[str, Tensor]
    """If the head is tied, it is absent."""
    base_tensors: dict[str, Tensor]
    """The same, before any adapter."""
    adapter: Folder | None
    paths: list[Path]
    """Every local file that the model comes from."""
    notes: list[str]
    drafts: dict[str, Tensor] = field(default_factory=dict)
    """A draft layer's tensors, as they are stored."""


def open_folder(source: StrPath, stream: bool = False) -> Folder:
    place = locate(source, stream)
    if not isinstance(place, Folder):
        raise GGToolsError(f"{place} is a file; name the model's folder, which holds config.json")
    return place


def read_config_json(folder: Folder) -> dict[str, Any]:
    if not (values := folder.json("config.json")):
        raise GGToolsError(f"{folder} has no config.json, or it is empty")
    return values


def _is_draft(name: str, config: Config) -> bool:
    return config.keeps_draft_layer and names.other_part(name) == "mtp"


def _drafts(weights: Checkpoint, config: Config, notes: list[str]) -> dict[str, Tensor]:
    plain = {names.canonical(n, config): t for n, t in weights.tensors.items() if "mtp." in n}
    drafts = {name: tensor for name, tensor in plain.items() if _is_draft(name, config)}
    if drafts and mlx.has_saved(weights, config):
        notes.append("the draft layer is left out: mlx-lm saves none, so its layout is unknown")
        return {}
    return drafts


def _is_left_out(name: str, config: Config) -> bool:
    part = names.other_part(name)
    return bool(part and (config.wrapper or part == "mtp")) and not _is_draft(name, config)


def left_out_parts(plain_names: Iterable[str], config: Config) -> list[str]:
    """The stored parts, such as a vision tower, that the text model does without."""
    parts = (names.other_part(name) for name in plain_names if _is_left_out(name, config))
    return sorted(set(filter(None, parts)))


def left_out_note(parts: Iterable[str]) -> str:
    return f"only the text model is used; left out: {', '.join(parts)}"


def _plain_names(stored: dict[str, Tensor], config: Config, notes: list[str]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    plain_names = {name: names.canonical(name, config) for name in stored}
    for name, plain in plain_names.items():
        if _is_draft(plain, config) or _is_left_out(plain, config):
            continue
        if plain in tensors:
            raise GGToolsError(f"the weights hold {plain} twice, once as {name}")
        if not names.is_buffer(plain):
            tensors[plain] = stored[name]
    if left_out := left_out_parts(plain_names.values(), config):
        notes.append(left_out_note(left_out))
    return tensors


def _same_values(first: Tensor, second: Tensor, dry_run: bool) -> bool:
    if first is second or first.shape != second.shape:
        return first is second
    ends = [(0, min(first.rows, 1)), (max(first.rows - 1, 0), first.rows)]
    return all(
        np.array_equal(first.values(*rows), second.values(*rows), equal_nan=True)
        for rows in (ends if dry_run else [*ends, *first.chunks()])
    )


def _settle_head(
    tensors: dict[str, Tensor], config: Config, dry_run: bool, notes: list[str]
) -> None:
    embedding = config.embedding_name
    if not config.tied and HEAD not in tensors and embedding in tensors:
        raise config.error("tie_word_embeddings", f"but the weights have no {HEAD}")
    if not config.tied or HEAD not in tensors:
        return
    if embedding not in tensors:
        tensors[embedding] = tensors.pop(HEAD)
    elif _same_values(tensors[embedding], tensors[HEAD], dry_run):
        del tensors[HEAD]
    else:
        notes.append(f"tie_word_embeddings is true, but {HEAD} differs; it is kept as the head")


def _adapt(
    base: dict[str, Tensor], config: Config, adapter: Folder, dry_run: bool, notes: list[str]
) -> tuple[dict[str, Tensor], Config]:
    embedding = config.embedding_name
    tensors, config = lora.merge(base, config, adapter, HEAD, dry_run, notes)
    if HEAD in tensors and HEAD not in base:
        if _same_values(tensors[embedding], tensors[HEAD], dry_run):
            del tensors[HEAD]
        else:
            config.untied_by_adapter = True
            notes.append("the adapter makes the head differ from the embedding, so both are kept")
    return tensors, config


def model_tensors(
    weights: Checkpoint, config: Config, folder: Folder, dry_run: bool, notes: list[str]
) -> dict[str, Tensor]:
    """The stored weights as floats, under their plain names."""
    lora.refuse_wrapped_layers(weights)
    if mlx.has_saved(weights, config):
        # Its settings for single modules go by the stored names.
        floats = quantized.mlx.decoded(zeros.watch_all(weights.tensors, config), config)
        tensors = mlx.restored(_plain_names(floats, config, notes), config, notes)
    else:
        tensors = zeros.watch_all(_plain_names(weights.tensors, config, notes), config)
    purpose.refuse_classifier(tensors)
    tensors = quantized.decode_all(tensors, config, folder)
    _settle_head(tensors, config, dry_run, notes)
    return tensors


def load_weights(
    folder: Folder, config: Config, extra: Folder | None, dry_run: bool, notes: list[str]
) -> Source:
    """`extra` is an adapter. A dry run compares a tied head and embedding at their ends only."""
    if lora.CONFIG in folder and extra is None:
        raise lora.unmerged(folder)
    notes = notes + purpose.review(config, filter(None, (folder, extra)))
    weights = read_weights(folder)
    notes += weights.notes
    paths = input_paths(folder, weights)
    tensors = model_tensors(weights, config, folder, dry_run, notes)
    base = tensors
    if extra is not None:
        tensors, config = _adapt(tensors, config, extra, dry_run, notes)
        paths += extra.paths()
    drafts = _drafts(weights, config, notes)
    return Source(folder, config, tensors, base, extra, paths, notes, drafts)
