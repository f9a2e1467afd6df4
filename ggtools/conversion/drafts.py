"""Adds a source's draft (MTP) layer to its GGUF model."""

from collections.abc import Mapping
from dataclasses import replace

from ggtools.conversion.translate import Opened
from ggtools.errors import GGToolsError
from ggtools.families.common.draft_rules import draft_blueprint
from ggtools.formats.checkpoint import Checkpoint
from ggtools.formats.header import Header
from ggtools.formats.key_types import model_value
from ggtools.source.drafts import draft_tensors
from ggtools.tensors import Tensor

_COUNT = "nextn_predict_layers"
_RECURRENT = "attention.recurrent_layers"


def with_drafts(opened: Opened, wanted: bool) -> Opened:
    """A draft layer only speeds generation up, so one that cannot be kept is no error."""
    model = opened.gguf
    source = opened.source
    if source is None:
        if not wanted and Header(model).count(_COUNT, 0):
            raise GGToolsError("--no-mtp needs a model folder as the source, not a GGUF file")
        return opened
    if not wanted or not source.drafts:
        return opened
    try:
        tensors = draft_blueprint(source.config).assemble(draft_tensors(source))
    except GGToolsError as error:
        note = f"the draft (mtp) layer is left out: {error}"
        return replace(opened, gguf=replace(model, notes=(*model.notes, note)))
    return replace(opened, gguf=with_draft_block(model, tensors))


def with_draft_block(model: Checkpoint, tensors: Mapping[str, Tensor]) -> Checkpoint:
    """The model with these tensors as one more block, and the keys that announce it."""
    counts = {"block_count": Header(model).layers + 1, _COUNT: 1}
    keys = {Header(model).full_key(key): model_value(key, n) for key, n in counts.items()}
    if Header(model).is_array(_RECURRENT):  # It must have an item for every block.
        flags = [*Header(model).per_layer(_RECURRENT), 0]
        keys[Header(model).full_key(_RECURRENT)] = model_value(_RECURRENT, flags)
    return replace(model, metadata=model.metadata | keys, tensors={**model.tensors, **tensors})
