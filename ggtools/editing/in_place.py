"""How the commands that can replace their input find it, and replace it."""

import dataclasses
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from ggtools.errors import GGToolsError
from ggtools.files import LocalFile, StrPath
from ggtools.formats.folder import Folder
from ggtools.formats.locate import locate
from ggtools.pipeline.execute import Workers
from ggtools.pipeline.plan import Output
from ggtools.pipeline.staging import recover
from ggtools.pipeline.targets import in_place_target
from ggtools.pipeline.written import Written, write_all


def locate_for_editing(
    source: StrPath, output: StrPath | None, in_place: bool
) -> Folder | LocalFile:
    if in_place == (output is not None):
        raise GGToolsError("name an output, or pass --in-place, but not both")
    if in_place:
        recover(Path(source))
        if not os.path.lexists(source):
            raise GGToolsError(
                f"there is no file or folder {source} to change in place. A model on the hub or "
                "in Ollama's store needs an output"
            )
    return locate(source)


def write_in_place(
    outputs: Sequence[Output], workers: Workers, notes: Iterable[str], folder: Path | None = None
) -> Written:
    outputs = [dataclasses.replace(each, path=in_place_target(each.path)) for each in outputs]
    return write_all(outputs, (), True, workers, notes, folder, in_place=True)
