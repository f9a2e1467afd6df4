"""Projector files: the image encoders that llama.cpp loads with --mmproj."""

import os
from pathlib import Path
from typing import Any

from ggtools.errors import GGToolsError
from ggtools.files import StrPath
from ggtools.formats.checkpoint import Checkpoint
from ggtools.formats.header import Header
from ggtools.formats.locate import open_gguf

ARCHITECTURE = "clip"
PREFIX = "mmproj-"
"""llama.cpp's -hf finds a repository's projector by this word in its name."""
SOURCE_KEY = "ggtools.vision"
"""JSON: the source's settings that no other key holds, for `export`. docs/vision.md defines it."""


def is_projector(checkpoint: Checkpoint) -> bool:
    return str(checkpoint.get("general.architecture")) == ARCHITECTURE


def open_projector(path: StrPath) -> Checkpoint:
    checkpoint = open_gguf(path)
    if not is_projector(checkpoint):
        raise GGToolsError(f"{path} is not a projector")
    return checkpoint


def refuse_projector(checkpoint: Checkpoint, advice: str) -> None:
    if is_projector(checkpoint):
        raise GGToolsError(f"{checkpoint.name} is a projector, not a text model; {advice}")


def projector_beside(text: StrPath) -> Path | None:
    """The one that `convert` wrote with a text model, if it is still there."""
    path = Path(text).with_name(PREFIX + Path(text).name)
    return path if os.path.isfile(path) else None


def unused_projector(text: StrPath) -> list[str]:
    path = projector_beside(text)
    return [f"this is the text model alone; for images, pass --mmproj {path}"] if path else []


class ProjectorHeader(Header):
    """Each key must have the type that is asked for (tools/mtmd/mtmd-model.cpp)."""

    def _scalar(self, key: str, default: Any, asked: str) -> Any:
        return self._get(key, default, asked)
