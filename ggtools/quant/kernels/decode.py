"""The decoder, specialised for each type by its `Layout`."""

from ggtools.dtypes import DTYPES
from ggtools.quant.kernels.floats import from_half
from ggtools.quant.kernels.levels import build_levels
from ggtools.quant.kernels.packing import build_unpack
from ggtools.quant.kernels.simd import (
    LANES,
    Kernel,
    bits_of,
    floats,
    ints,
    stack,
    store_columns,
    store_words,
    to_floats,
)
from ggtools.quant.layouts import READABLE_LAYOUTS


def build_decode(type_name: str) -> Kernel:
    layout = READABLE_LAYOUTS[DTYPES[type_name]]
    size, nbytes, group = layout.dtype.block, layout.dtype.size, layout.group
    s_at, t_at = layout.slots("s").start, layout.slots("t").start
    d_at, dmin_at = layout.slots("d").start, layout.slots("dmin").start
    slots, nested, sign = dmin_at + 1, layout.groups > 1, layout.offset_sign
    unpack, (_, level) = build_unpack(layout), build_levels(layout)

    def decode(source: int, rows: int, blocks: int, out: int, grid: int) -> int:
        """Write `rows` rows of `blocks` blocks each as float32, and unless it is 0, their grid."""
        fields, columns = stack(slots, ints(0)), stack(LANES, ints(0))
        for top in range(0, rows, LANES):
            last = min(LANES, rows - top) - 1
            for block in range(blocks):
                index = top * blocks + block
                unpack(fields, source + index * nbytes, blocks * nbytes, last)
                d = from_half(fields[d_at])
                dmin = from_half(fields[dmin_at]) * sign if sign else floats(0)
                for start in range(0, size, LANES):
                    j = start // group
                    scale = d * to_floats(fields[s_at + j]) if nested else d
                    offset = dmin * to_floats(fields[t_at + j]) if nested and sign else dmin
                    if grid:
                        store_words(grid, bits_of(scale))
                        store_words(grid + 4 * LANES, bits_of(offset))
                        grid += 8 * LANES
                    for i in range(LANES):
                        value = scale * level(to_floats(fields[start + i]))
                        columns[i] = bits_of(value + offset if sign else value)
                    address = out + 4 * (index * size + start)
                    store_columns(columns, address, 4 * blocks * size, last)
        return 0

    return decode
