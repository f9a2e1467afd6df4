"""`ggtools edit`."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from ggtools.arguments import public
from ggtools.chat import ChatTemplate
from ggtools.checks.loading import load_problems
from ggtools.errors import GGToolsError, listing
from ggtools.files import LocalFile, StrPath
from ggtools.formats import gguf, safetensors
from ggtools.formats.checkpoint import Checkpoint, Metadata, Strings, plain
from ggtools.formats.folder import INDEX, SINGLE, TEMPLATES_FOLDER, Folder, LocalFolder
from ggtools.formats.locate import input_paths, locate, read_checkpoint
from ggtools.formats.parts import part_path
from ggtools.formats.tokens import PREFIX, TEMPLATE, template_key
from ggtools.formats.values import gguf_setting
from ggtools.parallel import Progress
from ggtools.pipeline.execute import Workers
from ggtools.pipeline.plan import Output, lay_out, shard_index
from ggtools.pipeline.staging import recover
from ggtools.pipeline.targets import in_place_target
from ggtools.pipeline.written import Written, copies, file_path, folder_path, side_files, write_all
from ggtools.source.settings_files import SettingsFiles, read_templates


@dataclasses.dataclass(frozen=True)
class _Request:
    settings: Mapping[str, object]
    removed: Sequence[str]
    templates: Mapping[str, str]


def _check_present(model: Checkpoint, removed: Sequence[str]) -> None:
    for key in removed:
        if key not in model.metadata:
            raise GGToolsError(f"{model.name} has no key {key} to remove")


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


def _template_keys(model: Checkpoint, templates: Mapping[str, str]) -> dict[str, object]:
    keys: dict[str, object] = {template_key(name): text for name, text in templates.items()}
    if names := [key.removeprefix(f"{TEMPLATE}.") for key in keys if key != TEMPLATE]:
        keys[f"{TEMPLATE}s"] = list(dict.fromkeys([*model.get(f"{TEMPLATE}s", ()), *names]))
    return keys


def _edit_gguf(
    model: Checkpoint, request: _Request, output: Path | None
) -> tuple[list[Output], list[str]]:
    """The outputs, and warnings of any harm. In place, only the first part is rewritten."""
    removed = request.removed
    _check_present(model, removed)
    architecture = str(model.get("general.architecture"))
    settings = [*request.settings.items(), *_template_keys(model, request.templates).items()]
    changes = dict(gguf_setting(*item, model.metadata, architecture) for item in settings)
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
            path = part_path(output, ".gguf", index, len(parts))
        metadata = part.metadata if index else _edited(part.metadata, changes, removed)
        outputs.append(lay_out(path, "gguf", metadata, copies(part)))
    problems = load_problems(edited)
    earlier = load_problems(model) if problems else []
    return outputs, [problem for problem in problems if problem not in earlier]


def _edit_shards(
    model: Checkpoint, changes: Metadata, removed: Sequence[str], rename: Callable[[Path], Path]
) -> list[Output]:
    """Every shard has metadata of its own."""
    return [
        lay_out(
            rename(Path(p.name)), "safetensors", _edited(p.metadata, changes, removed), copies(p)
        )
        for p in map(safetensors.read_file, model.files)
    ]


def _copy_folder(
    place: Folder | LocalFile,
    model: Checkpoint,
    changes: Metadata,
    removed: Sequence[str],
    folder: Path,
) -> list[Output]:
    """The shards in a new folder, with their index and whatever else makes them a model."""
    outputs = _edit_shards(model, changes, removed, lambda path: folder / path.name)
    if outputs[0].path.name != SINGLE:
        outputs.insert(0, shard_index(folder / INDEX, outputs))
    return outputs + (side_files(place, folder) if isinstance(place, Folder) else [])


def _header_text(key: str, value: object) -> str:
    if not isinstance(value, str | int | float | np.number):
        raise GGToolsError(f"safetensors metadata is text, so {key} cannot be {repr(value)[:60]}")
    return str(value)


def _template_file(name: str) -> str:
    return "chat_template.jinja" if name == "default" else f"{TEMPLATES_FOLDER}/{name}.jinja"


def _edit_safetensors(
    place: Folder | LocalFile, model: Checkpoint, request: _Request, output: Path | None
) -> tuple[list[Output], list[str]]:
    """A key goes to the folder's settings if it is one of them, and else to the weights' header."""
    if request.templates and not isinstance(place, Folder):
        raise GGToolsError("a safetensors file holds no chat template; name the model's folder")
    folder = place if isinstance(place, Folder) else None
    if folder and "chat_template" in request.removed and _template_file("default") in folder:
        raise GGToolsError(f"{folder} keeps its chat template in {_template_file('default')}")
    settings = SettingsFiles(folder)
    _check_present(model, [key for key in request.removed if not settings.remove(key)])
    removed = [key for key in request.removed if key in model.metadata]
    changes: Metadata = {}
    for key, value in request.settings.items():
        if not settings.set(key, value) or key in model.metadata:
            changes[key] = _header_text(key, value)
    notes = settings.harm()
    if folder and (new := [key for key in changes if key not in model.metadata]):
        notes.append(
            f"{listing(new)} went to the weights' header, and so changes nothing that loads; "
            "write KEY:json=VALUE to add a key to config.json"
        )

    outputs = []
    if output and place not in model.files:
        outputs = _copy_folder(place, model, changes, removed, output)
    elif changes or removed:
        outputs = _edit_shards(model, changes, removed, lambda path: output or path)
    texts = settings.changed()
    texts |= {_template_file(name): text for name, text in request.templates.items()}
    written = [Output.of_text((output or Path(place.name)) / n, t) for n, t in texts.items()]
    return list({each.path: each for each in outputs + written}.values()), notes


@public
def edit(
    source: StrPath,
    output: StrPath | None = None,
    *,
    set: Mapping[str, object] | None = None,
    remove: Sequence[str] | None = None,
    chat_template: StrPath | None = None,
    in_place: bool = False,
    force: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Written:
    """Change metadata. Every other key and every tensor byte stays as it is."""
    remove = remove or ()
    if in_place == (output is not None):
        raise GGToolsError("name an output, or pass --in-place, but not both")
    if not (set or remove or chat_template):
        raise GGToolsError("nothing to change: pass --set, --remove or --chat-template")
    if in_place:
        recover(Path(source))
    place = locate(source, stream=in_place)  # A hub model is refused before any download.
    if in_place and not isinstance(place, LocalFile | LocalFolder):
        raise GGToolsError(f"{place} is on the hub, and cannot be edited in place")
    model = read_checkpoint(place)
    templates = read_templates(LocalFile.at(chat_template)) if chat_template else {}
    request = _Request(set or {}, list(dict.fromkeys(remove)), templates)
    if both := [key for key in remove if key in request.settings]:
        raise GGToolsError(f"{listing(both)} cannot be both set and removed")

    target = None
    folder = place.path if isinstance(place, LocalFolder) else None
    if output and model.format == "safetensors" and place not in model.files:
        target = folder = folder_path(output)
    elif output:
        target = file_path(output, model.format)
    if model.format == "gguf":
        outputs, notes = _edit_gguf(model, request, target)
    else:
        outputs, notes = _edit_safetensors(place, model, request, target)

    workers = Workers(threads, progress=progress)
    if in_place:
        outputs = [dataclasses.replace(each, path=in_place_target(each.path)) for each in outputs]
        return write_all(outputs, (), True, workers, notes, folder, in_place=True)
    inputs = input_paths(place, model) + ([Path(chat_template)] if chat_template else [])
    return write_all(outputs, inputs, force, workers, notes, folder)
