"""`ggtools edit`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ggtools.arguments import public
from ggtools.editing.gguf import edit_gguf
from ggtools.editing.in_place import locate_for_editing, write_in_place
from ggtools.editing.request import Request
from ggtools.editing.safetensors import edit_safetensors
from ggtools.editing.templates import read_template_file
from ggtools.errors import GGToolsError, listing
from ggtools.files import LocalFile, StrPath
from ggtools.formats.folder import LocalFolder
from ggtools.formats.locate import input_paths, read_checkpoint
from ggtools.parallel import Progress
from ggtools.pipeline.execute import Workers
from ggtools.pipeline.written import Written, file_path, folder_path, write_all


@public
def edit(
    source: StrPath,
    output: StrPath | None = None,
    *,
    set: Mapping[str, object] | None = None,
    remove: Sequence[str] | None = None,
    chat_template: StrPath | None = None,
    drop_tensors: Sequence[str] | None = None,
    rename_tensors: Mapping[str, str] | None = None,
    in_place: bool = False,
    force: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Written:
    """Change metadata, or drop and rename tensors. Every other key and byte stays as it is.

    Args:
        source: A GGUF or safetensors file, a model folder or a hub id.
        output: The file to write, or for a folder's model the folder. Leave it out to edit in
            place.
        set: New values, by KEY or KEY:TYPE. A key that llama.cpp knows gets the type that it
            demands; another keeps its type, or takes the value's. A token's text may stand for its
            id.
        remove: Keys to remove.
        chat_template: A file of Jinja text, or JSON such as tokenizer_config.json.
        drop_tensors: Tensors to leave out, by whole name or glob.
        rename_tensors: New names by old. A * in the new name stands for what a * in the old one
            matched.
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
    if not (set or remove or chat_template or drop_tensors or rename_tensors):
        raise GGToolsError(
            "nothing to change: pass --set, --remove, --chat-template, --drop-tensor or "
            "--rename-tensor"
        )
    place = locate_for_editing(source, output, in_place)
    model = read_checkpoint(place)
    templates = read_template_file(LocalFile.at(chat_template)) if chat_template else {}
    request = Request(
        set or {}, list(dict.fromkeys(remove)), templates, drop_tensors or (), rename_tensors or {}
    )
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
        return write_in_place(outputs, workers, notes, folder)
    inputs = input_paths(place, model) + ([Path(chat_template)] if chat_template else [])
    return write_all(outputs, inputs, force, workers, notes, folder)
