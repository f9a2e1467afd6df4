"""The encoder, specialised for each type by its `Layout` and `Effort`."""

from ggtools.dtypes import DTYPES
from ggtools.quant.kernels.codebook_search import build_codebook_block
from ggtools.quant.kernels.floats import F32, INFINITY, MAGNITUDE, from_half, half_unit, to_half
from ggtools.quant.kernels.levels import build_exact_nearest, build_levels
from ggtools.quant.kernels.packing import build_pack
from ggtools.quant.kernels.search import EFFORTS, build_search, pull, reciprocal
from ggtools.quant.kernels.simd import (
    LANES,
    Kernel,
    Vector,
    Vectors,
    absolute,
    bits_of,
    floats,
    inline,
    ints,
    largest,
    load_float,
    maximum,
    minimum,
    square_root,
    stack,
    to_floats,
    to_ints,
    where,
)
from ggtools.quant.kernels.tiles import load_floats_tile
from ggtools.quant.layouts import FEEDBACK_REACH, READABLE_LAYOUTS, Layout


@inline
def _load_block(x: Vectors, size: int, kind: int, address: int, stride: int, last: int) -> Vector:
    """Transpose one block of each row into x; return the bits of its largest magnitude."""
    load_floats_tile(x, 0, size, kind, address, stride, last)
    peak = ints(0)
    for i in range(size):
        peak = maximum(peak, bits_of(x[i]) & MAGNITUDE)
    return peak


def _build_scales(layout: Layout) -> Kernel:
    size = layout.dtype.block
    group = layout.group
    groups = layout.groups
    sign = layout.offset_sign
    s_at = layout.slots("s").start
    t_at = layout.slots("t").start
    d_at = layout.slots("d").start
    dmin_at = layout.slots("dmin").start
    s_end = layout.s_range[0] if layout.s_range[0] < 0 else layout.s_range[1]
    weigh, fit, snap = build_search(layout, EFFORTS[layout.dtype.name])

    @inline
    def flat(x: Vectors, fields: Vectors, importance: int, trials: int) -> None:
        w = stack(size, floats(0))
        scale, offset = fit(x, w, 0, weigh(x, w, 0, importance), trials)
        fields[d_at] = to_half(scale)
        fields[dmin_at] = to_half(offset)
        fields[s_at] = ints(1)
        fields[t_at] = ints(1)

    @inline
    def nested(x: Vectors, fields: Vectors, importance: int, trials: int) -> None:
        w = stack(size, floats(0))
        scales = stack(groups, floats(0))
        offsets = stack(groups, floats(0))
        sums_w = stack(groups, floats(0))
        sums_x = stack(groups, floats(0))
        top_scale = floats(0)
        top_offset = floats(0)
        for j in range(groups):
            summary = weigh(x, w, j * group, importance)
            scale, offset = fit(x, w, j * group, summary, trials)
            scales[j] = scale
            offsets[j] = offset
            sums_w[j] = summary[2]
            sums_x[j] = summary[3]
            top_scale = where(absolute(scale) > absolute(top_scale), scale, top_scale)
            top_offset = minimum(offset, top_offset)
        d = half_unit(top_scale * (1 / s_end))
        dmin = half_unit(top_offset * (1 / s_end))

        # With every integer chosen, d and dmin are refitted by least squares.
        per_d = reciprocal(d)
        per_dmin = reciprocal(dmin)
        zero = floats(0)
        ss = zero
        st = zero
        tt = zero
        sx = zero
        tx = zero
        for j in range(groups):
            ideal = scales[j] * per_d, offsets[j] * per_dmin
            s, t, sq, sqq, sqx = snap(x, w, j * group, sums_w[j], sums_x[j], ideal, (d, dmin))
            fields[s_at + j] = to_ints(s)
            fields[t_at + j] = to_ints(t)
            ss += s * s * sqq
            st += s * t * sq
            tt += t * t * sums_w[j]
            sx += s * sqx
            tx += t * sums_x[j]
        determinant = ss * tt - st * st
        if sign:
            usable = determinant > 1e-3 * ss * tt
            better_d = (sx * tt - tx * st) / determinant
            better_dmin = (tx * ss - sx * st) / determinant
        else:
            usable = ss > 0
            better_d = sx / ss
            better_dmin = dmin
        # A tiny float16 is too coarse to move, and an infinite one must stay to be refused.
        usable = usable & (absolute(d) > 2.0**-18) & (absolute(d) + absolute(dmin) < 1e5)
        fields[d_at] = to_half(where(usable, better_d, d))
        fields[dmin_at] = to_half(where(usable, better_dmin, dmin) * sign)

    return nested if groups > 1 else flat


def _build_rounding(layout: Layout, with_feedback: bool) -> Kernel:
    size = layout.dtype.block
    group = layout.group
    groups = layout.groups
    sign = layout.offset_sign
    s_at = layout.slots("s").start
    t_at = layout.slots("t").start
    d_at = layout.slots("d").start
    dmin_at = layout.slots("dmin").start
    nearest = build_exact_nearest(layout)
    _, level = build_levels(layout)

    @inline
    def round_block(x: Vectors, fields: Vectors, feedback: int) -> None:
        scales = stack(groups, floats(0))
        offsets = stack(groups, floats(0))
        inverses = stack(groups, floats(0))
        errors = stack(size, floats(0))
        d = from_half(fields[d_at])
        dmin = from_half(fields[dmin_at]) * sign
        for j in range(groups):
            scales[j] = d * to_floats(fields[s_at + j])
            offsets[j] = dmin * to_floats(fields[t_at + j])
            inverses[j] = reciprocal(scales[j])
        if not with_feedback:
            for j in range(groups):
                inverse = inverses[j]
                shift = 0 - offsets[j] * inverses[j]
                for i in range(j * group, (j + 1) * group):
                    fields[i] = to_ints(nearest(x[i] * inverse + shift if sign else x[i] * inverse))
            return
        squares = floats(0)
        for step in range(size):
            errors[step] = floats(0)
            squares += x[step] * x[step]
        reach = square_root(squares * (1 / size)) * FEEDBACK_REACH
        for step in range(size):
            i = int(load_float(feedback + 4 * step))
            j = i // group
            shift = minimum(maximum(pull(errors, 0, step, feedback, size, step), 0 - reach), reach)
            q = nearest((x[i] + shift - offsets[j]) * inverses[j])
            fields[i] = to_ints(q)
            errors[step] = x[i] - offsets[j] - scales[j] * level(q)

    return round_block


def _build_scalar_block(layout: Layout, with_feedback: bool) -> Kernel:
    effort = EFFORTS[layout.dtype.name]
    usual = effort.usual
    most = len(effort.grids)
    choose_scales = _build_scales(layout)
    round_block = _build_rounding(layout, with_feedback)

    @inline
    def encode_block(
        x: Vectors, fields: Vectors, importance: int, thorough: int, feedback: int
    ) -> None:
        choose_scales(x, fields, importance, most if thorough else usual)
        round_block(x, fields, feedback)

    return encode_block


def build_encode(type_name: str, rounding: str) -> Kernel:
    """`rounding` is "nearest", or "feedback" to let later weights make up for earlier errors."""
    layout = READABLE_LAYOUTS[DTYPES[type_name]]
    size = layout.dtype.block
    nbytes = layout.dtype.size
    d_at = layout.slots("d").start
    dmin_at = layout.slots("dmin").start
    slots = dmin_at + 1
    build_block = build_codebook_block if layout.codebook else _build_scalar_block
    encode_block = build_block(layout, rounding == "feedback")
    pack = build_pack(layout)

    def encode(
        source: int,
        kind: int,
        rows: int,
        blocks: int,
        importance: int,
        thorough: int,
        feedback: int,
        out: int,
    ) -> int:
        """Encode `rows` rows of floats, given a positive importance for each column.

        Returns the float32 bits of the largest magnitude, or of infinity if a scale
        overflows float16; NaN counts as the largest.
        """
        x = stack(size, floats(0))
        fields = stack(slots, ints(0))
        block_bytes = size * (4 if kind == F32 else 2)
        peak = ints(0)
        widest_unit = ints(0)
        for top in range(0, rows, LANES):
            last = min(LANES, rows - top) - 1
            for block in range(blocks):
                index = top * blocks + block
                address = source + index * block_bytes
                stride = blocks * block_bytes
                peak = maximum(peak, _load_block(x, size, kind, address, stride, last))
                encode_block(x, fields, importance + 4 * block * size, thorough, feedback)
                widest_unit = maximum(widest_unit, fields[d_at] & 0x7FFF)
                widest_unit = maximum(widest_unit, fields[dmin_at] & 0x7FFF)
                pack(fields, out + index * nbytes, blocks * nbytes, last)
        overflow = INFINITY if largest(widest_unit) >= 0x7C00 else 0
        return max(int(largest(peak)), overflow)

    return encode
