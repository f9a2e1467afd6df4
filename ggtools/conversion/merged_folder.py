"""Merges an adapter into a folder's tensors, which keep the names that they are stored under."""

import re
from collections.abc import Mapping
from typing import Any

from ggtools.errors import GGToolsError, listing
from ggtools.formats import safetensors
from ggtools.formats.folder import Folder
from ggtools.source import lora, names, zeros
from ggtools.source.adapters.peft_settings import WEIGHTS
from ggtools.source.config import Config
from ggtools.source.loading import HEAD
from ggtools.source.settings import Settings
from ggtools.source.unknown import UnknownConfig
from ggtools.tensors import Tensor

_TIED = "tie_word_embeddings"
_END = re.compile(
    r"(^|\.)(\w*embed\w*|wte|shared|\w*head|output|output_projection|proj_out|decoder)\.weight$"
)
"""What transformers' models call the matrices that they may tie."""


def _stored_names(stored: Mapping[str, Tensor], config: Config) -> dict[str, str]:
    """By plain name."""
    found: dict[str, str] = {}
    for name in stored:
        if (other := found.setdefault(names.canonical(name, config), name)) != name:
            raise GGToolsError(f"an adapter's names cannot tell {name} from {other}")
    return found


def _text_section(values: dict[str, Any]) -> dict[str, Any]:
    text = values.get("text_config")
    return text if isinstance(text, dict) else values


def _set(values: dict[str, Any], key: str, value: object) -> None:
    """A multimodal model's config.json may state its text model's settings twice."""
    _text_section(values)[key] = value
    if key in values or key == _TIED:
        values[key] = value


def _reaches_unread(adapter: Folder, config: Config) -> bool:
    """Whether it changes what a conversion has no use for, and so skips, such as a pooler."""
    stored = safetensors.read_file(adapter.open(WEIGHTS)).tensors if WEIGHTS in adapter else {}
    return any(names.is_buffer(names.canonical(name, config)) for name in stored)


def _head_name(embedding: str, config: Config) -> str:
    """Released multimodal models keep a whole language model under one prefix."""
    prefix = "language_model." if embedding.startswith("language_model.") else ""
    return prefix + config.saved_name(HEAD)


def _merge_in_family(
    stored: dict[str, Tensor],
    config: Config,
    adapter: Folder,
    values: dict[str, Any],
    notes: list[str],
) -> dict[str, Tensor]:
    embedding = config.embedding_name
    own_names = _stored_names(stored, config)
    plain = {name: stored[own] for name, own in own_names.items()}
    others = {name: t for name, t in plain.items() if names.other_part(name)}
    text = zeros.watch_all({name: t for name, t in plain.items() if name not in others}, config)
    is_tied = config.tied and not (HEAD in text and lora.differs(text[HEAD], text[embedding]))
    if is_tied:
        text.pop(HEAD, None)

    merged, resized = lora.merge(text, config, adapter, HEAD, False, notes)
    if config.wrapper:
        parts = {*filter(None, map(names.other_part, others))}
        parts.update(lora.other_parts_trained(adapter, config))  # Refused, if the base lacks them.
        merged |= lora.merge_parts(others, config, adapter, parts)
    if resized.vocab_size != config.vocab_size:
        _set(values, "vocab_size", resized.vocab_size)

    if is_tied:
        head = merged.pop(HEAD, merged[embedding])
        if lora.differs(head, merged[embedding]):
            own_names.setdefault(HEAD, _head_name(own_names[embedding], config))
            _set(values, _TIED, False)
            notes.append("the adapter makes the head differ from the embedding, so both are kept")
        if HEAD in own_names:
            merged[HEAD] = head
    return stored | {own_names[name]: tensor for name, tensor in merged.items()}


def _merge_by_name(
    stored: dict[str, Tensor], adapter: Folder, values: dict[str, Any], notes: list[str]
) -> dict[str, Tensor]:
    """Nothing says which tensors such a model shares, so only an untied one's ends may change."""
    config = UnknownConfig(values, adapter.json(lora.CONFIG))
    own_names = _stored_names(stored, config)
    base = {name: stored[own] for name, own in own_names.items()}
    merged, _ = lora.merge(base, config, adapter, HEAD, False, notes)
    changed = [name for name, tensor in merged.items() if tensor is not base.get(name)]

    text = Settings(_text_section(values), config.origin)
    vocabulary = text.count("vocab_size", 0, least=0)
    ends = [name for name in changed if _END.search(name)]
    if ends and config.flag(_TIED, text.flag(_TIED, True)):
        raise GGToolsError(
            f"the adapter changes {listing(own_names[name] for name in ends)}, which this "
            f"{config.word('model_type', 'unknown')} model may use in two places. Merge it with "
            "PEFT's merge_and_unload()"
        )
    if resized := [name for name in changed if merged[name].shape != base[name].shape]:
        sizes = {merged[name].shape[0] for name in resized}
        if len(sizes) > 1 or any(base[name].shape[0] != vocabulary for name in resized):
            raise GGToolsError(f"the adapter's {listing(resized)} does not fit the base model")
        _set(values, "vocab_size", sizes.pop())
    return stored | {own_names[name]: merged[name] for name in changed}


def merge_under_own_names(
    stored: dict[str, Tensor],
    family: Config | None,
    adapter: Folder,
    values: dict[str, Any],
    notes: list[str],
) -> dict[str, Tensor]:
    """`values` are config.json's, and follow any change to the vocabulary or to a tied head."""
    has_embedding = family and family.embedding_name in _stored_names(stored, family)
    if family and has_embedding and not _reaches_unread(adapter, family):
        return _merge_in_family(stored, family, adapter, values, notes)
    return _merge_by_name(stored, adapter, values, notes)
