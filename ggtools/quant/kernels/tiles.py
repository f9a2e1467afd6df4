"""Loads a tile, one block from each of 16 rows, as a vector of floats for each column."""

from ggtools.quant.kernels.codewords import build_codebook_reader
from ggtools.quant.kernels.floats import F32, from_half, widen
from ggtools.quant.kernels.levels import build_levels
from ggtools.quant.kernels.packing import build_unpack
from ggtools.quant.kernels.simd import (
    LANES,
    Kernel,
    Vector,
    Vectors,
    floats,
    from_bits,
    inline,
    ints,
    load_columns,
    stack,
    to_floats,
)
from ggtools.quant.layouts import Layout


@inline
def load_floats_tile(
    x: Vectors, at: int, count: int, kind: int, address: int, stride: int, last: int
) -> None:
    """`count` columns of a float type, a multiple of 32, go to x[at:]."""
    words = stack(LANES, ints(0))
    width = 4 if kind == F32 else 2
    for start in range(0, count, 4 * LANES // width):
        load_columns(words, address + width * start, stride, last)
        for i in range(LANES):
            if kind == F32:
                x[at + start + i] = from_bits(words[i])
            else:
                x[at + start + 2 * i] = widen(words[i], kind)
                x[at + start + 2 * i + 1] = widen(words[i] >> 16, kind)


def build_tile_reader(layout: Layout) -> tuple[Kernel, Kernel, Kernel]:
    """Return three steps.

    `unpack(fields, address, stride, last)` reads a block. Then `grid_of(fields, column)` gives a
    column's scale and offset, and `value_of(fields, column, scale, offset)` its value.
    """
    if layout.codebook:
        return build_codebook_reader(layout)
    group = layout.group
    sign = layout.offset_sign
    nested = layout.groups > 1
    s_at = layout.slots("s").start
    t_at = layout.slots("t").start
    d_at = layout.slots("d").start
    dmin_at = layout.slots("dmin").start
    _, level = build_levels(layout)

    @inline
    def grid_of(fields: Vectors, column: int) -> tuple[Vector, Vector]:
        scale = from_half(fields[d_at])
        offset = from_half(fields[dmin_at]) * sign if sign else floats(0)
        if nested:
            scale *= to_floats(fields[s_at + column // group])
            if sign:
                offset *= to_floats(fields[t_at + column // group])
        return scale, offset

    @inline
    def value_of(fields: Vectors, column: int, scale: Vector, offset: Vector) -> Vector:
        value = scale * level(to_floats(fields[column]))
        return value + offset if sign else value

    return build_unpack(layout), grid_of, value_of
