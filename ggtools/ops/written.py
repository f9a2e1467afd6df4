"""What the commands that rewrite files return, and how they write into a folder."""

import contextlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ggtools.errors import file_errors
from ggtools.formats.checkpoint import Checkpoint
from ggtools.formats.folder import Folder
from ggtools.pipeline.execute import Workers, fill
from ggtools.pipeline.plan import Entry, Output
from ggtools.pipeline.staging import staged

_SIDE_FILES = (".json", ".jinja", ".model", ".txt")


@dataclass(frozen=True)
class Written:
    paths: tuple[Path, ...]
    size: int
    notes: tuple[str, ...] = ()


def copies(checkpoint: Checkpoint) -> list[Entry]:
    return [Entry.copy(name, tensor) for name, tensor in checkpoint.tensors.items()]


def side_files(folder: Folder, destination: Path) -> list[Output]:
    """The settings and tokenizer that make a folder of weights a model."""
    names = [n for n in folder.names if n.endswith(_SIDE_FILES) and not n.endswith(".index.json")]
    contents = {name: folder.open(name).content() for name in names}
    return [Output(destination / name, data, len(data)) for name, data in contents.items()]


def write_all(
    outputs: Sequence[Output],
    inputs: Iterable[Path],
    force: bool,
    workers: Workers,
    notes: Iterable[str] = (),
    folder: Path | None = None,
    in_place: bool = False,
) -> Written:
    """With `folder`, the outputs' folders are made as needed, and removed again on failure."""
    notes = list(notes)
    needed = {folder, *(output.path.parent for output in outputs)} if folder else set()
    made = sorted(each for each in needed if each and not os.path.isdir(each))
    try:
        for each in made:
            with file_errors("make the folder", each):
                each.mkdir()
        with staged(outputs, inputs, force, folder=folder, in_place=in_place, notes=notes) as paths:
            fill(outputs, paths, workers)
    except BaseException:
        for each in reversed(made):
            with contextlib.suppress(OSError):
                each.rmdir()
        raise
    return Written(
        tuple(each.path for each in outputs), sum(each.size for each in outputs), tuple(notes)
    )
