"""One quant of a model on its way to disk, and the summary that callers get of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ggtools.conversion import choose
from ggtools.dtypes import DTYPES, F32, DType
from ggtools.files import StrPath
from ggtools.formats import recipe
from ggtools.formats.checkpoint import Checkpoint
from ggtools.formats.own_keys import ROUNDING_KEY, WITH_FEEDBACK
from ggtools.pipeline.plan import Entry, Output, lay_out_parts
from ggtools.quant.codec import Guidance, is_float
from ggtools.quant.mixes import Mix

if TYPE_CHECKING:
    from ggtools.checks.verification import Report

PLACEHOLDER = "{quant}"


@dataclass(frozen=True)
class PlannedTensor:
    name: str
    shape: tuple[int, ...]
    """In NumPy order."""
    type: str
    nbytes: int
    fell_back_from: str | None


@dataclass(frozen=True)
class ConvertedFile:
    """One quant of the model. It has several `paths` if it is split."""

    quant: str
    paths: tuple[Path, ...]
    size: int
    bits_per_weight: float
    tensors: tuple[PlannedTensor, ...]
    report: "Report | None"

    @property
    def path(self) -> Path:
        return self.paths[0]


def named_for(pattern: StrPath, mix: Mix | None) -> Path:
    return Path(str(pattern).replace(PLACEHOLDER, mix.name if mix else "custom"))


@dataclass(frozen=True)
class Job:
    model: Checkpoint
    path: Path
    mix: Mix | None
    types: Mapping[str, DType]
    fallbacks: Mapping[str, DType]
    part_limit: int | None = None
    guidance: Mapping[str, Sequence[Guidance]] = field(default_factory=dict)
    swept: bool = False
    """Whether its quantized tensors come from the sweep with error feedback."""

    @property
    def is_float_mix(self) -> bool:
        return self.mix is not None and not DTYPES[self.mix.base].quantized

    @cached_property
    def entries(self) -> list[Entry]:
        return [self._entry(name) for name in self.model.tensors]

    def _entry(self, name: str) -> Entry:
        tensor, dtype = self.model.tensors[name], self.types[name]
        if dtype == tensor.dtype and not is_float(dtype):
            return Entry.copy(name, tensor)
        if not dtype.quantized:
            return Entry(name, tensor, dtype)
        return Entry(name, tensor, dtype, self.guidance.get(name, ()), supplied=self.swept)

    @cached_property
    def outputs(self) -> list[Output]:
        metadata = choose.with_file_type(self.model.metadata, self.mix, self.entries)
        if any(entry.supplied for entry in self.entries):
            metadata[ROUNDING_KEY] = WITH_FEEDBACK
        return lay_out_parts(self.path, "gguf", metadata, self.entries, self.part_limit)

    @property
    def size(self) -> int:
        return sum(output.size for output in self.outputs)

    def size_with(self, types: Mapping[str, DType]) -> int:
        return replace(self, types=types).size

    def recipe(self, pattern: StrPath) -> Output:
        types = {name: self.types[name].name for name in choose.quantizable(self.model)}
        return Output.of_text(named_for(pattern, self.mix), recipe.to_text(types))

    def summary(self, report: "Report | None") -> ConvertedFile:
        wanted = {name: dtype.name for name, dtype in self.fallbacks.items()}
        lossless = all(entry.dtype in (entry.tensor.origin, F32) for entry in self.entries)
        tensors = tuple(
            PlannedTensor(e.name, e.tensor.shape, e.dtype.name, e.nbytes, wanted.get(e.name))
            for e in self.entries
        )
        quant = self.mix.name if self.mix else "lossless" if lossless else "custom"
        bits = 8 * sum(tensor.nbytes for tensor in tensors) / self.model.parameters
        paths = tuple(output.path for output in self.outputs)
        return ConvertedFile(quant, paths, self.size, bits, tensors, report)
