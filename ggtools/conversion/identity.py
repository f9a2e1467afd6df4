"""Gives a model the name, licence and lineage of the folders that it comes from."""

from dataclasses import replace

from ggtools.formats import authorship
from ggtools.formats.checkpoint import Checkpoint, Metadata
from ggtools.formats.folder import Folder
from ggtools.tokenizer.convert.to_gguf import renamed

NAME = "general.name"


def with_authorship(model: Checkpoint, keys: Metadata) -> Checkpoint:
    """In place of any that it has. Viewers list keys in order, so these come early."""
    former = str(model.get(NAME, ""))
    named: Metadata = {NAME: renamed(former, str(keys.get(NAME, former)))}
    rest = {k: v for k, v in model.metadata.items() if not authorship.is_authorship(k)}
    first = {key: rest[key] for key in ("general.architecture", "general.type") if key in rest}
    return replace(model, metadata=first | named | (keys | named) | rest)


def identified(
    model: Checkpoint, folder: Folder, adapter: Folder | None = None, *, is_whole: bool = True
) -> Checkpoint:
    """A projector or an adapter file is not whole: its tensors say nothing of the model's size."""
    tensors = model.tensors if is_whole else {}
    notes = list(model.notes)
    if adapter is None or adapter.name == folder.name:
        keys = authorship.model_keys(folder, tensors, notes)
    else:
        keys = authorship.fine_tune_keys(folder, adapter, tensors, notes)
    return replace(with_authorship(model, keys), notes=tuple(notes))
