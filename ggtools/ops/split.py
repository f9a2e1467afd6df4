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
    """Cut a model into numbered parts of at most `max_size`, named after `output`."""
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
    """Join the parts of a model into one file."""
    return _repack(first, output, None, force, Workers(threads, progress=progress))
