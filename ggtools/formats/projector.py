"""Projector files: the image encoders that llama.cpp loads with --mmproj."""

from typing import Any

from ggtools.formats.checkpoint import Checkpoint
from ggtools.formats.header import Header

ARCHITECTURE = "clip"
PREFIX = "mmproj-"
"""llama.cpp's -hf finds a repository's projector by this word in its name."""


def is_projector(checkpoint: Checkpoint) -> bool:
    return str(checkpoint.get("general.architecture")) == ARCHITECTURE


class ProjectorHeader(Header):
    """Each key must have the type that is asked for (tools/mtmd/mtmd-model.cpp)."""

    def _scalar(self, key: str, default: Any, asked: str) -> Any:
        return self._get(key, default, asked)
