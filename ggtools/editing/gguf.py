"""Edits the keys of a GGUF model."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ggtools.chat import ChatTemplate
from ggtools.checks.loading import load_problems
from ggtools.editing.request import Request, check_present, edited_metadata
from ggtools.errors import GGToolsError
from ggtools.formats import gguf
from ggtools.formats.checkpoint import Checkpoint, Metadata, Strings, plain
from ggtools.formats.parts import part_path
from ggtools.formats.tokens import PREFIX, TEMPLATE, template_key
from ggtools.formats.values import gguf_setting
from ggtools.pipeline.plan import Output, lay_out
from ggtools.pipeline.written import copies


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


def _lay_out(
    model: Checkpoint, changes: Metadata, removed: Sequence[str], output: Path | None
) -> list[Output]:
    """Only the first part holds the model's keys, so in place only that one is rewritten."""
    parts = [gguf.read_file(file) for file in model.files]
    if len(parts) > 1 and "general.alignment" in (*changes, *removed):
        raise GGToolsError("general.alignment cannot be changed in a split model; merge it first")
    first = parts[0]
    parts[0] = dataclasses.replace(
        first, metadata=edited_metadata(first.metadata, changes, removed)
    )
    if output is None or len(parts) == 1:
        return [lay_out(output or Path(first.name), "gguf", parts[0].metadata, copies(first))]
    return [
        lay_out(part_path(output, ".gguf", index, len(parts)), "gguf", part.metadata, copies(part))
        for index, part in enumerate(parts)
    ]


def _new_problems(before: Checkpoint, after: Checkpoint) -> list[str]:
    problems = load_problems(after)
    earlier = load_problems(before) if problems else []
    return [problem for problem in problems if problem not in earlier]


def edit_gguf(
    model: Checkpoint, request: Request, output: Path | None
) -> tuple[list[Output], list[str]]:
    """The outputs, and warnings of any harm. Without `output`, the edit is in place."""
    check_present(model, request.removed)
    architecture = str(model.get("general.architecture"))
    settings = [*request.settings.items(), *_template_keys(model, request.templates).items()]
    changes = dict(gguf_setting(*item, model.metadata, architecture) for item in settings)
    metadata = edited_metadata(model.metadata, changes, request.removed)
    for key in changes:
        _check_change(key, metadata)
    outputs = _lay_out(model, changes, request.removed, output)
    edited = dataclasses.replace(model, metadata=metadata, files=())
    return outputs, _new_problems(model, edited)
