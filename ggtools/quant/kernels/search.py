"""The search for a sub-block's scale and offset, shared by every type.

Each trial lays a grid over the sub-block, rounds to it, and refits the grid to those
integers by weighted least squares. The error follows from three sums, so a trial reads
the weights once.
"""

from dataclasses import dataclass

from ggtools.quant.kernels.levels import build_levels
from ggtools.quant.kernels.simd import (
    Kernel,
    Vector,
    Vectors,
    absolute,
    floats,
    floor,
    inline,
    load_float,
    maximum,
    minimum,
    rint,
    sqrt,
    where,
)
from ggtools.quant.layouts import Layout


@dataclass(frozen=True)
class Effort:
    """How one type is searched."""

    grids: tuple[tuple[float, float], ...]
    """Trial grids. With an offset: the steps that span the range, and how many of them lie
    below the grid's first level. Without: the level of the largest weight, and 0."""
    emphasis: float = 0.0
    """Extra weight on an error, per unit of |weight| / RMS. Plain least squares shrinks
    large weights, which at few bits harms a model more than its RMSE shows."""
    neighbours: bool = True
    """Whether to try the integer sub-scales on both sides, or take the nearest."""


def _spans(*spans: float) -> tuple[tuple[float, float], ...]:
    return tuple((float(span), 0.0) for span in spans)


def _around(top: int, *nudges: tuple[float, float]) -> tuple[tuple[float, float], ...]:
    return tuple((top + float(wider), float(below)) for wider, below in nudges)


_NUDGES = ((0, 0), (0.4, 0.2), (-0.4, -0.2), (0.4, 0.4), (0.4, 0), (1, 0.5))
_IQ4 = Effort(_spans(-127, -118, -136, 113, 121, 106), 0.0)

EFFORTS = {
    "Q8_0": Effort(_spans(127)),
    "Q4_0": Effort(_spans(-8, -7.5, -8.5, -7)),
    "Q5_0": Effort(_spans(-16, -15.5, -16.5, -15)),
    "Q4_1": Effort(_around(15, *_NUDGES)),
    "Q5_1": Effort(_around(31, *_NUDGES)),
    "Q2_K": Effort(_around(3, *_NUDGES), 1.0),
    "Q3_K": Effort(_spans(-4, -3.5, -4.5, -3, 3.2), 1.0),
    "Q4_K": Effort(_around(15, *_NUDGES), 0.3),
    "Q5_K": Effort(_around(31, *_NUDGES), 0.3),
    "Q6_K": Effort(_spans(-32, -31.6, -31.2, -30.8, -30.4, -30, -32.4), neighbours=False),
    "IQ4_NL": _IQ4,
    "IQ4_XS": _IQ4,
}


@inline
def reciprocal(value: Vector) -> Vector:
    """1 / value, or 0 for a value that no float16 scale could represent."""
    return where(absolute(value) > 1e-15, 1 / value, 0)


def build_search(layout: Layout, effort: Effort) -> tuple[Kernel, Kernel, Kernel]:
    """Return `weigh`, `fit` and `snap`. Each works on x[at : at + group], weighted by w."""
    group, sign, (s_low, s_high) = layout.group, layout.offset_sign, layout.s_range
    grids, emphasis = effort.grids, effort.emphasis
    trials = len(grids)
    candidates = (4 if sign else 2) if effort.neighbours else 0
    nearest, level = build_levels(layout)

    @inline
    def weigh(x: Vectors, w: Vectors, at: int, importance: int) -> tuple[Vector, ...]:
        """Fill w from the columns' importance; return the range and the sums of w and w*x."""
        low, high, squares = x[at], x[at], floats(0)
        for i in range(at, at + group):
            low, high = minimum(low, x[i]), maximum(high, x[i])
            squares += x[i] * x[i]
        slope = emphasis * reciprocal(sqrt(squares * (1 / group)))
        sw, sx = floats(0), floats(0)
        for i in range(at, at + group):
            weight = floats(load_float(importance + 4 * i))
            if emphasis:
                weight *= absolute(x[i]) * slope + 1
            w[i] = weight
            sw += weight
            sx += weight * x[i]
        return low, high, sw, sx

    @inline
    def moments(x: Vectors, w: Vectors, at: int, inverse: Vector, shift: Vector) -> Vector:
        """Round x * inverse + shift to the levels q; return the sums of w*q, w*q*q, w*q*x."""
        sq, sqq, sqx = floats(0), floats(0), floats(0)
        for i in range(at, at + group):
            q = level(nearest(x[i] * inverse + shift if sign else x[i] * inverse))
            wq = w[i] * q
            sq += wq
            sqq += wq * q
            sqx += wq * x[i]
        return sq, sqq, sqx

    @inline
    def error(scale: Vector, offset: Vector, sw: Vector, sx: Vector, sums: Vector) -> Vector:
        """The weighted squared error of scale * q + offset, less the constant sum of w*x*x."""
        sq, sqq, sqx = sums
        if sign:
            return scale * (scale * sqq + 2 * (offset * sq - sqx)) + offset * (offset * sw - 2 * sx)
        return scale * (scale * sqq - 2 * sqx)

    @inline
    def fit(x: Vectors, w: Vectors, at: int, summary: Vector) -> tuple[Vector, Vector]:
        """The best scale and offset over the trial grids."""
        low, high, sw, sx = summary
        if sign < 0:
            low = minimum(low, 0)
        extent = high - low if sign else where(high + low > 0, high, low)
        if trials == 1 and not sign:
            return extent * (1 / grids[0][0]), floats(0)
        per_extent, per_weight = reciprocal(extent), 1 / sw
        least, best_scale, best_offset = floats(3e38), floats(0), floats(0)
        for trial in range(trials):
            span, below = grids[trial]
            inverse = per_extent * span
            sums = moments(x, w, at, inverse, 0 - below - low * inverse)
            sq, sqq, sqx = sums
            scale, offset = extent * (1 / span), floats(0)
            if sign:
                spread = sqq - sq * sq * per_weight
                # One dominant column leaves only rounding noise in `spread`.
                scale = where(spread > 1e-4 * sqq, (sqx - sq * sx * per_weight) / spread, scale)
                offset = (sx - scale * sq) * per_weight
                if sign < 0:
                    offset = minimum(offset, 0)
            else:
                scale = where(sqq > 0, sqx / sqq, scale)
            loss = error(scale, offset, sw, sx, sums)
            better = loss < least
            least = minimum(loss, least)
            best_scale = where(better, scale, best_scale)
            best_offset = where(better, offset, best_offset)
        return best_scale, best_offset

    @inline
    def snap(
        x: Vectors, w: Vectors, at: int, sw: Vector, sx: Vector, ideal: Vector, units: Vector
    ) -> tuple[Vector, Vector]:
        """The integers s and t near `ideal` that do best, given `units` (d and sign * dmin)."""
        (ideal_s, ideal_t), (d, dmin) = ideal, units
        best_s, best_t = minimum(maximum(rint(ideal_s), s_low), s_high), rint(ideal_t)
        least = floats(3e38)
        for candidate in range(candidates):
            s = minimum(maximum(floor(ideal_s) + (candidate & 1), s_low), s_high)
            t = minimum(floor(ideal_t) + (candidate >> 1), s_high)
            scale, offset = d * s, dmin * t
            inverse = reciprocal(scale)
            loss = error(scale, offset, sw, sx, moments(x, w, at, inverse, 0 - offset * inverse))
            better = loss < least
            least = minimum(loss, least)
            best_s, best_t = where(better, s, best_s), where(better, t, best_t)
        return best_s, best_t

    return weigh, fit, snap
