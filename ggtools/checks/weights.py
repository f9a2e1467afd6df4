"""The verdict on a file's weights: which were made from the source's, and how that is known."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from ggtools.checks.findings import Finding
from ggtools.checks.structure import Pair
from ggtools.checks.tally import Sums, Tally, bounds_of, has_levels, is_query_or_key
from ggtools.checks.update import Update, measure_update, pooled
from ggtools.errors import GGToolsError, listing
from ggtools.formats.scales import factorized
from ggtools.quant.rounding import LEVELS
from ggtools.tensors import Tensor

_MOST_LISTED = 3
_BULK_ROWS = 256
_OUTLIER = 8
"""Times the median magnitude in a row."""
_STEP_ERROR = 0.7
"""An RMS error, in steps. Rounding gives 0.29, and feedback somewhat more."""
_REFITTED_ROWS = 0.02
"""An encoder that refits its scales misses in more than this share of rows. A fault is rarer."""
_SCALE_ERROR = 2.0**-8
"""What a pass through BF16 does to one number."""
_FEEDBACK_MISSES = 0.01
_FEEDBACK_RATIO = 0.85


@dataclass(frozen=True)
class Proof:
    """What is known of a file's weights, if no fault was found in them."""

    tensors: int
    bounded: int
    """Tensors for which only error bounds hold: weights a little off would pass too."""
    reason: str | None
    """Why they are only bounded."""
    update: float | None
    """The share of an adapter's update that those tensors hold."""

    @property
    def kind(self) -> str:
        return "bounds" if self.bounded else "rounding"


def _gain(pair: Pair, sums: Sums) -> float | None:
    """The factor by which the file's values are too large or too small, if they are.

    A quantizer may keep the weights' size, or shrink them as far as least squares does.
    """
    allowed = bounds_of(pair)
    xv = sums.xx + sums.xe
    vv = sums.xx + 2 * sums.xe + sums.ee
    if not sums.xx or xv <= 0 or sums.ee <= sums.count * allowed.floor**2:
        return None
    residual = math.sqrt(max(1 - xv * xv / (sums.xx * vv), 0))
    if residual > allowed.tensor:
        return None  # It is more than a scale that differs.
    slack = 1 + allowed.gain + 4 * residual / math.sqrt(sums.count)
    return xv / sums.xx if xv > slack * sums.xx or xv > slack * vv else None


def _wrong_scale(pair: Pair, sums: Sums) -> float | None:
    """The same, for a scale beside the weight. Values on its grid hide a small error in that."""
    parts = factorized(pair.file.tensor)
    if not (parts and parts.factors and sums.xx):
        return None
    excess = sums.xe / sums.xx
    is_only_error = sums.ee < 1.01 * excess * sums.xe
    return 1 + excess if is_only_error and abs(excess) > _SCALE_ERROR else None


def _bulk(pair: Pair, expert: int, experts: int) -> Sums:
    """Of some rows, without their outliers, which a codebook's few magnitudes cannot reach."""
    height = pair.file.tensor.rows // experts
    rows = expert * height, expert * height + min(height, _BULK_ROWS)
    x = pair.source.tensor.values(*rows)
    errors = pair.file.tensor.values(*rows) - x
    usual = abs(x) <= _OUTLIER * np.median(abs(x), axis=1, keepdims=True)
    x = x[usual].astype(float)
    errors = errors[usual].astype(float)
    return Sums(count=len(x), xx=float(x @ x), xe=float(x @ errors), ee=float(errors @ errors))


def _hint(pair: Pair, error: float) -> str:
    if is_query_or_key(pair) and error > 0.5:
        return "; check the order of its rows for this architecture's RoPE"
    if pair.file.tensor.rows == 1:
        difference = pair.file.tensor.values() - pair.source.tensor.values()
        if np.allclose(abs(difference), 1, atol=0.01):
            return "; every value is off by 1"
    return ""


def _gross_fault(pair: Pair, experts: list[Sums]) -> str | None:
    """More error than the type explains, however the file was rounded."""
    tensor = pair.file.tensor
    source = pair.source.name
    sums = sum(experts, Sums())
    allowed = bounds_of(pair)
    if not math.isfinite(sums.xx):
        raise GGToolsError(f"the source's {source} holds NaN, Inf or absurdly large values")
    if not math.isfinite(sums.ee):
        return "holds NaN, Inf or absurdly large values"
    if gains := [gain for each in experts if (gain := _wrong_scale(pair, each))]:
        return f"is {gains[0]:.4g} times the source's {source}; check the scale beside it"
    nearest = has_levels(pair) and not sums.misses and not sums.rows_beyond
    only_signs = tensor.dtype.name == "Q1_0"  # Its levels are the nearest under any scale.
    for index, each in enumerate(experts if only_signs or not nearest else ()):
        gain = _gain(pair, each)
        if gain and not has_levels(pair):
            bulk = _gain(pair, _bulk(pair, index, len(experts)))
            gain = gain if bulk and (bulk > 1) == (gain > 1) else None
        if gain:
            where = f", in expert {index}" if len(experts) > 1 else ""
            return f"is {gain:.4g} times the source's {source}{where}"
    # Outliers widen the steps, and so the error, beyond what is usual for the type.
    coarse = min(_STEP_ERROR**2 * sums.steps, sums.xx)
    within = sums.ee <= max(allowed.tensor**2 * sums.xx, coarse, sums.count * allowed.floor**2)
    if within and not sums.rows_beyond:
        return None
    rows = "throughout"
    if sums.rows_beyond:
        rows = f"in {sums.rows_beyond:,} of {tensor.rows:,} rows (first: {sums.first_beyond:.0f})"
    return (
        f"differs from the source's {source} {rows}, by more than {tensor.origin} explains "
        f"(error {sums.relative_error:.2%}){_hint(pair, sums.relative_error)}"
    )


def _refitted(totals: Mapping[Pair, Sums]) -> set[Pair]:
    """Tensors whose encoder moved its scales after rounding. Their values are still in order."""
    in_order = [
        pair
        for pair, sums in totals.items()
        if has_levels(pair) and LEVELS[pair.file.tensor.dtype.name].refitted_group
        if not sums.inversions
    ]
    rows: Counter[str] = Counter()
    missed: Counter[str] = Counter()
    for pair in in_order:
        rows[pair.file.tensor.dtype.name] += pair.file.tensor.rows
        missed[pair.file.tensor.dtype.name] += totals[pair].rows_missed
    types = {name for name in rows if missed[name] > max(_REFITTED_ROWS * rows[name], 2)}
    return {pair for pair in in_order if pair.file.tensor.dtype.name in types}


def _shows_feedback(tally: Tally, missing: Mapping[Pair, Sums]) -> bool:
    """Feedback misses many levels, so that errors cancel in the outputs. Other misses do not."""
    ratios = np.concatenate([*tally.output_ratios, []])
    if len(ratios) < 2 or not missing:
        return False
    rate = np.median([sums.misses / sums.count for sums in missing.values()])
    ratio = ratios.mean() + 5 * ratios.std() / math.sqrt(len(ratios))
    return bool(rate > _FEEDBACK_MISSES and ratio < _FEEDBACK_RATIO)


def _first_layer(pairs: list[Pair]) -> int | None:
    return min((pair.layer for pair in pairs if pair.layer is not None), default=None)


def _names(pairs: list[Pair]) -> str:
    return listing(dict.fromkeys(pair.file.name for pair in pairs), _MOST_LISTED)


def _miss_findings(missing: Mapping[Pair, Sums]) -> list[Finding]:
    if len(missing) > _MOST_LISTED:
        sums = sum(missing.values(), Sums())
        pairs = list(missing)
        message = (
            f"the file was made from other weights, such as the base model's or another "
            f"checkpoint's, or was quantized twice: {100 * sums.misses / sums.count:.2g}% of the "
            f"values in {_names(pairs)} are not the level nearest to the source's"
        )
        return [Finding(message, _first_layer(pairs))]
    return [
        Finding(
            f"{pair.file.name} is not a rounding of the source's {pair.source.name}: "
            f"{sums.misses:,} values in {sums.rows_missed:,} of {pair.file.tensor.rows:,} rows "
            f"(first: {sums.first_missed:.0f}) are not the nearest level",
            pair.layer,
        )
        for pair, sums in missing.items()
    ]


def _update_findings(updates: Mapping[Pair, Update]) -> list[Finding]:
    wrong = {pair: update for pair, update in updates.items() if update.is_wrong}
    if updates and pooled(list(updates.values())).is_wrong:
        wrong = dict(updates)
    if not wrong:
        return []
    share = pooled(list(wrong.values())).share
    pairs = list(wrong)
    message = f"the file holds {share:z.0%} of the adapter's update to {_names(pairs)}"
    hint = "; it seems to be made from the base model" if abs(share) < 0.25 else ""
    return [Finding(message + hint, _first_layer(pairs))]


def judge_weights(
    tally: Tally, declares_feedback: bool, bases: Mapping[Pair, Tensor], threads: int
) -> tuple[list[Finding], Proof]:
    """`bases` has the weights as they were before an adapter, if the source has one."""
    findings: list[Finding] = []
    totals: dict[Pair, Sums] = {}
    for pair in tally.pairs:
        experts = tally.by_expert(pair)
        if fault := _gross_fault(pair, experts):
            findings.append(Finding(f"{pair.file.name} {fault}", pair.layer))
        else:
            totals[pair] = sum(experts, Sums())

    codebooks = [pair for pair in totals if not has_levels(pair)]
    refitted = _refitted(totals)
    missing = {pair: sums for pair, sums in totals.items() if sums.misses and pair not in refitted}
    updates = {
        pair: update
        for pair in (*codebooks, *missing)
        if pair in bases and (update := measure_update(pair, bases[pair], threads))
    }
    missing = {
        pair: sums for pair, sums in missing.items() if pair not in updates or updates[pair].misses
    }
    quantized = {pair: sums for pair, sums in missing.items() if pair.file.tensor.dtype.quantized}
    fed_back = quantized if declares_feedback or _shows_feedback(tally, quantized) else {}
    findings += _update_findings(updates)
    findings += _miss_findings({p: sums for p, sums in missing.items() if p not in fed_back})

    bounded = [*codebooks, *fed_back]
    reasons = {"rounded with error feedback": fed_back, "stored in codebooks": codebooks}
    proof = Proof(
        tensors=len({pair.file.name for pair in tally.pairs}),
        bounded=len({pair.file.name for pair in bounded}),
        reason=" or ".join(reason for reason, pairs in reasons.items() if pairs) or None,
        update=None,
    )
    if held := [updates[pair] for pair in bounded if pair in updates]:
        proof = replace(proof, update=pooled(held).share)
    return findings, proof
