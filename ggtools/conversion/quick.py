"""`--calibrate quick`, the default: importance from a few tokens, measured while converting."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ggtools.calibration import outliers, sample
from ggtools.calibration.inputs import NotFiniteError
from ggtools.calibration.quick import QuickRun
from ggtools.conversion.job import Job
from ggtools.conversion.subject import Subject
from ggtools.dtypes import DType
from ggtools.files import LocalFile, StrPath
from ggtools.formats.checkpoint import Checkpoint
from ggtools.model.corpus import calibration_text
from ggtools.model.network import Model
from ggtools.model.run import Weight, computing
from ggtools.pipeline.execute import Filling
from ggtools.pipeline.plan import Entry
from ggtools.quant.codec import Floats

TOKENS = 32
TEXT_TOKENS = 448
"""Of a user's text, which is worth a few seconds more."""
_EXCERPT = 32
_SENTENCE = (
    'In 1991, she wrote: if x[0] > n:\n    return "\u042d\u0442\u043e \u6c34" because the river '
    "rises in Germany, and they didn't know why prices fell by 12%."
)
"""Digits, code, other scripts and prose, all within its first 32 tokens."""


@dataclass(frozen=True)
class Sample:
    """Other tokens to run than the usual ones, and who is shown each weight's inputs."""

    ids: np.ndarray
    observer: Callable[[Weight, Floats], None]


def _changeable(job: Job) -> dict[Entry, float]:
    encoded = [e for e in job.entries if e.dtype.quantized and not e.verbatim]
    if not encoded:
        return {}
    harms = [outliers.weights_harm(entry.dtype.bits) for entry in encoded]
    harm = float(np.average(harms, weights=[entry.tensor.count for entry in encoded]))
    return {entry: harm for entry in encoded if entry.name not in job.forced}


class QuickCalibration:
    """Raises GGToolsError if the model cannot be run."""

    def __init__(
        self, model: Checkpoint, text: StrPath | None, given: Sample | None = None
    ) -> None:
        self._subject = Subject.of(model)
        self._thorough = text is not None
        tokenizer = self._subject.tokenizer
        context = self._subject.model.context_length
        self._observer = given.observer if given else None
        if given:
            self._ids = given.ids
        elif text is None:
            ids = tokenizer.before + tokenizer.encode(_SENTENCE)
            self._ids = np.array([ids[: min(TOKENS, context)]])
        else:
            found = sample.tokenize(
                tokenizer, calibration_text(LocalFile.at(text).path, tokenizer), TEXT_TOKENS
            )
            length = min(TEXT_TOKENS, context)
            self._ids = sample.spread(found, tokenizer.before, TEXT_TOKENS, length, _EXCERPT)

    def run(self, jobs: Sequence[Job], filling: Filling, notes: list[str]) -> Mapping[Entry, DType]:
        model = self._subject.model
        run = QuickRun(
            self._subject.ended(self._ids),
            threads=1,  # The filling's threads do all the heavy work.
            observer=self._observer,
            filling=filling,
            tensors=self._subject.tensors,
            thorough=self._thorough,
            changeable={e: harm for job in jobs for e, harm in _changeable(job).items()},
        )
        with computing(), filling.taking():
            try:
                hidden = model.hidden(run)
                if isinstance(model, Model):
                    run.end_at(model.head.output.weight, model.head.final_norm(hidden, run))
            except NotFiniteError as error:
                # If a weight is the cause, it is refused by name when it is written.
                notes.append(f"{error}, so from there on importance comes from the norms")
        changes = (
            f"{entry.name} is {new}, not {entry.dtype}" for entry, new in run.changes.items()
        )
        notes += [
            f"{change}: its inputs have outliers, and on a CPU llama.cpp would lose the rest of "
            "them in rounding blocks of 256"
            for change in dict.fromkeys(changes)
        ]
        return run.changes
