"""Runs a model on text, for `convert` and `calibrate`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import numpy as np

from ggtools.calibration import sample, speed
from ggtools.calibration.allocation import allocate_in_time
from ggtools.calibration.inputs import NotFiniteError, measure_importance
from ggtools.calibration.sensitivity import Sensitivity, estimate_costs, measure_sensitivity
from ggtools.calibration.sweep import Sweep
from ggtools.conversion import provenance
from ggtools.conversion.subject import Subject
from ggtools.dtypes import F32, DType
from ggtools.files import LocalFile, StrPath
from ggtools.formats import imatrix
from ggtools.formats.checkpoint import Checkpoint
from ggtools.model.corpus import calibration_text
from ggtools.model.pooling import Embedder
from ggtools.model.run import computing
from ggtools.model.text import SEQUENCE_LENGTH
from ggtools.parallel import Progress
from ggtools.pipeline.plan import Entry, Output, lay_out
from ggtools.quant.codec import Sink, encode, naming
from ggtools.roles import role_of
from ggtools.units import format_size

SENSITIVITY_TOKENS = 2048
FEEDBACK_TOKENS = 16384
_SENSITIVITY_LENGTH = 256
_SENSITIVITY_EXCERPT = 64
_EMBEDDED_LENGTH = 64
_BASE_MEMORY = 400e6


class Calibrator:
    """Runs the model, as the GGUF that it is to become, on a calibration text."""

    def __init__(
        self, model: Checkpoint, text: StrPath | None, threads: int, progress: Progress | None
    ) -> None:
        self.threads = threads
        self.progress = progress
        self._text_name = provenance.text_name(text)
        subject = Subject.of(model)
        self._subject = subject
        self.tensors = subject.tensors
        self.checkpoint = subject.checkpoint
        self.model = subject.model
        self.tokenizer = subject.tokenizer
        self.text = (
            sample.built_in_text(self.tokenizer)
            if text is None
            else calibration_text(LocalFile.at(text).path, self.tokenizer)
        )

    def ids(
        self, count: int, length: int = SEQUENCE_LENGTH, excerpt: int = SEQUENCE_LENGTH
    ) -> np.ndarray:
        ids = sample.tokenize(self.tokenizer, self.text, count)
        if isinstance(self.model, Embedder):  # Each sequence gives one vector, so more are needed.
            length = min(length, _EMBEDDED_LENGTH)
        length = min(length, self.model.context_length)
        return self._subject.ended(
            sample.spread(ids, self.tokenizer.before, count, length, excerpt)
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

    def matrix(self, path: Path, entries: dict[str, imatrix.Importance], ids: np.ndarray) -> Output:
        """The file for importance that was measured on `ids`."""
        metadata, tensors = imatrix.contents(entries, self._text_name, *ids.shape)
        return lay_out(path, "gguf", metadata, [Entry(n, t, F32) for n, t in tensors.items()])

    @cached_property
    def sensitivities(self) -> dict[str, Sensitivity]:
        self.announce(FEEDBACK_TOKENS, with_feedback=True)
        ids = self.ids(SENSITIVITY_TOKENS, _SENSITIVITY_LENGTH, _SENSITIVITY_EXCERPT)
        with self._running():
            return measure_sensitivity(self.model, self.tensors, ids, self.threads, self.progress)

    def best_types(
        self,
        plain: Mapping[str, DType] | None,
        options: Mapping[str, Mapping[DType, int]],
        budget: int,
        least: int,
    ) -> dict[str, DType]:
        """`options` gives each tensor's bytes in each type that it may take.

        The choice generates about as fast as the types `plain`, if there are any.
        """
        with self._running():
            table = estimate_costs(self.tensors, options, self.sensitivities, self.threads)
        work = {name: known.work for name, known in self.sensitivities.items() if name in table}
        time = speed.SLOWDOWN * speed.generation_time(plain, work) if plain else math.inf
        return allocate_in_time(table, budget, least, work, time)

    def sweep(self, entries: Sequence[Entry], sink: Sink) -> None:
        wanted: dict[str, list[DType]] = {}
        for entry in entries:
            if entry.dtype not in wanted.setdefault(entry.name, []):
                wanted[entry.name].append(entry.dtype)
        sweep = Sweep(self.tensors, wanted, self.sensitivities, sink, self.threads)
        with self._running():
            sweep.run(self.model, self.ids(FEEDBACK_TOKENS), self.progress)
