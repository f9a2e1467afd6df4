"""How a release's files are measured, and what is kept of the result."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ggtools.checks.agreement import Agreement
from ggtools.checks.similarity import ScoreAgreement, VectorAgreement
from ggtools.checks.verification import Report
from ggtools.files import StrPath
from ggtools.formats.checkpoint import Checkpoint
from ggtools.formats.header import Header
from ggtools.publishing import fingerprints

TOKENS = 128
"""Each runs about a dozen times for a ladder of five, and so costs most of a release's time."""
BUILT_IN_TEXT = Path(__file__).with_name("evaluation.txt")
"""Written for this project, and in no calibration text. Its first 128 tokens are already mixed."""


@dataclass(frozen=True)
class Measurement:
    """What quality is measured on."""

    text: Path
    tokens: int | None
    """None is `verify`'s default for a text."""

    @classmethod
    def of(cls, model: Checkpoint, text: StrPath | None, tokens: int | None) -> "Measurement":
        if text is not None:
            return cls(Path(text), tokens)
        # A whole passage gives an embedder one figure, so it gets all of the text.
        is_pooled = Header(model).full_key("pooling_type") in model.metadata
        return cls(BUILT_IN_TEXT, tokens or (None if is_pooled else TOKENS))

    @cached_property
    def fingerprint(self) -> str:
        return fingerprints.digest(fingerprints.of_text(self.text), self.tokens)

    def shortfall(self, quality: "Quality") -> list[str]:
        """A note, if the user asked for more than was run."""
        run = quality.agreement.tokens if quality.agreement else None
        if run is None or self.tokens in (None, TOKENS, run):
            return []
        return [
            f"quality was measured on {run:,} tokens, in whole sequences, as far as the text goes"
        ]


@dataclass(frozen=True)
class Quality:
    """The figures of a file that passed verification, as its `Report` has them."""

    test: str
    """The fingerprint of what it was measured on."""
    limits: tuple[str, ...]
    agreement: Agreement | None
    vectors: VectorAgreement | None
    scores: ScoreAgreement | None

    @classmethod
    def of(cls, report: Report, test: str) -> "Quality":
        return cls(test, report.limits, report.agreement, report.vectors, report.scores)

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Quality":
        agreement = saved["agreement"]
        if agreement:
            agreement = Agreement(**agreement | {"layer_errors": tuple(agreement["layer_errors"])})
        return cls(
            saved["test"],
            tuple(saved["limits"]),
            agreement,
            saved["vectors"] and VectorAgreement(**saved["vectors"]),
            saved["scores"] and ScoreAgreement(**saved["scores"]),
        )


@dataclass(frozen=True)
class ReleasedFile:
    """A model or a projector that has passed. It has several `paths` if it is split."""

    quant: str
    paths: tuple[Path, ...]
    size: int
    quality: Quality
    is_projector: bool
    was_kept: bool
    """Whether an earlier run made it."""

    @property
    def path(self) -> Path:
        return self.paths[0]
