"""What the user asked of a conversion: how to quantize, and where to write."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ggtools.errors import GGToolsError
from ggtools.files import StrPath
from ggtools.quant.mixes import Mix, find_mix

DEFAULT_MIX = "q4_k_m"
METHODS = ("none", "norms", "quick", "best")
PLACEHOLDER = "{quant}"


@dataclass(frozen=True, kw_only=True)
class Quantization:
    """How tensors get their types and their importance. The fields are `convert`'s arguments."""

    quant: str | Sequence[str] | None
    tensor_types: Mapping[str, str]
    recipe: StrPath | None
    requantize: bool
    size: int | str | None
    bits: float | None
    calibrate: str | None
    imatrix: StrPath | None
    text: StrPath | None

    @property
    def has_budget(self) -> bool:
        return self.size is not None or self.bits is not None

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
    """Where the files go. In both names, the placeholder stands for the mix."""

    output: Path
    recipe: Path | None
    part_limit: int | None
    """The most bytes in one part, if files are to be split."""

    def path_for(self, mix: Mix | None) -> Path:
        return _named_for(self.output, mix)

    def recipe_for(self, mix: Mix | None) -> Path | None:
        return _named_for(self.recipe, mix) if self.recipe else None

    def check(self, mixes: Sequence[Mix | None]) -> None:
        """Refuse names that several mixes would share."""
        for pattern in (self.output, self.recipe):
            if pattern and len(mixes) > 1 and PLACEHOLDER not in str(pattern):
                raise GGToolsError(f"several quant types need {PLACEHOLDER} in the name {pattern}")


def _named_for(pattern: Path, mix: Mix | None) -> Path:
    return Path(str(pattern).replace(PLACEHOLDER, mix.name if mix else "custom"))
