"""Edits the keys of a GGUF model, and its list of tensors."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from ggtools.chat import ChatTemplate
from ggtools.checks.loading import load_problems
from ggtools.editing.request import Request, check_present, edited_metadata
from ggtools.editing.tensors import describe_names, new_names, with_names
from ggtools.editing.token_ids import find_in_gguf, with_token_ids
from ggtools.errors import GGToolsError
from ggtools.formats import gguf
from ggtools.formats.checkpoint import Checkpoint, Metadata, Strings, plain
from ggtools.formats.parts import part_path
from ggtools.formats.tokens import PREFIX, TEMPLATE, template_key
from ggtools.formats.values import gguf_setting
from ggtools.pipeline.plan import Output, lay_out
from ggtools.pipeline.written import copies

_TENSOR_COUNT = "split.tensors.count"


def _check_change(key: str, metadata: Metadata) -> None:
    value = metadata[key]
    if key in gguf.SPLIT_KEYS:
        raise GGToolsError(f"{key} describes how the file is split; use `ggtools split` or `merge`")
    if key == TEMPLATE or key.startswith(f"{TEMPLATE}."):
        ChatTemplate(str(value)).check()
    if re.fullmatch(r"tokenizer\.ggml\.\w+_token_ids?", key):
        tokens = metadata.get(PREFIX + "tokens")
        count = len(tokens) if isinstance(tokens, Strings) else 0
        if not all(0 <= index < count for index in np.ravel(plain(value))):
            raise GGToolsError(
                f"{key} cannot be {plain(value)}: the vocabulary has {count:,} tokens"
            )


def _template_keys(model: Checkpoint, templates: Mapping[str, str]) -> dict[str, object]:
    keys: dict[str, object] = {template_key(name): text for name, text in templates.items()}
    if names := [key.removeprefix(f"{TEMPLATE}.") for key in keys if key != TEMPLATE]:
        keys[f"{TEMPLATE}s"] = list(dict.fromkeys([*model.get(f"{TEMPLATE}s", ()), *names]))
    return keys


def with_edited_keys(model: Checkpoint, request: Request) -> Checkpoint:
    """The model with the request's settings, removals and templates."""
    check_present(model, request.removed)
    architecture = str(model.get("general.architecture"))
    find = partial(find_in_gguf, model)
    settings = {spec: with_token_ids(spec, each, find) for spec, each in request.settings.items()}
    settings |= _template_keys(model, request.templates)
    changes = dict(gguf_setting(*item, model.metadata, architecture) for item in settings.items())
    metadata = edited_metadata(model.metadata, changes, request.removed)
    for key in changes:
        _check_change(key, metadata)
    return dataclasses.replace(model, metadata=metadata)


def _with_tensor_count(part: Checkpoint, count: int) -> Checkpoint:
    if _TENSOR_COUNT not in part.metadata:
        return part
    return dataclasses.replace(part, metadata=part.metadata | {_TENSOR_COUNT: np.int32(count)})


def _edited_parts(
    parts: Sequence[Checkpoint], edited: Checkpoint, names: Mapping[str, str]
) -> list[Checkpoint]:
    """The first part holds the model's keys, and takes any new tensor."""
    first, *rest = (with_names(part, names) for part in parts)
    if rest and gguf.alignment(edited.metadata) != gguf.alignment(first.metadata):
        raise GGToolsError("general.alignment cannot be changed in a split model; merge it first")
    kept = {k: v for k, v in first.metadata.items() if k in edited.metadata or k in gguf.SPLIT_KEYS}
    known = set(names.values())
    added = {name: tensor for name, tensor in edited.tensors.items() if name not in known}
    first = dataclasses.replace(
        first, metadata=kept | edited.metadata, tensors=first.tensors | added
    )
    return [_with_tensor_count(part, len(edited.tensors)) for part in (first, *rest)]


def lay_out_edited(
    model: Checkpoint, edited: Checkpoint, names: Mapping[str, str], output: Path | None
) -> list[Output]:
    """`edited` in the parts of `model`, whose tensors it has under these `names`.

    Without `output`, the edit is in place, and later parts are rewritten only if they must be.
    """
    parts = [gguf.read_file(file) for file in model.files]
    outputs = []
    for index, part in enumerate(_edited_parts(parts, edited, names)):
        path = output or Path(part.name)
        if output and len(parts) > 1:
            path = part_path(output, ".gguf", index, len(parts))
        planned = lay_out(path, "gguf", part.metadata, copies(part))
        if output or not index or planned.header != part.files[0].head(len(planned.header)):
            outputs.append(planned)
    return outputs


def new_problems(before: Checkpoint, after: Checkpoint) -> list[str]:
    problems = load_problems(after)
    earlier = load_problems(before) if problems else []
    return [problem for problem in problems if problem not in earlier]


def edit_gguf(
    model: Checkpoint, request: Request, output: Path | None
) -> tuple[list[Output], list[str]]:
    """The outputs, and notes, as of any harm. Without `output`, the edit is in place."""
    names = new_names(model, request)
    edited = dataclasses.replace(with_names(with_edited_keys(model, request), names), files=())
    outputs = lay_out_edited(model, edited, names, output)
    return outputs, describe_names(names, model) + new_problems(model, edited)
