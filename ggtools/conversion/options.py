"""What the user asked of a conversion: how to quantize, and where to write."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from ggtools.errors import GGToolsError
from ggtools.files import StrPath
from ggtools.formats import naming, projector
from ggtools.formats.checkpoint import Metadata
from ggtools.pipeline.written import file_path
from ggtools.quant.mixes import Mix, find_mix
from ggtools.units import parse_size

DEFAULT_MIX = "q4_k_m"
METHODS = ("none", "norms", "quick", "best")
PLACEHOLDER = "{quant}"
IN_CAPITALS = "{QUANT}"
CUSTOM = "custom"


@dataclass(frozen=True, kw_only=True)
class Quantization:
    """How tensors get their types and their importance. The fields are `convert`'s arguments."""

    quant: str | Sequence[str] | None
    tensor_types: Mapping[str, str] = field(default_factory=dict)
    recipe: StrPath | None = None
    requantize: bool = False
    size: int | str | None = None
    bits: float | None = None
    calibrate: str | None = None
    imatrix: StrPath | None = None
    text: StrPath | None = None

    @property
    def has_budget(self) -> bool:
        return self.size is not None or self.bits is not None

    @property
    def chooses_types(self) -> bool:
        """Whether anything but a mix does."""
        return bool(self.has_budget or self.tensor_types or self.recipe)

    @property
    def method(self) -> str:
        default = "best" if self.has_budget else "norms" if self.imatrix else "quick"
        return (self.calibrate or default).lower()

    @property
    def runs_on_text(self) -> bool:
        """Whether the user asked for that. The default does so only where it can, and pays."""
        asked = self.calibrate or self.text or self.has_budget
        return bool(asked) and self.method in ("quick", "best")

    @property
    def inputs(self) -> list[Path]:
        """The files that it reads, which no output may replace."""
        return [Path(each) for each in (self.imatrix, self.text, self.recipe) if each]

    @cached_property
    def mixes(self) -> Sequence[Mix | None]:
        """One for each file of the ladder. None leaves every type as it is, unless forced."""
        if self.quant:
            names = self.quant.split(",") if isinstance(self.quant, str) else self.quant
            distinct = {mix.name: mix for mix in map(find_mix, names)}
            return list(distinct.values())
        if self.runs_on_text and not (self.has_budget or self.recipe):
            return [find_mix(DEFAULT_MIX)]
        return [None]

    def check(self, dry_run: bool) -> None:
        """Refuse arguments that contradict each other."""
        if self.method not in METHODS:
            raise GGToolsError(f"unknown calibration {self.method!r}; use {', '.join(METHODS)}")
        if self.quant is not None and not self.quant:
            raise GGToolsError("quant names no type; leave it out for a lossless file")
        if self.has_budget and self.quant:
            raise GGToolsError("--size and --bits choose the types themselves; leave out --quant")
        if self.has_budget and self.method != "best":
            raise GGToolsError("--size and --bits always calibrate as best does")
        if self.imatrix and self.runs_on_text:
            raise GGToolsError(f"--imatrix cannot be combined with --calibrate {self.method}")
        if self.text and not self.runs_on_text:
            raise GGToolsError("--text is for --calibrate quick or best")
        if dry_run and self.method == "best":
            raise GGToolsError("--dry-run reads only headers, so it cannot calibrate")


@dataclass(frozen=True, kw_only=True)
class Destination:
    """Where the files go. In both names, a placeholder stands for the mix."""

    output: Path
    recipe: Path | None
    part_limit: int | None
    """The most bytes in one part, if files are to be split."""
    folder: Path | None = None
    """Where the user named only a folder. `output` means nothing until `named_for` sets it."""
    unmixed: str = CUSTOM
    """What a placeholder stands for in the name of a file that has no mix."""

    @classmethod
    def of(
        cls, output: StrPath | None, recipe: StrPath | None, split_size: int | str | None
    ) -> "Destination":
        """From `convert`'s arguments."""
        output = os.curdir if output is None else output
        is_folder = os.path.isdir(output) or not os.path.basename(output)
        return cls(
            output=Path(output) if is_folder else file_path(output, "gguf"),
            recipe=None if recipe is None else file_path(recipe),
            part_limit=None if split_size is None else parse_size(split_size),
            folder=Path(output) if is_folder else None,
        )

    def named_for(self, metadata: Metadata, unmixed: str) -> "Destination":
        """In a folder, files get GGUF's conventional names."""
        if self.folder is None:
            return self
        kind = "-LoRA" if str(metadata.get("general.type")) == "adapter" else ""
        name = f"{naming.file_stem(metadata)}-{IN_CAPITALS}{kind}.gguf"
        return replace(self, output=self.folder / name, unmixed=unmixed)

    def path_for(self, mix: Mix | None) -> Path:
        return _filled(self.output, mix.name if mix else self.unmixed)

    def recipe_for(self, mix: Mix | None) -> Path | None:
        return _filled(self.recipe, mix.name if mix else self.unmixed) if self.recipe else None

    def projector_name(self, kind: str) -> str:
        return projector.PREFIX + _filled(self.output, kind).name

    def check(self, mixes: Sequence[Mix | None]) -> None:
        """Refuse names that several mixes would share."""
        for pattern in (None if self.folder else self.output, self.recipe):
            if pattern and len(mixes) > 1 and _filled(pattern, "") == pattern:
                raise GGToolsError(f"several quant types need {PLACEHOLDER} in the name {pattern}")


def _filled(pattern: Path, quant: str) -> Path:
    return Path(str(pattern).replace(PLACEHOLDER, quant).replace(IN_CAPITALS, quant.upper()))
