"""Edits the metadata of a safetensors model, and the settings in its folder."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from ggtools.editing.request import Request, check_present, edited_metadata
from ggtools.editing.settings_files import SettingsFiles
from ggtools.errors import GGToolsError, listing
from ggtools.files import LocalFile
from ggtools.formats import safetensors
from ggtools.formats.checkpoint import Checkpoint, Metadata
from ggtools.formats.folder import INDEX, SINGLE, TEMPLATES_FOLDER, Folder
from ggtools.pipeline.plan import Output, lay_out, shard_index
from ggtools.pipeline.written import copies, side_files


def _edit_shards(
    model: Checkpoint, changes: Metadata, removed: Sequence[str], rename: Callable[[Path], Path]
) -> list[Output]:
    """Every shard has metadata of its own."""
    return [
        lay_out(
            rename(Path(p.name)),
            "safetensors",
            edited_metadata(p.metadata, changes, removed),
            copies(p),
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


def edit_safetensors(
    place: Folder | LocalFile, model: Checkpoint, request: Request, output: Path | None
) -> tuple[list[Output], list[str]]:
    """A key goes to the folder's settings if it is one of them, and else to the weights' header."""
    if request.templates and not isinstance(place, Folder):
        raise GGToolsError("a safetensors file holds no chat template; name the model's folder")
    folder = place if isinstance(place, Folder) else None
    if folder and "chat_template" in request.removed and _template_file("default") in folder:
        raise GGToolsError(f"{folder} keeps its chat template in {_template_file('default')}")
    settings = SettingsFiles(folder)
    check_present(model, [key for key in request.removed if not settings.remove(key)])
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
