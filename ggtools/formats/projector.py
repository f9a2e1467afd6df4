"""Projector files: the image encoders that llama.cpp loads with --mmproj."""

import os
import re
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
TYPES = ("f16", "bf16", "f32", "q8_0")
_MIX = re.compile(r"\b(i?q\d\w*|mxfp4_moe|b?f16|f32|custom)(?=\.gguf$)", re.IGNORECASE)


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
    name = Path(text).name
    # Where a name ends in the mix, the projector's ends in its own type.
    typed = (_MIX.sub(spelling, name) for kind in TYPES for spelling in (kind.upper(), kind))
    paths = (Path(text).with_name(PREFIX + each) for each in (name, *typed))
    return next(filter(os.path.isfile, paths), None)


def unused_projector(text: StrPath) -> list[str]:
    path = projector_beside(text)
    return [f"this is the text model alone; for images, pass --mmproj {path}"] if path else []


class ProjectorHeader(Header):
    """Each key must have the type that is asked for (tools/mtmd/mtmd-model.cpp)."""

    def _scalar(self, key: str, default: Any, asked: str) -> Any:
        return self._get(key, default, asked)
