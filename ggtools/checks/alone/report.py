"""The result of `check`, and what gathers it."""

from dataclasses import dataclass, field

from ggtools.checks.fixes import Fixes
from ggtools.display import reprs


@dataclass(frozen=True)
class Checkup:
    file: str
    kind: str
    """What the file holds, such as "language model", "embedder", "projector" or "adapter"."""
    faults: tuple[str, ...]
    fixes: tuple[str, ...]
    """Commands that mend the faults. SOURCE stands for the model that the file was made from."""
    passed: tuple[str, ...]
    """The checks that found nothing."""
    unchecked: tuple[str, ...]
    notes: tuple[str, ...]
    perplexity: float | None
    """On a few sentences of simple English. None if the model was not run."""

    __repr__ = reprs.checkup

    @property
    def ok(self) -> bool:
        return not self.faults


@dataclass
class Examination:
    mend: Fixes
    faults: list[str] = field(default_factory=list)
    fixes: list[str] = field(default_factory=list)
    passed: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    perplexity: float | None = None
    skips_perplexity: bool = False

    def fault(self, message: str, *fixes: str) -> None:
        if message not in self.faults:
            self.faults.append(message)
            self.fixes += [fix for fix in fixes if fix not in self.fixes]

    def skip_perplexity(self, unchecked: str) -> None:
        self.unchecked.append(unchecked)
        self.skips_perplexity = True

    def result(self, kind: str) -> Checkup:
        return Checkup(
            file=self.mend.file,
            kind=kind,
            faults=tuple(self.faults),
            fixes=tuple(self.fixes),
            passed=tuple(self.passed),
            unchecked=tuple(self.unchecked),
            notes=tuple(self.notes),
            perplexity=self.perplexity,
        )
