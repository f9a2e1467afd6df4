"""Which of a sub-block's scales are worth a trial, for the codebook types."""

from dataclasses import dataclass

from ggtools.quant.kernels.codewords import SHIFT, grid_of_layout
from ggtools.quant.kernels.search import reciprocal
from ggtools.quant.kernels.simd import (
    Kernel,
    Vector,
    Vectors,
    absolute,
    floats,
    inline,
    load_float,
    maximum,
    minimum,
    rint,
    square_root,
    where,
)
from ggtools.quant.layouts import Layout


@dataclass(frozen=True)
class Effort:
    """How one type is searched."""

    rms: float
    """The level at which a sub-block's RMS usually does best. It suggests a scale."""
    trials: int
    """The values of s that are tried in full: those with the best forecasts."""
    candidates: int
    """Codewords scored for each run, up to 16."""
    emphasis: float = 0.15
    """As in the scalar search."""


EFFORTS = {
    "IQ3_S": Effort(rms=6.4, trials=3, candidates=8, emphasis=0.05),
    "IQ3_XXS": Effort(rms=28, trials=3, candidates=8, emphasis=0.05),
    "IQ2_S": Effort(rms=21, trials=3, candidates=16),
    "IQ2_XS": Effort(rms=21, trials=3, candidates=16),
    "IQ2_XXS": Effort(rms=20, trials=3, candidates=16),
    "IQ1_M": Effort(rms=0.78, trials=2, candidates=16),
    "IQ1_S": Effort(rms=0.78, trials=2, candidates=16),
}
_EMPHASIS_LIMIT = 4
"""Of (weight / RMS)**2. Without it, one outlier would pull its whole run out of shape."""
_STIFFNESS = 0.06
"""The loss that straying from the suggested scale adds, relative to the change in the values."""


def build_weigh(layout: Layout, effort: Effort) -> Kernel:
    """`weigh` fills w for sub-block j, and suggests its scale."""
    group = layout.group
    emphasis = effort.emphasis
    cap = emphasis * _EMPHASIS_LIMIT
    per_rms = 1 / effort.rms

    @inline
    def weigh(x: Vectors, w: Vectors, j: int, importance: int, mean_square: Vector) -> Vector:
        slope = emphasis / (mean_square + 1e-30)
        roots = floats(0)
        squares = floats(0)
        for i in range(j * group, (j + 1) * group):
            w[i] = (minimum(x[i] * x[i] * slope, cap) + 1) * load_float(importance + 4 * i)
            # The root keeps one loud column from deciding the scale alone.
            root = square_root(floats(load_float(importance + 4 * i)))
            roots += root
            squares += root * x[i] * x[i]
        return square_root(squares / roots) * per_rms

    return weigh


def build_forecast(layout: Layout, effort: Effort) -> Kernel:
    """`forecast` estimates sub-block j's loss for every s, far faster than a trial measures it.

    Rounding each weight alone shows which scales suit the columns that matter most. That the
    grid lacks most of those combinations is a penalty for straying from the suggested scale.
    """
    grid = grid_of_layout(layout)
    shifted = grid.codebook.signs == "shift"
    signed_together = grid.codebook.signed_together
    shifts = 2 if shifted else 1
    added = SHIFT if shifted else 0.0
    lowest = grid.levels[0]
    top = len(grid.levels) - 1
    step = (grid.levels[-1] - lowest) / top
    group = layout.group
    choices = layout.s_range[1] + 1
    stiffness = _STIFFNESS * effort.rms**2 * group

    @inline
    def forecast(
        x: Vectors, w: Vectors, j: int, unit: Vector, suggested: Vector, losses: Vectors
    ) -> None:
        roots = floats(0)
        for i in range(j * group, (j + 1) * group):
            roots += square_root(w[i])
        typical = roots * roots * (1 / group**2)
        for s in range(choices):
            scale = unit * (2 * s + 1)
            per_step = reciprocal(scale * step)
            misses = floats(0)
            for first in range(j * group, (j + 1) * group, signed_together):
                least = floats(3e38)
                for shift in range(shifts):
                    origin = -(lowest + (-added if shift else added)) / step
                    total = floats(0)
                    for i in range(first, first + signed_together):
                        digit = (x[i] if shifted else absolute(x[i])) * per_step + origin
                        miss = digit - rint(minimum(maximum(digit, -0.25), top))
                        total += w[i] * miss * miss
                    least = minimum(total, least)
                misses += least
            stray = scale - suggested
            losses[s] = misses * scale * scale * step**2 + typical * stray * stray * stiffness

    return forecast


@inline
def take_least(losses: Vectors, count: int) -> Vector:
    """The place of the least loss, which is then struck out."""
    least = floats(3e38)
    place = floats(0)
    for s in range(count):
        place = where(losses[s] < least, s, place)
        least = minimum(losses[s], least)
    for s in range(count):
        losses[s] = where(place == s, 3e38, losses[s])
    return place
