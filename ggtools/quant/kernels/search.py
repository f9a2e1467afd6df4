"""The search for a sub-block's scale and offset, shared by every type.

Each trial lays a grid over the sub-block, rounds to it, and refits the grid to those
integers by weighted least squares. The error follows from three sums, so a trial reads
the weights once.
"""

from dataclasses import dataclass

from ggtools.quant.jit import has_feature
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
    where,
)
from ggtools.quant.layouts import Layout


@dataclass(frozen=True)
class Effort:
    """How one type is searched."""

    grids: tuple[tuple[float, float], ...]
    """Trial grids, each chosen as the one that helped most on real weights, given those
    before it. With an offset: the steps that span the range, and how many of them lie
    below the first level. Without: the level of the largest weight, and 0."""
    usual: int
    """How many of them are tried, unless the search is asked to be thorough."""
    emphasis: float = 0.15
    """Extra weight on an error, per unit of (weight / RMS)**2. Large weights tend to meet
    large inputs, and plain least squares shrinks them. Where it is 0, none does better with
    measured importance."""


def _spans(*spans: float) -> tuple[tuple[float, float], ...]:
    return tuple((float(span), 0.0) for span in spans)


def _widened(top: int, *changes: tuple[float, float]) -> tuple[tuple[float, float], ...]:
    return tuple((top + float(wider), float(below)) for wider, below in changes)


_Q2 = _widened(
    3,
    (0.6, 0.3),
    (0.45, 0.45),
    (0.45, 0),
    (0.15, 0.15),
    (0.15, 0),
    (0.45, 0.6),
    (0.45, -0.15),
    (-0.3, 0.3),
    (0.9, 0.6),
    (0.9, 0.3),
    (-0.15, -0.3),
    (0.15, 0.3),
)
_Q4 = _widened(
    15,
    (0.3, 0.15),
    (0.3, 0.45),
    (0.15, -0.15),
    (-0.3, 0.3),
    (0, 0.15),
    (-0.45, -0.6),
    (-0.15, -0.15),
    (0.45, -0.15),
    (-0.6, 0),
    (0.6, 0.45),
    (0.6, 0.15),
    (-1.2, -0.6),
    (-0.6, -0.6),
    (-0.15, 0),
    (0.45, 0.6),
    (0.9, 0.45),
)
_Q5 = _widened(
    31,
    (0, 0),
    (-0.3, 0.3),
    (0.15, -0.15),
    (0.15, 0.3),
    (-0.45, -0.6),
    (-0.6, 0),
    (-1.2, -0.6),
    (0.6, 0.3),
    (-0.15, 0),
    (0.45, 0.6),
    (0, -0.15),
    (0.45, -0.15),
    (-0.75, -0.6),
    (-0.45, 0.15),
    (0.6, 0.45),
    (0.6, 0.15),
)
_IQ4 = Effort(_spans(-127, 113, -136, -109, -121, 119, -130, 107, -103, 92), 5)

EFFORTS = {
    "Q8_0": Effort(_spans(127), 1),
    "Q4_0": Effort(_spans(-8, -7.2, -8.5, -7.8, -6.9, -8.3, -9, -6.1, 7.6, -8.7), 3),
    "Q5_0": Effort(_spans(-16, -15.1, -14.1, -15.8, -16.4, 13, -14.8, -16.8, -12.3, -15.3), 6, 0),
    "Q4_1": Effort(_Q4, 4),
    "Q5_1": Effort(_Q5, 4),
    "Q2_K": Effort(_Q2, 4, 0),
    "Q3_K": Effort(_spans(-4.1, -3.2, -4.5, -3.8, -2.9, -5, 3.9, -4.3), 8, 0),
    "Q4_K": Effort(_Q4, 6, 0),
    "Q5_K": Effort(_Q5, 5),
    "Q6_K": Effort(_spans(-32, -31.1, -30, 29, -28, -27, 26, -25, -30.8, -32.3), 4, 2.0),
    "IQ4_NL": _IQ4,
    "IQ4_XS": _IQ4,
}


@inline
def reciprocal(value: Vector) -> Vector:
    """1 / value, or 0 for a value that no float16 scale could represent."""
    return where(absolute(value) > 1e-15, 1 / value, 0)


@inline
def pull(errors: Vectors, first: int, stop: int, feedback: int, size: int, step: int) -> Vector:
    """What the errors of steps `first` to `stop`, read in fours, add to the weight of `step`."""
    row = feedback + 4 * size * (step + 1)
    a = b = c = d = floats(0)  # Four hide the FMA latency.
    for m in range(first, stop, 4):
        a += errors[m] * load_float(row + 4 * m)
        b += errors[m + 1] * load_float(row + 4 * m + 4)
        c += errors[m + 2] * load_float(row + 4 * m + 8)
        d += errors[m + 3] * load_float(row + 4 * m + 12)
    return a + b + c + d


def _build_moments(layout: Layout, nearest: Kernel, level: Kernel) -> Kernel:
    half = layout.group // 2
    sign = layout.offset_sign
    side_by_side = has_feature("avx512f")  # Other CPUs lack the registers. The sums are the same.

    @inline
    def add(sums: Vector, x: Vector, w: Vector, inverse: Vector, shift: Vector) -> Vector:
        sq, sqq, sqx = sums
        q = level(nearest(x * inverse + shift if sign else x * inverse))
        wq = w * q
        return sq + wq, sqq + wq * q, sqx + wq * x

    @inline
    def moments(x: Vectors, w: Vectors, at: int, inverse: Vector, shift: Vector) -> Vector:
        """Round x * inverse + shift to the levels q; return the sums of w*q, w*q*q, w*q*x."""
        low = high = floats(0), floats(0), floats(0)  # Two halves hide the FMA latency.
        for i in range(at, at + half):
            low = add(low, x[i], w[i], inverse, shift)
            if side_by_side:
                high = add(high, x[i + half], w[i + half], inverse, shift)
        if not side_by_side:
            for i in range(at + half, at + 2 * half):
                high = add(high, x[i], w[i], inverse, shift)
        return low[0] + high[0], low[1] + high[1], low[2] + high[2]

    return moments


def build_search(layout: Layout, effort: Effort) -> tuple[Kernel, Kernel, Kernel]:
    """Return `weigh`, `fit` and `snap`. Each works on x[at : at + group], weighted by w."""
    group = layout.group
    sign = layout.offset_sign
    (s_low, s_high) = layout.s_range
    grids = effort.grids
    emphasis = effort.emphasis
    offsets = 2 if sign else 1
    most = len(grids)
    top = layout.q_range[1]
    nearest, level = build_levels(layout)

    @inline
    def weigh(x: Vectors, w: Vectors, at: int, importance: int) -> tuple[Vector, ...]:
        """Fill w from the columns' importance; return the range and the sums of w and w*x."""
        low = x[at]
        high = x[at]
        squares = floats(0)
        for i in range(at, at + group):
            low = minimum(low, x[i])
            high = maximum(high, x[i])
            squares += x[i] * x[i]
        slope = emphasis * group / (squares + 1e-30)
        sw = floats(0)
        sx = floats(0)
        for i in range(at, at + group):
            weight = floats(load_float(importance + 4 * i))
            if emphasis:
                weight *= x[i] * x[i] * slope + 1
            w[i] = weight
            sw += weight
            sx += weight * x[i]
        return low, high, sw, sx

    moments = _build_moments(layout, nearest, level)
    unclipped_moments = _build_moments(layout, rint, level)

    @inline
    def error(scale: Vector, offset: Vector, sw: Vector, sx: Vector, sums: Vector) -> Vector:
        """The weighted squared error of scale * q + offset, less the constant sum of w*x*x."""
        sq, sqq, sqx = sums
        if sign:
            return scale * (scale * sqq + 2 * (offset * sq - sqx)) + offset * (offset * sw - 2 * sx)
        return scale * (scale * sqq - 2 * sqx)

    @inline
    def fit(x: Vectors, w: Vectors, at: int, summary: Vector, trials: int) -> tuple[Vector, Vector]:
        """The best scale and offset over the trial grids."""
        low, high, sw, sx = summary
        if sign < 0:
            low = minimum(low, 0)
        extent = high - low if sign else where(high + low > 0, high, low)
        if most == 1:
            return extent * (1 / grids[0][0]), floats(0)
        per_extent = reciprocal(extent)
        per_weight = 1 / sw
        least = floats(3e38)
        best_scale = floats(0)
        best_offset = floats(0)
        for trial in range(most):  # A constant bound lets LLVM drop the tuple's index check.
            if trial == trials:
                break
            span, below = grids[trial]
            inverse = per_extent * span
            shift = 0 - below - low * inverse
            if sign and below < 0.5 and span - below < top + 0.5:  # The grid covers every weight.
                sums = unclipped_moments(x, w, at, inverse, shift)
            else:
                sums = moments(x, w, at, inverse, shift)
            sq, sqq, sqx = sums
            scale = extent * (1 / span)
            offset = floats(0)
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
    ) -> Vector:
        """The integers s and t beside `ideal` that do best with `units`, and their sums."""
        (ideal_s, ideal_t) = ideal
        (d, dmin) = units
        zero = floats(0)
        least = floats(3e38)
        best_s = zero
        best_t = zero
        best_sq = zero
        best_sqq = zero
        best_sqx = zero
        for s_step in range(2):
            s = minimum(maximum(floor(ideal_s) + s_step, s_low), s_high)
            scale = d * s
            inverse = reciprocal(scale)
            for t_step in range(offsets):
                t = minimum(floor(ideal_t) + t_step, s_high)
                offset = dmin * t
                sq, sqq, sqx = moments(x, w, at, inverse, 0 - offset * inverse)
                loss = error(scale, offset, sw, sx, (sq, sqq, sqx))
                better = loss < least
                least = minimum(loss, least)
                best_s = where(better, s, best_s)
                best_t = where(better, t, best_t)
                best_sq = where(better, sq, best_sq)
                best_sqq = where(better, sqq, best_sqq)
                best_sqx = where(better, sqx, best_sqx)
        return best_s, best_t, best_sq, best_sqq, best_sqx

    return weigh, fit, snap
