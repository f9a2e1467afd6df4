"""What the commands that rewrite files return, and how they write into a folder."""

import contextlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ggtools.display import reprs
from ggtools.errors import GGToolsError, file_errors
from ggtools.files import StrPath
from ggtools.formats.checkpoint import Checkpoint
from ggtools.formats.folder import Folder
from ggtools.pipeline.execute import Filling, Workers
from ggtools.pipeline.plan import Entry, Format, Output
from ggtools.pipeline.staging import staged

_SIDE_FILES = (".json", ".jinja", ".model", ".txt")
_ADAPTER_CONFIG = "adapter_config.json"
_FORMAT_OF = {".gguf": "gguf", ".safetensors": "safetensors", ".index.json": "safetensors"}


@dataclass(frozen=True)
class Written:
    paths: tuple[Path, ...]
    size: int
    notes: tuple[str, ...] = ()

    __repr__ = reprs.written


def file_path(output: StrPath, form: Format | None = None) -> Path:
    """An output's path, unless it reads as a folder's or as that of another format than `form`."""
    name = os.path.basename(output).lower()
    if name in ("", ".", ".."):
        raise GGToolsError(f"{output} names a folder, but the output needs a file's name")
    for ending, named in _FORMAT_OF.items():
        if form not in (None, named) and name.endswith(ending):
            raise GGToolsError(
                f"the output is {form}, so {output} cannot end in {ending}. `ggtools convert` "
                "turns safetensors into GGUF, and `ggtools export` turns GGUF into safetensors"
            )
    return Path(output)


def folder_path(output: StrPath) -> Path:
    """The path of an output that is a folder, unless it reads as a model file's."""
    path = Path(output)
    if path.suffix.lower() in _FORMAT_OF and not os.path.isdir(path):
        raise GGToolsError(f"the output is a folder, so {output} cannot end in {path.suffix}")
    return path


def copies(checkpoint: Checkpoint) -> list[Entry]:
    return [Entry.copy(name, tensor) for name, tensor in checkpoint.tensors.items()]


def side_files(folder: Folder, destination: Path) -> list[Output]:
    """The settings and tokenizer that make a folder of weights a model."""
    names = [n for n in folder.names if n.endswith(_SIDE_FILES) and not n.endswith(".index.json")]
    # An adapter's weights are not copied, so its settings would only stop the copy loading.
    contents = {n: folder.open(n).content() for n in names if n.lower() != _ADAPTER_CONFIG}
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
    if folder and not in_place and os.path.lexists(folder / _ADAPTER_CONFIG):
        raise GGToolsError(
            f"{folder} holds an adapter ({_ADAPTER_CONFIG}), which would be applied to a model "
            "written there. To merge an adapter into its base, use `ggtools convert --lora`"
        )
    notes = list(notes)
    needed = {folder, *(output.path.parent for output in outputs)} if folder else set()
    made = sorted(each for each in needed if each and not os.path.isdir(each))
    try:
        for each in made:
            with file_errors("make the folder", each):
                each.mkdir()
        with staged(outputs, inputs, force, folder=folder, in_place=in_place, notes=notes) as paths:
            Filling(outputs, paths, workers).finish()
    except BaseException:
        for each in reversed(made):
            with contextlib.suppress(OSError):
                each.rmdir()
        raise
    return Written(
        tuple(each.path for each in outputs), sum(each.size for each in outputs), tuple(notes)
    )
