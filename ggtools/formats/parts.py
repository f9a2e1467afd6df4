"""The names of a split model's parts, which both formats share: NAME-00001-of-00003.EXT.

llama.cpp defines them in `llama_split_path`, and huggingface_hub's shards look the same.
"""

import re
from dataclasses import dataclass
from pathlib import Path

_NUMBERS = re.compile(r"-\d{5}-of-(\d{5})(?=\.[^/\\]*$)")


@dataclass(frozen=True)
class Parts:
    """What the names of a set of parts have in common."""

    stem: str
    count: int
    ending: str

    @classmethod
    def of(cls, name: str) -> "Parts | None":
        """The set that a file belongs to, if it is named as a part."""
        match = _NUMBERS.search(name)
        if match is None:
            return None
        return cls(name[: match.start()], int(match[1]), name[match.end() :])

    @property
    def whole(self) -> str:
        """The name that the model would have unsplit."""
        return self.stem + self.ending

    def name(self, index: int) -> str:
        """`index` counts from 0, and names from 1."""
        return f"{self.stem}-{index + 1:05d}-of-{self.count:05d}{self.ending}"


def part_path(whole: Path, ending: str, index: int, count: int) -> Path:
    """Where one part of `whole` goes. It gets the ending even if `whole` lacks it."""
    parts = Parts(whole.name.removesuffix(ending), count, ending)
    return whole.with_name(parts.name(index))
