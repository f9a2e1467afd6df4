"""Compares every row of paired tensors, telling rounding from a fault."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ggtools.checks.findings import Finding
from ggtools.checks.structure import Pair
from ggtools.dtypes import BF16, F16, DType
from ggtools.errors import GGToolsError
from ggtools.parallel import Progress, for_each
from ggtools.quant.codec import Floats
from ggtools.tensors import Tensor


@dataclass(frozen=True)
class Tolerance:
    """RMS errors as shares of the RMS weight, and the error in overall scale."""

    tensor: float
    segment: float
    gain: float
    floor: float
    """An absolute RMS error that is always allowed: float16 scales underflow on tiny weights."""
    spill: float = 0.0
    """Allowed in any segment, as a share of nearby rows: feedback moves error into small rows."""


def _is_query_or_key(name: str) -> bool:
    return ".attn_q." in name or ".attn_k." in name


def tolerance(dtype: DType, name: str = "") -> Tolerance:
    """Honest quantizers give about 2.4 / 2**bits. A wrong row gives 1.4, and a blank one 1."""
    if dtype.quantized:
        usual = 2.4 / 2**dtype.bits
        # Least squares shrinks weights a little, and weights already on a grid round alike.
        gain = usual * (0.15 + usual) + min(usual / 2, 0.004)
        # With an importance matrix, a block whose columns matter little may be far worse.
        # Only Q8_0 never uses one.
        segment = 0.1 if usual < 0.01 else 0.7 if usual < 0.2 else 0.92
        spill = 3 * usual if name.startswith("blk.") else 0.0
        if not _is_query_or_key(name):  # Only there do rows make up for one another.
            spill = min(spill, 0.6)
        return Tolerance(min(2 * usual, 0.85), segment, gain, 6e-5, spill)
    rounding = {BF16: 2.0**-8, F16: 2.0**-11}.get(dtype, 1e-5)
    return Tolerance(rounding, rounding, rounding, 2.0**-24 if dtype == F16 else 1e-30)


@dataclass(frozen=True)
class Sums:
    """Of a reference a and an error e = b - a."""

    aa: float = 0.0
    ae: float = 0.0
    ee: float = 0.0
    bad_rows: int = 0
    first_bad_row: float = math.inf

    def __add__(self, other: "Sums") -> "Sums":
        totals = self.aa + other.aa, self.ae + other.ae, self.ee + other.ee
        return Sums(
            *totals, self.bad_rows + other.bad_rows, min(self.first_bad_row, other.first_bad_row)
        )

    @property
    def relative_error(self) -> float:
        return math.sqrt(self.ee / self.aa) if self.aa else math.inf if self.ee else 0.0


def _measure(a: Floats, b: Floats, allowed: Tolerance, first_row: int) -> Sums:
    # In segments, so that one wrong block stands out even in a long row.
    length = next((n for n in (256, 192, 128, 320) if a.shape[1] % n == 0), a.shape[1])
    with np.errstate(all="ignore"):
        error = (b - a).reshape(len(a), -1, length)
        a = a.reshape(error.shape)
        aa, ae, ee = np.vecdot(a, a), np.vecdot(a, error), np.vecdot(error, error)
        limit = allowed.segment**2 * np.maximum(aa, aa.mean(axis=1, keepdims=True))
        # Error that spills into a row never leaves it blank.
        spill = np.where(b.any(axis=1, keepdims=True), allowed.spill**2 * aa.mean(), 0)
        limit = np.maximum(limit, spill) + length * allowed.floor**2
        bad = np.flatnonzero(~(ee <= limit).all(axis=1))
        totals = [float(each.sum(dtype=np.float64)) for each in (aa, ae, ee)]
    first_bad = first_row + bad[0] if len(bad) else math.inf
    return Sums(totals[0], totals[1], totals[2], len(bad), first_bad)


def measure(
    pairs: Sequence[tuple[Tensor, Tensor]],
    threads: int,
    progress: Progress | None,
    tolerances: Sequence[Tolerance] = (),
) -> list[Sums]:
    """Compare tensors of equal shape, a few rows at a time."""
    pieces: list[dict[int, Sums]] = [{} for _ in pairs]

    def jobs() -> Iterator[tuple[int, int, int]]:
        done, total = 0, sum(first.count for first, _ in pairs)
        for index, pair in enumerate(pairs):
            for start, stop in max(pair, key=lambda tensor: tensor.grain).chunks():
                yield index, start, stop
                done += (stop - start) * pair[0].columns
                if progress:
                    progress("comparing weights", done, total)

    def compare(job: tuple[int, int, int]) -> None:
        index, *rows = job
        first, second = pairs[index]
        allowed = tolerances[index] if tolerances else tolerance(second.origin)
        pieces[index][rows[0]] = _measure(
            first.values(*rows), second.values(*rows), allowed, rows[0]
        )

    for_each(compare, jobs(), threads)
    return [sum((found[start] for start in sorted(found)), Sums()) for found in pieces]


def _fault(pair: Pair, sums: Sums) -> str | None:
    tensor, source = pair.file.tensor, pair.source.name
    allowed, error = tolerance(tensor.origin), sums.relative_error
    if not math.isfinite(sums.aa):
        raise GGToolsError(f"the source's {source} holds NaN, Inf or absurdly large values")
    if not math.isfinite(sums.ee):
        return "holds NaN, Inf or absurdly large values"
    if sums.ee <= tensor.count * allowed.floor**2 and not sums.bad_rows:
        return None
    gain = sums.ae / sums.aa if sums.aa else 0.0
    only_scaled = sums.ee - gain * sums.ae <= allowed.tensor**2 * sums.aa * (1 + gain) ** 2
    by_chance = 4 * min(error, allowed.tensor) / math.sqrt(tensor.count)
    if only_scaled and abs(gain) > allowed.gain + by_chance:
        return f"is {1 + gain:.4g} times the source's {source}"
    if not sums.bad_rows and error <= allowed.tensor:
        return None
    rows = (
        f"in {sums.bad_rows:,} of {tensor.rows:,} rows (first: {sums.first_bad_row:.0f})"
        if sums.bad_rows
        else "throughout"
    )
    text = (
        f"differs from the source's {source} {rows}, by more than {tensor.origin} explains "
        f"(error {error:.2%})"
    )
    if _is_query_or_key(pair.file.name):
        text += "; check the order of its rows for this architecture's RoPE" * (error > 0.5)
    elif tensor.rows == 1 and np.allclose(
        abs(tensor.values() - pair.source.tensor.values()), 1, atol=0.01
    ):
        text += "; every value is off by 1"
    return text


def check_weights(
    pairs: Sequence[Pair], threads: int, progress: Progress | None
) -> tuple[list[Finding], dict[int | None, float]]:
    """The faults, and for each layer the largest error that is honest rounding."""
    unique = list({(pair.source.tensor, pair.file.tensor): pair for pair in pairs}.values())
    results = measure(
        [(pair.source.tensor, pair.file.tensor) for pair in unique],
        threads,
        progress,
        [tolerance(pair.file.tensor.origin, pair.file.name) for pair in unique],
    )
    findings: list[Finding] = []
    noise: dict[int | None, float] = {}
    for pair, sums in zip(unique, results, strict=True):
        if fault := _fault(pair, sums):
            findings.append(Finding(f"{pair.file.name} {fault}", pair.layer))
        honest = min(tolerance(pair.file.tensor.origin).tensor, sums.relative_error)
        noise[pair.layer] = max(noise.get(pair.layer, 0.0), honest)
    return findings, noise
