"""Runs an embedder or a reranker beside its files, and compares their vectors or their scores."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from ggtools.checks.findings import Finding, runtime_limit
from ggtools.checks.runs import FileRun, SourceRun
from ggtools.checks.tally import Tally
from ggtools.model.pooling import SEGMENTS, Embedder, EncoderInputs
from ggtools.model.run import Run
from ggtools.parallel import Progress
from ggtools.quant.codec import Floats
from ggtools.tokenizer.source import SourceTokenizer

TOKENS = 256
TEXT_LENGTH = 32
"""Of one text to embed or score, in tokens."""
_QUERY_TOKENS = 8


@dataclass(frozen=True)
class VectorAgreement:
    """An embedder's, over `texts` short texts."""

    texts: int
    cosine: float
    """The mean cosine similarity to the source's vectors, with float activations."""
    least_cosine: float
    cpu_cosine: float
    """The mean with activations rounded to 8 bits, as llama.cpp rounds them on a CPU."""


@dataclass(frozen=True)
class ScoreAgreement:
    """A reranker's or a classifier's, over `texts` short texts."""

    texts: int
    max_difference: float
    spread: float
    """From the source's lowest score to its highest, as a yardstick."""
    same_order: float
    """The share of pairs of texts that the first score puts in the source's order."""
    cpu_max_difference: float


def _cosines(first: Floats, second: Floats) -> np.ndarray:
    one = first.astype(float)
    other = second.astype(float)
    lengths = np.linalg.norm(one, axis=1) * np.linalg.norm(other, axis=1)
    return np.asarray(np.vecdot(one, other) / lengths)


def _same_order(first: Floats, second: Floats) -> float:
    pairs = np.triu_indices(len(first), 1)
    one, other = (np.sign(np.subtract.outer(s[:, 0], s[:, 0]))[pairs] for s in (first, second))
    return float((one == other).mean()) if len(one) else 1.0


@dataclass
class Outputs:
    """A file, and what it and its source gave for each batch."""

    model: Embedder
    tally: Tally
    expected: list[Floats] = field(default_factory=list)
    found: list[Floats] = field(default_factory=list)
    on_cpu: list[Floats] = field(default_factory=list)

    @property
    def has_run(self) -> bool:
        return bool(self.found)

    def add(self, expected: Floats, ids: np.ndarray, threads: int) -> None:
        is_quantized = any(pair.file.tensor.dtype.quantized for pair in self.tally.pairs)
        both = np.concatenate([ids, ids]) if is_quantized else ids
        run = FileRun(both, threads, on_cpu=range(ids.size, both.size))
        outputs = self.model.head(self.model.hidden(run), Run(both, threads))
        if outputs[: len(expected)].shape == expected.shape:
            self.expected.append(expected)
            self.found.append(outputs[: len(expected)])
            self.on_cpu.append(outputs[-len(expected) :])

    def verdict(self) -> tuple[VectorAgreement | ScoreAgreement, list[Finding]]:
        expected, found, on_cpu = map(np.concatenate, (self.expected, self.found, self.on_cpu))
        findings = [] if np.isfinite(found).all() else [Finding("the outputs are not finite")]
        if self.model.head.gives_scores:
            return ScoreAgreement(
                texts=len(found),
                max_difference=float(abs(found - expected).max()),
                spread=float(np.ptp(expected)),
                same_order=_same_order(expected, found),
                cpu_max_difference=float(abs(on_cpu - expected).max()),
            ), findings
        cosines = _cosines(expected, found)
        return VectorAgreement(
            texts=len(found),
            cosine=float(cosines.mean()),
            least_cosine=float(cosines.min()),
            cpu_cosine=float(_cosines(expected, on_cpu).mean()),
        ), findings


class Texts:
    """Gives rows of ids their end tokens and, for a cross-encoder, a query before each."""

    def __init__(self, model: Embedder, tokenizer: SourceTokenizer | None) -> None:
        self._before = tokenizer.before if tokenizer else []
        self._after = tokenizer.after if tokenizer else []
        self._between = tokenizer.between if tokenizer and model.head.gives_scores else []
        types = model.inputs.token_types if isinstance(model.inputs, EncoderInputs) else None
        has_second_type = types is not None and types.tensor.rows > 1
        is_typed = tokenizer is not None and tokenizer.types_second_text
        self.uses_second_type = bool(self._between) and is_typed and has_second_type
        self._opening: list[int] = []

    @property
    def extra_tokens(self) -> int:
        return len(self._after) + (_QUERY_TOKENS + len(self._between) if self._between else 0)

    def complete(self, rows: np.ndarray) -> np.ndarray:
        start = len(self._before)
        if not self._opening:  # The query is the start of the first text.
            query = rows[0, start : start + _QUERY_TOKENS].tolist() if self._between else []
            self._opening = self._before + query + self._between
        return np.array([self._opening + row[start:] + self._after for row in rows.tolist()])

    def segments(self, ids: np.ndarray) -> np.ndarray:
        is_second = np.arange(ids.shape[1]) >= len(self._opening)
        return np.broadcast_to(is_second.astype(np.intp), ids.shape)


def _second_type_limit(one_type: Floats, two_types: Floats) -> Finding:
    return runtime_limit(
        "llama.cpp gives a document the query's token type. In the source itself, that moves "
        f"scores by up to {abs(one_type - two_types).max():.3g} in a range of "
        f"{np.ptp(two_types):.3g}, and keeps {_same_order(one_type, two_types):.0%} of pairs in "
        "order; the other figures are for one type"
    )


def run_beside(
    source: Embedder,
    files: Sequence[Outputs],
    texts: Texts,
    batches: Iterable[np.ndarray],
    most_tokens: int,
    threads: int,
    progress: Progress | None,
) -> list[Finding]:
    """Returns the limits that hold for every file."""
    one_type: list[Floats] = []
    two_types: list[Floats] = []
    done = 0
    for rows in batches:
        ids = texts.complete(rows)
        tallies = [file.tally for file in files]
        no_twins = [range(0)] * len(files)
        run = SourceRun(ids, threads, own=range(ids.size), tallies=tallies, twins=no_twins)
        expected = source.head(source.hidden(run), Run(ids, threads))
        for file in files:
            file.add(expected, ids, threads)
        if texts.uses_second_type:
            typed = Run(ids, threads, shared={SEGMENTS: texts.segments(ids)})
            two_types.append(source.head(source.hidden(typed), typed))
            one_type.append(expected)
        done += rows.size
        if progress:
            progress("running texts", done, most_tokens)
    if not two_types:
        return []
    return [_second_type_limit(np.concatenate(one_type), np.concatenate(two_types))]
