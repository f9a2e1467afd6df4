"""Runs a model on text, for `convert` and `calibrate`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import numpy as np

from ggtools.calibration import sample
from ggtools.calibration.allocation import allocate
from ggtools.calibration.inputs import NotFiniteError, measure_importance
from ggtools.calibration.sensitivity import Sensitivity, estimate_costs, measure_sensitivity
from ggtools.calibration.sweep import Sweep
from ggtools.conversion import choose
from ggtools.dtypes import F32, DType
from ggtools.errors import GGToolsError
from ggtools.files import LocalFile, StrPath
from ggtools.formats import imatrix
from ggtools.formats.checkpoint import Checkpoint
from ggtools.model.run import computing
from ggtools.model.text import SEQUENCE_LENGTH
from ggtools.parallel import Progress
from ggtools.pipeline.plan import Entry
from ggtools.quant.codec import Guidance, Sink, encode, naming
from ggtools.roles import role_of
from ggtools.runnable import runnable
from ggtools.tensors import widened
from ggtools.units import format_size

QUICK_TOKENS, SENSITIVITY_TOKENS, FEEDBACK_TOKENS = 448, 2048, 16384
_QUICK_EXCERPT, _SENSITIVITY_LENGTH, _SENSITIVITY_EXCERPT = 32, 256, 64
_QUICK_FLOOR = 0.2
"""Of the median importance, added to all: a short text leaves some columns idle by chance."""
_BASE_MEMORY = 400e6


class Calibrator:
    """Runs the model, as the GGUF that it is to become, on a calibration text."""

    def __init__(
        self, model: Checkpoint, text: StrPath | None, threads: int, progress: Progress | None
    ) -> None:
        self.threads, self.progress = threads, progress
        self.tensors = {name: model.tensors[name] for name in choose.quantizable(model)}
        floats = {n: widened(t) for n, t in model.tensors.items()}
        self.checkpoint = replace(model, tensors=floats | self.tensors)  # Norms must be F32.
        opened = runnable(self.checkpoint)
        if opened.tokenizer is None:
            raise GGToolsError("calibration needs the model's tokenizer")
        self.model, self.tokenizer = opened.model, opened.tokenizer
        self.text = (
            sample.built_in_text(self.tokenizer) if text is None else LocalFile.at(text).text()
        )

    def ids(
        self, count: int, length: int = SEQUENCE_LENGTH, excerpt: int = SEQUENCE_LENGTH
    ) -> np.ndarray:
        ids = sample.tokenize(self.tokenizer, self.text, count)
        return sample.spread(
            ids, self.tokenizer.before, count, min(length, self.model.context_length), excerpt
        )

    def announce(self, tokens: int, with_feedback: bool) -> None:
        """Memory goes to one layer's activations and, with feedback, one covariance matrix."""
        widest = max(t.columns for name, t in self.tensors.items() if role_of(name).reads != "ids")
        floats = (
            tokens * (3 * widest + 8 * self.model.embedding.tensor.columns)
            + with_feedback * widest**2
        )
        if self.progress:
            self.progress(
                f"calibrating on up to {tokens:,} tokens; this needs about "
                f"{format_size(_BASE_MEMORY + 4 * floats)} of memory",
                0,
                0,
            )

    @contextmanager
    def _running(self) -> Iterator[None]:
        try:
            with computing():
                yield
        except NotFiniteError:
            # Name the cause, if it is a weight.
            for name, tensor in self.checkpoint.tensors.items():
                with naming(name):
                    for rows in tensor.chunks():
                        encode(tensor.read(*rows), tensor.dtype, F32)
            raise

    def importance(self, ids: np.ndarray) -> dict[str, imatrix.Importance]:
        with self._running():
            return measure_importance(self.model, self.tensors, ids, self.threads, self.progress)

    def quick_guidance(self) -> dict[str, list[Guidance]]:
        self.announce(QUICK_TOKENS, with_feedback=False)
        measured = self.importance(self.ids(QUICK_TOKENS, excerpt=_QUICK_EXCERPT))
        return {
            name: [Guidance(row + _QUICK_FLOOR * np.median(row)) for row in entry.means()]
            for name, entry in measured.items()
        }

    @cached_property
    def sensitivities(self) -> dict[str, Sensitivity]:
        self.announce(FEEDBACK_TOKENS, with_feedback=True)
        ids = self.ids(SENSITIVITY_TOKENS, _SENSITIVITY_LENGTH, _SENSITIVITY_EXCERPT)
        with self._running():
            return measure_sensitivity(self.model, self.tensors, ids, self.threads, self.progress)

    def best_types(
        self, options: Mapping[str, Mapping[DType, int]], budget: int, least: int
    ) -> dict[str, DType]:
        """`options` gives each tensor's bytes in each type that it may take."""
        with self._running():
            table = estimate_costs(self.tensors, options, self.sensitivities, self.threads)
        return allocate(table, budget, least)

    def sweep(self, entries: Sequence[Entry], sink: Sink) -> None:
        wanted: dict[str, list[DType]] = {}
        for entry in entries:
            if entry.dtype not in wanted.setdefault(entry.name, []):
                wanted[entry.name].append(entry.dtype)
        sweep = Sweep(self.tensors, wanted, self.sensitivities, sink, self.threads)
        with self._running():
            sweep.run(self.model, self.ids(FEEDBACK_TOKENS), self.progress)
