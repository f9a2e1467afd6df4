"""The encoder, specialised for each type by its `Layout` and `Effort`."""

from ggtools.dtypes import DTYPES
from ggtools.quant.kernels.floats import F32, INFINITY, MAGNITUDE, from_half, to_half, widen
from ggtools.quant.kernels.levels import build_levels
from ggtools.quant.kernels.packing import build_pack
from ggtools.quant.kernels.search import EFFORTS, build_search, reciprocal
from ggtools.quant.kernels.simd import (
    LANES,
    Kernel,
    Vector,
    Vectors,
    absolute,
    bits_of,
    floats,
    from_bits,
    inline,
    ints,
    largest,
    load_columns,
    maximum,
    minimum,
    stack,
    to_ints,
    where,
)
from ggtools.quant.layouts import LAYOUTS


@inline
def _load_block(x: Vectors, size: int, kind: int, address: int, stride: int, last: int) -> Vector:
    """Transpose one block of each row into x; return the bits of its largest magnitude."""
    words, peak = stack(LANES, ints(0)), ints(0)
    width = 4 if kind == F32 else 2
    for start in range(0, size, 4 * LANES // width):
        load_columns(words, address + width * start, stride, last)
        for i in range(LANES):
            if kind == F32:
                x[start + i] = from_bits(words[i])
            else:
                x[start + 2 * i] = widen(words[i], kind)
                x[start + 2 * i + 1] = widen(words[i] >> 16, kind)
    for i in range(size):
        peak = maximum(peak, bits_of(x[i]) & MAGNITUDE)
    return peak


@inline
def _unit(value: Vector) -> Vector:
    """The float16 bits of a unit for sub-scales. Subnormals round up, lest the largest clip."""
    return to_half(value + where(value > 0, 2.0**-25, where(value < 0, -(2.0**-25), 0)))


def build_encode(type_name: str) -> Kernel:
    layout = LAYOUTS[DTYPES[type_name]]
    size, nbytes, group, groups = layout.dtype.block, layout.dtype.size, layout.group, layout.groups
    s_at, t_at = layout.slots("s").start, layout.slots("t").start
    d_at, dmin_at = layout.slots("d").start, layout.slots("dmin").start
    slots, nested, sign = dmin_at + 1, groups > 1, layout.offset_sign
    s_end = layout.s_range[0] if layout.s_range[0] < 0 else layout.s_range[1]
    weigh, fit, snap = build_search(layout, EFFORTS[type_name])
    pack, (nearest, _) = build_pack(layout), build_levels(layout)

    def encode(source: int, kind: int, rows: int, blocks: int, importance: int, out: int) -> int:
        """Encode `rows` rows of floats, given a positive importance for each column.

        Returns the float32 bits of the largest magnitude, or of infinity if a scale
        overflows float16; NaN counts as the largest.
        """
        x, w, fields = stack(size, floats(0)), stack(size, floats(0)), stack(slots, ints(0))
        scales, offsets = stack(groups, floats(0)), stack(groups, floats(0))
        sums_w, sums_x = stack(groups, floats(0)), stack(groups, floats(0))
        block_bytes = size * (4 if kind == F32 else 2)
        peak, widest_unit = ints(0), ints(0)
        for top in range(0, rows, LANES):
            last = min(LANES, rows - top) - 1
            for block in range(blocks):
                index = top * blocks + block
                address, stride = source + index * block_bytes, blocks * block_bytes
                peak = maximum(peak, _load_block(x, size, kind, address, stride, last))

                top_scale, top_offset = floats(0), floats(0)
                for j in range(groups):
                    summary = weigh(x, w, j * group, importance + 4 * block * size)
                    scale, offset = fit(x, w, j * group, summary)
                    scales[j], offsets[j] = scale, offset
                    sums_w[j], sums_x[j] = summary[2], summary[3]
                    top_scale = where(absolute(scale) > absolute(top_scale), scale, top_scale)
                    top_offset = minimum(offset, top_offset) if nested else offset

                if nested:
                    fields[d_at] = _unit(top_scale * (1 / s_end))
                    fields[dmin_at] = _unit(top_offset * (sign / s_end))
                else:
                    fields[d_at], fields[dmin_at] = to_half(top_scale), to_half(top_offset)
                widest_unit = maximum(widest_unit, fields[d_at] & 0x7FFF)
                widest_unit = maximum(widest_unit, fields[dmin_at] & 0x7FFF)
                d, dmin = from_half(fields[d_at]), from_half(fields[dmin_at]) * sign

                per_d, per_dmin = reciprocal(d), reciprocal(dmin)
                for j in range(groups):
                    s, t = floats(1), floats(1)
                    if nested:
                        ideal = scales[j] * per_d, offsets[j] * per_dmin
                        s, t = snap(x, w, j * group, sums_w[j], sums_x[j], ideal, (d, dmin))
                        fields[s_at + j], fields[t_at + j] = to_ints(s), to_ints(t)
                    inverse = reciprocal(d * s)
                    shift = 0 - dmin * t * inverse
                    for i in range(j * group, (j + 1) * group):
                        steps = x[i] * inverse + shift if sign else x[i] * inverse
                        fields[i] = to_ints(nearest(steps))
                pack(fields, out + index * nbytes, blocks * nbytes, last)
        overflow = INFINITY if largest(widest_unit) >= 0x7C00 else 0
        return max(int(largest(peak)), overflow)

    return encode
