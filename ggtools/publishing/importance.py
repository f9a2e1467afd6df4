"""A release's importance matrix, taken from the forward pass that guides its conversion."""

from functools import cached_property
from pathlib import Path

import numpy as np

from ggtools.conversion.calibrator import Calibrator
from ggtools.conversion.quick import Sample
from ggtools.files import StrPath
from ggtools.formats.checkpoint import Checkpoint
from ggtools.formats.imatrix import Importance
from ggtools.model.run import Weight
from ggtools.parallel import thread_count
from ggtools.pipeline.execute import Workers
from ggtools.pipeline.plan import Output
from ggtools.quant.codec import Floats

TOKENS = 512
_EXCERPT = 32


class ImportanceMatrix:
    def __init__(self, model: Checkpoint, text: StrPath | None, workers: Workers) -> None:
        self._calibrator = Calibrator(model, text, thread_count(workers.threads), workers.progress)
        self._observed: dict[str, Importance] = {}

    @cached_property
    def sample(self) -> Sample:
        """For the conversion to run."""
        return Sample(self._calibrator.ids(TOKENS, excerpt=_EXCERPT), self._observe)

    def _observe(self, weight: Weight, rows: Floats) -> None:
        """All tokens come at once, so a fused weight that is seen again is seen with the same."""
        if (tensor := self._calibrator.tensors.get(weight.name)) is None:
            return
        if weight.name not in self._observed:
            experts = 1 if weight.expert is None else tensor.shape[0]
            self._observed[weight.name] = Importance.blank(experts, rows.shape[1])
        entry = self._observed[weight.name]
        entry.sums[weight.expert or 0] = np.einsum("ij,ij->j", rows, rows)
        entry.counts[weight.expert or 0] = len(rows)

    def output(self, path: Path) -> Output:
        """It runs the model only if the conversion did not."""
        ids = self.sample.ids
        return self._calibrator.matrix(
            path, self._observed or self._calibrator.importance(ids), ids
        )
