"""Compares every row of paired tensors, and keeps the sums from which a verdict is drawn."""

import math
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace

import numpy as np

from ggtools.checks.bounds import Bounds, bounds, rows_beyond
from ggtools.checks.structure import Pair
from ggtools.formats.scales import factorized, factors_of_rows
from ggtools.parallel import Progress, for_each
from ggtools.quant.codec import Floats
from ggtools.quant.rounding import LEVELS, RowSums, compare
from ggtools.roles import layer_of, role_of
from ggtools.tensors import Tensor

_DOUBT = 1e-5
"""Of the RMS weight: merging an adapter, or decoding a source, leaves this much in float32."""
_EXACT = Bounds(tensor=1e-5, segment=1e-5, gain=1e-5)
_PROBED_TOKENS = 64


@dataclass(frozen=True)
class Sums:
    """Of source values x, and their errors e in the file."""

    count: int = 0
    xx: float = 0.0
    xe: float = 0.0
    ee: float = 0.0
    steps: float = 0.0
    misses: int = 0
    """Values that are not the nearest level."""
    inversions: int = 0
    rows_missed: int = 0
    rows_beyond: int = 0
    """Rows with more error than the type explains."""
    first_missed: float = math.inf
    first_beyond: float = math.inf

    def __add__(self, other: "Sums") -> "Sums":
        totals = {f.name: getattr(self, f.name) + getattr(other, f.name) for f in fields(self)}
        totals["first_missed"] = min(self.first_missed, other.first_missed)
        totals["first_beyond"] = min(self.first_beyond, other.first_beyond)
        return Sums(**totals)

    @property
    def relative_error(self) -> float:
        if not self.xx:
            return math.inf if self.ee else 0.0
        return math.sqrt(self.ee / self.xx)


def is_query_or_key(pair: Pair) -> bool:
    return role_of(pair.file.name).kind in ("attn_q", "attn_k")


def has_levels(pair: Pair) -> bool:
    return pair.file.tensor.dtype.name in LEVELS


def bounds_of(pair: Pair) -> Bounds:
    """A norm or a bias must be exact. A pass through BF16 after adding 1 would spoil it."""
    tensor = pair.file.tensor
    if tensor.rows == 1 and tensor.origin.name == "F32":
        return _EXACT
    allowed = bounds(tensor.origin, is_query_or_key(pair))
    return replace(allowed, spill=0.0) if layer_of(pair.file.name) is None else allowed


def _compare_stored(
    source: Floats, tensor: Tensor, start: int, doubt: float
) -> tuple[Floats, RowSums]:
    """A weight with a scale beside it has its levels where they lie before that is applied."""
    stop = start + len(source)
    parts = factorized(tensor)
    if parts and parts.factors:
        factors = factors_of_rows(parts.factors, tensor, start, stop)
        if np.isfinite(factors).all() and factors.min() > 0:
            stored = parts.blocks.read(start, stop)
            doubt /= float(factors.min())
            values, sums = compare(source / factors, stored, parts.blocks.dtype, doubt)
            return values * factors, sums.scaled(factors[:, 0])
    return compare(source, tensor.read(start, stop), tensor.dtype, doubt)


def compare_rows(
    pair: Pair, start: int, source: Floats, doubt: float = 0.0
) -> tuple[Floats, RowSums]:
    """The file's values for the source's rows from `start` on, and the sums of their errors."""
    sample = source[:: max(len(source) // 4, 1)]
    doubt += _DOUBT * math.sqrt(np.vdot(sample, sample) / sample.size)
    if not pair.file.columns:
        return _compare_stored(source, pair.file.tensor, start, doubt)
    # Scales belong to blocks of the file's columns, so the test is made in its order.
    order = np.array(pair.file.columns)
    values, sums = _compare_stored(
        source.take(np.argsort(order), axis=1), pair.file.tensor, start, doubt
    )
    return values.take(order, axis=1), sums


def _first(rows: np.ndarray, start: int) -> float:
    return start + int(rows.argmax()) if rows.any() else math.inf


def _probes(inputs: Floats) -> Floats:
    """Some tokens, made equally loud: the first often drowns the rest."""
    tokens = inputs[:_PROBED_TOKENS]
    return np.asarray(tokens / (np.linalg.norm(tokens, axis=1, keepdims=True) + 1e-30))


def _output_ratios(errors: Floats, tokens: Floats) -> Floats:
    """For each row, its error in the output, over what independent errors of its size give."""
    felt = np.square(errors @ tokens.T).sum(axis=1)
    independent = np.square(errors) @ np.square(tokens).sum(axis=0)
    return np.asarray(felt[independent > 0] / independent[independent > 0])


class Tally:
    """The sums for one file. Any thread may add rows, such as those that a forward pass reads."""

    def __init__(self, pairs: Sequence[Pair]) -> None:
        # A tied head is paired last, and so stands for the embedding too.
        unique = {(pair.source.tensor, pair.file.tensor): pair for pair in pairs}
        self.pairs = list(unique.values())
        self._by_source = {pair.source.tensor: pair for pair in pairs}
        self._pieces: dict[Pair, dict[int, Sums]] = {pair: {} for pair in self.pairs}
        self._claimed: set[tuple[Pair, int | None]] = set()
        self._lock = threading.Lock()
        self.output_ratios: list[Floats] = []
        """From the first rows of each tensor that breaks the nearest-level rule."""

    def pair_of(self, source: Tensor) -> Pair | None:
        return self._by_source.get(source)

    def claim(self, pair: Pair, expert: int | None) -> bool:
        """Whether the caller is the first to offer this matrix, and so must `add` all its rows."""
        with self._lock:
            fresh = (pair, expert) not in self._claimed
            self._claimed.add((pair, expert))
        return fresh

    def examine(
        self, pair: Pair, start: int, source: Floats, inputs: Floats | None
    ) -> tuple[Floats, Sums]:
        """The file's values, but the source's in any row whose error the type does not explain."""
        values, rows = compare_rows(pair, start, source)
        allowed = bounds_of(pair)
        missed = rows.misses > 0 if has_levels(pair) else np.zeros(len(source), bool)
        vouched = ~missed & np.isfinite(rows.ee) & has_levels(pair) & (allowed is not _EXACT)
        beyond = np.zeros(len(source), bool)
        if not vouched.all():
            probes = None if inputs is None else _probes(inputs)
            beyond = rows_beyond(source, values, allowed, probes) & ~vouched
            values = np.where(beyond[:, None], source, values) if beyond.any() else values
        sums = Sums(
            count=source.size,
            xx=float(rows.xx.sum(dtype=float)),
            xe=float(rows.xe.sum(dtype=float)),
            ee=float(rows.ee.sum(dtype=float)),
            steps=float(rows.steps.sum(dtype=float)),
            misses=int(rows.misses[missed].sum(dtype=float)),
            inversions=int(rows.inversions.sum(dtype=float)),
            rows_missed=int(missed.sum()),
            rows_beyond=int(beyond.sum()),
            first_missed=_first(missed, start),
            first_beyond=_first(beyond, start),
        )
        return values, sums

    def add(self, pair: Pair, start: int, source: Floats, inputs: Floats | None = None) -> Floats:
        """`examine` rows, and keep their sums. `inputs` are what the rows are multiplied by."""
        values, sums = self.examine(pair, start, source, inputs)
        self._pieces[pair][start] = sums
        if inputs is not None and start == 0 and sums.misses and pair.file.tensor.dtype.quantized:
            self.output_ratios.append(_output_ratios(values - source, _probes(inputs)))
        return values

    def _unclaimed(self) -> Iterator[tuple[Pair, int, int]]:
        for pair in self.pairs:
            tensor = max(pair.source.tensor, pair.file.tensor, key=lambda each: each.grain)
            for expert in range(tensor.shape[0]) if len(tensor.shape) > 2 else [None]:
                if self.claim(pair, expert):
                    matrix = tensor if expert is None else tensor.item(expert)
                    top = (expert or 0) * matrix.rows
                    yield from ((pair, top + start, top + stop) for start, stop in matrix.chunks())

    def finish(self, threads: int, progress: Progress | None) -> None:
        """Add every row that nobody has offered."""
        jobs = list(self._unclaimed())

        def announced() -> Iterator[tuple[Pair, int, int]]:
            for done, job in enumerate(jobs, 1):
                yield job
                if progress:
                    progress("comparing weights", done, len(jobs))

        def add(job: tuple[Pair, int, int]) -> None:
            pair, start, stop = job
            self.add(pair, start, pair.source.tensor.values(start, stop))

        for_each(add, announced(), threads)

    def by_expert(self, pair: Pair) -> list[Sums]:
        """One item, unless the tensor is a stack of experts."""
        tensor = pair.file.tensor
        experts = [Sums()] * (tensor.shape[0] if len(tensor.shape) > 2 else 1)
        for start, sums in sorted(self._pieces[pair].items()):
            experts[start * len(experts) // tensor.rows] += sums
        return experts
