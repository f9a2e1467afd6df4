"""A model with a LoRA GGUF merged into it, and the base to which such a file applies."""

from dataclasses import replace
from pathlib import Path

from ggtools.conversion.identity import with_authorship
from ggtools.conversion.translate import Opened, metadata_of
from ggtools.errors import GGToolsError
from ggtools.families.common.convert import blueprint_of
from ggtools.families.loading import read_config
from ggtools.files import StrPath
from ggtools.formats.authorship import merged_file_keys
from ggtools.formats.checkpoint import Checkpoint
from ggtools.formats.header import UnloadableError
from ggtools.formats.locate import local_paths, open_gguf
from ggtools.formats.scales import folded
from ggtools.source.adapters import file
from ggtools.source.loading import HEAD, Source
from ggtools.tensors import Tensor, widened


def base_as_gguf(source: Source, family: str | None) -> Checkpoint:
    """The model before its adapter, without a tokenizer."""
    blueprint = blueprint_of(read_config(source.folder, family), HEAD in source.base_tensors)
    metadata, _ = metadata_of(blueprint, None, source.folder.title)
    tensors = blueprint.assemble(source.base_tensors)
    floats = {name: widened(tensor) for name, tensor in tensors.items()}  # Norms must be F32.
    return Checkpoint(source.folder.name, "gguf", metadata, floats)


def _in_source_terms(source: Source, model: Checkpoint) -> dict[str, Tensor]:
    """Each tensor goes back the way it came, so the verifier still sees the source's own."""
    rules = blueprint_of(source.config, HEAD in source.tensors).rules
    return {name: t for rule in rules for name, t in rule.scatter(model.tensors).items()}


def with_adapter_file(opened: Opened, path: StrPath, *, keeps_types: bool) -> Opened:
    """`keeps_types`: the result is to be stored, so an update of a quantized weight is refused."""
    source = opened.source
    if source and source.adapter:
        raise GGToolsError(f"{source.adapter} is an adapter, so it cannot be the base of {path}")
    adapter = open_gguf(path)
    base = opened.gguf
    notes: list[str] = []
    try:
        changes = file.read_changes(adapter, base, notes=[])
    except UnloadableError as error:
        raise GGToolsError(f"{path} is not an adapter for {base.name}: {error}") from None
    if all(update.is_zero for update in changes.updates.values()):
        raise GGToolsError(f"the adapter {path} changes nothing in the model")
    if keeps_types and not source and any(base.tensors[n].dtype.quantized for n in changes.updates):
        raise GGToolsError(
            f"{base.name} is already quantized. Merge {path} into the original weights, or give "
            "both files to llama.cpp"
        )
    if skipped := [name for name in adapter.tensors if name.endswith("_norm.weight")]:
        notes.append(f"{len(skipped)} norms in {path} are left out, as llama.cpp leaves them out")
    base = replace(base, tensors=folded(base.tensors, only=changes.updates))
    merged = replace(file.applied(changes, base), notes=(*base.notes, *notes))
    folder = source.folder if source else None
    keys = merged_file_keys(base.metadata, folder, adapter.metadata, Path(path).stem)
    merged = with_authorship(merged, keys)
    if source:
        source = replace(
            source,
            tensors=_in_source_terms(source, merged),
            base_tensors=_in_source_terms(source, base),
            adapter=source.folder,  # An adapter file brings no tokenizer of its own.
        )
    return replace(opened, gguf=merged, source=source, paths=opened.paths + local_paths(adapter))
