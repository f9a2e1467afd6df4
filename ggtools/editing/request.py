"""The changes that were asked for, whatever the format."""

import dataclasses
from collections.abc import Mapping, Sequence

from ggtools.errors import GGToolsError
from ggtools.formats.checkpoint import Checkpoint, Metadata


@dataclasses.dataclass(frozen=True)
class Request:
    settings: Mapping[str, object]
    """By KEY or KEY:TYPE."""
    removed: Sequence[str]
    templates: Mapping[str, str]
    """Chat templates by name."""
    dropped: Sequence[str] = ()
    """Tensors, by name or glob."""
    renamed: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """New names of tensors by old, with * for any text."""


def check_present(model: Checkpoint, removed: Sequence[str]) -> None:
    for key in removed:
        if key not in model.metadata:
            raise GGToolsError(f"{model.name} has no key {key} to remove")


def edited_metadata(metadata: Metadata, changes: Metadata, removed: Sequence[str]) -> Metadata:
    return {key: value for key, value in metadata.items() if key not in removed} | changes
