"""`ggtools edit`."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

from ggtools.arguments import public
from ggtools.editing.gguf import edit_gguf
from ggtools.editing.request import Request
from ggtools.editing.safetensors import edit_safetensors
from ggtools.editing.templates import read_template_file
from ggtools.errors import GGToolsError, listing
from ggtools.files import LocalFile, StrPath
from ggtools.formats.folder import LocalFolder
from ggtools.formats.locate import input_paths, locate, read_checkpoint
from ggtools.parallel import Progress
from ggtools.pipeline.execute import Workers
from ggtools.pipeline.staging import recover
from ggtools.pipeline.targets import in_place_target
from ggtools.pipeline.written import Written, file_path, folder_path, write_all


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
    """Change metadata. Every other key and every tensor byte stays as it is.

    Args:
        source: A GGUF or safetensors file, a model folder or a hub id.
        output: The file to write, or for a folder's model the folder. Leave it out to edit in
            place.
        set: New values, by KEY or KEY:TYPE. A key that llama.cpp knows gets the type that it
            demands; another keeps its type, or takes the value's.
        remove: Keys to remove.
        chat_template: A file of Jinja text, or JSON such as tokenizer_config.json.
        in_place: Replace the source, atomically.
        force: Replace outputs that exist. An input is never replaced.
        threads: How many threads work. By default, one for each core that the process may use.
        progress: Called, from any thread, with a stage's name, the work done and its total.

    Returns:
        The `paths` that were written, their `size` in bytes, and `notes`. A note tells of any harm
        that the edit does.

    Example:
        >>> written = ggtools.edit("mini.gguf", "named.gguf", set={"general.name": "Mini"})
        >>> ggtools.read_key("named.gguf", "general.name")
        'Mini'
    """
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
    templates = read_template_file(LocalFile.at(chat_template)) if chat_template else {}
    request = Request(set or {}, list(dict.fromkeys(remove)), templates)
    if both := [key for key in remove if key in request.settings]:
        raise GGToolsError(f"{listing(both)} cannot be both set and removed")

    target = None
    folder = place.path if isinstance(place, LocalFolder) else None
    if output and model.format == "safetensors" and place not in model.files:
        target = folder = folder_path(output)
    elif output:
        target = file_path(output, model.format)
    if model.format == "gguf":
        outputs, notes = edit_gguf(model, request, target)
    else:
        outputs, notes = edit_safetensors(place, model, request, target)

    workers = Workers(threads, progress=progress)
    if in_place:
        outputs = [dataclasses.replace(each, path=in_place_target(each.path)) for each in outputs]
        return write_all(outputs, (), True, workers, notes, folder, in_place=True)
    inputs = input_paths(place, model) + ([Path(chat_template)] if chat_template else [])
    return write_all(outputs, inputs, force, workers, notes, folder)
