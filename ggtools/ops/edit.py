"""`ggtools edit`."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from ggtools.chat import ChatTemplate
from ggtools.checks.loading import load_problems
from ggtools.errors import GGToolsError
from ggtools.files import LocalFile, StrPath
from ggtools.formats import gguf, safetensors
from ggtools.formats.checkpoint import Checkpoint, Metadata, Strings, plain
from ggtools.formats.folder import INDEX, SINGLE, Folder, LocalFolder
from ggtools.formats.keys import typed_value
from ggtools.formats.locate import input_paths, locate, read_checkpoint
from ggtools.formats.tokens import PREFIX, TEMPLATE
from ggtools.ops.written import Written, copies, side_files, write_all
from ggtools.parallel import Progress
from ggtools.pipeline.execute import Workers
from ggtools.pipeline.plan import Output, lay_out, shard_index


def _check_change(key: str, metadata: Metadata) -> None:
    value, tokens = metadata[key], metadata.get(PREFIX + "tokens")
    if key in gguf.SPLIT_KEYS:
        raise GGToolsError(f"{key} describes how the file is split; use `ggtools split` or `merge`")
    if key == TEMPLATE or key.startswith(f"{TEMPLATE}."):
        ChatTemplate(str(value)).check()
    if re.fullmatch(r"tokenizer\.ggml\.\w+_token_ids?", key):
        count = len(tokens) if isinstance(tokens, Strings) else 0
        if not all(0 <= index < count for index in np.ravel(plain(value))):
            raise GGToolsError(
                f"{key} cannot be {plain(value)}: the vocabulary has {count:,} tokens"
            )


def _edited(metadata: Metadata, changes: Metadata, removed: Sequence[str]) -> Metadata:
    return {key: value for key, value in metadata.items() if key not in removed} | changes


def _edit_gguf(
    model: Checkpoint, settings: Mapping[str, object], removed: Sequence[str], output: Path | None
) -> tuple[list[Output], list[str]]:
    """The outputs, and warnings of any harm. In place, only the first part is rewritten."""
    architecture = str(model.get("general.architecture"))
    changes = dict(typed_value(*item, model.metadata, architecture) for item in settings.items())
    edited = dataclasses.replace(
        model, metadata=_edited(model.metadata, changes, removed), files=()
    )
    for key in changes:
        _check_change(key, edited.metadata)
    parts = [gguf.read_file(file) for file in model.files]
    if len(parts) > 1 and "general.alignment" in (*changes, *removed):
        raise GGToolsError("general.alignment cannot be changed in a split model; merge it first")
    outputs = []
    for index, part in enumerate(parts if output else parts[:1]):
        path = output or Path(part.name)
        if output and len(parts) > 1:
            stem = gguf.part_name(output.name.removesuffix(".gguf"), index, len(parts))
            path = output.with_name(f"{stem}.gguf")
        metadata = part.metadata if index else _edited(part.metadata, changes, removed)
        outputs.append(lay_out(path, "gguf", metadata, copies(part)))
    problems = load_problems(edited)
    earlier = load_problems(model) if problems else []
    return outputs, [problem for problem in problems if problem not in earlier]


def _edit_safetensors(
    model: Checkpoint, changes: Metadata, removed: Sequence[str], rename: Callable[[Path], Path]
) -> list[Output]:
    """Every shard has metadata of its own."""
    return [
        lay_out(
            rename(Path(p.name)), "safetensors", _edited(p.metadata, changes, removed), copies(p)
        )
        for p in map(safetensors.read_file, model.files)
    ]


def _edit_folder(
    place: Folder | LocalFile,
    model: Checkpoint,
    changes: Metadata,
    removed: Sequence[str],
    folder: Path,
) -> list[Output]:
    """The shards in a new folder, with their index and whatever else makes them a model."""
    outputs = _edit_safetensors(model, changes, removed, lambda path: folder / path.name)
    if isinstance(place, Folder):
        outputs += side_files(place, folder)
    if outputs[0].path.name != SINGLE:
        outputs.insert(0, shard_index(folder / INDEX, outputs))
    return outputs


def edit(
    source: StrPath,
    output: StrPath | None = None,
    *,
    set: Mapping[str, object] | None = None,
    remove: Sequence[str] = (),
    chat_template: StrPath | None = None,
    in_place: bool = False,
    force: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Written:
    """Change metadata. Every other key and every tensor byte stays as it is."""
    if in_place == (output is not None):
        raise GGToolsError("name an output, or pass --in-place, but not both")
    if not (set or remove or chat_template):
        raise GGToolsError("nothing to change: pass --set, --remove or --chat-template")
    place = locate(source)
    model, target = read_checkpoint(place), None if output is None else Path(output)
    if in_place and not isinstance(place, LocalFile | LocalFolder):
        raise GGToolsError(f"{place} is on the hub, and cannot be edited in place")
    for key in remove:
        if key not in model.metadata:
            raise GGToolsError(f"{model.name} has no key {key} to remove")
    template = None if chat_template is None else LocalFile.at(chat_template).text()
    if template is not None:
        ChatTemplate(template).check()

    outputs: list[Output] = []
    notes: list[str] = []
    changes: Metadata = {key: str(value) for key, value in (set or {}).items()}
    folder = target if model.format == "safetensors" and place not in model.files else None
    if model.format == "gguf":
        settings = {**(set or {}), **({} if template is None else {TEMPLATE: template})}
        outputs, notes = _edit_gguf(model, settings, remove, target)
    elif folder:
        outputs = _edit_folder(place, model, changes, remove, folder)
    elif changes or remove:
        outputs = _edit_safetensors(model, changes, remove, lambda path: target or path)
    if model.format == "safetensors" and template is not None:
        if not isinstance(place, Folder):
            raise GGToolsError("a safetensors file holds no chat template; name the model's folder")
        written = Output.of_text((target or Path(source)) / "chat_template.jinja", template)
        outputs = [each for each in outputs if each.path != written.path] + [written]

    inputs = [] if in_place else input_paths(place, model)
    inputs += [Path(chat_template)] if chat_template else []
    workers = Workers(threads, progress=progress)
    return write_all(outputs, inputs, force or in_place, workers, notes, folder, in_place)
