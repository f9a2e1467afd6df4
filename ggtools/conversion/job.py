"""One file of a conversion on its way to disk, and the summary that callers get of it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ggtools.conversion import choose
from ggtools.display import reprs
from ggtools.dtypes import DTYPES, F32, DType
from ggtools.formats import recipe
from ggtools.formats.checkpoint import Checkpoint, Metadata
from ggtools.formats.own_keys import ROUNDING_KEY, WITH_FEEDBACK
from ggtools.formats.projector import is_projector
from ggtools.pipeline.execute import Filling
from ggtools.pipeline.plan import Entry, Output, lay_out_parts, with_types
from ggtools.quant.codec import Guidance, Sink, is_float, uses_importance
from ggtools.quant.mixes import Mix
from ggtools.source.loading import Source
from ggtools.units import bits_per_weight

if TYPE_CHECKING:
    from ggtools.checks.verification import Report

Sweep = Callable[[Sequence[Entry], Sink], None]
"""Encodes entries with error feedback, and hands their rows to the sink."""
Guide = Callable[[Sequence["Job"], Filling, list[str]], Mapping[Entry, DType]]
"""Takes tensors from the filling in a forward pass, adds notes, and returns any change of type."""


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
    """One file of a conversion. It has several `paths` if it is split."""

    quant: str
    paths: tuple[Path, ...]
    size: int
    bits_per_weight: float
    tensors: tuple[PlannedTensor, ...]
    report: "Report | None"
    is_projector: bool = False
    """Whether it is the image encoder that goes with the other files, as --mmproj."""

    __repr__ = reprs.converted_file

    @property
    def path(self) -> Path:
        return self.paths[0]


@dataclass(frozen=True, eq=False)
class Job:
    """All that is needed to write one GGUF file, whole or in parts, and to verify it."""

    model: Checkpoint
    path: Path
    mix: Mix | None
    types: Mapping[str, DType]
    fallbacks: Mapping[str, DType]
    """The types that were wanted for rows that their blocks do not divide."""
    part_limit: int | None = None
    recipe_path: Path | None = None
    source: Source | None = None
    """What to verify it against. None if `model` was a GGUF file to begin with."""
    guidance: Mapping[str, Sequence[Guidance]] = field(default_factory=dict)
    sweep: Sweep | None = None
    """What supplies its quantized tensors, if the pipeline's tasks do not."""
    guide: Guide | None = None
    forced: Collection[str] = ()
    """Tensors whose type the user chose."""
    parts: Sequence[Output] = ()
    """Its outputs, once a change of type must no longer move a tensor to another part."""
    provenance: Metadata = field(default_factory=dict)
    """The keys that say where importance came from, for a file that uses any."""
    overrides: Metadata = field(default_factory=dict)
    """The keys that the user set. Only the file gets them: `model` stays true to its source."""

    @property
    def is_float_mix(self) -> bool:
        return self.mix is not None and not DTYPES[self.mix.base].quantized

    @cached_property
    def entries(self) -> list[Entry]:
        return [self._entry(name) for name in self.model.tensors]

    def _entry(self, name: str) -> Entry:
        tensor = self.model.tensors[name]
        dtype = self.types[name]
        if dtype == tensor.dtype and not is_float(dtype):
            return Entry.copy(name, tensor)
        if not dtype.quantized:
            return Entry(name, tensor, dtype)
        guidance = self.guidance.get(name, ())
        return Entry(name, tensor, dtype, guidance, supplied=self.sweep is not None)

    @cached_property
    def outputs(self) -> Sequence[Output]:
        return self.parts or self._lay_out(with_feedback=any(e.supplied for e in self.entries))

    @property
    def uses_importance(self) -> bool:
        """Whether any tensor is to be quantized in a type that importance can improve."""
        return any(uses_importance(entry.dtype) and not entry.verbatim for entry in self.entries)

    def with_changes(self, changes: Mapping[Entry, DType]) -> "Job":
        types = {entry.name: changes[entry] for entry in self.entries if entry in changes}
        if not types:
            return self
        parts = [with_types(output, types) for output in self.outputs]
        return replace(self, types={**self.types, **types}, parts=parts)

    def _lay_out(self, with_feedback: bool) -> list[Output]:
        metadata = choose.with_file_type(self.model.metadata, self.mix, self.entries)
        if self.uses_importance:
            metadata |= self.provenance
        if with_feedback:
            metadata[ROUNDING_KEY] = WITH_FEEDBACK
        metadata |= self.overrides
        return lay_out_parts(self.path, "gguf", metadata, self.entries, self.part_limit)

    @property
    def size(self) -> int:
        return sum(output.size for output in self.outputs)

    def size_with(self, types: Mapping[str, DType]) -> int:
        """For a budget: the bytes in these types, with the key that a sweep adds."""
        job = replace(self, types=types)
        rounds = any(entry.dtype.quantized and not entry.verbatim for entry in job.entries)
        return sum(output.size for output in job._lay_out(with_feedback=rounds))

    @cached_property
    def recipe(self) -> Output | None:
        if self.recipe_path is None:
            return None
        types = {name: self.types[name].name for name in choose.quantizable(self.model)}
        return Output.of_text(self.recipe_path, recipe.to_text(types))

    @property
    def _quant_name(self) -> str:
        if self.mix:
            return self.mix.name
        lossless = all(entry.dtype in (entry.tensor.origin, F32) for entry in self.entries)
        return "lossless" if lossless else "custom"

    def summary(self, report: "Report | None") -> ConvertedFile:
        wanted = {name: dtype.name for name, dtype in self.fallbacks.items()}
        tensors = tuple(
            PlannedTensor(e.name, e.tensor.shape, e.dtype.name, e.nbytes, wanted.get(e.name))
            for e in self.entries
        )
        return ConvertedFile(
            quant=self._quant_name,
            paths=tuple(output.path for output in self.outputs),
            size=self.size,
            bits_per_weight=bits_per_weight(sum(t.nbytes for t in tensors), self.model.parameters),
            tensors=tensors,
            report=report,
            is_projector=is_projector(self.model),
        )
