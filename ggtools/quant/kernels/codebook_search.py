"""The search for a block's scales and codes, shared by every codebook type.

A sub-block has at most 16 scales to choose from, once d is known. So d comes first, from the
spread of the weights, and each trial is of a scale that can really be stored. The best trial's
codes are kept as they are, and d is refitted to them at the end.
"""

from ggtools.quant.kernels.codebook_scales import (
    EFFORTS,
    Effort,
    build_forecast,
    build_weigh,
    take_least,
)
from ggtools.quant.kernels.codewords import build_level, grid_of_layout
from ggtools.quant.kernels.floats import half_unit, to_half
from ggtools.quant.kernels.nearest_codeword import build_round_eight, shortlists
from ggtools.quant.kernels.search import pull, reciprocal
from ggtools.quant.kernels.simd import (
    Kernel,
    Vector,
    Vectors,
    absolute,
    embedded,
    floats,
    inline,
    ints,
    load_float,
    maximum,
    minimum,
    square_root,
    stack,
    to_floats,
    to_ints,
    where,
    where_ints,
)
from ggtools.quant.layouts import FEEDBACK_REACH, Layout

_HEADROOM = 1.2
"""The largest scale that d allows, over the largest that is suggested."""
_PEAK_SHARE = 0.6
"""An outlier suggests the scale at which the top level is this share of it."""


@inline
def _keep(fields: Vectors, slot: int, better: Vector, value: Vector) -> None:
    fields[slot] = where_ints(better, value, fields[slot])


def _build_trial(layout: Layout, effort: Effort, with_feedback: bool) -> Kernel:
    """`trial` rounds sub-block j at one scale into `found`, and returns the loss.

    `found` gets three items for each eight weights: two words and the signs.
    """
    grid = grid_of_layout(layout)
    size = layout.dtype.block
    group = layout.group
    round_eight = build_round_eight(grid, effort.candidates)
    level = build_level(grid)

    @inline
    def trial(block: Vector, j: int, choice: Vector, history: Vector, found: Vectors) -> Vector:
        x, w, table = block
        scale, shift = choice
        errors, pulls, feedback, step, reach = history
        y = stack(8, floats(0))
        own_w = stack(8, floats(0))
        inverse = reciprocal(scale)
        loss = floats(0)
        for k in range(group // 8):
            at = j * group + 8 * k
            now = step + 8 * k
            for i in range(8):
                wanted = x[at + i]
                if with_feedback:
                    moved = pulls[8 * k + i] + pull(errors, step, now, feedback, size, now + i)
                    wanted += minimum(maximum(moved, 0 - reach), reach)
                y[i] = wanted * inverse
                own_w[i] = w[at + i]
            first, last, signs, own_loss = round_eight(y, own_w, shift, table)
            found[3 * k] = first
            found[3 * k + 1] = last
            found[3 * k + 2] = signs
            loss += own_loss
            if with_feedback:
                for i in range(8):
                    errors[now + i] = x[at + i] - scale * level(first if i < 4 else last, signs, i)
        # Even a NaN must beat nothing, so that the fields are always filled.
        return minimum(loss * scale * scale, 2e38)

    return trial


def _build_search(layout: Layout, effort: Effort, with_feedback: bool) -> Kernel:
    """`search` fills in the fields of sub-block j, whose first column is rounded at `step`."""
    codebook = grid_of_layout(layout).codebook
    run = codebook.run
    signed_together = codebook.signed_together
    shared_shifts = 2 if signed_together > 8 else 1
    size = layout.dtype.block
    group = layout.group
    found_items = 3 * group // 8
    signs_at = layout.slots("signs").start
    s_at = layout.slots("s").start
    choices = layout.s_range[1] + 1
    trials = effort.trials
    forecast = build_forecast(layout, effort)
    trial = _build_trial(layout, effort, with_feedback)

    @inline
    def search(block: Vector, fields: Vectors, j: int, scales: Vector, history: Vector) -> None:
        x, w, _ = block
        unit, suggested = scales
        errors, pulls, feedback, step, _ = history
        if with_feedback:
            for i in range(group):
                pulls[i] = pull(errors, 0, step, feedback, size, step + i)
        forecasts = stack(choices, floats(0))
        forecast(x, w, j, unit, suggested, forecasts)
        found = stack(found_items, ints(0))
        least = floats(3e38)
        for _ in range(trials):
            s = take_least(forecasts, choices)
            for shift in range(shared_shifts):
                loss = trial(block, j, (unit * (s * 2 + 1), shift), history, found)
                better = loss < least
                least = minimum(loss, least)
                _keep(fields, s_at + j, better, to_ints(s))
                for k in range(group // 8):
                    at = j * group + 8 * k
                    _keep(fields, at // run, better, found[3 * k])
                    _keep(fields, (at + 4) // run, better, found[3 * k + 1])
                    _keep(fields, signs_at + at // signed_together, better, found[3 * k + 2])

    return search


def _build_first_d(layout: Layout, effort: Effort) -> Kernel:
    """`first_d` fills w and each sub-block's suggested scale. It returns d and the block's RMS."""
    grid = grid_of_layout(layout)
    size = layout.dtype.block
    groups = layout.groups
    scale_per_peak = _PEAK_SHARE / grid.levels[-1]
    d_per_scale = _HEADROOM / ((2 * layout.s_range[1] + 1) * grid.codebook.unit)
    weigh = build_weigh(layout, effort)

    @inline
    def first_d(x: Vectors, w: Vectors, suggested: Vectors, importance: int) -> Vector:
        mean_square = floats(0)
        peak = floats(0)
        for i in range(size):
            mean_square += x[i] * x[i] * (1 / size)
            peak = maximum(peak, absolute(x[i]))
        top = peak * scale_per_peak
        for j in range(groups):
            suggested[j] = weigh(x, w, j, importance, mean_square)
            top = maximum(top, suggested[j])
        return half_unit(top * d_per_scale), square_root(mean_square)

    return first_d


def build_codebook_block(layout: Layout, with_feedback: bool) -> Kernel:
    """Feedback must order whole sub-blocks, and have no shares within a run of eight columns."""
    effort = EFFORTS[layout.dtype.name]
    grid = grid_of_layout(layout)
    run = grid.codebook.run
    signed_together = grid.codebook.signed_together
    unit = grid.codebook.unit
    size = layout.dtype.block
    group = layout.group
    groups = layout.groups
    signs_at = layout.slots("signs").start
    s_at = layout.slots("s").start
    d_at = layout.slots("d").start
    dmin_at = layout.slots("dmin").start
    table = embedded("shortlists", shortlists(grid).tobytes())
    first_d = _build_first_d(layout, effort)
    search = _build_search(layout, effort, with_feedback)
    level = build_level(grid)

    @inline
    def encode_block(
        x: Vectors, fields: Vectors, importance: int, thorough: int, feedback: int
    ) -> None:
        w = stack(size, floats(0))
        errors = stack(size, floats(0))
        pulls = stack(group, floats(0))
        suggested = stack(groups, floats(0))
        d, rms = first_d(x, w, suggested, importance)
        sqq = floats(0)
        sqx = floats(0)
        for step in range(0, size, group):
            j = (int(load_float(feedback + 4 * step)) if with_feedback else step) // group
            history = errors, pulls, feedback, step, rms * FEEDBACK_REACH
            search((x, w, table()), fields, j, (d * unit, suggested[j]), history)
            per_d = to_floats(fields[s_at + j] * 2 + 1) * unit
            for at in range(j * group, (j + 1) * group, 8):
                signs = fields[signs_at + at // signed_together]
                for i in range(8):
                    q = per_d * level(fields[(at + i) // run], signs, i)
                    errors[step + at % group + i] = x[at + i] - d * q
                    sqq += w[at + i] * q * q
                    sqx += w[at + i] * q * x[at + i]
        if not with_feedback:  # There, later weights have already made up for this d's errors.
            # A tiny float16 is too coarse to move, and an infinite one must stay to be refused.
            d = where((d > 2.0**-22) & (d < 1e5), sqx / sqq, d)
        fields[d_at] = to_half(d)
        fields[dmin_at] = ints(0)

    return encode_block
