"""`ggtools edit`."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ggtools.chat import ChatTemplate
from ggtools.errors import GGToolsError
from ggtools.files import LocalFile, StrPath
from ggtools.formats import gguf, safetensors
from ggtools.formats.checkpoint import Checkpoint, Metadata, Strings, plain
from ggtools.formats.folder import INDEX, Folder, LocalFolder
from ggtools.formats.keys import typed_value
from ggtools.formats.locate import local_paths, locate, read_checkpoint
from ggtools.formats.tokens import PREFIX, TEMPLATE
from ggtools.ops.dump import load_problems
from ggtools.ops.written import Written, copies, side_files, write_all
from ggtools.parallel import Progress
from ggtools.pipeline.execute import Workers
from ggtools.pipeline.plan import Output, lay_out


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


def _gguf_outputs(
    model: Checkpoint, changes: Metadata, removed: Sequence[str], output: Path | None
) -> list[Output]:
    """The metadata is in the first part, so in place only that is rewritten."""
    parts = [gguf.read_file(file) for file in model.files]
    if len(parts) > 1 and "general.alignment" in (*changes, *removed):
        raise GGToolsError("general.alignment cannot be changed in a split model; merge it first")
    outputs = []
    for index, part in enumerate(parts if output else parts[:1]):
        metadata = part.metadata if index else _edited(part.metadata, changes, removed)
        path = output or Path(part.name).resolve()
        if output and len(parts) > 1:
            path = output.with_name(
                gguf.part_name(output.name.removesuffix(".gguf"), index, len(parts)) + ".gguf"
            )
        outputs.append(lay_out(path, "gguf", metadata, copies(part)))
    return outputs


def _safetensors_outputs(
    place: Folder | LocalFile,
    model: Checkpoint,
    changes: Metadata,
    removed: Sequence[str],
    output: Path | None,
) -> list[Output]:
    """Every shard has metadata of its own. For more than one file, `output` is a folder."""
    single = isinstance(place, LocalFile) and place in model.files
    outputs = []
    for part in map(safetensors.read_file, model.files if changes or removed or output else ()):
        path = (
            Path(part.name)
            if output is None
            else output
            if single
            else output / Path(part.name).name
        )
        outputs.append(
            lay_out(path, "safetensors", _edited(part.metadata, changes, removed), copies(part))
        )
    if output and not single:
        has_index = isinstance(place, LocalFile) or INDEX in place
        for index in (
            [place if isinstance(place, LocalFile) else place.open(INDEX)] if has_index else []
        ):
            outputs.insert(0, Output(output / Path(index.name).name, index.content(), index.size))
        outputs += side_files(place, output) if isinstance(place, Folder) else []
    return outputs


def _edited(metadata: Metadata, changes: Metadata, removed: Sequence[str]) -> Metadata:
    return {key: value for key, value in metadata.items() if key not in removed} | changes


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

    notes, folder = [], None
    if model.format == "gguf":
        architecture = str(model.get("general.architecture"))
        changes = dict(
            typed_value(*item, model.metadata, architecture) for item in (set or {}).items()
        )
        changes |= {} if template is None else {TEMPLATE: template}
        edited = dataclasses.replace(model, metadata=_edited(model.metadata, changes, remove))
        for key in changes:
            _check_change(key, edited.metadata)
        outputs = _gguf_outputs(model, changes, remove, target)
        if "general.alignment" not in (*changes, *remove) and (problems := load_problems(edited)):
            notes = [problem for problem in problems if problem not in load_problems(model)]
    else:
        changes = {key: str(value) for key, value in (set or {}).items()}
        outputs = _safetensors_outputs(place, model, changes, remove, target)
        folder = None if place in model.files else target
        if template is not None:
            if not isinstance(place, Folder):
                raise GGToolsError(
                    "a safetensors file holds no chat template; name the model's folder"
                )
            path = (target or Path(source)) / "chat_template.jinja"
            outputs = [each for each in outputs if each.path != path] + [
                Output.of_text(path, template)
            ]
    inputs = (
        []
        if in_place
        else local_paths(model) + (place.paths() if isinstance(place, Folder) else [place.path])
    )
    inputs += [Path(chat_template)] if chat_template else []
    return write_all(
        outputs, inputs, force or in_place, Workers(threads, progress=progress), notes, folder
    )
