"""`ggtools split` and `ggtools merge`."""

from pathlib import Path

from ggtools.arguments import public
from ggtools.files import LocalFile, StrPath
from ggtools.formats.checkpoint import Checkpoint
from ggtools.formats.folder import SINGLE, Folder
from ggtools.formats.locate import input_paths, locate, read_checkpoint
from ggtools.formats.parts import Parts
from ggtools.parallel import Progress
from ggtools.pipeline.execute import Workers
from ggtools.pipeline.plan import lay_out_parts, oversized
from ggtools.pipeline.written import Written, copies, file_path, side_files, write_all
from ggtools.units import parse_size


def _open_whole(source: StrPath) -> tuple[Folder | LocalFile, Checkpoint]:
    """Like opening any model, but a numbered safetensors shard stands for all of them."""
    place = locate(source)
    parts = Parts.of(place.name) if isinstance(place, LocalFile) else None
    if parts and parts.ending == ".safetensors":
        place = LocalFile.at(f"{parts.whole}.index.json")
    return place, read_checkpoint(place)


def _repack(
    source: StrPath, output: StrPath, limit: int | None, force: bool, workers: Workers
) -> Written:
    place, model = _open_whole(source)
    named_as_file = Path(output).suffix.lower() in (".gguf", ".safetensors")
    folder = None if model.format == "gguf" or named_as_file else Path(output)
    path = folder / SINGLE if folder else file_path(output, model.format)
    outputs = lay_out_parts(path, model.format, model.metadata, copies(model), limit)
    notes = [*model.notes, *oversized(outputs, limit)]
    if folder and isinstance(place, Folder):
        outputs += side_files(place, folder)
    return write_all(outputs, input_paths(place, model), force, workers, notes, folder)


@public
def split(
    source: StrPath,
    output: StrPath,
    max_size: int | str,
    *,
    force: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Written:
    """Cut a GGUF or safetensors model into numbered parts.

    Args:
        source: A GGUF or safetensors file, a model folder or a hub id.
        output: The name that the parts are numbered after. For safetensors it may be a folder,
            which also gets the settings and the tokenizer.
        max_size: The largest part, in bytes or as in "2GB". A larger tensor gets its own part.
        force: Replace outputs that exist. An input is never replaced.
        threads: How many threads work. By default, one for each core that the process may use.
        progress: Called, from any thread, with a stage's name, the work done and its total.

    Returns:
        The `paths` that were written, their `size` in bytes, and `notes`.

    Example:
        >>> [path.name for path in ggtools.split("mini.gguf", "part.gguf", "500kB").paths]
        ['part-00001-of-00002.gguf', 'part-00002-of-00002.gguf']
    """
    return _repack(source, output, parse_size(max_size), force, Workers(threads, progress=progress))


@public
def merge(
    first: StrPath,
    output: StrPath,
    *,
    force: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Written:
    """Join the parts of a model into one file. To merge an adapter, see `convert`'s `lora`.

    Args:
        first: Any of the parts, or a safetensors model's index or folder.
        output: The file to write. For safetensors it may be a folder.
        force: Replace outputs that exist. An input is never replaced.
        threads: How many threads work. By default, one for each core that the process may use.
        progress: Called, from any thread, with a stage's name, the work done and its total.

    Returns:
        The `paths` that were written, their `size` in bytes, and `notes`.

    Example:
        >>> parts = ggtools.split("mini.gguf", "part.gguf", "500kB").paths
        >>> written = ggtools.merge(parts[0], "whole.gguf")
        >>> ggtools.diff("mini.gguf", "whole.gguf").equal
        True
    """
    return _repack(first, output, None, force, Workers(threads, progress=progress))
